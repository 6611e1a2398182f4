"""Attention as an online softmax over key tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import FLOAT, Expr, depends, exact_in, find
from compile_paged.ir.spec import Attention, Dot, dot_slot
from compile_paged.lowering.triton import merge, printer, products, schedule, tuning
from compile_paged.lowering.triton.hardware import FP8
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.lookups import Lookups
from compile_paged.lowering.triton.printer import narrowed, value
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.source import Axis, Source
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


@dataclass
class _Mixing:
    """How probabilities meet values: `(p * weight) @ value`, in `halves` products of `dtype`."""

    weight: Expr
    value: Expr
    dtype: torch.dtype
    halves: int = 1


def _mixing(step: Attention, operands: torch.dtype) -> _Mixing | None:
    weight, v = step.weight, step.value
    if v is None:
        return None
    if step.probabilities == FLOAT or operands.itemsize == 1:
        # A bfloat16 pair holds p to 16 bits. Float16 lacks the range for a weight.
        types = [torch.bfloat16] + [torch.float16] * (weight is scalar.F1)
        exact = [t for t in types if operands != FLOAT and exact_in(v, t)]
        return _Mixing(weight, v, exact[0], 2) if exact else _Mixing(weight, v, FLOAT)
    if operands == torch.float16 and weight is not scalar.F1:
        if depends(weight, step.rows):
            return _Mixing(weight, v, FLOAT)
        return _Mixing(scalar.F1, scalar.floating("mul", v, weight), operands)
    return _Mixing(weight, v, operands)


def _fp8(e: Expr) -> bool:
    return any(exact_in(e, dtype) for dtype in FP8)


def _gain(score: Expr) -> tuple[Expr, float] | None:
    """(x, c) if the score is c * x for a positive c and a sum of bare products x."""
    x, factor = score, 1.0
    while x.op in ("mul", "truediv") and x.args[1].op == "const" and x.args[1].attr > 0:
        x, factor = x.args[0], factor * x.args[1].attr ** (1 if x.op == "mul" else -1)
    bare = x.op == "slot" or (x.op == "add" and all(a.op == "slot" for a in x.args))
    return (x, factor) if bare and 1e-9 < factor <= 1 else None


def attention(source: Source, step: Attention, config: AttentionConfig) -> None:
    source.defers = True
    source.options.update(num_warps=config.warps, num_stages=config.stages)
    units = Units(step, config.rows, config.keys, lockstep=True)
    row_axis = Axis("score row", config.rows, dim=int(config.transposed))
    source.lead()
    if config.balanced:
        merge.begin(source)
    with schedule.pieces(Scope(source), units, row_axis, config.balanced) as piece:
        _Softmax(step, config, piece, row_axis).run()
        merge.finish(piece.tile, step, config)
    if config.balanced:
        merge.end(source)
    source.leave_faults()


class _Softmax:
    """Leaves `peak` and each `sum` as a column, and `mixed` as rows by features.

    Scores are rows by keys, or keys by rows when `transposed`: then a few rows fill the narrow
    side of a tensor-core product, with no padding to its height.
    """

    def __init__(
        self, step: Attention, config: AttentionConfig, piece: schedule.Piece, row_axis: Axis
    ) -> None:
        self.step, self.config, self.piece, self.row_axis = step, config, piece, row_axis
        self.keys, self.source = piece.keys, piece.rows.source
        self.key_axis = Axis("key", config.keys)
        self.across = self.key_axis if config.transposed else Axis("score key", config.keys, dim=1)
        self.dtype = products.product_type(step.operands, self.source.hardware)
        self.mixing = _mixing(step, self.dtype)
        # FP8 becomes float16 in one instruction for two values, and bfloat16 in several for one.
        # So q and p are moved into float16's range by powers of two, and the products run there.
        self.halved = (
            self.dtype == torch.bfloat16 and config.halved and all(_fp8(d.k) for d in step.dots)
        )
        self.boost = 0
        if self.halved:
            self.dtype, mixing = torch.float16, self.mixing
            if (
                mixing
                and mixing.dtype != FLOAT
                and mixing.weight is scalar.F1
                and _fp8(mixing.value)
            ):
                mixing.dtype, self.boost = self.dtype, 14
        self.gain = _gain(step.score)
        self.score = self.gain[0] if self.gain else step.score
        # With few rows, sums are kept by key as well: reducing them each time would cross warps.
        self.by_key = config.rows * config.keys <= 256 * config.warps

    def run(self) -> None:
        step, config, source, piece = self.step, self.config, self.source, self.piece
        dots = [self._parts(dot) for dot in step.dots]
        queries = self._queries(dots)
        by_row = [self.score, *step.sums, step.weight, step.live]
        by_key = [d.k for d in step.dots] + ([self.mixing.value] if self.mixing else [])
        printer.hoist(piece.rows, by_row)
        printer.hoist(piece.tile.scope, by_key)
        column = self._oriented(config.rows, 1)
        source.emit(f"peak = tl.full({column}, -INF, tl.float32)")
        for i in range(len(step.sums)):
            lengths = self._oriented(config.rows, config.keys) if self.by_key else column
            source.emit(f"sum{i} = tl.full({lengths}, 0, tl.float32)")
        if self.mixing:
            lengths = self._oriented(config.rows, merge.width(step))
            source.emit(f"mixed = tl.full({lengths}, 0, tl.float32)")
        roots: dict[Axis, list[Expr]] = {self.key_axis: [], self.across: []}
        if config.prefetch:
            roots[self.key_axis] += by_key
            roots[self.across] += by_row
        lookups = {a: Lookups(self.keys, piece.tile.scope, a, found) for a, found in roots.items()}
        for entries in lookups.values():
            entries.fetch(piece.start)
        with source.loop("tile", piece.start, piece.stop, stages=config.stages):
            self._step(dots, queries, lookups)
        self._conclude()

    def _oriented(self, rows: int, columns: int) -> list[int]:
        return [columns, rows] if self.config.transposed else [rows, columns]

    def _parts(self, dot: Dot) -> list[Dot]:
        shared = self.mixing and self.mixing.value is dot.k
        return [dot] if shared else products.parts(dot, self.dtype)

    def _tile(self, scope: Scope, e: Expr, dtype: torch.dtype, first: Axis, column: Expr) -> Value:
        return products.tile(scope, e, dtype, first, column, products.depth(column, dtype))

    def _queries(self, dots: list[list[Dot]]) -> list[list[Value]]:
        down = Axis("row", self.config.rows)
        rows, source = self.piece.tile.rows(down), self.source
        dtype = torch.bfloat16 if self.halved else self.dtype
        tiles = [[self._tile(rows, d.q, dtype, down, d.axis) for d in ds] for ds in dots]
        if not self.halved:
            return tiles
        wide = {q: rows.let(f"{q}.to(tl.float32)", FLOAT) for qs in tiles for q in qs}
        source.emit(f"largest = tl.full([{down.length}, 1], 0, tl.float32)")
        for q in wide.values():
            source.emit(f"largest = raised(largest, tl.max(tl.abs({q}), 1, keep_dims=True))")
        source.emit("stretch, shrink = float16_scales(largest)")
        source.emit(f"shrink = tl.reshape(shrink, {self._oriented(down.length, 1)})")
        half = {q: narrowed(rows, f"({x} * stretch)", self.dtype) for q, x in wide.items()}
        return [[rows.let(half[q], self.dtype) for q in qs] for qs in tiles]

    def _step(
        self, dots: list[list[Dot]], queries: list[list[Value]], lookups: dict[Axis, Lookups]
    ) -> None:
        step, source, keys, mixing = self.step, self.source, self.keys, self.mixing
        cache = keys.along(self.piece.tile.scope, "tile", self.key_axis)
        grid = keys.along(self.piece.rows, "tile", self.across)
        lookups[self.key_axis].bind(cache)
        lookups[self.across].bind(grid)
        keys.needed(cache, self.key_axis, "tile", grid, self.across)
        loaded: dict[tuple[Expr, Expr, torch.dtype], Value] = {}

        def cached(e: Expr, dtype: torch.dtype, column: Expr) -> Value:
            if (e, column, dtype) not in loaded:
                x = self._tile(cache, keys.rewrite(e), dtype, self.key_axis, column)
                loaded[e, column, dtype] = x
            return loaded[e, column, dtype]

        pairs = [
            [(q, cached(d.k, self.dtype, d.axis)) for d, q in zip(ds, qs, strict=True)]
            for ds, qs in zip(dots, queries, strict=True)
        ]
        v = cached(mixing.value, mixing.dtype, step.feature) if mixing and step.feature else None
        for entries in lookups.values():
            entries.fetch("(tile + 1)")
        self._bind_products(grid, pairs)
        live = self._scores(grid)
        self._rescale()
        along, axes = self.across.dim, (self.across, self.row_axis)

        def weighted(factor: Expr) -> str:
            if factor is scalar.F1:
                return "p"
            x = value(grid, keys.rewrite(factor))
            grid.report([x], *axes)
            return f"tl.where({live}, p * {x}, 0.0)"

        for i, factor in enumerate(step.sums):
            term = weighted(factor)
            term = term if self.by_key else f"tl.sum({term}, {along}, keep_dims=True)"
            source.emit(f"sum{i} = sum{i} * decay + {term}")
        if mixing:
            boost = f" * {2.0**self.boost}" if self.boost else ""
            source.emit(f"share = {weighted(mixing.weight)}{boost}")
            halves = [grid.let(narrowed(grid, "share", mixing.dtype), mixing.dtype).text]
            if mixing.halves == 2:
                halves.append(narrowed(grid, f"(share - {halves[0]}.to(tl.float32))", mixing.dtype))
            terms = [(f"tl.trans({v})", p) if self.config.transposed else (p, v) for p in halves]
            source.emit(f"mixed = {products.multiply(terms, self.config.tf32, 'mixed * decay')}")

    def _bind_products(self, grid: Scope, pairs: list[list[tuple[Value, Value]]]) -> None:
        slots = [dot_slot(i) for i in range(len(pairs))]
        groups = dict(zip(slots, pairs, strict=True))
        sums = [e for e in find("add", self.score) if set(e.args) == set(slots) and len(slots) == 2]
        used = scalar.substitute(self.score, dict.fromkeys(sums, scalar.F0)).free
        if sums and used.isdisjoint(slots):  # one accumulator serves both
            groups = {e: pairs[0] + pairs[1] for e in sums}
        for e, group in groups.items():
            flipped = [(k, q) if self.config.transposed else (q, k) for q, k in group]
            text = products.multiply([(a, f"tl.trans({b})") for a, b in flipped], self.config.tf32)
            grid.bind(e, f"{text} * shrink" if self.halved else text, self.across, self.row_axis)

    def _scores(self, grid: Scope) -> Value | None:
        """Leaves `scores`, -inf where dead, and guards `grid` by liveness if anything needs it."""
        step, keys, source = self.step, self.keys, self.source
        score = keys.rewrite(self.score)
        reads = [e for op in ("load", "index") for e in find(op, score) if keys.tile in e.free]
        weighted = any(factor is not scalar.F1 for factor in (step.weight, *step.sums))
        edges_only = self.config.edges and not (keys.filtered or reads or weighted)
        live = None if edges_only else keys.live(grid, self.across)
        x = printer.whole(grid, value(grid, score), self.across, self.row_axis)
        grid.report([x], self.across, self.row_axis)
        if live:
            source.emit(f"scores = tl.where({live}, {x}, -INF)")
            return live
        source.emit(f"scores = {x}")
        with source.block(f"if {keys.edge('tile')}"):
            source.emit(f"scores = tl.where({keys.live(grid.child(), self.across)}, scores, -INF)")
        return None

    def _rescale(self) -> None:
        """Leaves `p`, and the `decay` of what came before. With a gain, `peak` is in powers of 2."""
        top = f"tl.max(scores, {self.across.dim}, keep_dims=True)"
        if self.gain:
            gain = self.gain[1] / math.log(2)
            top, exponent, decay = f"{top} * {gain}", f"scores * {gain} - shift", "peak - shift"
        else:
            exponent, decay = "(scores - shift) * LOG2E", "(peak - shift) * LOG2E"
        self.source.emit(f"""
            top = raised(peak, {top})
            shift = tl.where(top == -INF, 0.0, top)
            p = tl.exp2({exponent})
            decay = tl.exp2({decay})
            peak = top
        """)

    def _conclude(self) -> None:
        source, flip = self.source, "tl.trans({})" if self.config.transposed else "{}"
        source.emit(f"row_peak = {flip.format('peak')}{' * LN2' if self.gain else ''}")
        for i in range(len(self.step.sums)):
            source.emit(f"row_sum{i} = tl.sum(sum{i}, {self.across.dim})[:, None]")
        if self.mixing:
            boost = f" * {2.0**-self.boost}" if self.boost else ""
            source.emit(f"row_mixed = {flip.format('mixed')}{boost}")
