"""Per-request loops cost a few launches and kernels, however many requests they have."""

import harness
import pytest
import torch

from compile_paged.ir import spec
from compile_paged.ir.expr import find

PAGE, TOP = 4, 6
LENS = [5 + 7 * i % 23 for i in range(10)] + [2, 3]


def inputs():
    cache, count = torch.randn(100, PAGE, 8), len(LENS)
    table = torch.randperm(100)[: count * 7].view(count, 7).clone()
    return torch.randn(count, 2, 3, 8), cache, table, torch.tensor(LENS)


def requests(q, cache, table, lens):
    for i, n in enumerate(lens if isinstance(lens, list) else lens.tolist()):
        torch._check(n >= 2)
        torch._check(n <= 7 * PAGE)
        yield q[i], cache[table[i]].flatten(0, 1)[:n], n


def logits(q, k, n, fill):
    future = torch.arange(n) > torch.arange(n - 2, n)[:, None]
    return ((q @ k.T).abs() * q[..., :1]).sum(1).masked_fill(future, fill)


def attention(*args):
    return [(q @ k.T).softmax(-1) @ k for q, k, _ in requests(*args)]


def indexer_logits(*args):
    return [logits(*request, -torch.inf) for request in requests(*args)]


def indexer_top(*args):
    return [tuple(logits(q, k, n, -torch.inf).topk(min(TOP, n))) for q, k, n in requests(*args)]


def indexer_top_with_a_finite_fill(*args):
    return [tuple(logits(q, k, n, -1e9).topk(min(TOP, n))) for q, k, n in requests(*args)]


def writes(q, cache, table, lens):
    for i, n in enumerate(lens if isinstance(lens, list) else lens.tolist()):
        cache[table[i, 0].item()][n % PAGE] = q[i, 0, 0]


def copies(q, cache, table, lens):
    """Each copy reads what the one before it wrote."""
    for source, target in zip(table[:-1, 0].tolist(), table[1:, 0].tolist(), strict=True):
        cache[target] = cache[source]


LOOPS = [attention, indexer_logits, indexer_top, indexer_top_with_a_finite_fill, writes, copies]


@pytest.mark.parametrize("python_lengths", [True, False])
@pytest.mark.parametrize("fn", LOOPS)
def test_a_loop_is_batched(fn, python_lengths):
    *args, lens = inputs()
    report = harness.check(fn, *args, LENS if python_lengths else lens, fullgraph=True)
    assert len(report.matches) == (1 if fn in (writes, copies) else len(LENS))
    # Requests within one page have a simpler address, and short ones list all their keys.
    assert len({id(match.program) for match in report.matches}) <= 3


@pytest.mark.parametrize("target", ["reference", "cpu", "hpu"])
def test_requests_whose_tokens_are_stacked_from_other_offsets_share_a_launch(target):
    def by_token(q, cache, table):
        results = []
        for i, (start, blocks) in enumerate(zip((5, 0), table.tolist(), strict=True)):
            k = torch.stack([cache[blocks[n // PAGE]][n % PAGE] for n in range(start, start + 7)])
            results.append((q[i] @ k.T).softmax(-1) @ k)
        return results

    q, cache, table, _ = inputs()
    first, second = harness.check(
        by_token, q, cache, table[:2, :3].clone(), target=target, fullgraph=True
    ).matches
    assert first.program is second.program
    picks = find("pick", *spec.expressions(first.spec))
    assert all(option.static for pick in picks for option in pick.args[1:])
