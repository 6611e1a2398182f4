"""Units of work for attention and the indexer: one tile of rows at one point of the batch."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, ONE, TRUE, ZERO, Expr, const, depends, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import RUN_VALUE, Tiled
from compile_paged.lowering.ranges import LIMIT
from compile_paged.lowering.triton import masks, printer
from compile_paged.lowering.triton.printer import integer, value
from compile_paged.lowering.triton.scope import I32, Scope, Value
from compile_paged.lowering.triton.writer import Axis, Source


def ceil_div(a: Expr, b: int) -> Expr:
    return algebra.div(algebra.add(a, b - 1), b)


def ordered_rows(step: Tiled) -> tuple[Expr, ...]:
    """The rows in the order in which points are counted: a packed batch's token comes first."""
    token = [step.runs.token] if step.runs else []
    return (*token, *(v for v in step.rows if v not in token))


@contextmanager
def at_point(source: Source, step: Tiled, point: str) -> Iterator[Scope]:
    """A block that runs if one point of the batch and the rows is valid, with those bound."""
    scope = Scope(source)
    printer.unflatten(scope, scope.let(point, I32), (*step.batch, *ordered_rows(step)))
    if step.runs:
        scope.known[RUN_VALUE] = value(scope, step.runs.value)
    with ExitStack() as blocks:
        if step.valid is not TRUE:
            blocks.enter_context(source.block(f"if {value(scope, step.valid)}"))
        yield scope


class Units:
    """Numbers the units by `digits`. Rows are flattened, and a tile takes up to `height` of them.

    In a packed batch every token is a candidate. It has rows if it starts a run or an aligned
    block of tokens, and they reach to the end of the run or of the block. With `single`, the rows
    are known to fit in one tile, which spares a kernel the divisions by a symbolic count.
    """

    def __init__(
        self,
        step: Tiled,
        height: int,
        keys: int,
        lockstep: bool,
        single: bool = False,
        overhead: int = 1,
    ) -> None:
        self.step, self.height, self.keys, self.overhead = step, height, keys, overhead
        token = step.runs.token if step.runs else None
        self.rows = ordered_rows(step)
        self.group = scalar.count([v for v in step.rows if v is not token])
        self.tile = var("row tile", ONE if single else ceil_div(self.group, height))
        self.leader = var("leader", token.extent if token else ONE)
        self.block = algebra.maximum(algebra.div(const(height), algebra.maximum(self.group, 1)), 1)
        bounds = (step.lo, step.hi, step.valid)
        alike = [v for v in step.batch if lockstep and not any(v in e.free for e in bounds)]
        # Units that differ only in these take about as long, and read neighbouring memory.
        self.alike = (*alike, self.tile)
        self.digits = (*(v for v in step.batch if v not in alike), self.leader, *self.alike)

    def open(self, outer: Scope, unit: str) -> Tile:
        """Binds the batch for a unit, which is a scalar."""
        scope = outer.child()
        printer.unflatten(scope, Value(unit), self.digits)
        first, group = self._first_row(scope), integer(scope, self.group)
        rows = group
        if self.step.runs:
            token, block = scope.known[self.leader], integer(scope, self.block)
            request = self._request(scope, token)
            ahead = scope.child()
            axis = Axis("token", self.height, rank=1)
            lanes = ahead.let(f"{token} + {axis.lanes}", I32, axis)
            tokens = value(scope, self.leader.extent)
            end = f"tl.minimum({token} - {token} % {block} + {block}, {tokens})"
            inside = ahead.let(f"{lanes} < {end}", BOOL, lanes)
            ahead.guard(inside)
            same = f"{inside} & ({self._request(ahead, lanes)} == {request})"
            rows = scope.let(
                f"tl.min(tl.where({same}, {self.height}, {axis.lanes})) * {group}", I32
            )
            scope.known[RUN_VALUE] = request
        if self.tile.extent is not ONE or self.step.runs:
            count = f"tl.minimum({rows} - {scope.known[self.tile]} * {self.height}, {self.height})"
            rows = scope.let(count, I32, name="rows")
        return Tile(self, scope, first, rows)

    def cost(self, scope: Scope, axis: Axis) -> str:
        """About how many key tiles each unit takes, judged by its first row; 0 if it has no rows.

        `scope` has the units' digits along `axis`, and guards those that do not exist.
        """
        step = self.step
        if step.runs:
            token, before = scope.known[self.leader], scope.child()
            request = scope.known[RUN_VALUE] = self._request(scope, token)
            previous = self._request(before, before.let(f"tl.maximum({token} - 1, 0)", I32, token))
            starts = f"({token} % {integer(scope, self.block)} == 0) | ({request} != {previous})"
            scope.guard(scope.let(starts, BOOL, token))
        printer.unflatten(scope, self._first_row(scope), self.rows)
        whole, by_row = split(step.valid, (*step.rows, RUN_VALUE))
        if whole is not TRUE:
            scope.guard(value(scope, whole))
        exists = scope.mask([axis])
        if by_row is not TRUE:
            scope.guard(value(scope, by_row))
        lo, hi = integer(scope, step.lo), integer(scope, step.hi)
        tiles = f"tiles_between({lo}, {hi}, {self.keys})"
        if (valid := scope.mask([axis])) != exists:
            tiles = f"tl.where({valid}, {tiles}, 0)"
        return f"tl.where({exists}, {tiles} + {self.overhead}, 0)"

    def _first_row(self, scope: Scope) -> Value:
        first = algebra.add(
            algebra.mul(self.leader, self.group), algebra.mul(self.tile, self.height)
        )
        return integer(scope, first)

    def _request(self, outer: Scope, token: Value) -> Value:
        assert self.step.runs
        scope = outer.child()
        scope.known[self.step.runs.token] = token
        return value(scope, self.step.runs.value)


