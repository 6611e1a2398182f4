"""The Triton kernels against the reference target: on a GPU if there is one, else interpreted."""

import dataclasses
import math
import random
from functools import partial

import pytest
import torch
from test_cpu import BF16, CPU, F32, FP8, Call, attention, fixed, indexer, raw, scatter, times

from compile_paged.ir import algebra as A
from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import ZERO, const, load
from compile_paged.lowering import reference
from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import hardware, plans

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
F16, FNUZ = torch.float16, torch.float8_e4m3fnuz
# On a GPU a bad index is a device assert, which would end every later test of the process.
interpreted = pytest.mark.skipif(DEVICE != CPU, reason="raises by a device assert")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(call, step, workspace=1 << 28, tensors=None):
    tensors = tensors or [t.to(DEVICE, copy=True) for t in call.tensors]
    assert target.unavailable(DEVICE) is None
    assert target.declines(step, DEVICE) is None
    target.build(step, DEVICE, workspace)(tensors, tuple(call.sizes))
    return [t.cpu() for t in tensors]


def check(call, step, tolerance=0.0, **options):
    for got, want in zip(run(call, step, **options), call.run(step, reference), strict=True):
        if tolerance and not torch.equal(raw(got), raw(want)):
            torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)
        else:
            assert torch.equal(raw(got), raw(want))


def paged(lens=(0, 1, 64, 65, 333), operands=F32, probabilities=None, **options):
    call, step, _ = attention(list(lens), **options)
    step = dataclasses.replace(step, operands=operands, probabilities=probabilities or operands)
    if not step.value.is_float:
        dot = dataclasses.replace(step.dots[0], k=S.cast(step.dots[0].k, operands))
        step = dataclasses.replace(step, dots=(dot,), value=S.cast(step.value, operands))
    for q in call.tensors:
        if q.ndim == 5 and q.dtype == F32:
            q.copy_(q.to(operands))
    return call, step, 1e-4 if step.probabilities == F32 else 2e-2


