"""Random views, joins, subscripts and writes through views, lifted and compared with eager's."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from lifting import Lifted, assert_lifts, changed

from compile_paged.ir.expr import find


def axis(draw, x):
    return draw.randrange(-x.ndim, x.ndim)


def sliced(draw, x):
    dim = axis(draw, x)
    n = x.shape[dim]
    start = draw.randrange(n)
    stop, step = draw.randint(start + 1, n + 2), draw.choice([1, 1, 2, 3])
    start = draw.choice([start, start - n] if start else [0, -n, -n - 2, None])
    return torch.ops.aten.slice(x, dim, start, stop, step)


def selected(draw, x):
    dim = axis(draw, x)
    place = draw.randrange(-x.shape[dim], x.shape[dim])
    if x.ndim == 1:
        return x[None]
    return x.select(dim, place) if draw.random() < 0.6 else x.unbind(dim)[place]


def split(draw, x):
    dim = axis(draw, x)
    n = x.shape[dim]
    widths = [1, n - 3, 2] if n > 3 and draw.random() < 0.5 else draw.randint(1, n)
    return draw.choice(x.split(widths, dim))


def permuted(draw, x):
    order = [d - draw.choice([0, x.ndim]) for d in draw.sample(range(x.ndim), x.ndim)]
    return x.permute(order) if draw.random() < 0.6 else x.transpose(axis(draw, x), axis(draw, x))


def reshaped(draw, x):
    shape = []
    while len(shape) < 3 and draw.random() < 0.8:
        left = x.numel() // math.prod(shape)
        shape.append(draw.choice([n for n in range(1, left + 1) if left % n == 0]))
    return x.view(*shape, -1) if x.is_contiguous() else x.unsqueeze(axis(draw, x)).squeeze(0)


def retyped(draw, x):
    dtype = draw.choice([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
    ratio = max(dtype.itemsize // x.itemsize, 1)
    is_whole = not any(n % ratio for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
    return x.view(dtype) if x.stride(-1) == 1 and is_whole else x


VIEWS = sliced, sliced, selected, split, permuted, reshaped, retyped


def viewed(draw, x, count):
    for _ in range(count):
        x = draw.choice(VIEWS)(draw, x)
    return x


def joined(draw, x):
    """Pieces of one or two tensors, in runs of equal length, evenly spaced or not."""
    dim = axis(draw, x)
    n, sources = x.shape[dim], draw.choice([[x], [x], [x, x * 3], [x, x.long()]])
    width, count = draw.randint(1, min(n, 3)), draw.choice([2, 3, 4, 9])
    widths = [width] * count + draw.choice([[], [], [1], [0], [width - 1], [n], [1, width, width]])
    step = draw.choice([0, 1, 2, None])
    parts = []
    for i, w in enumerate(widths):
        start = (draw.randrange(n) if step is None else i * step) % (n - w + 1)
        parts.append(draw.choice(sources).narrow(dim, start, w))
    is_stacked = len(set(widths)) == 1 and x.ndim < 4 and draw.random() < 0.3
    return (
        torch.stack(parts, draw.randint(-x.ndim - 1, x.ndim))
        if is_stacked
        else torch.cat(parts, dim)
    )


def padded(draw, x):
    sides = x.shape[::-1][: draw.randint(1, min(x.ndim, 2))]
    pad = [draw.randint(-((n - 1) // 2), 2) for n in sides for _ in range(2)]
    return F.pad(x, pad, value=draw.choice([0, 5]))


def subscripted(draw, x, table):
    def index(n):
        shape = draw.choice([(3,), (2, 1), (2, 3), (1,)])
        return table[: math.prod(shape)].view(shape) % (2 * n) - n

    return x[tuple(index(n) if draw.random() < 0.5 else slice(None) for n in x.shape)]


def overlaid(draw, x):
    dim = axis(draw, x)
    start, step = draw.randrange(-x.shape[dim], x.shape[dim]), draw.randint(1, 3)
    if x.ndim > 1 and draw.random() < 0.4:
        return x.select_scatter(x.select(dim, 0) + 1, dim, start)
    new = torch.ops.aten.slice(x.flip(dim), dim, start, -1, step)
    return x.slice_scatter(new, dim, start, -1, step)


def moved(draw, x):
    dim = axis(draw, x)
    return draw.choice(
        [
            lambda: x.flip(dim),
            lambda: x.roll(draw.randint(-9, 9), dim),
            lambda: x.repeat([2] + [draw.randint(1, 2) for _ in x.shape]),
            lambda: x.unfold(dim, draw.randint(1, x.shape[dim]), draw.randint(1, 3)),
            lambda: x[None].tril(draw.randint(-2, 2)),
            lambda: x[None].triu(draw.randint(-2, 2)),
            lambda: x.unsqueeze(0).expand(2, *x.shape).flatten(0, 1),
        ]
    )()


def written(draw, x):
    """A few writes in turn, with a view that was taken before them."""
    x = x.clone(memory_format=torch.contiguous_format)
    earlier = viewed(draw, x, draw.randrange(2))
    for _ in range(draw.randint(1, 2)):
        view = viewed(draw, x, draw.randint(1, 3))
        draw.choice([lambda v: v.copy_(v.flip(-1)), lambda v: v.add_(7), lambda v: v.fill_(3)])(
            view
        )
    return earlier


@pytest.mark.parametrize("seed", range(12))
def test_random_rearrangements(seed):
    def fn(pool, table):
        results = []
        for i in range(8):
            draw, lookup = random.Random(f"{seed} {i}"), functools.partial(subscripted, table=table)
            x = viewed(
                draw, draw.choice([pool, pool.clone(), lookup(draw, pool)]), draw.randrange(3)
            )
            change = (joined, joined, written, written, padded, lookup, overlaid, moved)[i]
            results.append(viewed(draw, change(draw, x), draw.randrange(3)))
        return results

    dtype = [torch.int32, torch.int8, torch.int16][seed % 3]
    pool = torch.randint(-(2**31), 2**31, (5, 6, 8)).to(dtype)[1:]
    assert_lifts(fn, pool, torch.randint(99, (6,)))


@pytest.mark.parametrize("start", [0, 1, 2, 4])
@pytest.mark.parametrize("stride", [8, 9, 12])
def test_bytes_are_one_wide_load_only_where_that_is_aligned(start, stride):
    def fn(rows):
        return [rows[:, i : i + 4].clone().view(torch.int32) for i in (0, 2, 4)]

    rows = torch.randint(256, (64,), dtype=torch.uint8).as_strided((4, 8), (stride, 1), start)
    loads = [len(find("load", e)) for _, e, _ in Lifted(fn, (rows,)).elements]
    assert loads == ([1, 4, 1] if start % 4 == stride % 4 == 0 else [4, 4, 4])
    assert_lifts(fn, rows)


@pytest.mark.parametrize("period", [2, 3, 4])
def test_tokens_that_step_through_pages_are_one_load(period):
    def fn(pool):
        places = [
            [(t + first) // period * 8 + (t + first) % period for t in range(9)]
            for first in range(period)
        ]
        places += [
            [*places[0][:-1], 39],
            [0, 1, 2, 3, 4, 8, 9, 13, 14],
            [0, 1, 5, 6, 11, 12, 16, 17],
        ]
        return [torch.stack([pool[i] for i in order]) for order in places]

    elements = assert_lifts(fn, torch.randn(48, 2))
    assert {len(find("load", e)) for e in elements} == {1}
    assert not find("pick", *elements[:period])


def test_pieces_that_are_looked_up_or_masked_share_their_loads():
    def fn(a, b, table):
        def masked(x, fill):
            return torch.where(x[:, :1] > 0, x, fill)

        pairs = [
            (a[table[:2]], a[table[2:]]),
            (a[table[:2]], a[1:][table[2:]]),
            (a[table[:2] // 2], a[table[2:] // 3]),
            (a[table[:2] % 2], a[table[2:] % 3]),
            (a[table[:2]] * 2, a[table[2:]] * 3),
            (a[:2] * b[:2], a[2:5] * b[1:4]),
            (a[:2].half().float(), a[2:5].bfloat16().float()),
            (a[:2], b[:3]),
            (a[:2], masked(a[2:5], 7)),
            (masked(a[:2], 7), masked(a[2:5], 7)),
            (masked(a[:2], 7), masked(a[2:5], 8)),
            (a[table[:2]], a.index_select(0, table[2:].abs())),
            (a[table[:2].abs()], a[:4][table[2:]]),
        ]
        return [torch.cat(pair[::order]) for pair in pairs for order in (1, -1)]

    assert_lifts(fn, torch.randn(6, 4), torch.randn(6, 4), torch.tensor([3, -1, 0, -2, 2]))


def test_an_assignment_under_a_mask_reads_only_what_the_mask_keeps():
    def fn(a, b, at):
        keep = at < 4

        def assign(place, value):
            return changed(a, lambda x: x.__setitem__(place, value))

        return [
            assign(keep, b[keep] * 2),
            assign(keep, b[at[keep]]),
            assign((slice(None), keep), b[:, keep]),
            assign(keep, b[0]),
            assign(a > 0, b.masked_select(a > 0)),
        ]

    def others(a, b, at):
        keep, other = at < 4, at > 1
        torch._check(b[keep].shape[0] == (found := b[other]).shape[0])
        return [a.index_put((keep,), value) for value in (found, b[keep].flip(0))]

    args = torch.randn(4, 4), torch.randn(4, 4), torch.tensor([1, 99, 0, 3])
    torch.testing.assert_close(Lifted(fn, args).tensors(args), fn(*args))
    traced = Lifted(others, args)
    assert all(map(traced.is_opaque, traced.results))


def test_pieces_whose_lengths_are_data_may_be_empty():
    def fn(a, b, table, lengths):
        n, m = lengths.tolist()
        for length in (n, m):
            torch._check(length >= 0)
            torch._check(length <= 4)
        x, y = a.narrow(0, 4 - n, n), b.narrow(0, 0, m)
        return [
            torch.cat([x, y, b[:1]]),
            torch.cat([b[:1], a[table[:n]], x]),
            F.pad(x, (0, 0, 1, 2), value=5),
            changed(a, lambda z: z.narrow(0, 4 - m, m).copy_(y)),
            changed(a, lambda z: z[:m].copy_(b[table[:m]])),
        ]

    a, b = torch.randn(4, 3), torch.randn(4, 3)
    traced = Lifted(fn, (a, b, torch.arange(4), torch.tensor([2, 2])), symbolic=True)
    for n, m in ((0, 0), (0, 3), (4, 0), (1, 4), (3, 2)):
        table = torch.tensor([2, 0, 3, 1]).masked_fill(torch.arange(4) >= max(n, m), 99)
        args = a, b, table, torch.tensor([n, m])
        torch.testing.assert_close(traced.tensors(args), fn(*args))


def test_one_lift_serves_other_sizes():
    def fn(a, b):
        n, m = a.shape[0], b.shape[0]
        positions = torch.arange(n, dtype=torch.int32)
        return [
            *(torch.cat([a, b, a]), a[-m:], a[m // 2 :], a.roll(m, 0), a.flip(0), a.repeat(2, 1)),
            *(a.t().reshape(-1), a.reshape(-1).view(-1, n), a[n % m], a[-1], a.tril(m - n)),
            *(F.pad(b, (0, 0, n - m, 1)), a[: torch.sym_min(n, 2 * m)], torch.arange(m * m)),
            *(
                positions < m,
                positions * 2**29 < m,
                positions + (2**31 - 4) > m,
                positions + n * 2**29,
            ),
            a[positions * 2**29 >> 29],
        ]

    traced = Lifted(fn, (torch.randn(7, 4), torch.randn(3, 4)), symbolic=True)
    for n, m in ((7, 3), (9, 2), (6, 5)):
        args = torch.randn(n, 4), torch.randn(m, 4)
        torch.testing.assert_close(traced.tensors(args), fn(*args))
