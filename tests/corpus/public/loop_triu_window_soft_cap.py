"""A loop over Python lengths that scales each query slice in place, and builds its causal and
window masks from two `triu`s of one float matrix. The idiom of the flash-attention tests in
vllm-project/vllm, without their trip through NumPy."""

import torch

EXPECT = {"attention": 1}
WINDOW, CAP = 20, 30.0


def fn(q, k_cache, v_cache, table, counts, lens):
    _, page, kv_heads, dim = k_cache.shape
    pieces, first = [], 0
    for i, (count, length) in enumerate(zip(counts, lens, strict=True)):
        rows = q[first : first + count]
        rows *= dim**-0.5
        pages = table[i, : (length + page - 1) // page]
        k, v = (c[pages].view(-1, kv_heads, dim)[:length] for c in (k_cache, v_cache))
        k, v = (torch.repeat_interleave(x, rows.shape[1] // kv_heads, dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", rows, k).float()
        ones = torch.ones(count, length, device=q.device)
        hidden = torch.triu(ones, diagonal=length - count + 1).bool()
        hidden |= torch.triu(ones, diagonal=length - count - WINDOW + 1).bool().logical_not()
        scores = CAP * torch.tanh(scores / CAP)
        scores.masked_fill_(hidden, float("-inf"))
        pieces.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v))
        first += count
    return torch.cat(pieces)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    counts = [5, 2, 9, 3][:batch]
    q = torch.randn(sum(counts), 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 16, 2, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q, k_cache, torch.randn_like(k_cache), table, counts, lens
