"""The C++ kernels against the reference target, on specs built by hand."""

import dataclasses
import math

import harness
import pytest
import torch

from compile_paged.ir import algebra as A
from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import ZERO, buffer, const, find, load, size, var
from compile_paged.lowering import cpu, reference

CPU = torch.device("cpu")
BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded_and_threaded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


class Call:
    """Collects the tensors and sizes that a spec refers to."""

    def __init__(self):
        self.tensors, self.sizes = [], []

    def var(self, name, extent):
        self.sizes.append(extent)
        return var(name, size(len(self.sizes) - 1))

    def buffer(self, tensor):
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)
        return buffer([t is tensor for t in self.tensors].index(True), tensor.dtype)

    def address(self, tensor, at):
        return A.dot([A.lift(i) for i in at], [const(s) for s in tensor.stride()])

    def load(self, tensor, *at):
        return load(self.buffer(tensor), self.address(tensor, at), tensor.dtype)

    def store(self, tensor, at, value, *columns):
        address = self.address(tensor, at)
        return spec.Store(self.buffer(tensor), tensor.dtype, address, value, columns)

    def run(self, step, target=cpu, workspace=1 << 28, tensors=None):
        tensors = tensors or [t.clone() for t in self.tensors]
        assert target.declines(step, CPU) is None
        target.build(step, CPU, workspace)(tensors, tuple(self.sizes))
        return tensors

    def check(self, step, tolerance=0.0):
        got = self.run(step)
        for ours, again, want in zip(got, self.run(step), self.run(step, reference), strict=True):
            assert torch.equal(raw(ours), raw(again))
            if tolerance and not torch.equal(raw(ours), raw(want)):
                torch.testing.assert_close(
                    ours, want, atol=tolerance, rtol=tolerance, equal_nan=True
                )
            else:
                assert torch.equal(raw(ours), raw(want))


def raw(tensor):
    return tensor.flatten().contiguous().view(torch.uint8)


def fixed(name, extent):
    return var(name, const(extent))


def times(a, b):
    return S.floating("mul", a, b if not isinstance(b, float) else const(b))


def attention(
    lens, *, new=1, group=4, dim=32, dtype=F32, window=0, extras=False, mla=False, layout=None
):
    """Paged causal attention. Dead slots hold NaN, and unused table entries are out of range."""
    call, page, heads = Call(), 16, 2
    width = -(-max(*lens, 1) // page) + 1
    lens = torch.tensor(lens, dtype=torch.int32)
    table = torch.randperm(len(lens) * width).view(len(lens), width).int()
    caches = torch.randn(2, table.numel(), page, heads, dim)
    position = torch.arange(width * page)
    dead = (position >= lens[:, None]) | (position <= lens[:, None] - new - (window or 1 << 30))
    caches.flatten(1, 2)[:, (table[..., None] * page + torch.arange(page)).flatten(1)[dead]] = (
        math.nan
    )
    table[dead.view(len(lens), width, page).all(-1)] = 1 << 20
    keys, values = (c.to(dtype).clone() for c in caches)
    if layout == "transposed":
        values = values.transpose(1, 3).contiguous().transpose(1, 3)
    q = torch.randn(len(lens), new, heads, group, dim)

    b, n = call.var("b", len(lens)), call.var("n", width * page)
    h, t, g, d = fixed("h", heads), fixed("t", new), call.var("g", group), fixed("d", dim)
    block = A.index(call.load(table, b, A.div(n, page)), const(table.numel()), True)
    k, v = (call.load(c, block, A.mod(n, page), h, d) for c in (keys, values))
    if layout == "transposed":
        split = keys.unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4).contiguous()
        k = call.load(split, block, h, A.div(d, 4), A.mod(n, page), A.mod(d, 4))
    end = A.add(call.load(lens, b), t, 1 - new)
    lo, hi = (A.minimum(A.maximum(x, 0), n.extent) for x in (A.sub(end, window), end))
    score, weight, sums, live = times(spec.dot_slot(0), dim**-0.5), S.F1, (S.F1,), const(True)
    if extras:
        scale = call.load(torch.rand(table.numel(), page), block, A.mod(n, page))
        bias = call.load(torch.randn(group, width * page), g, n)
        alibi = times(S.cast(A.sub(n, end), F32), 0.01)
        score = S.floating("add", times(S.floating("tanh", times(score, scale)), 5.0), bias)
        score, weight, sums = S.floating("add", score, alibi), scale, (S.F1, score)
        mask = torch.rand(new, width * page) < 0.6
        mask[:, 40:150] = False
        live = call.load(mask, t, n)
    mixed = S.floating("truediv", spec.MIXED, spec.sum_slot(0))
    outputs = [call.store(torch.zeros_like(q), (b, t, h, g, d), mixed, d)]
    for value in (spec.PEAK, spec.sum_slot(len(sums) - 1)):
        outputs.append(call.store(torch.zeros(q.shape[:-1]), (b, t, h, g), value))
    step = spec.Attention(
        batch=(b, h), rows=(t, g), key=n, dots=(spec.Dot(d, call.load(q, b, t, h, g, d), k),),
        operands=F32, lo=lo if window else ZERO, hi=hi, live=live, outputs=tuple(outputs),
        score=score, sums=sums, weight=weight, feature=d, value=k if mla else v, probabilities=F32,
    )  # fmt: skip
    return call, step, table


