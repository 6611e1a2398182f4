"""An out-of-place `scatter` by an expanded index, with padding sent to a reserved block. The idiom
of the block cache manager in aws-neuron/neuronx-distributed-inference, whose runtime aliases the
result to the cache as `copy_` does here."""

import torch

EXPECT = {"cache_write": 1}


def fn(k, cache, slots):
    blocks, page, heads, dim = cache.shape
    rows = k.permute(0, 2, 1, 3).reshape(-1, heads * dim)
    slots = slots.reshape(-1, 1)
    spare = torch.tensor((blocks - 1) * page, device=slots.device, dtype=slots.dtype)
    index = torch.where(slots == -1, spare, slots).expand(rows.shape)
    updated = torch.scatter(cache.reshape(-1, heads * dim), dim=0, index=index, src=rows)
    cache.copy_(updated.reshape(cache.shape))


def inputs(size, device, dtype):
    batch, tokens = ((2, 1), (4, 5), (5, 7))[size]
    k = torch.randn(batch, 3, tokens, 32, device=device, dtype=dtype)
    slots = torch.randperm(8 * 16, device=device)[: batch * tokens].view(batch, tokens).clone()
    slots[1, -1] = -1
    return k, torch.randn(9, 16, 3, 32, device=device, dtype=dtype), slots