def packed(group=2, dtype=F32, latent=16, rope=8):
    """Runs of every length, invalid rows with a bad request, and one latent row as K and V."""
    call, width = Call(), latent + rope
    request = torch.tensor([0] * 41 + [1, 9, 9, 2, 2, 0])[-max(8, 94 // group) :]
    ends = torch.randint(0, 150, (len(request),))
    q, cache = torch.randn(len(request), group, width), torch.randn(3, 150, width)
    q, cache, out = (q / width**0.5).to(dtype), cache.to(dtype), torch.ones(*q.shape[:2], latent)
    t, g, n = call.var("t", len(request)), call.var("g", group), fixed("n", 150)
    d, e = fixed("d", latent), fixed("e", rope)
    dots = tuple(
        spec.Dot(axis, call.load(q, t, g, i), call.load(cache, spec.RUN_VALUE, n, i))
        for axis, i in ((d, d), (e, A.add(e, latent)))
    )
    step = spec.Attention(
        batch=(), rows=(t, g), key=n, operands=dtype, lo=ZERO, hi=call.load(ends, t), dots=dots,
        valid=S.compare("lt", call.load(request, t), const(9)),
        runs=spec.Runs(t, A.index(call.load(request, t), const(3), False)),
        outputs=(call.store(out, (t, g, d), spec.MIXED, d),),
        score=S.floating("add", spec.dot_slot(0), spec.dot_slot(1)),
        sums=(), weight=S.F1, feature=d, value=dots[0].k, probabilities=dtype,
    )  # fmt: skip
    return call, step, 1e-4 if dtype == F32 else 5e-2


def gaps():
    """Rows with disjoint ranges, and NaN between them."""
    call = Call()
    starts, ends = torch.tensor([3, 200, 90]), torch.tensor([20, 230, 50])
    cache = torch.full((256, 16), math.nan)
    cache[3:20], cache[200:230] = torch.randn(17, 16), torch.randn(30, 16)
    t, n, d = fixed("t", 3), fixed("n", 256), fixed("d", 16)
    k = call.load(cache, n, d)
    step = spec.Attention(
        batch=(), rows=(t,), key=n, operands=F32, lo=call.load(starts, t), hi=call.load(ends, t),
        dots=(spec.Dot(d, call.load(torch.randn(3, 16), t, d), k),),
        outputs=(call.store(torch.ones(3, 16), (t, d), spec.MIXED, d),), score=spec.dot_slot(0),
        sums=(), weight=call.load(cache, n, 0), feature=d, value=times(k, 2.0), probabilities=F32,
    )  # fmt: skip
    return call, step, 1e-4


def nibbles():
    """Keys of four-bit integers, and values from a code book, with a scale for each 32."""
    call = Call()
    t, n, d = fixed("t", 3), fixed("n", 40), fixed("d", 64)
    pair = call.load(torch.randint(256, (40, 32), dtype=torch.uint8), n, A.div(d, 2))
    code = A.mod(S.bitwise("shr", pair, A.mul(A.mod(d, 2), 4)), 16)
    scale = call.load((torch.rand(40, 2) / 16).to(BF16), n, A.div(d, 32))
    numbers = S.cast(A.sub(code, 8), BF16), call.load(torch.randn(16).to(BF16), code)
    k, v = (S.cast(times(x, scale), BF16) for x in numbers)
    step = spec.Attention(
        batch=(), rows=(t,), key=n, operands=BF16, lo=ZERO, hi=const(37), score=spec.dot_slot(0),
        dots=(spec.Dot(d, call.load(torch.randn(3, 64).to(BF16), t, d), k),),
        outputs=(call.store(torch.ones(3, 64), (t, d), spec.MIXED, d),),
        sums=(), weight=S.F1, feature=d, value=v, probabilities=BF16,
    )  # fmt: skip
    return call, step, 1e-2


def masked(**options):
    """A mask, a bias and a second sum, with values that are not weighted."""
    call, step, tolerance = paged(extras=True, **options)
    return call, dataclasses.replace(step, weight=S.F1), tolerance


def by_request(**options):
    """Validity, and a result, that are the same for all the rows of a tile."""
    call, step, tolerance = paged(**options)
    flags = torch.tensor([1, 0, 1])
    marks = call.store(torch.zeros(3, 2), step.batch, S.F1)
    valid = S.compare("ne", call.load(flags, step.batch[0]), ZERO)
    return call, dataclasses.replace(step, valid=valid, outputs=(*step.outputs, marks)), tolerance


def huge():
    """Scores whose rounding errors alone would overflow an exponential."""
    call, step, tolerance = paged((9, 200))
    score = times(spec.dot_slot(0), 0.3)
    for q in call.tensors:
        if q.ndim == 5 and q.dtype == F32:
            q *= 2.0**40
    return call, dataclasses.replace(step, score=score), tolerance


def statistics():
    call, step, _ = paged()
    return call, dataclasses.replace(step, feature=None, value=None, outputs=step.outputs[1:]), 1e-4


def logits(heads, **options):
    return *indexer(heads, None, keys=300, rows=5, **options), 1e-3


def expansion(count, depth=50, operands=BF16):
    call = Call()
    t, h, c = call.var("t", count), call.var("h", 5), fixed("c", 21)
    d, e = fixed("d", depth), fixed("e", 6)
    latent, weight = torch.randn(40, depth + 6).to(FP8), torch.randn(5, 42, depth).to(BF16)
    row = A.index(call.load(torch.randint(-40, 40, (count,)), t), const(40), True)
    k, v, dot = torch.zeros(count, 5, 27), torch.zeros(count, 5, 21), spec.dot_slot(0)
    products = tuple(
        spec.Product(call.load(weight, h, A.add(c, at), d), call.store(out, (t, h, c), dot, h, c))
        for out, at in ((k, 0), (v, 21))
    )
    rope = call.store(k, (t, h, A.add(e, 21)), call.load(latent, row, A.add(e, depth)), h, e)
    scaled = S.cast(times(call.load(latent, row, d), 0.3), BF16)
    return call, spec.Expand((t,), d, scaled, operands, products, (rope,)), 1e-3


def quantised(slots=(4, 2, -1, 0, *range(70, 5, -1)), dtype=FP8):
    call = Call()
    new, slots = torch.randn(len(slots), 3, 20).to(BF16), torch.tensor(slots, dtype=torch.int64)
    t, h, d = call.var("t", len(slots)), fixed("h", 3), fixed("d", 20)
    slot, x = A.index(call.load(slots, t), const(90), False), call.load(new, t, h, d)
    scale = S.floating("truediv", S.reduce("max", d, S.floating("abs", x)), const(127.0))
    x = S.floating("truediv", x, scale)
    x = S.cast(x if dtype.is_floating_point else S.floating("round", x), dtype)
    stores = (
        call.store(torch.zeros(90, 3, 20).to(dtype), (slot, h, d), x, d),
        call.store(torch.zeros(90, 3), (slot, h), S.floating("add", times(scale, 1.1), scale)),
    )
    first = spec.Nest((t,), (call.store(torch.zeros(len(slots)), [t], S.F1),))
    valid = S.compare("ge", call.load(slots, t), ZERO)
    return call, scatter(first, spec.Nest((t, h), stores, valid)), 0.0


def copies(pairs, **how):
    call = Call()
    layers = [torch.randn(pairs + 9, 3, 50).to(BF16) for _ in range(3)]
    mapping = torch.stack([torch.randint(0, pairs, (pairs,)), torch.randperm(pairs + 9)[:pairs]])
    m, p, i, j = fixed("m", 3), call.var("p", pairs), fixed("i", 3), fixed("j", 50)
    cache = S.pick(m, [call.buffer(layer) for layer in layers])
    pages = (A.index(call.load(mapping, side, p), const(pairs + 9), True) for side in range(2))
    source, place = (call.address(layers[0], (page, i, j)) for page in pages)
    store = spec.Store(cache, BF16, place, load(cache, source, BF16), (i, j))
    how = {"sequence": p} if how else {"reads_first": True}
    return call, scatter(spec.Nest((m, p), (store,), coupled=(p,), **how)), 0.0


def arithmetic():
    call = Call()
    t, c, n = fixed("t", 6), fixed("c", 24), call.var("n", 2500)
    x = call.load(torch.randn(6, 24), t, c)
    bits, by = S.bitcast(times(x, 3.0), F32, torch.int32), call.load(torch.arange(1, 7), t)
    mask = call.load(torch.rand(6, 2500) < 0.002, t, n)
    values = [
        *(bits, A.div(bits, by), A.mod(bits, 7), A.div(bits, 8), A.mod(bits, 8), A.mul(bits, bits)),
        *(S.bitwise(op, bits, A.mul(by, 5)) for op in S.BIT_OPS),
        S.cast(bits, torch.int8),
        S.cast(times(x, 9.0), torch.int64),
        S.reduce("min", n, S.where(mask, n, n.extent)),
        S.pick(t, [const(3), n.extent, const(1 << 40), const(-5), ZERO, n.extent]),
    ]
    for op in ("neg", "abs", "floor", "ceil", "round", "trunc"):
        values.append(S.bitcast(S.floating(op, times(x, 2.0)), F32, torch.int32))
    stores = [call.store(torch.zeros(6, 24, dtype=torch.int64), (t, c), v, c) for v in values]
    return call, scatter(spec.Nest((t,), tuple(stores))), 0.0


def functions():
    call = Call()
    t, c = fixed("t", 3), fixed("c", 40)
    numbers = torch.randn(3, 40) * torch.tensor([[0.01], [1.0], [20.0]])
    numbers[1, :4] = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
    x = call.load(numbers, t, c)
    values = [S.floating(op, x) for op in ("exp", "exp2", "log", "log2", "tanh", "sqrt")]
    values += [S.floating(op, x, const(3.0)) for op in ("pow", "min", "max")]
    values += [S.floating("pow", const(2.0), x), S.reduce("max", c, x), S.reduce("min", c, x)]
    stores = [call.store(torch.zeros(3, 40), (t, c), v, c) for v in values]
    return call, scatter(spec.Nest((t,), tuple(stores))), 1e-5


CASES = {
    "decode": paged,
    "bfloat16": partial(paged, operands=BF16, dtype=BF16, dim=80, group=7),
    "float16, weighted": partial(paged, operands=F16, dtype=F16, extras=True, group=2),
    "unrounded probabilities": partial(paged, operands=BF16, probabilities=F32, dtype=BF16),
    "fp8 window": partial(paged, operands=BF16, dtype=FP8, window=70, new=3),
    "fnuz": partial(paged, (150,), operands=BF16, dtype=FNUZ, dim=128),
    "int8": partial(paged, (150,), operands=BF16, dtype=torch.int8),
    "head of 1": partial(paged, (9, 100), dim=1, group=1),
    "head of 256": partial(paged, (70,), dim=256),
    "prefill": partial(paged, (45, 300), operands=BF16, dtype=BF16, new=45, group=3, dim=128),
    "windowed prefill": partial(paged, (400,), operands=F16, dtype=F16, new=70, window=200),
    "masked prefill": partial(paged, (20, 200), extras=True, new=17, group=2, window=90),
    "latent": partial(paged, (200,), operands=BF16, mla=True, dtype=BF16, dim=512, group=70),
    "strided": partial(paged, layout="transposed"),
    "one long": partial(paged, (3000,), operands=BF16, dtype=BF16),
    "many short": partial(paged, [3, 0, 17] * 5, dim=4),
    "huge scores": huge,
    "statistics": statistics,
    "packed": packed,
    "packed, many heads": partial(packed, 40),
    "gaps": gaps,
    "nibbles": nibbles,
    "logits of 1 head": partial(logits, 1),
    "logits of 40 heads": partial(logits, 40, fill=0.5),
    "logits of 130 heads": partial(logits, 130),
    "expansion": partial(expansion, 150),
    "deep expansion": partial(expansion, 5, 512),
    "float32 expansion": partial(expansion, 20, 512, F32),
    "empty expansion": partial(expansion, 0),
    "fp8 write": quantised,
    "fnuz write": partial(quantised, dtype=FNUZ),
    "int8 write": partial(quantised, dtype=torch.int8),
    "empty write": partial(quantised, ()),
    "overlapping copies": partial(copies, 50),
    "staged copies": partial(copies, 300),
    "copies in order": partial(copies, 9, in_order=True),
    "arithmetic": arithmetic,
    "functions": functions,
}

# Tiles of 64 rows or more, which are too slow to interpret.
TALL = {"operands": BF16, "dtype": BF16, "new": 70}
GPU_CASES = {
    "long prefill": partial(paged, (70, 3000, 129), **TALL, dim=128),
    "tall window": partial(paged, (900, 100), **TALL, dim=64, window=30),
    "tall mask": partial(masked, lens=(500, 80), **TALL, dim=64, window=300),
    "tall, by request": partial(by_request, lens=(200, 80, 99), **TALL, dim=64),
    "tall head of 80": partial(paged, (0, 700), **TALL, dim=80, group=1),
    "tall head of 256": partial(paged, (300, 70), operands=F16, dtype=F16, new=40, dim=256),
    "short of 64 rows": partial(paged, (2000, 5), operands=BF16, dtype=BF16, dim=64, group=40),
    "packed latent": partial(packed, 40, BF16, 512, 64),
    "packed tall": partial(packed, 4, BF16, 128, 16),
    "long expansion": partial(expansion, 17000, 128),
    "narrow expansion": partial(expansion, 300, 80),
}
RUN = CASES if DEVICE == CPU else CASES | GPU_CASES


@pytest.mark.parametrize("case", RUN.values(), ids=RUN)
def test_agrees_with_the_reference(case):
    check(*case())


@pytest.mark.parametrize(("fill", "workspace"), [(-math.inf, 1 << 28), (0.0, 9000)])
@pytest.mark.parametrize(("keys", "k"), [(200, 50), (700, 300)])
def test_top_k_lists_distinct_best_columns(keys, k, fill, workspace):
    call, step = indexer(20, None, fill, keys, rows=4)
    scores = call.run(step, reference)[step.outputs[0].buffer.attr]
    torch.manual_seed(0)
    call, step = indexer(20, k, fill, keys, rows=4)
    got = run(call, step, workspace)
    best, columns = (got[store.buffer.attr] for store in step.outputs)
    assert (columns.sort().values.diff() > 0).all()
    torch.testing.assert_close(scores.gather(-1, columns), best, atol=1e-3, rtol=1e-3)
    want = scores.topk(k).values
    torch.testing.assert_close(best.sort(descending=True).values, want, atol=1e-3, rtol=1e-3)


def close_scores(width):
    call = Call()
    scores = (torch.randperm(width).int() + 0x3F800000).view(F32) * torch.tensor([[1.0], [-1.0]])
    scores[:, 5] = -math.nan
    t, n, r, h = fixed("t", 2), fixed("n", width), fixed("r", 99), fixed("h", 1)
    step = spec.Indexer(
        batch=(), rows=(t,), key=n, dots=(), operands=F32, lo=ZERO, hi=n.extent,
        outputs=(call.store(torch.zeros(2, 99, dtype=torch.int64), (t, r), spec.COLUMN, r),),
        head=h, term=call.load(scores, t, n), logit=spec.HEAD_SUM, fill=S.NEG_INF, rank=r,
    )  # fmt: skip
    return call, step, scores


@pytest.mark.parametrize("width", [99, 700 if DEVICE == CPU else 70_001])
def test_top_k_tells_last_bits_apart_and_puts_nan_first(width):
    call, step, scores = close_scores(width)
    assert torch.equal(run(call, step)[0].sort().values, scores.topk(99).indices.sort().values)


@pytest.mark.parametrize(
    "dtype", [BF16, F16, FP8, FNUZ, torch.float8_e5m2, torch.float8_e5m2fnuz], ids=str
)
def test_narrow_floats_convert_as_in_eager(dtype):
    """Every code is widened; every sign, exponent and tie, and their neighbours, are narrowed."""
    call = Call()
    tops = torch.arange(0, 1 << 20, 8 if dtype.itemsize == 2 else 128, dtype=torch.int32) << 12
    tops = tops[:: 37 if dtype.itemsize == 2 else 1]
    wide = torch.cat([tops - 1, tops, tops + 1]).view(F32)
    codes = torch.arange(0, 256**dtype.itemsize, 1 if dtype.itemsize == 1 else 16)
    codes = codes.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    i, j = call.var("i", len(wide)), call.var("j", len(codes))
    narrow = torch.empty(len(wide), dtype=dtype)
    narrowed = call.store(narrow, [i], S.cast(call.load(wide, i), dtype), i)
    widened = call.store(torch.empty(len(codes)), [j], call.load(codes, j), j)
    got = run(call, scatter(spec.Nest((), (narrowed, widened))))
    for store, want in ((narrowed, wide.to(dtype)), (widened, codes.float())):
        ours, number = got[store.buffer.attr], ~want.float().isnan()
        assert torch.equal(ours.float().isnan(), ~number)
        assert torch.equal(raw(ours[number]), raw(want[number]))


@pytest.mark.parametrize("case", ["bfloat16", "packed", "fp8 write", "overlapping copies"])
def test_no_later_size_needs_another_kernel(case):
    call, step, _ = CASES[case]()
    variants = plans.Variants(target.planner(step), hardware.INTERPRETER, None)
    variants.plan(plans.Call(call.sizes, 1 << 28))
    built, pick = set(variants.binaries), random.Random(0)
    for _ in range(100):
        sizes = [round(2 ** pick.uniform(1, 12 / len(call.sizes) + 4)) for _ in call.sizes]
        variants.plan(plans.Call(sizes, 1 << 28))
    assert set(variants.binaries) == built


@interpreted
@pytest.mark.parametrize("page", [1 << 30, -777])
def test_bad_page_at_a_live_key_raises(page):
    call, step, table = attention([40, 20])
    table[1, 1] = page
    with pytest.raises(IndexError, match="out of bounds"):
        run(call, step)


@interpreted
def test_bad_row_of_an_expansion_raises():
    call, step, _ = expansion(5)
    call.tensors[0][3] = 1 << 40
    with pytest.raises(IndexError, match="out of bounds"):
        run(call, step)


@interpreted
def test_bad_slot_raises_and_is_not_written():
    call, step, _ = quantised((90,))
    tensors = [t.clone() for t in call.tensors]
    with pytest.raises(IndexError, match="out of bounds"):
        run(call, step, tensors=tensors)
    assert not any(raw(tensors[s.buffer.attr]).any() for s in step.nests[1].stores)
