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
from compile_paged.lowering.triton.staging import Ring
from compile_paged.lowering.triton.tuning import AttentionConfig
from compile_paged.lowering.triton.writer import Axis, Source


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
    shapes = {tile: [config.keys, products.depth(tile[1], step.operands)] for tile in _tiles(step)}
    return Ring(source, step.operands, shapes, config.stages, config.teams)


def fetch(source: Source, step: Attention, config: AttentionConfig, ring: Ring) -> None:
    """Goes through the same pieces as the softmax, and fills the ring with their key tiles."""
    units, down = config.units(step), axes(step, config, 0).key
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
        with source.loop("tile", piece.start, piece.stop):
            self._turn()
        self._conclude()

    def _share(self, queries: Value, column: Expr) -> str:
        shape = [self.axes.row.length, products.depth(column, self.dtype)]
        return staging.allocate(self.source, self.dtype, shape, queries)

    def _turn(self) -> None:
        source, axes, ring = self.source, self.axes, self.ring
        grid = self.keys.along(self.piece.rows, "tile", axes.across)
        live = self._liveness(grid)
        ring.take()
        totals = {}
        for e, pairs in self._accumulators(self.pairs).items():
            total = source.full([axes.row, axes.across], 0, "float32")
            for i, (q, tile) in enumerate(pairs):
                k = f"{ring.slot(tile)}.permute((1, 0))"
                product = f"hopper.warpgroup_mma({q}, {k}, {total}, use_acc={i > 0}, is_async=True)"
                totals[e] = total = source.fresh("product")
                source.emit(f"{total} = {product}")
        for e, total in totals.items():
            grid.bind(e, f"hopper.warpgroup_mma_wait(0, deps=[{total}])", axes.across, axes.row)
        (share,) = self._weigh(grid, live)
        values, layout = ring.slot((self.step.value, self.step.feature)), axes.output.layout
        source.emit(f"""
            portions = gl.convert_layout({share}, gl.DotOperandLayout(0, {layout}, 2))
            mixed = mixed * gl.convert_layout(decay, {layout})
            mixed = hopper.warpgroup_mma(portions, {values}, mixed)
        """)
        ring.free()
