"""Attention: units of rows, each an online softmax over its key tiles."""

from __future__ import annotations

from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, schedule, tuning
from compile_paged.lowering.triton.plans import Plan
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
    merge.reserve(plan, step, config, programs)
    plan.launch_deferring(binary, programs, first_unit=0, units=count, lanes=lanes)
    merge.plan(plan, step, config, binary, programs, lanes)


def attention(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.defers = True
    source.threads(config.warps, config.stages)
    source.follow()
    source.lead()
    if config.balanced:
        merge.begin(source)
    axes = Axes.of(config)
    with schedule.pieces(source, config.units(step), axes.row, config.balanced) as piece:
        Softmax(step, config, piece, axes).run()
        merge.finish(piece.tile, step, config, axes.query)
