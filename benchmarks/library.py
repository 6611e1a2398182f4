"""The same workloads, on the same data, spelled through `compile_paged.functional`.

The library has no spelling for `decode_int4`, `tree_verify` or `block_sparse`. Some rows do a
little more than their plain twins: an FP8 cache has a scale for each token, sparse MLA looks its
positions up in a block table, and the indexer first writes its new keys.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from serving import SERVING
from torch import Tensor
from workloads import BF16, FP8, INDEX_DIM, TOP_K, WORKLOADS, Workload, attention

from compile_paged import functional as paged

MLA_SCALE, MLA_PAGE, SPARSE_CONTEXT = 192**-0.5, 64, 16384


def dense(work: Workload, window: int | None = None, cap: float | None = None) -> Workload:
    q, k, v, table, lens = work.args
    scales = [torch.full(k.shape[:3], 0.5) for _ in range(2)] if k.dtype == FP8 else []
    fn = partial(paged.paged_attention, window=window, soft_cap=cap)
    return replace(work, fn=fn, args=(q, paged.KVCache(k, v, *scales), table, lens))


def packed(work: Workload) -> Workload:
    def fn(q: Tensor, k: Tensor, v: Tensor, table: Tensor, starts: Tensor, lens: Tensor) -> Any:
        return paged.paged_attention(q, paged.KVCache(k, v), table, lens, query_starts=starts)

    return replace(work, fn=fn)


def mla(work: Workload) -> Workload:
    return replace(work, fn=partial(paged.mla_attention, scale=MLA_SCALE))


def sparse_mla(work: Workload) -> Workload:
    q, rows, slots = work.args
    cache, width = rows.unflatten(0, (-1, MLA_PAGE)), SPARSE_CONTEXT // MLA_PAGE
    table = torch.arange(len(cache), dtype=torch.int32).view(-1, width)

    def fn(q: Tensor, cache: Tensor, table: Tensor, positions: Tensor) -> Tensor:
        requests = q.view(table.shape[0], -1, *q.shape[1:])
        out = paged.sparse_mla_attention(requests, cache, table, positions, scale=MLA_SCALE)
        return out.flatten(0, 1)

    return replace(work, fn=fn, args=(q, cache, table, slots % SPARSE_CONTEXT))


def _indexer(
    work: Workload, q: Tensor, weights: Tensor, cache: Tensor, table: Tensor, lens: Tensor
) -> Workload:
    """The new keys change the result, so the peers are left out."""
    new = len(weights) // len(lens)
    position = (lens[:, None] - new + torch.arange(new)).long()
    slots = table.gather(1, position // MLA_PAGE) * MLA_PAGE + position % MLA_PAGE
    key = torch.randn(len(weights), INDEX_DIM, dtype=BF16)
    out = torch.zeros(len(weights), TOP_K, dtype=torch.int32)
    args = q, weights, key, cache.view(len(cache), MLA_PAGE, -1), slots.flatten(), table, lens, out
    return replace(work, fn=paged.sparse_indexer, args=args, peers={})


def indexer_decode(work: Workload) -> Workload:
    q, cache, weights, table, lens = work.args
    return _indexer(work, q, weights, cache, table, lens)


def indexer_prefill(work: Workload) -> Workload:
    q, k, k_scale, weights, _, ends = work.args
    pages = len(k) // MLA_PAGE
    cache = torch.cat([x.view(pages, -1).view(torch.uint8) for x in (k, k_scale)], dim=1)
    table = torch.arange(pages, dtype=torch.int32)[None]
    return _indexer(work, q[None], weights, cache, table, ends[-1:].clone())


def mla_expand(work: Workload) -> Workload:
    def fn(gathered: Tensor, scale: Tensor, rows: Tensor, weight: Tensor) -> Any:
        return paged.expand_context(gathered, rows, weight, num_heads=16, cache_scale=scale)

    return replace(work, fn=fn)


def cache_write(work: Workload) -> Workload:
    def fn(cache: Tensor, scales: Tensor, new: Tensor, slots: Tensor) -> None:
        for layer in range(2):
            paged.write_kv_cache(paged.KVCache(*cache[layer], *scales[layer]), *new[layer], slots)

    return replace(work, fn=fn)


def block_copy(work: Workload) -> Workload:
    return replace(work, fn=paged.copy_blocks)


PLAIN = WORKLOADS | SERVING
SPELLINGS: dict[str, Callable[[Workload], Workload]] = {
    **{
        name: partial(dense, window=row.keywords.get("window"), cap=row.keywords.get("cap"))
        for name, row in PLAIN.items()
        if isinstance(row, partial) and row.func is attention
    },
    "shared_prefix": dense,
    "mixed_batch": packed,
    "mla_decode_16": mla,
    "mla_decode_128": mla,
    "sparse_mla": sparse_mla,
    "sparse_mla_fp8": sparse_mla,
    "sparse_mla_prefill": sparse_mla,
    "indexer_decode": indexer_decode,
    "indexer_prefill": indexer_prefill,
    "mla_expand": mla_expand,
    "cache_write": cache_write,
    "block_copy": block_copy,
}


def _respelled(name: str, shrink: int) -> Workload:
    return SPELLINGS[name](PLAIN[name](shrink))


LIBRARY: dict[str, Callable[[int], Workload]] = {
    f"library_{name}": partial(_respelled, name) for name in SPELLINGS
}
