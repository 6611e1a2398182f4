"""Each lifted operation against eager's, element by element, on hostile values of many types.

A function is traced by itself and lifted whole, and a target evaluates the expression.
"""

import operator
import random
from collections import defaultdict
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged import lowering
from compile_paged.ir import algebra, expr, scalar
from compile_paged.ir.saturate import saturated
from compile_paged.ir.spec import Nest, Scatter, Store
from compile_paged.passes import nodes
from compile_paged.passes.lift import Lifter, digits
from compile_paged.passes.memory import Memory
from compile_paged.passes.sizes import Sizes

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


def lifted(fn, args, target):
    """Each result of `fn` with its expression, which may load nothing but the arguments."""
    graph = make_fx(fn, tracing_mode="fake")(*args).graph
    inputs = graph.find_nodes(op="placeholder")
    memory, sizes = Memory(graph), Sizes(graph)
    lifter = Lifter(memory, sizes, len(graph.nodes), lambda *_: True)

    def numbered(e):
        if e.op != "buffer":
            return None
        assert e.attr.base in inputs, lifter.opaque
        return expr.buffer(inputs.index(e.attr.base), e.dtype)

    results, stores = [], defaultdict(list)
    for slot, node in enumerate(graph.output_node().args[0], len(args)):
        shape, dtype = sizes.shape(node), nodes.value(node).dtype
        index = digits.fresh(shape)
        element = scalar.transform(numbered)(lifter.at(node, index, len(graph.nodes)))
        axes, address = tuple(digits.variables(*index)), algebra.flatten(index, shape)
        stores[axes[:-1]].append(
            Store(expr.buffer(slot, dtype), dtype, address, element, axes[-1:])
        )
        results.append((torch.zeros(nodes.value(node).shape, dtype=dtype), element))
    step = saturated(Scatter(tuple(Nest(rows, tuple(own)) for rows, own in stores.items())))
    device = torch.device("cuda" if target == "triton" and torch.cuda.is_available() else "cpu")
    buffers = [x.to(device) for x in (*args, *(result for result, _ in results))]
    lowering.target(target).build(step, device, 1 << 20)(buffers, ())
    return [(x.cpu(), e) for x, (_, e) in zip(buffers[len(args) :], results, strict=True)]


def assert_lifts(fn, *args, steps=0, target="reference"):
    """`steps` is the tolerance, in units of the last place."""
    for i, ((got, e), want) in enumerate(zip(lifted(fn, args, target), fn(*args), strict=True)):
        close = steps * torch.finfo(want.dtype).eps if want.is_floating_point() else 0
        torch.testing.assert_close(
            got, want, rtol=close, atol=close, equal_nan=True, msg=lambda m, at=(i, e): f"{at}\n{m}"
        )


def changed(a, change):
    a = a.clone()
    change(a)
    return a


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
