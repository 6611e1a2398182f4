"""Faults that hand-written kernels have shipped with, on every target that runs here."""

import importlib.util

import harness
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from compile_paged import compiler, ops, options
from compile_paged import functional as P

INTERPRETS = importlib.util.find_spec("triton") and not torch.cuda.is_available()
everywhere = pytest.mark.parametrize("target", ["reference", "cpu", *["triton"] * bool(INTERPRETS)])


def attend(q, k_cache, v_cache, table, lens, window):
    k, v = (cache[table].flatten(1, 2) for cache in (k_cache, v_cache))
    scores = torch.einsum("bkgd,bnkd->bkgn", q.unflatten(1, (k.shape[2], -1)), k) / 4
    age = lens[:, None, None, None] - 1 - torch.arange(k.shape[1])
    weights = scores.masked_fill((age < 0) | (age >= window), -torch.inf).softmax(-1)
    return torch.einsum("bkgn,bnkd->bkgd", weights, v)


def requests(lens, page, heads, kv_heads, dim):
    """K and V are interleaved views of one tensor."""
    width = -(-max(lens) // page) + 1
    cache = torch.randn(len(lens) * width, page, kv_heads, dim, 2)
    table = torch.randperm(len(cache)).view(-1, width).clone()
    return torch.randn(len(lens), heads, dim), cache, table, torch.tensor(lens)


@everywhere
@pytest.mark.parametrize(
    ("page", "heads", "kv_heads", "dim", "window"),
    [(16, 4, 2, 16, 16), (7, 40, 2, 24, 17), (1, 3, 3, 1, 1), (5, 1, 1, 256, 1000)],
)
def test_nan_outside_the_window_never_spreads(target, page, heads, kv_heads, dim, window):
    """The lengths lie on both sides of each edge. A padding row of length 0 is NaN, as in eager."""
    q, cache, table, lens = requests([1, 15, 16, 0, 17, 18, 33, 130], page, heads, kv_heads, dim)
    want = attend(q, *cache.unbind(-1), table, lens, window)
    age = lens[:, None] - 1 - torch.arange(table.shape[1] * page)
    slots = (table[..., None] * page + torch.arange(page)).flatten(1)
    cache.flatten(0, 1)[slots[(age < 0) | (age >= window)]] = torch.nan
    run, report = harness.fused(attend, target=target)
    got, again = (run(q, *cache.unbind(-1), table, lens, window) for _ in range(2))
    assert [m.target for m in report.matches] == [target]
    assert want.isnan().flatten(1).any(1).tolist() == (lens == 0).tolist()
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4, equal_nan=True)
    assert torch.equal(got.view(torch.int32), again.view(torch.int32))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.usefixtures("must_fuse")
def test_a_length_past_the_table_reads_only_the_table(target):
    q, cache, table, _ = requests([9, 20], 4, 2, 1, 8)
    lens = torch.tensor([10**6, -5])
    harness.check(attend, q, *cache.unbind(-1), table, lens, 10**7, target=target)


def select(q, weights, cache, table, lens, count):
    k = cache[table].flatten(1, 2)
    logits = ((q @ k.mT).relu() * weights[..., None]).sum(1)
    return logits.masked_fill(torch.arange(k.shape[1]) >= lens[:, None], -torch.inf).topk(count)


@everywhere
def test_top_k_tells_low_bits_apart_and_may_exceed_the_context(target):
    cache, table = torch.zeros(8, 16, 16), torch.randperm(8).view(2, 4).clone()
    cache[..., 0] = 1 + torch.randperm(128).view(8, 16) * 2.0**-23
    q, weights = torch.eye(16)[:2].repeat(2, 1, 1), torch.ones(2, 2)
    args = q, weights, cache, table, torch.tensor([61, 5]), 20
    run, report = harness.fused(select, target=target)
    got, want = run(*args), select(*args)
    assert [(m.kind, m.target) for m in report.matches] == [("indexer", target)]
    assert torch.equal(got.values, want.values)
    live = want.values.isfinite()
    assert torch.equal(got.indices[live], want.indices[live])
    assert len(set(got.indices[1].tolist()) & set(range(64))) == 20


@everywhere
@pytest.mark.parametrize("slots", [[-1], [5], [-1, 2, -1]])
def test_a_filtered_write_skips_padding(target, slots):
    def write(cache, slots, new):
        cache[slots[slots >= 0]] = new[slots >= 0]

    args = torch.randn(9, 1, 1), torch.tensor(slots), torch.randn(len(slots), 1, 1)
    report = harness.check(write, *args, target=target, fullgraph=True)
    assert harness.kinds(report) == ["cache_write"]


def test_position_buckets_are_eagers():
    """log(16 / 8) / log(4) * 2 is exactly 1, so one bit less would be another bucket."""

    def biased(q, cache, table, biases):
        k = cache[table].flatten(1, 2)
        buckets = (((torch.arange(k.shape[1]) + 8) / 8).log() / torch.tensor(4.0).log() * 2).long()
        return (q @ k.mT + biases[buckets]).softmax(-1) @ k

    args = torch.randn(2, 3, 8), torch.randn(8, 32, 8), torch.arange(8).view(2, 4)
    args += (torch.randn(9) * 9,)
    assert harness.kinds(harness.check(biased, *args)) == ["attention"]


def test_a_symbolic_extent_of_one_broadcasts():
    def scaled(q, cache, table):
        rows = cache[table].flatten(1, 2)
        k = rows[..., : q.shape[-1]] * rows[..., q.shape[-1] :]
        return (q @ k.mT).softmax(-1) @ k

    args = torch.randn(2, 3, 8), torch.randn(11, 4, 9), torch.arange(10).view(2, 5).clone()
    assert harness.kinds(harness.check(scaled, *args, dynamic=True)) == ["attention"]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.arguments[op] = args
        return op(*args, **(kwargs or {}))


def test_every_op_passes_opcheck():
    def everything(q, cache, table, mask, rows, weight):
        cache[table[:, 0], 1] = q[:, 0]
        k = cache[table].flatten(1, 2)
        out = (q @ k.mT).masked_fill(mask, -torch.inf).softmax(-1) @ k
        best = select(q, q[..., 0], cache, table, rows[:2] + 9, 4)
        gathered = cache[table[rows % 2, rows // 16], rows % 16]
        sizes = {"num_heads": 2, "rope_size": 4, "value_size": 3}
        return out, best, gathered, P.expand_context(cache[0], rows, weight, **sizes)

    args = torch.randn(2, 3, 16), torch.randn(40, 16, 16), torch.arange(40).view(2, 20)
    args += torch.rand(2, 1, 320) < 0.5, torch.arange(7), torch.randn(10, 12)
    graphs = []

    def backend(gm, inputs):
        graphs.append((compiler.rewrite(gm, inputs, options.parse(None, None)).rewritten, inputs))
        return gm.forward

    torch.compile(everything, backend=backend)(*args)
    ((rewritten, inputs),) = graphs
    with Calls() as calls:
        rewritten(*inputs)
    for op in (*ops.PURE.values(), ops.STORE):
        torch.library.opcheck(op, calls.arguments[op])
    torch.library.opcheck(ops.SDPA, tuple(torch.randn(3, 1, 2, 4, 8)))
