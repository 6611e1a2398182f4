"""The softmax loop in Gluon, for Hopper's tall tiles, where the tensor cores set the pace.

Triton waits for each product before it goes on, and gives both warp groups the same scores to
compute when there are only 64 rows. Here the copies and the products are scheduled by hand.
"""

from __future__ import annotations

from compile_paged.ir.expr import BOOL, Expr
from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, printer, products, staging
from compile_paged.lowering.triton.lookups import Lookups
from compile_paged.lowering.triton.scope import Value
from compile_paged.lowering.triton.softmax import Axes, Softmax
from compile_paged.lowering.triton.source import Axis
from compile_paged.lowering.triton.tuning import AttentionConfig


class StagedSoftmax(Softmax):
    """Each tile of the cache has a ring of `stages` buffers, and tile i lies in `i % stages`."""

    @staticmethod
    def axes_for(step: Attention, config: AttentionConfig) -> Axes:
        copied = staging.copy_layout(config.warps)
        scores, mixed = (
            staging.sum_layout(config.rows, n, config.warps)
            for n in (config.keys, merge.width(step))
        )
        row = Axis("score row", config.rows, layout=scores)
        return Axes(
            row=row,
            across=row.beside("score key", config.keys),
            query=Axis("query", config.rows, layout=copied),
            key=Axis("key", config.keys, layout=copied),
            output=Axis("row", config.rows, layout=mixed),
        )

    def run(self) -> None:
        source, config, piece, step = self.source, self.config, self.piece, self.step
        assert step.value and step.feature
        self.ahead = config.stages - 1 - config.lagged
        self.shared_rows = config.fence
        tiles = [(d.k, d.axis) for ds in self.dots for d in ds] + [(step.value, step.feature)]
        self.rings = {
            (e, column): self._allocate([config.stages, config.keys, self._depth(column)])
            for e, column in dict.fromkeys(tiles)
        }
        self.values = self.rings[tiles[-1]]
        self._begin(self.axes.output)
        self.lookups = Lookups(self.keys, piece.tile.scope, self.axes.key, self.key_terms)
        self.lookups.fetch(piece.start)
        for i in range(self.ahead):
            self._copy(f"({piece.start} + {i})")
        self.pairs = [
            [
                (self._allocate([config.rows, self._depth(d.axis)], q), self.rings[d.k, d.axis])
                for d, q in zip(ds, qs, strict=True)
            ]
            for ds, qs in zip(self.dots, self._queries(), strict=True)
        ]
        source.emit(staging.PUBLISH)
        if self.shared_rows:
            source.emit(f"portions = {self._allocate([config.rows, config.keys])}")
        with source.block(f"if {piece.start} < {piece.stop}"):
            (self._lagged if config.lagged else self._in_order)()
        staging.release(source, *self.rings.values())
        self._conclude()

    def _depth(self, column: Expr) -> int:
        return products.depth(column, self.dtype)

    def _allocate(self, shape: list[int], initial: Value | None = None) -> str:
        return staging.allocate(self.source, self.dtype, shape, initial)

    def _copy(self, tile: str) -> None:
        """Start to fill a tile's buffers. Keys that are not wanted become zeros."""
        keys, axes, piece = self.keys, self.axes, self.piece
        cache = keys.along(piece.tile.scope, tile, axes.key)
        cache.guard(cache.let(f"{tile} < {piece.stop}", BOOL))
        self.lookups.bind(cache)
        keys.needed(cache, axes.key, tile, keys.along(piece.rows, tile, axes.across), axes.across)
        for (e, column), ring in self.rings.items():
            staging.copy(cache, keys.rewrite(e), axes.key, column, self._slot(ring, tile))
        self.source.emit(staging.COMMIT)
        self.lookups.fetch(f"({tile} + 1)")

    def _slot(self, ring: str, tile: str) -> str:
        return f"{ring}.index({tile} % {self.config.stages})"

    def _in_order(self) -> None:
        with self.source.loop("tile", self.piece.start, self.piece.stop):
            self._turn(mixes_previous=False)
            self._round()
            self._mix("tile")
            self._await_mix()

    def _lagged(self) -> None:
        """A mix is awaited in the next turn: ptxas would move a wait above the softmax."""
        source, piece = self.source, self.piece
        source.emit(f"tile = {piece.start}")
        self._turn(mixes_previous=False)
        self._round()
        source.emit("mixing = hopper.warpgroup_mma_init(mixed)")
        with source.loop("turn", f"{piece.start} + 1", piece.stop):
            source.emit("tile = turn")
            self._await_mix()
            self._round()
            self._turn(mixes_previous=True)
        self._await_mix()
        self._round()
        self._mix(f"({piece.stop} - 1)")
        self._await_mix()

    def _turn(self, mixes_previous: bool) -> None:
        """Leaves a tile's `share`."""
        source, axes = self.source, self.axes
        staging.await_copies(source, self.ahead - 1)
        if self.config.early:
            self._copy(f"(tile + {self.ahead})")
        totals = {}
        for e, pairs in self._accumulators(self.pairs).items():
            total = source.full([axes.row, axes.across], 0, "float32")
            for i, (q, ring) in enumerate(pairs):
                k = f"{self._slot(ring, 'tile')}.permute((1, 0))"
                product = f"hopper.warpgroup_mma({q}, {k}, {total}, use_acc={i > 0}, is_async=True)"
                totals[e] = total = source.fresh("product")
                source.emit(f"{total} = {product}")
        if mixes_previous:
            self._mix("(tile - 1)")
        if not self.config.early:
            self._copy(f"(tile + {self.ahead})")
        grid = self.keys.along(self.piece.rows, "tile", axes.across)
        live = self._liveness(grid)
        for e, total in totals.items():
            done = f"hopper.warpgroup_mma_wait({int(mixes_previous)}, deps=[{total}])"
            grid.bind(e, done, axes.across, axes.row)
        self._weigh(grid, live)

    def _round(self) -> None:
        share = printer.narrowed(self.piece.rows, "share", self.dtype)
        if self.shared_rows:
            self.source.emit(f"portions.store({share})\n{staging.PUBLISH}")
            return
        operand = f"gl.DotOperandLayout(0, {self.axes.output.layout}, 2)"
        self.source.emit(f"portions = gl.convert_layout({share}, {operand})")

    def _mix(self, tile: str) -> None:
        decayed = f"mixed * gl.convert_layout(decay, {self.axes.output.layout})"
        operands = f"portions, {self._slot(self.values, tile)}, {decayed}"
        self.source.emit(f"mixing = hopper.warpgroup_mma({operands}, is_async=True)")

    def _await_mix(self) -> None:
        """The product reads `portions` until it ends."""
        self.source.emit("mixed, portions = hopper.warpgroup_mma_wait(0, deps=[mixing, portions])")
