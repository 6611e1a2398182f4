"""Multi-head latent attention. A cache row is the latent, then the rotary key.

The cache's dtype gives its format. A float type holds the row as it is, or divided by
`cache_scale`, which FP8 requires. uint8 holds `fp8_ds_mla` rows: the latent in FP8, a float32 scale
for each 128 of its values, then the rotary key in bfloat16.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.types import Device

from compile_paged.functional._attention import normalise, shaped_like, widen
from compile_paged.functional._batch import arrange, check_layout, packed_requests
from compile_paged.functional._checks import FLOATS, FP8, INDICES, expect, expect_positive
from compile_paged.functional._write import as_bytes, destinations, narrow, quantise, scale_groups

ROW_DTYPES = (*FLOATS, *FP8, torch.uint8)
PAGED = ("blocks", "block_size")


def row_width(latent_size: int, rope_size: int, dtype: torch.dtype) -> int:
    if dtype != torch.uint8:
        return latent_size + rope_size
    if rope_size % 2:
        raise ValueError(f"rope_size must be even in a packed row, not {rope_size}")
    return latent_size + 4 * scale_groups("latent_size", latent_size) + 2 * rope_size


def check_rows(
    name: str,
    rows: Tensor,
    leading: tuple[str, ...],
    sizes: tuple[int, int],
    cache_scale: Tensor | None,
) -> None:
    """Refuse `rows` unless they hold a latent and a rotary key of these `sizes`."""
    expect(name, rows, None, ROW_DTYPES)
    expect(name, rows, (*leading, row_width(*sizes, rows.dtype)), None)
    if cache_scale is None and rows.dtype not in FP8:
        return
    if rows.dtype == torch.uint8:
        raise ValueError(f"cache_scale must be None: the packed rows of {name} hold their scales")
    expect("cache_scale", cache_scale, None, FLOATS, rows)
    if cache_scale is not None and cache_scale.shape not in ((), (1,)):
        raise ValueError(f"cache_scale must have shape [] or [1], not {list(cache_scale.shape)}")


def check_latent_query(
    query: Tensor, cache: Tensor, latent_size: int, cache_scale: Tensor | None
) -> None:
    expect("query", query, None, FLOATS)
    if query.ndim < 3 or not 0 < latent_size < query.shape[-1]:
        raise ValueError(
            f"query must have shape [batch, ..., heads, latent_size + rope_size], with "
            f"latent_size {latent_size}, not {list(query.shape)}"
        )
    check_rows("cache", cache, PAGED, (latent_size, query.shape[-1] - latent_size), cache_scale)
    expect("query", query, None, None, cache)


def unpack_rows(
    rows: Tensor, latent_size: int, cache_scale: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The latent and the rotary key of cache rows, dequantised to `dtype`."""
    if rows.dtype != torch.uint8:
        rows = (rows if cache_scale is None else rows.float() * cache_scale).to(dtype)
        return rows[..., :latent_size], rows[..., latent_size:]
    groups = scale_groups("latent_size", latent_size)
    rope_start = latent_size + 4 * groups
    values = torch.unflatten(
        rows[..., :latent_size].view(torch.float8_e4m3fn).float(), -1, (groups, -1)
    )
    scales = rows[..., latent_size:rope_start].view(torch.float32)
    latent = (values * scales.unsqueeze(-1)).flatten(-2)
    return latent.to(dtype), rows[..., rope_start:].view(torch.bfloat16).to(dtype)


def latent_scores(query: Tensor, latent: Tensor, rope: Tensor, scale: float) -> Tensor:
    """[batch, rows, keys], from queries [batch, rows, size] and keys [batch, keys, size]."""
    size = latent.shape[-1]
    return (widen(query[..., :size] @ latent.mT) + widen(query[..., size:] @ rope.mT)) * scale


