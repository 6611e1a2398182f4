# mypy: ignore-errors
"""The online softmax, and the merging of its partial results.

A program leaves at most two of those: in slot 0 for a unit that an earlier program opened, and in
slot 1 for one that it opens and later ones finish. Its record describes the latter: the first of
its points (counted over the batch and the rows), how many rows it has, and how many pieces.
A slot has a line for each row of a tile. `statistics` holds each line's peak and then its sums.
"""

import triton
import triton.language as tl

from compile_paged.lowering.triton.device.arithmetic import INF, LOG2E, raised, steps

RECORD = tl.constexpr(3)  # words
MOST_RECORDS = tl.constexpr(512)  # for `count_splits`


@triton.jit
def reweigh(scores, peak, GAIN: tl.constexpr):
    """One tile of keys: their shares, the decay of all that came before, and the new peak.

    The true scores are `scores * GAIN`. The peak is subtracted first: a fused multiply-add would
    leave the best key the rounding error of a product, which overflows for huge scores.
    """
    top = raised(peak, tl.max(scores, 1, keep_dims=True))
    shift = tl.where(top == -INF, 0.0, top)
    rate: tl.constexpr = GAIN * LOG2E
    return tl.exp2((scores - shift) * rate), tl.exp2((peak - shift) * rate), top


@triton.jit
def true_peak(peak, GAIN: tl.constexpr):
    """The maximum changes nothing, but keeps the product out of a later fused multiply-add."""
    return raised(-INF, tl.max(peak, 1)[:, None] * GAIN)


@triton.jit
def clear_record(records):
    tl.store(records + RECORD * tl.program_id(0) + 2, 0)


@triton.jit
def write_record(records, opens, point, rows, pieces):
    record = records + RECORD * tl.program_id(0)
    if opens:
        tl.store(record, point)
        tl.store(record + 1, rows)
        tl.store(record + 2, pieces)


@triton.jit
def slot_lines(opens, HEIGHT: tl.constexpr):
    """The lines, as a column, for this program's piece of a unit."""
    return (2 * tl.program_id(0) + opens.to(tl.int32)) * HEIGHT + tl.arange(0, HEIGHT)[:, None]


@triton.jit
def read_record(records, owner):
    """The first point, the rows and the pieces; no rows if `owner` split no unit."""
    record = records + RECORD * owner
    point, rows, pieces = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    return point, tl.where(pieces > 1, rows, 0), pieces


@triton.jit
def count_splits(records, programs):
    """How many units were split by each program and those before it."""
    owner = tl.arange(0, MOST_RECORDS)
    pieces = tl.load(records + RECORD * owner + 2, owner < programs, 0)
    return tl.cumsum((pieces > 1).to(tl.int32), 0)


@triton.jit
def join_peaks(a, b):
    """The peak of two partial results, and the factor for each."""
    top = raised(a, b)
    shift = tl.where(top == -INF, 0.0, top)
    return top, tl.exp(a - shift), tl.exp(b - shift)


@triton.jit
def merge_pieces(
    statistics,
    partials,
    owner,
    row,
    pieces,
    lanes,
    height,
    SUMS: tl.constexpr,
    PADDED_SUMS: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """A row's peak, sums and mixed values. Pieces go in order, so timing changes no bit."""
    peak = tl.full([1, 1], -INF, tl.float32)
    sums = tl.zeros([1, PADDED_SUMS], tl.float32)
    mixed = tl.zeros([1, WIDTH], tl.float32)
    which, feature = tl.arange(0, PADDED_SUMS)[None, :], tl.arange(0, WIDTH)[None, :]
    for first in steps(0, pieces, AT_ONCE):
        piece = first + tl.arange(0, AT_ONCE)[:, None]
        present = piece < pieces
        line = (2 * (owner + piece * lanes) + (piece == 0).to(tl.int32)) * height + row
        own = statistics + line * (1 + SUMS)
        peaks = tl.load(own, present, -INF)
        own_sums = tl.load(own + 1 + which, present & (which < SUMS), 0.0)
        own_mixed = tl.load(partials + line * WIDTH + feature, present, 0.0)
        top = raised(peak, tl.max(peaks, 0, keep_dims=True))
        shift = tl.where(top == -INF, 0.0, top)
        factor, decay = tl.exp(peaks - shift), tl.exp(peak - shift)
        sums = sums * decay + tl.sum(own_sums * factor, 0, keep_dims=True)
        mixed = mixed * decay + tl.sum(own_mixed * factor, 0, keep_dims=True)
        peak = top
    return peak, sums, mixed


@triton.jit
def column_of(x, COLUMN: tl.constexpr):
    if x.shape[1] == 1:
        return x
    else:
        chosen = tl.arange(0, x.shape[1])[None, :] == COLUMN
        return tl.sum(tl.where(chosen, x, 0.0), 1, keep_dims=True)
