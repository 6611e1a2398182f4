"""Caches that are packed in words, built as records, or cut at lengths that a tensor holds."""

import harness
import pytest
import torch
from torch import inf

from compile_paged.ir.expr import find
from compile_paged.ir.spec import expressions

PAGE, POOL, HEADS, DIM, GROUP = 8, 12, 2, 64, 32
LENS = [19, 24, 5]


def table():
    return torch.randperm(POOL)[:9].view(3, 3).int()


def attend(q, k, v, lens):
    scores = torch.einsum("bhd,bnhd->bhn", q, k) * DIM**-0.5
    dead = torch.arange(k.shape[1]) >= lens[:, None, None]
    return torch.einsum("bhn,bnhd->bhd", scores.masked_fill(dead, -inf).softmax(-1), v)


def check(fn, *args, kinds, **settings):
    report = harness.check(fn, *args, **{"target": "reference", "fullgraph": True} | settings)
    assert harness.kinds(report) == kinds and not report.misses, report.misses
    return report


def fields(words, bits):
    return torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)


def by_a_new_axis(words, bits):
    return ((words[..., None] >> fields(words, bits)) & 2**bits - 1).flatten(-2)


def signed_by_two_shifts(words, bits):
    top = 8 * words.itemsize - bits
    return ((words[..., None] << top - fields(words, bits)) >> top).flatten(-2)


def by_a_stack(words, bits):
    parts = [(words >> at) % 2**bits for at in range(0, 8 * words.itemsize, bits)]
    return torch.stack(parts, -1).flatten(-2)


def by_planes(words, bits):
    parts = [(words >> at) & 2**bits - 1 for at in range(0, 8 * words.itemsize, bits)]
    return torch.cat(parts, -1)


def by_strided_assignment(words, bits):
    count = 8 * words.itemsize // bits
    codes = torch.empty(*words.shape[:-1], DIM, dtype=torch.int8)
    for i in range(count):
        codes[..., i::count] = (words >> i * bits) & 2**bits - 1
    return codes


def by_bytes(words, bits):
    return by_a_new_axis(words.view(torch.uint8), bits)


def by_powers(words, bits):
    powers = 2 ** fields(words, bits).long()
    return (words.long()[..., None] // powers % 2**bits).flatten(-2)


def in_shuffled_order(words, bits):
    order = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=words.dtype)
    wide = words.repeat_interleave(8, -1) >> (order * bits).repeat(words.shape[-1])
    codes = wide & 2**bits - 1
    return torch.where(codes > 7, codes - 16, codes)


