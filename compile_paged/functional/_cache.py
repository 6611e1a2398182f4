"""The key-value cache: allocation, writes, and moves of whole blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from compile_paged.functional._checks import (
    FLOATS,
    FP8,
    INDICES,
    expect,
    expect_positive,
    expect_range,
)
from compile_paged.functional._gaudi import launch
from compile_paged.functional._write import destinations, quantise

QUANTISED = (*FP8, torch.int8)


class KVCache(NamedTuple):
    """One layer's cache. An entry means what is stored, times each scale that is present."""

    key: Tensor  # [blocks, block_size, kv_heads, head_size]
    value: Tensor  # [blocks, block_size, kv_heads, value_size]
    key_scale: Tensor | None = None  # [blocks, block_size, kv_heads]
    value_scale: Tensor | None = None  # [blocks, block_size, kv_heads]
    value_block_scale: Tensor | None = None  # [blocks, kv_heads, value_size]; writes only read it


def check_cache(cache: KVCache) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache (see split_kv_cache), not {type(cache).__name__}")
    key, value = cache.key, cache.value
    expect("cache.key", key, ("blocks", "block_size", "kv_heads", "head_size"), FLOATS + QUANTISED)
    expect("cache.value", value, (*key.shape[:3], "value_size"), FLOATS + QUANTISED, key)
    for name, data, scale in (("key", key, cache.key_scale), ("value", value, cache.value_scale)):
        if data.dtype in QUANTISED:
            expect(f"cache.{name}_scale", scale, key.shape[:3], FLOATS, key)
        elif scale is not None:
            raise TypeError(f"cache.{name}_scale needs an 8-bit cache.{name}, not {data.dtype}")
    if cache.value_block_scale is not None:
        shape = (value.shape[0], *value.shape[2:])
        expect("cache.value_block_scale", cache.value_block_scale, shape, FLOATS, key)


def kv_cache_shape(
    num_blocks: int, block_size: int, num_kv_heads: int, head_size: int
) -> tuple[int, int, int, int]:
    """The shape of a layer's keys, and of its values."""
    expect_positive(
        num_blocks=num_blocks, block_size=block_size, num_kv_heads=num_kv_heads, head_size=head_size
    )
    return num_blocks, block_size, num_kv_heads, head_size


def allocate_kv_cache(
    num_blocks: int,
    block_size: int,
    num_kv_heads: int,
    head_size: int,
    *,
    dtype: torch.dtype,
    device: Device = None,
    value_size: int | None = None,
    block_scales: bool = False,
) -> KVCache:
    """An empty cache. FP8 and int8 get a scale per token and head.

    `block_scales` adds a second scale for values, per block and channel, which starts at one.
    """
    shape = kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size)
    expect_positive(value_size=value_size)
    if dtype not in FLOATS + QUANTISED:
        raise TypeError(f"dtype must be a float type or int8, not {dtype}")
    key = torch.zeros(shape, dtype=dtype, device=device)
    value = key.new_zeros(*shape[:3], value_size or head_size)

    def ones(wanted: bool, *size: int) -> Tensor | None:
        return key.new_ones(size, dtype=torch.float32) if wanted else None

    key_scale, value_scale = (ones(dtype in QUANTISED, *shape[:3]) for _ in range(2))
    per_block = ones(block_scales, num_blocks, *value.shape[2:])
    return KVCache(key, value, key_scale, value_scale, per_block)


def split_kv_cache(kv_cache: Tensor | Sequence[Any], block_size: int | None = None) -> KVCache:
    """View a cache that was allocated elsewhere as a `KVCache`, with no copy.

    `kv_cache` is keys and values stacked on the first axis, `(key, value)`, or
    `(key, value, key_scales, value_scales)`. Scales may be None or end in an axis of one, and
    `value_scales` may be the pair (per token, per block). Give `block_size` when tokens lie on one
    flat axis, as in `[blocks * block_size, kv_heads, head_size]`.
    """
    if isinstance(kv_cache, KVCache):
        return kv_cache
    if len(kv_cache) not in ((2,) if isinstance(kv_cache, Tensor) else (2, 4)):
        raise ValueError(
            f"kv_cache must hold keys, values and perhaps their scales, not {len(kv_cache)} items"
        )
    expect_positive(block_size=block_size)
    key, value, *scales = kv_cache
    key_scale, value_scale = scales or (None, None)
    per_block = None
    if isinstance(value_scale, tuple | list):
        value_scale, per_block = value_scale

    def paged(x: Tensor) -> Tensor:
        if block_size is None:
            return x
        if x.shape[0] % block_size:
            raise ValueError(f"block_size {block_size} does not divide kv_cache's {len(x)} rows")
        return torch.unflatten(x, 0, (-1, block_size))

    def per_token(scale: Tensor | None) -> Tensor | None:
        if scale is None:
            return None
        scale = paged(scale)
        return scale.squeeze(3) if scale.ndim == 4 else scale

    cache = KVCache(
        paged(key), paged(value), per_token(key_scale), per_token(value_scale), per_block
    )
    check_cache(cache)
    return cache


