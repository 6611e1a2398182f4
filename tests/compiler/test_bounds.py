"""Which keys a mask lets a kernel skip: every solved bound at its edges, and every kind of fill."""

import math

import pytest
import torch
from fuzz.routes import recorded
from quick import check, table

from compile_paged.ir import spec
from compile_paged.ir.expr import TRUE, ZERO, find

WIDTH, INF = 12, math.inf
LIMITS = torch.arange(-3, 2 * WIDTH + 3, dtype=torch.int32)[:, None, None]


def attend(q, cache, mask):
    return mask(q @ cache.mT).softmax(-1) @ cache


def inputs(batch, width=WIDTH):
    return torch.randn(batch, 2, 4), torch.randn(batch, width, 4)


def masked_by(live):
    """The step for a mask of the key `n` and a limit `x`, which takes every value near the keys."""

    def fn(q, cache, x):
        return attend(q, cache, lambda s: s.masked_fill(~live(torch.arange(WIDTH), x), -INF))

    (match,) = check(fn, *inputs(len(LIMITS)), LIMITS).matches
    return match.spec


ONE_RANGE = {
    "less": lambda n, x: n < x,
    "at most": lambda n, x: n <= x,
    "more": lambda n, x: n > x,
    "at least": lambda n, x: n >= x,
    "equal": lambda n, x: n == x,
    "window": lambda n, x: (n < x) & (x - n <= 3),
    "multiple below": lambda n, x: 3 * n < x,
    "multiple above": lambda n, x: 3 * n >= x,
    "multiple equal": lambda n, x: 2 * n + 1 == x,
    "page below": lambda n, x: n // 4 < x,
    "page above": lambda n, x: n // 4 > x,
    "same page": lambda n, x: (n + 1) // 3 == x // 3,
    "multiple of a page": lambda n, x: 2 * (n // 3) >= x,
    "pages back": lambda n, x: (x - n) // 4 >= 1,
    "pages back at most": lambda n, x: (x - n) // 4 <= 1,
    "raised below": lambda n, x: n.clamp(min=5) < x,
    "capped below": lambda n, x: n.clamp(max=5) < x,
    "capped above": lambda n, x: 2 * n.clamp(max=5) >= x,
    "distance": lambda n, x: (n - x).abs() < 3,
    "whole rows": lambda n, x: (x > 4) & (n < x),
    "whole rows or a prefix": lambda n, x: (x < 2) | (n < x),
    "two prefixes": lambda n, x: (n < 3) | (n < x),
    "two suffixes": lambda n, x: (n >= 9) | (n >= x),
    "ranges that touch": lambda n, x: (n < 4) | ((n >= 4) & (n < x)),
}
SCATTERED = {
    "unequal": lambda n, x: n != x,
    "sinks and a window": lambda n, x: (n < 2) | ((n >= x - 3) & (n < x)),
    "ranges one apart": lambda n, x: (n < 4) | ((n >= 5) & (n < x)),
    "ranges that start late": lambda n, x: ((n >= 1) & (n < 4)) | ((n >= 6) & (n < x)),
    "a suffix and a window": lambda n, x: (n >= 10) | ((n >= 2) & (n < x)),
    "three ranges": lambda n, x: (n < 2) | ((n >= 2) & (n < 4)) | ((n >= 7) & (n < x)),
    "a prefix or every other": lambda n, x: (n < x) | (n % 2 == 0),
    "a prefix and every other": lambda n, x: (n < x) & (n % 2 == 0),
    "far away": lambda n, x: (n - x).abs() > 2,
    "raised above": lambda n, x: n.clamp(min=5) >= x,
    "square": lambda n, x: n * n < x,
    "loaded slope": lambda n, x: n * (x.clamp(-3, 30) - 5) < 9,
    "loaded slope of a clamp": lambda n, x: n.clamp(max=5) * (x.clamp(-3, 30) - 5) < 9,
    "remainder": lambda n, x: n % 5 < x,
    "two terms": lambda n, x: n - 2 * (n // 3) < x,
    "divided by the key": lambda n, x: 24 // (n + 1) < x,
    "loaded divisor": lambda n, x: n // (x.clamp(-3, 30) * 2 - 9) >= -1,
    "choice": lambda n, x: torch.where(n < 4, 9 - n, n) < x,
    "choice by the limit": lambda n, x: torch.where(x > 6, 14 - n, n) < x,
    "floats": lambda n, x: n.float() < x * 0.4,
    "equal floats": lambda n, x: n.float() == x * 0.5,
}


@table("live", ONE_RANGE)
def test_a_range_is_solved_exactly(live):
    assert masked_by(live).live is TRUE


@table("live", SCATTERED)
def test_what_is_no_range_is_still_tested(live):
    masked_by(live)


FILLS = {
    "high": lambda s, dead: s.masked_fill(dead, -100),
    "above the margin": lambda s, dead: s.masked_fill(dead, -4900),
    "just too high": lambda s, dead: s.masked_fill(dead, -9983),
    "just low enough": lambda s, dead: s.masked_fill(dead, -9984),
    "added": lambda s, dead: s + dead * -1e4,
    "scaled down": lambda s, dead: (s * 100).masked_fill(dead, -1e4) * 0.01,
    "divided": lambda s, dead: (s * 100).masked_fill(dead, -1e4) / 100,
    "scaled up": lambda s, dead: (s / 4).masked_fill(dead, -2500) * 4,
    "negated": lambda s, dead: -s.masked_fill(dead, -1e4),
    "negated twice": lambda s, dead: -(-s).masked_fill(dead, 1e4),
    "negated sum": lambda s, dead: -(dead * -1e4 - s),
    "scaled sum": lambda s, dead: (s * 100 + dead * -1e4) * 0.01 + 1,
    "divided sum": lambda s, dead: (s * 100 + dead * -1e4) / 100 + 1,
    "sum of another sign": lambda s, dead: (dead * -1e4 - s) * -1 + 1,
    "raised again": lambda s, dead: s + dead * -1e4 + 9900,
    "clamped": lambda s, dead: (s + dead * -1e4).clamp(min=-100),
    "clamped above": lambda s, dead: (s + dead * -1e4).clamp(max=3),
    "under a maximum": lambda s, dead: s.masked_fill(dead, -INF).maximum(s - 100),
    "under a minimum": lambda s, dead: s.masked_fill(dead, -INF).minimum(s),
    "capped": lambda s, dead: (s.masked_fill(dead, -1e4) / 4).tanh(),
    "absolute": lambda s, dead: (s + dead * -1e4).abs(),
    "reciprocal": lambda s, dead: 1 / (s.abs() + 1 + dead * -1e4),
    "times a score": lambda s, dead: s.masked_fill(dead, -1e4) * (s * 1e-4).tanh(),
    "by the score": lambda s, dead: s.masked_fill(dead & (s < 0), -1e4),
    "two fills": lambda s, dead: s.masked_fill(dead, -1e4).masked_fill(dead.flip(-1), -INF),
    "one of two is high": lambda s, dead: s.masked_fill(dead, -1e4).masked_fill(dead.flip(-1), -99),
    "undone by a later choice": lambda s, dead: (s + dead * -1e4) + dead.roll(1, -1) * 9900.0,
    "common to all": lambda s, dead: (s - 1e4) + dead * -1e4,
}
LEVELS = torch.tensor([0, -100, -4900, -4992, -5100, -9983, -1e4, -2e4]).repeat_interleave(3)


@table("fill", FILLS)
def test_a_masked_key_counts_where_its_fill_is_near_the_scores(fill):
    def fn(q, cache, level, lens):
        return attend(q, cache, lambda s: fill(s + level, torch.arange(WIDTH) >= lens))

    lens = torch.tensor([0, 5, 9] * 8)[:, None, None]
    assert check(fn, *inputs(24), LEVELS[:, None, None], lens, tolerance=1e-2).matches


@pytest.mark.parametrize(("fill", "skips"), [(-9983, False), (-9984, True), (-INF, True)])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_keys_are_skipped_from_the_stated_fill_on(fill, skips, is_tensor):
    def fn(q, cache, stale, bias):
        scores = q @ cache.mT
        scores = scores + bias if is_tensor else scores.masked_fill(torch.arange(WIDTH) > 7, fill)
        return scores.softmax(-1) @ stale

    q, cache = inputs(2)
    bias, stale = torch.zeros(2, 1, WIDTH), cache.clone()
    bias[..., 8:], stale[:, 8:] = fill, math.nan
    run, _ = recorded(fn, target="reference")
    want = fn(q, cache, cache, bias) if skips else fn(q, cache, stale, bias)
    torch.testing.assert_close(run(q, cache, stale, bias), want, equal_nan=True)


@pytest.mark.parametrize("fill", [-INF, -1e4])
def test_a_slope_times_a_distance_does_not_undo_a_fill(fill):
    def fn(q, cache, slopes, lens):
        n = torch.arange(WIDTH)
        return attend(q, cache, lambda s: s.masked_fill(n >= lens, fill) - slopes * (lens - n))

    args = *inputs(2), torch.rand(2, 1), torch.tensor([3, 9]).view(2, 1, 1)
    assert find("load", check(fn, *args).matches[0].spec.hi)


BIASES = {
    "added": lambda s, bias: s + bias,
    "subtracted": lambda s, bias: s - bias,
    "twice": lambda s, bias: s + bias + bias.flip(-1),
    "cancelled": lambda s, bias: s + bias - bias.roll(1, -1),
    "scaled": lambda s, bias: (s + bias) * 1e-3,
    "after a scale": lambda s, bias: s * 0.5 + bias * 1e-3,
    "after a fill": lambda s, bias: s.masked_fill(torch.arange(WIDTH) > 7, -1e4) - bias,
    "beside a row's own": lambda s, bias: s + bias - bias[..., :1],
}


@table("add", BIASES)
def test_a_tensor_of_fills(add):
    bias = torch.zeros(5, 1, WIDTH)
    bias[1], bias[2, :, 6:], bias[3, :, :6], bias[4] = -1e4, -1e4, -1e4, -9983
    bias[4, :, ::2] = -9984

    def fn(q, cache, bias):
        return attend(q, cache, lambda s: add(s, bias))

    assert check(fn, *inputs(5), bias, tolerance=1e-2).matches


SCANNED = {
    "alone": (lambda n, x: n >= 0, True),
    "after a start": (lambda n, x: n >= x, True),
    "before an end": (lambda n, x: n < x, False),
}


@table(("live", "is_scanned"), SCANNED)
@pytest.mark.parametrize("fill", [-INF, -1e9])
def test_a_scanned_mask_keeps_its_first_and_last_key(live, is_scanned, fill):
    def fn(q, cache, keep, x):
        return attend(q, cache, lambda s: s.masked_fill(~(keep & live(torch.arange(256), x)), fill))

    keep = torch.zeros(4, 2, 256, dtype=torch.bool)
    for row, keys in enumerate([[0], [255], [], [0, 255], [7, 8, 200], [9], [99, 100, 101], [254]]):
        keep.view(8, -1)[row, keys] = True
    (match,) = check(fn, *inputs(4, 256), keep, torch.tensor([0, 1, 8, 100]).view(4, 1, 1)).matches
    assert isinstance(match.spec, spec.Attention)
    assert (match.spec.lo is not ZERO) == is_scanned
