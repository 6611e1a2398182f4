"""Keeps our own arithmetic on lengths from overflowing.

`n <= last` becomes `n < last + 1`, and a user may pass the largest int64 as "no limit". Such a
value is clamped first, to one that is still far beyond any position.
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FALSE, INT, Expr
from compile_paged.ir.operations import Op

T = TypeVar("T")
_ORDERED = (Op.SUM, Op.MIN, Op.MAX, Op.DIV, Op.WHERE)


def saturated(step: T) -> T:
    """The step with every comparison and bound safe to compute in int64."""

    def safe(e: Expr) -> Expr:
        if e.op not in _ORDERED or not e.is_int:
            return visit(e)
        e = scalar.rebuild(e, [safe(a) for a in e.args])
        if e.op != Op.SUM or algebra.fits(e, INT):
            return e
        terms = zip(e.args, e.attr[0], strict=True)
        return algebra.add(*(algebra.mul(_clamped(x, c), c) for x, c in terms), e.attr[1])

    def rule(e: Expr) -> Expr | None:
        is_ordering = e.op == Op.GE and e.args[0].is_int
        return scalar.rebuild(e, [safe(a) for a in e.args]) if is_ordering else None

    visit = scalar.transform(rule)
    result = spec.map_expressions(step, visit)
    if isinstance(step, spec.Tiled) and isinstance(result, spec.Tiled):
        return dataclasses.replace(result, lo=safe(step.lo), hi=safe(step.hi))
    return result


def without_overflow(e: Expr) -> Expr:
    """`e` as it is while no sum nears an end of its type: for words and vendors' forms."""

    def rule(x: Expr) -> Expr | None:
        if x.op == Op.CAST and x.is_int and x.dtype.itemsize >= 4 and x.args[0].is_int:
            return visit(x.args[0])
        if x.op == Op.LT and x.args[0].is_int:
            low, high = (a.attr if a.op == Op.CONST else 0 for a in x.args)
            return FALSE if low - high >= 2**30 else None
        return None

    visit = scalar.transform(rule)
    return visit(e)


def _clamped(term: Expr, coefficient: int) -> Expr:
    limit = algebra.FAR // abs(coefficient)
    if algebra.magnitude(term) <= limit:
        return term
    return algebra.minimum(algebra.maximum(term, -limit), limit)
