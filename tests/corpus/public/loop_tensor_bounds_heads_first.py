"""A loop whose slice bounds and `triu` diagonal are 0-d tensors, over pages stored heads first. The
idiom of the kernel-free multi-query paged attention in pytorch/xla.

So that torch can trace it, lengths are Python integers and the count is read by `.item()`.
"""

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, table, lens, counts):
    batch, queries, heads, dim = q.shape
    kv_heads, _, page, _ = k_cache.shape
    results = []
    for i in range(batch):
        length = lens[i]
        used = (length + page - 1) // page
        pages = table[i, :used]
        k, v = (c[:, pages].permute(1, 2, 0, 3) for c in (k_cache, v_cache))
        k, v = (x.reshape(used * page, kv_heads, dim)[:length] for x in (k, v))
        k, v = (torch.repeat_interleave(x, heads // kv_heads, dim=1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[i], k).float()
        ones = torch.ones(queries, length, device=q.device)
        scores.masked_fill_(
            torch.triu(ones, diagonal=length - counts[i].item() + 1).bool(), -torch.inf
        )
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v))
    return torch.stack(results)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 4, 8, 32, device=device, dtype=dtype) / 6
    k_cache = torch.randn(2, 41, 16, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    counts = torch.randint(1, 5, (batch,), device=device)
    return q, k_cache, torch.randn_like(k_cache), table, lens, counts
