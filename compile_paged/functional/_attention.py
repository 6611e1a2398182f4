"""Attention through a block table, and the merge of partial results."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_paged.functional._batch import arrange
from compile_paged.functional._cache import KVCache, check_cache, read_kv_cache
from compile_paged.functional._checks import FLOATS, expect, expect_positive

ATTENTION_TYPES = ("decoder", "encoder", "encoder_only", "encoder_decoder")
LARGEST_HEAD = 1024


def supported_head_sizes() -> list[int]:
    """The head sizes that `backend="paged"` fuses. Larger ones run, unfused."""
    return list(range(1, LARGEST_HEAD + 1))


def supports_attention_type(attention_type: str) -> bool:
    """Whether `paged_attention` serves vLLM's type of that name.

    A decoder is the default, and every other type is `causal=False`.
    """
    return attention_type in ATTENTION_TYPES


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def exp_below(x: Tensor, top: Tensor) -> Tensor:
    """`exp(x - top)`, which is zero and not NaN where both are -inf."""
    return (x - top.clamp(min=torch.finfo(top.dtype).min)).exp()


def normalise(scores: Tensor, live: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Softmax over the live keys, and its log-sum-exp. With no live key: zeros and -inf."""
    scores = scores.masked_fill(~live, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.to(lse.dtype))
    return exp_below(scores, lse.unsqueeze(-1)), lse


def shaped_like(
    query: Tensor, out: Tensor, lse: Tensor, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    out = out.reshape(*query.shape[:-1], out.shape[-1])
    return (out, lse.reshape(query.shape[:-1])) if return_lse else out


def check_query(query: Tensor, cache: KVCache, **per_head: Tensor | None) -> None:
    check_cache(cache)
    expect("query", query, None, FLOATS, cache.key)
    kv_heads, size = cache.key.shape[2:]
    if query.ndim < 3 or query.shape[-1] != size or query.shape[-2] % kv_heads:
        raise ValueError(
            f"query must have shape [batch, ..., a multiple of {kv_heads} heads, {size}], "
            f"not {list(query.shape)}"
        )
    for name, tensor in per_head.items():
        if tensor is not None:
            expect(name, tensor, (query.shape[-2],), FLOATS, query)


def paged_attention(
    query: Tensor,
    cache: KVCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    alibi_slopes: Tensor | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to each request's first `seq_lens` cached tokens, of which the queries are the last.

    `query` is [batch, heads, size], [batch, new, heads, size], or [tokens, heads, size] packed at
    the offsets `query_starts` [batch + 1]. A query sees keys less than `window` positions away.
    `alibi_slopes` and `sinks` are [heads]. A query that sees no key gives zeros.
    """
    check_query(query, cache, alibi_slopes=alibi_slopes, sinks=sinks)
    expect_positive(window=window, soft_cap=soft_cap)
    q, table, lens, positions = arrange(query, block_table, seq_lens, query_starts)
    k, v = (x.flatten(1, 2) for x in read_kv_cache(cache, table, q.dtype))
    grouped = (k.shape[2], q.shape[2] // k.shape[2])

    scores = torch.einsum("bqhgd,bnhd->bqhgn", torch.unflatten(q, 2, grouped), k).flatten(2, 3)
    scores = widen(scores) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    key = torch.arange(k.shape[1], device=q.device)
    position = positions[:, :, None, None]
    if alibi_slopes is not None:
        distance = position - key if causal else (position - key).abs()
        scores = scores - alibi_slopes.to(scores.dtype)[:, None] * distance
    live = key <= position if causal else key < lens[:, None, None, None]
    if window is not None:
        live = live & (key > position - window)
        if not causal:
            live = live & (key < position + window)

    probs, lse = normalise(scores, live, sinks)
    out = torch.einsum("bqhgn,bnhd->bqhgd", torch.unflatten(probs.to(q.dtype), 2, grouped), v)
    return shaped_like(query, out, lse, return_lse)


def merge_attention(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys, stacked on the first axis.

    `outputs` is [parts, ..., size] and `lses` [parts, ...]. A part whose log-sum-exp is -inf saw
    no key and is ignored, whatever its output holds.
    """
    expect("outputs", outputs, None, FLOATS)
    expect("lses", lses, outputs.shape[:-1], FLOATS, outputs)
    lses = widen(lses)
    lse = lses.logsumexp(0)
    return share_of(outputs, lses, lse).sum(0).to(outputs.dtype), lse


def share_of(out: Tensor, lse: Tensor, total_lse: Tensor) -> Tensor:
    """What one part adds to the merged output."""
    weighted = out * exp_below(lse, total_lse).unsqueeze(-1)
    return weighted.masked_fill(lse.isneginf().unsqueeze(-1), 0)
