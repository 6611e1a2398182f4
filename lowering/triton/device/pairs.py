# mypy: ignore-errors
"""Unpacking on NVIDIA, where an instruction takes two 16-bit words and makes two 16-bit floats."""

import triton
import triton.language as tl


@triton.jit
def integer_pairs(
    words,
    DTYPE: tl.constexpr,
    SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIGNED: tl.constexpr,
    PLUS: tl.constexpr,
):
    """A field of each word plus a whole number. The least result is from -128 to 0."""
    ptx: tl.constexpr = _integer_ptx(DTYPE.fp_mantissa_width, SHIFT, WIDTH, SIGNED, PLUS)
    return tl.inline_asm_elementwise(ptx, "=r,r", [words], DTYPE.value, is_pure=True, pack=2)


@triton.constexpr_function
def _integer_ptx(mantissa, shift, width, signed, plus):
    """The field goes into a power of two whose last place is 1, which is then subtracted."""
    base, sign = 1 << mantissa, signed << (width - 1)
    fma = "fma.rn.bf16x2" if mantissa == 7 else "fma.rn.f16x2"

    def bits(n):
        exponent = abs(n).bit_length() - 1
        biased = exponent + (1 << (14 - mantissa)) - 1
        return (n < 0) << 15 | biased << mantissa | (abs(n) << mantissa >> exponent) % base

    def constant(register, n):
        return f"mov.b32 {register}, {bits(n) * 0x10001};"

    def spliced(register, mask, onto):  # x & mask ^ onto
        return f"lop3.b32 {register}, x, {mask * 0x10001}, {onto * 0x10001}, 0x6a;"

    lines = [".reg .b32 x, y, z, one;", f"shr.b32 x, $1, {shift};", constant("one", 1)]
    if width <= mantissa:
        lines += [spliced("y", (1 << width) - 1, bits(base) | sign)]
        lines += [constant("z", plus - sign - base)]
    else:  # a byte's top bit goes into the exponent of what is subtracted: 128 or 256
        lines += [spliced("y", 127, bits(base)), spliced("z", 128, bits(-128 if signed else -256))]
        if plus + 128 - sign:
            lines += [f"{fma} y, y, one, z;", constant("z", plus + 128 - sign)]
    return " ".join(["{", *lines, f"{fma} $0, y, one, z;", "}"])


@triton.jit
def fp8_pairs(words, FORMAT: tl.constexpr, SHIFT: tl.constexpr):
    """The byte at SHIFT of each word, as float16. One permutation serves both bytes."""
    ptx: tl.constexpr = f"""{{
        .reg .b32 x;
        .reg .b16 at0, at8;
        prmt.b32 x, $1, 0, 0x3120;
        mov.b32 {{at0, at8}}, x;
        cvt.rn.f16x2.{FORMAT}x2 $0, at{SHIFT};
    }}"""
    return tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.float16, is_pure=True, pack=2)


@triton.jit
def fma_pairs(a, b, c):
    """`a * b + c`, rounded once. Triton would go through float32."""
    kind: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
    ptx: tl.constexpr = f"fma.rn.{kind} $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(ptx, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def mul_pairs(a, b):
    kind: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
    ptx: tl.constexpr = f"{{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.{kind} $0, $1, $2, z; }}"
    return tl.inline_asm_elementwise(ptx, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)


@triton.jit
def zeroed_pairs(x, keep):
    bits = tl.where(keep, -1, 0).to(tl.int16)
    return tl.inline_asm_elementwise(
        "and.b32 $0, $1, $2;", "=r,r,r", [x, bits], x.dtype, is_pure=True, pack=2
    )


@triton.jit
def lane_number():
    """Triton takes this for a scalar, so what is computed from it is a table across the warp."""
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)


@triton.jit
def look_up(table, words, SHIFT: tl.constexpr):
    """The float32 in the lane that the 5 bits from SHIFT of each word name."""
    ptx: tl.constexpr = f"""{{
        .reg .b32 low, high;
        shr.b32 low, $2, {SHIFT};
        shr.b32 high, $2, {SHIFT + 16};
        shfl.sync.idx.b32 $0, $3, low, 31, -1;
        shfl.sync.idx.b32 $1, $3, high, 31, -1;
    }}"""
    return tl.inline_asm_elementwise(ptx, "=r,=r,r,r,r", [words, table], tl.float32, True, 2)
