"""The Triton printer and its arithmetic, at the values where rounding, signs and widths show."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from test_triton import BF16, F16, F32, FP8, Call, fixed, interpreted, raw, run, scatter

from compile_paged.ir import algebra as A
from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import const
from compile_paged.lowering.triton import hardware, printer
from compile_paged.lowering.triton.device import arithmetic
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.writer import Axis, Source

SIZES = [0, 1e-9, 3e-6, 0.1, 0.19, 0.21, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 3.7, 200.9, 70000.5]
SIZES += [2**22 + 0.5, 2**22 + 1.5, 2**23 - 0.5, 2**23 + 1, 2**24 - 1, 2**33 + 2**10, math.inf]
FLOATS = [sign * float(x) for x in SIZES for sign in (1, -1)] + [math.nan]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def edges(dtype):
    info = torch.iinfo(dtype)
    powers = (sign * 2**n for n in (0, 3, 7, 8, 15, 24, 31, 32, 63) for sign in (1, -1))
    near = (x + step for x in powers for step in (-1, 0, 1))
    return torch.tensor(sorted({x for x in near if info.min <= x <= info.max}), dtype=dtype)


def pairs(a, b):
    return a.repeat_interleave(len(b)), b.repeat(len(a))


def agree(call, point, cases, tolerance=0.0):
    """Each case is an expression of `point` and its values. Signs of zero count, not NaN's bits."""
    stores = [call.store(torch.zeros_like(want), [point], e, point) for e, want in cases]
    got = run(call, scatter(spec.Nest((), tuple(stores))))
    for store, (e, want) in zip(stores, cases, strict=True):
        ours, number = got[store.buffer.attr], want == want
        torch.testing.assert_close(ours, want, rtol=tolerance, atol=0, equal_nan=True, msg=f"{e}")
        assert torch.equal(ours[number].signbit(), want[number].signbit()), e


def test_floats_round_as_in_eager():
    call, x = Call(), torch.tensor(FLOATS)
    i = fixed("i", len(x))
    e = call.load(x, i)
    names = "neg", "abs", "floor", "ceil", "round", "trunc"
    cases = [(S.floating(op, e), getattr(torch, op)(x)) for op in names]
    cases += [(S.floating("sqrt", e), x.double().sqrt().float())]
    cases += [(S.floating("mul", e, const(c)), x * c) for c in (-0.0, 0.0, -math.inf, 0.1, 1e-30)]
    cases += [(S.floating("add", S.cast(e, t), e), x.to(t) + x) for t in (BF16, F16)]
    cases += [(S.cast(e, BF16), x.to(BF16).float()), (const(-0.0), torch.full_like(x, -0.0))]
    cases += [(S.floating("min", e, const(1.2)), x.clamp(max=1.2))]
    cases += [(S.floating("max", e, const(1.2)), x.clamp(min=1.2))]
    small = S.compare("lt", e, const(1.0))
    other = S.cast(S.floating("mul", e, const(0.3)), F16)
    cases += [(S.where(small, S.cast(e, F16), other), torch.where(x < 1, x, x * 0.3).half())]
    agree(call, i, cases)


def test_functions_keep_their_digits_and_special_values():
    call, floats = Call(), torch.tensor(FLOATS)
    x, y = pairs(floats, torch.tensor([0, 1, 2, 3, -1, -2, 0.5, 1.5, math.nan]))
    i = fixed("i", len(x))
    a, b = call.load(x, i), call.load(y, i)
    cases = [(S.floating(op, a), getattr(torch, op)(x)) for op in ("log1p", "expm1", "log", "log2")]
    cases += [(S.floating("pow", a, b), x**y), (S.floating("truediv", a, b), x / y)]
    cases += [(S.floating("tanh", call.load(z := x + 1e-20, i)), z.tanh())]
    agree(call, i, cases, 1e-6)


