"""Attention, the indexer and context expansion, eagerly, against query-by-query references."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from compile_paged import functional as P

FP8, PAGE, POOL = torch.float8_e4m3fn, 4, 23
LENS = [13, 0, 20, 4]
LAYOUTS = {"decode": [1, 1, 1, 1], "speculative": [3, 3, 3, 3], "packed": [6, 0, 1, 4]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Batch:
    """Requests of `LENS` tokens in a shuffled pool, with -1 in the table's unused entries."""

    def __init__(self, layout="decode"):
        self.layout, self.lens = layout, torch.tensor(LENS)
        self.table = torch.randperm(POOL)[:20].view(4, 5).int()
        self.table[torch.arange(5) * PAGE >= self.lens[:, None]] = -1
        places = [(b, n) for b, length in enumerate(LENS) for n in range(length)]
        self.slots = torch.tensor([self.slot(b, n) for b, n in places])
        counts = LAYOUTS[layout]
        self.queries = [(b, LENS[b] - n + i) for b, n in enumerate(counts) for i in range(n)]
        self.options = {}
        if layout == "packed":
            self.options["query_starts"] = torch.tensor([0, *itertools.accumulate(counts)]).int()
            self.queries += [(1, -1)] * 2  # padding tokens see nothing, like the empty request

    def slot(self, request, position):
        if position < 0:
            return -1
        return int(self.table[request, position // PAGE]) * PAGE + position % PAGE

    def query(self, heads, size):
        q = torch.randn(len(self.queries), heads, size)
        return q.unflatten(0, (4, 3)) if self.layout == "speculative" else q

    def attend(self, q, k, v, scale, keys=None, adjust=lambda s, distance: s, sinks=None):
        """In float64, with `k` and `v` as [cached tokens, kv_heads, size], request by request."""
        outs, lses, heads = [], [], q.shape[-2]
        for i, (row, (b, at)) in enumerate(zip(q.flatten(0, -3), self.queries, strict=True)):
            seen = torch.tensor(list(keys(i, b, at) if keys else range(at + 1))).long()
            ks, vs = (x.split(LENS)[b][seen].double() for x in (k, v))
            ks, vs = (x.repeat_interleave(heads // x.shape[1], 1) for x in (ks, vs))
            weights = adjust((ks * row).sum(-1) * scale, (at - seen).abs()[:, None]).exp()
            total = weights.sum(0) + (0 if sinks is None else sinks.exp())
            outs.append((weights[..., None] * vs / total[:, None]).sum(0))
            lses.append(total.log())
        shape = q.shape[:-1]
        return torch.stack(outs).view(*shape, -1).float(), torch.stack(lses).view(shape).float()


def kv_history(batch, dtype=torch.float32, block_scales=False):
    """A filled cache, and the keys and values that it stands for."""
    cache = P.allocate_kv_cache(
        POOL, PAGE, 2, 8, dtype=dtype, value_size=6, block_scales=block_scales
    )
    if block_scales:
        cache.value_block_scale.uniform_(0.5, 2)
    written = torch.randn(sum(LENS), 2, 8), torch.randn(sum(LENS), 2, 6)
    P.write_kv_cache(cache, *written, batch.slots)
    k, v = (x.flatten(0, 1)[batch.slots].float() for x in cache[:2])
    if cache.key_scale is not None:
        k = k * cache.key_scale.flatten(0, 1)[batch.slots, :, None]
        v = v * cache.value_scale.flatten(0, 1)[batch.slots, :, None]
    if block_scales:
        v = v * cache.value_block_scale[batch.slots // PAGE]
    assert_close((k, v), written, rtol=0.07, atol=0.07)
    return cache, k, v


def mla_history(batch, dtype):
    """A filled cache, its options, and the rows [tokens, 1, 256 + 8] that it stands for."""
    cache = P.allocate_mla_cache(POOL, PAGE, 256, 8, dtype=dtype)
    options = {"cache_scale": torch.tensor([0.02])} if dtype == FP8 else {}
    written = torch.randn(sum(LENS), 264)
    P.write_mla_cache(cache, written[:, :256], written[:, 256:], batch.slots, **options)
    rows = cache.flatten(0, 1)[batch.slots]
    if dtype == torch.uint8:
        scales = rows[:, 256:264].view(torch.float32).repeat_interleave(128, 1)
        parts = rows[:, :256].view(FP8).float() * scales, rows[:, 264:].view(torch.bfloat16)
        rows = torch.cat(parts, 1)
    rows = rows.float() * options.get("cache_scale", 1)
    assert_close(rows, written, rtol=0.07, atol=0.01)
    return cache, options, rows[:, None]


SLOPES, SINKS = torch.linspace(0.1, 0.6, 6), torch.linspace(-1, 3, 6)
VARIANTS = {
    "plain": ({}, {}),
    "window": ({"window": 5}, {"keys": lambda i, b, at: range(max(0, at - 4), at + 1)}),
    "encoder": ({"causal": False}, {"keys": lambda i, b, at: range(LENS[b])}),
    "encoder_window": (
        {"causal": False, "window": 2},
        {"keys": lambda i, b, at: [n for n in range(LENS[b]) if abs(n - at) < 2]},
    ),
    "alibi": ({"alibi_slopes": SLOPES}, {"adjust": lambda s, distance: s - SLOPES * distance}),
    "soft_cap": ({"soft_cap": 1.5}, {"adjust": lambda s, distance: 1.5 * (s / 1.5).tanh()}),
    "sinks": ({"sinks": SINKS}, {"sinks": SINKS}),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_row_format = pytest.mark.parametrize("dtype", [torch.float32, FP8, torch.uint8])


@every_layout
@pytest.mark.parametrize("variant", VARIANTS)
def test_paged_attention(layout, variant):
    batch, (options, meaning) = Batch(layout), VARIANTS[variant]
    (cache, k, v), q = kv_history(batch), batch.query(6, 8)
    options = {**options, **batch.options, "return_lse": True}
    got = P.paged_attention(q, cache, batch.table, batch.lens, **options)
    assert_close(got, batch.attend(q, k, v, 8**-0.5, **meaning))


@pytest.mark.parametrize("block_scales", [False, True])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e4m3fnuz, torch.int8])
def test_quantised_attention(dtype, block_scales):
    batch = Batch()
    (cache, k, v), q = kv_history(batch, dtype, block_scales), batch.query(6, 8)
    want, _ = batch.attend(q, k, v, 0.2)
    assert_close(P.paged_attention(q, cache, batch.table, batch.lens, scale=0.2), want)
    blocks = P.build_flat_blocks(batch.table, batch.lens, PAGE)
    assert_close(P.flat_paged_attention(q, cache, blocks, scale=0.2), want)


def test_flat_metadata():
    table, lens = torch.tensor([[7, 3], [-1, -1], [5, -1]]), torch.tensor([3, 0, 2])
    blocks = P.build_flat_blocks(table, lens, 2, entries=4, padding_block=9, alibi=True)
    assert blocks.block_list.tolist() == [7, 3, 5, 9]
    assert blocks.block_groups.tolist() == [0, 0, 2, 3]
    assert blocks.block_usage.tolist() == [2, 1, 2, 1]
    assert blocks.block_mapping.tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert blocks.alibi_blocks[:3].tolist() == [[-2, -1], [0, 1], [-1, 0]]
    with pytest.raises(RuntimeError, match="entries"):
        P.build_flat_blocks(table, lens, 2, entries=2)


@pytest.mark.parametrize("variant", ["plain", "alibi"])
def test_flat_attention(variant):
    batch, (options, meaning) = Batch(), VARIANTS[variant]
    (cache, k, v), q = kv_history(batch), batch.query(6, 8)
    blocks = P.build_flat_blocks(batch.table, batch.lens, PAGE, entries=13, alibi=True)
    want = batch.attend(q, k, v, 8**-0.5, **meaning)
    assert_close(P.flat_paged_attention(q, cache, blocks, return_lse=True, **options), want)
    gaudi = blocks._replace(
        block_groups=blocks.block_groups.masked_fill(blocks.block_groups == 4, -1),
        block_usage=blocks.block_usage.bfloat16(),
    )
    assert_close(P.flat_paged_attention(q, cache, gaudi, return_lse=True, **options), want)


def test_flat_attention_keeps_nan_to_its_request():
    batch = Batch()
    (cache, _, _), q = kv_history(batch), batch.query(6, 8)
    poisoned = int(batch.table[0, 0])
    cache.value[poisoned] = torch.nan
    blocks = P.build_flat_blocks(batch.table, batch.lens, PAGE, padding_block=poisoned)
    out = P.flat_paged_attention(q, cache, blocks)
    assert out.isnan().flatten(1).any(1).tolist() == [True, False, False, False]


@every_layout
@every_row_format
def test_mla_attention(layout, dtype):
    batch = Batch(layout)
    (cache, options, rows), q = mla_history(batch, dtype), batch.query(3, 264)
    options |= {"scale": 0.07, "latent_size": 256, "return_lse": True}
    want = batch.attend(q, rows, rows[..., :256], 0.07)
    assert_close(
        P.mla_attention(q, cache, batch.table, batch.lens, **options, **batch.options), want
    )
    if layout == "decode":
        blocks = P.build_flat_blocks(batch.table, batch.lens, PAGE)
        assert_close(P.flat_mla_attention(q, cache, blocks, **options), want)


@every_layout
@every_row_format
def test_sparse_mla_attention(layout, dtype):
    batch = Batch(layout)
    (cache, options, rows), q = mla_history(batch, dtype), batch.query(3, 264)
    options |= {"scale": 0.07, "latent_size": 256, "return_lse": True, **batch.options}
    indices = torch.stack([torch.randperm(20)[:9] for _ in batch.queries])
    indices[indices > torch.tensor(batch.queries)[:, 1:]] = -1
    want = batch.attend(
        q, rows, rows[..., :256], 0.07, lambda i, b, at: indices[i][indices[i] >= 0].tolist()
    )
    assert_close(P.sparse_mla_attention(q, cache, batch.table, indices, **options), want)


def test_merge_ignores_an_empty_part_whatever_it_holds():
    scores, values = torch.randn(2, 5), torch.randn(2, 5, 3)
    outs = torch.cat([(scores.softmax(-1)[:, None] @ values)[:, 0], torch.full((1, 3), torch.nan)])
    lses = torch.cat([scores.logsumexp(-1), torch.tensor([-torch.inf])])
    want = scores.flatten().softmax(0) @ values.flatten(0, 1), scores.flatten().logsumexp(0)
    assert_close(P.merge_attention(outs, lses), want)
    assert_close(P.merge_attention(outs[2:], lses[2:]), (torch.zeros(3), lses[2]))


@every_layout
@pytest.mark.parametrize(
    ("size", "top", "chunk_size", "ue8m0"),
    [(32, 6, None, True), (256, 6, 3, False), (32, 25, 2, False)],
)
def test_indexer_step(layout, size, top, chunk_size, ue8m0):
    batch, cache = Batch(layout), P.allocate_indexer_cache(POOL, PAGE, size)
    slots = torch.tensor([batch.slot(b, at) for b, at in batch.queries])
    tokens, keys = len(slots), torch.randn(POOL * PAGE, size)
    old = batch.slots[~torch.isin(batch.slots, slots)]
    P.write_indexer_cache(cache, keys[old], old, ue8m0=ue8m0)
    q, weights = batch.query(5, size).to(FP8), torch.randn(tokens, 5)
    out = torch.full((tokens + 2, top), 99, dtype=torch.int32)
    step = q, weights, keys[slots], cache, slots, batch.table, batch.lens, out
    result = P.sparse_indexer(*step, ue8m0=ue8m0, chunk_size=chunk_size, **batch.options)

    assert torch.equal(result, out[:tokens]) and (out[tokens:] == 99).all()
    groups = keys.unflatten(1, (-1, min(size, 128)))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    scales = 2 ** scales.log2().ceil() if ue8m0 else scales
    keys = ((groups / scales).to(FP8).double() * scales).flatten(1)
    for i, (b, at) in enumerate(batch.queries):
        seen = keys[[batch.slot(b, n) for n in range(at + 1)]]
        logits = weights[i].double() @ (q.flatten(0, -3)[i].double() @ seen.T).relu()
        if len(logits) <= top:
            assert out[i].tolist() == [*range(len(logits)), *[-1] * (top - len(logits))]
        else:
            assert len(set(out[i].tolist())) == top and out[i].min() >= 0
            assert_close(logits[out[i]].sort(descending=True).values, logits.topk(top).values)


@pytest.mark.parametrize(
    "kind, new", [("decoder", 5), ("encoder", 5), ("encoder_only", 5), ("encoder_decoder", 9)]
)
def test_each_supported_type_of_attention(kind, new):
    assert P.supports_attention_type(kind) and not P.supports_attention_type("linear")
    cache, q = P.KVCache(*torch.randn(2, 2, PAGE, 2, 8)), torch.randn(1, new, 2, 8)
    table, lens, causal = torch.tensor([[0, 1]]), torch.tensor([5]), kind == "decoder"
    got = P.paged_attention(q, cache, table, lens, causal=causal)
    heads_first = (x.transpose(1, 2) for x in (q, *(x.view(1, 8, 2, 8)[:, :5] for x in cache[:2])))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
    assert_close(got, want.transpose(1, 2))


def test_indexer_runs_on_meta_tensors():
    with torch.device("meta"):
        tokens, out = 8192, torch.empty(9000, 2048, dtype=torch.int32)
        result = P.sparse_indexer(
            torch.empty(tokens, 64, 128, dtype=FP8),
            torch.empty(tokens, 64),
            torch.empty(tokens, 128),
            P.allocate_indexer_cache(10**6, 64),
            *(torch.empty(size, dtype=torch.int32) for size in [tokens, (3, 2560), 3]),
            out,
            query_starts=torch.empty(4, dtype=torch.int32),
        )
    assert (result.shape, result.dtype, result.is_meta) == ((tokens, 2048), torch.int32, True)


def test_context_rows_are_ordered_by_request_then_rank():
    chunk = P.plan_context_chunk([[3, 2], [2, 1]], 1)
    assert chunk.row_indices.tolist() == [0, 1, 2, 5, 6, 3, 4, 8]
    assert chunk.cu_seq_lens.tolist() == [0, 5, 8]
    chunk = P.plan_context_chunk([[9, 5], [2, 0]], 1, starts=[4, 1], size=3)
    assert chunk.row_indices.tolist() == [0, 1, 2, 4, 3]
    assert (chunk.requests.tolist(), chunk.positions.tolist()) == ([0, 0, 0, 1], [4, 0, 0, 0])


@every_row_format
@pytest.mark.parametrize("start", [0, 5, 50])
def test_gather_and_expand_on_one_rank(dtype, start):
    batch = Batch()
    (cache, options, rows), weight = mla_history(batch, dtype), torch.randn(3 * 11, 256) / 16
    chunk = P.plan_context_chunk([[n] for n in LENS], starts=start, size=9)
    gathered = P.gather_context(cache, batch.table, chunk, torch.empty(99, 528).bfloat16())
    sizes = {"num_heads": 3, "rope_size": 8, "value_size": 4}
    k, v = P.expand_context(gathered, chunk.row_indices, weight, **sizes, **options)
    rows = torch.cat([x[start : start + 9, 0] for x in rows.split(LENS)])
    for head, part in enumerate(weight.split(11)):
        assert_close(k[:, head], torch.cat([rows[:, :256] @ part[:7].T, rows[:, 256:]], 1))
        assert_close(v[:, head], rows[:, :256] @ part[7:].T)


def test_library_imports_no_part_of_the_compiler():
    source = "".join(path.read_text() for path in Path(P.__file__).parent.glob("*.py"))
    imports = re.findall(r"^\s*(?:from|import) (compile_paged\S*)", source, re.MULTILINE)
    assert imports and all(name.startswith("compile_paged.functional.") for name in imports)
