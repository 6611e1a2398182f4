"""Attention: units of rows, each an online softmax over its key tiles."""

from __future__ import annotations

from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, schedule, tuning
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.softmax import Axes, Softmax
from compile_paged.lowering.triton.tuning import AttentionConfig
from compile_paged.lowering.triton.writer import Source


def plan(plan: Plan, step: Attention) -> None:
    rows = plan.bounded(plan.count(*step.rows), "rows")
    plan.bounded(plan.count(step.key), "keys")
    if not rows * plan.count(*step.batch):
        return
    binary, config = plan.fitting(attention, step, tuning.attention(plan, step))
    units = config.units(step)
    programs = count = plan.bounded(plan.count(*units.digits), "tiles of rows")
    numbers: dict[str, int] = {}
    if config.balanced:
        capacity = plan.capacity(binary)
        programs, numbers = schedule.balance(plan, units, count, capacity)
        merge.reserve(plan, step, config, programs)
    plan.launch_deferring(binary, programs, first_unit=0, units=count, **numbers)
    if config.balanced:
        merge.plan(plan, step, config, binary, programs, count, numbers["lanes"])
    else:
        plan.check(binary)


def attention(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.defers = True
    source.threads(config.warps, config.stages)
    source.follow()
    source.lead()
    units, axes = config.units(step), Axes.of(config)
    if config.balanced:
        merge.begin(source)
    with schedule.pieces(Scope(source), units, axes.row, config.balanced) as piece:
        Softmax(step, config, piece, axes).run()
        merge.finish(piece.tile, step, config, axes.output)
    if config.balanced:
        merge.end(source)
    source.leave_faults()
