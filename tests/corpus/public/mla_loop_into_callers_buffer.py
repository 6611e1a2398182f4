"""Gathers a request's whole row of the table, cuts it by a 0-d tensor, and runs 3-d SDPA into the
caller's buffer. The idiom of the CPU MLA decode test in vllm-project/vllm."""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(out, q, cache, table, lens):
    batch, heads, rank = out.shape
    dim = q.shape[2]
    for i in range(batch):
        k = cache[table[i]].view(1, -1, dim)[:, : lens[i]]
        row = q[i].view(heads, 1, dim)
        mixed = F.scaled_dot_product_attention(row, k, k[..., :rank], scale=0.125, enable_gqa=True)
        out[i] = mixed.view(heads, rank)
    return out


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 8, 64, device=device, dtype=dtype)
    cache = torch.randn(41, 16, 64, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q.new_zeros(batch, 8, 48), q, cache, table, torch.tensor(lens, device=device)
