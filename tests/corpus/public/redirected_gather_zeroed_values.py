"""Positions past a request's last are redirected to 0 before the gather, and their values zeroed
after it. The idiom of the cache in quic/efficient-transformers, followed here by a plain masked
attention."""

import torch

EXPECT = {"attention": 1}


def fn(q, k_cache, v_cache, requests, positions):
    columns = torch.arange(k_cache.shape[2], device=q.device)[None, None]
    unused = columns > positions.max(1, keepdim=True).values.unsqueeze(1).to(torch.int32)
    heads = torch.arange(k_cache.shape[1], device=q.device).view(1, -1, 1)
    place = requests.view(-1, 1, 1), heads, torch.where(unused, 0, columns)
    k, v = k_cache[place], v_cache[place]
    v = torch.where(unused.unsqueeze(-1), torch.zeros_like(v), v)
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.18
    future = (columns > positions.unsqueeze(-1)).unsqueeze(1)
    scores = torch.where(future, torch.tensor(float("-inf"), device=q.device), scores)
    return torch.matmul(scores.softmax(-1, dtype=torch.float32).to(q.dtype), v)


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 5, 2, 32, device=device, dtype=dtype)
    k_cache = torch.randn(6, 5, pages * 16, 32, device=device, dtype=dtype)
    requests = torch.randperm(6, device=device)[:batch].clone()
    positions = torch.tensor(lens, device=device)[:, None] - torch.tensor([2, 1], device=device)
    return q, k_cache, torch.randn_like(k_cache), requests, positions
