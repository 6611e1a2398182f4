"""Moving factors across sums and dropping roundings: the liberties that floats are allowed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import FLOAT, Expr, const, depends, exact_in
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F0, F1, floating

HALVES = (torch.bfloat16, torch.float16)


def is_rounding(e: Expr) -> bool:
    return e.op == Op.CAST and e.dtype in HALVES and e.args[0].is_float


def unrounded(e: Expr) -> Expr:
    return unrounded(e.args[0]) if is_rounding(e) else e


def reciprocal(e: Expr) -> Expr:
    return floating(Op.TRUEDIV, F1, e)


def product(factors: Iterable[Expr]) -> Expr:
    """Constants are folded into one, and reciprocals become a division."""
    ordered = sorted(factors, key=lambda f: f.op != Op.CONST)
    below = [f.args[1] for f in ordered if f.op == Op.TRUEDIV and f.args[0] is F1]
    above = [f for f in ordered if f.op != Op.TRUEDIV or f.args[0] is not F1]
    top, bottom = (
        functools.reduce(lambda a, b: floating(Op.MUL, a, b), x, F1) for x in (above, below)
    )
    return floating(Op.TRUEDIV, top, bottom)


def flatten(e: Expr, enter: Callable[[Expr], bool]) -> list[Expr]:
    """The factors of `e`, looking inside products and roundings for which `enter` holds."""
    if e.op not in (Op.MUL, Op.TRUEDIV, Op.NEG, Op.CAST) or not enter(e):
        return [e]
    if e.op == Op.CAST:
        return flatten(e.args[0], enter) if is_rounding(e) else [e]
    first = flatten(e.args[0], enter)
    if e.op == Op.MUL:
        return first + flatten(e.args[1], enter)
    if e.op == Op.NEG:
        return [*first, const(-1.0)]
    return [f for f in first if f is not F1] + [reciprocal(f) for f in flatten(e.args[1], enter)]


def hoist(factors: Sequence[Expr], axes: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Factors that depend on `axes`, and scales that do not.

    A scale leaves a rounding only if what stays behind needs none, so that the operand keeps its
    range: that holds for a dequantised load, and for a 16-bit query times its scale.
    """
    inner: list[Expr] = []
    outer: list[Expr] = []
    for factor in factors:
        for part in flatten(factor, lambda e: e.op != Op.CAST and depends(e, axes)):
            if not depends(part, axes):
                outer.append(part)
                continue
            if is_rounding(part):
                kept, scales = hoist(part.args, axes)
                if len(kept) == 1 and exact_in(kept[0], part.dtype):
                    part = kept[0]
                    outer += scales
            inner.append(part)
    return inner, outer


def operand_type(values: Sequence[Expr]) -> torch.dtype:
    """The narrowest type that a matrix unit may take all these values in."""
    narrow = [v.dtype for v in values if v.is_float and v.dtype != FLOAT]
    for dtype in (*sorted(narrow, key=lambda t: t.itemsize), torch.bfloat16):
        if all(exact_in(v, dtype) for v in values):
            return dtype
    return FLOAT


def without_roundings(e: Expr, of: Iterable[Expr]) -> Expr:
    """Drop the 16-bit roundings of whatever depends on `of`, and additions of zero."""
    slots = frozenset(of)

    def rule(x: Expr) -> Expr | None:
        if not depends(x, slots):
            return x
        if is_rounding(x) or (
            x.op == Op.ADD and x.args[1].op == Op.CONST and x.args[1].attr == F0.attr
        ):
            return visit(x.args[0])
        return None

    visit = scalar.transform(rule)
    return visit(e)
