"""An MLA loop over contiguous pages: V is a prefix of K's features, the causal mask is a bias added
in place, and the log-sum-exp is returned too. The idiom of the dense decoding test in
deepseek-ai/FlashMLA.

So that torch can trace it, the length is declared positive.
"""

import math

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True
RANK = 48


def fn(q, cache, lens):
    batch, queries, heads, dim = q.shape
    room = cache.shape[0] * cache.shape[1] // batch
    out = torch.empty(batch, queries, heads, RANK, device=q.device)
    lse = torch.empty(batch, heads, queries, device=q.device)
    for i in range(batch):
        span = slice(i * room, i * room + lens[i])
        k = cache.view(-1, 1, dim)[span].transpose(0, 1).float().repeat_interleave(heads, 0)
        v = cache[..., :RANK].view(-1, 1, RANK)[span].transpose(0, 1).float()
        scores = q[i].transpose(0, 1).float() @ k.transpose(-2, -1) / math.sqrt(dim)
        keys = k.shape[1]
        torch._check(keys > 0)
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        bias = torch.zeros(queries, keys, device=q.device)
        scores += bias.masked_fill_(seen.logical_not(), float("-inf"))
        lse[i] = scores.logsumexp(dim=-1)
        probs = torch.softmax(scores, dim=-1, dtype=torch.float32)
        out[i] = (probs @ v.repeat_interleave(heads, 0)).transpose(0, 1)
    return out, lse


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 2, 8, 64, device=device, dtype=dtype)
    return (
        q,
        torch.randn(batch * pages, 16, 1, 64, device=device, dtype=dtype),
        torch.tensor(lens, device=device),
    )
