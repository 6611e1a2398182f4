"""A request's pages are a range of the pool, and its last page has a length of its own. The idiom
of the batch decode tests in flashinfer-ai/flashinfer, with the attention written out.

So that torch can trace it, the bounds are read by `.tolist()` and declared to be in range.
"""

import torch

EXPECT = {"attention": 1}
FULLGRAPH = True


def fn(q, cache, starts, last_lengths):
    _, _, kv_heads, page, dim = cache.shape
    starts, results = starts.tolist(), []
    for i, last in enumerate(last_lengths.tolist()):
        torch._check(last > 0)
        torch._check(last <= page)
        first, final = starts[i], starts[i + 1] - 1
        k, v = (
            torch.cat(
                [
                    cache[first:final][:, side].permute(0, 2, 1, 3).reshape(-1, kv_heads, dim),
                    cache[final][side, :, :last].permute(1, 0, 2),
                ]
            ).float()
            for side in range(2)
        )
        scores = torch.einsum("kgd,nkd->kgn", q[i].float().view(kv_heads, -1, dim), k) * dim**-0.5
        results.append(torch.einsum("kgn,nkd->kgd", scores.softmax(-1), v).flatten(0, 1))
    return torch.stack(results).to(q.dtype)


def inputs(size, device, dtype):
    starts, last = (([0, 3, 5], [8, 3]), ([1, 2, 6, 9], [9, 16, 1]), ([0, 4, 5, 11], [2, 7, 5]))[
        size
    ]
    q = torch.randn(len(last), 8, 32, device=device, dtype=dtype)
    cache = torch.randn(13, 2, 2, 16, 32, device=device, dtype=dtype)
    return q, cache, torch.tensor(starts, device=device), torch.tensor(last, device=device)
