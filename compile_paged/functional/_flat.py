"""Decode over one flat list of blocks, as on Gaudi: no shape depends on a request's length."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from compile_paged.functional._attention import check_query, exp_below, shaped_like, widen
from compile_paged.functional._cache import KVCache, read_kv_cache
from compile_paged.functional._checks import FLOATS, INDICES, expect, expect_positive
from compile_paged.functional._mla import check_latent_query, latent_scores, unpack_rows


class FlatBlocks(NamedTuple):
    """Every request's blocks, back to back, and then padding entries."""

    block_list: Tensor  # [entries]: the block in the cache
    block_mapping: Tensor  # [entries, batch]: one-hot of the request; zeros for padding
    block_usage: Tensor  # [entries]: tokens in use; 1 for padding, so that its softmax is finite
    block_groups: Tensor  # [entries]: the request; `batch` for padding
    alibi_blocks: Tensor | None = None  # [entries, block_size]: key position minus the query's


def build_flat_blocks(
    block_table: Tensor,
    seq_lens: Tensor,
    block_size: int,
    *,
    entries: int | None = None,
    padding_block: int = 0,
    dtype: torch.dtype = torch.float32,
    alibi: bool = False,
) -> FlatBlocks:
    """Flatten a block table, on its device, into a list of `entries` (by default, its size).

    `dtype` is that of `block_mapping`.
    """
    expect("block_table", block_table, ("batch", "width"), INDICES)
    expect("seq_lens", seq_lens, block_table.shape[:1], INDICES, block_table)
    expect_positive(block_size=block_size, entries=entries)
    batch, device = block_table.shape[0], block_table.device
    entry = torch.arange(block_table.numel() if entries is None else entries, device=device)
    counts = (seq_lens.long() + block_size - 1) // block_size
    ends = counts.cumsum(0)
    fits = ends[-1] <= entry.shape[0]
    torch.ops.aten._assert_async.msg(fits, "entries is less than the blocks in use")

    groups = torch.searchsorted(ends, entry, right=True)
    real, request = groups < batch, groups.clamp(max=batch - 1)
    column = torch.where(real, entry - (ends - counts)[request], 0)
    remaining = torch.where(real, seq_lens[request] - column * block_size, 1)
    offset = torch.arange(block_size, device=device)
    return FlatBlocks(
        block_list=torch.where(real, block_table[request, column].long(), padding_block),
        block_mapping=(groups[:, None] == torch.arange(batch, device=device)).to(dtype),
        block_usage=remaining.clamp(max=block_size),
        block_groups=groups,
        alibi_blocks=(offset + 1 - remaining[:, None]).float() if alibi else None,
    )


def _block_queries(query: Tensor, blocks: FlatBlocks) -> Tensor:
    """Each entry's query, [entries, heads, size]."""
    if not isinstance(blocks, FlatBlocks):
        raise TypeError(f"blocks must be a FlatBlocks, not {type(blocks).__name__}")
    expect("query", query, ("batch", "heads", "size"), FLOATS)
    expect("blocks.block_list", blocks.block_list, ("entries",), INDICES, query)
    entries, batch = blocks.block_list.shape[0], query.shape[0]
    expect("blocks.block_mapping", blocks.block_mapping, (entries, batch), None)
    expect("blocks.block_usage", blocks.block_usage, (entries,), INDICES + FLOATS, query)
    expect("blocks.block_groups", blocks.block_groups, (entries,), INDICES, query)
    return query[blocks.block_groups.clamp(max=batch - 1)]


def _block_weights(scores: Tensor, blocks: FlatBlocks) -> tuple[Tensor, Tensor]:
    """Unnormalised softmax within each entry of `scores` [entries, heads, block_size]."""
    offset = torch.arange(scores.shape[-1], device=scores.device)
    scores = scores.masked_fill(offset >= blocks.block_usage[:, None, None], -torch.inf)
    peak = scores.amax(-1)
    return exp_below(scores, peak.unsqueeze(-1)), peak


def _merge(
    mixed: Tensor, weights: Tensor, peak: Tensor, blocks: FlatBlocks, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each request's output and log-sum-exp, from its entries'.

    A product with `block_mapping` would do, but would carry one request's NaN to all the others.
    """
    batch = blocks.block_mapping.shape[1]
    groups = blocks.block_groups.long() % (batch + 1)  # Gaudi marks padding with -1
    top = peak.new_full((batch + 1, peak.shape[1]), -torch.inf)
    top = top.scatter_reduce(0, groups[:, None].expand_as(peak), peak, "amax")
    shift = exp_below(peak, top[groups])
    total = torch.zeros_like(top).index_add(0, groups, weights.sum(-1) * shift)
    out = top.new_zeros(*top.shape, mixed.shape[-1]).index_add(0, groups, mixed * shift[..., None])
    # The best key alone weighs one, so the floor touches only requests with no key.
    return (out / total.clamp(min=1)[..., None])[:batch].to(dtype), (top + total.log())[:batch]


def flat_paged_attention(
    query: Tensor,
    cache: KVCache,
    blocks: FlatBlocks,
    *,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_attention` for one token a request, `query` [batch, heads, size], from a flat list."""
    check_query(query, cache, alibi_slopes=alibi_slopes)
    q = _block_queries(query, blocks)
    k, v = read_kv_cache(cache, blocks.block_list, q.dtype)
    grouped = (k.shape[2], q.shape[1] // k.shape[2])
    scores = widen(torch.einsum("ehgd,enhd->ehgn", torch.unflatten(q, 1, grouped), k)).flatten(1, 2)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if alibi_slopes is not None:
        if blocks.alibi_blocks is None:
            raise ValueError("alibi_slopes needs blocks that were built with alibi=True")
        expect("blocks.alibi_blocks", blocks.alibi_blocks, k.shape[:2], FLOATS, query)
        scores = scores + alibi_slopes.to(scores.dtype)[:, None] * blocks.alibi_blocks[:, None]
    weights, peak = _block_weights(scores, blocks)
    mixed = torch.einsum("ehgn,enhd->ehgd", torch.unflatten(weights.to(q.dtype), 1, grouped), v)
    out, lse = _merge(mixed.flatten(1, 2), weights, peak, blocks, q.dtype)
    return shaped_like(query, out, lse, return_lse)


def flat_mla_attention(
    query: Tensor,
    cache: Tensor,
    blocks: FlatBlocks,
    *,
    scale: float,
    latent_size: int = 512,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mla_attention` for one token a request, `query` [batch, heads, size], from a flat list."""
    check_latent_query(query, cache, latent_size, cache_scale)
    q = _block_queries(query, blocks)
    latent, rope = unpack_rows(cache[blocks.block_list], latent_size, cache_scale, q.dtype)
    weights, peak = _block_weights(latent_scores(q, latent, rope, scale), blocks)
    out, lse = _merge(weights.to(q.dtype) @ latent, weights, peak, blocks, q.dtype)
    return shaped_like(query, out, lse, return_lse)
