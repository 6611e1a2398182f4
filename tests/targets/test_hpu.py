"""The `hpu` target on CPU tensors, with a stand-in for the bridge."""

import copy
import types

import gaudi_stand_in
import harness
import pytest
import torch
import vendor_cases as cases

from compile_paged import functional as P
from compile_paged import hpu_graph, lowering
from compile_paged.cli import selfcheck
from compile_paged.hpu import backend

aten = torch.ops.aten
STEP = types.SimpleNamespace(fn=cases.step)
ATTEND = types.SimpleNamespace(fn=cases.attend)


@pytest.fixture
def eager_mode():
    with gaudi_stand_in.bridge() as seen:
        yield seen


@pytest.fixture
def lazy_mode():
    with gaudi_stand_in.bridge(lazy=True) as seen:
        yield seen


def compiled(fn, **settings):
    return torch.compile(fn, backend="paged", options={"target": "hpu", "strict": True}, **settings)


def targets(gm):
    return {node.target for node in gm.graph.nodes}


def gathered_pages(gm):
    gathers = (n.meta["val"] for n in gm.graph.nodes if n.target is aten.index_select.default)
    return {len(x) for x in gathers if x.is_floating_point() and x.shape[1:] == (16 * 2 * 32,)}


@pytest.mark.parametrize(
    "name",
    [
        "attention/chunked_prefill_sdpa",
        "attention/manual_softmax_lse_flat_slots",
        "attention/packed_varlen",
        "attention/sliding_window_all_layers",
        "hazards/empty_sequence_uniform",
        "indexer/packed_cache_step",
        "mla/expand_context",
        "mla/fp8_latent",
        "serving/flat_block_list_mla",
        "writes/copy_blocks_overlapping",
        "writes/fp8_per_token_scale",
        "writes/padding_filtered_by_mask",
    ],
)
def test_the_bridge_gets_one_static_graph_that_it_can_keep_whole(eager_mode, name):
    module, args = cases.case(name)
    fullgraph = getattr(module, "FULLGRAPH", False)
    cases.assert_like_eager(module, compiled(module.fn, fullgraph=fullgraph), args)
    (gm,) = eager_mode.graphs
    assert not [node for node in gm.graph.nodes if gaudi_stand_in.runs_eagerly(node)]
    assert not gaudi_stand_in.copied_whole(gm)
    assert eager_mode.options == [{"force_static_compile": True}]


@pytest.mark.parametrize(
    "name",
    [
        "attention/x_split_key_cache",
        "hazards/negative_block_ids",
        "hazards/non_contiguous_inputs",
        "serving/loop_python_lengths",
        "writes/copy_blocks_overlapping",
    ],
)
def test_kernels_op_by_op(name):
    module, args = cases.case(name)
    report = harness.check(module.fn, *args, target="hpu")
    assert {match.target for match in report.matches} == {"hpu"}


@pytest.mark.parametrize("layout", ["apart", "stacked", "heads first"])
def test_writes_stay_in_place(eager_mode, layout):
    def fn(q, caches, table, ends, k, v, slots):
        for cache, new in zip(caches, (k, v), strict=True):
            cache[slots // 16, slots % 16] = new
        return cases.attend(q, *caches, table, ends)

    q, *caches, table, ends, k, v, slots = cases.step_inputs([5, 30])
    if layout == "heads first":
        caches = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in caches]
    args = q, torch.stack(caches) if layout == "stacked" else caches, table, ends, k, v, slots
    cases.assert_like_eager(types.SimpleNamespace(fn=fn), compiled(fn), args)
    (gm,) = eager_mode.graphs
    assert aten.index_copy.default in targets(gm) and not gaudi_stand_in.copied_whole(gm)


