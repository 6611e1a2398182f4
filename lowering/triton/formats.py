"""How each dtype is held in a kernel, and the text that converts to and from it."""

from __future__ import annotations

import math

import torch

from compile_paged.ir.expr import rounded
from compile_paged.lowering.triton.hardware import FP8, Hardware

# Triton's name for the dtype in source, and in a signature.
NAMES = {
    torch.bool: ("uint8", "u8"),
    torch.uint8: ("uint8", "u8"),
    torch.uint16: ("uint16", "u16"),
    torch.uint32: ("uint32", "u32"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    torch.float16: ("float16", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32"),
    torch.float8_e4m3fn: ("float8e4nv", "fp8e4nv"),
    torch.float8_e5m2: ("float8e5", "fp8e5"),
    torch.float8_e4m3fnuz: ("float8e4b8", "fp8e4b8"),
    torch.float8_e5m2fnuz: ("float8e5b16", "fp8e5b16"),
}
# Mantissa bits, exponent bias, and the code of the largest finite value.
_LAYOUTS = {
    torch.float8_e4m3fn: (3, 7, 126),
    torch.float8_e5m2: (2, 15, 123),
    torch.float8_e4m3fnuz: (3, 8, 127),
    torch.float8_e5m2fnuz: (2, 16, 127),
}


def held_as(dtype: torch.dtype, hardware: Hardware) -> torch.dtype:
    if hardware.converts(dtype):
        return dtype
    return torch.uint8 if dtype in FP8 else torch.int16


def type_name(dtype: torch.dtype, hardware: Hardware) -> str:
    return f"tl.{NAMES[held_as(dtype, hardware)][0]}"


def decode(raw: str, dtype: torch.dtype, hardware: Hardware) -> str:
    """From a float as it is held, to float32."""
    if hardware.converts(dtype):
        return raw if dtype == torch.float32 else f"{raw}.to(tl.float32)"
    if dtype == torch.bfloat16:
        return f"decode_bfloat16({raw})"
    return f"decode_fp8({raw}, {', '.join(map(str, _LAYOUTS[dtype]))})"


def encode(x: str, dtype: torch.dtype, hardware: Hardware) -> str:
    """From float32 to a float as it is held, with the bits that `Tensor.to` gives."""
    held = type_name(dtype, hardware)
    if dtype not in FP8:
        if not hardware.converts(dtype):
            return f"encode_bfloat16({x})"
        return x if dtype == torch.float32 else f"{x}.to({held})"
    saturates = math.isfinite(rounded(1e9, dtype))  # which depends on the version of torch
    mantissa, bias, top = _LAYOUTS[dtype]
    code = f"encode_fp8({x}, {mantissa}, {bias}, {top}, {top + (not saturates)})"
    if dtype == torch.float8_e4m3fn and hardware.at_least(89):
        code = f"encode_e4m3({x}, SATURATES={saturates})"
    return f"{code}.to({held}, bitcast=True)"
