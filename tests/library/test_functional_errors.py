"""A bad argument is refused by name, and nothing is written."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from compile_paged import functional as P

FP8 = torch.float8_e4m3fn


def valid_calls():
    def kv():
        return P.allocate_kv_cache(4, 4, 2, 8, dtype=FP8, block_scales=True)

    new, slots = torch.ones(2, 2, 8), torch.tensor([1, 6])
    where = {"block_table": torch.tensor([[0, 2], [1, 3]]), "seq_lens": torch.tensor([2, 3])}
    mla = {"cache": P.allocate_mla_cache(4, 4, 4, 4, dtype=FP8), "cache_scale": torch.tensor(0.5)}
    latent = {"query": new, "scale": 1.0, "latent_size": 4, **mla}
    index = {"cache": P.allocate_indexer_cache(4, 4, 8), "key": new[0], "slots": slots}
    blocks, pairs = P.build_flat_blocks(**where, block_size=4), torch.tensor([[0, 1], [1, 2]])
    source = kv()
    source.key_scale.uniform_()
    return {
        P.allocate_kv_cache: dict(
            num_blocks=1, block_size=1, num_kv_heads=1, head_size=1, dtype=FP8
        ),
        P.allocate_mla_cache: dict(num_blocks=1, block_size=1, dtype=torch.uint8),
        P.split_kv_cache: dict(kv_cache=(new, new), block_size=2),
        P.write_kv_cache: dict(cache=kv(), key=new, value=new, slots=slots),
        P.write_mla_cache: dict(mla, latent=new[0, :, :4], rope=new[0, :, 4:], slots=slots),
        P.copy_blocks: dict(caches=[source], pairs=pairs),
        P.swap_blocks: dict(source=source, destination=kv(), pairs=pairs),
        P.paged_attention: dict(where, query=new, cache=kv()),
        P.flat_paged_attention: dict(query=new, cache=kv(), blocks=blocks),
        P.mla_attention: latent | where,
        P.sparse_mla_attention: dict(latent, block_table=where["block_table"], indices=pairs),
        P.sparse_indexer: dict(index | where, query=new, weights=new[..., 0], out=pairs + 9),
        P.plan_context_chunk: dict(rank_lens=[[2, 1], [0, 3]]),
        P.gather_context: dict(
            cache=torch.ones(4, 4, 8),
            block_table=where["block_table"],
            chunk=P.plan_context_chunk([[2], [3]]),
            workspace=torch.zeros(10, 8),
        ),
        P.expand_context: dict(
            gathered=new[0],
            row_indices=slots[:1],
            weight=torch.ones(6, 4),
            num_heads=2,
            rope_size=4,
            value_size=1,
        ),
    }


def shorter(x):
    return x[:-1]


def narrower(x):
    return x[..., :-1]


def past_the_end(x):
    return torch.cat([x[:-1], x[-1:] + 99])


MISTAKES = [
    (P.allocate_kv_cache, "block_size", 0),
    (P.allocate_kv_cache, "dtype", torch.int64),
    (P.allocate_mla_cache, "latent_size", 200),
    (P.split_kv_cache, "kv_cache", shorter),
    (P.split_kv_cache, "block_size", 3),
    (P.write_kv_cache, "cache", tuple),
    (P.write_kv_cache, "cache", lambda c: c._replace(value_scale=None)),
    (P.write_kv_cache, "cache", lambda c: c._replace(value_block_scale=c.key_scale)),
    (P.write_kv_cache, "key", narrower),
    (P.write_kv_cache, "value", shorter),
    (P.write_kv_cache, "value", torch.Tensor.int),
    (P.write_kv_cache, "value", lambda x: x.to("meta")),
    (P.write_kv_cache, "slots", torch.Tensor.float),
    (P.write_kv_cache, "slots", torch.Tensor.tolist),
    (P.write_kv_cache, "slots", past_the_end),
    (P.write_mla_cache, "rope", shorter),
    (P.write_mla_cache, "cache", narrower),
    (P.write_mla_cache, "cache_scale", None),
    (P.write_mla_cache, "cache_scale", torch.ones(2)),
    (P.copy_blocks, "caches", lambda c: [*c, 3]),
    (P.copy_blocks, "pairs", narrower),
    (P.copy_blocks, "pairs", torch.tensor([[0, 1], [1, 4]])),
    (P.copy_blocks, "pairs", torch.tensor([[0, 1], [-1, 2]])),
    (P.swap_blocks, "destination", lambda c: c._replace(value_block_scale=None)),
    (P.swap_blocks, "destination", lambda c: c._replace(value_scale=c.value_scale.half())),
    (P.paged_attention, "query", torch.ones(2, 3, 8)),
    (P.paged_attention, "query", torch.ones(2, 1, 1, 2, 8)),
    (P.paged_attention, "block_table", shorter),
    (P.paged_attention, "seq_lens", shorter),
    (P.paged_attention, "query_starts", torch.tensor([0, 2])),
    (P.paged_attention, "sinks", torch.ones(3)),
    (P.paged_attention, "window", 0),
    (P.flat_paged_attention, "blocks", lambda b: b._replace(block_usage=b.block_usage[1:])),
    (P.flat_paged_attention, "alibi_slopes", torch.ones(2)),
    (P.mla_attention, "latent_size", 8),
    (P.mla_attention, "cache", narrower),
    (P.sparse_mla_attention, "indices", shorter),
    (P.sparse_indexer, "cache", narrower),
    (P.sparse_indexer, "cache", lambda c: c[:, ::2]),
    (P.sparse_indexer, "key", shorter),
    (P.sparse_indexer, "weights", narrower),
    (P.sparse_indexer, "slots", shorter),
    (P.sparse_indexer, "out", shorter),
    (P.sparse_indexer, "out", torch.Tensor.float),
    (P.sparse_indexer, "fp8_dtype", torch.int8),
    (P.sparse_indexer, "chunk_size", 0),
    (P.sparse_indexer, "quant_block_size", 0),
    (P.plan_context_chunk, "rank", 2),
    (P.plan_context_chunk, "starts", [1]),
    (P.plan_context_chunk, "rank_lens", [[1, -1]]),
    (P.gather_context, "workspace", shorter),
    (P.gather_context, "workspace", torch.t),
    (P.gather_context, "block_table", shorter),
    (P.expand_context, "weight", shorter),
    (P.expand_context, "gathered", narrower),
    (P.expand_context, "row_indices", torch.Tensor.bool),
]


@pytest.mark.parametrize(
    ("function", "name", "mistake"), MISTAKES, ids=[f"{f.__name__}-{n}" for f, n, _ in MISTAKES]
)
def test_refused_by_name_before_any_write(function, name, mistake):
    function(**valid_calls()[function])
    arguments = valid_calls()[function]
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    before = [x.float().clone() for x in tensors]
    arguments[name] = mistake(arguments[name]) if callable(mistake) else mistake
    with pytest.raises((TypeError, ValueError, IndexError), match=rf"\b{name}\b"):
        function(**arguments)
    torch.testing.assert_close([x.float() for x in tensors], before, rtol=0, atol=0)
