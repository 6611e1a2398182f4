"""What every cache write shares: quantisation, and skipping padding slots."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compile_paged.functional._checks import INDICES, expect, expect_range
from compile_paged.functional._gaudi import is_gaudi2

SCALE_GROUP = 128  # values that share a scale in DeepSeek's packed caches


def scale_groups(name: str, size: int, group: int = SCALE_GROUP) -> int:
    """How many scales a packed row of `size` FP8 values has."""
    if size <= 0 or size % 4 or size % min(size, group):
        raise ValueError(
            f"{name} must be a multiple of 4, and of {group} if it is larger, not {size}"
        )
    return -(-size // group)


def largest(dtype: torch.dtype) -> float:
    if dtype == torch.float8_e4m3fn and is_gaudi2():
        return 240.0  # there, the codes above it are infinity and NaN
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to an 8-bit type, saturating: a bare cast gives NaN or wraps on overflow."""
    x = x.clamp(-largest(dtype), largest(dtype))
    return (x if dtype.is_floating_point else x.round()).to(dtype)


def quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values and float32 scales, one scale for each vector along the last axis."""
    x = x.float()
    scale = (x.abs().amax(-1) / largest(dtype)).clamp(min=torch.finfo(torch.float32).tiny)
    return narrow(x / scale[..., None], dtype), scale


def as_bytes(rows: Tensor) -> Tensor:
    # Flattened first, since a last axis of one may have a stride that a dtype view refuses.
    count, size = rows.shape
    return rows.contiguous().flatten().view(torch.uint8).view(count, size * rows.element_size())


class Destinations(NamedTuple):
    """Row i stores token `source[i]` at `[block[i], offset[i]]`, if `real[i]`."""

    source: Tensor
    block: Tensor
    offset: Tensor
    real: Tensor

    def store(self, cache: Tensor, rows: Tensor) -> None:
        """Write `rows`, which are in the order of `source`."""
        self.store_at(cache, (self.block, self.offset), rows)

    def store_at(self, cache: Tensor, places: tuple[Tensor, Tensor], rows: Tensor) -> None:
        real = self.real.view(-1, *[1] * (rows.ndim - 1))
        cache[places] = torch.where(real, rows, cache[places])


def destinations(slots: Tensor, tokens: int, cache: Tensor) -> Destinations:
    """Where `tokens` new tokens go in a `[blocks, block_size, ...]` cache.

    Dropping padding (negative slots) with a mask would make a shape depend on data: a graph break
    and a host sync. Instead a padding row repeats the first real row, and if there is none, puts
    slot 0's contents back. Rows that share a slot then store the same bytes, so they cannot race.
    """
    expect("slots", slots, (tokens,), INDICES, cache)
    expect_range("slots", slots, cache.shape[0] * cache.shape[1], padded=True)
    source = torch.arange(tokens, device=slots.device)
    if tokens:
        real = slots >= 0
        source = torch.where(real, source, real.int().argmax())
    slots = slots[source]
    slot = slots.clamp(min=0)
    return Destinations(source, slot // cache.shape[1], slot % cache.shape[1], slots >= 0)
