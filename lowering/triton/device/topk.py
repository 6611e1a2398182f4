# mypy: ignore-errors
"""Exact top-k of one row: search for the k-th best value, then list the logits above it.

The row has `live` logits in memory, and `dead` columns that all score `fill`. NaN is above every
value. Up to DEPTH <= 64 logits stay in the registers of each of the THREADS, and any others are
read again for each trial. A trial is a pass over the row, so the search interpolates: about 6
trials on smooth data, where bisection takes 21.
"""

import triton
import triton.language as tl

from compile_paged.lowering.triton.device.arithmetic import INF, from_bits, steps, to_bits

_STREAMED = tl.constexpr(16)  # logits that a thread reads at a time
_TOP = tl.constexpr(0x7F800000)  # the ordinal of infinity
# From these turns on, the search takes ties to be the trouble, and then the spread of the values.
_TIGHTEN, _BISECT = tl.constexpr(8), tl.constexpr(14)


@triton.jit
def choose_best(
    row,
    live,
    dead,
    fill,
    k,
    winners,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STREAMS: tl.constexpr,
):
    """How many live logits are among the best k. Unless all are, `winners` lists their places."""
    if (live <= k) & (fill == -INF):
        taken = live
    elif live <= THREADS * DEPTH // 4:
        taken = _choose(row, live, dead, fill, k, winners, THREADS, DEPTH // 4, False)
    elif live <= THREADS * DEPTH // 2:
        taken = _choose(row, live, dead, fill, k, winners, THREADS, DEPTH // 2, False)
    else:
        taken = _choose(row, live, dead, fill, k, winners, THREADS, DEPTH, STREAMS)
    tl.debug_barrier()
    return taken


@triton.jit
def winner(rank, taken, winners, row, lo, live, width, fill):
    """The column and the logit at each rank. Dead columns follow the live ones, and wrap round."""
    chosen = rank < taken
    listed = rank < tl.where(taken < live, taken, 0)
    place = tl.where(listed, tl.load(winners + rank, listed, 0), rank)
    column = lo + tl.where(chosen, place, live + (rank - taken))
    return tl.where(column < width, column, column - width), tl.load(row + place, chosen, fill)


@triton.jit
def _choose(
    row,
    live,
    dead,
    fill,
    k,
    winners,
    THREADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STREAMS: tl.constexpr,
):
    sample = _sample(row, live, THREADS)
    held = _read(row, 0, live, THREADS, DEPTH)[0]
    rest = live if STREAMS else 0  # where the logits that are not held end
    cut = _search(sample, held, row, live, rest, dead, fill, k)
    room = tl.where(fill <= cut, k, tl.maximum(k - dead, 0))
    taken = _append(winners, 0, room, 0, ~(held <= cut))
    for first in steps(THREADS * DEPTH, rest, THREADS * _STREAMED):
        x, _ = _read(row, first, live, THREADS, _STREAMED)
        taken = _append(winners, taken, room, first, ~(x <= cut))
    first = 0
    while (taken < room) & (first < live):
        x, present = _read(row, first, live, THREADS, _STREAMED)
        taken = _append(winners, taken, room, first, (x == cut) & present)
        first += THREADS * _STREAMED
    return tl.minimum(taken, room)


@triton.jit
def _search(sample, held, row, live, rest, dead, fill, k):
    """A value with exactly k logits above it, or else the least that has fewer.

    It lies between the ordinals `least` and `most`. Against the value, the log-odds of being above
    it are close to a line, whose slope is `scale`: first from the sample, then from the trials.
    """
    mean = tl.sum(sample) / sample.shape[0]
    scale = 0.55 * tl.sum(tl.abs(sample - mean)) / sample.shape[0]
    goal = _log_odds(k, live)
    guess = mean - scale * goal
    least, most = tl.full([], -_TOP, tl.int32), tl.full([], _TOP, tl.int32)
    above_least, above_most = live + dead, 0
    previous, previous_odds = guess, goal
    turn = 0
    while least < most:
        trial = _ordinal(guess)
        if (trial < least) | (trial >= most) | (above_least - above_most <= 16):
            part = (above_least - k) / (above_least - above_most)
            trial = _ordinal(_value(least) + (_value(most) - _value(least)) * part)
        if (trial < least) | (trial >= most) | (turn >= _BISECT):
            trial = (least & most) + ((least ^ most) >> 1)
        bar = _value(trial)
        above = _count(held, row, rest, bar) + tl.where(fill <= bar, 0, dead)
        if above == k:
            least, most = trial, trial
        else:
            higher = above > k
            edge = trial + higher.to(tl.int32)
            if turn >= _TIGHTEN:
                edge = _ordinal(_nearest(held, row, rest, fill, bar, higher))
            least, above_least = tl.where(higher, edge, least), tl.where(higher, above, above_least)
            most, above_most = tl.where(higher, most, edge), tl.where(higher, above_most, above)
            odds = _log_odds(above, live)
            if turn > 0:
                slope = (bar - previous) / (previous_odds - odds)
                scale = tl.where(odds == previous_odds, 2 * scale, slope)
            guess = bar + scale * (odds - goal)
            previous, previous_odds = bar, odds
        turn += 1
    return _value(most)


@triton.jit
def _count(held, row, rest, bar):
    """Floats are added by other units than those that compare."""
    counts = tl.sum(tl.where(held <= bar, 0.0, 1.0), 0).to(tl.int32)
    for first in steps(held.numel, rest, held.shape[1] * _STREAMED):
        x, _ = _read(row, first, rest, held.shape[1], _STREAMED)
        counts += tl.sum(tl.where(x <= bar, 0.0, 1.0), 0).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _nearest(held, row, rest, fill, bar, higher):
    """The least logit above `bar` if `higher`, else the greatest that is not above it."""
    sign = tl.where(higher, 1.0, -1.0)
    nearest = tl.min(_beyond(held, bar, higher, sign), 0)
    for first in steps(held.numel, rest, held.shape[1] * _STREAMED):
        x, _ = _read(row, first, rest, held.shape[1], _STREAMED)
        nearest = tl.minimum(nearest, tl.min(_beyond(x, bar, higher, sign), 0))
    return tl.minimum(tl.min(nearest), _beyond(fill, bar, higher, sign)) * sign


@triton.jit
def _beyond(x, bar, higher, sign):
    return tl.where(tl.where(higher, x > bar, x <= bar), x * sign, INF)


@triton.jit
def _append(winners, taken, room, first, marked):
    """Each thread packs its marks into a word, and lists them side by side, a set bit at a time."""
    depth = tl.arange(0, marked.shape[0])[:, None]
    bit = tl.where(marked, 1 << depth % 32, 0)
    low, high = tl.sum(tl.where(depth < 32, bit, 0), 0), tl.sum(tl.where(depth < 32, 0, bit), 0)
    counts = _bit_count(low) + _bit_count(high)
    rank = taken + tl.cumsum(counts, 0) - counts
    stop = tl.minimum(rank + counts, room)
    word = low.to(tl.uint32).to(tl.int64) | (high.to(tl.int64) << 32)
    across = first + tl.arange(0, marked.shape[1])
    for _ in steps(0, tl.max(counts), 1):
        down = (to_bits((word & -word).to(tl.float32)) >> 23 & 255) - 127
        tl.store(winners + rank, across + down * marked.shape[1], rank < stop)
        word &= word - 1
        rank += 1
    return taken + tl.sum(counts)


@triton.jit
def _bit_count(word):
    x = word.to(tl.uint32)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _read(row, first, live, THREADS: tl.constexpr, DEPTH: tl.constexpr):
    """A column of the tile belongs to one thread."""
    down, across = tl.arange(0, DEPTH)[:, None] * THREADS, first + tl.arange(0, THREADS)[None, :]
    present = down < live - across
    return tl.load(row + across + down, present, -INF), present


@triton.jit
def _sample(row, live, THREADS: tl.constexpr):
    """Evenly spaced logits, with 0 for those that stand for a mask."""
    places = (tl.arange(0, THREADS).to(tl.int64) * live // THREADS).to(tl.int32)
    sample = tl.load(row + places, places < live, 0.0)
    return tl.where(tl.abs(sample) < 1e20, sample, 0.0)


@triton.jit
def _log_odds(above, live):
    return tl.log2((above + 0.5) / (tl.maximum(live - above, 0) + 0.5))


@triton.jit
def _ordinal(x):
    """Numbers the floats in order, with one number for both zeros. NaN lies beyond the ends."""
    bits = to_bits(x)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(ordinal):
    return from_bits(tl.where(ordinal < 0, -ordinal | (-1 << 31), ordinal))
