"""The softmax loop in Gluon, for Hopper's tall tiles, where the tensor cores set the pace.

Triton has the same warps copy and multiply in turn, and gives both warp groups the same scores to
compute when there are only 64 rows. Here other warps copy, and the groups share out the columns.
"""

from __future__ import annotations

from functools import partial

from compile_paged.ir.expr import Expr
from compile_paged.ir.spec import Attention
from compile_paged.lowering.triton import merge, printer, products, schedule, staging
from compile_paged.lowering.triton.lookups import Lookups
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.softmax import Axes, Softmax, dot_parts
from compile_paged.lowering.triton.source import Axis, Source
from compile_paged.lowering.triton.staging import Ring
from compile_paged.lowering.triton.tiles import Units
from compile_paged.lowering.triton.tuning import AttentionConfig


def axes(step: Attention, config: AttentionConfig, team: int) -> Axes:
    rows, keys, warps = config.rows // config.teams, config.keys, config.warps
    down = partial(Axis, length=rows, first=team * rows)
    row = down("score row", layout=staging.sum_layout(rows, keys, warps))
    return Axes(
        row=row,
        across=row.beside("score key", keys),
        query=down("query", layout=staging.copy_layout(warps)),
        key=Axis("key", keys, layout=staging.copy_layout(staging.FILLERS)),
        output=down("row", layout=staging.sum_layout(rows, merge.width(step), warps)),
    )


def _tiles(step: Attention) -> list[tuple[Expr, Expr]]:
    """The loads of the cache, each with the var that runs across its tile."""
    assert step.value and step.feature
    keys = [(d.k, d.axis) for parts in dot_parts(step, step.operands) for d in parts]
    return list(dict.fromkeys([*keys, (step.value, step.feature)]))


def ring(source: Source, step: Attention, config: AttentionConfig) -> Ring:
    source.filler_registers = config.registers
    shapes = {tile: [config.keys, products.depth(tile[1], step.operands)] for tile in _tiles(step)}
    return Ring(source, step.operands, shapes, config.stages, config.teams)


def fetch(source: Source, step: Attention, config: AttentionConfig, ring: Ring) -> None:
    """Goes through the same pieces as the softmax, and fills the ring with their key tiles."""
    units, down = Units(step, config.rows, config.keys, lockstep=True), axes(step, config, 0).key
    row = down.beside("wanting row", config.rows)
    with schedule.pieces(Scope(source), units, row, config.balanced) as piece:
        keys, batch, loads = piece.keys, piece.tile.scope, [e for e, _ in _tiles(step)]
        printer.hoist(batch, loads)
        lookups = Lookups(keys, batch, down, loads)
        lookups.fetch(piece.start)
        with source.loop("tile", piece.start, piece.stop):
            cache = keys.along(batch, "tile", down)
            lookups.bind(cache)
            keys.needed(cache, down, "tile", keys.along(piece.rows, "tile", down), down)
            ring.fill(cache, down, {(e, v): (keys.rewrite(e), v) for e, v in _tiles(step)})
            lookups.fetch("(tile + 1)")


class StagedSoftmax(Softmax):
    def __init__(
        self,
        step: Attention,
        config: AttentionConfig,
        piece: schedule.Piece,
        axes: Axes,
        ring: Ring,
    ) -> None:
        super().__init__(step, config, piece, axes)
        self.ring = ring

    def run(self) -> None:
        source, piece = self.source, self.piece
        self._begin(self.axes.output)
        self.pairs = [
            [(self._share(q, d.axis), (d.k, d.axis)) for d, q in zip(ds, qs, strict=True)]
            for ds, qs in zip(self.dots, self._queries(), strict=True)
        ]
        source.emit(staging.PUBLISH)
        if self.config.fence:
            source.emit(
                f"portions = {staging.allocate(source, self.dtype, [self.config.rows, self.config.keys])}"
            )
        with source.block(f"if {piece.start} < {piece.stop}"):
            (self._lagged if self.config.lagged else self._in_order)()
        self._conclude()

    def _share(self, queries: Value, column: Expr) -> str:
        shape = [self.axes.row.length, products.depth(column, self.dtype)]
        return staging.allocate(self.source, self.dtype, shape, queries)

    def _in_order(self) -> None:
        with self.source.loop("tile", self.piece.start, self.piece.stop):
            self._turn(mixes_previous=False)
            self._mix_last()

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
            self.ring.free(back=2, when=f"tile > {piece.start} + 1")
            self._turn(mixes_previous=True)
        self._await_mix()
        self.ring.free(back=2, when=f"{piece.stop} > {piece.start} + 1")
        self._mix_last()

    def _turn(self, mixes_previous: bool) -> None:
        """Leaves a tile's `share`."""
        source, axes = self.source, self.axes
        grid = self.keys.along(self.piece.rows, "tile", axes.across)
        live = self._liveness(grid)
        self.ring.take()
        totals = {}
        for e, pairs in self._accumulators(self.pairs).items():
            total = source.full([axes.row, axes.across], 0, "float32")
            for i, (q, tile) in enumerate(pairs):
                k = f"{self.ring.slot(tile, back=1)}.permute((1, 0))"
                product = f"hopper.warpgroup_mma({q}, {k}, {total}, use_acc={i > 0}, is_async=True)"
                totals[e] = total = source.fresh("product")
                source.emit(f"{total} = {product}")
        if mixes_previous:
            self._mix(back=2)
        for e, total in totals.items():
            done = f"hopper.warpgroup_mma_wait({int(mixes_previous)}, deps=[{total}])"
            grid.bind(e, done, axes.across, axes.row)
        self._weigh(grid, live)

    def _round(self) -> None:
        share = printer.narrowed(self.piece.rows, "share", self.dtype)
        if self.config.fence:
            self.source.emit(f"portions.store({share})\n{staging.PUBLISH}")
            return
        operand = f"gl.DotOperandLayout(0, {self.axes.output.layout}, 2)"
        self.source.emit(f"portions = gl.convert_layout({share}, {operand})")

    def _mix(self, back: int) -> None:
        values = self.ring.slot((self.step.value, self.step.feature), back)
        decayed = f"mixed * gl.convert_layout(decay, {self.axes.output.layout})"
        operands = f"portions, {values}, {decayed}"
        self.source.emit(f"mixing = hopper.warpgroup_mma({operands}, is_async=True)")

    def _await_mix(self) -> None:
        """The product reads `portions` until it ends."""
        self.source.emit("mixed, portions = hopper.warpgroup_mma_wait(0, deps=[mixing, portions])")

    def _mix_last(self) -> None:
        self._round()
        self._mix(back=1)
        self._await_mix()
        self.ring.free(back=1)
