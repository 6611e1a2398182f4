"""Each KV head has pages of its own in one pool, and they are copied one by one into zeros. The
idiom of the slow reference beside a public Triton decode kernel, with Python lengths.

So that torch can trace it, the block is read by `.item()` and is a subscript of its own.
"""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, pool, table, lens, mask):
    kv_heads, page = table.shape[2], pool.shape[1]
    k, v = (q.new_zeros(len(q), kv_heads, max(lens), q.shape[-1]) for _ in range(2))
    for i, length in enumerate(lens):
        for h in range(kv_heads):
            for start in range(0, length, page):
                stop = min(length, start + page)
                for side, dense in enumerate((k, v)):
                    block = table[side, i, h, start // page].item()
                    dense[i, h, start:stop] = pool[block][: stop - start]
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)


def inputs(size, device, dtype):
    lens = ([40, 19], [9, 48, 35], [30, 17, 5])[size]
    batch = len(lens)
    q = torch.randn(batch, 4, 1, 32, device=device, dtype=dtype)
    pool = torch.randn(41, 16, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * 12].view(2, batch, 2, 3).int()
    mask = torch.arange(max(lens), device=device) < torch.tensor(lens, device=device)[:, None]
    return q, pool, table, lens, mask[:, None, None]
