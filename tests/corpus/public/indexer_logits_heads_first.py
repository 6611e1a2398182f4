"""Ragged indexer logits with the heads as the leading axis and no top-k. The idiom of the MQA
logits reference in deepseek-ai/DeepGEMM."""

import torch

EXPECT = {"indexer": 1}


def fn(q, keys, weights, starts, ends):
    columns = torch.arange(0, keys.shape[0], device=q.device)[None, :]
    inside = (columns >= starts[:, None]) & (columns < ends[:, None])
    per_head = torch.einsum("mhd,nd->hmn", q.float(), keys.float())
    logits = (per_head.relu() * weights.unsqueeze(-1).transpose(0, 1)).sum(dim=0)
    return logits.masked_fill(~inside, float("-inf"))


def inputs(size, device, dtype):
    tokens, length = ((5, 40), (9, 77), (20, 130))[size]
    q = torch.randn(tokens, 8, 32, device=device, dtype=dtype)
    keys = torch.randn(length, 32, device=device, dtype=dtype)
    starts = torch.randint(0, 10, (tokens,), device=device, dtype=torch.int32)
    ends = torch.arange(length - tokens, length, device=device, dtype=torch.int32)
    return q, keys, torch.randn(tokens, 8, device=device), starts, ends
