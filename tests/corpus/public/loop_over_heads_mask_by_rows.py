"""One request whose table is a Python list: a loop over heads, with a mask cleared a row at a time.
The idiom of the vectorised-gather step in happydog-intj/mini-vllm-tutorial."""

import math

import torch

EXPECT = {"attention": 1, "cache_write": 1}


def fn(q, k, v, k_cache, v_cache, blocks, start):
    queries, heads, dim = q.shape
    page, length = k_cache.shape[1], start + queries
    table = torch.tensor(blocks, device=q.device)
    new = torch.arange(start, length, device=q.device)
    k_cache[table[new // page], new % page] = k
    v_cache[table[new // page], new % page] = v
    every = torch.arange(length, device=q.device)
    k, v = (cache[table[every // page], every % page] for cache in (k_cache, v_cache))
    results = []
    for h in range(heads):
        scores = torch.matmul(q[:, h, :], k[:, h, :].T) / math.sqrt(dim)
        future = torch.ones(queries, length, dtype=torch.bool, device=q.device)
        for row in range(queries):
            future[row, : start + row + 1] = False
        results.append(scores.masked_fill(future, float("-inf")).softmax(-1) @ v[:, h, :])
    return torch.cat(results, dim=-1)


def inputs(size, device, dtype):
    queries, start = ((1, 21), (4, 30), (5, 50))[size]
    q, k, v = (torch.randn(queries, 3, 32, device=device, dtype=dtype) for _ in range(3))
    k_cache = torch.randn(11, 16, 3, 32, device=device, dtype=dtype)
    return q, k, v, k_cache, torch.randn_like(k_cache), torch.randperm(11)[:4].tolist(), start
