"""Absorbed MLA over dense caches that are written and read by slices at a Python position. The
idiom of the inference model in deepseek-ai/DeepSeek-V3."""

import torch

EXPECT = {"attention": 1}


def fn(q_nope, q_rope, latent, rope, up, latents, ropes, start):
    batch, tokens = latent.shape[:2]
    end, plain = start + tokens, q_nope.shape[-1]
    absorbed = torch.einsum("bshd,hdc->bshc", q_nope, up[:, :plain])
    latents[:batch, start:end] = latent
    ropes[:batch, start:end] = rope
    scores = torch.einsum("bshc,btc->bsht", absorbed, latents[:batch, :end])
    scores = (scores + torch.einsum("bshr,btr->bsht", q_rope, ropes[:batch, :end])) * 0.17
    probs = scores.softmax(dim=-1, dtype=torch.float32).type_as(latent)
    mixed = torch.einsum("bsht,btc->bshc", probs, latents[:batch, :end])
    return torch.einsum("bshc,hdc->bshd", mixed, up[:, plain:]).flatten(2)


def inputs(size, device, dtype):
    batch, start = ((2, 17), (3, 40), (5, 69))[size]
    shapes = [(batch, 1, 4, 24), (batch, 1, 4, 16), (batch, 1, 48), (batch, 1, 16)]
    shapes += [(4, 44, 48), (6, 72, 48), (6, 72, 16)]
    return *(torch.randn(s, device=device, dtype=dtype) / 2 for s in shapes), start
