"""Sparse MLA that repairs its indices and masks its scores by boolean assignment, merges a sink by
a log-sum-exp over a stack, and turns an empty row's -inf into +inf so that it gives zeros. The
idiom of the sparse prefill reference in deepseek-ai/FlashMLA."""

import torch

EXPECT = {"attention": 1}
RANK = 48


def fn(q, rows, chosen, counts, sinks):
    tokens, heads, dim = q.shape
    chosen = chosen.clone()
    chosen[torch.arange(chosen.shape[1], device=q.device)[None] >= counts[:, None]] = -1
    unused = (chosen < 0) | (chosen >= rows.shape[0])
    chosen[unused] = 0
    kv = rows.index_select(0, chosen.flatten()).reshape(tokens, -1, dim).float()
    scores = q.float() @ kv.transpose(1, 2)
    scores *= dim**-0.5
    scores[unused.unsqueeze(1).broadcast_to(scores.shape)] = float("-inf")
    lse, peak = torch.logsumexp(scores, dim=-1), scores.max(dim=-1).values
    total = torch.logsumexp(torch.stack([lse, sinks.broadcast_to(tokens, heads)]), dim=0)
    total[total == float("-inf")] = float("inf")
    out = torch.exp(scores - total.unsqueeze(-1)) @ kv[..., :RANK]
    lse[lse == float("-inf")] = float("inf")
    return out.to(q.dtype), peak, lse


def inputs(size, device, dtype):
    tokens, keys = ((3, 50), (5, 77), (9, 130))[size]
    q = torch.randn(tokens, 8, 64, device=device, dtype=dtype)
    rows = torch.randn(keys, 1, 64, device=device, dtype=dtype)
    chosen = torch.randint(-1, keys + 9, (tokens, 24), device=device, dtype=torch.int32)
    counts = torch.randint(1, 25, (tokens,), device=device)
    counts[1] = 0
    return q, rows, chosen, counts, torch.randn(8, device=device)
