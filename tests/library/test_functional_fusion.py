"""Every function of the library traces as one graph, fuses, and gives eager's results."""

import copy
import inspect
from functools import partial
from pathlib import Path

import harness
import pytest
import torch
from torch.fx.experimental import _config as shapes
from torch.utils._pytree import tree_leaves

import compile_paged
from compile_paged import compiler
from compile_paged import functional as P
from compile_paged.ir.expr import TRUE
from compile_paged.options import parse

FP8, PAGE, POOL, LATENT, ROPE = torch.float8_e4m3fn, 16, 37, 256, 24
ROW_FORMATS = {"float": torch.float32, "fp8": FP8, "packed": torch.uint8}
# Lengths, and each request's new tokens when packed. Two batches, to try dynamic shapes.
BATCHES = [([45, 0, 64], [7, 0, 1]), ([3, 101, 16, 33, 70], [3, 2, 1, 0, 9])]
CASES = {}


def batch(size, layout, heads, head_size):
    """A query, a table with -1 in its unused entries, lengths, and the layout's option."""
    lens, counts = map(torch.tensor, BATCHES[size])
    width = -(-int(lens.max()) // PAGE)
    table = torch.randperm(POOL)[: len(lens) * width].view(-1, width).int()
    table[torch.arange(width) * PAGE >= lens[:, None]] = -1
    leading = {"decode": [len(lens)], "speculative": [len(lens), 2], "packed": [counts.sum() + 2]}
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    options = {"query_starts": starts.int()} if layout == "packed" else {}
    return torch.randn(*leading[layout], heads, head_size), table, lens.int(), options


def some_slots(tokens, real=True):
    slots = torch.randperm(POOL * PAGE)[:tokens].clone()
    slots[:: 3 if real else 1] = -1
    return slots


def kv_cache(dtype=torch.float32, block_scales=False):
    cache = P.allocate_kv_cache(POOL, PAGE, 2, 32, dtype=dtype, block_scales=block_scales)
    if block_scales:
        cache.value_block_scale.uniform_(0.5, 2)
    P.write_kv_cache(cache, *torch.randn(2, POOL * PAGE, 2, 32), torch.arange(POOL * PAGE))
    return cache


def mla_cache(rows):
    cache = P.allocate_mla_cache(POOL, PAGE, LATENT, ROPE, dtype=ROW_FORMATS[rows])
    options = {"cache_scale": torch.tensor(0.02)} if rows == "fp8" else {}
    history = torch.randn(POOL * PAGE, LATENT), torch.randn(POOL * PAGE, ROPE)
    P.write_mla_cache(cache, *history, torch.arange(POOL * PAGE), **options)
    return cache, options


def cases(kinds, **variants):
    """Register a builder of `(function, args, kwargs)` that must fuse as `kinds`."""

    def register(build):
        for name, arguments in variants.items():
            CASES[f"{build.__name__}-{name}"] = partial(build, **arguments), kinds
        return build

    return register


@cases(
    {"cache_write"},
    float={},
    all_padding={"real": False},
    fp8={"dtype": FP8},
    int8_block_scales={"dtype": torch.int8, "block_scales": True},
)
def write_kv_cache(size, real=True, **how):
    key, value = (torch.randn(7 + 4 * size, 2, 32) for _ in range(2))
    return P.write_kv_cache, (kv_cache(**how), key, value, some_slots(len(key), real)), {}


@cases({"cache_write"}, **{rows: {"rows": rows} for rows in ROW_FORMATS})
def write_mla_cache(size, rows):
    (cache, options), tokens = mla_cache(rows), 7 + 4 * size
    new = torch.randn(tokens, LATENT), torch.randn(tokens, ROPE)
    return P.write_mla_cache, (cache, *new, some_slots(tokens)), options


@cases({"block_copy"}, copy={"swap": False}, swap={"swap": True})
def move_blocks(size, swap):
    pools = [[kv_cache(), kv_cache(FP8, block_scales=True)] for _ in range(1 + swap)]
    pairs = torch.tensor([(1, 2), (2, 1), (3, 4), (4, 5), (3, 9)][: 3 + 2 * size])
    return P.swap_blocks if swap else P.copy_blocks, (*pools, pairs), {}


@cases(
    {"attention"},
    decode={},
    speculative_window={"layout": "speculative", "window": 20, "return_lse": True},
    packed={"layout": "packed"},
    encoder={"layout": "packed", "causal": False, "window": 9},
    alibi_cap={"alibi_slopes": torch.linspace(0.01, 0.3, 6), "soft_cap": 2.0},
    sinks={"sinks": torch.linspace(0, 4, 6), "return_lse": True},
    fp8={"dtype": FP8},
    int8_block_scales={"dtype": torch.int8, "block_scales": True},
)
def paged_attention(size, layout="decode", dtype=torch.float32, block_scales=False, **how):
    q, table, lens, options = batch(size, layout, 6, 32)
    return P.paged_attention, (q, kv_cache(dtype, block_scales), table, lens), how | options


@cases({"attention"}, float={}, fp8_alibi={"dtype": FP8, "alibi_slopes": torch.linspace(0, 0.3, 6)})
def flat_paged_attention(size, dtype=torch.float32, **how):
    def attend(q, cache, table, lens, **how):
        blocks = P.build_flat_blocks(table, lens, PAGE, alibi="alibi_slopes" in how)
        return P.flat_paged_attention(q, cache, blocks, **how)

    q, table, lens, _ = batch(size, "decode", 6, 32)
    return attend, (q, kv_cache(dtype), table, lens), how


@cases(
    {"attention"},
    float={"rows": "float", "layout": "packed"},
    fp8={"rows": "fp8", "layout": "speculative"},
    packed={"rows": "packed", "layout": "decode"},
)
def mla_attention(size, rows, layout):
    (cache, options), (q, table, lens, how) = mla_cache(rows), batch(size, layout, 6, LATENT + ROPE)
    attend = partial(P.mla_attention, scale=0.06, latent_size=LATENT, return_lse=True)
    return attend, (q, cache, table, lens), how | options


@cases({"attention"}, float={"rows": "float"}, packed={"rows": "packed"})
def flat_mla_attention(size, rows):
    (cache, _), (q, table, lens, _) = mla_cache(rows), batch(size, "decode", 6, LATENT + ROPE)
    attend = partial(P.flat_mla_attention, scale=0.06, latent_size=LATENT)
    return attend, (q, cache, P.build_flat_blocks(table, lens, PAGE)), {}


@cases(
    {"attention"},
    float={"rows": "float", "layout": "speculative"},
    packed={"rows": "packed", "layout": "packed"},
)
def sparse_mla_attention(size, rows, layout):
    (cache, _), (q, table, _, how) = mla_cache(rows), batch(size, layout, 6, LATENT + ROPE)
    indices = torch.randint(-20, 60, (q.shape[:-2].numel(), 19)).clamp(min=-1).int()
    indices[1] = -1
    attend = partial(P.sparse_mla_attention, scale=0.06, latent_size=LATENT)
    return attend, (q, cache, table, indices), how


@cases(
    {"cache_write", "indexer"},
    mixed={"layout": "packed", "ue8m0": True},
    speculative={"layout": "speculative"},
    two_scales={"layout": "decode", "head_size": 256},
    small_groups={"layout": "decode", "quant_block_size": 16},
)
def sparse_indexer(size, layout, head_size=64, **how):
    def select(*args, **how):
        chosen = P.sparse_indexer(*args, **how)
        chosen.copy_(chosen.sort().values)  # the order is free

    q, table, lens, options = batch(size, layout, 6, head_size)
    groups = {"quant_block_size": how.get("quant_block_size", 128)}
    cache, tokens = P.allocate_indexer_cache(POOL, PAGE, head_size, **groups), q.shape[:-2].numel()
    history = torch.randn(POOL * PAGE, head_size)
    P.write_indexer_cache(cache, history, torch.arange(POOL * PAGE), **groups)
    # Positive weights on six heads make ties at zero rare among the best.
    new = q.to(FP8), torch.rand(tokens, 6), torch.randn(tokens, head_size)
    out = torch.full((23, 12), 7, dtype=torch.int32)
    return select, (*new, cache, some_slots(tokens), table, lens, out), how | options


@cases({"cache_gather"}, float={"rows": "float"}, fp8={"rows": "fp8"})
def gather_context(size, rows):
    (cache, _), (_, table, lens, _) = mla_cache(rows), batch(size, "decode", 1, 1)
    chunk = P.plan_context_chunk(lens[:, None], starts=2, size=40)
    return P.gather_context, (cache, table, chunk, torch.ones(300, LATENT + ROPE)), {}


@cases({"mla_expand"}, **{rows: {"rows": rows} for rows in ROW_FORMATS})
def expand_context(size, rows):
    (cache, options), indices = mla_cache(rows), torch.randperm(POOL * PAGE)[: 21 + 30 * size].int()
    expand = partial(P.expand_context, num_heads=3, rope_size=ROPE, value_size=48)
    return expand, (cache.flatten(0, 1).clone(), indices, torch.randn(240, LATENT) / 16), options


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def assert_equals_eager(compiled, function, args, kwargs):
    """Results and mutated arguments alike; 8-bit caches and indices exactly."""
    copies = copy.deepcopy(args)
    want, got = (function(*copies, **kwargs), copies), (compiled(*args, **kwargs), args)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor):
            close = 2e-4 if b.dtype == torch.float32 else 0
            assert a.dtype == b.dtype
            torch.testing.assert_close(a.float(), b.float(), rtol=close, atol=close)


