"""Graph breaks that cost a fusion are misses, and their advice is run here."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import kinds
from samples import DIM, HEADS, attend, batch, marked_line, masked, pages
from torch._dynamo.exc import BackendCompilerFailed

import compile_paged
from compile_paged import functional

REFERENCE = {"target": "reference"}
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def explain(fn, *args, **settings):
    return compile_paged.explain(fn, options=REFERENCE, **settings)(*args)


def after_the_gather(q, k_cache, v_cache, table, lens):
    k, v = pages(k_cache, table), pages(v_cache, table)
    print(end="")  # here
    return masked(q @ k.mT, lens).softmax(-1) @ v


def after_the_scores(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    if scores.isnan().any():  # here
        raise ValueError
    return scores.softmax(-1) @ pages(v_cache, table)


def dense_after_the_softmax(q, k_cache, v_cache, table, lens):
    weights = (q @ k_cache[:3].permute(0, 2, 3, 1)).softmax(-1)
    torch._dynamo.graph_break()  # here
    return weights @ v_cache[:3].transpose(1, 2)


@pytest.mark.parametrize("fn", [after_the_gather, after_the_scores, dense_after_the_softmax])
def test_an_attention_cut_in_two_is_a_miss_and_strict_raises(fn):
    miss = explain(fn, *batch()).misses[0]
    assert (miss.kind, miss.source) == ("attention", marked_line(fn)) and "cuts it" in miss.reason
    with pytest.raises(BackendCompilerFailed, match="cuts it in two") as caught:
        torch.compile(fn, backend="paged", options=REFERENCE | {"strict": True})(*batch())
    assert isinstance(caught.value.inner_exception, compile_paged.NotFusedError)


def test_a_break_between_attentions_is_no_miss():
    def twice(q, *rest):
        q = attend(q, *rest)
        print(end="")
        return attend(q, *rest)

    report = explain(twice, *batch())
    assert kinds(report) == ["attention"] * 2 and report.graph_breaks and not report.misses


def page_by_page(q, k_cache, v_cache, table, lens):
    results = []
    for i in range(len(q)):
        n = int(lens[i])  # here
        blocks = [table[i, j] for j in range((n + 15) // 16)]
        k, v = (torch.cat([c[b] for b in blocks])[:n].transpose(0, 1) for c in (k_cache, v_cache))
        results.append(F.scaled_dot_product_attention(q[i, :, None], k, v, scale=0.3)[:, 0])
    return torch.stack(results)


def extend(q, k_pool, v_pool, slot_map, rows, totals, counts):
    out, first = torch.empty_like(q), 0
    for i in range(len(totals)):
        square = q.new_zeros(HEADS, totals[i], DIM)  # here
        square[:, totals[i] - counts[i] :] = q[first : first + counts[i]].transpose(0, 1)
        slots = slot_map[rows[i], : totals[i]]
        k, v = (pool[slots].transpose(0, 1)[None] for pool in (k_pool, v_pool))
        mixed = F.scaled_dot_product_attention(square[None], k, v, is_causal=True)[0]
        out[first : first + counts[i]] = mixed[:, totals[i] - counts[i] :].transpose(0, 1)
        first = first + counts[i]
    return out


def latents(q, cache, table, lens, scale, latent_size):
    results = []
    for query, blocks, length in zip(q, table, lens, strict=True):
        if length == 0:  # here
            raise ValueError
        rows = cache[blocks].flatten(0, 1)[:length]
        results.append((query @ rows.T * scale).softmax(-1) @ rows[:, :latent_size])
    return torch.stack(results)


def decode_inputs():
    q, *rest = batch()
    return q[:, :, 0].clone(), *rest


def extend_inputs():
    pools = (torch.randn(90, HEADS, DIM) for _ in range(2))
    lists = map(torch.tensor, ([3, 0, 1], [9, 20, 4], [2, 5, 4]))
    return torch.randn(11, HEADS, DIM), *pools, torch.randperm(90)[:80].view(4, 20), *lists


def latent_inputs():
    q, k_cache, _, table, lens = decode_inputs()
    return q, k_cache[:, :, 0].clone(), table, lens, 0.2, 24


@pytest.mark.parametrize(
    "loop, inputs",
    [(page_by_page, decode_inputs), (extend, extend_inputs), (latents, latent_inputs)],
)
def test_a_loop_that_cannot_be_traced_is_shown_its_batched_form(loop, inputs):
    args = inputs()
    (miss,) = [miss for miss in explain(loop, *args).misses if miss.source == marked_line(loop)]
    assert miss.kind == "attention" and "fullgraph" not in miss.advice
    names = ", ".join(loop.__code__.co_varnames[: len(args)])
    call = re.findall("`(.*?)`", miss.advice)[-1]
    batched = eval(f"lambda {names}: {call}", {"paged": functional, "torch": torch})
    torch.testing.assert_close(batched(*args), loop(*args), rtol=1e-4, atol=1e-4)
    compile_paged.assert_fuses(batched, options=REFERENCE, attention=1)(*args)


def test_a_loop_over_sequences_with_no_cache_is_no_miss():
    def by_sequence(q, k, v, starts):
        results = []
        for i in range(len(starts) - 1):
            part = slice(starts[i].item(), starts[i + 1].item())
            results.append((q[part] @ k[part].T).softmax(-1) @ v[part])
        return torch.cat(results)

    report = explain(by_sequence, *torch.randn(3, 9, DIM), torch.tensor([0, 4, 9]))
    assert report.graph_breaks and not report.misses
