"""Sparse MLA over two caches joined along the keys, with NaN rows zeroed by `x != x`, weights as
`exp(s - lse)` and a sink as a sigmoid on the result. The idiom of the sparse decoding reference in
deepseek-ai/FlashMLA."""

import torch

EXPECT = {"attention": 1}
RANK = 48


def fetch(cache, chosen):
    rows = cache.view(-1, cache.shape[-1]).index_select(0, torch.clamp_min(chosen, 0).view(-1))
    return rows.view(*chosen.shape, -1), chosen == -1


def fn(q, cache, chosen, extra_cache, extra_chosen, sinks):
    batch, queries, heads, dim = q.shape
    parts = zip(fetch(cache, chosen), fetch(extra_cache, extra_chosen), strict=True)
    kv, unused = (torch.cat(pair, dim=2) for pair in parts)
    kv = kv.view(batch * queries, -1, dim).float()
    kv[kv != kv] = 0.0
    scores = q.float().view(-1, heads, dim) @ kv.transpose(-1, -2)
    scores *= dim**-0.5
    scores[unused.view(batch * queries, 1, -1).broadcast_to(scores.shape)] = float("-inf")
    lse = scores.logsumexp(dim=-1)
    out = (torch.exp(scores - lse.unsqueeze(-1)) @ kv[..., :RANK]).view(batch, queries, heads, -1)
    lse = lse.view(batch, queries, heads)
    out *= (1.0 / (1.0 + torch.exp(sinks - lse))).unsqueeze(-1)
    empty = lse == float("-inf")
    out[empty.unsqueeze(-1).broadcast_to(out.shape)] = 0.0
    lse[empty] = float("inf")
    return out.to(q.dtype), lse.transpose(1, 2)


def inputs(size, device, dtype):
    batch = (3, 4, 6)[size]
    q = torch.randn(batch, 2, 8, 64, device=device, dtype=dtype)
    cache, extra_cache = (torch.randn(n, 16, 1, 64, device=device, dtype=dtype) for n in (9, 5))
    cache[0, 0] = torch.nan
    chosen, extra = (torch.randint(-9, 80, (batch, 2, n), device=device) for n in (24, 10))
    chosen[1, 0] = extra[1, 0] = -1
    sinks = torch.randn(8, device=device)
    return q, cache, chosen.clamp(min=-1).int(), extra_cache, extra.clamp(min=-1).int(), sinks
