"""Packed caches and table masks, from their PyTorch spellings to the Triton kernels."""

from unittest import mock

import harness
import pytest
import torch

from compile_paged.lowering import triton as target

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE, DIM = 16, 64
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def scaled(values, scales):
    groups = values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2).to(scales.dtype)


def nibbles(pairs):
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def fields(words, bits):
    shifts = torch.arange(0, 8 * words.itemsize, bits, device=words.device, dtype=words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(-2)


def int4(words, scales, table):
    return scaled(nibbles(words).to(scales.dtype) - 8, scales)


def int4_halves(words, scales, table):
    blocks = words.unflatten(-1, (-1, 16))
    return scaled((torch.cat([blocks & 15, blocks >> 4], -1).flatten(-2).float() - 8), scales)


def int4_in_int32(words, scales, table):
    return scaled(fields(words, 4).to(scales.dtype), scales) - 1


def int4_zero_points(words, scales, table):
    codes = nibbles(words[..., :-16]).unflatten(-1, (-1, 32)).int()
    zeros = words[..., -16:][..., : scales.shape[-1], None] & 15
    return scaled((codes - zeros).flatten(-2).to(scales.dtype), scales)


def int4_wide_scales(words, scales, table):
    return scaled(nibbles(words).float() - 8, scales.float() / 1.1).to(scales.dtype)


def signed_int4(words, scales, table):
    codes = torch.stack([(words << 4) >> 4, words >> 4], dim=-1).flatten(-2)
    return scaled(codes.to(scales.dtype), scales)


def int2(words, scales, table):
    return scaled(fields(words, 2).to(scales.dtype) - 1.5, scales)


def mxfp4(words, scales, table):
    powers = torch.exp2((words[..., -16:][..., : scales.shape[-1]] & 3).float() - 5)
    return scaled(table[nibbles(words[..., :-16]).long()].float(), powers).to(scales.dtype)


def two_bit_book(words, scales, table):
    return scaled((table.float() / 3 - 0.2)[fields(words, 2).long()], scales)


def fp4_by_arithmetic(words, scales, table):
    codes = nibbles(words)
    exponent, mantissa = ((codes >> 1) & 3).float(), (codes & 1).float()
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * torch.exp2(exponent - 1))
    return scaled(torch.where(codes >= 8, -size, size), scales)


def int8(words, scales, table):
    return scaled(words.to(scales.dtype), scales / 16)


def uint8(words, scales, table):
    return scaled(words.to(scales.dtype) - 100, scales / 16)


def fp8(words, scales, table):
    return scaled(words.to(scales.dtype), scales)


# The type of its words, and the bits and the spare bytes that a key's features take.
FORMATS = {
    int4: (torch.uint8, 4, 0),
    int4_halves: (torch.uint8, 4, 0),
    int4_in_int32: (torch.int32, 4, 0),
    int4_zero_points: (torch.uint8, 4, 16),
    int4_wide_scales: (torch.uint8, 4, 0),
    signed_int4: (torch.int8, 4, 0),
    int2: (torch.int64, 2, 0),
    mxfp4: (torch.uint8, 4, 16),
    two_bit_book: (torch.int16, 2, 0),
    fp4_by_arithmetic: (torch.uint8, 4, 0),
    int8: (torch.int8, 8, 0),
    uint8: (torch.uint8, 8, 0),
    fp8: (torch.float8_e4m3fn, 8, 0),
}


def attend(q, k, v, live):
    scores = torch.einsum("bqhd,bnhd->bhqn", q, k).float() * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~live[:, None], -torch.inf)
    return torch.einsum("bhqn,bnhd->bqhd", scores.softmax(-1).to(q.dtype), v)