ATTENTION = {
    "decode": {},
    "bfloat16": {"dtype": BF16, "dim": 64, "group": 7},
    "float16": {"dtype": torch.float16, "group": 2},
    "fp8 window": {"dtype": FP8, "window": 70, "new": 3},
    "odd head": {"dtype": BF16, "dim": 7, "group": 1},
    "prefill": {"dtype": BF16, "new": 45, "group": 3, "dim": 40},
    "masked, biased and weighted": {"extras": True, "new": 2},
    "masked prefill": {"extras": True, "new": 17, "group": 2, "window": 200},
    "shared latent": {"mla": True, "dtype": BF16, "dim": 96, "group": 3},
    "shared latent, many heads": {"mla": True, "dtype": BF16, "dim": 96, "group": 29},
    "strided": {"layout": "transposed"},
}


@pytest.mark.parametrize("options", ATTENTION.values(), ids=ATTENTION)
def test_attention(options):
    call, step, _ = attention([0, 1, 48, 49, 333], **options)
    call.check(step, 2e-5)


@pytest.mark.parametrize("options", [{"dim": 64}, {"dim": 40, "window": 70}, {"mla": True}])
def test_products_in_bfloat16(options):
    """One kernel, with tiles of each height that has a loop of its own."""
    for group in (1, 3, 8, 11, 25, 70):
        call, step, _ = attention([0, 2, 48, 49, 333], dtype=BF16, new=2, group=group, **options)
        dots = (dataclasses.replace(step.dots[0], q=S.cast(step.dots[0].q, BF16)),)
        call.check(dataclasses.replace(step, dots=dots, operands=BF16, probabilities=BF16), 1e-2)


def test_the_bits_do_not_depend_on_where_the_values_lie():
    call, step, _ = attention([333], dtype=BF16, new=2, group=25, dim=64)
    dots = (dataclasses.replace(step.dots[0], q=S.cast(step.dots[0].q, BF16)),)
    step = dataclasses.replace(step, dots=dots, operands=BF16, probabilities=BF16)
    slot, want = step.value.args[0].attr, raw(call.run(step)[step.outputs[0].buffer.attr])
    values = call.tensors[slot]
    pool = values.new_empty(values.numel() + 1024)
    for offset in range(0, 1024, 32):
        tensors = [t.clone() for t in call.tensors]
        tensors[slot] = pool[offset:][: values.numel()].view_as(values).copy_(values)
        assert torch.equal(raw(call.run(step, tensors=tensors)[step.outputs[0].buffer.attr]), want)


@pytest.mark.parametrize("options", [{"dtype": BF16}, {"extras": True, "new": 5}])
def test_long_context_is_split_and_merged(options):
    call, step, _ = attention([6000, 3], **options)
    call.check(step, 1e-4)


