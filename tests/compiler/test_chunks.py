"""A softmax that is taken chunk by chunk is one op, and gives every result of the loop."""

import math

import harness
import pytest
import torch

LEAST = torch.finfo(torch.float32).min


def inputs(dtype=torch.float32, gain=1.0):
    q = torch.randn(2, 3, 5, 8) * gain
    keep = torch.rand(2, 1, 5, 26) < 0.7
    keep[0, :, 1, 8:16] = False  # a row with an empty chunk
    keep[1, :, 2, :8] = False  # and one that begins with it
    return *(x.to(dtype) for x in (q, *torch.randn(2, 2, 3, 26, 8))), keep


def chunks(q, k, v, keep, fill):
    for keys, values, kept in zip(k.split(8, 2), v.split(8, 2), keep.split(8, -1), strict=True):
        yield (q @ keys.mT * 0.3).masked_fill(~kept, fill), values


def running_sums(q, k, v, keep, fill=-math.inf):
    peak, mass, total = torch.full_like(q[..., :1], -math.inf), 0, 0
    for scores, values in chunks(q, k, v, keep, fill):
        higher = peak.maximum(scores.amax(-1, keepdim=True))
        decay, terms = (peak - higher).exp(), (scores - higher).exp()
        total, mass = total * decay + terms @ values, mass * decay + terms.sum(-1, keepdim=True)
        peak = higher
    return total / mass, peak + mass.log()


def finite_fill(q, k, v, keep):
    return running_sums(q, k, v, keep, LEAST)


def normalised_at_every_step(q, k, v, keep):
    peak, mass, out = torch.full_like(q[..., :1], LEAST), 0, torch.zeros_like(q)
    for scores, values in chunks(q, k, v, keep, -math.inf):
        higher = peak.maximum(scores.max(-1, keepdim=True).values)
        terms, carried = (scores - higher).exp(), mass * (peak - higher).exp()
        mass, peak = carried + terms.sum(-1, keepdim=True) + 1e-9, higher
        out = out * (carried / mass) + (terms / mass) @ values
    return out


def state_changed_in_place(q, k, v, keep):
    peak, mass, out = torch.full_like(q[..., :1], LEAST), q.new_zeros(2, 3, 5, 1), q * 0
    for scores, values in chunks(q, k, v, keep, LEAST):
        higher = peak.maximum(scores.amax(-1, keepdim=True))
        decay, terms = (peak - higher).exp(), (scores - higher).exp()
        out.mul_(decay).add_(terms @ values)
        mass.copy_(mass * decay + terms.sum(-1, keepdim=True))
        peak.copy_(higher)
    return out / mass


@pytest.mark.parametrize(
    "fn", [running_sums, finite_fill, normalised_at_every_step, state_changed_in_place]
)
def test_a_running_softmax_is_one_match(fn):
    report = harness.check(fn, *inputs(), target="reference")
    assert harness.kinds(report) == ["attention"] and not report.misses
    assert "4 chunks" in report.matches[0].description


def test_sixteen_bit_maxima_shift_the_scores_that_they_were_taken_of():
    def fn(q, k, v, keep):
        return running_sums(q, k, v, torch.ones_like(keep))[0]

    report = harness.check(fn, *inputs(torch.bfloat16, 100), target="reference", tolerance=4e-2)
    assert harness.kinds(report) == ["attention"]


def test_a_statistic_in_the_score_can_undo_a_fill():
    def fn(q, k, v, keep):
        scores = (q @ k.mT).masked_fill(~keep, -1e4)
        terms = (scores - scores.amax(-1, keepdim=True)).exp()
        return terms / terms.sum(-2, keepdim=True) @ v

    *tensors, keep = inputs()
    keep[:, :, 0] = False
    report = harness.check(fn, *tensors, keep, target="reference", tolerance=3e-3)
    assert "attention" in harness.kinds(report)
