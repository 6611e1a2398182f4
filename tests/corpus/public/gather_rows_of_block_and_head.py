"""Views the cache as one row for each block and head, and gathers by `block * heads + head`. The
idiom of the block cache manager in aws-neuron/neuronx-distributed-inference, followed here by a
plain masked attention."""

import torch

EXPECT = {"attention": 1}


def fetch(cache, table):
    blocks, heads, page, dim = cache.shape
    head = torch.arange(heads, device=cache.device).reshape(1, -1, 1)
    rows = (head + table.reshape(table.shape[0], 1, -1) * heads).reshape(-1)
    return cache.reshape(blocks * heads, page * dim)[rows].reshape(table.shape[0], heads, -1, dim)


def fn(q, k_cache, v_cache, table, seen):
    scores = torch.matmul(q, fetch(k_cache, table).transpose(2, 3)) / q.shape[-1] ** 0.5
    scores = torch.where(seen, scores, torch.finfo(scores.dtype).min)
    return torch.matmul(scores.softmax(-1, dtype=torch.float32).to(q.dtype), fetch(v_cache, table))


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 6, 1, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 6, 16, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    seen = torch.arange(pages * 16, device=device) < torch.tensor(lens, device=device).view(
        -1, 1, 1, 1
    )
    return q, k_cache, torch.randn_like(k_cache), table, seen