def test_bad_page_at_a_live_key_raises():
    call, step, table = attention([40, 20])
    table[1, 1] = 777
    with pytest.raises(IndexError, match=f"index 777 .* size {table.numel()}"):
        call.run(step)


def test_packed_batch_with_invalid_rows_and_two_dots():
    call = Call()
    request = torch.tensor([0] * 21 + [1, 9, 9, 2, 2, 0])
    ends = torch.randint(0, 90, (len(request),))
    q, cache = torch.randn(len(request), 2, 24), torch.randn(3, 90, 24)
    t, g, n = call.var("t", len(request)), fixed("g", 2), fixed("n", 90)
    d, e = fixed("d", 16), fixed("e", 8)
    k, rope = (call.load(cache, spec.RUN_VALUE, n, i) for i in (d, A.add(e, 16)))
    q_nope, q_rope = (call.load(q, t, g, i) for i in (d, A.add(e, 16)))
    step = spec.Attention(
        batch=(), rows=(g, t), key=n, operands=F32, lo=ZERO, hi=call.load(ends, t),
        dots=(spec.Dot(d, q_nope, k), spec.Dot(e, q_rope, rope)),
        valid=S.compare("lt", call.load(request, t), const(9)),
        runs=spec.Runs(t, A.index(call.load(request, t), const(3), False)),
        outputs=(call.store(torch.ones(len(request), 2, 16), (t, g, d), spec.MIXED, d),),
        score=S.floating("add", spec.dot_slot(0), spec.dot_slot(1)),
        sums=(), weight=S.F1, feature=d, value=k, probabilities=F32,
    )  # fmt: skip
    call.check(step, 2e-5)


def indexer(heads, rank, fill=-math.inf, keys=900, rows=11):
    call = Call()
    b, t, n = fixed("b", 2), call.var("t", rows), call.var("n", keys)
    h, d = call.var("h", heads), fixed("d", 32)
    q, k = torch.randn(2, rows, heads, 32).to(FP8), torch.randn(2, keys, 32).to(FP8)
    starts, ends = torch.randint(0, 60, (rows,)), torch.randint(0, keys + 1, (rows,))
    ends[:2] = torch.tensor([0, 70])
    weight = call.load(torch.randn(rows, heads), t, h)
    r = fixed("r", rank) if rank else None
    shape = (2, rows, rank or keys)
    outputs = [call.store(torch.zeros(shape), (b, t, r or n), spec.LOGIT, r or n)]
    if rank:
        outputs.append(call.store(torch.zeros(shape, dtype=torch.int64), (b, t, r), spec.COLUMN, r))
    step = spec.Indexer(
        batch=(b,), rows=(t,), key=n, operands=BF16, outputs=tuple(outputs),
        dots=(spec.Dot(d, call.load(q, b, t, h, d), call.load(k, b, n, d)),),
        lo=call.load(starts, t), hi=call.load(ends, t), live=S.compare("ne", A.mod(n, 7), ZERO),
        head=h, term=times(S.floating("max", spec.dot_slot(0), S.F0), weight),
        logit=times(spec.HEAD_SUM, call.load(torch.rand(keys), n)), fill=const(fill), rank=r,
    )  # fmt: skip
    return call, step


@pytest.mark.parametrize("heads", [1, 3, 40])
def test_indexer_logits(heads):
    call, step = indexer(heads, None)
    call.check(step, 1e-4)


def test_indexer_pools_heads_by_their_maximum():
    call, step = indexer(3, None)
    weights = next(t for t in call.tensors if t.shape == (11, 3))
    weights[4, 1] = math.nan
    term = S.floating("add", step.term, const(-50.0))
    call.check(dataclasses.replace(step, term=term, pool="max"), 1e-4)


