"""Indexed stores. Each nest has a range of the grid, and each program a tile of rows by columns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, INT, TRUE, ZERO, Expr, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Nest, Scatter, Store, expressions
from compile_paged.lowering.ranges import LIMIT
from compile_paged.lowering.triton import printer, tuning
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.printer import value
from compile_paged.lowering.triton.scope import I32, Scope, Value
from compile_paged.lowering.triton.tiles import ceil_div
from compile_paged.lowering.triton.tuning import NestConfig
from compile_paged.lowering.triton.writer import Axis, Source, anywhere


@dataclass(frozen=True)
class Roles:
    """A program has one point of `outer`. Its tile runs over `inner`."""

    outer: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    together: bool  # all of `inner` belongs to one program


def roles(nest: Nest) -> Roles:
    if nest.sequence or (nest.reads_first and nest.coupled):
        inner = tuple(v for v in nest.coupled if v is not nest.sequence)
        return Roles(tuple(v for v in nest.rows if v not in nest.coupled), inner, True)
    picks = find(Op.PICK, *expressions(nest))
    members = frozenset().union(*(e.args[0].free for e in picks))
    outer = tuple(v for v in nest.rows if v in members)
    return Roles(outer, tuple(v for v in nest.rows if v not in members), False)


def _digits(nest: Nest, config: NestConfig) -> tuple[Expr, ...]:
    """What numbers a nest's items of work: `outer`, then a tile of rows and a chunk of columns."""
    role = roles(nest)
    rows, counts = scalar.count(role.inner), (scalar.count(s.columns) for s in nest.stores)
    tiles = algebra.minimum(rows, 1) if role.together else ceil_div(rows, config.rows)
    chunks = functools.reduce(algebra.maximum, map(ceil_div, counts, config.columns), ZERO)
    return *role.outer, var("row tile", tiles), var("chunk", chunks)


