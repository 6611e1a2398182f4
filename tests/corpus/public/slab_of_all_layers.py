"""One row of a two-axis slab holds a page of every layer's keys and values. It is written through
four index tensors, and read by `index_select` of sub-blocks. The idiom of the paged cache in
nod-ai/shark-ai."""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1, "cache_write": 1}
LAYERS, LAYER, PAGE = 3, 1, 8


def fn(q, k, v, slab, table, positions):
    batch, device = len(q), q.device
    pages = slab.unflatten(1, (LAYERS, 2, PAGE, *k.shape[2:]))
    block = table.gather(1, (positions // PAGE).unsqueeze(1))
    layer = torch.full((batch, 1), LAYER, device=device)
    operands = []
    for side, new in enumerate((k, v)):
        sides = torch.tensor(side, device=device).unsqueeze(0).repeat(batch, 1)
        pages.index_put_((block, layer, sides, (positions % PAGE).unsqueeze(1)), new)
    for side in range(2):
        ids = table * (LAYERS * 2) + LAYER * 2 + side
        rows = pages.flatten(0, 2).index_select(0, ids.flatten()).unflatten(0, table.shape)
        operands.append(rows.flatten(1, 2).transpose(1, 2))
    future = torch.arange(table.shape[1] * PAGE, device=device) > positions[:, None]
    mask = torch.where(future, -torch.inf, 0.0).to(q.dtype)[:, None, None]
    return F.scaled_dot_product_attention(q.transpose(1, 2), *operands, mask, enable_gqa=True)


def inputs(size, device, dtype):
    positions, pages = (([20, 9], 3), ([9, 32, 35], 5), ([50, 7, 48, 16], 7))[size]
    batch = len(positions)
    q = torch.randn(batch, 1, 8, 32, device=device, dtype=dtype)
    k, v = (torch.randn(batch, 1, 2, 32, device=device, dtype=dtype) for _ in range(2))
    slab = torch.randn(41, LAYERS * 2 * PAGE * 2 * 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).clone()
    return q, k, v, slab, table, torch.tensor(positions, device=device)
