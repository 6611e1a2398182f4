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


def after_growing(q, k_cache, v_cache, table, lens):
    k = torch.cat([k_cache[:3].transpose(1, 2), q * 2], 2)
    scores = q @ k.mT
    print(end="")  # here
    return scores.softmax(-1) @ k


@pytest.mark.parametrize(
    "fn", [after_the_gather, after_the_scores, dense_after_the_softmax, after_growing]
)
def test_an_attention_cut_in_two_is_a_miss_and_strict_raises(fn):
    miss = explain(fn, *batch()).misses[0]
    assert (miss.kind, miss.source) == ("attention", marked_line(fn)) and "cuts it" in miss.reason
    with pytest.raises(BackendCompilerFailed, match="cuts it in two") as caught:
        torch.compile(fn, backend="paged", options=REFERENCE | {"strict": True})(*batch())
    assert isinstance(caught.value.inner_exception, compile_paged.NotFusedError)


def test_a_branch_that_cuts_an_attention_is_put_in_words():
    miss = explain(after_the_scores, *batch()).misses[0]
    assert "Python branches" in miss.reason and "`torch.where`" in miss.advice


def append(k_cache, table, new):
    k_cache[table[:, 0], 0] = new


def fetching(wrap):
    fetch = wrap(pages)

    def step(q, k_cache, v_cache, table, lens):
        k, v = fetch(k_cache, table), fetch(v_cache, table)  # here
        return masked(q @ k.mT, lens).softmax(-1) @ v

    return step


def appending(wrap):
    write = wrap(append)

    def step(q, k_cache, v_cache, table, lens):
        write(k_cache, table, new=q[:, :, 0])  # here
        return attend(q, k_cache, v_cache, table, lens)

    return step


def updating(wrap):
    class LayerCache:
        @wrap
        def update(self, *args):
            append(*args)

    def step(q, k_cache, v_cache, table, lens, cache=LayerCache()):  # noqa: B008
        cache.update(k_cache, table, q[:, :, 0])  # here
        return attend(q, k_cache, v_cache, table, lens)

    return step


@pytest.mark.parametrize(
    "make, kind, name",
    [
        (fetching, "cache_gather", "pages"),
        (appending, "cache_write", "append"),
        (updating, "cache_write", "LayerCache.update"),
    ],
)
def test_a_disabled_function_that_uses_a_cache_is_a_miss(make, kind, name):
    step = make(torch.compiler.disable)
    (miss,) = explain(step, *batch(), dynamic=True).misses
    assert (miss.kind, miss.source) == (kind, marked_line(step))
    assert miss.advice == f"remove `torch.compiler.disable` from `{name}`"
    compile_paged.assert_fuses(make(lambda fn: fn), options=REFERENCE, attention=1)(*batch())


def test_a_disabled_function_with_no_cache_is_no_miss():
    @torch.compiler.disable
    def noisy(q):
        return q[torch.randperm(len(q))]

    report = explain(lambda q, *rest: attend(noisy(q), *rest), *batch())
    assert report.graph_breaks and not report.misses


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


def short_names(a, b, c, d, e):
    results = []
    for i in range(len(a)):
        if e[i] > 0:  # here
            x, y = (z[d[i]].flatten(0, 1)[: e[i]].transpose(0, 1) for z in (b, c))
            results.append((a[i] @ x.mT).softmax(-1) @ y)
    return torch.stack(results)


def checks_first(q, k_cache, v_cache, table, lens):
    for length in lens:
        if length < 0:  # here
            raise ValueError
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return F.scaled_dot_product_attention(q, k, v)


