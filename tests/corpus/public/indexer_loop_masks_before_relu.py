"""Paged indexer logits, a request at a time into a -inf buffer, masked both before the ReLU and
after the sum. The idiom of the paged MQA logits reference in deepseek-ai/DeepGEMM."""

import torch

EXPECT = {"indexer": 1}
FULLGRAPH = True
WIDTH = 128


def fn(q, cache, weights, table, lens):
    batch, queries, _, dim = q.shape
    page = cache.shape[1]
    logits = torch.full((batch * queries, WIDTH), float("-inf"), device=q.device)
    for i, length in enumerate(lens.tolist()):
        rows, used = slice(i * queries, (i + 1) * queries), (length + page - 1) // page
        torch._check(used > 0)
        blocks = table[i][:used]
        used = blocks.shape[0]
        k = cache[blocks].permute(2, 3, 0, 1).reshape(1, dim, -1)
        per_head = torch.matmul(q[i].transpose(0, 1), k).float()
        columns = torch.arange(0, used * page, device=q.device)[None, :]
        causal = columns <= torch.arange(length - queries, length, device=q.device)[:, None]
        per_head = torch.where(((columns < length) & causal)[None], per_head, float("-inf"))
        total = (per_head.relu() * weights[rows].transpose(0, 1).contiguous()[..., None]).sum(0)
        torch._check(used * page <= WIDTH)
        logits[rows].narrow(1, 0, used * page)[:] = torch.where(causal, total, float("-inf"))
    return logits


def inputs(size, device, dtype):
    lens, pages = (([40, 19], 3), ([9, 64, 35], 5), ([100, 17, 48, 70], 7))[size]
    batch = len(lens)
    q = torch.randn(batch, 2, 8, 32, device=device, dtype=dtype) / 6
    cache = torch.randn(41, 16, 1, 32, device=device, dtype=dtype)
    table = torch.randperm(41, device=device)[: batch * pages].view(batch, pages).int()
    return (
        q,
        cache,
        torch.randn(batch * 2, 8, device=device),
        table,
        torch.tensor(lens, device=device),
    )
