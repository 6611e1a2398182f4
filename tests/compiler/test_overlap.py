"""Two inputs that are windows on one pool, at every distance from each other."""

import pytest
import torch
from fuzz.routes import recorded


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
