"""Attention: units of rows, each an online softmax over its key tiles."""

from __future__ import annotations

from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, schedule, tuning
from compile_paged.lowering.triton.hopper import StagedSoftmax
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.softmax import Softmax
from compile_paged.lowering.triton.source import Source
from compile_paged.lowering.triton.tiles import Units
from compile_paged.lowering.triton.tuning import AttentionConfig


def plan(plan: Plan, step: Attention) -> None:
    rows = plan.bounded(plan.count(*step.rows), "rows")
    plan.bounded(plan.count(step.key), "keys")
    if not rows * plan.count(*step.batch):
        return
    binary, config = plan.fitting(attention, step, tuning.attention(plan, step))
    units = Units(step, config.rows, config.keys, lockstep=True)
    programs = count = plan.bounded(plan.count(*units.digits), "tiles of rows")
    numbers: dict[str, int] = {}
    if config.balanced:
        capacity = plan.capacity(binary) * config.waves
        programs, numbers = schedule.balance(plan, units, count, capacity)
        merge.reserve(plan, step, config, programs)
    plan.reserve("faults", programs if binary.source.faults else 0)
    plan.launch(binary, programs, first_unit=0, units=count, **numbers)
    if config.balanced:
        merge.plan(plan, step, config, binary, programs, count, numbers["lanes"])
    else:
        plan.check(binary, programs)


def attention(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.defers, source.gluon = True, config.staged
    source.options.update(num_warps=config.warps, num_stages=config.stages)
    units = Units(step, config.rows, config.keys, lockstep=True)
    softmax = StagedSoftmax if config.staged else Softmax
    axes = softmax.axes_for(step, config)
    source.lead()
    if config.balanced:
        merge.begin(source)
    with schedule.pieces(Scope(source), units, axes.row, config.balanced) as piece:
        softmax(step, config, piece, axes).run()
        merge.finish(piece.tile, step, config, axes.output)
    if config.balanced:
        merge.end(source)
    source.leave_faults()
