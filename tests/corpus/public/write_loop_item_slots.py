"""Nested loops that read each slot with `.item()` and store one token. The idiom of the Spyre paged
store in foundation-model-stack/foundation-model-stack, in place.

So that torch can trace it, block and offset are separate subscripts.
"""

import torch

EXPECT = {"cache_write": 1}
FULLGRAPH = True


def fn(k, v, k_cache, v_cache, slots):
    page = k_cache.shape[1]
    for i, request in enumerate(slots):
        for j, slot in enumerate(request):
            block, offset = slot.item() // page, slot.item() % page
            k_cache[block][offset] = k[i, j, :, :]
            v_cache[block][offset] = v[i, j, :, :]


def inputs(size, device, dtype):
    batch, tokens = ((2, 1), (3, 2), (2, 4))[size]
    k = torch.randn(batch, tokens, 2, 32, device=device, dtype=dtype)
    k_cache = torch.randn(9, 16, 2, 32, device=device, dtype=dtype)
    slots = torch.randperm(9 * 16, device=device)[: batch * tokens].view(batch, tokens).clone()
    return k, torch.randn_like(k), k_cache, torch.randn_like(k_cache), slots
