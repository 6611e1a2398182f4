"""Paged caches and attention in plain PyTorch, for authors who would rather import than write.

Everything here runs eagerly on any device. It uses no part of the compiler: `backend="paged"`
recognises it as it would anyone's code.

`unflatten` and `split` are called as functions of `torch`. The methods are written in Python, and
Dynamo breaks the graph at them when a default device is set.
"""

from compile_paged.functional._attention import (
    merge_attention,
    paged_attention,
    supported_head_sizes,
    supports_attention_type,
)
from compile_paged.functional._cache import (
    KVCache,
    allocate_kv_cache,
    copy_blocks,
    kv_cache_shape,
    split_kv_cache,
    swap_blocks,
    write_kv_cache,
)
from compile_paged.functional._context import (
    ContextChunk,
    context_parallel_decode,
    expand_context,
    gather_context,
    plan_context_chunk,
)
from compile_paged.functional._flat import (
    FlatBlocks,
    build_flat_blocks,
    flat_mla_attention,
    flat_paged_attention,
)
from compile_paged.functional._indexer import (
    allocate_indexer_cache,
    sparse_indexer,
    write_indexer_cache,
)
from compile_paged.functional._mla import (
    allocate_mla_cache,
    mla_attention,
    sparse_mla_attention,
    write_mla_cache,
)

__all__ = [
    "ContextChunk",
    "FlatBlocks",
    "KVCache",
    "allocate_indexer_cache",
    "allocate_kv_cache",
    "allocate_mla_cache",
    "build_flat_blocks",
    "context_parallel_decode",
    "copy_blocks",
    "expand_context",
    "flat_mla_attention",
    "flat_paged_attention",
    "gather_context",
    "kv_cache_shape",
    "merge_attention",
    "mla_attention",
    "paged_attention",
    "plan_context_chunk",
    "sparse_indexer",
    "sparse_mla_attention",
    "split_kv_cache",
    "supported_head_sizes",
    "supports_attention_type",
    "swap_blocks",
    "write_indexer_cache",
    "write_kv_cache",
    "write_mla_cache",
]
