"""Attention: units of rows, each an online softmax over its key tiles."""

from __future__ import annotations

from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, prefixes, schedule, tuning
from compile_paged.lowering.triton.device.prefixes import PITCH
from compile_paged.lowering.triton.device.softmax import MOST_RECORDS
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.prefixes import Sharing
from compile_paged.lowering.triton.softmax import Axes, Softmax
from compile_paged.lowering.triton.tuning import AttentionConfig
from compile_paged.lowering.triton.writer import Source


def plan(plan: Plan, step: Attention) -> None:
    plan.bounded(plan.count(step.key), "keys")
    if not plan.bounded(plan.count(*step.batch, *step.rows), "rows"):
        return
    binary, config = plan.fitting(attention, step, tuning.attention(plan, step))
    units = config.units(step)
    count = plan.bounded(plan.count(*units.digits), "tiles of rows")
    if not config.balanced:
        plan.launch_deferring(binary, count, first_unit=0, units=count)
        plan.check(binary)
        return
    programs, lanes = schedule.balance(plan, units, count, plan.capacity(binary))
    splits, searches = [merge.Split(binary, config, programs, lanes)], False
    if shared := config.searches:
        plan.reserve("bundles", plan.count(*shared.requests) * PITCH.value)
        plan.reserve("bundled", 1)
        splits.append(_bundles(plan, step, shared, count, programs))
        searches = splits[1].config.single and tuning.worth_searching(plan, step, shared)
    merge.reserve(plan, step, splits)
    plan.launch_deferring(
        binary, programs, first_unit=0, units=count, lanes=lanes, searches=int(searches)
    )
    if searches:
        tall = splits[1]
        plan.launch(tall.binary, tall.programs, first_unit=0, units=count, lanes=tall.lanes)
    merge.plan(plan, step, splits, may_bundle=bool(searches))


def _bundles(plan: Plan, step: Attention, shared: Sharing, count: int, most: int) -> merge.Split:
    """It has at `most` the programs of the first kernel, in whose words it leaves its faults."""
    step = shared.bundled(step)
    binary, config = plan.fitting(bundles, step, tuning.attention(plan, step, shared))
    capacity = min(plan.capacity(binary), most, MOST_RECORDS.value)
    return merge.Split(binary, config, *schedule.balance(plan, config.units(step), count, capacity))


def attention(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.follow()
    source.lead()
    if config.searches:  # with one warp, conversions set the pace and memory does not
        prefixes.search(source, step, config.searches, rate=1.0 if config.warps == 1 else 2.7)
    _attend(source, step, config)


def bundles(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.lead()
    source.follow()
    source.emit(f"if not {prefixes.is_bundled(source)}:\n    return")
    _attend(source, step, config)


def _attend(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.defers = True
    source.threads(config.warps, config.stages)
    if config.balanced:
        merge.begin(source, config)
    axes, units = Axes.of(config), config.units(step)
    source.across = axes.across
    with schedule.pieces(source, units, axes.row, config.balanced, sharing=config.bundles) as piece:
        Softmax(step, config, piece, axes).run()
        merge.finish(piece.tile, step, config, axes.query)
