"""The indexer's logits. Heads are pooled in registers; with a rank, rows go a chunk at a time."""

from __future__ import annotations

import functools

from compile_paged.ir.expr import BOOL, FLOAT, Expr, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import HEAD_SUM, LOGIT, Indexer, dot_slot
from compile_paged.lowering.ranges import ceil_div
from compile_paged.lowering.triton import printer, products, schedule, topk, tuning
from compile_paged.lowering.triton.lookups import Lookups
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.printer import value
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.tuning import IndexerConfig
from compile_paged.lowering.triton.writer import Axis, Source

# What a padding head counts as, the pool of one block of heads, and that of two blocks.
_POOLS = {
    "sum": ("0.0", "tl.sum({}, 2)", "{} + {}"),
    "max": ("-INF", "tl.reshape(row_max({}), {shape})", "nan_max({}, {})"),
}


def plan(plan: Plan, step: Indexer) -> None:
    points = plan.bounded(plan.count(*step.batch, *step.rows), "rows")
    width = plan.bounded(plan.count(step.key), "keys")
    if not points * width * (plan.count(step.rank) if step.rank else 1):
        return
    binary, config = plan.fitting(indexer, step, tuning.indexer(plan, step))
    units = config.units(step)
    pitch = ceil_div(width, config.keys) * config.keys
    chunk = points
    if step.rank:
        k = plan.count(step.rank)
        chunk = ceil_div(points, ceil_div(points, max(plan.call.workspace // (4 * (pitch + k)), 1)))
        plan.reserve("logits", chunk * pitch)
        plan.reserve("winners", chunk * k)
        selector = plan.kernel(topk.topk, step, tuning.topk(plan, step, binary.source.reports))
    capacity = plan.capacity(binary)
    group, tiles = plan.number(units.group), plan.count(units.tile)
    for first in range(0, points, chunk):
        count = min(chunk, points - first)
        # A tile of a packed batch is numbered by its first token, which may lie before the chunk.
        back = plan.number(units.block) - 1 if step.runs else 0
        ends = [p // group * tiles + p % group // config.rows for p in (first, first + count - 1)]
        first_unit = max(ends[0] - back * tiles, 0)
        span = ends[1] + 1 - first_unit
        programs, lanes = schedule.balance(plan, units, span, capacity)
        window = {"first_point": first, "points": count, "pitch": pitch}
        plan.launch_deferring(
            binary, programs, first_unit=first_unit, units=span, lanes=lanes, **window
        )
        if step.rank:
            plan.launch(selector, count, **window)
        else:
            plan.check(binary)


def indexer(source: Source, step: Indexer, config: IndexerConfig) -> None:
    """Scores are keys by (row, head), so that pooling the heads stays within a few threads."""
    source.defers = True
    source.threads(config.warps, config.stages)
    row_axis = Axis("row", config.rows, dim=1)
    source.lead()
    with schedule.pieces(source, config.units(step), row_axis, balanced=True, window=True) as piece:
        _Logits(step, config, piece, row_axis).run()


class _Logits:
    def __init__(
        self, step: Indexer, config: IndexerConfig, piece: schedule.Piece, row_axis: Axis
    ) -> None:
        self.step, self.config, self.piece, self.row_axis = step, config, piece, row_axis
        self.source, self.keys = piece.rows.source, piece.keys
        self.key_axis = Axis("key", config.keys)
        self.pair_axis = Axis("pair", config.rows * config.heads, dim=1)
        self.dtype = products.product_type(step.operands, self.source.hardware)
        self.dots = [products.parts(dot, step.key, self.dtype, config.unpacks) for dot in step.dots]

    def _pairs(self, axis: Axis, block: int) -> Scope:
        """A scope with each row's `block`-th group of heads along `axis`."""
        heads, head = self.config.heads, self.step.head
        scope = self.piece.tile.rows(axis, f"{axis.lanes} // {heads}")
        lanes = scope.bind(head, f"{axis.lanes} % {heads} + {block * heads}", axis)
        if head.extent.op != Op.CONST or head.extent.attr % heads:
            scope.guard(scope.let(f"{lanes} < {value(scope, head.extent)}", BOOL, lanes))
        return scope

    def _tile(self, scope: Scope, e: Expr, first: Axis, column: Expr) -> Value:
        return products.tile(scope, e, self.dtype, first, column)

    def run(self) -> None:
        step, source, piece = self.step, self.source, self.piece
        down, blocks = Axis("query", self.pair_axis.length), []
        for block in range(self.config.blocks):
            scope, pairs = self._pairs(down, block), self._pairs(self.pair_axis, block)
            printer.hoist(pairs, [step.term])
            blocks.append(
                (pairs, [[self._tile(scope, d.q, down, d.axis) for d in ds] for ds in self.dots])
            )
        printer.hoist(piece.rows, [step.logit, step.live])
        printer.hoist(piece.tile.scope, [dot.k for dot in step.dots])
        roots = [step.term, step.logit, *(dot.k for dot in step.dots)]
        lookups = Lookups(self.keys, piece.tile.scope, self.key_axis, roots)
        lookups.fetch("start")
        with source.loop("tile", "start", "stop", stages=self.config.stages):
            self._step(blocks, lookups)
            lookups.fetch("(tile + 1)")
        if not step.rank:
            width, length = printer.integer(piece.rows, step.key.extent), self.config.keys
            tiles = f"({width} + {length - 1}) // {length}"
            first = f"tl.where({self.keys.count} > 0, {self.keys.first}, 0)"
            with source.block("if opens"):
                for start, stop in ((0, first), (f"{first} + {self.keys.count}", tiles)):
                    with source.loop(name := source.fresh("dead"), start, stop):
                        self._store(name, value(piece.rows.child(), step.fill).text)

    def _step(self, blocks: list[tuple[Scope, list[list[Value]]]], lookups: Lookups) -> None:
        step, keys, config, key_axis = self.step, self.keys, self.config, self.key_axis
        # A key that no row wants cannot reach a logit, but its bad index must not raise either.
        indirect = bool(find(Op.INDEX, step.term, *(dot.k for dot in step.dots)))
        cache = keys.along(self.piece.tile.scope, "tile", key_axis)
        grid = keys.along(self.piece.rows, "tile", key_axis)
        lookups.bind(cache)
        lookups.bind(grid)
        keys.needed(cache, key_axis, "tile", grid, key_axis, gaps=indirect)
        tiles = [
            [self._tile(cache, keys.rewrite(d.k), key_axis, d.axis) for d in ds] for ds in self.dots
        ]
        sums, shape = [], [config.keys, config.rows]
        neutral, pool, combine = _POOLS[step.pool]
        for pairs, queries in blocks:
            scope = keys.along(pairs, "tile", key_axis)
            lookups.bind(scope)
            for guard in cache.guards:
                scope.guard(guard)
            for i, (ks, qs) in enumerate(zip(tiles, queries, strict=True)):
                terms = [(k, f"tl.trans({q})") for k, q in zip(ks, qs, strict=True)]
                scope.bind(
                    dot_slot(i), products.multiply(terms, config.tf32), key_axis, self.pair_axis
                )
            term = value(scope, keys.rewrite(step.term))
            scope.report([term], key_axis, self.pair_axis)
            text = printer.whole(scope, term, key_axis, self.pair_axis).text
            if step.head.extent.op != Op.CONST or step.head.extent.attr % config.heads:
                text = f"tl.where({scope.mask([self.pair_axis])}, {text}, {neutral})"
            sums.append(pool.format(f"tl.reshape({text}, {[*shape, config.heads]})", shape=shape))
        grid.bind(HEAD_SUM, functools.reduce(combine.format, sums), key_axis, self.row_axis)
        live = keys.live(grid, key_axis)
        logit = value(grid, keys.rewrite(step.logit))
        grid.report([logit], key_axis, self.row_axis)
        logit = printer.whole(grid, logit, key_axis, self.row_axis)
        self._store("tile", f"tl.where({live}, {logit}, {value(grid, step.fill)})")

    def _store(self, tile: str, logits: str) -> None:
        step, scope, axes = self.step, self.piece.rows.child(), (self.key_axis, self.row_axis)
        if step.rank:
            self.source.declare("pitch")
            self.source.offsets.add("pitch")
            line = (
                f"({self.piece.tile.first} - origin + {self.row_axis.lanes}).to(tl.int64) * pitch"
            )
            place = f"{self.source.region('logits', FLOAT)} + {line}"
            place += f" + ({tile} * {self.config.keys} + {self.key_axis.lanes})"
            self.source.emit(f"tl.store({place}, {logits}, {scope.mask([self.row_axis])})")
            return
        printer.lay(scope, step.key, self.key_axis, f"{tile} * {self.config.keys}")
        scope.bind(
            LOGIT, f"tl.broadcast_to({logits}, [{self.config.keys}, {self.config.rows}])", *axes
        )
        for output in step.outputs:
            printer.store(scope, output, *axes)
