"""Which integers fit in 32 bits."""

from __future__ import annotations

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, Expr, make, size
from compile_paged.ir.operations import Op

LIMIT = 1 << 30
"""Sizes and extents stay below this in a kernel that is not `wide`."""


def interval(e: Expr, wide: bool) -> algebra.Interval:
    return algebra.interval(e if wide else _capped(e))


def kind(e: Expr, wide: bool) -> torch.dtype:
    """The type in which `e` is computed."""
    if not e.is_int:
        return torch.float32 if e.is_float else torch.bool
    low, high = interval(e, wide)
    return torch.int32 if low >= -(1 << 31) and high < 1 << 31 else INT


def unwrapped(mask: Expr, key: Expr) -> tuple[Expr, Expr]:
    """`mask` with no sum that wraps along the key, and the condition under which it is the same."""
    modest: list[Expr] = []

    def rule(e: Expr) -> Expr | None:
        if e.op != Op.CAST or e.dtype not in (torch.int32, INT) or not e.args[0].is_int:
            return None
        position, rest = algebra.partition(e.args[0], [key])
        if position not in (key, algebra.mul(key, -1)):
            return None
        start, room = scalar.cast(rest, e.dtype), LIMIT - 1
        for order, end in (("ge", -room), ("le", room)):
            modest.append(scalar.compare_as_given(order, start, algebra.lift(end)))
        modest.append(scalar.compare(Op.LE, key.extent, algebra.lift(LIMIT)))
        return algebra.add(position, algebra.minimum(algebra.maximum(start, -room), room))

    return scalar.transform(rule)(mask), scalar.all_of(*modest)


def _capped(e: Expr) -> Expr:
    """A stand-in for `e` whose sizes and vars are known to lie within the limit."""
    if "capped" not in e.memo:
        if e.op in (Op.SIZE, Op.VAR):
            low, high = algebra.interval(e)
            e.memo["capped"] = size(e, int(max(low, 1 - LIMIT)), int(min(high, LIMIT - 1)))
        elif e.is_int and e.op != Op.LOAD and e.args:
            e.memo["capped"] = make(e.op, e.dtype, tuple(map(_capped, e.args)), e.attr)
        else:
            return e
    return e.memo["capped"]  # type: ignore[no-any-return]


def power_of_two(n: int, least: int = 1, most: int = LIMIT) -> int:
    """The power of two that holds `n`, kept within the bounds."""
    return max(least, min(most, 1 << max(n - 1, 0).bit_length()))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
