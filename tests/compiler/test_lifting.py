"""Each lifted operation against eager's, element by element, on hostile values of many types.

A function is traced by itself and lifted whole, and a target evaluates the expression.
"""

import operator
import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from lifting import Lifted, assert_lifts, changed

from compile_paged import ops

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SHAPE = 24, 16


def hostile(dtype):
    if dtype == torch.bool:
        return torch.rand(SHAPE) < 0.5
    if dtype.is_floating_point:
        top, usual = torch.finfo(dtype).max, torch.randn(SHAPE) * 4
        ends = [0.0, -0.0, 0.5, -1.0, 1.0, 2.5, top, -top, torch.inf, -torch.inf, torch.nan]
    else:
        low, top = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        usual = torch.randint(-(2**63), 2**63 - 1, SHAPE) >> torch.randint(64, SHAPE)
        ends = [low, low + 1, 0, 1, 2, 7, top - 1, top]
    special = torch.tensor(ends, dtype=dtype)[torch.randint(len(ends), SHAPE)]
    return torch.where(torch.rand(SHAPE) < 0.4, special, usual.to(dtype))


def arithmetic(a, b):
    return [
        *(a + b, a * b, a / b, a + 3, 3 - a, a * 3, a / 3, 3 / a, a + 0.1, a * 0.1, a - 1e5),
        *(a < b, a >= b, a == b, a != b, a < 0.1, a == 0.1, a <= 2.5, a > 100, a >= 300, a > -1),
        *(
            a == 257,
            a != -1,
            a < 2**40,
            a + b > a,
            a + 1 > a,
            a * 2 // 2 if is_int(a, b) else a * 2 / 2,
        ),
        *(torch.maximum(a, b), torch.minimum(a, b), a.clamp(1, 100), a.clamp(min=b), a.clamp(5, 2)),
        *(a.clamp(min=0.5), torch.where(a > 1, a, b), torch.where(a > 1, b, 0.1), a.relu()),
        *(a.masked_fill(b > 1, 100), -a, a.abs(), a.sign(), a.bool(), a.float(), a.half()),
        *(a.bfloat16(), a.logical_and(b), a.logical_xor(b), a.logical_not(), a.isnan(), a.isinf()),
        *(a.nan_to_num(), a.floor(), a.ceil(), a.round(), a.trunc(), a.square(), a.isfinite()),
        *(a + b[0, 0], a * b[0, 0], b[0, 1] - a, a < b[0, 2], torch.cat([a, b]), a.isposinf()),
        changed(a, lambda x: x.add_(b)) if torch.can_cast(b.dtype, a.dtype) else a,
        changed(a, lambda x: x[2:9].mul_(b[:7])) if torch.can_cast(b.dtype, a.dtype) else a,
        changed(a, lambda x: x.lt_(b)),
    ]


def is_int(*tensors):
    return not any(x.is_floating_point() for x in tensors)


PAIRS = [(t, t) for t in FLOATS + INTEGERS]
PAIRS += [(torch.float16, torch.float32), (torch.bfloat16, torch.float16)]
PAIRS += [(torch.int32, torch.bfloat16), (torch.float16, torch.int64), (torch.uint8, torch.int8)]
PAIRS += [(torch.int32, torch.int64), (torch.int64, torch.int32), (torch.int8, torch.float32)]


@pytest.mark.parametrize("types", PAIRS, ids=str)
def test_arithmetic_is_exact(types):
    assert_lifts(arithmetic, *map(hostile, types))