@pytest.mark.parametrize("name", CASES)
def test_fuses_and_equals_eager(name):
    build, kinds = CASES[name]
    function, args, kwargs = build(0)
    compiled, report = harness.fused(function, target="reference", fullgraph=True)
    with torch.device("cpu"):  # under a default device, Dynamo can trace fewer spellings
        assert_equals_eager(compiled, function, args, kwargs)
    assert {match.kind for match in report.matches} == kinds and not report.misses


@pytest.mark.parametrize(
    "name",
    [
        "write_kv_cache-fp8",
        "write_mla_cache-packed",
        "paged_attention-packed",
        "flat_paged_attention-float",
        "sparse_indexer-speculative",
        "gather_context-fp8",
        "expand_context-fp8",
    ],
)
def test_one_dynamic_graph_serves_every_batch(name):
    build, kinds = CASES[name]
    function, args, kwargs = build(0)
    compiled, report = harness.fused(function, dynamic=True)
    with shapes.patch(use_duck_shape=False):  # or sizes that happen to be equal must stay so
        assert_equals_eager(compiled, function, args, kwargs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_eager(compiled, function, *build(1)[1:])
    assert {match.kind for match in report.matches} == kinds and not report.misses


@pytest.mark.parametrize("size", [1, 1024, 1025])
def test_the_supported_head_sizes_are_those_that_fuse(size):
    cache = P.KVCache(*torch.randn(2, POOL, PAGE, 2, size))
    q, table, lens, _ = batch(0, "decode", 4, size)
    report = harness.check(P.paged_attention, q, cache, table, lens, target="reference")
    assert ("attention" in harness.kinds(report)) == (size in P.supported_head_sizes())


def fused_steps(function, *args, dynamic=False, **kwargs):
    """The steps of each fused op in the function's graph."""
    found = []

    def backend(gm, inputs):
        done = compiler.rewrite(gm, inputs, parse(None, {"target": "reference"}))
        found.extend(fusion.steps for fusion in done.fusions)
        return gm.forward

    torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs)
    return found


