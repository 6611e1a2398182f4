"""The one liberty taken with integers: positions and lengths do not overflow.

Lifted arithmetic wraps as eager's does, under a `cast` wherever it is not proved to fit. Nothing in
a tensor says whether it holds lengths or hashes, but its use does. So those casts are dropped only
from a subscript, a comparison with a position and a distance, and only around modest arithmetic.
"""

from __future__ import annotations

import functools

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, Axis, Expr, walk
from compile_paged.ir.operations import Op

MAX_PAGE = 4096  # a larger divisor takes the high bits of a word, which overflow changes
_MONOTONE = (Op.SUM, Op.PROD, Op.MIN, Op.MAX, Op.WHERE, Op.DIV)


def subscript(e: Expr, extent: Expr, wraps: bool) -> Expr:
    """A checked index. A slot such as `16 * block + offset` is taken not to overflow."""
    return algebra.index(_Exact(scales=True).of(e), extent, wraps)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """Sums and differences that are compared with a position are taken not to overflow."""
    exact = _Exact(scales=False)
    x, y = exact.of(a), exact.of(b)
    gap = algebra.sub(x, y)
    if _has_position(gap) and algebra.saturates(gap):
        return scalar.compare(op, x, y)
    gap = algebra.sub(a, b)
    if op in (Op.EQ, Op.NE) or algebra.fits(gap, INT) or len(algebra.far_terms(gap)) < 2:
        return scalar.compare(op, a, b)
    return scalar.compare_as_given(op, a, b)


def distance(e: Expr) -> Expr:
    """An integer on its way to a float. A key's distance from its query, as in ALiBi, is exact."""
    exact = _Exact(scales=False).of(e)
    keys = {v for v in e.free if v.role is Axis.KEY}
    is_distance = keys and not _is_data(algebra.partition(exact, keys)[0])
    return exact if is_distance else e


def is_length(e: Expr) -> bool:
    """Whether it is a tensor's symbolic size, which is taken to fit the int32 that it meets."""
    is_plain = e.is_int and all(abs(c) <= MAX_PAGE for c in algebra.terms(e).values())
    return is_plain and e.static and e.op != Op.CONST and not _is_data(e)


def _has_position(e: Expr) -> bool:
    e = e.args[0] if _may_wrap(e) and not _is_data(e) else e
    return e.op == Op.VAR or (
        e.op in _MONOTONE and any(_has_position(a) for a in e.args if a.is_int)
    )


def _is_data(e: Expr) -> bool:
    """Whether it comes from a tensor's contents, or from an argument that could be any integer."""
    if "data" not in e.memo:
        e.memo["data"] = any(
            x.op == Op.LOAD or (x.op == Op.SIZE and algebra.magnitude(x) > algebra.FAR)
            for x in walk(e)
        )
    return e.memo["data"]  # type: ignore[no-any-return]


def _may_wrap(e: Expr) -> bool:
    return e.op == Op.CAST and e.dtype in (torch.int32, INT) and e.args[0].is_int


def _is_linear(e: Expr) -> bool:
    return all(sum(not a.static or _is_data(a) for a in m) < 2 for m in algebra.terms(e))


@functools.lru_cache(maxsize=1024)
def _unwrapped(e: Expr) -> Expr:
    """A linear polynomial without the casts that its own arithmetic put in it."""
    if _may_wrap(e) and (e.args[0].op in (Op.SUM, Op.PROD) or not _is_data(e)):
        return _unwrapped(e.args[0])
    if e.op in (Op.SUM, Op.PROD) and _is_linear(e):
        return scalar.rebuild(e, [_unwrapped(a) for a in e.args])
    return e


class _Exact:
    """Drops casts. With `scales`, data may be multiplied, as a block's number is in a slot."""

    def __init__(self, scales: bool) -> None:
        self.scales = scales
        self.of = scalar.transform(self._rule)

    def _rule(self, e: Expr) -> Expr | None:
        if not e.is_int:
            return e
        inner = _unwrapped(e)
        if inner is not e and self._is_modest(inner, e.dtype if _may_wrap(e) else torch.int32):
            return self.of(inner)
        if _may_wrap(e):
            inner = e.args[0]  # the casts inside it stay, but a position comes to light
            return self.of(inner) if _has_position(inner) and self._is_modest(inner, e.dtype) else e
        if e.op in (Op.DIV, Op.MOD) and _is_data(e.args[0]):
            divisor = e.args[1]
            if divisor.op == Op.CONST and divisor.attr > MAX_PAGE:
                return e
            if e.op == Op.MOD:  # overflow leaves the low bits alone, and changes other remainders
                is_bits = divisor.op == Op.CONST and divisor.attr.bit_count() == 1
                return algebra.mod(self._low_bits(e.args[0]), divisor) if is_bits else e
        return None if e.op in _MONOTONE or e.op == Op.MOD else e

    def _low_bits(self, e: Expr) -> Expr:
        inner = _unwrapped(e)
        return inner if _may_wrap(e) and self._is_modest(inner, e.dtype) else e

    def _is_modest(self, e: Expr, dtype: torch.dtype) -> bool:
        bits, poly = 8 * dtype.itemsize, algebra.terms(e)
        if abs(poly.pop((), 0)) > 2 ** (bits - 2) or not _is_linear(e):
            return False
        if not _is_data(e):  # positions alone: modest, unless fixed sizes show that they overflow
            is_open = algebra.interval(e)[1] - algebra.interval(e)[0] == float("inf")
            return is_open and all(abs(c) <= MAX_PAGE for c in poly.values())
        if self.scales and len(poly) > 1:
            return all(abs(c) <= 2 ** (bits // 2) for c in poly.values())
        return all(
            abs(c) == len(m) == 1 and algebra.fits(m[0], dtype)
            if any(map(_is_data, m))
            else abs(c) <= MAX_PAGE
            for m, c in poly.items()
        )
