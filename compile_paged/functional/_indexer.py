"""DeepSeek's sparse indexer, on its packed cache.

The cache is uint8 [blocks, block_size, head_size + 4 * scales], but the shape misleads: a block
holds all its tokens' FP8 values first, and then all their float32 scales.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.types import Device

from compile_paged.functional._batch import arrange
from compile_paged.functional._checks import FLOATS, FP8, INDICES, expect, expect_positive
from compile_paged.functional._write import (
    SCALE_GROUP,
    as_bytes,
    destinations,
    largest,
    narrow,
    scale_groups,
)

SMALLEST_PEAK = 1e-4  # the format's floor on a key's largest magnitude


def _groups(head_size: int, quant_block_size: int) -> int:
    expect_positive(quant_block_size=quant_block_size)
    return scale_groups("head_size", head_size, quant_block_size)


def _regions(blocks: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Views of the bytes of values and of scales, each [..., block_size, bytes]."""
    block_size, flat = blocks.shape[-2], blocks.flatten(-2)
    values, scales = flat[..., : block_size * head_size], flat[..., block_size * head_size :]
    by_token = (block_size, -1)
    return torch.unflatten(values, -1, by_token), torch.unflatten(scales, -1, by_token)


def _check_write(cache: Tensor, key: Tensor, fp8_dtype: torch.dtype, quant_block_size: int) -> None:
    expect("key", key, ("tokens", "head_size"), FLOATS)
    width = key.shape[1] + 4 * _groups(key.shape[1], quant_block_size)
    expect("cache", cache, ("blocks", "block_size", width), (torch.uint8,), key)
    if not cache[0].is_contiguous():
        raise ValueError(f"cache must have contiguous blocks, but its strides are {cache.stride()}")
    if fp8_dtype not in FP8:
        raise TypeError(f"fp8_dtype must be an FP8 type, not {fp8_dtype}")


def allocate_indexer_cache(
    num_blocks: int,
    block_size: int,
    head_size: int = 128,
    *,
    device: Device = None,
    quant_block_size: int = SCALE_GROUP,
) -> Tensor:
    """An empty packed cache, with a scale for each `quant_block_size` values of a key."""
    expect_positive(num_blocks=num_blocks, block_size=block_size)
    width = head_size + 4 * _groups(head_size, quant_block_size)
    return torch.zeros(num_blocks, block_size, width, dtype=torch.uint8, device=device)


def write_indexer_cache(
    cache: Tensor,
    key: Tensor,
    slots: Tensor,
    *,
    ue8m0: bool = False,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    quant_block_size: int = SCALE_GROUP,
) -> None:
    """Quantise `key` [tokens, head_size] and store it. Negative slots change nothing.

    `ue8m0` rounds each scale up to a power of two. `quant_block_size` is the cache's.
    """
    _check_write(cache, key, fp8_dtype, quant_block_size)
    to, head_size = destinations(slots, key.shape[0], cache), key.shape[1]
    key = torch.unflatten(key[to.source].float(), 1, (_groups(head_size, quant_block_size), -1))
    scale = key.abs().amax(-1).clamp(min=SMALLEST_PEAK) / largest(fp8_dtype)
    if ue8m0:
        scale = scale.log2().ceil().exp2()
    values = narrow(key / scale[..., None], fp8_dtype).flatten(1)
    parts, start, columns = [as_bytes(values), as_bytes(scale)], 0, []
    for part in parts:
        width = part.shape[1]
        columns.append(start + to.offset[:, None] * width + torch.arange(width, device=key.device))
        start += cache.shape[1] * width
    places = to.block[:, None], torch.cat(columns, dim=1)
    to.store_at(cache.flatten(1), places, torch.cat(parts, dim=1))


def _logits(q: Tensor, weights: Tensor, blocks: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    """[rows, new, keys], from `q` [rows, new, heads, size] and `blocks` of the cache."""
    values, scales = _regions(blocks, q.shape[-1])
    k = values.view(fp8_dtype).float().flatten(1, 2)
    scales = scales.view(torch.float32).flatten(1, 2)
    if scales.shape[-1] > 1:
        k = (torch.unflatten(k, -1, (scales.shape[-1], -1)) * scales.unsqueeze(-1)).flatten(-2)
    per_head = torch.einsum("bqhd,bnd->bqhn", q.float(), k).relu()
    logits = (per_head * weights.float().unsqueeze(-1)).sum(2)
    # A key's only scale is positive, so it can wait until after relu, and the product stays FP8.
    return logits if scales.shape[-1] > 1 else logits * scales.mT


def _select(logits: Tensor, positions: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """The `k` best keys up to each row's position. A row that has no more lists them in order."""
    key = torch.arange(logits.shape[-1], device=logits.device)
    best = logits.masked_fill(key > positions, -torch.inf).topk(k, sorted=False).indices
    best = torch.where(positions < k, key[:k], best)
    return best.masked_fill(best > positions, -1).to(dtype)


def sparse_indexer(
    query: Tensor,
    weights: Tensor,
    key: Tensor,
    cache: Tensor,
    slots: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    *,
    query_starts: Tensor | None = None,
    ue8m0: bool = False,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    quant_block_size: int = SCALE_GROUP,
    chunk_size: int | None = None,
) -> Tensor:
    """One step: cache the new keys, then choose the positions that each new token attends to.

    `query` is laid out as for `paged_attention`; packed, it may mix prefill chunks and decodes of
    any lengths. `weights` [tokens, heads] must include the scale of an FP8 query. A position scores
    `sum(weights * relu(query @ key))` over heads. Row i of `out` [at least tokens, k] receives
    token i's k best positions, in no set order, and then -1s. The view `out[:tokens]` is returned.

    `chunk_size` bounds eager memory by scoring that many of `query`'s rows at a time.
    """
    _check_write(cache, key, fp8_dtype, quant_block_size)
    tokens = key.shape[0]
    expect("query", query, None, FLOATS + FP8, cache)
    q, table, _, positions = arrange(query, block_table, seq_lens, query_starts)
    rows, new, heads, size = q.shape
    expect("key", key, (rows * new, size), None)
    expect("weights", weights, (tokens, heads), FLOATS, cache)
    expect("out", out, ("rows", "k"), INDICES, cache)
    if out.shape[0] < tokens:
        raise ValueError(f"out must have a row for each of {tokens} tokens, not {out.shape[0]}")
    expect_positive(chunk_size=chunk_size)

    write_indexer_cache(
        cache, key, slots, ue8m0=ue8m0, fp8_dtype=fp8_dtype, quant_block_size=quant_block_size
    )
    k = min(out.shape[1], table.shape[1] * cache.shape[1])
    whole = q, torch.unflatten(weights, 0, (rows, new)), table, positions.unsqueeze(-1)
    chunks = (
        zip(*(torch.split(x, chunk_size) for x in whole), strict=True) if chunk_size else [whole]
    )
    best = [_select(_logits(q, w, cache[t], fp8_dtype), p, k, out.dtype) for q, w, t, p in chunks]
    out[:tokens, :k] = torch.cat(best).flatten(0, 1)
    out[:tokens, k:] = -1
    return out[:tokens]
