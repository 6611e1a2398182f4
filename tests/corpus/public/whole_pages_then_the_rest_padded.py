"""Writes each request's token in a loop, joins its whole pages to the used part of its last one,
pads, and stacks the batch. The idiom of the plain paged attention in hpcaitech/ColossalAI, with
Python lengths.

So that torch can trace it, the block is read by `.item()` and is a subscript of its own.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1, "cache_write": 1}
FULLGRAPH = True


def fn(q, k, v, k_cache, v_cache, table, lens):
    _, kv_heads, dim, page = k_cache.shape
    longest, operands = max(lens), []
    for cache, new in ((k_cache, k), (v_cache, v)):
        for i, length in enumerate(lens):
            cache[table[i][(length - 1) // page].item()][:, :, (length - 1) % page] = new[i]
    for cache in (k_cache, v_cache):
        requests = []
        for i, length in enumerate(lens):
            whole, last = (length - 1) // page, (length - 1) % page
            block = table[i][whole].item()
            head = cache[table[i][:whole]].permute(0, 3, 1, 2).reshape(-1, kv_heads, dim)
            rows = torch.cat([head, cache[block][:, :, : last + 1].permute(2, 0, 1)])
            requests.append(F.pad(rows, (0, 0, 0, 0, 0, longest - length)))
        stacked = torch.stack(requests).transpose(1, 2)
        operands.append(stacked[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2))
    scores = q @ operands[0].mT / dim**0.5
    padding = torch.arange(longest, device=q.device) >= torch.tensor(lens, device=q.device)[:, None]
    scores += padding[:, None, None] * torch.finfo(q.dtype).min
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ operands[1]


def inputs(size, device, dtype):
    lens = ([40, 19], [9, 48, 35], [17, 30, 5, 44])[size]
    batch = len(lens)
    q = torch.randn(batch, 4, 1, 32, device=device, dtype=dtype)
    k, v = (torch.randn(batch, 2, 32, device=device, dtype=dtype) for _ in range(2))
    k_cache = torch.randn(41, 2, 32, 16, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * 3].view(batch, 3).int()
    return q, k, v, k_cache, torch.randn_like(k_cache), table, lens
