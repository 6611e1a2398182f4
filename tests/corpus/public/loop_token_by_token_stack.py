"""Collects a left-padded request's keys one token at a time and stacks them; the mask's last
columns are overwritten by their own `tril`. The idiom of the Spyre paged attention in
foundation-model-stack/foundation-model-stack, with Python lengths.

So that torch can trace it, the block is a subscript of its own.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, table, starts, lens):
    out, page, queries = torch.zeros_like(q), k_cache.shape[1], q.shape[1]
    for i, blocks in enumerate(table.tolist()):
        places = [(blocks[n // page], n % page) for n in range(starts[i], lens[i])]
        k, v = (torch.stack([c[b][n, :, :] for b, n in places]) for c in (k_cache, v_cache))
        k, v = (torch.repeat_interleave(x, q.shape[2] // x.shape[1], dim=1) for x in (k, v))
        seen = torch.ones(1, 1, queries, len(places), dtype=torch.bool, device=q.device)
        seen[..., -queries:] = torch.tril(seen[..., -queries:])
        bias = torch.where(seen.logical_not(), -torch.inf, 0.0).to(q.dtype)
        operands = (x.transpose(0, 1).unsqueeze(0) for x in (q[i], k, v))
        out[i] = F.scaled_dot_product_attention(*operands, attn_mask=bias)[0].transpose(0, 1)
    return out


def inputs(size, device, dtype):
    starts, lens = (([0, 3], [6, 8]), ([2, 0], [11, 5]), ([5, 0, 1], [12, 7, 4]))[size]
    batch, pages = len(lens), 3
    q = torch.randn(batch, 2, 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(41, 4, 2, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q, k_cache, torch.randn_like(k_cache), table, starts, lens