def plan(plan: Plan, step: Scatter) -> None:
    parts = list(map(roles, step.nests))
    configs = tuning.scatter(
        plan, step, [scalar.count(role.inner) if role.together else None for role in parts]
    )
    numbers, programs = {}, 0
    for i, (nest, role, config) in enumerate(zip(step.nests, parts, configs, strict=True)):
        rows, columns = plan.count(*role.inner), [plan.count(*s.columns) for s in nest.stores]
        reduced = [plan.count(e.args[0]) for e in find(Op.REDUCE, *expressions(nest))]
        count = plan.count(*_digits(nest, config))
        plan.wide |= max(count, rows, *columns, *reduced) >= LIMIT
        if config.staged:
            sizes = [n * s.dtype.itemsize for n, s in zip(config.columns, nest.stores, strict=True)]
            fit = max(plan.call.workspace // max(rows * sum(sizes), 1), 1)
            count = min(count, fit, 8 * plan.hardware.processors)
            for j, (n, store) in enumerate(zip(config.columns, nest.stores, strict=True)):
                plan.reserve(f"stage{i}_{j}", count * rows * n, store.dtype.itemsize)
        numbers[f"programs{i}"] = count
        programs += count
    if programs:
        plan.launch(plan.kernel(scatter, step, configs), programs, **numbers)


def scatter(source: Source, step: Scatter, configs: tuple[NestConfig, ...]) -> None:
    source.exact = True
    source.threads(max(config.warps for config in configs))
    source.follow()
    source.lead()
    for i, (nest, config) in enumerate(zip(step.nests, configs, strict=True)):
        source.declare(f"programs{i}", kind="i64" if source.wide else "i32")
        first = f"tl.program_id(0){'.to(tl.int64)' * source.wide}"
        source.emit(f"program{i} = {f'program{i - 1} - programs{i - 1}' if i else first}")
        with ExitStack() as blocks:
            if len(configs) > 1:
                own = f"if (program{i} >= 0) & (program{i} < programs{i})"
                blocks.enter_context(source.block(own))
            source.reduction = config.reduction
            _Nest(source, nest, config, i).run()


class _Nest:
    def __init__(self, source: Source, nest: Nest, config: NestConfig, number: int) -> None:
        self.source, self.nest, self.config, self.number = source, nest, config, number
        self.roles, self.axis = roles(nest), Axis("row", config.rows)
        self.kind = INT if source.wide else I32
        self.scope = Scope(source)

    def run(self) -> None:
        source, scope, i, kind = self.source, self.scope, self.number, self.kind
        with ExitStack() as blocks:
            item, digits = f"program{i}", _digits(self.nest, self.config)
            if self.config.staged:
                item, items = f"item{i}", printer.integer(scope, scalar.count(digits), kind)
                blocks.enter_context(source.loop(item, f"program{i}", items, f"programs{i}"))
            printer.unflatten(scope, scope.let(item, kind), digits)
            tile, self.chunk = (printer.integer(scope, digit, kind) for digit in digits[-2:])
            self.rows = printer.integer(scope, scalar.count(self.roles.inner), kind)
            if sequence := self.nest.sequence:
                blocks.enter_context(source.loop(f"turn{i}", 0, value(scope, sequence.extent)))
                scope.bind(
                    sequence, f"turn{i}.to({'tl.int64' if source.wide else 'tl.int32'})", kind=kind
                )
            for phase in ("read", "write") if self.config.staged else ("both",):
                if self.roles.together:
                    with source.loop(
                        start := source.fresh("start"), 0, self.rows, self.config.rows
                    ):
                        self._tile(start, phase)
                    source.emit("tl.debug_barrier()")
                else:
                    first = scope.let(f"{tile} * {self.config.rows}", kind, name="first_row")
                    source.emit(f"tl.assume({first} >= 0)")  # so that no division tests a sign
                    self._tile(first.text, phase)

    def _tile(self, start: str, phase: str) -> None:
        source, nest, axis, scope = self.source, self.nest, self.axis, self.scope.child()
        row = scope.let(f"{start} + {axis.lanes}", self.kind, axis)
        scope.guard(scope.let(f"{row} < {self.rows}", BOOL, row))
        printer.unflatten(scope, row, self.roles.inner)
        with ExitStack() as blocks:
            if nest.valid is not TRUE:
                valid = printer.whole(scope, value(scope, nest.valid), axis)
                scope.guard(valid)
                blocks.enter_context(
                    source.block(f"if {anywhere(str(scope.mask([axis])), [axis])} > 0")
                )
                scope.report([valid], axis)
            printer.hoist(scope, [e for s in nest.stores for e in (s.value, s.address)])
            # Every load comes before the asserts and stores: they overlap, and none sees new data.
            pending = [self._prepare(scope, row, j, phase) for j in range(len(nest.stores))]
            for inner, target, x in pending:
                inner.adopt(scope)
                inner.report((target, x), axis)
            if self.roles.together and phase == "both":
                source.emit("tl.debug_barrier()")
            for inner, target, x in pending:
                printer.write(inner, target, x)

    def _prepare(self, rows: Scope, row: Value, j: int, phase: str) -> tuple[Scope, Value, Value]:
        store, scope = printer.flattened(self.nest.stores[j]), rows.child()
        axis = Axis("column", self.config.columns[j], dim=1)
        whole = _one_chunk(self.nest.stores, self.config.columns)
        start = "" if whole else f"{self.chunk} * {axis.length}"
        printer.lay(scope, store.columns[0], axis, start, self.kind if start else I32)
        if start:  # the stores of a nest may differ in their number of chunks
            count = value(scope, store.columns[0].extent)
            scope.guard(scope.let(f"{start} < {count}", BOOL))
        target, x = printer.prepare(scope, store, self.axis, axis)
        rows.adopt(scope)
        if phase == "both":
            return scope, target, x
        region = self.source.region(f"stage{self.number}_{j}", store.dtype)
        line = f"(program{self.number}.to(tl.int64) * {self.rows} + {row}) * {axis.length}"
        stage = scope.let(f"{region} + {line} + {axis.lanes}", INT, row, axis)
        if phase == "read":
            return scope, replace(stage, checks=target.checks), x
        # Of `x` only the checks are kept, so its loads of the cache are dead code.
        staged = scope.let(f"tl.load({stage}, {scope.mask(stage.axes)})", store.dtype, stage)
        return scope, target, replace(staged, checks=x.checks)


def _one_chunk(stores: Sequence[Store], lengths: Sequence[int]) -> bool:
    counts = [scalar.count(store.columns) for store in stores]
    return all(c.op == Op.CONST and c.attr <= n for c, n in zip(counts, lengths, strict=True))
