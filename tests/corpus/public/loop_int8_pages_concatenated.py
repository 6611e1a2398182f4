"""Dequantises int8 pages one by one, cuts the last short and concatenates them; the window is a
slice assignment. The idiom of the reference attention in K-RAMYA05/mini-vLLM, with Python
lengths.

So that torch can trace it, the block is a subscript of its own.
"""

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True
WINDOW = 20


def fetch(cache, scales, blocks, length):
    page, pieces = cache.shape[2], []
    for j, block in enumerate(blocks):
        used = page if j < len(blocks) - 1 else length - j * page
        scale = scales[block][:, :used].to(torch.float32).unsqueeze(-1)
        pieces.append((cache[block][:, :used, :].to(torch.float32) * scale).to(scales.dtype))
    return torch.cat(pieces, dim=1).repeat_interleave(4, dim=0)


def fn(q, k_cache, v_cache, k_scales, v_scales, table, lens):
    out, page = torch.empty_like(q), k_cache.shape[2]
    for i, length in enumerate(lens):
        blocks = table[i, : (length + page - 1) // page].tolist()
        k, v = fetch(k_cache, k_scales, blocks, length), fetch(v_cache, v_scales, blocks, length)
        scores = torch.einsum("hd,hkd->hk", q[i], k).to(torch.float32) * 0.18
        if length > WINDOW:
            scores[:, : length - WINDOW] = float("-inf")
        out[i] = torch.einsum("hk,hkd->hd", scores.softmax(-1).to(v.dtype), v)
    return out


def inputs(size, device, dtype):
    lens = ([20, 9], [35, 18], [5, 40, 19])[size]
    batch, pages = len(lens), 3
    q = torch.randn(batch, 8, 32, device=device, dtype=dtype)
    caches = (torch.randint(-127, 128, (41, 2, 16, 32), device=device).char() for _ in range(2))
    scales = (torch.rand(41, 2, 16, device=device, dtype=dtype) / 64 for _ in range(2))
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q, *caches, *scales, table, lens
