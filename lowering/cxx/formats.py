"""How each dtype lies in memory, and C++ that converts it to and from the type it computes in."""

from __future__ import annotations

import math

import torch

from compile_paged.ir.expr import rounded

STORED = {
    **{torch.bool: "u8", torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32"},
    **{torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
    **{torch.float16: "u16", torch.bfloat16: "u16", torch.float32: "float"},
    **{torch.float8_e4m3fn: "u8", torch.float8_e4m3fnuz: "u8", torch.float8_e8m0fnu: "u8"},
    **{torch.float8_e5m2: "u8", torch.float8_e5m2fnuz: "u8", torch.float64: "double"},
}

# The sign bit, mantissa bits, bias, largest finite code and NaN of prelude.h's Format.
_SMALL = {
    torch.float16: (0x8000, 10, 15, 0x7BFF, 0x7E00),
    torch.float8_e4m3fn: (0x80, 3, 7, 0x7E, 0x7F),
    torch.float8_e5m2: (0x80, 2, 15, 0x7B, 0x7F),
    torch.float8_e4m3fnuz: (0x80, 3, 8, 0x7F, 0x80),
    torch.float8_e5m2fnuz: (0x80, 2, 16, 0x7F, 0x80),
}
_NAMED = {torch.bfloat16: "bfloat16", torch.float8_e8m0fnu: "e8m0"}


def computed(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "i64"


def _format(dtype: torch.dtype) -> str:
    """Whether overflow saturates depends on torch's version, so torch is asked."""
    *_, top, nan = _SMALL[dtype]
    results = (rounded(x, dtype) for x in (1e30, math.inf))
    beyond = (nan if math.isnan(x) else top + math.isinf(x) for x in results)
    return f"Format<{', '.join(map(str, (*_SMALL[dtype], *beyond)))}>"


def decode(stored: str, dtype: torch.dtype) -> str:
    if dtype in _SMALL:
        return f"{_format(dtype)}::decode({stored})"
    return f"from_{_NAMED[dtype]}({stored})" if dtype in _NAMED else stored


def converted_bits(dtype: torch.dtype) -> int:
    """The width of the signed integer through which a float becomes a `dtype`."""
    return 32 if dtype.is_signed and dtype.itemsize <= 4 else 64


def encode(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    """Converts as `Tensor.to` does."""
    if dtype in _SMALL:
        return f"{_format(dtype)}::encode({value})"
    if dtype in _NAMED:
        return f"to_{_NAMED[dtype]}({value})"
    if dtype == torch.bool:
        return f"({value} != 0)"
    if source.is_floating_point and not dtype.is_floating_point:
        value = f"i{converted_bits(dtype)}({value})"
    return f"{STORED[dtype]}({value})"


def reinterpret(stored: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if torch.float32 in (source, dtype):
        stored = f"{'to_bits' if source == torch.float32 else 'from_bits'}({stored})"
    return f"{STORED[dtype]}({stored})"


def literal(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        if abs(value) >= 2**31:
            return f"i64({value % 2**64:#x}u)"
        return f"({value})" if value < 0 else str(value)
    if math.isnan(value):
        return '__builtin_nanf("")'
    text = "INF" if math.isinf(value) else f"{abs(value)!r}f"
    return f"(-{text})" if math.copysign(1, value) < 0 else text
