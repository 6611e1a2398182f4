"""A dense cache written at `positions`, masked by rows looked up in a `tril` buffer. The idiom of
the Mixtral model in meta-pytorch/gpt-fast."""

import torch
import torch.nn.functional as F

EXPECT = {"attention": 1, "cache_write": 1}


def fn(qkv, k_cache, v_cache, causal, positions):
    batch, tokens, _ = qkv.shape
    dim = k_cache.shape[-1]
    q, k, v = (
        x.view(batch, tokens, -1, dim).transpose(1, 2) for x in qkv.split([256, 64, 64], dim=-1)
    )
    k_cache[:, :, positions] = k
    v_cache[:, :, positions] = v
    k, v = (cache.repeat_interleave(4, dim=1) for cache in (k_cache, v_cache))
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=causal[None, None, positions])
    return out.transpose(1, 2).contiguous().view(batch, tokens, -1)


def inputs(size, device, dtype):
    batch, tokens, start = ((2, 1, 17), (3, 5, 40), (4, 19, 0))[size]
    qkv = torch.randn(batch, tokens, 384, device=device, dtype=dtype)
    k_cache = torch.randn(batch, 2, 72, 32, device=device, dtype=dtype)
    causal = torch.ones(72, 72, dtype=torch.bool, device=device).tril()
    positions = torch.arange(start, start + tokens, device=device)
    return qkv, k_cache, torch.randn_like(k_cache), causal, positions
