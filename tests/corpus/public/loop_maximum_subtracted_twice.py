"""An `int(x.item())` loop that subtracts the maximum by hand and then calls softmax anyway. The
idiom of the reference in Kare0638/paged-attention-decode, without its branches on tensor values."""

import math

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, table, lens):
    batch, heads, dim = q.shape
    _, page, kv_heads, _ = k_cache.shape
    out = torch.empty_like(q)
    for i in range(batch):
        length = int(lens[i].item())
        blocks = table[i, : (length + page - 1) // page].to(device=q.device, dtype=torch.long)
        k, v = (c[blocks].reshape(-1, kv_heads, dim)[:length] for c in (k_cache, v_cache))
        k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
        scores = torch.einsum("hd,shd->hs", q[i], k) * (1.0 / math.sqrt(dim))
        scores = scores - scores.max(dim=-1, keepdim=True).values
        out[i] = torch.einsum("hs,shd->hd", torch.softmax(scores, dim=-1), v)
    return out


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 16, 2, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q, k_cache, torch.randn_like(k_cache), table, torch.tensor(lens, device=device)