def test_a_float_becomes_an_integer_by_truncation_and_then_wraps():
    call, x = Call(), torch.tensor([x for x in FLOATS if math.isfinite(x)])
    i = fixed("i", len(x))
    agree(call, i, [(S.cast(call.load(x, i), t), x.long().to(t).long()) for t in INTEGERS])


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_in_64_bits(dtype):
    call = Call()
    narrow, by = pairs(edges(dtype), torch.tensor([1, 3, 31, 32, 40], dtype=torch.uint8))
    i, x, n = fixed("i", len(narrow)), narrow.long(), by.long()
    a, b = call.load(narrow, i), A.maximum(A.minimum(call.load(by, i), 40), 1)
    cases = [(S.cast(a, t), x.to(t).long()) for t in INTEGERS] + [(S.cast(a, F32), x.float())]
    for e, want in ((a, x), (A.maximum(a, -1), x.clamp(min=-1)), (A.mod(a, 8), x % 8)):
        for d, divisor in ((b, n), (const(7), 7), (const(8), 8)):
            cases += [(A.div(e, d), want // divisor), (A.mod(e, d), want % divisor)]
    cases += [(S.bitwise("shl", a, b), x << n), (S.bitwise("shr", a, b), x >> n)]
    cases += [(S.bitwise("shr", a, A.minimum(b, 32)), x >> n.clamp(max=32))]
    cases += [(A.minimum(a, 2**31), x.clamp(max=2**31)), (A.maximum(a, b), x.maximum(n))]
    if dtype != torch.int64:
        cases += [(A.mul(a, a), x * x), (A.add(A.mul(a, -3), b, 2**31), n - 3 * x + 2**31)]
        cases += [(A.mul(A.sub(A.mod(a, 2), 1), 2**31), (x % 2 - 1) * 2**31)]
    agree(call, i, cases)


def indexed(index, wraps, length=None):
    """One of five values. With a `length`, the greatest of that many reads."""
    call, out = Call(), torch.zeros(1)
    row, n = fixed("t", 1), fixed("n", length or 1)
    indices = torch.tensor([0] * (n.extent.attr - 1) + [index])
    e = call.load(
        torch.arange(5.0), A.index(call.load(indices, n if length else row), const(5), wraps)
    )
    store = call.store(out, [row], S.reduce("max", n, e) if length else e)
    return run(call, scatter(spec.Nest((row,), (store,))))[store.buffer.attr].item()


@interpreted
@pytest.mark.parametrize("length", [None, 3, 1030])
def test_an_index_is_checked_at_both_ends(length):
    assert [indexed(i, True, length) for i in (-5, -1, 0, 4)] == [0, 4, 0, 4]
    for index, wraps in ((5, True), (-6, True), (-1, False), (2**32 + 1, False)):
        with pytest.raises(IndexError):
            indexed(index, wraps, length)


@pytest.mark.parametrize(("length", "shortcuts"), [(5, True), (5, False), (1025, True)])
def test_a_reduction_sees_both_ends_and_no_padding(length, shortcuts, monkeypatch):
    if not shortcuts:  # the interpreter can run what a GPU does, slowly
        monkeypatch.setattr(arithmetic, "INTERPRETED", tl.constexpr(False))
    call = Call()
    floats = (torch.rand(4, length) + 1) * torch.tensor([[1], [-1], [1], [math.inf]])
    floats[:2, -1], floats[2, 1] = torch.tensor([0.5, -0.5]), math.nan
    floats[:2, 0] = torch.tensor([3, -3])
    whole = (floats.nan_to_num(0, 9) * 2**40).long()
    t, n = fixed("t", 4), fixed("n", length)
    cases = [
        (call.store(torch.zeros_like(x[:, 0]), [t], S.reduce(op, n, call.load(x, t, n))), want)
        for x in (floats, whole)
        for op, want in (("min", x.amin(1)), ("max", x.amax(1)))
    ]
    got = run(call, scatter(spec.Nest((t,), tuple(store for store, _ in cases))))
    for store, want in cases:
        torch.testing.assert_close(got[store.buffer.attr], want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("columns", "pitch"), [(8, 16), (8, 18), (12, 16), (7, 9)])
def test_strides_and_widths_need_not_be_aligned(columns, pitch):
    call, x, out = Call(), torch.randn(3, pitch), torch.zeros(3, 24)
    t, c, stride = fixed("t", 3), call.var("c", columns), call.var("pitch", pitch).extent
    store = call.store(out, (t, c), call.load(x.view(-1), A.add(A.mul(t, stride), c)), c)
    got = run(call, scatter(spec.Nest((t,), (store,))))[store.buffer.attr]
    assert torch.equal(got, torch.nn.functional.pad(x[:, :columns], (0, 24 - columns)))


OPERANDS = {
    "rounded": (lambda x, y: x, lambda x, y: x),
    "through FP8": (lambda x, y: S.cast(x, FP8), lambda x, y: x.to(FP8)),
    "truncated": (lambda x, y: S.cast(S.cast(x, torch.int8), F32), lambda x, y: x.trunc()),
    "not zero in the padding": (lambda x, y: S.floating("truediv", x, y), torch.div),
    "infinite in the padding": (
        lambda x, y: S.floating("mul", x, S.floating("truediv", S.F1, y)),
        lambda x, y: x * (1 / y),
    ),
}


@pytest.mark.parametrize(("ours", "eager"), OPERANDS.values(), ids=OPERANDS)
def test_an_operand_is_rounded_as_written_and_padded_with_zeros(ours, eager):
    call, x, y = Call(), torch.randn(3, 20) * 9, 2.0 ** torch.randint(-3, 3, (3, 20))
    t, d, c = fixed("t", 3), fixed("d", 20), fixed("c", 20)
    store = call.store(torch.zeros(3, 20), (t, c), spec.dot_slot(0), c)
    product = spec.Product(call.load(torch.eye(20), c, d), store)
    row = ours(call.load(x, t, d), call.load(y, t, d))
    got = run(call, spec.Expand((t,), d, row, BF16, (product,), ()))[store.buffer.attr]
    assert torch.equal(got, eager(x, y).to(BF16).float())


def printed_for_a_gpu(op, arity, exact):
    """The interpreter has no libdevice and no PTX, so these lines are only read."""
    source = Source("kernel", hardware.H100, wide=False, aligned=True)
    source.exact, scope, row = exact, Scope(source), Axis("row", 8)
    x, y = spec.dot_slot(0), spec.dot_slot(1)
    scope.bind(x, "x", row, row.beside("column", 8))
    scope.bind(y, "y", *scope.known[x].axes if op != "by rows" else [row])
    e = S.floating("truediv" if op == "by rows" else op, *(x, y)[:arity])
    source.emit(f"return {printer.value(scope, e)}")
    return source.text.split("return ")[-1].strip()


def test_a_gpu_is_given_the_function_of_the_same_name():
    for op in ("exp", "exp2", "log", "log2", "tanh", "erf", "log1p", "expm1"):
        assert printed_for_a_gpu(op, 1, exact=True) == f"libdevice.{op}(x)"
        assert printed_for_a_gpu(op, 1, exact=False).split(".")[-1] == f"{op}(x)"
    assert printed_for_a_gpu("sqrt", 1, exact=True) == "tl.sqrt_rn(x)"
    assert printed_for_a_gpu("pow", 2, exact=False) == "libdevice.pow(x, y)"
    assert printed_for_a_gpu("truediv", 2, exact=True) == "tl.div_rn(x, y)"
    assert printed_for_a_gpu("by rows", 2, exact=True) == "divide_rows(x, y)"
    assert printed_for_a_gpu("by rows", 2, exact=False) == "x * (1.0 / y)"


def test_a_gpu_rounds_an_operand_once():
    source, axis, i = Source("kernel", hardware.H100, False, True), Axis("row", 8), fixed("i", 8)
    scope = Scope(source)
    printer.lay(scope, i, axis)
    source.emit(f"return {printer.operand(scope, Call().load(torch.zeros(8), i), BF16, axis)}")
    assert set(re.findall(r"\.to\(tl\.(\w+)", source.text)) - {"float32"} == {"bfloat16"}


@interpreted
def test_a_gpu_keeps_the_greater_peak(monkeypatch):
    monkeypatch.setattr(arithmetic, "INTERPRETED", tl.constexpr(False))
    assert on_tiles(
        arithmetic.raised, torch.tensor([[1.0, 5.0]]), torch.tensor([3.0])
    ).tolist() == [[3, 5]]


@triton.jit
def _apply(function: tl.constexpr, x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.arange(0, ROWS)[:, None]
    places = x + row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(places, function(tl.load(places), tl.load(y + row)))


def on_tiles(function, tile, column):
    with np.errstate(all="ignore"):
        _apply[(1,)](function, result := tile.clone(), column, *tile.shape)
    return result


def run_ptx(text, registers):
    """The few instructions of `divide_rows`. Returns whether it kept its quick quotients."""

    def fma(a, b, c):
        finite = all(map(math.isfinite, (a, b, c)))
        return float(Fraction(a) * Fraction(b) + Fraction(c)) if finite else a * b + c

    meanings = {
        **{"mul.rn": float.__mul__, "div.rn": float.__truediv__, "fma.rn": fma},
        **{"neg": float.__neg__, "abs": abs, "mov": float},
        **{"setp.gt": float.__gt__, "setp.gt.and": lambda a, b, good: a > b and good},
    }

    def read(name):
        is_literal = name.startswith("0f")
        return float(np.uint32(int(name[2:], 16)).view("f4")) if is_literal else registers[name]

    def execute(part):
        for op, operands in re.findall(r"^\s*(\w[\w.]*)\.f32 (.*);", part, re.MULTILINE):
            result, *arguments = operands.split(", ")
            registers[result] = float(np.float32(meanings[op](*map(read, arguments))))

    quick, careful, results = re.split("@good bra DONE;|DONE:", text)
    execute(quick)
    execute(results if registers["good"] else careful + results)
    return bool(registers["good"])


@interpreted
def test_the_quick_division_rounds_correctly(monkeypatch):
    quick = []

    def assembly(text, constraints, operands, dtype, is_pure, pack):
        result = operands[0] * 1.0
        arrays = np.broadcast_arrays(*(x.handle.data for x in operands))
        for row, inputs in zip(result.handle.data, np.concatenate(arrays, 1).tolist(), strict=True):
            registers = {f"${pack + i}": value for i, value in enumerate(inputs)}
            quick.append(run_ptx(text.value, registers))
            row[:] = [registers[f"${i}"] for i in range(pack)]
        return result

    monkeypatch.setattr(tl, "inline_asm_elementwise", assembly)
    x, divisor = torch.randn(256, 8), torch.randn(256)
    x[:8] *= 1 - torch.eye(8)
    x[8:64] *= 1e-38
    divisor[32:64] *= 1e-35
    x[64:96] *= 1e37
    divisor[64:96] = (divisor[64:96].abs() + 1).clamp(max=3) * 1e38
    assert torch.equal(raw(on_tiles(arithmetic.divide_rows, x, divisor)), raw(x / divisor[:, None]))
    assert quick == [False] * 96 + [True] * 160
