# mypy: ignore-errors
"""Scalar operations and reductions that Triton lacks, or does otherwise than PyTorch."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)


def _steps(start, stop, step, **_):
    """The interpreter's `range`: its own fails on run-time bounds, and yields plain integers."""
    at = tl.full([], 0, tl.int32) + start
    while at < stop:
        yield at
        at = at + step


steps = _steps if INTERPRETED else tl.range


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def floor_div(a, d):
    return a // d - (a % d < 0).to(a.dtype)


@triton.jit
def floor_mod(a, d):
    r = a % d
    return tl.where(r < 0, r + d, r)


@triton.jit
def pick(member, options):
    chosen = options[0]
    for i in tl.static_range(1, len(options)):
        chosen = tl.where(member == i, options[i], chosen)
    return chosen


@triton.jit
def with_sign(magnitude, x):
    return from_bits(to_bits(magnitude) | (to_bits(x) >> 31 << 31))


@triton.jit
def round_even(x):
    a = tl.abs(x)
    return with_sign(tl.where(a < 8388608.0, (a + 8388608.0) - 8388608.0, a), x)


@triton.jit
def trunc(x):
    return with_sign(tl.floor(tl.abs(x)), x)


@triton.jit
def tanh(x):
    square = x * x
    near_zero = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, near_zero, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0))


@triton.jit
def power(a, b):
    """For the interpreter, which has no libdevice."""
    magnitude = tl.exp2(b.to(tl.float64) * tl.log2(tl.abs(a).to(tl.float64))).to(tl.float32)
    whole, odd = tl.floor(b) == b, tl.floor(b * 0.5) * 2.0 != b
    signed = tl.where(whole & odd, with_sign(magnitude, a), magnitude)
    signed = tl.where((a < 0) & (a > -INF) & ~whole, float("nan"), signed)
    return tl.where((b == 0) | (a == 1), 1.0, signed)


@triton.jit
def log1p(x):
    """For the interpreter."""
    return tl.where(tl.abs(x) < 1e-8, x, tl.log(1.0 + x.to(tl.float64)).to(tl.float32))


@triton.jit
def expm1(x):
    """For the interpreter."""
    return tl.where(tl.abs(x) < 1e-8, x, (tl.exp(x.to(tl.float64)) - 1.0).to(tl.float32))


def _division(pack):
    """PTX whose operands are `pack` each of: quotients, dividends, divisors and reciprocals."""
    quick, careful = [], []
    for i in range(pack):
        x, divisor, reciprocal = (f"${i + pack * n}" for n in (1, 2, 3))
        quick.append(f"""
            mul.rn.f32 q{i}, {x}, {reciprocal};
            neg.f32 t, {divisor};
            fma.rn.f32 t, t, q{i}, {x};
            fma.rn.f32 q{i}, t, {reciprocal}, q{i};
            abs.f32 t, q{i};
            {"setp.gt.and.f32" if i else "setp.gt.f32"} good, t, 0f21800000{", good" * bool(i)};""")
        careful.append(f"div.rn.f32 q{i}, {x}, {divisor};")
    results = (f"mov.f32 ${i}, q{i};" for i in range(pack))
    lines = [f".reg .pred good; .reg .f32 t, q<{pack}>;", *quick, "@good bra DONE;", *careful]
    return "\n".join(["{", *lines, "DONE:", *results, "}"])


_DIVISION = tl.constexpr(_division(8))
_OPERANDS = tl.constexpr(",".join(["=f"] * 8 + ["f"] * 24))


@triton.jit
def divide_rows(x, divisor):
    """`tl.div_rn` of a tile by a column, in a third of the instructions. For NVIDIA.

    Given the rounded reciprocal, one correction by the remainder rounds a quotient correctly,
    unless something overflows or the remainder underflows. The quotient is then NaN or at most
    2**-60, and the thread divides again.
    """
    if x.numel < 8:
        return tl.div_rn(x, divisor)
    else:
        moderate = (tl.abs(divisor) > 2.0**-40) & (tl.abs(divisor) < 2.0**40)
        operands = x, divisor, tl.where(moderate, tl.div_rn(1.0, divisor), float("nan"))
        return tl.inline_asm_elementwise(_DIVISION, _OPERANDS, operands, tl.float32, True, 8)


@triton.jit
def nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_max(x):
    """The greatest along the last axis, which is kept. NaN wins."""
    if INTERPRETED:  # which would run a custom reduction element by element
        top = tl.max(x, -1, keep_dims=True)
        if x.dtype.is_floating():
            nans = tl.max((x != x).to(tl.int32), -1, keep_dims=True)
            top = tl.where(nans > 0, float("nan"), top)
        return top
    else:
        return tl.reduce(x, len(x.shape) - 1, nan_max, keep_dims=True)


@triton.jit
def row_min(x):
    if x.dtype.is_floating():
        return row_max(x * -1.0) * -1.0
    else:
        return tl.min(x, 1, keep_dims=True)


@triton.jit
def raised(peak, candidate):
    """The running maximum, ignoring NaN."""
    if INTERPRETED:
        return tl.where(candidate > peak, candidate, peak)
    else:
        return tl.maximum(peak, candidate)
