"""Caches in random packed formats, against the reference target."""

import ctypes
import dataclasses
import mmap
import random

import pytest
import torch
from test_cpu import BF16, CPU, F32, FP8, Call, fixed, times

from compile_paged.ir import algebra as A
from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import ZERO, const
from compile_paged.lowering import cpu, reference

KEYS = 77
ORDERS = ("lt", "le", "eq", "ge", "gt")


def before_a_cliff(tensor):
    """A copy that ends where readable memory does."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), 1, 0)
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def codes(draw, call, n, d):
    dim = d.extent.attr
    if draw.random() < 0.2:
        dtype = draw.choice([FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float16])
        return call.load(torch.randn(KEYS, dim).to(dtype), n, d)
    word = draw.choice([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
    bits = draw.choice([1, 2, 3, 4, 4, 8])
    held, gap = 8 * word.itemsize // bits, draw.choice([0, 0, 1])
    if draw.random() < 0.5:
        place, part = A.divide(d, const(held))
    else:  # blocks of a few words, whose low bits come first
        words = draw.choice([2, 4])
        block, within = A.divide(d, const(words * held))
        part, place = A.divide(within, const(words))
        place = A.add(place, A.mul(block, words + gap))
    width = max(S.substitute(place, {d: const(i)}).attr for i in range(dim)) + 1
    stored = torch.randint(256, (KEYS, width * word.itemsize), dtype=torch.uint8).view(word)
    code = A.mod(S.bitwise("shr", call.load(stored, n, place), A.mul(part, bits)), 2**bits)
    if draw.random() < 0.3:
        book = torch.randn(2**bits)
        return call.load(book, A.index(code, const(len(book)), True))
    if draw.random() < 0.3:
        code = A.sub(A.mod(A.add(code, 2 ** (bits - 1)), 2**bits), 2 ** (bits - 1))
    return times(S.cast(code, F32), 2.0**-bits)


def dequantised(draw, call, n, d):
    value, group = codes(draw, call, n, d), draw.choice([8, 16, 32, 64, 512])
    shape, at = (KEYS, -(-d.extent.attr // group)), (n, A.div(d, group))
    kind = draw.choice([None, F32, BF16, torch.float16, FP8, torch.uint8])
    if kind == torch.uint8:
        power = A.sub(call.load(torch.randint(125, 129, shape, dtype=kind), *at), 127)
        value = times(value, S.floating("exp2", S.cast(power, F32)))
    elif kind:
        scale = call.load((torch.rand(shape) + 0.5).to(kind), *at)
        value = times(value, scale)
        if draw.random() < 0.5:
            zero = call.load(torch.randint(-4, 4, shape, dtype=torch.int8), *at)
            value = S.floating("add", value, times(S.cast(zero, F32), scale))
    return value


def packed_attention(seed):
    draw, call = random.Random(seed), Call()
    dim, lines = draw.choice([24, 32, 64, 64, 80, 128]), draw.choice([1, 3, 4, 9, 30])
    dtype = draw.choice([F32, BF16])
    b, g, n, d = fixed("b", 3), fixed("g", lines), fixed("n", KEYS), fixed("d", dim)
    k = S.cast(dequantised(draw, call, n, d), dtype)
    v = k if draw.random() < 0.3 else S.cast(dequantised(draw, call, n, d), dtype)
    q = call.load((torch.randn(3, lines, dim) / dim).to(dtype), b, g, d)
    mixed = S.floating("truediv", spec.MIXED, spec.sum_slot(0))
    step = spec.Attention(
        batch=(b,), rows=(g,), key=n, dots=(spec.Dot(d, q, k),), operands=dtype,
        lo=ZERO, hi=call.load(torch.tensor([KEYS, 1, 34]), b),
        outputs=(call.store(torch.zeros(3, lines, dim), (b, g, d), mixed, d),),
        score=spec.dot_slot(0), sums=(S.F1,), weight=S.F1, feature=d, value=v, probabilities=dtype,
    )  # fmt: skip
    return call, step


@pytest.mark.parametrize("seed", range(12))
def test_packed_format(seed):
    call, step = packed_attention(seed)
    got = call.run(step, tensors=[before_a_cliff(t) for t in call.tensors])[-1]
    tolerance = 2e-5 if step.operands == F32 else 2e-2
    torch.testing.assert_close(got, call.run(step, reference)[-1], atol=tolerance, rtol=tolerance)


def field_arithmetic(code, wide):
    """Integers of a key's element, at which the vector printer chooses another spelling."""
    sums = A.add(A.mul(code, 3), -7)
    return [
        *(A.mod(sums, n) for n in (4, 6, 2**32)),
        *(A.div(x, const(n)) for x in (sums, wide) for n in (4, 6, 2**31, 2**40)),
        *(S.bitwise(op, sums, A.mod(code, n)) for op in ("shl", "shr") for n in (4, 40)),
        *(S.cast(x, dtype) for x in (sums, wide) for dtype in (torch.uint8, torch.int32)),
        *(S.where(S.compare(op, x, const(5)), code, sums) for x in (code, wide) for op in ORDERS),
        *(S.where(S.compare(op, S.cast(code, F32), const(9.0)), code, sums) for op in ORDERS),
        S.where(S.compare("ne", code, const(3)), A.minimum(sums, 9), A.maximum(sums, 9)),
        S.bitwise("bitxor", sums, S.bitwise("bitor", code, const(9))),
    ]


