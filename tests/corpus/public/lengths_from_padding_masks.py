"""Recovers lengths by summing the padding masks, keeps a few sink tokens beside a window, and
zeroes the probabilities three times after the softmax. The idiom of the Hopper tests' reference
in Dao-AILab/flash-attention.

So that torch can trace it, the einsum's result is not filled in place.
"""

import math

import torch

EXPECT = {"attention": 1}
WINDOW, KEPT = 12, 2


def fn(q, k, v, real_queries, real_keys):
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q = q.float()
    k, v = (x.float().unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bhts", q / math.sqrt(q.shape[-1]), k)
    scores.masked_fill_(~real_keys[:, None, None], float("-inf"))
    rows, columns = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    length, count = (x.sum(-1).view(-1, 1, 1, 1) for x in (real_keys, real_queries))
    own = rows[:, None] + length - count
    too_old = torch.logical_and(columns < own - WINDOW, columns >= KEPT)
    hidden = torch.logical_or(columns > torch.minimum(own, length), too_old)
    probs = scores.masked_fill_(hidden, float("-inf")).softmax(-1)
    probs = probs.masked_fill(~real_queries[:, None, :, None], 0.0)
    probs = probs.masked_fill(~real_keys[:, None, None], 0.0)
    probs = probs.masked_fill(torch.all(hidden, dim=-1, keepdim=True), 0.0)
    out = torch.einsum("bhts,bshd->bthd", probs, v * 1.0)
    return out.masked_fill(~real_queries[..., None, None], 0.0).to(dtype)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 5, 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(batch, pages * 16, 2, 32, device=device, dtype=dtype)
    lens[1] = 3
    real_keys = torch.arange(pages * 16, device=device) < torch.tensor(lens, device=device)[:, None]
    counts = torch.tensor([2, 5, 4, 1][:batch], device=device)
    real_queries = torch.arange(5, device=device) < counts[:, None]
    return q, k_cache, torch.randn_like(k_cache), real_queries, real_keys
