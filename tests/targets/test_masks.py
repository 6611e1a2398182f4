"""What the targets conclude about a range of keys, against the mask at every key."""

import itertools

import pytest
import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, const, size, var
from compile_paged.lowering.cpu.masks import throughout
from compile_paged.lowering.triton.masks import surely_live

KEYS = 12
KEY = var("n", const(KEYS))


def masks(query, dtype):
    behind = scalar.cast(algebra.sub(query, KEY), dtype)
    ahead = scalar.cast(algebra.sub(KEY, query), dtype)
    causal, near = scalar.compare("ge", behind, const(0)), scalar.compare("lt", behind, const(4))
    sinks = scalar.compare("lt", KEY, const(2))
    before = scalar.compare("lt", ahead, const(0))
    return causal, before, scalar.all_of(causal, near), scalar.any_of(sinks, near)


@pytest.mark.parametrize("dtype", [torch.int32, INT], ids=str)
def test_keys_that_are_taken_as_live_are_live(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    query = size("query", low, high)
    for mask, value in itertools.product(
        masks(query, dtype), (low, low + 5, -3, 7, high - 5, high)
    ):

        def at(e, key=0, value=value):
            return scalar.substitute(e, {query: const(value), KEY: const(key)}).attr

        live = [at(mask, n) for n in range(KEYS)]
        lo, hi = map(at, surely_live(mask, KEY))
        assert all(live[lo:hi]) and (value != 7 or hi - lo >= 4)
        spans = itertools.combinations(range(KEYS), 2)
        whole = [(a, b) for a, b in spans if at(throughout(mask, KEY, const(a), const(b)))]
        assert all(all(live[a : b + 1]) for a, b in whole) and (value != 7 or whole)
