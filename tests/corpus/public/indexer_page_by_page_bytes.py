"""Dequantises a whole byte cache, whose rows end in their scale, then fills the logits a page at a
time. The idiom of the ROCm indexer fallback in vllm-project/vllm, with Python lengths.

So that torch can trace it, the block is read by `.item()` and not used as a 0-d subscript.
"""

import torch

EXPECT = {"indexer": 1}
FULLGRAPH = True
WIDTH, FP8 = 64, torch.float8_e4m3fn


def fn(q, packed, weights, table, lens):
    batch, queries, _, dim = q.shape
    cache = packed[..., :dim].view(FP8).float() * packed[..., dim:].contiguous().view(torch.float)
    page, q = cache.shape[1], q.float()
    logits = torch.full((batch * queries, WIDTH), float("-inf"), device=q.device)
    for i, length in enumerate(lens):
        rows = slice(i * queries, (i + 1) * queries)
        positions = torch.arange(length - queries, length, device=q.device)[:, None]
        for j in range(-(length // -page)):
            columns = torch.arange(j * page, (j + 1) * page, device=q.device)[None, :]
            per_head = q[i].transpose(0, 1) @ cache[table[i][j].item()].permute(1, 2, 0)
            seen = (columns < length) & (columns <= positions)
            per_head = torch.where(seen[None], per_head, float("-inf")).relu()
            total = (per_head * weights[rows].transpose(0, 1).contiguous()[..., None]).sum(0)
            total = torch.where(columns <= positions, total, float("-inf"))
            logits[rows, j * page : (j + 1) * page] = total
    return logits


def inputs(size, device, dtype):
    lens = ([20, 9], [33, 16], [5, 40, 17])[size]
    batch, pages = len(lens), 3
    q = torch.randn(batch, 2, 8, 32, device=device).to(FP8)
    keys = torch.randn(41, 16, 1, 32, device=device).to(FP8).view(torch.uint8)
    scales = torch.rand(41, 16, 1, 1, device=device).view(torch.uint8)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    weights = torch.randn(batch * 2, 8, device=device)
    return q, torch.cat([keys, scales], dim=-1), weights, table, lens