def packed_decode(unpack, dtype, lens=(40, 9), heads=1, dim=DIM):
    """A function and its arguments."""
    word, bits, spare = FORMATS[unpack]
    width = -(-max(lens) // PAGE)
    shape = 2, len(lens) * width, PAGE, heads
    words = torch.randint(256, (*shape, dim * bits // 8 + spare), dtype=torch.uint8).view(word)
    words = torch.randn(words.shape).to(word) if word.is_floating_point else words
    scales = (torch.rand(*shape, dim // 32) / 4 + 0.1).to(dtype)
    pages = torch.randperm(shape[1]).view(-1, width).int()
    codes = torch.tensor(E2M1 + [-x for x in E2M1], dtype=dtype)

    def fn(q, words, scales, codes, pages, lens):
        k, v = (unpack(words[i][pages], scales[i][pages], codes).flatten(1, 2) for i in range(2))
        return attend(q, k, v, torch.arange(k.shape[1], device=q.device) < lens[:, None, None])

    q = torch.randn(len(lens), 4, heads, dim, dtype=dtype)
    return fn, (q, words, scales, codes, pages, torch.tensor(lens).int())


def by_channel(along_tokens, lens=(40, 9), heads=1, dim=DIM):
    """Two-bit keys with a scale and a zero for each page and feature, as KIVI has them."""
    width = -(-max(lens) // PAGE)
    pool = len(lens) * width
    shape = (pool, heads, dim) if along_tokens else (pool, PAGE, heads, dim // 16)
    words = torch.randint(-(2**31), 2**31, shape).int()
    values = torch.randint(-(2**31), 2**31, (pool, PAGE, heads, dim // 16)).int()
    scales, zeros = (torch.rand(pool, 1, heads, dim).bfloat16() for _ in range(2))

    def fn(q, words, scales, zeros, values, pages, lens):
        codes = fields(words[pages], 2)
        codes = codes.unflatten(-1, (dim, PAGE)).movedim(-1, 2) if along_tokens else codes
        k = (codes.to(q.dtype) * scales[pages] - zeros[pages]).flatten(1, 2)
        v = (fields(values[pages], 2).to(q.dtype) - 1).flatten(1, 2)
        return attend(q, k, v, torch.arange(k.shape[1], device=q.device) < lens[:, None, None])

    q = torch.randn(len(lens), 4, heads, dim).bfloat16()
    pages = torch.randperm(pool).view(-1, width).int()
    return fn, (q, words, scales, zeros, values, pages, torch.tensor(lens).int())


def run(fn, args):
    """Assert eager's result, and return the step that gave it."""
    with mock.patch.object(target, "declines", wraps=target.declines) as asked:
        report = harness.check(fn, *args, tolerance=3e-2, target="triton")
    assert not report.misses
    assert [(match.kind, match.target) for match in report.matches] == [("attention", "triton")]
    return asked.call_args.args


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16][: 1 + (DEVICE == "cuda")], ids=str
)
@pytest.mark.parametrize("unpack", FORMATS, ids=lambda f: f.__name__)
def test_packed_cache_is_read_in_words(unpack, dtype):
    with torch.device(DEVICE):
        fn, args = packed_decode(unpack, dtype)
    step, device = run(fn, args)
    assert "_uint16" in target.source(step, device)
    assert not target.cautions(step, device)


@pytest.mark.parametrize("along_tokens", [False, True])
def test_what_a_page_shares_is_loaded_once(along_tokens):
    with torch.device(DEVICE):
        fn, args = by_channel(along_tokens)
    assert "tile * 16" in target.source(*run(fn, args))


def test_bytes_at_an_odd_address_are_not_read_as_words():
    with torch.device(DEVICE):
        fn, (q, words, *rest) = packed_decode(int4, torch.bfloat16)
    shifted = torch.cat([words.flatten()[:1], words.flatten()])[1:].view(words.shape)
    run(fn, (q, shifted, *rest))


def tree(n, lens, sees):
    node = n - (lens[:, None] - len(sees))
    drafts = sees[:, node.clamp(0, len(sees) - 1)].transpose(0, 1) & (node < len(sees))[:, None]
    return (node < 0)[:, None] | drafts


def stripes(n, lens, sees):
    return sees[n % len(sees)].T & (n < lens[:, None, None])


@pytest.mark.parametrize(("visible", "cautions"), [(tree, 0), (stripes, 1)])
def test_table_is_read_only_on_tiles_that_need_it(visible, cautions):
    def fn(q, k, v, lens, sees):
        return attend(q, k, v, visible(torch.arange(k.shape[1], device=q.device), lens, sees))

    with torch.device(DEVICE):
        q, k, v = (torch.randn(2, n, 1, 32, dtype=torch.bfloat16) for n in (5, 300, 300))
        sees = (torch.rand(5, 5) < 0.4) | torch.eye(5, dtype=torch.bool)
        args = q, k, v, torch.tensor([259, 5]), sees
    step, device = run(fn, args)
    assert ("inner_stop" in target.source(step, device)) == (not cautions)
    assert len(target.cautions(step, device)) == cautions


def test_slow_paths_are_named():
    def fn(q, records, lens):
        k = records[..., :32]
        return attend(q, k, k, torch.arange(k.shape[1], device=q.device) < lens[:, None, None])

    with torch.device(DEVICE):
        args = torch.randn(1, 1, 1, 32), torch.randn(1, 40, 1, 33), torch.tensor([30])
    said = " ".join(target.cautions(*run(fn, args)))
    assert "no tensor cores" in said
    assert "keys are read 4 bytes at a time" in said
