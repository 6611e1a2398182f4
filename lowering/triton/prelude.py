# mypy: ignore-errors
"""Device functions that generated kernels call. Their source runs with these names in scope."""

import triton
import triton.language as tl
from triton.language.extra import libdevice  # noqa: F401

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


def steps(start, stop, step, **_):
    """The interpreter's `range`: its own fails on run-time bounds, and yields plain integers."""
    at = tl.full([], 0, tl.int32) + start
    while at < stop:
        yield at
        at = at + step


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
def nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_max(x):
    """The greatest of each row, as a column. NaN wins."""
    if INTERPRETED:  # which would run a custom reduction element by element
        top = tl.max(x, 1, keep_dims=True)
        if x.dtype.is_floating():
            top = tl.where(tl.max((x != x).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), top)
        return top
    else:
        return tl.reduce(x, 1, nan_max, keep_dims=True)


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


@triton.jit
def float16_scales(largest):
    """A power of two that moves `largest` into [2**14, 2**15), and its inverse."""
    exponent = tl.minimum(tl.maximum(to_bits(largest) >> 23, 15), 254)
    return from_bits((268 - exponent) << 23), from_bits((exponent - 14) << 23)


@triton.jit
def zeroed(x, keep):
    """By bits: Triton 3.6 cannot compile a select whose mask moves into a product's layout."""
    return from_bits(to_bits(x) & tl.where(keep, -1, 0))


@triton.jit
def ordered(x):
    """An int32 that sorts as the float does, with NaN on top. None is the least int32."""
    bits = to_bits(x)
    return tl.where(x != x, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))


@triton.jit
def decode_bfloat16(raw):
    return from_bits(raw.to(tl.int32) << 16)


@triton.jit
def encode_bfloat16(x):
    bits = to_bits(x)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def decode_fp8(raw, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr):
    """TOP is the code of the largest finite value: 127 in the formats whose NaN is minus zero."""
    code = raw.to(tl.int32)
    magnitude = code & 127
    normal = from_bits((magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23))
    tiny = magnitude.to(tl.float32) * (1.0 / (1 << (BIAS + MANTISSA - 1)))
    x = tl.where(magnitude < (1 << MANTISSA), tiny, normal)
    if TOP == 127:
        x = tl.where(code == 128, float("nan"), x)
    else:
        x = tl.where(magnitude > TOP, float("nan"), x)
        if MANTISSA == 2:
            x = tl.where(magnitude == TOP + 1, INF, x)
    return from_bits(to_bits(x) | (code >> 7 << 31))


@triton.jit
def encode_fp8(
    x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr, OVERFLOW: tl.constexpr
):
    """Round to the nearest even. OVERFLOW is the code of whatever is too large."""
    bits = to_bits(x) & 0x7FFFFFFF
    half = (1 << (22 - MANTISSA)) - 1 + ((bits >> (23 - MANTISSA)) & 1)
    normal = (bits - ((127 - BIAS) << 23) + half) >> (23 - MANTISSA)
    # Adding a float whose last place is the least subnormal makes the adder do the rounding.
    tiny = to_bits(from_bits(bits) + (1 << (24 - BIAS - MANTISSA)))
    tiny -= (151 - BIAS - MANTISSA) << 23
    code = tl.where(bits < ((128 - BIAS) << 23), tiny, normal)
    code = tl.where(code > TOP, OVERFLOW, code)
    sign = (to_bits(x) >> 24) & 128
    if TOP == 127:
        code = tl.where(x != x, 128, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(x != x, 127, code) | sign
    return code.to(tl.uint8)
