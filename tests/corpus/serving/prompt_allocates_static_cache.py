"""The prompt's step allocates a static cache, fills its first rows, attends over it and returns
it."""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1, "cache_write": 1}
FULLGRAPH = True
CAPACITY = 48


def fn(q, k, v, real):
    batch, heads, count, dim = k.shape
    places = torch.arange(count, device=q.device)
    caches = [k.new_zeros(batch, heads, CAPACITY, dim) for _ in "kv"]
    for cache, fresh in zip(caches, (k, v), strict=True):
        cache.index_copy_(2, places, fresh)
    seen = torch.arange(CAPACITY, device=q.device) <= places[:, None]
    seen = seen & F.pad(real, (0, CAPACITY - count))[:, None, None]
    return F.scaled_dot_product_attention(q, *caches, attn_mask=seen, enable_gqa=True), caches


def inputs(size, device, dtype):
    batch, count = ((2, 5), (3, 9), (3, 20))[size]
    fresh = [torch.randn(batch, n, count, 32, device=device, dtype=dtype) for n in (4, 2, 2)]
    return *fresh, torch.arange(count, device=device) >= torch.arange(batch, device=device)[:, None]
