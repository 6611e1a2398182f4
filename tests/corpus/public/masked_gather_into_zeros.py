"""Sizes the context by the longest request, and copies only live tokens of a -1-padded table into
zeros by boolean subscripts. The idiom of the page attention in jianzhnie/mini-vllm, without its
branches on tensor values.

So that torch can trace it, the longest length is declared to be above 1.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, table, lens):
    batch, heads, dim = q.shape
    _, page, kv_heads, _ = k_cache.shape
    longest = int(lens.max().item())
    torch._check(longest > 1)
    columns = torch.arange(longest, device=q.device).unsqueeze(0)
    live = columns < lens.unsqueeze(1)
    blocks = table.gather(1, (columns // page).clamp(0, table.size(1) - 1).expand(batch, -1))
    held = live & (blocks >= 0)
    place, operands = (blocks[held], (columns % page).expand(batch, -1)[held]), []
    for cache in (k_cache, v_cache):
        dense = q.new_zeros(batch, longest, kv_heads, dim)
        dense[held] = cache[place]
        operands.append(dense.repeat_interleave(heads // kv_heads, dim=2).permute(0, 2, 1, 3))
    return F.scaled_dot_product_attention(q.unsqueeze(2), *operands, live[:, None, None]).squeeze(2)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 16, 2, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    lens = torch.tensor(lens, device=device)
    table[torch.arange(pages, device=device) * 16 >= lens[:, None]] = -1
    return q, k_cache, torch.randn_like(k_cache), table, lens