def split(condition: Expr, variables: tuple[Expr, ...]) -> tuple[Expr, Expr]:
    """The part of a conjunction that is free of the variables, and the rest."""
    parts = scalar.conjuncts(condition)
    free = [c for c in parts if not depends(c, variables)]
    return scalar.all_of(*free), scalar.all_of(*(c for c in parts if c not in free))


@dataclass
class Tile:
    """A unit's flat rows are [first, first + count). Its batch is bound in `scope`."""

    units: Units
    scope: Scope
    first: Value
    count: Value

    @property
    def base(self) -> Value:
        """The point, counted over the batch and the rows, of the batch's row 0."""
        step = self.units.step
        batch = algebra.flatten(step.batch, [v.extent for v in step.batch])
        return integer(self.scope, algebra.mul(batch, scalar.count(step.rows)))

    def rows(self, axis: Axis, lanes: str = "") -> Scope:
        """A scope with the rows along `axis`, guarded by their validity."""
        scope, valid = self.scope.child(), self.units.step.valid
        lane = scope.let(lanes or axis.lanes, I32, axis)
        scope.guard(scope.let(f"{lane} < {self.count}", BOOL, lane, name="is_row"))
        printer.unflatten(scope, scope.let(f"{self.first} + {lane}", I32, lane), self.units.rows)
        if valid is not TRUE:
            scope.guard(printer.whole(scope, value(scope, valid), axis))
        return scope


