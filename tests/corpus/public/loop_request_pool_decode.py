"""A decode loop through two look-ups, request to row and row to tokens, sliced by a 0-d tensor. The
idiom of the torch-native backend in sgl-project/sglang.

So that torch can trace it, the row is read by `.item()` and is a subscript of its own, and the
length is declared to be above 1.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, token_table, requests, lens):
    out = torch.empty_like(q)
    q = q.movedim(0, 1)
    for i in range(lens.shape[0]):
        slots = token_table[requests[i].item()][: lens[i]]
        torch._check(slots.shape[0] > 1)
        k, v = (cache[slots].movedim(0, 1).unsqueeze(0) for cache in (k_cache, v_cache))
        row = F.scaled_dot_product_attention(
            q[:, i : i + 1].unsqueeze(0), k, v, enable_gqa=True, scale=0.2
        )
        out[i : i + 1] = row.squeeze(0).movedim(1, 0)
    return out


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(700, 2, 32, device=device, dtype=dtype)
    token_table = torch.randperm(700, device=device)[: 6 * pages * 16].view(6, -1).int()
    requests = torch.randperm(6, device=device)[:batch].clone()
    return (
        q,
        k_cache,
        torch.randn_like(k_cache),
        token_table,
        requests,
        torch.tensor(lens, device=device),
    )
