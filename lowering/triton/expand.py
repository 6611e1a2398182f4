"""Gather, dequantise, project and pack. A program keeps its rows, and runs through the weights."""

from __future__ import annotations

from contextlib import AbstractContextManager

from compile_paged.ir import scalar
from compile_paged.ir.expr import var
from compile_paged.ir.spec import Expand, Product, Store, dot_slot
from compile_paged.lowering.triton import printer, products, tuning
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.ranges import ceil_div
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.source import Axis, Source
from compile_paged.lowering.triton.tuning import ExpandConfig


def plan(plan: Plan, step: Expand) -> None:
    rows = plan.bounded(plan.count(*step.rows), "rows")
    stores = [*(product.store for product in step.products), *step.copies]
    columns = plan.bounded(max(plan.count(*store.columns) for store in stores), "columns")
    if not rows * columns:
        return
    binary, config = plan.fitting(expand, step, tuning.expand(plan, step))
    tiles = ceil_div(rows, config.rows)
    # With few rows, programs share a tile of rows and take turns at its columns.
    turns = max(1, min(plan.capacity(binary) // tiles, ceil_div(columns, config.columns)))
    plan.reserve("faults", tiles * turns)
    plan.launch(binary, tiles * turns, turns=turns)
    plan.check(binary, tiles * turns)


def expand(source: Source, step: Expand, config: ExpandConfig) -> None:
    source.defers = True
    source.options.update(num_warps=config.warps, num_stages=config.stages)
    source.declare("turns")
    source.lead()
    scope, axis = Scope(source), Axis("row", config.rows)
    flat = var("row", scalar.count(step.rows))
    printer.lay(scope, flat, axis, f"tl.program_id(0) // turns * {config.rows}")
    printer.unflatten(scope, scope.known[flat], step.rows)
    dtype = products.product_type(step.operands, source.hardware)
    rows = products.tile(scope, step.row, dtype, axis, step.axis, products.depth(step.axis, dtype))
    for product in step.products:
        _project(scope, step, product, rows, config)
    for store in step.copies:
        printer.hoist(scope, [store.value, store.address])
        with _columns(scope, store, config.columns):
            _store(scope, store, config)
    source.leave_faults()


def _columns(
    scope: Scope, store: Store, length: int, stages: int = 1
) -> AbstractContextManager[None]:
    source = scope.source
    count = printer.integer(scope, scalar.count(store.columns))
    return source.loop(
        "column", f"tl.program_id(0) % turns * {length}", count, f"turns * {length}", stages
    )


def _lay(outer: Scope, store: Store, axis: Axis) -> Scope:
    scope, flat = outer.child(), var("column", scalar.count(store.columns))
    printer.lay(scope, flat, axis, f"tl.multiple_of(column, {axis.length})")
    printer.unflatten(scope, scope.known[flat], store.columns)
    return scope


def _project(
    rows: Scope, step: Expand, product: Product, tile: Value, config: ExpandConfig
) -> None:
    store, down = product.store, Axis("weight", config.columns)
    dtype = products.product_type(step.operands, rows.source.hardware)
    printer.hoist(rows, [store.value, store.address])
    with _columns(rows, store, config.columns, stages=config.stages):
        scope = _lay(rows, store, down)
        depth = products.depth(step.axis, dtype)
        weight = products.tile(scope, product.weight, dtype, down, step.axis, depth)
        _store(rows, store, config, products.multiply([(tile, f"tl.trans({weight})")], config.tf32))


def _store(rows: Scope, store: Store, config: ExpandConfig, product: str = "") -> None:
    axes = Axis("row", config.rows), Axis("column", config.columns, dim=1)
    scope = _lay(rows, store, axes[1])
    if product:
        scope.bind(dot_slot(0), product, *axes)
    printer.store(scope, store, *axes)