@pytest.mark.parametrize("word", [torch.uint8, torch.int16])
def test_arithmetic_on_the_fields_of_a_row(word):
    """A request sees one key, so its result is that key's value."""
    call = Call()
    b, g, n, d = fixed("b", 32), fixed("g", 1), fixed("n", 32), fixed("d", 16)
    codes = torch.cat([torch.arange(-128, 128), torch.randint(2**16, (256,))])
    stored = codes.to(word).view(32, 16)
    code, q = call.load(stored, n, d), call.load(torch.zeros(16), d)
    values = [S.cast(x, F32) for x in field_arithmetic(code, A.mul(code, 2**29 + 1))]
    weights = torch.randn(len(values)).tolist()
    value = S.F0
    for x, weight in zip(values, weights, strict=True):
        value = S.floating("add", value, times(S.floating("tanh", times(x, 0.01)), weight))
        value = S.floating("add", value, times(x, weight * 2.0**-40))
    step = spec.Attention(
        batch=(b,), rows=(g,), key=n, dots=(spec.Dot(d, q, S.cast(code, F32)),), operands=F32,
        lo=b, hi=A.add(b, 1), score=spec.dot_slot(0), sums=(), weight=S.F1, feature=d, value=value,
        probabilities=F32, outputs=(call.store(torch.zeros(32, 1, 16), (b, g, d), spec.MIXED, d),),
    )  # fmt: skip
    want = call.run(step, reference)[-1]
    torch.testing.assert_close(call.run(step)[-1], want, atol=1e-4, rtol=1e-5)


def test_an_infinite_value_stays_infinite_in_an_odd_number_of_keys():
    call, step = packed_attention(1)
    values = torch.ones(KEYS, step.feature.extent.attr)
    values[-1] = torch.inf
    value = call.load(values.to(torch.float8_e5m2), step.key, step.feature)
    got = call.run(dataclasses.replace(step, value=value, probabilities=BF16))[-2]
    assert got[0].isposinf().all()
    assert got[1:].isfinite().all()


@pytest.mark.parametrize(("lines", "dtype"), [(2, BF16), (2, F32), (30, BF16)])
def test_every_e4m3_code_is_read_exactly(lines, dtype):
    """Each request sees one key, so its peak is that key's product and its result that value."""
    call = Call()
    b, g, n, d = fixed("b", 256), fixed("g", lines), fixed("n", 256), fixed("d", 64)
    stored = torch.zeros(256, 64, dtype=torch.uint8)
    stored[torch.arange(256), torch.arange(256) * 7 % 64] = torch.arange(256, dtype=torch.uint8)
    rows, q = stored.view(FP8), torch.arange(64.0).expand(lines, -1) + 1
    k = call.load(rows, n, d)
    step = spec.Attention(
        batch=(b,), rows=(g,), key=n, dots=(spec.Dot(d, call.load(q, g, d), k),), operands=dtype,
        lo=b, hi=A.add(b, 1), score=spec.dot_slot(0), sums=(), weight=S.F1, feature=d, value=k,
        probabilities=dtype, outputs=(
            call.store(torch.zeros(256, lines), (b, g), spec.PEAK),
            call.store(torch.zeros(256, lines, 64), (b, g, d), spec.MIXED, d),
        ),
    )  # fmt: skip
    *_, peaks, values = call.run(step)
    number = ~rows.float().isnan().any(1)
    assert torch.equal(peaks[number], (rows.float() @ q.T)[number])
    assert torch.equal(values[number, 1], rows.float()[number])
    assert values[~number].isnan().all()


def test_slow_paths_are_named():
    call, step = packed_attention(1)
    n, d = step.key, step.feature

    def said(value):
        dots = (dataclasses.replace(step.dots[0], k=value),)
        return " ".join(cpu.cautions(dataclasses.replace(step, dots=dots, value=value), CPU))

    rows = torch.randn(KEYS, d.extent.attr)
    assert not said(call.load(rows.to(FP8), n, d))
    assert "contiguous" in said(call.load(rows.T.contiguous().T, n, d))
    assert "one by one" in said(times(call.load(rows, n, d), S.cast(d, F32)))
