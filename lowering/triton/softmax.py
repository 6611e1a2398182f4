"""The online softmax over the key tiles of one piece of attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import FLOAT, Expr, depends, exact_in, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, dot_slot
from compile_paged.lowering.triton import masks, printer, products, schedule
from compile_paged.lowering.triton.hardware import FP8
from compile_paged.lowering.triton.lookups import Lookups
from compile_paged.lowering.triton.printer import narrowed, value
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.tiles import Keys
from compile_paged.lowering.triton.tuning import AttentionConfig
from compile_paged.lowering.triton.writer import Axis

T = TypeVar("T")


@dataclass(frozen=True)
class Axes:
    row: Axis  # of the scores
    across: Axis  # the keys of the scores
    query: Axis  # down a tile of queries, or of results
    key: Axis  # down a tile of the cache

    @staticmethod
    def of(config: AttentionConfig) -> Axes:
        row, down = Axis("score row", config.rows), Axis("row", config.rows)
        return Axes(row, row.beside("score key", config.keys), down, Axis("key", config.keys))


@dataclass
class _Mixing:
    """How probabilities meet values: `(p * weight) @ value`, in `halves` products of `dtype`."""

    weight: Expr
    values: tuple[Expr, ...]  # their parts, each over the `column`
    column: Expr
    dtype: torch.dtype
    halves: int = 1


def _mixing(step: Attention, operands: torch.dtype, unpacks: bool) -> _Mixing | None:
    weight, values = step.weight, products.values(step, unpacks)
    if not (values and step.value):
        return None
    plain = _Mixing(weight, values.parts, values.word, operands)
    if step.probabilities == FLOAT or operands.itemsize == 1:
        # A bfloat16 pair holds p to 16 bits. Float16 lacks the range for a weight.
        types = [torch.bfloat16] + [torch.float16] * (weight is scalar.F1)
        exact = [t for t in types if operands != FLOAT and exact_in(step.value, t)]
        return replace(plain, dtype=exact[0], halves=2) if exact else replace(plain, dtype=FLOAT)
    if operands == torch.float16 and weight is not scalar.F1:
        if depends(weight, step.rows):
            return replace(plain, dtype=FLOAT)
        weighted = tuple(scalar.floating(Op.MUL, v, weight) for v in values.parts)
        return replace(plain, weight=scalar.F1, values=weighted)
    return plain


def _interleaved(parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return f"tl.interleave({_interleaved(parts[::2])}, {_interleaved(parts[1::2])})"


def _fp8(e: Expr) -> bool:
    return any(exact_in(e, dtype) for dtype in FP8)


def _gain(score: Expr) -> tuple[Expr, float]:
    """(x, c) if the score is c * x for some c > 0 and a sum of bare products x; else (score, 1)."""
    x, factor = score, 1.0
    while x.op in (Op.MUL, Op.TRUEDIV) and x.args[1].op == Op.CONST and x.args[1].attr > 0:
        x, factor = x.args[0], factor * x.args[1].attr ** (1 if x.op == Op.MUL else -1)
    bare = x.op == Op.SLOT or (x.op == Op.ADD and all(a.op == Op.SLOT for a in x.args))
    return (x, factor) if bare and 1e-9 < factor <= 1 else (score, 1.0)


class Softmax:
    """Leaves `row_peak` and each `row_sum` as a column, and `mixed` as rows by features."""

    def __init__(
        self, step: Attention, config: AttentionConfig, piece: schedule.Piece, axes: Axes
    ) -> None:
        self.step, self.config, self.piece, self.axes = step, config, piece, axes
        self.keys, self.source = piece.keys, piece.rows.source
        self.dtype = products.product_type(step.operands, self.source.hardware)
        self.mixing = mixing = _mixing(step, self.dtype, config.unpacks)
        # FP8 becomes float16 in one instruction for two values, and bfloat16 in several for one.
        # So q and p are moved into float16's range by powers of two, and the products run there.
        self.halved = self.dtype == torch.bfloat16 and all(_fp8(d.k) for d in step.dots)
        self.boost = 0
        if self.halved:
            self.dtype = torch.float16
            plain = mixing and mixing.dtype != FLOAT and mixing.weight is scalar.F1
            if mixing and plain and all(map(_fp8, mixing.values)):
                mixing.dtype, self.boost = self.dtype, 14
        self.score, self.gain = _gain(step.score)
        self.dots = [
            products.parts(dot, step.key, self.dtype, config.unpacks, shared=dot.k is step.value)
            for dot in step.dots
        ]
        # With few rows, sums are kept by key as well: reducing them each time would cross warps.
        self.by_key = axes.row.length * config.keys <= 512 * config.warps
        self.row_terms = [self.score, *step.sums, step.weight]
        self.key_terms = [d.k for d in step.dots] + [*(mixing.values if mixing else ())]
        self.mixed = [f"mixed{i}" for i in range(len(mixing.values) if mixing else 0)]

    def run(self) -> None:
        queries = self._queries()
        self._begin()
        keys, live = self.keys, self.step.live
        sure = masks.surely_live(live, self.step.key) if keys.filtered else None
        if not (sure or keys.runs_along(live, *self.row_terms, *self.key_terms)):
            self._loop(queries, keys, "start", "stop")
        else:
            inner, begin, end = keys.interior(sure)
            self._loop(queries, inner, begin.text, end.text)
            with self.source.loop("turn", "start", f"stop - ({end} - {begin})", stages=2):
                self.source.emit(f"tile = tl.where(turn < {begin}, turn, turn + {end} - {begin})")
                self._step(queries, keys, {})
        self._conclude()

    def _loop(self, queries: list[list[Value]], keys: Keys, start: str, stop: str) -> None:
        axes, batch, mask = self.axes, self.piece.tile.scope, [self.step.live] * keys.filtered
        roots = {axes.key: self.key_terms, axes.across: self.row_terms + mask}
        lookups = {a: Lookups(keys, batch, a, found) for a, found in roots.items()}
        for entries in lookups.values():
            entries.fetch(start)
        with self.source.loop("tile", start, stop, stages=self.config.stages):
            self._step(queries, keys, lookups)

    def _queries(self) -> list[list[Value]]:
        down, source = self.axes.query, self.source
        rows = self.piece.tile.rows(down)
        dtype = torch.bfloat16 if self.halved else self.dtype
        tiles = [[products.tile(rows, d.q, dtype, down, d.axis) for d in ds] for ds in self.dots]
        if not self.halved:
            return tiles
        wide = {q: rows.let(f"{q}.to(tl.float32)", FLOAT) for qs in tiles for q in qs}
        source.emit(f"largest = {source.full([down], 0, 'float32')}")
        for q in wide.values():
            source.emit(f"largest = raised(largest, tl.max(tl.abs({q}), 1, keep_dims=True))")
        source.emit("stretch, shrink = float16_scales(largest)")
        half = {q: narrowed(rows, f"({x} * stretch)", self.dtype) for q, x in wide.items()}
        return [[rows.let(half[q], self.dtype) for q in qs] for qs in tiles]

    def _begin(self) -> None:
        source, row = self.source, self.axes.row
        printer.hoist(self.piece.rows, [*self.row_terms, self.step.live])
        printer.hoist(self.piece.tile.scope, self.key_terms)
        source.emit(f"peak = {source.full([row], '-INF', 'float32')}")
        for i in range(len(self.step.sums)):
            axes = [row, self.axes.across] if self.by_key else [row]
            source.emit(f"sum{i} = {source.full(axes, 0, 'float32')}")
        if self.mixing:
            axes = [row, row.beside("feature", products.depth(self.mixing.column, FLOAT))]
            for name in self.mixed:
                source.emit(f"{name} = {source.full(axes, 0, 'float32')}")

    def _step(self, queries: list[list[Value]], keys: Keys, lookups: dict[Axis, Lookups]) -> None:
        mixing, axes = self.mixing, self.axes
        tf32 = self.config.tf32
        cache = keys.along(self.piece.tile.scope, "tile", axes.key)
        grid = keys.along(self.piece.rows, "tile", axes.across)
        for axis, entries in lookups.items():
            entries.bind(cache if axis is axes.key else grid)
        keys.needed(cache, axes.key, "tile", grid, axes.across)
        loaded: dict[tuple[Expr, Expr, torch.dtype], Value] = {}

        def cached(e: Expr, dtype: torch.dtype, column: Expr) -> Value:
            if (e, column, dtype) not in loaded:
                masked = not (mixing and e in mixing.values)
                x = products.tile(cache, keys.rewrite(e), dtype, axes.key, column, masked)
                loaded[e, column, dtype] = x
            return loaded[e, column, dtype]

        pairs = [
            [(q, cached(d.k, self.dtype, d.axis)) for d, q in zip(ds, qs, strict=True)]
            for ds, qs in zip(self.dots, queries, strict=True)
        ]
        values = [cached(v, mixing.dtype, mixing.column) for v in mixing.values] if mixing else []
        for entries in lookups.values():
            entries.fetch("(tile + 1)")
        for e, group in self._accumulators(pairs).items():
            terms = [(q, f"tl.trans({k})") for q, k in group]
            text = products.multiply(terms, tf32) + " * shrink" * self.halved
            grid.bind(e, text, axes.across, axes.row)
        halves = self._weigh(keys, grid, self._liveness(keys, grid))
        for name, v in zip(self.mixed, values, strict=True):
            mixes = [(p, v) for p in halves]
            self.source.emit(f"{name} = {products.multiply(mixes, tf32, f'{name} * decay')}")

    def _accumulators(self, parts: Sequence[list[T]]) -> dict[Expr, list[T]]:
        """The parts of the dots, by what they add up to. Two that are only added share a sum."""
        slots = [dot_slot(i) for i in range(len(parts))]
        sums = [
            e for e in find(Op.ADD, self.score) if set(e.args) == set(slots) and len(slots) == 2
        ]
        used = scalar.substitute(self.score, dict.fromkeys(sums, scalar.F0)).free
        if sums and used.isdisjoint(slots):
            return {e: parts[0] + parts[1] for e in sums}
        return dict(zip(slots, parts, strict=True))

    def _liveness(self, keys: Keys, grid: Scope) -> Value | None:
        """Guards `grid` by liveness, unless a mask on the tiles at the edges will do."""
        if keys.inside and not keys.filtered:
            return None
        step = self.step
        score = keys.rewrite(self.score)
        reads = [e for op in ("load", "index") for e in find(op, score) if keys.tile in e.free]
        weighted = any(factor is not scalar.F1 for factor in (step.weight, *step.sums))
        edges_only = self.config.edges and not (keys.filtered or reads or weighted)
        return None if edges_only else keys.live(grid, self.axes.across)

    def _weigh(self, keys: Keys, grid: Scope, live: Value | None) -> list[str]:
        """From the dots to the sums, and the operands that add up to each key's share."""
        source, mixing = self.source, self.mixing
        across, row = self.axes.across, self.axes.row
        x = printer.whole(grid, value(grid, keys.rewrite(self.score)), across, row)
        grid.report([x], across, row)
        source.emit(f"scores = tl.where({live}, {x}, -INF)" if live else f"scores = {x}")
        if not (live or keys.inside):
            with source.block(f"if {keys.edge('tile')}"):
                source.emit(f"scores = tl.where({keys.live(grid.child(), across)}, scores, -INF)")
        source.emit(f"p, decay, peak = reweigh(scores, peak, GAIN={self.gain})")

        def weighted(factor: Expr) -> str:
            if factor is scalar.F1:
                return "p"
            x = value(grid, keys.rewrite(factor))
            grid.report([x], across, row)
            return f"tl.where({live}, p * {x}, 0.0)" if live else f"(p * {x})"

        for i, factor in enumerate(self.step.sums):
            term = weighted(factor)
            term = term if self.by_key else f"tl.sum({term}, 1, keep_dims=True)"
            source.emit(f"sum{i} = sum{i} * decay + {term}")
        if not mixing:
            return []
        boost = f" * {2.0**self.boost}" if self.boost else ""
        source.emit(f"share = {weighted(mixing.weight)}{boost}")
        high = grid.let(narrowed(grid, "share", mixing.dtype), mixing.dtype).text
        low = narrowed(grid, f"(share - {high}.to(tl.float32))", mixing.dtype)
        return [high, low][: mixing.halves]

    def _conclude(self) -> None:
        source, down = self.source, self.axes.query
        source.emit(f"row_peak = true_peak(peak, GAIN={self.gain})")
        for i in range(len(self.step.sums)):
            source.emit(f"row_sum{i} = {down.take(f'tl.sum(sum{i}, 1)')}")
        if self.mixed:
            boost = f" * {2.0**-self.boost}" if self.boost else ""
            source.emit(f"mixed = {_interleaved(self.mixed)}{boost}")
