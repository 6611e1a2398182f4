"""Code that invites a wrong rewrite. Each case must give eager's result, fused or not."""

import math

import harness
import pytest
import torch
from test_spellings import KV, PAGE, dense, inputs, live, mixed, pages, scored

HAZARDS = []


def hazard(fn):
    HAZARDS.append(fn)
    return fn


def attend(q, k, v, table, lens):
    return dense(q, pages(k, table), pages(v, table), live(table, lens))


@torch.library.custom_op("hazards::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


@hazard
def inputs_changed_midway(q, k, v, table, lens):
    keys, mask = pages(k, table), live(table, lens)
    table.copy_(table.flip(0))
    lens -= 1
    return dense(q, keys, pages(v, table), mask), attend(q.mul_(2), k, v, table, lens)


@hazard
def custom_op_between_gather_and_use(q, k, v, table, lens):
    values = pages(v, table)
    double(v[:9])
    return dense(q, pages(k, table), values, live(table, lens)), attend(q, k, v, table, lens)


@hazard
def result_changed_in_place(q, k, v, table, lens):
    out = attend(q, k, v, table, lens)
    before = out.sum(1)
    out[0] = 0
    return out.add_(q), before, out.mT


@hazard
def gathered_pages_changed_through_a_view(q, k, v, table, lens):
    keys = pages(k, table)
    keys.diagonal(0, 2, 3).zero_()
    keys[:, ::3] *= 2
    return dense(q, keys, pages(v, table), live(table, lens))


@hazard
def negative_scale_after_the_mask(q, k, v, table, lens):
    scores = scored(q, k, table).masked_fill(~live(table, lens)[:, None], -1e4)
    return mixed((scores * -0.001).softmax(-1), v, table)


@hazard
def fill_under_a_high_temperature(q, k, v, table, lens):
    scores = scored(q, k, table).masked_fill(~live(table, lens)[:, None], -1e4)
    return mixed((scores / (lens[:, None, None] * 1e3)).softmax(-1), v, table)


@hazard
def infinite_and_nan_scores(q, k, v, table, lens):
    bias = torch.where(torch.arange(20) == lens[:, None] - 2, math.inf, 0) * (lens[:, None] - 9)
    return mixed((scored(q, k, table) + bias[:, None]).softmax(-1), v, table)


@hazard
def exponentials_that_overflow(q, k, v, table, lens):
    weights = (scored(q, k, table) * 0.1 - 200 * (lens[:, None, None] == 3)).exp()
    return mixed(weights, v, table), weights.sum(-1)


@hazard
def causal_from_the_top_left(q, k, v, table, lens):
    k, v = (c[table].flatten(1, 2).transpose(1, 2) for c in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q.view(3, KV, 2, -1), k, v, is_causal=True
    )


@hazard
def narrow_positions_wrap(q, k, v, table, lens):
    positions = torch.arange(20).to(torch.uint8) * 20
    return dense(q, pages(k, table), pages(v, table), positions < lens[:, None] * 10)


@hazard
def inside_a_branch(q, k, v, table, lens):
    k[table[:, 0], 0] = q[:, :KV]
    out = torch.cond(lens.sum() > 3, lambda x: x[:3, 0].sin(), lambda x: x[:3, 0].cos(), (k,))
    k[table[:, 1], 0] = out
    return attend(q, k, v, table, lens)


@hazard
def swap_through_views(q, k, v, table, lens):
    a, b = table[:, 0], table[:, 1]
    k[a], k[b] = k[b], k[a]
    v[0], v[1] = v[1], v[0]
    return k[a[:1]], v.view(-1)[:9]


@hazard
def shifted_onto_itself(q, k, v, table, lens):
    k[:, :-1] = k[:, 1:].clone()
    v[table[:, 0]] = v[table[:, 0]].flip(1, 3)
    k[table[:, 0], lens % PAGE] += q[:, :KV]


@hazard
def later_write_wins(q, k, v, table, lens):
    k[table[:, 0]] = 1.0
    k[table[:, 0].flip(0), 1] = q[:, :KV]
    k[table[:1, 0], :, 0] = k[table[1:2, 0], :, 1]


@hazard
def nothing_to_do(q, k, v, table, lens):
    k[table[:0, 0]] = k[table[:0, 1]]
    return attend(q[:0], k, v, table[:0], lens[:0]), attend(q, k, v, table[:, :0], lens)


@hazard
def autocast_within(q, k, v, table, lens):
    with torch.autocast("cpu", torch.bfloat16):
        inside = torch.ones_like(q) @ torch.ones_like(q).mT
    return inside, attend(q, k, v, table, lens)


@pytest.mark.parametrize("fn", HAZARDS)
def test_matches_eager(fn):
    harness.check(fn, *inputs())


def test_an_empty_row_keeps_the_rounding_of_its_log_sum_exp():
    """In float16, min + log(20) is min, so every weight of such a row is 1."""

    def fn(q, k, v, table, lens):
        scores = scored(q, k, table).masked_fill(~live(table, lens)[:, None], -65504)
        return mixed((scores - scores.logsumexp(-1, keepdim=True)).exp(), v, table)

    *floats, table, _ = inputs()
    args = *(x.half() for x in floats), table, torch.tensor([5, 0, 9])
    assert harness.kinds(harness.check(fn, *args, tolerance=2e-2)) == ["attention"]


def test_one_tensor_as_keys_and_values_with_broadcast_queries():
    q, k, _, table, lens = inputs()
    report = harness.check(attend, q[:1].expand_as(q), k, k, table, lens)
    assert harness.kinds(report) == ["attention"]


def test_caches_may_be_frozen_parameters_or_flat_bytes():
    def flat(q, raw, table, lens):
        k, v = raw.view(torch.float32).view(2, -1, PAGE, KV, q.shape[-1])
        k[table[:, 0], 0] = q[:, :KV]
        return attend(q, k, v, table, lens)

    q, k, v, table, lens = inputs()
    raw = torch.stack([k, v]).flatten().view(torch.uint8).clone()
    assert harness.kinds(harness.check(flat, q, raw, table, lens)) == ["attention", "cache_write"]
    k, v = (torch.nn.Parameter(x, requires_grad=False) for x in (k, v))
    assert harness.kinds(harness.check(attend, q, k, v, table, lens)) == ["attention"]


def test_a_request_of_no_tokens_in_a_loop_gives_zeros():
    def loop(q, k, v, table, lens):
        rows = (k[table[i]].flatten(0, 1)[:n, 0] for i, n in enumerate(lens.tolist()))
        return [(q[i] @ x.T).softmax(-1) @ x for i, x in enumerate(rows)]

    report = harness.check(loop, *inputs()[:4], torch.tensor([9, 0, 1]), fullgraph=True)
    assert harness.kinds(report) == ["attention"] * 3
