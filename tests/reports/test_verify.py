"""`verify` passes what the semantics allow, and catches a kernel that is wrong."""

import copy
from pathlib import Path

import pytest
import torch
from corpus.run import load
from harness import kinds
from samples import Layers, attend, batch, marked_line, masked, pages, step

import compile_paged
from compile_paged import ops
from compile_paged.ir.spec import Attention, Indexer, Scatter

pytestmark = pytest.mark.usefixtures("must_fuse")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def verified(fn, target="reference", **settings):
    return torch.compile(
        fn, backend="paged", options={"verify": True, "target": target}, **settings
    )


def case(name, dtype=torch.float32, device="cpu"):
    module = load(Path(__file__).parents[1] / "corpus" / f"{name}.py")
    return module.fn, module.inputs(1, torch.device(device), dtype)


@pytest.fixture
def sabotage(monkeypatch):
    """`sabotage(kind, damage)` lets `damage(buffers)` run after each kernel of that kind."""

    def install(kind, damage):
        sound = ops._kernels

        def kernels(text, device):
            is_hit = isinstance(ops._program(text).steps[0], kind)
            return [*sound(text, device), *[lambda buffers, sizes: damage(buffers)] * is_hit]

        monkeypatch.setattr(ops, "_kernels", kernels)

    return install


def where(fn):
    return marked_line(fn).rpartition("/")[2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_and_caches_are_those_of_a_plain_run(dynamic):
    model, inputs = Layers(3), Layers.inputs()
    eager = copy.deepcopy(model)
    got = verified(model, "auto", dynamic=dynamic)(*inputs), model.state_dict()
    torch.testing.assert_close(got, (eager(*inputs), eager.state_dict()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "attention/manual_softmax_lse_flat_slots",
        "hazards/empty_sequence_nan",
        "hazards/empty_sequence_uniform",
        "hazards/garbage_past_the_length",
        "indexer/packed_cache_step",
        "indexer/select_then_attend",
        "mla/expand_context",
        "mla/ragged_cache_gather",
        "public/loop_queries_padded_for_is_causal",
        "serving/loop_item_lengths",
        "writes/copy_blocks_overlapping",
        "writes/padding_filtered_by_mask",
    ],
)
def test_sound_kernels_pass(name):
    device, target = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "reference")
    fn, args = case(name, torch.bfloat16, device)
    options = {"verify": True, "target": target}
    assert compile_paged.explain(fn, fullgraph=True, options=options)(*args).matches


def test_eagers_own_rounding_of_large_scores_is_no_difference():
    q, *rest = batch(torch.bfloat16)
    q, rest[0] = q + 8, rest[0] + 8
    result = verified(attend)(q, *rest)
    assert (result - attend(q, *rest)).abs().max() > 0.2


def test_a_written_cache_gets_a_new_version():
    args = batch()
    verified(step)(*args)
    assert [x._version > 0 for x in args[:3]] == [False, True, True]


def test_random_numbers_are_drawn_once():
    def noisy(q, *rest):
        return step(q + torch.rand_like(q), *rest)

    args, results = batch(), []
    for fn in (noisy, verified(noisy)):
        torch.manual_seed(1)
        results.append((fn(*copy.deepcopy(args)), torch.rand(1)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("has_garbage", [False, True])
@pytest.mark.parametrize("dtype, error", [(torch.float32, 0.01), (torch.bfloat16, 0.2)])
def test_wrong_attention_is_caught_at_its_line(sabotage, dtype, error, has_garbage):
    args = batch(dtype)
    if has_garbage:  # in a page past the second request's length, which makes eager's row NaN
        args[2][args[3][1, -1]] = torch.nan
        assert attend(*args)[1].isnan().all()
    compiled = verified(attend)
    assert not compiled(*args).isnan().any()
    sabotage(Attention, lambda buffers: buffers[-1].view(3, -1)[1, 5].add_(error))
    with pytest.raises(
        compile_paged.VerifyError, match=f"{where(attend)}: fused attention.* 1 of "
    ):
        compiled(*args)


@pytest.mark.parametrize("is_stray", [False, True])
def test_one_wrong_bit_in_a_cache_is_caught(sabotage, is_stray):
    args = batch()
    slot = (int(args[3][1, 0]), 12 if is_stray else 8, 0, 0)
    sabotage(Scatter, lambda buffers: buffers[0].view(torch.int32)[slot].bitwise_xor_(1))
    with pytest.raises(compile_paged.VerifyError, match=f"{where(step)}: fused cache_write"):
        verified(step)(*args)


def test_either_value_may_win_a_slot_that_is_written_twice(sabotage):
    def write(cache, slots, rows):
        cache[slots] = rows

    rows = torch.randn(3, 4, 8)
    sabotage(Scatter, lambda buffers: buffers[0][5].copy_(rows[0]))
    cache = torch.zeros(9, 4, 8)
    verified(write)(cache, torch.tensor([5, 2, 5]), rows)
    assert torch.equal(cache[5], rows[0])
    with pytest.raises(compile_paged.VerifyError):
        verified(write)(cache, torch.tensor([4, 2, 5]), rows)


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda columns: columns[..., 0].copy_(columns[..., 1]), "twice"),
        (lambda columns: columns[..., 0].fill_(-1), "does not exist"),
        (lambda columns: columns.copy_(columns.flip(-1)), "elements differ"),
    ],
)
def test_a_wrong_top_k_is_caught(sabotage, damage, words):
    fn, args = case("indexer/unquantised")
    sabotage(Indexer, lambda buffers: damage(buffers[-1]))
    with pytest.raises(compile_paged.VerifyError, match=f"fused indexer.*{words}"):
        verified(fn)(*args)


def test_the_layer_at_fault_is_the_one_that_is_named(sabotage):
    def two(q, k_cache, v_cache, table, lens):
        q = attend(q, k_cache, v_cache, table, lens)
        weights = masked(q @ pages(v_cache, table).mT, lens).softmax(-1)
        return weights @ pages(k_cache, table)  # here

    factors = iter([1, 2])
    assert kinds(compile_paged.explain(two)(*batch())) == ["attention"] * 2
    sabotage(Attention, lambda buffers: buffers[-1].mul_(next(factors)))
    with pytest.raises(compile_paged.VerifyError, match=where(two)):
        verified(two)(*batch())