class Keys:
    """The key tiles of a unit: `count` of them from `first`, which cover its rows' ranges.

    Keys are printed as `length * tile + lane`, so that the algebra finds what a tile shares: a
    page that holds the whole tile is looked up once.
    """

    def __init__(self, tile: Tile, rows: Scope, row_axis: Axis) -> None:
        step, length, scope = tile.units.step, tile.units.keys, tile.scope
        self.step, self.length, self.row_axis = step, length, row_axis
        self.tile = var("key tile", const(LIMIT // length))
        self.lane = var("key lane", const(length))
        key = algebra.add(algebra.mul(self.tile, length), self.lane)
        self.rewrite = scalar.transform({step.key: key}.get)
        self._live, self._live_by_row = map(self.rewrite, split(step.live, step.rows))
        self._lo = lo = integer(rows, step.lo)
        self._hi = hi = rows.call(integer(rows, step.hi), "hi")
        self._rows = rows
        checked = [lo, hi, value(rows, step.valid)]
        rows.report([*checked, value(rows, step.runs.value)] if step.runs else checked, row_axis)
        self.ragged = bool(lo.axes or hi.axes)
        self._gaps = bool(lo.axes and hi.axes)
        self._valid = valid = rows.mask([row_axis])
        if self.ragged:
            some = rows.let(f"{valid} & ({lo} < {hi})", BOOL)
            self.lo = scope.let(f"tl.min(tl.where({some}, {lo}, {LIMIT}))", I32)
            self.hi = scope.let(f"tl.max(tl.where({some}, {hi}, 0))", I32)
            self._inner_lo = scope.let(f"tl.max(tl.where({valid}, {lo}, 0))", I32)
            self._inner_hi = scope.let(f"tl.min(tl.where({valid}, {hi}, {LIMIT}))", I32)
        else:
            self.lo, self.hi = self._inner_lo, self._inner_hi = Value(lo.text), Value(hi.text)
        self.first = scope.let(f"{self.lo} // {length}", I32, name="first_tile")
        self.count = scope.let(f"tiles_between({self.lo}, {self.hi}, {length})", I32, name="tiles")
        self.inside = False  # of every row's range

    def interior(self, sure: masks.Range | None) -> tuple[Keys, Value, Value]:
        """The tiles of [start, stop) that lie in every row's range, with keys that need no bounds.

        Given a range that is `sure` to be live, they lie in that too, and need no mask at all.
        """
        rows, length, inner = self._rows, self.length, copy.copy(self)
        low, high = self._inner_lo.text, self._inner_hi.text
        if sure:
            inner._live = inner._live_by_row = TRUE
            lo, hi = (integer(rows, bound) for bound in sure)
            if good := rows.both((*lo.checks, *hi.checks)):  # else the mask is read, and raises
                hi = rows.let(f"tl.where({good}, {hi}, 0)", I32, hi, good)
            low = f"tl.maximum(tl.max(tl.where({self._valid}, {lo}, 0)), {low})"
            high = f"tl.minimum(tl.min(tl.where({self._valid}, {hi}, {LIMIT})), {high})"
        first = f"tl.minimum(tl.maximum(tl.cdiv({low}, {length}), start), stop)"
        begin = rows.let(first, I32, name="inner_start")
        last = f"tl.minimum(tl.maximum({high} // {length}, {begin}), stop)"
        end = rows.let(last, I32, name="inner_stop")
        inner.inside, inner.ragged, inner._gaps = True, False, False
        inner.hi = rows.let(f"{end} * {length}", I32)
        return inner, begin, end

    def runs_along(self, *roots: Expr) -> bool:
        """Whether some tile is contiguous along the keys, where only a bound stops wide loads."""
        across = {*self.step.rows, *(dot.axis for dot in self.step.dots)}
        across.update(filter(None, [getattr(self.step, "feature", None)]))
        return any(
            stride is ONE and self.lane in term.free and term.op in (Op.VAR, Op.MOD)
            for e in find(Op.LOAD, *map(self.rewrite, roots))
            if not e.free.isdisjoint(across)
            for term, stride in algebra.strides(e.args[1]).items()
            if not find(Op.LOAD, term)
        )

    @property
    def filtered(self) -> bool:
        """Whether a key inside every row's range may still be dead."""
        return self._live is not TRUE or self._live_by_row is not TRUE

    def edge(self, tile: str) -> str:
        """Whether some row's range leaves out part of the tile."""
        start = f"{tile} * {self.length}"
        return f"({start} < {self._inner_lo}) | ({start} + {self.length} > {self._inner_hi})"

    def along(self, outer: Scope, tile: str, axis: Axis) -> Scope:
        """A scope with a tile's keys along `axis`, guarded by the hull of the ranges."""
        scope = outer.child()
        scope.bind(self.tile, tile)
        scope.bind(self.lane, axis.lanes, axis)
        key = scope.call(integer(scope, self.rewrite(self.step.key)), "key")
        scope.guard(scope.let(f"{tile} * {self.length} < {self.hi}", BOOL, name="is_tile?"))
        if self.inside:
            scope.source.unbounded.add(axis)
        else:
            scope.guard(scope.let(self._within(key, self.lo, self.hi), BOOL, key, name="is_key"))
        return scope

    def live(self, scope: Scope, axis: Axis) -> Value:
        """Guards a scope of rows and keys by liveness, and gives that mask."""
        if self.ragged:
            key = integer(scope, self.rewrite(self.step.key))
            scope.guard(scope.let(self._within(key, self._lo, self._hi), BOOL, key, self.row_axis))
        tests = [value(scope, c) for c in (self._live, self._live_by_row) if c is not TRUE]
        for test in tests:
            scope.guard(test)
        scope.report(tests, axis, self.row_axis)
        mask = scope.mask([axis, self.row_axis])
        assert mask
        return mask

    def needed(
        self, scope: Scope, axis: Axis, tile: str, grid: Scope, across: Axis, gaps: bool = True
    ) -> None:
        """Guards a scope of keys by whether any row wants them.

        `grid` is a scope of the rows and the same keys, which lie `across` it. Without `gaps`,
        keys that fall between the rows' ranges count as wanted.
        """
        if self._live is not TRUE:
            scope.guard(value(scope, self._live))
        if self._live_by_row is TRUE and not (gaps and self._gaps):
            return
        source, name = scope.source, scope.source.fresh("wanted")

        def any_row() -> None:
            inner = grid.child()
            mask = printer.whole(inner, self.live(inner, across), across, self.row_axis)
            found = f"tl.max({mask}.to(tl.int32), {self.row_axis.dim})"
            source.emit(f"{name} = {axis.take(found)}")

        if self._live_by_row is TRUE:
            source.emit(f"{name} = {source.full([axis], 1, 'int32')}")
            with source.block(f"if {self.edge(tile)}"):
                any_row()
        else:
            any_row()
        scope.guard(scope.let(f"{name} != 0", BOOL, axis))

    def _within(self, key: Value, lo: Value, hi: Value) -> str:
        below = f"{key} < {hi}"
        return below if self.step.lo is ZERO else f"({key} >= {lo}) & ({below})"
