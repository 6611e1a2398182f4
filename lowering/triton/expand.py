"""Gather, dequantise, project and pack. The programs of a tile of rows share out its columns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from compile_paged.ir import scalar
from compile_paged.ir.expr import var
from compile_paged.ir.spec import Expand, Product, Store, dot_slot
from compile_paged.lowering.ranges import ceil_div
from compile_paged.lowering.triton import printer, products, tuning
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.scope import Scope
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
    programs = tiles * turns
    plan.launch_deferring(binary, programs, turns=turns)
    plan.check(binary)


def expand(source: Source, step: Expand, config: ExpandConfig) -> None:
    source.defers = True
    source.threads(config.warps, config.stages)
    source.declare("turns")
    with source.function("tile"):
        axis, rows, flat = (
            Axis("row", config.rows),
            Scope(source),
            var("row", scalar.count(step.rows)),
        )
        printer.lay(rows, flat, axis, f"tl.program_id(0) // turns * {config.rows}")
        printer.unflatten(rows, rows.known[flat], step.rows)
        printer.hoist(rows, [step.row])
        for product in step.products:
            _project(rows, axis, step, product, config)
        for store in step.copies:
            across = axis.beside("column", _COPIED)
            with _turns(rows, store, _COPIED):
                printer.store(_lay(rows, store, across), store, axis, across)
    source.lead()
    source.clear_faults()
    source.emit(f"tile({source.captured('tile')})")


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
                tiles.append(printer.operand(scope, e, dtype, first, inner))
                scope.report(tiles[-1:], first)
            pair = tiles[0], f"tl.trans({tiles[1]})"
            source.emit(f"total = {products.multiply([pair], config.tf32, 'total')}")
        scope = _lay(rows, store, across)
        scope.bind(dot_slot(0), "total", axis, across)
        printer.store(scope, store, axis, across)