@pytest.mark.parametrize("fill", [-math.inf, 0.0])
@pytest.mark.parametrize("workspace", [1, 20_000, 1 << 80])
def test_top_k_lists_distinct_best_columns(fill, workspace):
    call, step = indexer(20, None, fill)
    logits = call.run(step)[step.outputs[0].buffer.attr]
    torch.manual_seed(0)
    call, step = indexer(20, 300, fill)
    got = call.run(step, workspace=workspace)
    best, columns = (got[store.buffer.attr] for store in step.outputs)
    assert (columns.sort().values.diff() > 0).all()
    torch.testing.assert_close(logits.gather(-1, columns), best, atol=1e-4, rtol=1e-4)
    want = logits.topk(300).values
    torch.testing.assert_close(best.sort(descending=True).values, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", ["exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log1p"])
def test_functions_of_a_score_are_within_a_few_roundings(op):
    call = Call()
    x = (torch.arange(1 << 16, dtype=torch.int32) << 16).view(F32)
    x = torch.cat([x, torch.linspace(-4, 4, 9999)])
    n = call.var("n", len(x))
    value = call.load(x, n)
    step = spec.Indexer(
        batch=(), rows=(), key=n, dots=(), operands=F32, lo=ZERO, hi=n.extent, rank=None,
        head=call.var("h", 1), term=S.floating(op, value), logit=spec.HEAD_SUM, fill=S.F0,
        outputs=(call.store(torch.zeros(len(x)), (n,), spec.LOGIT, n),),
    )  # fmt: skip
    got, want = call.run(step)[-1], getattr(x.double(), op)().float()
    tolerance = 0 if op in ("log", "log2") else 8e-7
    torch.testing.assert_close(got, want, rtol=tolerance, atol=1e-44, equal_nan=True)


def test_more_ranks_than_columns_raise():
    call, step = indexer(20, 300, keys=299)
    with pytest.raises(IndexError, match="size 299"):
        call.run(step)


def test_top_k_tells_last_bits_apart_and_puts_nan_first():
    call = Call()
    scores = (torch.randperm(700).int() + 0x3F800000).view(F32) * torch.tensor([[1.0], [-1.0]])
    scores[:, 5] = -math.nan
    t, n, r, h = fixed("t", 2), fixed("n", 700), fixed("r", 99), fixed("h", 1)
    step = spec.Indexer(
        batch=(), rows=(t,), key=n, dots=(), operands=F32, lo=ZERO, hi=n.extent,
        outputs=(call.store(torch.zeros(2, 99, dtype=torch.int64), (t, r), spec.COLUMN, r),),
        head=h, term=call.load(scores, t, n), logit=spec.HEAD_SUM, fill=S.NEG_INF, rank=r,
    )  # fmt: skip
    assert torch.equal(call.run(step)[0].sort().values, scores.topk(99).indices.sort().values)


@pytest.mark.parametrize("count", [0, 5, 500])
def test_expand(count):
    call = Call()
    t, h, c, d, e = (
        call.var("t", count),
        call.var("h", 27),
        fixed("c", 21),
        fixed("d", 50),
        fixed("e", 6),
    )
    latent, weight = torch.randn(40, 56).to(FP8), torch.randn(27, 42, 50).to(BF16)
    row = A.index(call.load(torch.randint(-40, 40, (count,)), t), const(40), True)
    k, v, dot = torch.zeros(count, 27, 27), torch.zeros(count, 27, 21), spec.dot_slot(0)
    products = [
        spec.Product(call.load(weight, h, A.add(c, at), d), call.store(out, (t, h, c), dot, h, c))
        for out, at in ((k, 0), (v, 21))
    ]
    rope = call.store(k, (t, h, A.add(e, 21)), call.load(latent, row, A.add(e, 50)), h, e)
    scaled = S.cast(times(call.load(latent, row, d), 0.3), BF16)
    call.check(spec.Expand((t,), d, scaled, BF16, tuple(products), (rope,)), 1e-4)


def scatter(*nests):
    return spec.Scatter(nests)


NARROW = [BF16, torch.float16, FP8, torch.float8_e5m2, torch.float8_e4m3fnuz]
NARROW += [torch.float8_e5m2fnuz, torch.float8_e8m0fnu]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_convert_as_in_eager(dtype):
    """Every code is widened; every sign, exponent and tie, and their neighbours, are narrowed."""
    call = Call()
    tops = torch.arange(1 << 20, dtype=torch.int32) << 12
    wide = torch.cat([tops - 1, tops, tops + 1]).view(F32)
    codes = (
        torch.arange(256**dtype.itemsize)
        .to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        .view(dtype)
    )
    i, j = call.var("i", len(wide)), call.var("j", len(codes))
    narrowed = call.store(
        torch.empty(len(wide), dtype=dtype), [i], S.cast(call.load(wide, i), dtype), i
    )
    widened = call.store(torch.empty(len(codes)), [j], call.load(codes, j), j)
    got = call.run(scatter(spec.Nest((), (narrowed, widened))))
    for store, want in ((narrowed, wide.to(dtype)), (widened, codes.float())):
        ours, number = got[store.buffer.attr], ~want.float().isnan()
        assert torch.equal(ours.float().isnan(), ~number)
        assert torch.equal(raw(ours[number]), raw(want[number]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_float_loses_the_sign_of_zero_in_an_integer(dtype):
    call = Call()
    x = torch.tensor([-0.5, -0.0, 0.5, -1.5] * 21)
    i = call.var("i", len(x))
    store = call.store(torch.ones(len(x)), [i], S.cast(S.cast(call.load(x, i), dtype), F32), i)
    assert torch.equal(
        raw(call.run(scatter(spec.Nest((), (store,))))[-1]), raw(x.to(dtype).float())
    )


def quantised_write(slots):
    call = Call()
    new = torch.randn(len(slots), 3, 20).to(BF16)
    new[1:2, 0, 3] = math.nan
    t, h, d = call.var("t", len(slots)), fixed("h", 3), fixed("d", 20)
    slots = torch.tensor(slots, dtype=torch.int64)
    slot, x = A.index(call.load(slots, t), const(9000), False), call.load(new, t, h, d)
    scale = S.floating("truediv", S.reduce("max", d, S.floating("abs", x)), const(127.0))
    scale = S.where(S.compare("eq", scale, scale), scale, const(3.0))
    value = S.cast(S.floating("round", S.floating("truediv", x, scale)), torch.int8)
    stores = (
        call.store(torch.zeros(9000, 3, 20, dtype=torch.int8), (slot, h, d), value, d),
        call.store(torch.zeros(9000, 3), (slot, h), S.floating("add", times(scale, 1.1), scale)),
    )
    first = spec.Nest((t,), (call.store(torch.zeros(len(slots)), [t], S.F1),))
    return call, scatter(
        first, spec.Nest((t, h), stores, S.compare("ge", call.load(slots, t), ZERO))
    )


@pytest.mark.parametrize("slots", [[], [4, 2, -1, 0], list(range(8000, -1, -3))], ids=len)
def test_quantised_write_is_bit_exact(slots):
    call, step = quantised_write(slots)
    call.check(step)


def test_bad_slot_is_found_before_any_write():
    call, step = quantised_write([*range(3000), 9001])
    tensors = [t.clone() for t in call.tensors]
    with pytest.raises(IndexError, match=r"index 9001 .* size 9000"):
        call.run(step, tensors=tensors)
    assert all(torch.equal(raw(a), raw(b)) for a, b in zip(tensors, call.tensors, strict=True))


@pytest.mark.parametrize("order", ["reads first", "in sequence"])
def test_overlapping_copies_over_layers(order):
    call = Call()
    layers = [torch.randn(60, 7, 500).to(BF16) for _ in range(3)]
    pairs = torch.stack([torch.randint(0, 60, (50,)), torch.randperm(60)[:50]])
    m, p, i, j = fixed("m", 3), call.var("p", 50), fixed("i", 7), fixed("j", 500)
    cache = S.pick(m, [call.buffer(layer) for layer in layers])
    source, target = (
        call.address(layers[0], (A.index(call.load(pairs, side, p), const(60), True), i, j))
        for side in range(2)
    )
    store = spec.Store(cache, BF16, target, load(cache, source, BF16), (i, j))
    how = {"reads_first": True} if order == "reads first" else {"sequence": p}
    call.check(scatter(spec.Nest((m, p), (store,), coupled=(p,), **how)))


@pytest.mark.parametrize("width", [32768, 32771])
def test_a_large_overlapping_copy(width):
    call = Call()
    pages = torch.randn(90, width)
    pairs = torch.stack([torch.randint(0, 90, (70,)), torch.randperm(90)[:70]])
    p, j = call.var("p", 70), call.var("j", width)
    source, target = (A.index(call.load(pairs, side, p), const(90), True) for side in range(2))
    store = call.store(pages, (target, j), call.load(pages, source, j), j)
    got = call.run(scatter(spec.Nest((p,), (store,), coupled=(p,), reads_first=True)))[1]
    assert torch.equal(got, pages.index_copy(0, pairs[1], pages[pairs[0]]))


def test_concatenation_bitcasts_and_integer_operations():
    call = Call()
    t, c, n = fixed("t", 6), fixed("c", 24), call.var("n", 1000)
    left, right = torch.randn(6, 16), torch.randn(6, 8)
    halves = call.load(left, t, A.minimum(c, 15)), call.load(right, t, A.maximum(A.sub(c, 16), 0))
    joined = S.where(S.compare("lt", c, const(16)), *halves)
    bits, by = S.bitcast(times(joined, 3.0), F32, torch.int32), call.load(torch.arange(1, 7), t)
    mask = call.load(torch.rand(6, 1000) < 0.01, t, n)
    values = [
        *(bits, A.div(bits, by), A.mod(bits, 7), A.div(bits, 8), S.cast(bits, torch.int8)),
        *(S.bitwise(op, bits, A.mul(by, 13)) for op in S.BIT_OPS),
        S.reduce("min", n, S.where(mask, n, n.extent)),
        S.pick(t, [const(3), n.extent, const(1 << 40), const(-5), ZERO, n.extent]),
    ]
    stores = [call.store(torch.zeros(6, 24, dtype=torch.int64), (t, c), v, c) for v in values]
    call.check(scatter(spec.Nest((t,), tuple(stores))))


@pytest.mark.parametrize("extreme", [torch.amin, torch.amax])
def test_a_stored_extreme_keeps_nan_infinity_and_sign(extreme):
    def fn(summaries, rows, slots):
        summaries[slots] = extreme(rows, -1)

    rows = torch.tensor([[1, math.nan, -2], [-3, -1, -2], [3, 1, 2], [math.inf, 0, -math.inf]])
    args = torch.zeros(6, 2, 2), torch.stack([rows, -rows]).view(2, 2, 2, 3), torch.tensor([4, 1])
    report = harness.check(fn, *args, target="cpu")
    assert find("reduce", *spec.expressions(report.matches[0].spec))


def test_the_bits_of_a_dequantised_value_are_read():
    def fn(q, codes, scales, pages):
        rows = (codes[pages].float() * scales[pages]).flatten(1, 2)
        rows = torch.where(torch.arange(8)[:, None] < 7, rows, 0)
        rows.view(torch.uint8)[-1].zero_()
        return (q @ rows.mT).softmax(-1) @ rows

    args = torch.randn(2, 3, 32), torch.randn(5, 4, 32).to(FP8), torch.rand(5, 4, 1)
    report = harness.check(fn, *args, torch.tensor([[3, 1], [0, 4]]), target="cpu")
    assert [match.target for match in report.matches] == ["cpu"]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_float_out_of_range_still_becomes_an_integer(dtype):
    def write(cache, slots, new):
        cache[slots] = new.to(dtype).float()

    cache, new = torch.zeros(5, 2, 8), torch.tensor([torch.inf, torch.nan, -1e30, 2.5]).repeat(8)
    compiled, report = harness.fused(write, target="cpu")
    compiled(cache, torch.tensor([3, 1]), new.view(2, 2, 8))
    assert harness.kinds(report) == ["cache_write"] and (cache[[1, 3], :, 3::4] == 2).all()
    assert (cache.abs() <= torch.iinfo(dtype).max + 1.0).all()
