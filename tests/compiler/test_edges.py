"""Edges that random programs seldom reach."""

import functools

import pytest
import torch
from fuzz.routes import recorded

from compile_paged.ir import algebra, expr
from compile_paged.lowering import ranges


def two_writes(a, b, rows, slots):
    a[8:][slots] = rows
    b[:4][slots.flip(0)] = rows + 1


def copy(a, b, rows, slots):
    a[8:][slots] = b[:4][slots.flip(0)]


@pytest.mark.parametrize("fn", [two_writes, copy])
def test_accesses_keep_their_order_wherever_the_inputs_meet(fn):
    """On `cpu`, which goes row by row. `reference` reads everything first, and hides a race."""
    pool, rows = (torch.randint(256, (n, 2, 8)).float() for n in (24, 4))
    slots = torch.tensor([2, 0, 3, 1])
    for distance in (0, 4, 5, 8, 11, 12):
        (compiled, report), got, want = recorded(fn, target="cpu"), pool.clone(), pool.clone()
        compiled(got[:12], got[distance : distance + 12], rows, slots)
        fn(want[:12], want[distance : distance + 12], rows, slots)
        assert report.matches
        assert torch.equal(got, want), distance


@pytest.mark.parametrize("factor", [1.01, 0.999])
def test_temperatures_that_are_close_are_not_one(factor):
    def fn(q, cache, table):
        rows = cache[table].flatten(1, 2)
        scores = q @ rows.mT
        return scores.softmax(-1) @ rows, (scores * factor).logsumexp(-1)

    args = torch.randn(2, 8, 16), torch.randn(9, 8, 16), torch.randperm(8).view(2, 4)
    torch.testing.assert_close(recorded(fn, target="reference")[0](*args), fn(*args))


@pytest.mark.parametrize("order", [1, -1])
def test_a_choice_is_rounded_if_either_arm_is_wide(order):
    def fn(cache, slots, narrow, wide):
        cache[slots] = torch.where(wide > 0, *(narrow.float(), wide)[::order]).half().float()

    args = torch.tensor([4, 1]), torch.randn(2, 2, 8).half(), torch.randn(2, 2, 8)
    (compiled, report), (got, want) = recorded(fn, target="reference"), torch.zeros(2, 6, 2, 8)
    compiled(got, *args)
    fn(want, *args)
    assert report.matches
    assert torch.equal(got, want)


@pytest.mark.parametrize(("step", "kind"), [(0, torch.int32), (1, torch.int64), (-1, torch.int64)])
def test_kernels_compute_in_int32_only_what_it_holds(step, kind):
    word = expr.load(expr.buffer(0, torch.int32), expr.ZERO, torch.int32)
    assert ranges.kind(algebra.add(word, step), wide=False) == kind


def test_a_slot_that_is_named_twice_is_read_before_it_is_written():
    def fn(cache, slots):
        cache[slots] = cache[slots] * 2

    cache, (compiled, report) = torch.ones(6, 2, 8), recorded(fn, target="cpu")
    compiled(cache, torch.tensor([4, 1, 4]))
    assert report.matches
    assert cache[:, 0, 0].tolist() == [1, 2, 1, 1, 2, 1]


@pytest.mark.parametrize("place", ["q", "k", "v", "scores", "shifted", "weights", "total", "probs"])
def test_simple_operations_at_each_step_of_an_attention(place):
    def attend(change, q, k, v, table):
        def at(name, x):
            return change(x) if name == place else x

        scores = at("scores", at("q", q) @ at("k", k[table].flatten(1, 2)).mT / 16)
        weights = at("shifted", scores - scores.amax(-1, keepdim=True)).exp()
        probs = at("weights", weights) / at("total", weights.sum(-1, keepdim=True))
        return at("probs", probs) @ at("v", v[table].flatten(1, 2))

    args = (
        torch.randn(2, 3, 8),
        torch.randn(9, 4, 8),
        torch.randn(9, 4, 8),
        torch.randint(9, (2, 3)),
    )
    changes = torch.neg, torch.square, lambda x: x * 3, lambda x: x / -3, lambda x: 0.5 - x
    for change in changes:
        fn = functools.partial(attend, change)
        got = recorded(fn, target="reference")[0](*args)
        torch.testing.assert_close(got, fn(*args), rtol=1e-4, atol=1e-4)
