"""Takes both products one KV head at a time and concatenates them, around one softmax by hand.
The int8 cache has an offset and a scale for each channel. The idiom of the paged attention tests
of Huawei's Ascend Transformer Boost, with the batch in one gather."""

import torch

EXPECT = {"attention": 1}


def by_head(rows, cached, offsets, scales, transposed):
    group, result = rows.shape[1] // cached.shape[1], None
    for h in range(cached.shape[1]):
        operand = (cached[:, h : h + 1].float() + offsets[h]) * scales[h]
        part = rows[:, h * group : (h + 1) * group].float() @ (
            operand.mT if transposed else operand
        )
        result = part if result is None else torch.cat((result, part), 1)
    return result


def fn(q, k_cache, v_cache, offsets, scales, table, lens):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    scores = by_head(q, k, offsets[0], scales[0], transposed=True) * q.shape[-1] ** -0.5
    dead = torch.arange(k.shape[2], device=q.device) >= lens.view(-1, 1, 1, 1)
    scores = scores + dead * -10000.0
    weights = torch.exp(scores - torch.max(scores, -1, keepdim=True)[0])
    weights = (weights / weights.sum(-1, keepdim=True)).to(q.dtype)
    return by_head(weights, v, offsets[1], scales[1], transposed=False).to(q.dtype)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 6, 1, 32, device=device, dtype=dtype)
    k_cache, v_cache = (
        torch.randint(-99, 100, (41, 16, 3, 32), device=device).to(torch.int8) for _ in range(2)
    )
    offsets, scales = torch.randn(2, 3, 32, device=device), torch.rand(2, 3, 32, device=device) / 50
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return q, k_cache, v_cache, offsets, scales, table, torch.tensor(lens, device=device)
