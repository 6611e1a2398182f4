"""Sparse MLA as dense attention: indices are scattered into a boolean mask whose spare last column
takes the padding, and the scale comes after the mask. The idiom of the sparse MLA reference in
tile-ai/tilelang."""

import torch

EXPECT = {"attention": 1}
RANK = 48


def fn(q, cache, chosen):
    batch, queries, heads, dim = q.shape
    _, keys, groups, _ = cache.shape
    k = cache.float()
    rows, columns = (torch.arange(n, dtype=torch.int32, device=q.device) for n in (queries, keys))
    seen = q.new_zeros(batch, groups, queries, keys + 1, dtype=torch.bool)
    seen = seen.scatter(3, chosen.transpose(1, 2).long(), 1)[..., :-1] & (rows[:, None] >= columns)
    grouped = q.float().view(batch, queries, groups, -1, dim)
    scores = torch.einsum("bmghd,bngd->bghmn", grouped, k)
    probs = scores.masked_fill(~seen.unsqueeze(2), float("-inf")).mul(dim**-0.5).softmax(dim=-1)
    out = torch.einsum("bghmn,bngd->bmghd", probs, k[..., :RANK])
    return out.reshape(batch, queries, heads, RANK).to(q.dtype)


def inputs(size, device, dtype):
    batch, queries, keys = ((2, 9, 20), (3, 17, 40), (4, 30, 33))[size]
    q = torch.randn(batch, queries, 8, 64, device=device, dtype=dtype)
    chosen = torch.randint(queries, (batch, queries, 1, 6), device=device, dtype=torch.int32)
    chosen[..., 0], chosen[..., -1] = 0, keys
    return q, torch.randn(batch, keys, 1, 64, device=device, dtype=dtype), chosen