@pytest.mark.parametrize("name", ["paged_attention-packed", "mla_attention-packed"])
def test_attention_is_one_step_with_bounds_and_no_mask(name):
    function, args, kwargs = CASES[name][0](0)
    ((step,),) = fused_steps(function, *args, dynamic=True, **kwargs)
    assert step.live is TRUE and step.valid is TRUE and not step.hi.static


@pytest.mark.parametrize("name", ["write_kv_cache-fp8", "write_mla_cache-packed"])
def test_a_padded_write_is_one_masked_launch(name):
    function, args, _ = CASES[name][0](0)
    ((step,),) = fused_steps(function, *args)
    assert all(nest.valid is not TRUE and not nest.coupled for nest in step.nests)


def test_keys_and_values_in_one_tensor_are_written_in_one_launch():
    def write(stacked, new, slots):
        P.write_kv_cache(P.split_kv_cache(stacked), *new, slots)

    args = torch.randn(2, POOL, PAGE, 2, 32), torch.randn(2, 7, 2, 32), some_slots(7)
    harness.check(write, *args, target="reference")
    assert len(fused_steps(write, *args)) == 1


def test_a_read_between_two_writes_sees_only_the_first():
    def write(stacked, new, slots):
        stacked[0, slots] = new[0]
        between = stacked[:, slots] * 2
        stacked[1, slots] = new[1]
        return between

    args = torch.randn(2, POOL, 32), torch.randn(2, 3, 32), torch.tensor([4, 9, 1])
    assert "cache_write" in harness.kinds(harness.check(write, *args, target="reference"))


@pytest.mark.parametrize("filler", ["another value", "its own value"])
def test_padding_rows_that_do_change_the_cache_are_written(filler):
    def write(cache, new, slots, spare):
        source = torch.where(slots >= 0, torch.arange(len(slots)), spare)
        real, at = slots[source, None] >= 0, slots[source].clamp(min=0)
        cache[at] = torch.where(real, new[source], 7.0 if filler == "another value" else new)

    args = torch.zeros(9, 4), torch.randn(3, 4), torch.tensor([5, -1, 2]), torch.tensor(1)
    assert harness.kinds(harness.check(write, *args, target="reference")) == ["cache_write"]


def test_the_manual_example_runs_and_fuses():
    manual = (Path(__file__).parents[2] / "docs/functional.md").read_text()
    scope = {"__name__": "manual"}
    exec(manual.split("```python")[1].split("```")[0], scope)
    args = [scope[name] for name in ("q", "k", "v", "slots", "block_table")]
    report = compile_paged.explain(inspect.unwrap(scope["step"]))(*args, torch.tensor([1, 0]))
    assert harness.kinds(report) == ["attention", "cache_write"] and not report.misses
    assert all(f"`{name}`" in manual for name in P.__all__)