def integers(a, b):
    bits, place = 8 * a.itemsize, torch.arange(16).to(a.dtype)
    return [
        *(a - b, a & b, a | b, a ^ b, ~a, a << b, a >> b, a << 3 >> 3, a >> place % 4 * 2 & 3),
        *((a << bits - 4) >> bits - 4, (a << place % 2 * 4) >> bits - 4, a & 0x70, a & -4 % 128),
        *(
            a // 7,
            a % 7,
            (a + 1) // 2,
            (a * 3 + b) % 7,
            (a * 16 + place) // 16,
            (a * 16 + place) % 16,
        ),
        *(a.div(3, rounding_mode="trunc"), a.fmod(5), a.abs() // 3, -a // 5, a // (place + 1)),
        *(a // 2 ** (place % 4) % 2, a**2, a**3, a.add(b, alpha=3), torch.rsub(a, b, alpha=2)),
        *((a + b).float(), (a - place).float(), (a * b).long(), a.long() + 1, (a.long() * 3).int()),
        *(a.to(torch.uint8), a.to(torch.int8), a.short(), a.int(), a.long() << 40, (a & 15) - 8),
        *(a - 1 >= b, a - b < 0, a + 1 == b, torch.maximum(a + 1, b), a * 2 == b * 2, (a ^ b) > 0),
        *(a // 4 * 4 + a % 4, a // 4 % 8 * 4 + a % 4, (a + 5) // 4 * 4 + (a + 5) % 4, (a * 4) // 8),
        *(
            a.view(torch.uint8),
            a.view(torch.int64),
            (a + 1).view(torch.int64),
            (a + 1).view(torch.int8),
        ),
    ]


@pytest.mark.parametrize("types", [p for p in PAIRS if {*p} <= {*INTEGERS}], ids=str)
def test_integers_wrap(types):
    assert_lifts(integers, *map(hostile, types))


def drawn(draw, a, b, depth):
    """Random arithmetic in the shapes that the algebra has identities for: (it, has a position).

    Only a comparison with a position may assume that nothing overflows, so none is drawn.
    """
    if depth == 0:
        place = torch.arange(16).to(a.dtype).expand(SHAPE)
        return draw.choice([(a, False), (a, False), (b, False), (place, True)])
    (x, first), (y, second) = (drawn(draw, a, b, d) for d in (depth - 1, draw.randrange(depth)))
    bits, top = 8 * x.itemsize, torch.iinfo(x.dtype).max
    n, m = (draw.choice([1, 2, 3, 4, 16, 100, top // 2, top // 2 + 1, top]) for _ in range(2))
    shift, test = draw.randrange(bits), draw.choice([operator.lt, operator.ge, operator.eq])
    options = [
        *(lambda: x + y, lambda: x - y, lambda: x * y, lambda: x + n, lambda: n - x, lambda: x * n),
        *(lambda: x // n, lambda: x % n, lambda: x * n + y.long() % n, lambda: x // n * n + x % n),
        *(
            lambda: x // n % m * n + x % n,
            lambda: x // n // m,
            lambda: x % n // m,
            lambda: x & n - 1,
        ),
        *(
            lambda: x << shift,
            lambda: x >> shift,
            lambda: x << y % 70,
            lambda: x >> y,
            lambda: x ^ y,
        ),
        *(lambda: x & y, lambda: x | y, lambda: ~x, x.abs, x.neg, lambda: x.fmod(n), x.sign),
        *(lambda: x.maximum(y), lambda: x.clamp(max=n), lambda: x.div(n, rounding_mode="trunc")),
        lambda: x.to(draw.choice(INTEGERS)),
    ]
    if not first and not second:
        options += [
            lambda: torch.where(test(x, y), x, n),
            lambda: torch.where(test(x, n), y, x),
        ] * 3
    return draw.choice(options)(), first or second


@pytest.mark.parametrize(
    ("dtype", "target"),
    [*product(INTEGERS, ["reference"]), *product(INTEGERS[-2:], ["cpu", "triton"])],
    ids=str,
)
def test_random_integer_arithmetic(dtype, target, seed=0):
    def fn(a, b):
        draw = random.Random(f"{seed} {dtype} {target}")
        return [
            drawn(draw, a, b, 2 + i % 3)[0] + 0 for i in range(30 if target == "reference" else 10)
        ]

    assert_lifts(fn, hostile(dtype), hostile(dtype), target=target)


def rearranged(a, b):
    rows, wrapping = (torch.arange(5) * 7 % 24 - shift for shift in (0, 9))
    mask = b > 1
    return [
        *(
            a.t(),
            a.view(4, 6, 2, 8).permute(2, 0, 3, 1).flatten(1, 2),
            a[3:-2:3, -5:],
            a[-2],
        ),
        *(a.flip(0, 1), a.roll((3, -20), (0, 1)), a.repeat(2, 1, 3), a.repeat_interleave(3, 1)),
        *(a.unfold(0, 5, 3), a.split(5)[4], a.split([3, 13], 1)[1], a.unbind(1)[7], a.tril(-2)),
        *(
            a.triu(3),
            F.pad(a, (2, -3, -1, 4), value=5),
            torch.stack([a, b, a], 1),
            a.narrow(1, -6, 4),
        ),
        *(a[wrapping], a[rows[:, None], rows % 16], a.view(4, 6, 16)[rows % 4, :, rows % 16]),
        *(a.index_select(0, rows), a.gather(0, rows[:, None].expand(5, 3)), a.take(wrapping)),
        *(F.embedding(rows, a), a.slice_scatter(b[:4], 0, 2, 14, 3), a.select_scatter(b[0], 0, -3)),
        *(
            torch.cat([a[:, :3], b[:, 3:9], a[:, 9:]], 1),
            torch.cat(a.split(5)[::-1]),
        ),
        changed(a, lambda x: x.t()[2:9:3, 5].copy_(b[0, :3])),
        changed(a, lambda x: x.view(-1)[7:99].zero_()),
        changed(a, lambda x: x.__setitem__(mask, 3)),
        changed(a, lambda x: x[4:].masked_fill_(mask[:-4], 2)),
        changed(a, lambda x: x.view(torch.uint8)[:, 4:12].copy_(b.view(torch.uint8)[:, :8])),
        changed(a, lambda x: x[:, 8:].view(torch.int64).copy_(b[:, :8].view(torch.int64))),
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.int32], ids=str)
def test_views_gathers_and_joins(dtype):
    first, second = (hostile(dtype).nan_to_num() for _ in range(2))
    assert_lifts(lambda a, b: rearranged(a.clone(), b), first, second)


def functions(a, b):
    return [
        *(a.exp(), a.exp2(), a.expm1(), a.log(), a.log2(), a.log1p(), a.erf(), a.tanh(), a.sqrt()),
        *(a.rsqrt(), a.sigmoid(), a.reciprocal(), a**3, a**0.5, a**-1, 2**a, a.add(b, alpha=0.5)),
    ]


def decomposed(a, b):
    return [
        *(torch.addcmul(a, b, b, value=0.5), torch.addcdiv(a, a, b), torch.lerp(a, b, 0.25)),
        *(torch.lerp(a, b, b.sigmoid()), F.gelu(a), F.gelu(a, approximate="tanh"), F.silu(a)),
        *(F.softplus(a, 2), F.elu(a), F.leaky_relu(a, 0.1), F.mish(a), F.logsigmoid(a), F.glu(a)),
        *(F.hardsigmoid(a), F.hardswish(a), F.threshold(a, 0.5, -2), F.softshrink(a), a.frac()),
        *(torch.logaddexp(a, b), torch.xlogy(a, b), a + torch.eye(24, 16, dtype=a.dtype)),
        changed(a, lambda x: x[3:].addcmul_(b[3:], b[:-3])),
        changed(a, lambda x: x.lerp_(b, 0.75)),
    ]


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_functions(dtype):
    assert_lifts(functions, hostile(dtype), hostile(dtype), steps=2)


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_operations_without_a_rule_come_from_their_decompositions(dtype):
    assert_lifts(decomposed, *(torch.randn(2, *SHAPE) * 3).to(dtype).unbind(), steps=16)


def corners(a, b):
    whole, truth = a.nan_to_num(0, 0, 0).clamp(-99, 99).int(), a > b
    return [
        *(a.nan_to_num(1, 2, 3), a.isneginf(), F.hardtanh(a, -2, 3), a.clamp_max(b), a.sgn()),
        *(a.clamp_min(1), a**1, a**2, whole**0, whole**4, whole.exp2(), whole.round(), whole / 2),
        *(4 ** (whole & 15).long(), torch.rsub(a, b), a.sub(whole, alpha=2), truth.sign(), ~truth),
        *(truth + (a > 1), truth * (a > 1), truth.maximum(a > 1), truth.minimum(a > 1)),
        *(truth < (a > 1), truth ^ (a > 1), truth | (a > 1), a.logical_or(b), truth * 2.5),
        torch.arange(3, 50, 3) + whole,
        *(torch.arange(4, -12, -1, dtype=torch.float32), torch.ones_like(a), a.new_zeros(3)),
        *(torch.full_like(whole, 2.7), torch.full_like(a, 0.1), torch.zeros_like(truth)),
        *(torch.tensor(0.3) * a, torch.tensor([7]) + whole, a.masked_fill(truth, b[0, 0])),
        *(a.sign().to(torch.int8), (a.nan_to_num().clamp(-9, 9) * 9).long()),
        *(a.view(torch.uint8)[:, ::2].contiguous().view(torch.int32), a.neg().neg(), (a * 1) / 1),
        changed(whole, lambda x: x.copy_(b[0].nan_to_num().clamp(-9, 9))),
        changed(whole.to(torch.int8), lambda x: x.__ilshift__(whole & 15)),
        changed(whole.to(torch.int8), lambda x: x.__irshift__(whole & 15)),
        changed(a, lambda x: x.fill_(0.1)),
        torch.arange(100, 400, 20, dtype=torch.uint8),
        changed(whole.to(torch.int8), lambda x: x.bitwise_xor_(whole * 99)),
    ]


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_less_usual_operands(dtype):
    assert_lifts(corners, hostile(dtype), hostile(dtype))


def test_every_e8m0_scale_is_read_as_a_byte():
    def fn(codes, scales):
        return [codes.view(scales.dtype).float(), scales.bfloat16(), scales.t().clone().half()]

    codes = torch.arange(256).to(torch.uint8).view(16, 16)
    elements = assert_lifts(fn, codes, codes.view(torch.float8_e8m0fnu).clone())
    assert "e8m0" not in str([e.args[0].dtype for e in elements[:2]])


def test_a_gpu_keeps_a_scalar_in_float32_and_multiplies_by_its_reciprocal():
    def fn(a, b):
        return [a + 0.1, 0.1 - a, a / 3, torch.tensor(0.1) + a, a / b[0, 0], a * b[0, 0]]

    a, b = hostile(torch.bfloat16), torch.full((1, 1), 0.3)
    wide, narrow = a.float(), b[0, 0].bfloat16()
    want = wide + 0.1, 0.1 - wide, wide * (1 / 3), wide + 0.1, a / narrow, a * narrow
    for dtype in (torch.bfloat16, torch.float32):
        got = Lifted(fn, (a.to("meta", dtype), b.to("meta"))).tensors((a.to(dtype), b))
        for x, y in zip(got, want if dtype == a.dtype else want[:4], strict=False):
            torch.testing.assert_close(x, y.to(dtype), rtol=0, atol=0, equal_nan=True)


INDEXINGS = {
    "subscript": lambda a, i: a[:, i],
    "index_select": lambda a, i: a.index_select(1, i),
    "gather": lambda a, i: a.gather(1, i[None]),
    "embedding": lambda a, i: F.embedding(i, a.t()),
    "take": lambda a, i: a[1].take(i),
    "page": lambda a, i: a.flatten()[i * 2 + torch.arange(2)[:, None]],
    "second of two": lambda a, i: a[i * 0, i],
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_an_index_is_refused_where_eager_refuses_it(name):
    def fn(a, i):
        return [INDEXINGS[name](a, i)]

    a = torch.randn(2, 5)
    traced = Lifted(fn, (a, torch.tensor([0, 0])))
    for index in (-6, -5, -1, 0, 4, 5):
        args = a, torch.tensor([1, index])
        try:
            want = fn(*args)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError):
                traced.tensors(args)
        else:
            torch.testing.assert_close(traced.tensors(args), want)


def subscripts(rows, a, b):
    """Each is in range only because it wraps, or lands elsewhere if it is taken not to."""
    top, steps = torch.iinfo(a.dtype).max, torch.arange(16, dtype=a.dtype)
    half = 2 ** (4 * a.itemsize)
    clamps = [a + b, a - 1, a * 16 + steps, a + steps, steps * (top // 5), steps + (top - 3)]
    fields = [(a + b) % 7, (a * 16 + steps) % 12, (a * 3 + b) % 16, (a * 4 + b) % (steps + 1)]
    return [
        *(rows[x.clamp(0, 15)] for x in clamps),
        *(rows[x] for x in fields),
        *(rows[x >> 8 * a.itemsize - 4] for x in clamps),
        rows[(a | 1) * half * half + steps],
        rows[(a * half) * (b * half) + steps],
        rows[(a & ~top) * 2],
        rows[(a & ~top) * (2 * half) + steps],
        rows[(((a.to(torch.int8) & 7) - 128) + (b.to(torch.int8) & 7) - 128).long()],
    ]


@pytest.mark.parametrize("dtype", INTEGERS[-2:], ids=str)
def test_subscripts_that_are_not_slots_wrap(dtype):
    assert_lifts(subscripts, torch.randn(16), hostile(dtype), hostile(dtype))


def test_positions_wrap_where_fixed_sizes_show_that_they_overflow():
    def fn(a):
        n = torch.arange(16, dtype=torch.int32)
        return [
            n * 2**28 < a,
            n + (2**31 - 5) > a,
            n.to(torch.int8) * 20 < a,
            a[:, n * 2**28 >> 28],
        ]

    assert_lifts(fn, hostile(torch.int32))


def reductions(a, b):
    rows, kept = a.view(2, 3, 4), b.view(2, 3, 4) > 0
    empty = rows.masked_fill(torch.arange(3)[:, None] == 1, -torch.inf)
    q, k, v = a.view(1, 4, 3, 2), b[:2].view(1, 2, 3, 2), a[2:].view(1, 2, 3, 2)

    def sdpa(q, *args, **settings):
        return ops.SDPA(q, k, v, *args, **settings)

    return [
        *(a @ b.t(), rows @ b.view(2, 4, 3), a @ b[0], a[0] @ b[1], a[:, :1].sum(1), rows.sum()),
        *(torch.addmm(b[0, :4], a, b.t(), beta=2, alpha=3), a[:, :1].amax(1), rows.sum((0, 2))),
        torch.baddbmm(empty[:, :, :3] * 0, rows, b.view(2, 4, 3), beta=0),
        *(rows.sum((-1, 0), keepdim=True), rows.mean(1), rows.mean((0, 1), True), rows.amax(-2)),
        *(
            rows.amin((1, 2)),
            rows.max(0)[0],
            rows.min(2, True)[0],
            rows.max(),
            kept.sum(1, dtype=a.dtype),
        ),
        *(rows.logsumexp((0, 2)), empty.logsumexp(-1), (-empty).logsumexp(-1), rows.softmax(1)),
        *(rows.log_softmax(0), empty.softmax(-1), torch.ops.aten._safe_softmax(empty, -1)),
        *(sdpa(q, enable_gqa=True), sdpa(q[:, :2], scale=0.3), sdpa(q[:, :2, :2], is_causal=True)),
        *(sdpa(q[:, :2], empty[0, :, :3]), sdpa(q[:, :2], kept[0, :, :3] & (empty[0, :, :1] > -9))),
    ]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_reductions(dtype):
    assert_lifts(reductions, *torch.randn(2, 4, 6).to(dtype).unbind(), steps=16)


REFUSED = {
    "floats divided to whole numbers": lambda a, i: a // 2,
    "a divisor that may be zero": lambda a, i: i // (i & 3),
    "a negative divisor": lambda a, i: i % -3,
    "a comparison in float64": lambda a, i: i < torch.tensor(0.1, dtype=torch.float64),
    "float64": lambda a, i: a.double().float(),
    "decimals": lambda a, i: a.round(decimals=1),
    "a large power": lambda a, i: i**5,
    "a power of three": lambda a, i: 3 ** (i & 3),
    "a power of minus two": lambda a, i: (-2) ** (i & 3),
    "a power past the width": lambda a, i: 4 ** (i & 63),
    "a power that may be negative": lambda a, i: 2 ** ((i & 7) - 1),
    "steps that are not whole": lambda a, i: torch.arange(0, 4, 0.5),
    "a start that is not whole": lambda a, i: torch.arange(0.5, 4, 1),
    "positions in 16 bits": lambda a, i: torch.arange(300, dtype=torch.bfloat16),
    "booleans as bytes": lambda a, i: (a > 0).view(torch.uint8),
    "bytes as booleans": lambda a, i: i.to(torch.uint8).view(torch.bool),
    "a flat roll": lambda a, i: a.clone().roll(3),
    "a sum of integers": lambda a, i: i.sum(0),
    "a product of integers": lambda a, i: i @ i,
    "the place of a maximum": lambda a, i: a.max(0)[1],
    "a reduction inside a decomposition": lambda a, i: a.nansum(0),
    "random numbers": lambda a, i: torch.rand_like(a),
    "dropout": lambda a, i: torch.native_dropout(a, 0.5, True)[0],
    "a move between devices": lambda a, i: a.to("meta"),
    "an out argument": lambda a, i: torch.add(a, a, out=a.clone()),
    "an assignment by index": lambda a, i: a.index_put((i[0],), a[0, 0]),
    "an assignment that accumulates": lambda a, i: a.index_put((a > 0,), a[0, 0], True),
    "an assignment under two masks": lambda a, i: a.index_put((a[0] > 0, a[1] > 0), a[0, 0]),
    "a write through a diagonal": lambda a, i: changed(a, lambda x: x.diagonal().zero_()),
    "a write through an unfolding": lambda a, i: changed(a, lambda x: x.unfold(0, 1, 2).zero_()),
    "a read that is then overwritten": lambda a, i: (a + 1, a.zero_())[0],
    "a negated view": lambda a, i: a._neg_view().clone(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_rule_gives_exactly_is_left_as_an_input(name):
    traced = Lifted(lambda *args: [REFUSED[name](*args)], (torch.randn(4, 4), torch.eye(4).long()))
    assert traced.is_opaque(traced.results[0])
