"""One request's online softmax written out over a Python list of blocks, with a guard for a block
that is masked throughout. The idiom of the paged attention in Zhang-Wen-chao/mini-vllm."""

import torch

EXPECT = {"attention": 1}


def fn(q, pool, blocks, length):
    queries, heads, dim = q.shape
    page = pool.shape[3]
    peak = q.new_full((queries, heads, 1), float("-inf"))
    total, mixed = torch.zeros_like(peak), torch.zeros_like(q)
    rows = torch.arange(length - queries, length, device=q.device)[:, None, None]
    head = torch.arange(heads, device=q.device) // (heads // pool.shape[4])
    for start in range(0, length, page):
        end = min(start + page, length)
        k, v = (pool[side, 1, blocks[start // page]][: end - start][:, head] for side in (0, 1))
        scores = torch.einsum("qhd,shd->qhs", q, k) * dim**-0.5
        scores = scores.masked_fill(rows < torch.arange(start, end, device=q.device), -torch.inf)
        top = scores.max(dim=-1, keepdim=True).values
        shift = torch.where(top == -torch.inf, torch.zeros_like(top), torch.maximum(peak, top))
        carried, weights = torch.exp(peak - shift), torch.exp(scores - shift)
        mixed = mixed * carried + torch.einsum("qhs,shd->qhd", weights, v)
        total = total * carried + weights.sum(dim=-1, keepdim=True)
        peak = shift
    return mixed / total


def inputs(size, device, dtype):
    queries, length = ((1, 21), (5, 35), (7, 60))[size]
    q = torch.randn(queries, 8, 32, device=device, dtype=dtype)
    pool = torch.randn(2, 2, 11, 16, 4, 32, device=device, dtype=dtype)
    return q, pool, torch.randperm(11)[:4].tolist(), length