def writes_by_token(q, k_cache, v_cache, table, lens):
    for i in range(len(q)):
        if lens[i] > 0:  # here
            k_cache[table[i, lens[i] // 16], lens[i] % 16] = q[i, :, 0]


def by_halves(q, kv, table, lens):
    keys, values, results = kv[:, 0], kv[:, 1], []
    for i in range(len(q)):
        rows = [(table[i, j // 16], j % 16) for j in range(lens[i])]
        k, v = (torch.stack([half[row] for row in rows], 1) for half in (keys, values))
        results.append((q[i, :, None] @ k.mT).softmax(-1) @ v)
    return torch.stack(results)


def copies_by_block(q, k_cache, v_cache, table, lens):
    for old, new in table[:, :2]:
        if old != new:  # here
            k_cache[new] = k_cache[old]


def ranks_by_request(q, k_cache, v_cache, table, lens):
    best = []
    for i in range(len(q)):
        if lens[i] > 0:  # here
            keys = k_cache[table[i], :, 0].flatten(0, 1)[: lens[i]]
            best.append((q[i, :, 0] @ keys.T).relu().sum(0).topk(4).indices)
    return torch.stack(best)


def test_a_stacked_cache_is_named_by_its_halves():
    q, k_cache, v_cache, *rest = decode_inputs()
    (miss,) = explain(by_halves, q, torch.stack([k_cache, v_cache], 1), *rest).misses
    assert "paged_attention(q, paged.KVCache(keys, values), table, lens)" in miss.advice


@pytest.mark.parametrize(
    "fn, kind, advice",
    [
        (copies_by_block, "block_copy", "`k_cache[new] = k_cache[old]`"),
        (ranks_by_request, "indexer", "score all `n` keys of `k_cache[table]"),
        (short_names, "attention", "paged.KVCache(b, c), d, e)"),
        (checks_first, "attention", "outside the compiled function"),
        (writes_by_token, "cache_write", "`k_cache[slots // page, slots % page] = new`"),
    ],
)
def test_a_function_that_leaves_no_graph_is_a_miss_warns_and_raises(fn, kind, advice):
    (miss,) = explain(fn, *batch()).misses
    assert (miss.kind, miss.source) == (kind, marked_line(fn)) and advice in miss.advice
    args = batch()
    before = args[1].clone()
    with pytest.raises(BackendCompilerFailed, match="run eagerly") as caught:
        torch.compile(fn, backend="paged", options=REFERENCE | {"strict": True})(*args)
    assert isinstance(caught.value.inner_exception, compile_paged.NotFusedError)
    assert torch.equal(args[1], before)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=f"left {kind} unfused.*explain"):
        torch.compile(fn, backend="paged", options=REFERENCE)(*args)


def test_a_ragged_cat_of_a_comprehension_is_a_miss_whose_advice_fuses():
    def pack(cache, lens):
        return torch.cat([row[:n] for row, n in zip(cache, lens, strict=True)])  # here

    args = torch.randn(3, 24, HEADS, DIM), torch.tensor([5, 20, 9])
    (miss,) = explain(pack, *args).misses
    assert (miss.kind, miss.source) == ("cache_gather", marked_line(pack))
    assert "fullgraph=True" in miss.advice
    assert kinds(explain(pack, *args, fullgraph=True)) == ["cache_gather"]


def by_sequence(q, k, v, starts):
    results = []
    for i in range(len(starts) - 1):
        part = slice(starts[i].item(), starts[i + 1].item())
        results.append(
            torch.einsum("qhd,khd->hqk", q[part], k[part]).softmax(-1) @ v[part].transpose(0, 1)
        )
    return torch.cat(results, 1)


def by_expert(x, experts, chosen):
    out = torch.zeros_like(x)
    for n in range(len(experts)):
        token, slots = torch.where(chosen == n)
        out.index_add_(
            0, token, (x[token] * slots[:, None] @ experts[n]).softmax(-1) @ experts[n].T
        )
    return out


def by_block(x, blocks):
    for block in blocks:
        if x.isnan().any():
            raise ValueError
        x = (x @ block @ x.mT).softmax(-1) @ x
    return x


@pytest.mark.parametrize(
    "fn, args",
    [
        (by_sequence, (*torch.randn(3, 9, HEADS, DIM), torch.tensor([0, 4, 9]))),
        (by_expert, (torch.randn(6, DIM), torch.randn(4, DIM, DIM), torch.randint(4, (6, 2)))),
        (by_block, (torch.randn(2, 7, DIM), torch.randn(2, DIM, DIM))),
    ],
)
def test_a_loop_with_no_cache_is_no_miss(fn, args):
    report = explain(fn, *args)
    assert report.graph_breaks and not report.misses


def test_other_backends_are_left_alone(recwarn):
    torch.compile(short_names, backend="eager")(*batch())
    assert not [w for w in recwarn if "paged" in str(w.message)]
