"""Programs that between them take every loop and every kind of operand of the `cuda` target.

A case gives a function and its arguments, on the default device. Each call draws new data.
"""

from functools import partial

import torch

BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def batch(requests, longest, page, shortest=1, prefixes=()):
    """Request i begins with the pages of request i % len(prefixes), for that many keys or fewer."""
    width = -(-longest // page)
    lens = torch.randint(shortest, longest + 1, (requests,)).int()
    table = torch.randperm(requests * width).view(requests, width).int()
    for i in range(len(prefixes), requests if prefixes else 0):
        pages = prefixes[i % len(prefixes)] // page - (i % 5 == 4) * (i % 7)
        table[i, :pages] = table[i % len(prefixes), :pages]
    return table, lens


def plain(shape, dtype):
    return (torch.randn(shape).to(dtype),), lambda x: x


def fp8(shape, dtype, kind=FP8):
    return (torch.randn(shape).to(kind),), lambda x: x.to(dtype) * 0.75


def by_token(shape, dtype):
    stored = torch.randint(-127, 128, shape).to(torch.int8), torch.rand(*shape[:-1], 1) / 64
    return stored, lambda x, scale: (x.float() * scale).to(dtype)


def packed(shape, dtype, bits=4, word=torch.uint8, signed=False):
    """With a scale and a zero point for each 32 values."""
    info, groups = torch.iinfo(word), (*shape[:-1], shape[-1] // 32, 1)
    words = torch.randint(info.min, info.max, (*shape[:-1], shape[-1] * bits // info.bits)).to(word)

    def unpack(words, scale, zero):
        shifts = torch.arange(0, info.bits, bits, device=words.device).to(word)
        if signed:
            values = (words[..., None] << (info.bits - bits - shifts)) >> (info.bits - bits)
        else:
            values = (words[..., None] >> shifts) & (2**bits - 1)
        values = values.flatten(-2).unflatten(-1, (-1, 32)).to(dtype)
        return (values * scale + zero).flatten(-2)

    scale = (torch.rand(groups) + 1) / 2**bits
    return (words, scale.to(dtype), (scale * (signed - 1) * 2 ** (bits - 1)).to(dtype)), unpack


def mxfp4(shape, dtype):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2)).to(torch.uint8)
    exponents = torch.randint(124, 127, (*shape[:-1], shape[-1] // 32, 1)).to(torch.uint8)
    book = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    book = torch.cat([book, -book])

    def unpack(codes, exponents):
        values = book[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
        scaled = values.unflatten(-1, (-1, 32)) * torch.exp2(exponents.float() - 127)
        return scaled.flatten(-2).to(dtype)

    return (codes, exponents), unpack


def transposed(shape, dtype):
    """Keys lie side by side, and features do not."""
    pool, page, heads, dim = shape
    return (torch.randn(pool, heads, dim, page).to(dtype).permute(0, 3, 1, 2),), lambda x: x


def blocked(shape, dtype):
    """FP8 with 16 features of a key together, and a 16-bit scale for each key."""
    pool, page, heads, dim = shape
    stored = torch.randn(pool, heads, dim // 16, page, 16).to(FP8)
    scales = (torch.rand(pool, page, heads, 1) + 0.5).to(dtype)
    return (stored.permute(0, 3, 1, 2, 4), scales), lambda x, scale: x.flatten(-2).to(dtype) * scale


def rolled(shape, dtype):
    return (torch.randn(shape).to(dtype),), lambda x: x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)


def attention(
    *,
    requests=5,
    new=1,
    longest=1500,
    page=16,
    shape=(2, 4, 128),
    dtype=BF16,
    form=plain,
    sees=lambda behind, key: behind >= 0,
    cap=0,
    alibi=False,
    sinks=False,
    tree=False,
    prefixes=(),
):
    kv_heads, group, dim = shape
    table, lens = batch(requests, longest, page, new, prefixes)
    (keys, read), (values, _) = (form((table.numel(), page, kv_heads, dim), dtype) for _ in "kv")
    drafts = (torch.rand(new, new) < 0.5).tril() | torch.eye(new, dtype=torch.bool)

    def fn(q, keys, values, table, lens, by_head, drafts):
        k, v = (read(*(x[table] for x in parts)).flatten(1, 2) for parts in (keys, values))
        scores = torch.einsum("bqhgd,bnhd->bhgqn", q, k).float() * dim**-0.5
        key = torch.arange(k.shape[1], device=q.device)
        behind = (lens[:, None] - new + torch.arange(new, device=q.device))[..., None] - key
        live = sees(behind, key)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        if alibi:
            scores = scores - by_head / 64 * behind[:, None, None]
        if tree:
            node = key - (lens[:, None] - new)
            live = live & ((node < 0)[:, None] | drafts[:, node.clamp(0, new - 1)].transpose(0, 1))
        scores = scores.masked_fill(~live[:, None, None], -torch.inf)
        if sinks:
            scores = torch.cat([scores, (by_head * 4).expand(*scores.shape[:-1], 1)], dim=-1)
            weights = scores.softmax(-1)[..., :-1].to(dtype)
            return torch.einsum("bhgqn,bnhd->bqhgd", weights, v), scores.logsumexp(-1)
        return torch.einsum("bhgqn,bnhd->bqhgd", scores.softmax(-1).to(dtype), v)

    q = torch.randn(requests, new, *shape).to(dtype)
    return fn, (q, keys, values, table, lens, torch.rand(kv_heads, group, 1, 1), drafts)


def packed_batch(prefixes=()):
    new = torch.tensor([1, 150, 1, 1, 37, 1, 3, 1, 0, 1, 1])
    table, lens = batch(len(new), 1200, 16, 150, prefixes)
    starts = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()

    def fn(q, k_cache, v_cache, table, starts, lens):
        token = torch.arange(len(q), device=q.device, dtype=starts.dtype)
        request = torch.searchsorted(starts, token, right=True) - 1
        seen = lens[request] - (starts[request + 1] - token) + 1
        k, v = (cache[table[request]].flatten(1, 2) for cache in (k_cache, v_cache))
        scores = torch.einsum("thgd,tnhd->thgn", q, k).float() / 8
        dead = torch.arange(k.shape[1], device=q.device) >= seen[:, None, None, None]
        weights = scores.masked_fill(dead, -torch.inf).softmax(-1).to(q.dtype)
        return torch.einsum("thgn,tnhd->thgd", weights, v)

    caches = torch.randn(2, table.numel(), 16, 2, 64).to(BF16)
    return fn, (torch.randn(int(new.sum()), 2, 3, 64).to(BF16), *caches, table, starts, lens)


def latent(heads=16, requests=5, dtype=BF16, prefixes=()):
    table, lens = batch(requests, 1500, 64, prefixes=prefixes)

    def fn(q, cache, table, lens):
        rows = cache[table].flatten(1, 2)
        live = torch.arange(rows.shape[1], device=q.device) < lens[:, None, None]
        scores = torch.where(live, (q @ rows.mT).float() / 24, -torch.inf)
        return scores.softmax(-1).to(q.dtype) @ rows[..., :512], scores.logsumexp(-1)

    q, cache = torch.randn(requests, heads, 576), torch.randn(table.numel(), 64, 576)
    return fn, (q.to(dtype), cache.to(dtype), table, lens)


def sparse_latent(records=False):
    slots = torch.where(torch.rand(7, 300) < 0.2, -1, torch.randint(2000, (7, 300))).int()
    cache = torch.randn(2000, 576).to(BF16)
    if records:
        parts = cache[:, :512].to(FP8), torch.rand(2000, 4) + 0.5, cache[:, 512:].contiguous()
        cache = torch.cat([part.view(torch.uint8) for part in parts], dim=1)

    def fn(q, cache, slots):
        rows = cache[slots.clamp(min=0)]
        values = rows[..., :512]
        if records:
            scales = rows[..., 512:528].view(torch.float32)[..., None]
            values = (values.view(FP8).float().unflatten(-1, (4, -1)) * scales).flatten(-2).to(BF16)
            rows = torch.cat([values, rows[..., 528:].view(BF16)], dim=-1)
        scores = ((q @ rows.mT).float() / 24).masked_fill(slots[:, None] < 0, -torch.inf)
        return scores.softmax(-1).to(q.dtype) @ values

    return fn, (torch.randn(7, 96, 576).to(BF16), cache, slots)


def indexer(requests=5, new=1, heads=64, dtype=FP8):
    table, lens = batch(requests, 3000, 64, 500)

    def fn(q, cache, scales, weights, table, lens):
        k, scale = cache[table].flatten(1, 2), scales[table].flatten(1)
        per_head = torch.einsum("bqhd,bnd->bqhn", q.float(), k.float()).relu()
        logits = (per_head * weights[..., None]).sum(2) * scale[:, None]
        ends = lens[:, None] - torch.arange(new, device=q.device)
        dead = torch.arange(k.shape[1], device=q.device) >= ends[..., None]
        return logits.masked_fill(dead, -torch.inf).topk(256).values

    q, cache = torch.randn(requests, new, heads, 128), torch.randn(table.numel(), 64, 128)
    scales, weights = torch.rand(cache.shape[:2]) + 0.5, torch.randn(q.shape[:3])
    return fn, (q.to(dtype), cache.to(dtype), scales, weights, table, lens)


def expansion(count=700, depth=512, stored=FP8, dtype=BF16):
    def fn(cache, scale, rows, weight):
        latent, rope = (cache[rows].float() * scale).to(dtype).split([depth, 64], dim=-1)
        k, v = (latent @ weight.T).view(len(rows), 6, -1).chunk(2, dim=-1)
        return torch.cat([k, rope[:, None].expand(-1, 6, -1)], dim=-1), v.contiguous()

    cache, weight = torch.randn(1000, depth + 64), torch.randn(6 * 256, depth) * depth**-0.5
    rows = torch.randint(1000, (count,))
    return fn, (cache.to(stored), torch.rand(1) + 0.5, rows, weight.to(dtype))


def window(behind, key):
    return (behind >= 0) & (behind < 300)


def streaming(behind, key):
    return (behind >= 0) & ((behind < 200) | (key < 4))


def strided(behind, key):
    return (behind >= 0) & (behind % 3 == 0)


prefill = partial(attention, requests=3, new=150)

CASES = {
    "decode": attention,
    "decode, many": partial(attention, requests=700, longest=300, page=1, shape=(2, 8, 64)),
    "decode, long": partial(attention, requests=1, longest=40000, page=128, dtype=F16),
    "decode, 256 wide": partial(attention, shape=(3, 2, 256), page=24),
    "decode, capped window": partial(attention, new=3, sees=window, cap=2),
    "decode, sinks": partial(attention, sinks=True, shape=(1, 5, 80)),
    "decode, transposed": partial(attention, form=transposed),
    "decode, blocked": partial(attention, form=blocked, shape=(3, 4, 96)),
    "decode, halves exchanged": partial(attention, form=rolled),
    "decode, FP8": partial(attention, form=fp8),
    "decode, e5m2": partial(attention, form=partial(fp8, kind=torch.float8_e5m2), dtype=F16),
    "decode, int8": partial(attention, form=by_token),
    "decode, int4": partial(attention, form=packed),
    "decode, signed int4": partial(attention, form=partial(packed, word=torch.int32, signed=True)),
    "decode, int2": partial(attention, form=partial(packed, bits=2, word=torch.int64), dtype=F16),
    "decode, MXFP4": partial(attention, form=mxfp4),
    "prefixes": partial(attention, requests=45, prefixes=(1300, 0, 700)),
    "prefixes, FP8": partial(attention, requests=20, new=2, form=fp8, sinks=True, prefixes=(900,)),
    "prefixes, packed": partial(packed_batch, prefixes=(800,)),
    "prefixes, MLA": partial(latent, requests=9, prefixes=(1024, 640)),
    "prefill": prefill,
    "prefill, many": partial(attention, requests=12, new=500, longest=900, shape=(4, 3, 64)),
    "prefill, 256 wide": partial(prefill, shape=(2, 2, 256), dtype=F16),
    "prefill, 192 wide": partial(prefill, shape=(1, 7, 192), page=5),
    "prefill, capped window": partial(prefill, sees=window, cap=2, dtype=F16),
    "prefill, ALiBi and sinks": partial(prefill, alibi=True, sinks=True),
    "prefill, streaming": partial(prefill, sees=streaming),
    "prefill, strided": partial(prefill, sees=strided, shape=(2, 1, 96)),
    "prefill, FP8": partial(prefill, form=fp8),
    "prefill, int4": partial(prefill, form=partial(packed, word=torch.int16)),
    "tree": partial(attention, new=24, tree=True),
    "packed batch": packed_batch,
    "MLA": latent,
    "MLA, 128 heads": partial(latent, heads=128, requests=150, dtype=F16),
    "sparse MLA": sparse_latent,
    "sparse MLA, records": partial(sparse_latent, records=True),
    "indexer": indexer,
    "indexer, prefill": partial(indexer, requests=2, new=101),
    "indexer, 16-bit": partial(indexer, new=3, heads=32, dtype=BF16),
    "expansion": expansion,
    "expansion, 16-bit": partial(expansion, count=129, depth=256, stored=F16, dtype=F16),
}
