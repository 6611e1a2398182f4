"""A loop that counts pages by `math.ceil`, gathers by `index_select` and fills with the dtype's
least value. The idiom of the paged attention in gkienpham-cmd/mini-vllm.

So that torch can trace it, the lengths are Python integers.
"""

import math

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True


def fetch(cache, blocks, length, group):
    x = cache.index_select(0, blocks).reshape(-1, *cache.shape[2:])[:length]
    x = x.permute(1, 0, 2)[None, :, None].expand(-1, -1, group, -1, -1)
    return x.reshape(1, cache.shape[2] * group, length, cache.shape[3])


def fn(q, k_cache, v_cache, table, lens, starts):
    batch, heads, queries, dim = q.shape
    results = []
    for i in range(batch):
        length, start = int(lens[i]), int(starts[i])
        blocks = table[i, : math.ceil(length / k_cache.shape[1])]
        k, v = (fetch(c, blocks, length, heads // c.shape[2]) for c in (k_cache, v_cache))
        scores = torch.matmul(q[i : i + 1], k.transpose(-2, -1)) * dim**-0.5
        rows = torch.arange(start, start + queries, device=q.device)
        future = torch.arange(length, device=q.device)[None, :] > rows[:, None]
        scores = scores.masked_fill(future[None, None], torch.finfo(scores.dtype).min)
        results.append(torch.matmul(scores.softmax(-1, dtype=torch.float32).to(q.dtype), v))
    return torch.cat(results)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 8, 4, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 16, 2, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    starts = torch.tensor(lens, device=device) - 4
    return q, k_cache, torch.randn_like(k_cache), table, lens, starts