WRITES = {
    "heads first": lambda: (
        P.write_kv_cache,
        P.KVCache(*(torch.randn(9, 2, 16, 8).transpose(1, 2) for _ in range(2))),
        *torch.randn(2, 3, 2, 8),
    ),
    "packed rows": lambda: (
        P.write_mla_cache,
        P.allocate_mla_cache(9, 16, dtype=torch.uint8),
        torch.randn(3, 512),
        torch.randn(3, 64),
    ),
    "packed pages": lambda: (
        P.write_indexer_cache,
        P.allocate_indexer_cache(9, 16),
        torch.randn(3, 128),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_hpu_graph_writes_to_the_cache_itself(lazy_mode, name):
    write, *args = WRITES[name]()
    selfcheck.compare(write, (*args, torch.tensor([3, -1, 140])), hpu_graph(write))
    (gm,) = lazy_mode.graphs
    assert aten.index_put_.default in targets(gm) and not gaudi_stand_in.copied_whole(gm)


def test_a_compiled_swap_between_devices_is_waited_for(eager_mode):
    def swap(source, target):
        return [target.copy_(source[:2].to(target.device))]

    pools = [torch.zeros(3, 4), torch.zeros(2, 4, device="meta")]
    backend.runner(torch.fx.symbolic_trace(swap), pools, rewritten=False)(*pools)
    assert eager_mode.events == ["synchronize"]


def test_only_live_blocks_are_gathered(eager_mode):
    args = cases.attention_inputs([17, 1, 64], width=16)
    cases.assert_like_eager(ATTEND, compiled(cases.attend), args)
    assert gathered_pages(eager_mode.graphs[0]) == {8}  # 7 are live, and the table lists 48


def test_widths_and_lengths_share_a_recipe_within_a_bucket(eager_mode):
    step = compiled(cases.step, dynamic=True)
    # The last request is longer than its table, whose true width must then bound it.
    for lengths, width in (([70, 9, 1], 5), ([40, 30, 20], 8), ([3, 3, 500], 6)):
        cases.assert_like_eager(STEP, step, cases.step_inputs(lengths, width))
    assert len(eager_mode.graphs) == 1
    cases.assert_like_eager(STEP, step, cases.step_inputs([70, 70, 70], 5))
    assert len(eager_mode.graphs) == 2


def test_a_width_that_other_code_sees_is_not_rounded(eager_mode):
    def fn(*args):
        return cases.attend(*args), args[3].float().mean(1)

    attend = compiled(fn, dynamic=True)
    for width in (5, 6):
        args = cases.attention_inputs([20, 9, 1], width)
        cases.assert_like_eager(types.SimpleNamespace(fn=fn), attend, args)
    assert len(eager_mode.graphs) == 2


def test_a_loop_of_copies_takes_effect_in_order():
    def fn(cache):
        for source, target in [(0, 5), (5, 2), (2, 9), (9, 3), (1, 5)]:
            cache[target] = cache[source]

    report = harness.check(fn, torch.randn(12, 4, 2, 8), target="hpu", tolerance=0)
    assert harness.kinds(report) == ["block_copy"]


def test_keys_that_are_stacked_from_uneven_places():
    def fn(q, cache):
        k = torch.stack([cache[n] for n in (7, 2, 3, 11, 0)], 1)
        return (q @ k.mT).softmax(-1) @ k

    report = harness.check(fn, torch.randn(2, 3, 8), torch.randn(12, 2, 8), target="hpu")
    assert harness.kinds(report) == ["attention"]


def test_an_update_in_place_that_changes_the_strides_when_made_functional(eager_mode):
    fn, args = cases.restrided_queries()
    cases.assert_like_eager(types.SimpleNamespace(fn=fn), compiled(fn), args)


def test_lengths_that_the_graph_changes_are_not_counted_beforehand():
    def fn(q, k, v, table, ends):
        return cases.attend(q, k, v, table, ends.add_(90))

    args = cases.attention_inputs([1, 1], width=8)
    cases.assert_like_eager(types.SimpleNamespace(fn=fn), compiled(fn), args)


@pytest.mark.parametrize("fused", [False, True], ids=["aten", "fused"])
@pytest.mark.parametrize("tokens", [1, 20], ids=["decode", "prefill"])
def test_one_request_cannot_spoil_another(eager_mode, tokens, fused):
    lengths = [33, 0, 40, 25]
    q, k, v, table, ends = cases.attention_inputs(lengths, tokens=tokens)
    v[table[2, 0], 3] = torch.nan
    dirty = (cases.with_garbage(x, table, lengths) for x in (k, v))
    with gaudi_stand_in.fused_ops() if fused else torch.no_grad():
        got = compiled(cases.attend)(q, *dirty, table, ends)
        names = {t.name() for t in targets(eager_mode.graphs[0]) if "hpu" in str(t)}
    torch.testing.assert_close(got, cases.attend(q, k, v, table, ends), equal_nan=True)
    assert got.isnan().flatten(1).any(1).tolist() == [False, True, True, False]
    op = "hpu::block_softmax_adjustment" if tokens == 1 else "hpu::sdpa_recomp_fwd"
    assert names == ({op} if fused else set())


def test_a_bad_slot_raises_and_leaves_the_caches_alone():
    *args, slots = cases.step_inputs([5, 30])
    slots[1], before = 60 * 16, copy.deepcopy(args)
    with pytest.raises(IndexError):
        compiled(cases.step)(*args, slots)
    torch.testing.assert_close(args, before, rtol=0, atol=0)


@torch.inference_mode()
def test_inference_mode(eager_mode):
    cases.assert_like_eager(STEP, compiled(cases.step), cases.step_inputs([5, 30]))


def test_empty_shapes():
    for args in (cases.attention_inputs([], width=4), cases.attention_inputs([0, 0], width=2)):
        torch.compiler.reset()
        cases.assert_like_eager(ATTEND, compiled(cases.attend), args)


def test_a_python_float_may_change():
    def fn(q, scale, *rest):
        return cases.attend(q, *rest) * scale

    scaled, (q, *rest) = compiled(fn), cases.attention_inputs([5, 30])
    for scale in (0.5, 2.0, 3.0):
        torch.testing.assert_close(scaled(q, scale, *rest), fn(q, scale, *rest))


def test_a_graph_with_nothing_to_fuse_is_handed_over_too(eager_mode):
    assert compiled(torch.sin)(torch.zeros(2)).tolist() == [0, 0]
    assert aten.sin.default in targets(eager_mode.graphs[0])


def test_auto_chooses_hpu_for_hpu_tensors():
    assert lowering.resolve("auto", torch.device("hpu")) == "hpu"


def test_torch_compile_in_lazy_mode_names_the_setting(lazy_mode):
    with pytest.raises(Exception, match="PT_HPU_LAZY_MODE=0"):
        compiled(cases.attend)(*cases.attention_inputs([5]))


def test_hpu_graph_in_eager_mode_names_the_setting(eager_mode):
    with pytest.raises(RuntimeError, match="PT_HPU_LAZY_MODE=1"):
        hpu_graph(cases.attend)


def test_hpu_graph_without_the_bridge_says_how_to_get_it():
    with pytest.raises(RuntimeError, match="Intel's installer"):
        hpu_graph(cases.attend)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(32, 8)
        self.register_buffer("cache", torch.randn(2, 60, 16, 2, 32))

    def forward(self, q, table, ends, *, new):
        return {"y": self.out(cases.step(q, *self.cache, table, ends, *new))}


def test_hpu_graph_replays_one_graph_for_a_bucket(lazy_mode):
    layer = Layer()
    twin, graphed, got, want = copy.deepcopy(layer), hpu_graph(layer), [], []
    for lengths, width in (([70, 9], 5), ([40, 30], 7), ([41, 31], 7)):
        q, _, _, table, ends, *new = cases.step_inputs(lengths, width)
        got.append(graphed(q, table, ends, new=new))
        want.append(twin(q, table, ends, new=new))
    torch.testing.assert_close((got, layer.cache), (want, twin.cache))
    (gm,) = lazy_mode.graphs
    assert gathered_pages(gm) == {8} and aten.index_put_.default in targets(gm)
    assert not gaudi_stand_in.copied_whole(gm)
    assert type(layer.out.weight) is gaudi_stand_in.HabanaParameterWrapper
    assert not [node for node in gm.graph.nodes if gaudi_stand_in.runs_eagerly(node)]
    assert lazy_mode.events == ["mark_step", "replay", "mark_step"] * 3
    assert lazy_mode.options == [{"disable_tensor_cache": True}]


def test_hpu_graph_sees_changes_to_shared_weights(lazy_mode):
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    second.weight = first.weight
    model, x = torch.nn.Sequential(first, second), torch.randn(2, 4)
    graphed = hpu_graph(lambda x, bias: model(x) + bias)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(graphed(x, first.bias), model(x) + first.bias)
            first.weight.mul_(2)
    (gm,) = lazy_mode.graphs
    assert len(gm.graph.find_nodes(op="placeholder")) == 5  # two arguments, one weight, two biases


def test_hpu_graph_traces_again_when_the_code_takes_another_branch(lazy_mode):
    def fn(x, table):
        return x + 1 if table.shape[1] > 3 else x - 1

    graphed = hpu_graph(fn)
    results = [graphed(torch.zeros(()), torch.zeros(1, n).int()).item() for n in (5, 2, 6, 1)]
    assert results == [1, -1, 1, -1]


def test_hpu_graph_refuses_what_it_cannot_capture(lazy_mode):
    with pytest.raises(ValueError, match="static shapes"):
        hpu_graph(lambda x: x[x > 0])(torch.ones(3))
    with pytest.raises(ValueError, match="swap blocks outside"):
        hpu_graph(lambda a, b: b.copy_(a))(torch.ones(2, 2), torch.ones(2, 2, device="meta"))
    with pytest.raises(TypeError, match="cannot take a object"):
        hpu_graph(lambda x, _: x)(torch.ones(3), object())
    with pytest.raises(ValueError, match="no option 'target'"):
        hpu_graph(torch.sin, options={"target": "cpu"})