@pytest.mark.parametrize(
    ("unpack", "dtype", "bits"),
    [
        (by_a_new_axis, torch.int16, 4),
        (by_a_new_axis, torch.int64, 2),
        (signed_by_two_shifts, torch.int32, 4),
        (signed_by_two_shifts, torch.int64, 4),
        (by_a_stack, torch.int64, 4),
        (by_planes, torch.int16, 4),
        (by_planes, torch.int32, 2),
        (by_strided_assignment, torch.int32, 4),
        (by_bytes, torch.int64, 4),
        (by_bytes, torch.uint32, 2),
        (by_powers, torch.int32, 4),
        (in_shuffled_order, torch.int32, 4),
    ],
)
def test_words_with_group_scales_and_zero_points(unpack, dtype, bits):
    def restored(words, scales, zeros, table):
        codes = unpack(words[table], bits).unflatten(-1, (-1, GROUP))
        return (
            ((codes - zeros[table][..., None]) * scales[table][..., None]).flatten(-2).flatten(1, 2)
        )

    def fn(q, k, v, table, lens):
        return attend(q, restored(*k, table), restored(*v, table), lens)

    def cache():
        raw = torch.randint(256, (POOL, PAGE, HEADS, DIM * bits // 8), dtype=torch.uint8)
        groups = POOL, PAGE, HEADS, DIM // GROUP
        return raw.view(dtype).clone(), torch.rand(groups) / 4, torch.rand(groups) * 3

    args = torch.randn(3, HEADS, DIM), cache(), cache(), table(), torch.tensor(LENS)
    (match,) = check(fn, *args, kinds=["attention"], dynamic=dtype == torch.uint32).matches
    assert len(match.spec.dots) == 1


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_codes_are_packed_into_words_by_the_write(dtype):
    def fn(x, words, scales, slots):
        scale = x.abs().amax(-1, keepdim=True) / 7
        codes = ((x / scale).round() + 8).to(dtype).unflatten(-1, (-1, 2 * dtype.itemsize))
        packed = torch.zeros_like(codes[..., 0])
        for i in range(codes.shape[-1]):
            packed |= codes[..., i] << 4 * i
        words[slots], scales[slots] = packed, scale

    words = torch.zeros(20, HEADS, DIM // 2 // dtype.itemsize, dtype=dtype)
    args = torch.randn(3, HEADS, DIM), words, torch.zeros(20, HEADS, 1), torch.tensor([7, 0, 19])
    check(fn, *args, kinds=["cache_write"], tolerance=0)


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def record_in_bytes(x, pool, slots):
    record = x.new_empty(len(x), 104, dtype=torch.uint8)
    for i, tile in enumerate(x[:, :DIM].split(GROUP, -1)):
        codes, scale = quantised(tile)
        record[:, i * GROUP : (i + 1) * GROUP].view(codes.dtype).copy_(codes)
        record[:, DIM : DIM + 8].view(torch.float32)[:, i : i + 1] = scale
    record[:, DIM + 8 :].view(torch.bfloat16)[:] = x[:, DIM:]
    pool.view(-1, 104)[slots] = record


def record_in_words(x, pool, slots):
    record = x.new_zeros(len(x), 26, dtype=torch.int32)
    codes, scale = quantised(x[:, :DIM])
    record.view(codes.dtype)[:, :DIM] = codes
    record[:, 16:17].view(torch.float32).copy_(scale)
    record.view(torch.float16)[:, 36:] = x[:, DIM:]
    pool.view(torch.int32).view(-1, 26)[slots] = record


def record_in_the_pool(x, pool, slots):
    rows = pool.view(-1, 104)
    for i, tile in enumerate(x[:, :DIM].split(GROUP, -1)):
        codes, scale = quantised(tile)
        rows[:, :DIM].view(codes.dtype)[slots, i * GROUP : (i + 1) * GROUP] = codes
        rows[:, DIM : DIM + 8].view(torch.float32)[slots, i] = scale[:, 0]
    rows[:, DIM + 8 :].view(torch.bfloat16)[slots] = x[:, DIM:].bfloat16()


@pytest.mark.parametrize("fn", [record_in_bytes, record_in_words, record_in_the_pool])
def test_a_record_is_written_straight_from_the_new_rows(fn):
    pool = torch.zeros(POOL, PAGE, 104, dtype=torch.uint8)
    args = torch.randn(5, DIM + 16), pool, torch.tensor([7, 0, 19, 95, 40])
    (match,) = check(fn, *args, kinds=["cache_write"], target="cpu").matches
    loaded = {e.args[0] for e in find("load", *expressions(match.spec))}
    assert len(loaded) == 2  # the rows and the slots


def rows_by_tensor_lengths(cache, table, lens):
    return torch.cat([row[:n] for row, n in zip(cache, lens, strict=False)])


def rows_by_narrow(cache, table, lens):
    return torch.cat([cache[i].transpose(0, 1).narrow(1, 1, n) for i, n in enumerate(lens)], 1)


def pages_by_listed_lengths(cache, table, lens):
    rows = (
        cache[pages].flatten(0, 1)[:n] * 0.5 for pages, n in zip(table, lens.tolist(), strict=False)
    )
    return torch.cat(list(rows)).bfloat16()


def pages_by_python_lengths(cache, table, lens):
    return torch.cat(
        [cache[table[i, : -(-n // PAGE)]].flatten(0, 1)[:n] for i, n in enumerate(LENS)]
    )


def stretches_of_a_flat_pool(cache, table, lens):
    flat = cache.flatten(0, 1)
    return torch.cat(
        [
            flat[start : start + n]
            for start, n in zip(table[:, 0].tolist(), lens.tolist(), strict=False)
        ]
    )


@pytest.mark.parametrize(
    "fn",
    [
        rows_by_tensor_lengths,
        rows_by_narrow,
        pages_by_listed_lengths,
        pages_by_python_lengths,
        stretches_of_a_flat_pool,
    ],
)
def test_a_ragged_cat_is_one_gather(fn):
    args = torch.randn(POOL, PAGE, HEADS, DIM), table(), torch.tensor([7, 0, 3])
    (match,) = check(fn, *args, kinds=["cache_gather"], target="cpu").matches
    assert len(match.spec.nests) == 1 or fn is pages_by_python_lengths


def test_an_ordinary_cat_is_left_alone():
    def fn(x, token):
        return torch.cat([x[:, :1], token, x[:, 1:]], 1), torch.cat([x[0], x[1]])

    check(fn, torch.randn(2, 9, 16), torch.randn(2, 1, 16), kinds=[])


def narrowed_by_a_tensor(q, new, k, v, length):
    k.narrow(2, length, 1).copy_(new)
    end = length + 1
    return (q @ k.narrow(2, 0, end).mT).softmax(-1) @ v.narrow(2, 0, end)


def narrowed_by_an_item(q, new, k, v, length):
    n = length.item()
    torch._check(n >= 4)
    torch._check(n < k.shape[2])
    k.narrow(2, n, 1).copy_(new)
    return (q @ k.narrow(2, n - 4, 5).mT).softmax(-1) @ torch.narrow(v, -2, n - 4, 5)


@pytest.mark.parametrize("fn", [narrowed_by_a_tensor, narrowed_by_an_item])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_narrow_at_a_length_in_a_tensor(fn, fullgraph):
    q, new, k, v = (torch.randn(2, HEADS, n, DIM) for n in (1, 1, 20, 20))
    args = q, new, k, v, torch.tensor(9)
    check(fn, *args, kinds=["attention", "cache_write"], fullgraph=fullgraph)


@pytest.mark.filterwarnings("error:backend 'paged'")
@pytest.mark.usefixtures("must_fuse")
def test_a_length_on_the_host_may_advance_in_the_graph():
    def append(cache, new, length):
        cache.narrow(1, length, 2).copy_(new)
        length.add_(2)

    cache, new, length = torch.zeros(HEADS, 9, DIM), torch.randn(HEADS, 2, DIM), torch.tensor(1)
    compiled = torch.compile(append, backend="paged")
    for _ in range(2):
        compiled(cache, new, length)
    assert length == 5 and cache[:, 1:5].equal(new.repeat(1, 2, 1)) and not cache[:, 5:].any()


def test_a_tail_whose_length_turns_dynamic():
    def fn(q, k, k_tail, v, v_tail):
        weights, n = torch.cat([q @ k.mT, q @ k_tail.mT], -1).softmax(-1), v_tail.shape[2]
        return weights[..., -n:] @ v_tail + weights[..., :-n] @ v

    compiled, report = harness.fused(fn, target="reference")
    for old, new in ((32, 13), (48, 17)):
        args = [torch.randn(2, HEADS, n, 8) for n in (1, old, new, old, new)]
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert len(report.matches) >= 2 and not report.misses
