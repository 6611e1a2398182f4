# mypy: ignore-errors
"""Sharing out key tiles among as many programs as the GPU runs at once, and raising their faults.

Programs form `lanes`, each of which takes every `lanes`-th unit. A lane lays its units' costs end
to end and cuts them into equal shares, so a long context is split and short ones are packed
together. Costs are counted in key tiles, from lengths that are read here on the device.
"""

import triton
import triton.language as tl

from compile_paged.lowering.triton.device.arithmetic import INTERPRETED, steps

LEAST_SHARE = tl.constexpr(2)  # tiles; below this, merging costs more than splitting saves
BAD_INDEX = tl.constexpr("compile_paged: index out of bounds")
_SCAN = tl.constexpr(128)  # units whose costs are worked out together
FAR = tl.constexpr(1 << 30)


@triton.jit
def run_share(
    cost: tl.constexpr,
    cost_args,
    work: tl.constexpr,
    work_args,
    first_unit,
    units,
    lanes,
    OVERHEAD: tl.constexpr,
):
    """Call `work(unit, done, reach, opens, pieces, *work_args)` for each piece of this share.

    The piece is tiles [done, reach) of the unit. If it `opens` the unit, that is cut into `pieces`.
    `cost(units, exist, *cost_args)` is a vector of costs, with 0 for a unit that has no rows.
    Any other counts OVERHEAD for its start.
    """
    lane, shares = tl.program_id(0) % lanes, tl.num_programs(0) // lanes
    items = tl.cdiv(units, lanes)
    ceiling = (FAR - 1) // tl.maximum(items, 1)
    total = 0
    scanned = 0
    while scanned < items:
        total += tl.sum(_costs(cost, cost_args, scanned, first_unit, units, lanes, ceiling))
        scanned += _SCAN
    quota = tl.maximum(tl.cdiv(total, shares), OVERHEAD + LEAST_SHARE)
    at = tl.program_id(0) // lanes * quota
    limit = tl.minimum(at + quota, total)
    passed = 0
    scanned = 0
    while at < limit:
        costs = _costs(cost, cost_args, scanned, first_unit, units, lanes, ceiling)
        ends = passed + tl.cumsum(costs, 0)
        reached = tl.max(ends)
        while at < tl.minimum(limit, reached):
            behind = ends <= at
            unit = first_unit + (scanned + tl.sum(behind.to(tl.int32))) * lanes + lane
            begin = tl.max(tl.where(behind, ends, passed))
            end = tl.min(tl.where(behind, FAR, ends))
            done = tl.maximum(at - begin - OVERHEAD, 0)
            # Costs are estimates, so the last piece takes whatever tiles are left.
            reach = tl.where(end <= limit, FAR, tl.maximum(limit - begin - OVERHEAD, 0))
            pieces = 1 + tl.cdiv(tl.maximum(end - limit, 0), quota)
            work(unit, done, reach, at == begin, pieces, *work_args)
            at = end
        passed = reached
        scanned += _SCAN


@triton.jit
def _costs(cost: tl.constexpr, cost_args, scanned, first_unit, units, lanes, ceiling):
    """Of the lane's next units. Under `ceiling`, their sum stays within 32 bits."""
    offset = (scanned + tl.arange(0, _SCAN)) * lanes + tl.program_id(0) % lanes
    return tl.minimum(cost(first_unit + offset, offset < units, *cost_args), ceiling)


@triton.jit
def tiles_between(lo, hi, KEYS: tl.constexpr):
    """How many aligned tiles of keys [lo, hi) touches."""
    return tl.where(lo < hi, (hi + (KEYS - 1)) // KEYS - lo // KEYS, 0)


@triton.jit
def refuse(bad):
    """Raise the error for an index out of range, if any lane has one."""
    if INTERPRETED:
        assert tl.max(bad.to(tl.int32) + tl.zeros([1], tl.int32)) == 0, BAD_INDEX.value
    else:
        tl.device_assert(~bad, BAD_INDEX)


@triton.jit
def raise_faults(faults, reporters, BLOCK: tl.constexpr):
    """Raise what the programs of the previous kernel left, a word each."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        for first in steps(0, reporters, BLOCK):
            reporter = first + tl.arange(0, BLOCK)
            refuse(tl.load(faults + reporter, reporter < reporters, 0) != 0)
