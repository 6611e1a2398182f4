"""One pool for K, V and every layer, written by mixed integer and tensor subscripts; heads are
repeated by an index, and the mask is a float input. The idiom of the captured Llama decode step in
Zhang-Wen-chao/mini-vllm."""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 2, "cache_write": 2}


def fn(x, new, pool, table, blocks, offsets, bias):
    batch, heads, _, dim = x.shape
    kv_heads = pool.shape[-2]
    head = torch.arange(heads, device=x.device) // (heads // kv_heads)
    for layer in range(pool.shape[1]):
        for side in (0, 1):
            pool[side, layer, blocks, offsets] = new[side, layer, :, 0]
        k, v = (pool[side, layer].index_select(0, table.flatten()) for side in (0, 1))
        k, v = (t.view(batch, -1, kv_heads, dim).transpose(1, 2)[:, head] for t in (k, v))
        x = x + F.scaled_dot_product_attention(x, k, v, attn_mask=bias)
    return x


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    x = torch.randn(batch, 12, 1, 32, device=device, dtype=dtype)
    new = torch.randn(2, 2, batch, 1, 6, 32, device=device, dtype=dtype)
    pool = torch.randn(2, 2, 41, 16, 6, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    last = torch.tensor(lens, device=device) - 1
    future = torch.arange(pages * 16, device=device) > last.view(-1, 1, 1, 1)
    blocks = table[torch.arange(batch, device=device), last // 16].long()
    return x, new, pool, table, blocks, last % 16, torch.where(future, -torch.inf, 0).to(dtype)
