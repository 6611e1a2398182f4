"""`index_put_` with a constant tensor that selects K or V, and broadcast block, head and offset
subscripts. The idiom of the Neuron cache write in vllm-project/vllm."""

import torch

EXPECT = {"cache_write": 1}


def fn(k, v, cache, slots):
    page = cache.size(3)
    blocks = torch.div(slots, page, rounding_mode="floor")[:, None]
    place = blocks, torch.arange(k.size(1), device=k.device)[None, :], (slots % page)[:, None]
    cache.index_put_((torch.tensor([0], device=k.device), *place), k)
    cache.index_put_((torch.tensor([1], device=k.device), *place), v)


def inputs(size, device, dtype):
    tokens = (4, 7, 20)[size]
    k = torch.randn(tokens, 3, 32, device=device, dtype=dtype)
    cache = torch.randn(2, 9, 3, 16, 32, device=device, dtype=dtype)
    return k, torch.randn_like(k), cache, torch.randperm(9 * 16, device=device)[:tokens].clone()
