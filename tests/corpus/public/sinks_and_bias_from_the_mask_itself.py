"""Hand-written softmax with sinks over a dense cache; the bias is the boolean mask cast to float
and filled where it holds. The idiom of the attention reference in openai/gpt-oss."""

import torch

EXPECT = {"attention": 1}
WINDOW = 14


def fn(q, k, v, sinks, start):
    _, queries, kv_heads, group, _ = q.shape
    columns = torch.arange(k.shape[1], device=q.device)[None, :]
    rows = (torch.arange(queries, device=q.device) + start)[:, None]
    future = columns > rows
    bias = future.float().masked_fill(future, float("-inf"))
    bias.masked_fill_(columns < rows - WINDOW + 1, float("-inf"))
    scores = torch.einsum("bqhgd,bkhgd->bhgqk", q.float(), k.unsqueeze(3).float()) * 0.125 + bias
    sinks = sinks.view(1, kv_heads, group, 1, 1).float()
    peak = torch.maximum(sinks, torch.max(scores, dim=-1, keepdim=True).values)
    weights = torch.exp(scores - peak)
    probs = weights / (weights.sum(dim=-1, keepdim=True) + torch.exp(sinks - peak))
    out = torch.einsum("bhgqk,bkhgd->bqhgd", probs, v.unsqueeze(3).float())
    return out.flatten(2).to(q.dtype)


def inputs(size, device, dtype):
    batch, queries, start = ((2, 1, 17), (3, 5, 40), (5, 19, 0))[size]
    q = torch.randn(batch, queries, 2, 4, 32, device=device, dtype=dtype)
    k_cache = torch.randn(batch, 72, 2, 32, device=device, dtype=dtype)
    start = torch.tensor([start], device=device, dtype=torch.int32)
    return q, k_cache, torch.randn_like(k_cache), torch.randn(8, device=device, dtype=dtype), start
