"""Which program takes which key tiles. Lengths are read on the device.

A plain grid gives each unit a program. A balanced one has as many programs as the GPU runs at
once, in `lanes` that each take every `lanes`-th unit. A lane lays its units' costs end to end and
cuts them into equal shares, so a long context is split and short ones are packed together.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, TRUE
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.printer import integer
from compile_paged.lowering.triton.ranges import LIMIT, ceil_div
from compile_paged.lowering.triton.scope import I32, Scope
from compile_paged.lowering.triton.tiles import Keys, Tile, Units
from compile_paged.lowering.triton.writer import Axis

_OVERHEAD = 1  # what starting a unit costs, in key tiles
_LEAST_SHARE = 3  # in key tiles: below this, merging costs more than splitting saves


@dataclass
class Piece:
    """Key tiles [start, stop) of a unit.

    In a balanced schedule the unit spans costs [begin, end), of which this program has those from
    `at` to `limit`, and each has `quota`. Those names are in scope.
    """

    tile: Tile
    rows: Scope
    keys: Keys
    start: str
    stop: str


@contextmanager
def pieces(
    root: Scope, units: Units, row_axis: Axis, balanced: bool, window: bool = False
) -> Iterator[Piece]:
    """The body runs for each piece that has a valid row. A `window` limits the rows as well."""
    source = root.source
    source.declare("first_unit", "units")
    with ExitStack() as blocks:
        if balanced:
            blocks.enter_context(_walk(root, units))
        else:  # backwards, because under a causal mask the later rows take longer
            source.emit("unit = first_unit + units - 1 - tl.program_id(0)")
        tile = units.open(root, "unit")
        if window:
            _clip(tile)
        rows = tile.rows(row_axis)
        if window or units.step.valid is not TRUE:
            blocks.enter_context(
                source.block(f"if tl.max({rows.mask([row_axis])}.to(tl.int32)) > 0")
            )
        keys = Keys(tile, rows, row_axis)
        if balanced:
            # Costs are estimates, so the last piece takes whatever tiles are left.
            source.emit(f"""
                done = tl.minimum(tl.maximum(at - begin - {_OVERHEAD}, 0), {keys.count})
                reach = tl.minimum(tl.maximum(limit - begin - {_OVERHEAD}, 0), {keys.count})
                start = {keys.first} + done
                stop = {keys.first} + tl.where(end <= limit, {keys.count}, reach)
            """)
        else:
            source.emit(f"start = {keys.first}\nstop = start + {keys.count}")
        yield Piece(tile, rows, keys, "start", "stop")


def _clip(tile: Tile) -> None:
    """Keep the rows whose points, counted over the batch and the rows, lie in the window."""
    scope, step = tile.scope, tile.units.step
    scope.source.declare("first_point", "points")
    batch = algebra.flatten(step.batch, [v.extent for v in step.batch])
    scope.source.emit(
        f"origin = first_point - {integer(scope, algebra.mul(batch, scalar.count(step.rows)))}"
    )
    end = scope.let(f"tl.minimum({tile.first} + {tile.count}, origin + points)", I32)
    tile.first = scope.let(f"tl.maximum({tile.first}, origin)", I32)
    tile.count = scope.let(f"{end} - {tile.first}", I32)


@contextmanager
def _walk(root: Scope, units: Units) -> Iterator[None]:
    source = root.source
    source.declare("lanes", "shares", "items", "ceiling")
    scan = Axis("item", 128, rank=1)

    def costs() -> None:
        scope = root.child()
        offset = scope.let(f"(scanned + {scan.lanes}) * lanes + lane", I32, scan)
        scope.guard(scope.let(f"{offset} < units", BOOL, offset))
        cost = units.cost(scope, scope.let(f"first_unit + {offset}", I32, offset), _OVERHEAD)
        source.emit(f"costs = tl.minimum({cost}, ceiling)")

    source.emit("""
        lane = tl.program_id(0) % lanes
        total = 0
        scanned = 0
    """)
    with source.block("while scanned < items"):
        costs()
        source.emit(f"total += tl.sum(costs)\nscanned += {scan.length}")
    source.emit(f"""
        quota = tl.maximum((total + shares - 1) // shares, {_LEAST_SHARE})
        at = tl.program_id(0) // lanes * quota
        limit = tl.minimum(at + quota, total)
        passed = 0
        scanned = 0
    """)
    with source.block("while at < limit"):
        costs()
        source.emit("ends = passed + tl.cumsum(costs, 0)\nreached = tl.max(ends)")
        with source.block("while at < tl.minimum(limit, reached)"):
            source.emit(f"""
                behind = ends <= at
                unit = first_unit + (scanned + tl.sum(behind.to(tl.int32))) * lanes + lane
                begin = tl.max(tl.where(behind, ends, passed))
                end = tl.min(tl.where(behind, {LIMIT}, ends))
            """)
            yield
            source.emit("at = end")
        source.emit(f"passed = reached\nscanned += {scan.length}")


def balance(plan: Plan, units: Units, count: int, capacity: int) -> tuple[int, dict[str, int]]:
    """The programs and the arguments of a balanced launch over `count` units."""
    lanes = 1
    for digit in reversed(units.alike):
        wider = lanes * plan.count(digit)
        if capacity % wider > capacity // 14:  # that many programs would stand idle
            break
        lanes = wider
    items = ceil_div(count, lanes)
    most = items * (ceil_div(plan.count(units.step.key), units.keys) + _OVERHEAD)
    shares = min(capacity // lanes, ceil_div(most, _LEAST_SHARE))
    numbers = {"lanes": lanes, "shares": shares, "items": items, "ceiling": (LIMIT - 1) // items}
    return lanes * shares, numbers
