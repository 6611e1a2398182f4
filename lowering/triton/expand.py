"""Gather, dequantise, project and pack. The programs of a tile of rows share out its columns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from compile_paged.ir import scalar
from compile_paged.ir.expr import var
from compile_paged.ir.spec import Expand, Product, Store, dot_slot
from compile_paged.lowering.triton import printer, products, staging, tuning
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.ranges import ceil_div
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.tuning import ExpandConfig
from compile_paged.lowering.triton.writer import Axis, Source

_COPIED = 64  # columns at a time


def plan(plan: Plan, step: Expand) -> None:
    rows = plan.bounded(plan.count(*step.rows), "rows")
    stores = [*(product.store for product in step.products), *step.copies]
    columns = plan.bounded(max(plan.count(*store.columns) for store in stores), "columns")
    if not rows * columns:
        return
    binary, config = plan.fitting(expand, step, tuning.expand(plan, step))
    turns = ceil_div(columns, config.columns)
    tiles = ceil_div(rows, config.rows)
    if config.staged:  # rows are costly to load, so they are shared only to fill the GPU
        turns = max(1, min(turns, plan.capacity(binary) // tiles))
    programs = tiles * turns
    plan.launch_deferring(binary, programs, turns=turns)
    plan.check(binary)


def expand(source: Source, step: Expand, config: ExpandConfig) -> None:
    source.defers, source.gluon = True, config.staged
    source.threads(config.warps, config.stages)
    source.declare("turns")
    source.lead()
    if not config.staged:
        _compute(source, step, config, Axis("row", config.rows), None)
        source.leave_faults()
        return
    shapes, height = {0: [config.columns, config.depth]}, config.rows // config.teams
    ring = staging.Ring(source, step.operands, shapes, config.stages, config.teams)
    for team in range(config.teams):
        axis = Axis("row", height, layout=staging.copy_layout(config.warps), first=team * height)
        with ring.using(team):
            _compute(source, step, config, axis, ring)
    with ring.filling():
        down = Axis("weight", config.columns, layout=staging.copy_layout(staging.FILLERS))
        for product in step.products:
            with _turns(scope := Scope(source), product.store, config.columns):
                ring.fill(_lay(scope, product.store, down), down, {0: (product.weight, step.axis)})


def _compute(
    source: Source, step: Expand, config: ExpandConfig, axis: Axis, ring: staging.Ring | None
) -> None:
    rows = _rows(source, step, config, axis)
    printer.hoist(rows, [step.row])
    if ring:
        _stream(rows, axis, step, config, ring)
    else:
        for product in step.products:
            _project(rows, axis, step, product, config)
    for store in step.copies:
        across = axis.beside("column", _COPIED)
        with _turns(rows, store, _COPIED):
            printer.store(_lay(rows, store, across), store, axis, across)


def _rows(source: Source, step: Expand, config: ExpandConfig, axis: Axis) -> Scope:
    rows, flat = Scope(source), var("row", scalar.count(step.rows))
    printer.lay(rows, flat, axis, f"tl.program_id(0) // turns * {config.rows}")
    printer.unflatten(rows, rows.known[flat], step.rows)
    return rows


@contextmanager
def _turns(rows: Scope, store: Store, length: int) -> Iterator[None]:
    printer.hoist(rows, [store.value, store.address])
    count = printer.integer(rows, scalar.count(store.columns))
    first = f"tl.program_id(0) % turns * {length}"
    with rows.source.loop("column", first, count, f"turns * {length}"):
        yield


def _lay(outer: Scope, store: Store, axis: Axis) -> Scope:
    scope, flat = outer.child(), var("column", scalar.count(store.columns))
    printer.lay(scope, flat, axis, f"column // {axis.length} * {axis.length}")
    printer.unflatten(scope, scope.known[flat], store.columns)
    return scope


def _project(rows: Scope, axis: Axis, step: Expand, product: Product, config: ExpandConfig) -> None:
    source, store = rows.source, product.store
    dtype = products.product_type(step.operands, source.hardware)
    down, across = Axis("weight", config.columns), axis.beside("column", config.columns)
    with _turns(rows, store, config.columns):
        weights = _lay(rows, store, down)
        printer.hoist(weights, [product.weight])
        source.emit(f"total = {source.full([axis, across], 0, 'float32')}")
        with source.loop("depth", 0, step.axis.extent.attr, config.depth, config.stages):
            tiles = []
            for outer, e, first in ((rows, step.row, axis), (weights, product.weight, down)):
                scope, inner = products.across(outer, e, first, step.axis, config.depth, "depth")
                tiles.append(products.operand(scope, e, dtype, first, inner))
            pair = tiles[0], f"tl.trans({tiles[1]})"
            source.emit(f"total = {products.multiply([pair], config.tf32, 'total')}")
        scope = _lay(rows, store, across)
        scope.bind(dot_slot(0), "total", axis, across)
        printer.store(scope, store, axis, across)


def _stream(
    rows: Scope, axis: Axis, step: Expand, config: ExpandConfig, ring: staging.Ring
) -> None:
    """The rows stay in registers, and tiles of each weight pass through the ring."""
    source, length = rows.source, config.columns
    summed = replace(axis, layout=staging.sum_layout(axis.length, length, config.warps))
    grid, sums = (axis, axis.beside("column", length)), (summed, summed.beside("column", length))
    tile = products.tile(rows, step.row, step.operands, axis, step.axis)
    source.emit(f"held = gl.convert_layout({tile}, gl.DotOperandLayout(0, {summed.layout}, 2))")
    sum_rows = _rows(source, step, config, summed)
    for store in (product.store for product in step.products):
        printer.hoist(sum_rows, [store.value])
        with _turns(rows, store, length):
            ring.take()
            scope, zeros = _lay(sum_rows, store, sums[1]), source.full(sums, 0, "float32")
            operands = f"held, {ring.slot(0)}.permute((1, 0)), {zeros}"
            scope.bind(dot_slot(0), f"hopper.warpgroup_mma({operands}, use_acc=False)", *sums)
            ring.free()
            x = printer.whole(scope, printer.held(scope, store.value, store.dtype), *sums)
            scope.report([x], summed)
            scope = _lay(rows, store, grid[1])
            target = printer.address(scope, store.buffer, store.address, store.dtype)
            scope.report([target], axis)
            moved = Value(f"gl.convert_layout({x}, {axis.layout})")
            printer.write(scope, printer.whole(scope, target, *grid), moved)