def allocate_mla_cache(
    num_blocks: int,
    block_size: int,
    latent_size: int = 512,
    rope_size: int = 64,
    *,
    dtype: torch.dtype,
    device: Device = None,
) -> Tensor:
    """An empty cache [blocks, block_size, row]. `torch.uint8` gives `fp8_ds_mla` rows."""
    expect_positive(
        num_blocks=num_blocks, block_size=block_size, latent_size=latent_size, rope_size=rope_size
    )
    if dtype not in ROW_DTYPES:
        raise TypeError(f"dtype must be a float type or uint8, not {dtype}")
    width = row_width(latent_size, rope_size, dtype)
    return torch.zeros(num_blocks, block_size, width, dtype=dtype, device=device)


def write_mla_cache(
    cache: Tensor, latent: Tensor, rope: Tensor, slots: Tensor, *, cache_scale: Tensor | None = None
) -> None:
    """Store `latent` and `rope` [tokens, size] at `slots`. Negative slots change nothing."""
    expect("cache", cache, None, ROW_DTYPES)
    expect("latent", latent, ("tokens", "latent_size"), FLOATS, cache)
    expect("rope", rope, (latent.shape[0], "rope_size"), FLOATS, cache)
    check_rows("cache", cache, PAGED, (latent.shape[1], rope.shape[1]), cache_scale)
    to = destinations(slots, latent.shape[0], cache)
    latent, rope = latent[to.source], rope[to.source]
    if cache.dtype == torch.uint8:
        groups = scale_groups("latent_size", latent.shape[1])
        values, scales = quantise(torch.unflatten(latent, 1, (groups, -1)), torch.float8_e4m3fn)
        parts = [as_bytes(x) for x in (values.flatten(1), scales, rope.bfloat16())]
        to.store(cache, torch.cat(parts, dim=1))
        return
    rows = torch.cat([latent, rope], dim=1)
    if cache_scale is not None:
        rows = narrow(rows.float() / cache_scale, cache.dtype)
    to.store(cache, rows.to(cache.dtype))


def _attend(
    q: Tensor,
    rows: Tensor,
    live: Tensor,
    scale: float,
    latent_size: int,
    cache_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`q` is [batch, new, heads, size], `rows` [batch, keys, row] and `live` [batch, new, keys]."""
    latent, rope = unpack_rows(rows, latent_size, cache_scale, q.dtype)
    scores = torch.unflatten(latent_scores(q.flatten(1, 2), latent, rope, scale), 1, q.shape[1:3])
    probs, lse = normalise(scores, live.unsqueeze(2))
    return probs.to(q.dtype).flatten(1, 2) @ latent, lse


def mla_attention(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    latent_size: int = 512,
    query_starts: Tensor | None = None,
    causal: bool = True,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Absorbed MLA: whole rows are the keys, and their latents the values.

    `query` is laid out as for `paged_attention`, its last axis being the latent part and then the
    rotary part. `scale` has no default, as it follows the head size before absorption.
    """
    check_latent_query(query, cache, latent_size, cache_scale)
    q, table, lens, positions = arrange(query, block_table, seq_lens, query_starts)
    rows = cache[table].flatten(1, 2)
    key = torch.arange(rows.shape[1], device=q.device)
    live = key <= positions[:, :, None] if causal else key < lens[:, None, None]
    return shaped_like(query, *_attend(q, rows, live, scale, latent_size, cache_scale), return_lse)


def sparse_mla_attention(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent_size: int = 512,
    query_starts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`mla_attention` over only the positions that `indices` [tokens, k] lists, padded with -1."""
    check_latent_query(query, cache, latent_size, cache_scale)
    check_layout(query, block_table, query_starts)
    q = query.flatten(0, -3)
    expect("indices", indices, (q.shape[0], "k"), INDICES, query)
    if query_starts is not None:
        request = packed_requests(query_starts, q.shape[0], block_table)
    else:
        new = query.shape[1] if query.ndim == 4 else 1
        request = torch.arange(q.shape[0], device=q.device) // new
    position, block_size = indices.clamp(min=0), cache.shape[1]
    rows = cache[block_table[request[:, None], position // block_size], position % block_size]
    out, lse = _attend(q[:, None], rows, indices[:, None] >= 0, scale, latent_size, cache_scale)
    return shaped_like(query, out, lse, return_lse)
