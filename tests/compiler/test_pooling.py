"""Scores pooled into one for each key: block selection, and the attention that keys receive."""

import math

import harness
import pytest
import torch

from compile_paged.ir.spec import Attention, Indexer

BATCH, KV, GROUP, DIM, PAGE, WIDTH, KEPT = 3, 2, 4, 8, 5, 7, 3


def inputs(queries=6):
    """q is (request, KV head, group, query, feature). A summary is (page, KV head, feature)."""
    k, v = torch.randn(2, 29, PAGE, KV, DIM).unbind()
    table = torch.randperm(29)[: BATCH * WIDTH].view(BATCH, WIDTH)
    q = torch.randn(BATCH, KV, GROUP, queries, DIM)
    return q, k.clone(), v.clone(), k.amin(1), k.amax(1), table, torch.tensor([35, 17, 22])


def run(fn, args=None, dynamic=False):
    report = harness.check(fn, *(args or inputs()), target="reference", dynamic=dynamic)
    assert not report.misses
    return report


def spec_of(report, kind):
    (found,) = (match.spec for match in report.matches if match.kind == kind)
    return found


def gates(q, summary, table):
    return torch.einsum("bhgd,bphd->bhgp", q[:, :, :, 0], summary[table])


def best_head(q, low, high, table, lens):
    return gates(q, high, table).amax(2)


def mean_of_heads(q, low, high, table, lens):
    return gates(q, high, table).mean(2)


def one_query(q, low, high, table, lens):
    return torch.einsum("bhd,bphd->bhp", q[:, :, 0, 0], high[table])


def masked_before_the_maximum(q, low, high, table, lens):
    unused = torch.arange(WIDTH) * PAGE >= lens[:, None, None, None]
    return gates(q, high, table).masked_fill(unused, -math.inf).max(2).values


def first_page_always(q, low, high, table, lens):
    worth = gates(q, high, table).sum(2)
    worth[..., 0] = math.inf
    return worth


def upper_bound(q, low, high, table, lens):
    low, high = (x[table].transpose(1, 2)[:, :, None] for x in (low, high))
    return torch.maximum(q[:, :, :, :1] * low, q[:, :, :, :1] * high).sum(-1).amax(2)


def bound_chosen_by_sign(q, low, high, table, lens):
    low, high, q = *(x[table].transpose(1, 2)[:, :, None] for x in (low, high)), q[:, :, :, :1]
    return torch.where(q > 0, q * high, q * low).sum(-1).sum(2)


def shares_of_a_softmax(q, low, high, table, lens):
    return gates(q, high, table).softmax(-1).sum(2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "worth",
    [
        best_head,
        mean_of_heads,
        one_query,
        masked_before_the_maximum,
        first_page_always,
        upper_bound,
        shares_of_a_softmax,
    ],
)
def test_blocks_are_ranked_in_place_and_then_attended(worth, dynamic):
    def fn(q, k, v, low, high, table, lens):
        chosen = worth(q, low, high, table, lens).topk(KEPT).indices
        pages = table[:, None].expand(-1, KV, -1).gather(2, chosen)
        k, v = (cache[pages, :, torch.arange(KV)[:, None]].flatten(2, 3) for cache in (k, v))
        return (q[:, :, :, 0] @ k.mT).softmax(-1) @ v

    report = run(fn, dynamic=dynamic)
    assert spec_of(report, "indexer").rank.extent.attr == KEPT
    assert "attention" in harness.kinds(report)


def test_a_bound_that_is_chosen_by_sign_keeps_its_infinities():
    def fn(q, k, v, *rest):
        return bound_chosen_by_sign(q, *rest).topk(WIDTH).values

    q, k, v, low, high, table, lens = inputs()
    low[table[0, 0]], high[table[0, 0]] = math.inf, -math.inf
    assert harness.kinds(run(fn, (q, k, v, low, high, table, lens))) == ["indexer"]


def test_heads_with_keys_of_their_own_share_one_ranking():
    def fn(q, k, v, low, high, table, lens):
        return gates(q, high, table).amax((1, 2)).argsort(descending=True)[:, :KEPT]

    assert harness.kinds(run(fn)) == ["indexer"]


@pytest.mark.parametrize(("inner", "outer"), [(torch.sum, torch.amax), (torch.amax, torch.sum)])
def test_one_axis_is_summed_and_another_gives_its_maximum(inner, outer):
    def fn(q, k, v, low, high, table, lens):
        scores = torch.einsum("bhgd,bnd->bhgn", q[:, :, :, 0], high[table][:, :, 0]).relu()
        return outer(inner(scores, 2), 1).topk(KEPT)

    harness.check(fn, *inputs(), target="reference")


@pytest.mark.parametrize("pool", [torch.sum, torch.amax])
def test_heads_that_exceed_the_workspace_are_pooled_in_groups(pool, no_inductor, must_fuse):
    def fn(q, keys, table):
        return pool(torch.einsum("bhd,bnd->bhn", q, keys[table].flatten(1, 2)), 1).topk(KEPT)

    args = torch.randn(2, 5, 4), torch.randn(9, 8192, 4), torch.randint(9, (2, 8))
    options = {"target": "reference", "workspace_mib": 1, "strict": True}
    torch.testing.assert_close(
        torch.compile(fn, backend="paged", options=options)(*args)[0], fn(*args)[0]
    )


def test_a_router_is_no_indexer():
    def fn(x, weight):
        return (x @ weight.T).topk(2), (x @ weight.T).softmax(-1).mean(1).topk(2)

    assert not run(fn, (torch.randn(3, 5, 8), torch.randn(6, 8))).matches


def weights_and_values(q, k, v, table, lens, fill=-math.inf):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2)[:, :, None] for cache in (k, v))
    last = lens[:, None] - q.shape[3] + torch.arange(q.shape[3])
    dead = torch.arange(k.shape[3]) > last[:, None, None, :, None]
    return (q @ k.mT * 0.3).masked_fill(dead, fill).softmax(-1), v


@pytest.mark.parametrize(
    "pool",
    [
        lambda p: p.sum(3),
        lambda p: p.mean((2, 3)),
        lambda p: p.sum(3).mean((1, 2)),
        lambda p: p[..., -2:, :-2].sum(-2),
        lambda p: p.amax(2),
    ],
    ids=["queries", "group", "all_heads", "last_queries", "best_head"],
)
def test_probabilities_are_pooled_beside_the_attention(pool):
    def fn(q, k, v, low, high, table, lens):
        weights, v = weights_and_values(q, k, v, table, lens)
        return weights @ v, pool(weights)

    assert harness.kinds(run(fn)) == ["attention", "indexer"]


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("dynamic", "step"), [(False, Indexer), (True, Attention)])
def test_a_row_with_no_live_key_reaches_the_sums_as_in_eager(fill, dynamic, step):
    def fn(q, k, v, low, high, table, lens):
        return weights_and_values(q, k, v, table, lens, fill)[0].sum(3)

    report = run(fn, (*inputs(11)[:-1], torch.tensor([35, 4, 22])), dynamic)
    assert isinstance(spec_of(report, "indexer"), step)
