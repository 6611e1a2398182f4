"""Sparse MLA as dense attention: the chosen columns are scattered as zeros into a -inf bias. The
idiom of the DeepSeek-V3.2 model in tile-ai/tilelang."""

import torch

EXPECT = {"attention": 1}


def fn(q_latent, q_rope, latents, ropes, chosen, end):
    batch = q_latent.shape[0]
    by_latent = torch.einsum("bshc,btc->bsht", q_latent.float(), latents[:batch, :end].float())
    by_rope = torch.einsum("bshr,btr->bsht", q_rope.float(), ropes[:batch, :end].float())
    scores = (by_latent + by_rope) * 0.125
    bias = torch.full((batch, 1, end), float("-inf"), device=chosen.device)
    scores += bias.scatter_(-1, chosen, 0).unsqueeze(2)
    probs = scores.softmax(dim=-1, dtype=torch.float32).type_as(latents)
    return torch.einsum("bsht,btc->bshc", probs, latents[:batch, :end])


def inputs(size, device, dtype):
    batch, end = ((2, 19), (3, 40), (5, 69))[size]
    shapes = [(batch, 1, 4, 48), (batch, 1, 4, 16), (6, 72, 48), (6, 72, 16)]
    chosen = torch.rand(batch, 1, end, device=device).topk(12).indices
    return *(torch.randn(s, device=device, dtype=dtype) for s in shapes), chosen, end
