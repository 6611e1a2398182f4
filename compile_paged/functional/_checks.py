"""Argument checks. They read no device memory, so they trace to guards and never wait."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)


def expect(
    name: str,
    tensor: object,
    shape: Sequence[int | str] | None,
    dtypes: Sequence[torch.dtype] | None,
    beside: Tensor | None = None,
) -> None:
    """Refuse a tensor of another shape or dtype, or on another device than `beside`.

    A string in `shape` names a size that is free, and None allows anything.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if shape is not None and not _fits(tensor, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}"
        )
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not {tensor.device}")


def _fits(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    if tensor.ndim != len(shape):
        return False
    return all(
        isinstance(want, str) or got == want for got, want in zip(tensor.shape, shape, strict=True)
    )


def expect_positive(**sizes: float | None) -> None:
    for name, size in sizes.items():
        if size is not None and size <= 0:
            raise ValueError(f"{name} must be positive, not {size}")


def expect_range(name: str, indices: Tensor, end: int, padded: bool = False) -> None:
    """Refuse indices outside [0, end), where looking at them is free: eagerly, on the host.

    Indexed assignment notices them too, but only after it has written the rows before them.
    """
    is_traced = torch.compiler.is_compiling() or type(indices) is not Tensor  # fake, in `make_fx`
    if is_traced or not indices.is_cpu:
        return
    outside = indices[(indices >= end) if padded else (indices >= end) | (indices < 0)]
    if outside.numel():
        raise IndexError(f"{name} holds {int(outside[0])}, which is outside [0, {end})")
