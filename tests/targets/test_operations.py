"""Every target has every operation, and gives it the meaning of its definition."""

import itertools

import pytest
import torch

from compile_paged import lowering
from compile_paged.ir import algebra, expr, scalar
from compile_paged.ir.expr import BOOL, FLOAT, INT, const, make
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Nest, Scatter, Store
from compile_paged.lowering.cuda.printer import Code

POINTS = 64
POINT = expr.var("c0", const(POINTS), expr.Axis.COLUMN)
EACH = expr.var("each", const(7))
DTYPES = {"float": FLOAT, "int": INT, "bool": BOOL}


def operands():
    """Two tensors of each sort. The second integer is fit to be a divisor or a shift."""
    special = torch.tensor(
        [0.0, -0.0, 0.5, -1.5, 2.5, 1e-9, 30.0, torch.inf, -torch.inf, torch.nan]
    )
    floats = [torch.cat([special.roll(i), torch.randn(POINTS - 10) * 3]) for i in (0, 3)]
    wide = torch.randint(-(2**62), 2**62, (POINTS,)) >> torch.arange(POINTS)
    return [*floats, wide, torch.randint(1, 64, (POINTS,)), *(torch.rand(2, POINTS) < 0.5)]


def loaded(sort, second):
    slot = 2 * list(DTYPES).index(sort) + second
    return expr.load(expr.buffer(slot, DTYPES[sort]), POINT, DTYPES[sort])


def applications():
    """Each operation, once for each choice in its signature."""
    for op in (op for op in Op if op.definition.meaning):
        for choice in op.definition.signature.split(" | "):
            *sorts, _, result = (
                choice.replace("int...", "int " * 2).replace("bool...", "bool " * 2).split()
            )
            args = (loaded(sort, i == len(sorts) - 1 > 0) for i, sort in enumerate(sorts))
            yield make(op, DTYPES[result], tuple(args))


def structure():
    wide, small, x = loaded("int", 0), loaded("int", 1), loaded("float", 0)
    source = x.args[0]
    return [
        algebra.add(algebra.mul(small, 3), expr.size(0), -5),
        expr.load(source, algebra.index(algebra.sub(small, 40), const(POINTS), wraps=True), FLOAT),
        make("pick", INT, (algebra.mod(POINT, 2), const(7), expr.size(0))),
        make("cast", torch.int8, (wide,)),
        make("cast", torch.bfloat16, (x,)),
        make("bitcast", torch.int32, (x,), FLOAT),
    ]


def edges():
    """Constants, conversions and divisions at which a printer chooses another spelling."""
    wide, small, x = loaded("int", 0), loaded("int", 1), loaded("float", 0)
    flag, signed = loaded("bool", 0), algebra.sub(small, 32)
    whole = make("cast", FLOAT, (algebra.mul(signed, 3),))
    narrow = torch.uint8, torch.int8, torch.int16, torch.int32
    numbers = 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, 2**63 - 1, -(2**63), -1
    floats = -0.0, -1.5, 1e-45, 0.1, torch.inf, -torch.inf, torch.nan
    return [
        *(make(op, INT, (wide, const(d))) for op in ("div", "mod") for d in (1, 2, 6, 64, 2**40)),
        *(make(op, INT, (signed, expr.size(0))) for op in ("div", "mod")),
        *(make("where", INT, (flag, const(n), small)) for n in numbers),
        *(make("truediv", FLOAT, (x, const(c))) for c in floats),
        *(make("cast", dtype, (wide,)) for dtype in (*narrow, FLOAT)),
        *(
            make("cast", dtype, (scalar.floating("mul", whole, const(0.7)),))
            for dtype in narrow[1:]
        ),
        make("cast", INT, (scalar.floating("mul", whole, const(2.0**50)),)),
        make("cast", torch.uint8, (make("add", FLOAT, (whole, const(150.5))),)),
        *(make("cast", dtype, (x,)) for dtype in (torch.float16, torch.float8_e5m2)),
        make("bitcast", FLOAT, (algebra.mul(small, 2**24),), torch.int32),
        make("bitcast", torch.bfloat16, (algebra.mul(signed, 257),), torch.int16),
        make("bitcast", torch.int16, (make("cast", torch.float16, (whole,)),), torch.float16),
        make("bitcast", torch.int8, (make("cast", torch.uint8, (wide,)),), torch.uint8),
        make("shl", INT, (const(1), small)),
        make("shr", INT, (const(-9), small)),
        algebra.add(algebra.mul(small, -(2**31)), algebra.mul(signed, small, 2**31 - 1), 2**31),
        algebra.index(algebra.sub(POINT, POINTS), const(POINTS + 3), wraps=True),
        *(
            scalar.reduce(kind, EACH, expr.load(e.args[0], EACH, e.dtype))
            for kind in ("min", "max")
            for e in (x, wide)
        ),
    ]


def test_every_operation_is_tried():
    tried = {e.op for e in expr.walk(*applications(), *structure())}
    assert {op for op in Op if op.definition.lowered} - tried == {Op.SLOT, Op.REDUCE}  # by steps


def computed(target, values, inputs):
    device = torch.device("cuda" if target == "triton" and torch.cuda.is_available() else "cpu")
    dtypes = [DTYPES[e.sort] for e in values]
    stores = tuple(
        Store(expr.buffer(slot, dtype), dtype, POINT, e, (POINT,))
        for slot, dtype, e in zip(itertools.count(len(inputs)), dtypes, values)
    )
    results = [torch.zeros(POINTS, dtype=dtype, device=device) for dtype in dtypes]
    kernel = lowering.target(target).build(Scatter((Nest((), stores),)), device, 1 << 20)
    kernel([*(x.to(device) for x in inputs), *results], (11,))
    return [x.cpu() for x in results]


@pytest.mark.parametrize("target", ["reference", "cpu", "triton"])
def test_a_target_gives_each_operation_its_meaning(target):
    inputs, values = operands(), [*applications(), *structure(), *edges()]
    meant = [
        e.op.definition.meaning(*(inputs[a.args[0].attr] for a in e.args)) for e in applications()
    ]
    meant += computed("reference", structure() + edges(), inputs)
    for e, got, want in zip(values, computed(target, values, inputs), meant, strict=True):
        close = 2e-6 if e.is_float else 0
        torch.testing.assert_close(got, want, rtol=close, atol=0, equal_nan=True, msg=f"{e}")


def test_cuda_prints_each_operation():
    code = Code()
    code.bind(POINT, "threadIdx.x")
    assert all(code.value(e) in code.text() for e in (*applications(), *structure()))


@pytest.mark.parametrize(
    ("op", "dtype", "sorts"),
    [
        ("add", INT, ("int", "int")),
        ("exp", FLOAT, ("float", "float")),
        ("lt", BOOL, ("int", "float")),
        ("where", FLOAT, ("int", "float", "float")),
        ("bitand", FLOAT, ("int", "int")),
    ],
)
def test_an_expression_is_checked_as_it_is_made(op, dtype, sorts):
    with pytest.raises(TypeError, match=f"`{op}` is"):
        make(op, dtype, tuple(loaded(sort, 0) for sort in sorts))
