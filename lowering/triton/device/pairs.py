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
def as_loaded(x):
    """A tile of 32-bit values, as the default of a load that is never made.

    Triton unpacks in a product's own layout only what is made of loads and constants.
    """
    nowhere = tl.zeros(x.shape, tl.int64).to(tl.pointer_type(x.dtype))
    return tl.load(nowhere, lane_number() < 0, x)


@triton.jit
def zeroed_pairs(x, keep):
    bits = as_loaded(tl.where(keep, -1, 0)).to(tl.int16)
    return tl.inline_asm_elementwise(
        "and.b32 $0, $1, $2;", "=r,r,r", [x, bits], x.dtype, is_pure=True, pack=2
    )


@triton.jit
def lane_number():
    """Triton takes this for a scalar, so what is computed from it is a table across the warp."""
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)


_PLANES = tl.constexpr(
    """{
    .reg .b32 x, y, low, high;
    cvt.u32.u16 x, $8;
    shfl.sync.down.b32 y, x, 1, 31, -1;
    prmt.b32 x, x, y, 0x5140;
    shfl.sync.down.b32 y, x, 2, 31, -1;
    prmt.b32 low, x, y, 0x5410;
    prmt.b32 high, x, y, 0x7632;
    """
    + "".join(
        # Within half warps: ptxas would keep a uniform result where each use costs a move.
        f"shfl.sync.idx.b32 ${i}, {('low', 'high')[i // 4]}, {i % 4 * 4}, 0x100f, -1;"
        for i in range(8)
    )
    + "}"
)
_EIGHT_WORDS = tl.constexpr((tl.int32,) * 8)


@triton.jit
def look_up_pairs(table, words, SHIFT: tl.constexpr):
    """As `look_up`, for 16-bit floats. Permutations pick the entries' low bytes, then their high.

    All but the last instruction also serve the other nibble of the byte.
    """
    p = tl.inline_asm_elementwise(_PLANES, "=r," * 8 + "h", [table], _EIGHT_WORDS, True, 1)
    p = [as_loaded(tl.broadcast_to(plane, [1, 1])) for plane in p]
    operands = words, p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]
    ptx: tl.constexpr = f"""{{
        .reg .b32 entry, side, a, b, low, high;
        prmt.b32 a, $1, 0, 0x3120;
        and.b32 entry, a, 0x77777777;
        shr.b32 side, a, 1;
        lop3.b32 side, side, 0x44444444, 0x32103210, 0xea;
        shr.b32 entry, entry, {SHIFT // 8 * 16};
        shr.b32 side, side, {SHIFT // 8 * 16};
        prmt.b32 a, $2, $4, entry;
        prmt.b32 b, $6, $8, entry;
        prmt.b32 low, a, b, side;
        prmt.b32 a, $10, $12, entry;
        prmt.b32 b, $14, $16, entry;
        prmt.b32 high, a, b, side;
        prmt.b32 $0, low, high, {0x6240 + SHIFT // 4 % 2 * 0x1111};
    }}"""
    return tl.inline_asm_elementwise(ptx, "=r" + ",r" * 17, operands, table.dtype, True, 2)


@triton.jit
def look_up(table, words, SHIFT: tl.constexpr):
    """The float32 in the lane that the nibble at SHIFT of each word names."""
    ptx: tl.constexpr = f"""{{
        .reg .b32 low, high;
        shr.b32 low, $2, {SHIFT};
        shr.b32 high, $2, {SHIFT + 16};
        shfl.sync.idx.b32 $0, $3, low, 31, -1;
        shfl.sync.idx.b32 $1, $3, high, 31, -1;
    }}"""
    return tl.inline_asm_elementwise(ptx, "=r,=r,r,r,r", [words, table], tl.float32, True, 2)
