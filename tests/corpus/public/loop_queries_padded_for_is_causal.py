"""An extend loop that pads each request's queries to its full length, so that `is_causal` lines up,
and drops the padding's results. The idiom of the torch-native backend in sgl-project/sglang,
with Python lengths.

So that torch can trace it, the row is read by `.item()` and is a subscript of its own.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, k_cache, v_cache, token_table, requests, counts, lens):
    out, first = torch.empty_like(q), 0
    q = q.movedim(0, 1)
    for i, (count, length) in enumerate(zip(counts, lens, strict=True)):
        padded = q.new_empty(q.shape[0], length, q.shape[2])
        padded[:, length - count :] = q[:, first : first + count]
        slots = token_table[requests[i].item()][:length]
        k, v = (cache[slots].movedim(0, 1).unsqueeze(0) for cache in (k_cache, v_cache))
        full = F.scaled_dot_product_attention(padded[None], k, v, enable_gqa=True, is_causal=True)
        out[first : first + count] = full.squeeze(0).movedim(1, 0)[length - count :]
        first += count
    return out


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    counts = [5, 2, 9, 3][:batch]
    q = torch.randn(sum(counts), 8, 32, device=device, dtype=dtype)
    k_cache = torch.randn(700, 2, 32, device=device, dtype=dtype)
    token_table = torch.randperm(700, device=device)[: 6 * pages * 16].view(6, -1).int()
    requests = torch.randperm(6, device=device)[:batch].clone()
    return q, k_cache, torch.randn_like(k_cache), token_table, requests, counts, lens
