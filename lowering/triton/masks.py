"""The keys that a mask is sure to leave live, found without reading the tables in it."""

from __future__ import annotations

import functools

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ZERO, Expr
from compile_paged.ir.operations import Op
from compile_paged.lowering.ranges import unwrapped

Range = tuple[Expr, Expr]


def surely_live(live: Expr, key: Expr) -> Range | None:
    """A range [lo, hi) within [0, key.extent] all of whose keys are live. It may be empty."""
    plain, modest = unwrapped(live, key)
    found = _inside(plain, key)
    return found and (found[0], scalar.where(modest, found[1], found[0]))


def _inside(live: Expr, key: Expr) -> Range | None:
    if key not in live.free:
        return ZERO, scalar.where(live, key.extent, ZERO)
    if live.op in (Op.AND, Op.OR):
        parts = [_inside(condition, key) for condition in live.args]
        found = [part for part in parts if part]
        if live.op == Op.OR:
            return functools.reduce(_union, found) if found else None
        return functools.reduce(_intersection, found) if all(parts) else None
    if live.op != Op.GE or not live.args[0].is_int:
        return None
    slope, rest = algebra.coefficient(live.args[0], key)  # slope * key + rest >= 0
    if slope.op != Op.CONST or key in rest.free:
        return None
    bound = algebra.div(rest, abs(slope.attr))
    edge = algebra.mul(bound, -1) if slope.attr > 0 else algebra.add(bound, 1)
    edge = algebra.minimum(algebra.maximum(edge, 0), key.extent)
    return (edge, key.extent) if slope.attr > 0 else (ZERO, edge)


def _intersection(a: Range, b: Range) -> Range:
    return algebra.maximum(a[0], b[0]), algebra.minimum(a[1], b[1])


def _union(a: Range, b: Range) -> Range:
    """Or the longer of the two, if they may lie apart."""
    if a[0] is b[0] or a[1] is b[1]:
        return algebra.minimum(a[0], b[0]), algebra.maximum(a[1], b[1])
    longer = scalar.compare(Op.GE, algebra.sub(a[1], a[0]), algebra.sub(b[1], b[0]))
    return scalar.where(longer, a[0], b[0]), scalar.where(longer, a[1], b[1])
