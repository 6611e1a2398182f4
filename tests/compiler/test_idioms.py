"""Idioms of public models whose caches are dense: rings, summaries, codebooks and mixtures."""

import math

import harness
import pytest
import torch
import torch.nn.functional as F

IDIOMS = []


def idiom(*kinds):
    def add(fn):
        IDIOMS.append(pytest.param(fn, sorted(kinds or ["attention"]), id=fn.__name__))
        return fn

    return add


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@idiom("attention", "cache_write")
def ring_read_before_it_is_overwritten(q, k, v, codes, lens):
    keys, values = (torch.cat([x.roll(-5, 2), q], 2) for x in (k, v))
    k[:, :, 5:8], v[:, :, 5:8] = q, q
    return attend(q, keys, values)


@idiom()
def codes_looked_up_and_rotated_back(q, k, v, codes, lens):
    book, rotation = q[0, 0].flatten()[:16], torch.eye(8).flip(0)
    rows = book.clone()[codes.long()]
    return attend(q @ rotation, rows, rows * v[..., :1])


@idiom("attention", "attention")
def difference_of_two_softmaxes(q, k, v, codes, lens):
    weights = (q @ k.mT).softmax(-1)
    return (weights[:, :1] - 0.3 * weights[:, 1:]) @ v[:, :1]


@idiom()
def empty_rows_found_by_their_scores(q, k, v, codes, lens):
    scores = (q @ k.mT).masked_fill(torch.arange(20) >= lens[:, None, None, None], -math.inf)
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0) @ v


@idiom()
def sink_added_to_the_log_sum_exp(q, k, v, codes, lens):
    scores = q @ k.mT
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(q[..., :1])).exp() @ v


@idiom("attention", "attention")
def two_caches_share_a_log_sum_exp(q, k, v, codes, lens):
    first, second = q @ k.mT, q @ v.mT
    total = first.logsumexp(-1, keepdim=True).logaddexp(second.logsumexp(-1, keepdim=True))
    return (first - total).exp() @ v + (second - total).exp() @ k


@idiom()
def new_token_scaled_and_masked_with_the_cache(q, k, v, codes, lens):
    q = q[:, :, :1]
    scores = torch.cat([q @ k.mT, q @ q.mT], -1) * 0.3 - torch.arange(21) / 8
    old, new = scores.softmax(-1).split([20, 1], -1)
    return old @ v + new * q


@idiom("attention", "indexer")
def summed_after_nan_is_replaced_in_place(q, k, v, codes, lens):
    scores = (q @ k.mT).masked_fill(torch.arange(20) >= lens[:, None, None, None], -math.inf)
    weights = scores.softmax(-1).nan_to_num_(0)
    return weights @ v, weights.sum(2)


@idiom("attention", "indexer")
def scores_that_also_rank_the_keys(q, k, v, codes, lens):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.mean(2).topk(4).indices


@idiom("attention")
def keys_copied_one_by_one(q, k, v, codes, lens):
    rows = [torch.empty(2, 2, 8).copy_(k[:, :, n]) for n in range(1, 7)]
    return attend(q, torch.stack(rows, 2), v[:, :, :6])


def inputs():
    codes = torch.randint(16, (2, 2, 20, 8), dtype=torch.uint8)
    return torch.randn(2, 2, 3, 8), *torch.randn(2, 2, 2, 20, 8), codes, torch.tensor([0, 13])


@pytest.mark.parametrize(("fn", "kinds"), IDIOMS)
def test_fuses_and_matches_eager(fn, kinds):
    report = harness.check(fn, *(x.clone() for x in inputs()), target="reference")
    assert harness.kinds(report) == kinds and not report.misses


def test_attention_over_pooled_blocks_says_that_the_pooling_is_left():
    def fn(q, k, v, codes, lens):
        k, v = (x.unflatten(2, (5, 4)).mean(3) for x in (k, v))
        weights = F.softmax(q @ k.mT, -1)
        return weights @ v, weights.masked_fill(torch.arange(5) == 4, 1.0).sum(1)

    report = harness.check(fn, *inputs(), target="reference")
    assert harness.kinds(report) == ["attention", "indexer"]
    assert ["`mean`" in miss.reason for miss in report.misses] == [True]


def test_masked_keys_are_replaced_inside_the_top_k():
    def fn(q, k, v, codes, lens):
        dead = torch.arange(20) >= lens[:, None, None]
        logits = (q @ k.mT).relu().sum(2).masked_fill(dead, -math.inf)
        best, where = logits.topk(16, sorted=False)
        return torch.where(best > -math.inf, where, -1).int().sort().values

    (match,) = harness.check(fn, *inputs(), target="reference").matches
    assert [store.dtype for store in match.spec.outputs] == [torch.int32]


def test_keys_and_values_of_a_tail_each_have_a_symbol_for_their_length():
    def fn(q, k, v, k_tail, v_tail):
        weights, tail = torch.cat([q @ k.mT, q @ k_tail.mT], -1).softmax(-1), v_tail.shape[2]
        return weights[..., :-tail] @ v + weights[..., -tail:] @ v_tail

    compiled, report = harness.fused(fn, target="reference")
    for old, tail in ((20, 3), (12, 5), (17, 6)):
        args = [torch.randn(2, 2, n, 8) for n in (4, old, old, tail, tail)]
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert harness.kinds(report) == ["attention"] * 4 and not report.misses
