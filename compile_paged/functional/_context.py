"""Context parallelism: each rank caches a share of every request's context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.types import Device

from compile_paged.functional._attention import share_of, widen
from compile_paged.functional._checks import FLOATS, INDICES, expect, expect_positive
from compile_paged.functional._mla import ROW_DTYPES, check_rows, unpack_rows

if dist.is_available():  # newer versions of torch rename both, and warn about the old names
    _all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    _reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class ContextChunk(NamedTuple):
    """What one rank sends for a chunk of context, and how to order what it receives."""

    requests: Tensor  # [local rows]: the request of each row sent
    positions: Tensor  # [local rows]: its position in this rank's share; 0 for padding
    row_indices: Tensor  # [context rows]: the gathered rows, by request and then rank, unpadded
    cu_seq_lens: Tensor  # [batch + 1]: where each request starts in `row_indices`
    world_size: int


def _ragged(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For segments of `counts` items laid end to end: each item's segment, and its place there."""
    segment = torch.repeat_interleave(counts)
    return segment, torch.arange(len(segment), device="cpu") - (counts.cumsum(0) - counts)[segment]


def plan_context_chunk(
    rank_lens: Sequence[Sequence[int]] | Tensor,
    rank: int = 0,
    *,
    starts: int | Sequence[int] = 0,
    size: int | None = None,
    device: Device = None,
) -> ContextChunk:
    """Plan, on the host, a chunk of up to `size` tokens from `starts` in every rank's share.

    `rank_lens[i][r]` is how many of request i's tokens rank r holds. An all-gather needs equal
    parts, so every rank pads a request to its longest share. One plan serves all layers.
    """
    lens, first = torch.as_tensor(rank_lens, device="cpu"), torch.tensor(starts, device="cpu")
    expect("rank_lens", lens, ("batch", "ranks"), INDICES)
    batch, ranks = lens.shape
    expect("starts", first, (batch,) if first.ndim else (), INDICES)
    expect_positive(size=size)
    if not 0 <= rank < ranks:
        raise ValueError(f"rank must be one of the {ranks} in rank_lens, not {rank}")
    for name, values in (("rank_lens", lens), ("starts", first)):
        if (values < 0).any():
            raise ValueError(f"{name} must not be negative")

    first = first.expand(batch)
    counts = (lens - first[:, None]).clamp(0, size)
    padded = counts.amax(1)
    requests, place = _ragged(padded)
    positions = torch.where(place < counts[requests, rank], first[requests] + place, 0)
    share, place = _ragged(counts.flatten())
    rows = share % ranks * len(requests) + (padded.cumsum(0) - padded)[share // ranks] + place
    bounds = F.pad(counts.sum(1).cumsum(0), (1, 0))
    requests, positions, rows, bounds = (
        x.to(device=device, dtype=torch.int32) for x in (requests, positions, rows, bounds)
    )
    return ContextChunk(requests, positions, rows, bounds, ranks)


def gather_context(
    cache: Tensor,
    block_table: Tensor,
    chunk: ContextChunk,
    workspace: Tensor,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Every rank's rows of an MLA cache for `chunk`, still compressed, as a view of `workspace`.

    `workspace` is contiguous, of any dtype, and holds at least `world_size + 1` times the bytes
    that a rank sends. A chunk with one rank needs no process group.
    """
    expect("cache", cache, ("blocks", "block_size", "row"), ROW_DTYPES)
    if not isinstance(chunk, ContextChunk):
        raise TypeError(f"chunk must be a ContextChunk, not {type(chunk).__name__}")
    expect("chunk.requests", chunk.requests, ("rows",), INDICES, cache)
    expect("block_table", block_table, (chunk.cu_seq_lens.shape[0] - 1, "width"), INDICES, cache)
    expect("workspace", workspace, None, None, cache)
    ranks, rows, (_, block_size, width) = chunk.world_size, chunk.requests.shape[0], cache.shape
    row_bytes = width * cache.element_size()
    needed, size = (ranks + 1) * rows * row_bytes, workspace.numel() * workspace.element_size()
    if not workspace.is_contiguous():
        raise ValueError(f"workspace must be contiguous, but its strides are {workspace.stride()}")
    if size < needed:
        raise ValueError(f"workspace has {size} bytes, but this chunk needs {needed}")
    if ranks > 1 and dist.get_world_size(group) != ranks:
        raise ValueError(f"group has {dist.get_world_size(group)} ranks, but chunk has {ranks}")

    # Rows travel as bytes, since not every backend's collectives take FP8.
    space = workspace.view(-1).view(torch.uint8)[:needed].view((ranks + 1) * rows, row_bytes)
    local, gathered = space[:rows], space[rows:]
    blocks = block_table[chunk.requests, chunk.positions // block_size]
    local.copy_(cache[blocks, chunk.positions % block_size].view(torch.uint8))
    if ranks == 1:
        return local.view(cache.dtype)
    _all_gather_into(gathered, local, group=group)
    return gathered.view(cache.dtype)


def expand_context(
    gathered: Tensor,
    row_indices: Tensor,
    weight: Tensor,
    *,
    num_heads: int,
    rope_size: int = 64,
    value_size: int = 128,
    cache_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Keys [rows, heads, nope_size + rope_size] and values [rows, heads, value_size].

    `weight` [heads * (nope_size + value_size), latent_size] projects the latents of
    `gathered[row_indices]`, and all heads share the rotary key. Results have `weight`'s dtype.
    """
    expect("weight", weight, ("heads * (nope_size + value_size)", "latent_size"), FLOATS)
    expect_positive(num_heads=num_heads, rope_size=rope_size, value_size=value_size)
    per_head, latent_size = weight.shape[0] // num_heads, weight.shape[1]
    if weight.shape[0] % num_heads or per_head <= value_size:
        raise ValueError(
            f"weight must have {num_heads} * (nope_size + {value_size}) rows, not {len(weight)}"
        )
    check_rows("gathered", gathered, ("rows",), (latent_size, rope_size), cache_scale)
    expect("weight", weight, None, None, gathered)
    expect("row_indices", row_indices, ("rows",), INDICES, gathered)

    latent, rope = unpack_rows(gathered[row_indices], latent_size, cache_scale, weight.dtype)
    projected = torch.unflatten(F.linear(latent, weight), 1, (num_heads, per_head))
    nope, value = torch.split(projected, [per_head - value_size, value_size], dim=-1)
    return torch.cat([nope, rope[:, None].expand(-1, num_heads, -1)], dim=-1), value.contiguous()


def _all_gather(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's `x`, joined on the first axis."""
    gathered = x.new_empty(dist.get_world_size(group) * x.shape[0], *x.shape[1:])
    _all_gather_into(gathered, x.contiguous(), group=group)
    return gathered


def context_parallel_decode(
    attend: Callable[[Tensor], tuple[Tensor, Tensor]],
    query: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    sharded_heads: bool = False,
) -> Tensor:
    """Attention over the whole context, for `query` [batch, heads, size].

    `attend(query)` gives the output and log-sum-exp over this rank's share, which may be empty for
    a request. With `sharded_heads`, the ranks of `group` hold different heads as well as different
    tokens: each passes, and gets back, only its own heads.
    """
    expect("query", query, ("batch", "heads", "size"), FLOATS)
    if sharded_heads:
        query = _all_gather(query.transpose(0, 1), group).transpose(0, 1)
    result = attend(query)
    if isinstance(result, Tensor):
        raise TypeError("attend must return the output and its log-sum-exp: pass return_lse=True")
    out, lse = result
    expect("attend's output", out, (*query.shape[:2], "value_size"), FLOATS)
    expect("attend's log-sum-exp", lse, query.shape[:2], FLOATS)
    lse = widen(lse)
    share = share_of(out, lse, _all_gather(lse[None], group).logsumexp(0))
    if not sharded_heads:
        share = share.contiguous()
        dist.all_reduce(share, group=group)
        return share.to(out.dtype)
    share = share.transpose(0, 1).contiguous()
    own = share.new_empty(share.shape[0] // dist.get_world_size(group), *share.shape[1:])
    _reduce_scatter_into(own, share, group=group)
    return own.transpose(0, 1).to(out.dtype).contiguous()
