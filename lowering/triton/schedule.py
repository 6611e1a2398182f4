"""Which program takes which key tiles.

A plain grid gives each unit a program. A balanced one has as many programs as the GPU runs at
once, and `device/schedule.py` shares out the tiles.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from compile_paged.ir.expr import BOOL, TRUE
from compile_paged.lowering.ranges import ceil_div
from compile_paged.lowering.triton.device.schedule import LEAST_SHARE
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.prefixes import Sharing
from compile_paged.lowering.triton.printer import unflatten
from compile_paged.lowering.triton.scope import I32, Scope
from compile_paged.lowering.triton.tiles import Keys, Tile, Units
from compile_paged.lowering.triton.writer import Axis, Source

_SHARE = ("done", "reach", "opens", "pieces")


@dataclass
class Piece:
    """Key tiles [start, stop) of a unit. In a balanced schedule, `run_share` names the rest."""

    tile: Tile
    rows: Scope
    keys: Keys


@contextmanager
def pieces(
    source: Source,
    units: Units,
    row_axis: Axis,
    balanced: bool,
    window: bool = False,
    sharing: Sharing | None = None,
) -> Iterator[Piece]:
    """The body runs for each piece that has a valid row. A `window` limits the rows as well.

    With `sharing`, a piece is of one `segment` of a bundle of `members`.
    """
    source.declare("first_unit", "units")
    if balanced:
        _costs(source, units, sharing)
    parameters = "unit", *_SHARE * balanced, *("segment", "members") * bool(sharing)
    with source.function("piece", *parameters), ExitStack() as blocks:
        tile = units.open(Scope(source), "unit")
        if window:
            _clip(tile)
        if sharing:
            sharing.narrow(tile)
        rows = tile.rows(row_axis)
        if window or units.step.valid is not TRUE:
            some = f"if tl.max({rows.mask([row_axis])}.to(tl.int32)) > 0"
            blocks.enter_context(source.block(some))
        keys = Keys(tile, rows, row_axis)
        if balanced:
            source.emit(f"start = {keys.first} + tl.minimum(done, {keys.count})")
            source.emit(f"stop = {keys.first} + tl.minimum(reach, {keys.count})")
        else:
            source.emit(f"start = {keys.first}\nstop = start + {keys.count}")
        yield Piece(tile, rows, keys)
    if sharing:
        with source.function("segments", "unit", *_SHARE):
            record = sharing.record(units.open(Scope(source), "unit").scope)
            share = f"{record}, unit, {', '.join(_SHARE)}, KEYS={units.keys}"
            source.emit(f"run_segments({source.closure('piece')}, {share})")
    source.clear_faults()
    if balanced:
        source.declare("lanes")
        work = source.closure("segments" if sharing else "piece")
        share = f"first_unit, units, lanes, OVERHEAD={units.overhead}"
        source.emit(f"run_share({source.closure('costs')}, {work}, {share})")
    else:  # backwards, because under a causal mask the later rows take longer
        source.emit(f"piece(first_unit + units - 1 - tl.program_id(0), {source.captured('piece')})")


def _costs(source: Source, units: Units, sharing: Sharing | None) -> None:
    with source.function("costs", "unit", "exists"):
        scope, axis = Scope(source), Axis("unit", 0, rank=1)  # the caller sets its length
        scope.guard(scope.let("exists", BOOL, axis))
        unflatten(scope, scope.let("unit", I32, axis), units.digits)
        cost = sharing and f"bundle_costs({sharing.record(scope)}, exists, KEYS={units.keys})"
        source.emit(f"return {cost or units.cost(scope, axis)}")


def _clip(tile: Tile) -> None:
    """Keep the rows whose points, counted over the batch and the rows, lie in the window."""
    scope = tile.scope
    scope.source.declare("first_point", "points")
    scope.source.emit(f"origin = first_point - {tile.base}")
    end = scope.let(f"tl.minimum({tile.first} + {tile.count}, origin + points)", I32)
    tile.first = scope.let(f"tl.maximum({tile.first}, origin)", I32, name="first_row")
    tile.count = scope.let(f"{end} - {tile.first}", I32, name="rows")


def balance(plan: Plan, units: Units, count: int, capacity: int) -> tuple[int, int]:
    """The programs and the lanes of a balanced launch over `count` units."""
    lanes = 1
    for digit in reversed(units.alike):
        wider = lanes * plan.count(digit)
        if capacity % wider > capacity // 14:  # that many programs would stand idle
            break
        lanes = wider
    tiles = ceil_div(plan.count(units.step.key), units.keys) + units.overhead
    least = units.overhead + LEAST_SHARE.value
    shares = min(capacity // lanes, ceil_div(ceil_div(count, lanes) * tiles, least))
    return lanes * shares, lanes
