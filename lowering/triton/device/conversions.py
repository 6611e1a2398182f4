# mypy: ignore-errors
"""Narrow floats, by their bits."""

import triton
import triton.language as tl

from compile_paged.lowering.triton.device.arithmetic import INF, from_bits, to_bits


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


_E4M3 = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")
# The first step overflows just when |x| > 464, and the second then gives NaN, or else x.
_NAN_PAST_E4M3 = tl.constexpr("""{
    .reg .f32 y;
    abs.f32 y, $1;
    fma.rn.f32 y, y, 0f7B000000, 0f7DBFFFF8;
    fma.rn.f32 $0, y, 0f80000000, $1;
}""")


@triton.jit
def encode_e4m3(x, SATURATES: tl.constexpr):
    """For NVIDIA from sm_89, where Triton 3.6 and 3.7 go by way of float16, and so round twice."""
    if x.numel < 4:
        return encode_fp8(x, 3, 7, 126, 126 if SATURATES else 127)
    else:
        if not SATURATES:
            x = tl.inline_asm_elementwise(_NAN_PAST_E4M3, "=f,f", [x], tl.float32, True, 1)
        return tl.inline_asm_elementwise(_E4M3, "=r,f,f,f,f", [x], tl.uint8, True, 4)


@triton.jit
def spread(x, TIMES: tl.constexpr):
    """Each column, that many times over."""
    repeated = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], TIMES])
    return tl.reshape(repeated, [x.shape[0], x.shape[1] * TIMES])