def write_kv_cache(cache: KVCache, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Store `key` and `value` [tokens, kv_heads, size], quantised if the cache is 8-bit.

    A slot is `block * block_size + offset`. Negative slots are padding, and change nothing.
    """
    check_cache(cache)
    expect("key", key, ("tokens", *cache.key.shape[2:]), FLOATS, cache.key)
    expect("value", value, (key.shape[0], *cache.value.shape[2:]), FLOATS, cache.key)
    to = destinations(slots, key.shape[0], cache.key)
    key, value = key[to.source], value[to.source]
    if cache.value_block_scale is not None:
        value = value / cache.value_block_scale[to.block]
    for new, data, scale in (
        (key, cache.key, cache.key_scale),
        (value, cache.value, cache.value_scale),
    ):
        if scale is None:
            to.store(data, new.to(data.dtype))
        else:
            values, scales = quantise(new, data.dtype)
            to.store(data, values)
            to.store(scale, scales.to(scale.dtype))


def read_kv_cache(cache: KVCache, blocks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and values of `blocks`, dequantised: [*blocks.shape, block_size, kv_heads, size]."""
    key, value = cache.key[blocks], cache.value[blocks]
    if cache.key_scale is not None:
        key = key.float() * cache.key_scale[blocks].unsqueeze(-1)
    if cache.value_scale is not None:
        value = value.float() * cache.value_scale[blocks].unsqueeze(-1)
    if cache.value_block_scale is not None:
        value = value * cache.value_block_scale[blocks].unsqueeze(-3)
    return key.to(dtype), value.to(dtype)


def _tensors(name: str, caches: Tensor | KVCache | Sequence[Any] | None) -> dict[str, Tensor]:
    """Every tensor in `caches`, by the name that an error should give it."""
    if caches is None:
        return {}
    if isinstance(caches, Tensor):
        if caches.ndim < 2:
            raise ValueError(f"{name} must have shape [blocks, ...], not {list(caches.shape)}")
        return {name: caches}
    if not isinstance(caches, tuple | list):
        raise TypeError(f"{name} must be a tensor, KVCache or list, not {type(caches).__name__}")
    found = {}
    for i, part in enumerate(caches):
        step = f".{KVCache._fields[i]}" if isinstance(caches, KVCache) else f"[{i}]"
        found.update(_tensors(name + step, part))
    return found


def copy_blocks(caches: Tensor | KVCache | Sequence[Any], pairs: Tensor) -> None:
    """Copy block `pairs[i, 0]` to block `pairs[i, 1]` in every cache, scales included.

    `caches` is a `KVCache`, a tensor whose first axis is blocks, or a list of those. All sources
    are read before any is overwritten.
    """
    tensors = _tensors("caches", caches)
    _move_blocks(tensors, tensors, pairs)
    launch(wait=False)


def swap_blocks(
    source: Tensor | KVCache | Sequence[Any],
    destination: Tensor | KVCache | Sequence[Any],
    pairs: Tensor,
) -> None:
    """Copy block `pairs[i, 0]` of `source` to block `pairs[i, 1]` of `destination`.

    The two have the same structure (see `copy_blocks`), but may differ in device and pool size.
    """
    sources, targets = _tensors("source", source), _tensors("destination", destination)
    parts = [name.removeprefix("source") for name in sources]
    if parts != [name.removeprefix("destination") for name in targets]:
        raise ValueError(f"destination has {list(targets)}, but source has {list(sources)}")
    for tensor, (name, target) in zip(sources.values(), targets.items(), strict=True):
        expect(name, target, ("blocks", *tensor.shape[1:]), (tensor.dtype,))
    _move_blocks(sources, targets, pairs)
    launch(wait=True)  # the caller may now free or read either pool


def _move_blocks(sources: dict[str, Tensor], targets: dict[str, Tensor], pairs: Tensor) -> None:
    if isinstance(pairs, Tensor) and pairs.numel() == 0:
        return
    expect("pairs", pairs, ("pairs", 2), INDICES)
    origins, places = pairs.unbind(1)
    for blocks, tensors in ((origins, sources), (places, targets)):
        for tensor in tensors.values():
            expect_range("pairs", blocks, tensor.shape[0])
    # Reading everything first keeps layers that share a cache from being moved twice.
    moved = [tensor[origins.to(tensor.device)] for tensor in sources.values()]
    for target, blocks in zip(targets.values(), moved, strict=True):
        target[places.to(target.device)] = blocks.to(target.device)
