"""Masks of positions and loaded limits against eager's, with the limits at the ends of their type.

A mask is lifted and solved for its key, and that range is evaluated as a kernel would.
"""

import pytest
import torch
from lifting import Lifted

from compile_paged.ir import algebra, expr, scalar
from compile_paged.ir.expr import TRUE, Axis, const
from compile_paged.ir.saturate import without_overflow
from compile_paged.passes.recognise import masks

KEYS = 24
SOLVED = {
    "last key": lambda n, i, w: n <= w,
    "one past the last": lambda n, i, w: n < w + 1,
    "one before the first": lambda n, i, w: n > w - 1,
    "window from the query": lambda n, i, w: (n <= i) & (n > i - w),
    "look ahead": lambda n, i, w: n <= i + w,
    "two sums": lambda n, i, w: (n < i + w + w) & (n >= 3 - w),
    "window from the key": lambda n, i, w: n + w > i,
    "offset keys": lambda n, i, w: n + w <= i,
    "distance": lambda n, i, w: (i - n >= 0) & (i - n < w),
    "distance ahead": lambda n, i, w: n - i <= w,
    "keys after a start": lambda n, i, w: n - w >= 0,
    "keys before a start": lambda n, i, w: w - n > 2,
    "room left": lambda n, i, w: i + w - n > 0,
    "room used": lambda n, i, w: ~(i + w - n > 0),
    "one key": lambda n, i, w: n + w == i,
    "page": lambda n, i, w: (n + w) // 4 <= i,
    "page from the end": lambda n, i, w: (w - n) // 4 < i,
    "strided": lambda n, i, w: 3 * n + w < i,
    "multiplied": lambda n, i, w: (n + w) * 3 >= i,
    "global or local": lambda n, i, w: (w < 0) | ((n <= i) & (n > i - w)),
    "widened": lambda n, i, w: n.long() + (w - 1) < i,
}
UNSOLVED = {
    "band": lambda n, i, w: (n - w).abs() < i,
    "clamped distance": lambda n, i, w: (w - n).clamp(min=0) < 5,
    "near the top": lambda n, i, w: n + w < torch.iinfo(n.dtype).max - 9,
    "near the bottom": lambda n, i, w: w - n > torch.iinfo(n.dtype).min + 9,
    "constant offset": lambda n, i, w: n + (torch.iinfo(n.dtype).max - 9) < w,
    "high bits": lambda n, i, w: (n + w) >> 8 * n.itemsize - 4 < i,
    "long steps": lambda n, i, w: n * (torch.iinfo(n.dtype).max // 9) + w < i,
    "both directions": lambda n, i, w: n % 5 - n // 5 + w < i,
    "loaded by the key": lambda n, i, w: w.flatten()[n] + w < i,
    "data against data": lambda n, i, w: torch.where(n < 9, w, ~w) < w // 3,
    "remainder": lambda n, i, w: (n + w) % 7 < 3,
}


def solved(live, dtype):
    """(whether each key is live in eager, the same from the solved mask, its lo, hi and rest)."""
    low, top = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    steps = 0, 1, 2, 7, KEYS - 2, KEYS - 1, KEYS, 2**20, top // 64, top // 3, top // 2 + 9
    limits = [x for step in steps for x in (low + step, -step, step, top - step)]
    w, i = torch.cartesian_prod(*(torch.tensor(x, dtype=dtype) for x in (limits, [-3, 0, 9, 30]))).T
    args = i[:, None].clone(), w[:, None].clone()

    def fn(i, w):
        return [live(torch.arange(KEYS, dtype=dtype), i, w).expand(len(i), KEYS)]

    lifted, key = Lifted(fn, args), expr.var(Axis.KEY, const(KEYS))
    index = expr.var("row", const(len(i))), key
    lo, hi, rest = masks.bounds(lifted.at(lifted.results[0], index), key)
    inside = scalar.compare("ge", algebra.sub(key, lo), const(0)), scalar.compare("lt", key, hi)
    (got,) = lifted.evaluated([(index, scalar.all_of(*inside, rest), torch.bool)], args)
    return fn(*args)[0], got, lo, hi, rest


@pytest.mark.parametrize("name", SOLVED | UNSOLVED)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_mask_keeps_eagers_keys(name, dtype):
    want, got, _, _, rest = solved((SOLVED | UNSOLVED)[name], dtype)
    assert torch.equal(got, want)
    assert rest is TRUE or name in UNSOLVED


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_range_is_described_as_if_nothing_overflowed(dtype):
    spellings = lambda n, i, w: i - 1 - n >= 0, lambda n, i, w: n <= i - 1, lambda n, i, w: n < i
    ranges = {tuple(map(without_overflow, solved(live, dtype)[2:4])) for live in spellings}
    assert ranges == {solved(spellings[-1], dtype)[2:4]}
