"""Misses come from the final graph, so they do not depend on what a recogniser noticed."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from corpus.run import load
from harness import check, fused, kinds
from samples import DIM, HEADS, attend, batch, marked_line, masked, pages, sorted_scores
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import compile_paged
from compile_paged import compiler, lowering
from compile_paged.options import parse
from compile_paged.report import findings, misses
from compile_paged.report.outcome import Outcome

REFERENCE = {"target": "reference"}


def unrecognised(fn, *args):
    """The misses that `fn` would have if no recogniser said anything about it."""
    found = []

    def backend(gm, inputs):
        done = compiler.rewrite(gm, inputs, parse(None, REFERENCE))
        found.extend(misses.worded(misses.account(Outcome(gm, done.traced, done.plan))))
        return gm.forward

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.compile(fn, backend=backend, fullgraph=True)(*args)
    return found


@pytest.mark.parametrize(
    "name",
    [
        "attention/multiply_sum_head_7",
        "attention/static_cache_dense_mask",
        "attention/token_table",
        "indexer/packed_cache_step",
        "indexer/select_then_attend",
        "public/masked_gather_into_zeros",
        "public/mla_sliced_dense_caches",
        "serving/flat_block_list",
        "writes/scatter_head_major",
    ],
)
def test_what_fuses_would_otherwise_be_a_miss(name):
    case = load(Path(__file__).parents[1] / "corpus" / f"{name}.py")
    found = unrecognised(case.fn, *case.inputs(1, torch.device("cpu"), torch.float32))
    assert {miss.kind for miss in found} >= case.EXPECT.keys()


def truncated(q, k):
    return (q @ k.mT * 2).int().float()  # here


def in_integers(q, k):
    return (q.int() @ k.int().mT) / 64  # here


def by_distance(q, k):
    return -(q[..., None, :] - k[..., None, :, :]).abs().sum(-1)  # here


@pytest.mark.parametrize(
    "score, cause",
    [
        (truncated, "`to` makes whole numbers"),
        (in_integers, "`bmm` is fused only for floats"),
        (by_distance, "the terms of `sum` are no products"),
    ],
)
def test_a_miss_names_the_operation_that_stopped_it(score, cause):
    def fn(q, k_cache, v_cache, table, lens):
        return masked(score(q, pages(k_cache, table)), lens).softmax(-1) @ pages(v_cache, table)

    (miss,) = check(fn, *batch(), target="reference").misses
    assert cause in miss.reason and miss.source == marked_line(score)


def dense():
    return torch.randn(2, HEADS, 1, DIM), *torch.randn(2, 2, HEADS, 24, DIM).clone().unbind()


def growing(q, k_past, v_past):
    k = torch.cat([k_past, q * 2], 2)  # here
    v = torch.cat([v_past, q * 3], 2)
    return F.scaled_dot_product_attention(q, k, v), k, v


def flex(q, k, v):
    return flex_attention(q, k, v)  # here


def packed_words(q, k_words, v):
    codes = k_words[..., None] >> torch.arange(0, 32, 4)  # here
    return (q @ (codes & 15).flatten(-2).float().mT).softmax(-1) @ v


def pooled_keys(q, k, weights):
    blocks = k.unflatten(1, (-1, 4)).mean(2)  # here
    return ((q @ blocks.mT).relu() * weights).sum(1).topk(2).indices


def ragged_cat(cache, lens):
    return torch.cat([row[:n] for row, n in zip(cache, lens, strict=True)])  # here


def listed_pages(cache, tables, lens):
    rows = [torch.cat([cache[page] for page in table]) for table in tables]
    return torch.cat([x[:n] for x, n in zip(rows, lens, strict=True)])  # here


def distances(q, k_cache, v_cache, table, lens):
    scores = -torch.cdist(q, pages(k_cache, table))  # here
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def one_hot_pages(q, k_cache, v_cache, table, lens):
    picks = F.one_hot(table, len(k_cache)).float()
    k = torch.einsum("bwp,pnhd->bhwnd", picks, k_cache).flatten(2, 3)  # here
    v = torch.einsum("bwp,pnhd->bhwnd", picks, v_cache).flatten(2, 3)
    return masked(q @ k.mT, lens).softmax(-1) @ v


def in_a_branch(q, k_cache, v_cache, table, lens):
    def taken(q, k_cache, v_cache):
        return (q @ pages(k_cache, table).mT).softmax(-1) @ pages(v_cache, table)  # here

    return torch.cond(lens.max() > 0, taken, lambda q, *_: q.clone(), (q, k_cache, v_cache))


def dense_distances(q, k, v):
    scores = (q - k).square().sum(-1)  # here
    return (-scores[:, :, None]).softmax(-1) @ v


def votes(q, k, v):
    return (q @ k.mT).softmax(-1).sum(1)  # here


def normalised_latents(q, latent_cache, up):
    rows = F.layer_norm(latent_cache, (16,))  # here
    k = (rows @ up).unflatten(-1, (HEADS, DIM)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, k)


def one_hot_write(k_cache, new, position):
    return k_cache + F.one_hot(position, 24)[:, None, :, None] * new  # here


def flat_copy(k, new, slots):
    return k.index_copy(0, slots, new)  # here


def linear_over_keys(q, k, v):
    return q.relu() @ (k.relu().mT @ v)  # here


def projected_memory(x, old, wq, wkv):
    k, v = (torch.cat([old, x], 1) @ wkv).chunk(2, -1)  # here
    return (x @ wq @ k.mT).softmax(-1) @ v


def ints(high, *shape):
    return torch.randint(high, shape)


def words():
    q, _, v = dense()
    return q, torch.randint(2**31 - 1, (2, HEADS, 24, DIM // 8), dtype=torch.int32), v


def randoms(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


OVERLOOKED = {
    growing: ("attention", lambda: [x.clone() for x in dense()]),
    flex: ("attention", lambda: [x.clone() for x in dense()]),
    packed_words: ("attention", words),
    pooled_keys: ("indexer", randoms((2, HEADS, DIM), (2, 24, DIM), (2, HEADS, 1))),
    ragged_cat: ("cache_gather", lambda: (torch.randn(3, 24, HEADS, DIM), [5, 9, 2])),
    listed_pages: ("cache_gather", lambda: (batch()[1], [[1, 4], [3]], [19, 2])),
    distances: ("attention", batch),
    one_hot_pages: ("attention", batch),
    in_a_branch: ("attention", batch),
    dense_distances: ("attention", lambda: [x.clone() for x in dense()]),
    votes: ("attention", lambda: [x.clone() for x in dense()]),
    normalised_latents: ("attention", randoms((2, HEADS, 1, DIM), (2, 24, 16), (16, HEADS * DIM))),
    linear_over_keys: ("attention", lambda: [x.clone() for x in dense()]),
    projected_memory: ("attention", randoms((2, 3, DIM), (2, 24, DIM), (DIM, DIM), (DIM, 2 * DIM))),
    one_hot_write: (
        "cache_write",
        lambda: [*randoms((2, HEADS, 24, DIM), (2, HEADS, 1, DIM))(), ints(24, 2)],
    ),
    flat_copy: (
        "cache_write",
        lambda: [*randoms((24, HEADS, DIM), (2, HEADS, DIM))(), torch.tensor([7, 2])],
    ),
}


@pytest.mark.parametrize("fn", OVERLOOKED, ids=lambda fn: fn.__name__)
def test_no_cache_is_overlooked(fn):
    kind, inputs = OVERLOOKED[fn]
    (miss,) = unrecognised(fn, *inputs())
    assert miss.kind == kind and miss.reason and miss.advice
    assert miss.source == marked_line(fn), miss
    with torch.no_grad():
        report = compile_paged.explain(fn, options=REFERENCE)(*inputs())
    assert kind in kinds(report) or kind in [miss.kind for miss in report.misses]


def test_an_accumulating_write_is_a_miss_whose_advice_fuses():
    def adds(cache, slots, new):
        cache.index_add_(0, slots, new)  # here

    def assigns(cache, slots, new):
        cache[slots] = cache[slots] + new

    args = torch.randn(9, 4, HEADS, DIM), torch.tensor([7, 2]), torch.randn(2, 4, HEADS, DIM)
    (miss,) = check(adds, *args, target="reference").misses
    assert miss.source == marked_line(adds) and "cache[slots] + new" in miss.advice
    report = check(assigns, *args, target="reference")
    assert report.matches and not report.misses


def outside_the_branch(q, k_cache, v_cache, table, lens):
    taken = (q @ pages(k_cache, table).mT).softmax(-1) @ pages(v_cache, table)
    return torch.where(lens.max() > 0, taken, q)


def in_place(k_cache, new, position):
    k_cache[torch.arange(len(new)), :, position] = new[:, :, 0]


def keys_pooled_before(q, k, weights):
    return ((q @ k.mT).relu() * weights).sum(1).topk(2).indices


@pytest.mark.parametrize(
    "fn, advice, followed",
    [
        (in_a_branch, "`torch.where`", outside_the_branch),
        (one_hot_write, "in place", in_place),
        (flat_copy, "in place", lambda k, new, slots: k.index_copy_(0, slots, new)),
        (pooled_keys, "before the keys are written", keys_pooled_before),
    ],
)
def test_advice_works(fn, advice, followed):
    inputs = OVERLOOKED[fn][1]
    assert advice in unrecognised(fn, *inputs())[0].advice
    report = check(followed, *inputs(), target="reference")
    assert report.matches and not report.misses


def given_experts(x, up, down, chosen, weights):
    hidden = F.silu(torch.einsum("td,tkdi->tki", x, up[chosen]))
    return (torch.einsum("tki,tkid->tkd", hidden, down[chosen]) * weights.softmax(1)).sum(1)


def dispatched_experts(x, gate, experts, out):
    weights, chosen = (x @ gate).softmax(-1).max(-1)
    order = chosen.argsort()
    results = torch.bmm(x[order].view(len(experts), -1, DIM), experts).flatten(0, 1)
    return out.index_add_(0, order, results * weights[order, None])


def adapters(x, a, b, which, head):
    return ((x + x @ a[which] @ b[which]) @ head).topk(2)


def rotary(x, table, positions):
    return x * table[positions].flatten(2), table[positions]


def last_tokens(hidden, last, head):
    return (hidden[torch.arange(len(hidden)), last] @ head).argmax(-1)


def given_projections(q, k, v):
    weights = F.dropout((q @ k.mT).softmax(-1), 0.1)
    return weights @ v, F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def embedded_attention(tokens, table, wq, wk, bias, distance):
    x = table[tokens]
    q, k = x @ wq, x @ wk
    return (q @ k.mT + bias[distance]).sort(-1).values.softmax(-1) @ x


def recurrent_state(q, k, v, state, slots):
    old = state[slots]
    new = old + k[..., None] * (v - (old * k[..., None]).sum(-2))[..., None, :]
    return (q[..., None, :] @ new).squeeze(-2), new


def shuffled(images, order):
    return (images + images[order]) / 2


def routed_experts(x, gate, up, down):
    weights, chosen = (x @ gate).softmax(-1).topk(2)
    hidden = F.silu(torch.einsum("td,tkdi->tki", x, up[chosen]))
    return torch.einsum("tki,tkid,tk->td", hidden, down[chosen], weights)


def grouped_heads(q, k, v):
    weights = (q @ k.repeat_interleave(2, 1).mT).softmax(-1).cumsum(-1)
    return weights @ v.repeat_interleave(2, 1)


def linear_attention(q, k, v):
    return q.softmax(-1) @ (k.softmax(-2).mT @ v)


def kept_patches(x, kept):
    return x.gather(1, kept[..., None].expand(-1, -1, DIM))


def fused_gate_and_up(x, chosen, experts):
    return torch.einsum("td,tkgdi->tkgi", x, experts[chosen]).prod(2)


def rotation_matrices(x, table, positions):
    return (x.unflatten(-1, (-1, 1, 2)) * table[positions]).sum(-1)


def cached_angles(x, cos_cache, start):
    return x * cos_cache[:, start : start + 7]


def soft_experts(x, slots, experts):
    logits = torch.einsum("bmd,dnp->bmnp", x, slots)
    inputs = torch.einsum("bmd,bmnp->bnpd", x, logits.softmax(1))
    outputs = torch.einsum("bnpd,nde->bnpe", inputs, experts)
    return logits.flatten(2).softmax(-1) @ outputs.flatten(1, 2)


def headed_embedding(embedding, ids):
    return embedding[ids], F.layer_norm(embedding[ids].flatten(1, 2), (DIM,))


def over_an_encoder(x, encoded):
    return F.dropout((x @ encoded.mT).softmax(-1), 0.1) @ encoded


ORDINARY = {
    soft_experts: randoms((2, 10, DIM), (DIM, 4, 3), (4, DIM, DIM)),
    headed_embedding: lambda: [torch.randn(50, HEADS, DIM), ints(50, 2, 7)],
    over_an_encoder: randoms((2, 3, DIM), (2, 11, DIM)),
    given_experts: lambda: [
        *randoms((6, DIM), (4, DIM, 48), (4, 48, DIM))(),
        ints(4, 6, 2),
        torch.randn(6, 2, 1),
    ],
    dispatched_experts: randoms((8, DIM), (DIM, 4), (4, DIM, DIM), (8, DIM)),
    adapters: lambda: [
        *randoms((2, 7, DIM), (5, DIM, 8), (5, 8, DIM))(),
        ints(5, 2),
        torch.randn(DIM, 9),
    ],
    rotary: lambda: [torch.randn(2, 7, DIM), torch.randn(50, DIM // 2, 2), ints(50, 2, 7)],
    last_tokens: lambda: [torch.randn(2, 7, DIM), ints(7, 2), torch.randn(DIM, 9)],
    given_projections: randoms(*[(2, HEADS, 7, DIM)] * 3),
    embedded_attention: lambda: [
        ints(50, 2, 7),
        *randoms((50, DIM), (DIM, DIM), (DIM, DIM), (13,))(),
        ints(13, 7, 7),
    ],
    recurrent_state: lambda: [*randoms(*[(2, HEADS, DIM)] * 3, (5, HEADS, DIM, DIM))(), ints(5, 2)],
    routed_experts: randoms((6, DIM), (DIM, 8), (8, DIM, 48), (8, 48, DIM)),
    grouped_heads: randoms((2, 4, 7, DIM), *[(2, 2, 7, DIM)] * 2),
    linear_attention: randoms(*[(2, HEADS, 7, DIM)] * 3),
    kept_patches: lambda: [torch.randn(2, 30, DIM), ints(30, 2, 10)],
    fused_gate_and_up: lambda: [torch.randn(6, DIM), ints(8, 6, 2), torch.randn(8, 2, DIM, 48)],
    rotation_matrices: lambda: [*randoms((2, 7, DIM), (50, DIM // 2, 2, 2))(), ints(50, 2, 7)],
    cached_angles: lambda: [*randoms((2, 7, DIM), (1, 9, DIM))(), 1],
    shuffled: lambda: [torch.randn(4, 3, 8, 8), ints(4, 4)],
}


@pytest.mark.parametrize("fn", ORDINARY, ids=lambda fn: fn.__name__)
def test_ordinary_code_is_quiet(fn):
    compiled, report = fused(fn, target="reference", fullgraph=True)
    with torch.no_grad():
        compiled(*ORDINARY[fn]())
    assert not report.misses


def test_training_without_a_cache_is_quiet():
    layer = nn.TransformerDecoderLayer(DIM, HEADS, 64, batch_first=True)
    q, k, v = (torch.randn(2, HEADS, 7, DIM, requires_grad=True) for _ in range(3))
    for fn, args in [
        (layer, (torch.randn(2, 7, DIM), torch.randn(2, 11, DIM))),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), (q, k, v)),
        (lambda q, k, v: F.scaled_dot_product_attention(q[:, :, :3], k, v), (q, k, v)),
    ]:
        assert not compile_paged.explain(fn, options=REFERENCE)(*args).misses


def warned(fn, *calls, **options):
    compiled = torch.compile(fn, backend="paged", options=REFERENCE | options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for args in calls:
            compiled(*args)
    return [str(w.message) for w in caught if "paged" in str(w.message)]


@pytest.fixture
def no_inductor(monkeypatch):
    from compile_paged import handover

    monkeypatch.setattr(handover, "runner", lambda gm, *_, **__: gm.forward)


def test_misses_are_one_warning_of_one_line(no_inductor):
    for _ in range(2):
        (line,) = warned(sorted_scores, batch(), batch(dim=16), batch(torch.float16))
        assert "\n" not in line and "explain" in line
        assert marked_line(sorted_scores).rpartition("/")[2] in line
        torch.compiler.reset()
    assert not warned(attend, batch())


def test_misses_in_several_graphs_are_one_warning(no_inductor):
    def twice(q, *rest):
        q = sorted_scores(q, *rest)
        print(end="")
        return distances(q, *rest)

    assert len(warned(twice, batch())) == 1


def test_the_warning_about_gradients_names_no_grad(no_inductor):
    q, *rest = batch()
    (line,) = warned(attend, (q.requires_grad_(), *rest))
    assert "no_grad" in line and "explain" in line


def test_a_slow_path_is_in_the_match_and_the_table(monkeypatch):
    caution = "Keys are loaded a byte at a time; align the rows to 16 bytes."
    monkeypatch.setattr(lowering, "cautions", lambda *_: [caution])
    with torch.no_grad():
        report = compile_paged.explain(attend, options=REFERENCE)(*batch())
    assert report.matches[0].cautions == (caution,) and "1 on a slow path" in report.summary()
    assert "reference (slow path)" in str(report) and caution in str(report)
    assert caution in report.to_json()


def test_reference_on_an_accelerator_is_announced(no_inductor, monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "declines", lambda *_: "it is too wide")
    assert not warned(attend, batch(), target="auto")
    monkeypatch.setattr(findings, "_OWN_DEVICES", ())  # so that the CPU counts as one
    torch.compiler.reset()
    (line,) = warned(attend, batch(), target="auto")
    assert "'reference'" in line and "cpu: it is too wide" in line
    torch.compiler.reset()
    assert not warned(attend, batch(), target="reference")
