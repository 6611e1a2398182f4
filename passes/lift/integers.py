"""The one liberty taken with integers: positions and lengths do not overflow.

Lifted arithmetic wraps as eager's does, under a `cast` wherever it is not proved to fit. Nothing in
a tensor says whether it holds lengths or hashes, but its use does. So those casts are dropped only
around modest arithmetic: in a subscript, and in a comparison if they hold no data. `wrap` lets a
mask be solved through those that stay.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, ZERO, Expr, const, walk
from compile_paged.ir.operations import Op

MAX_PAGE = 4096  # a larger divisor takes the high bits of a word, which overflow changes
_MONOTONE = (Op.SUM, Op.PROD, Op.MIN, Op.MAX, Op.WHERE, Op.DIV)


def subscript(e: Expr, extent: Expr, wraps: bool) -> Expr:
    """A checked index. A slot such as `16 * block + offset` is taken not to overflow."""
    return algebra.index(_Exact(of_data=True).of(e), extent, wraps)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """Positions alone are taken not to overflow. A sum that holds data wraps."""
    a, b = _positions(a), _positions(b)
    gap = algebra.sub(a, b)
    if op in (Op.EQ, Op.NE) or algebra.fits(gap, INT) or len(algebra.far_terms(gap)) < 2:
        return scalar.compare(op, a, b)
    return scalar.compare_as_given(op, a, b)


def margin(condition: Expr) -> Expr | None:
    """The p for which an ordering of integers is `p >= 0`, if kernels can tell its sign."""
    test = condition.args[0] if condition.op == Op.NOT else condition
    if test.op not in (Op.GE, Op.LT) or not test.args[0].is_int:
        return None
    gap = algebra.sub(*test.args)
    if test.op == Op.LT and not (_has_position(gap) and algebra.saturates(gap)):
        return None
    return algebra.sub(-1, gap) if condition.op == Op.LT else gap


class Wrap(NamedTuple):
    """A key's position plus an integer that may be near an end of its type, such as "no limit"."""

    total: Expr  # the sum, in a row where it does not overflow
    rows: Expr  # whether it may overflow in this row, so that all its values are near an end
    high: Expr  # in such a row, at least zero for the keys whose values are near the upper end


def wrap(e: Expr, key: Expr, edge: Expr) -> Wrap | None:
    """`e` as such a sum, if it is one, and the `edge` that it is compared with is modest."""
    if not _may_wrap(e):
        return None
    position, rest = algebra.partition(_modular(e, e.dtype), [key])
    position, start = _positions(position), scalar.cast(rest, e.dtype)
    total, limits = algebra.add(position, start), torch.iinfo(e.dtype)
    room, reach, poly = limits.max // 2, algebra.magnitude(position), algebra.terms(edge)
    if position in (key, algebra.mul(key, -1)):
        reach = min(reach, room)
    is_modest = abs(poly.pop((), 0)) < room and all(abs(c) <= MAX_PAGE for c in poly.values())
    is_plain = _is_data(rest) and not _is_data(position) and reach <= room
    if not (is_modest and is_plain and algebra.saturates(algebra.sub(total, edge))):
        return None
    if algebra.nonnegative(position):
        rows, last = scalar.compare_as_given("gt", start, const(limits.max - reach)), limits.max
    elif algebra.at_most(position, ZERO):
        rows, last = scalar.compare_as_given("lt", start, const(limits.min + reach)), limits.min - 1
    else:
        return None
    return Wrap(total, rows, algebra.sub(scalar.cast(algebra.sub(last, start), INT), position))


def _modular(e: Expr, dtype: torch.dtype) -> Expr:
    """A sum that is about to wrap in `dtype`, without the casts that this makes needless."""
    if _may_wrap(e) and e.dtype.itemsize >= dtype.itemsize:
        return _modular(e.args[0], dtype)
    return scalar.rebuild(e, [_modular(a, dtype) for a in e.args]) if e.op == Op.SUM else e


def is_length(e: Expr) -> bool:
    """Whether it is a tensor's symbolic size, which is taken to fit the int32 that it meets."""
    is_plain = e.is_int and all(abs(c) <= MAX_PAGE for c in algebra.terms(e).values())
    return is_plain and e.static and e.op != Op.CONST and not _is_data(e)


def _has_position(e: Expr) -> bool:
    is_open = e.op in _MONOTONE or _may_wrap(e)
    return e.op == Op.VAR or (is_open and any(_has_position(a) for a in e.args if a.is_int))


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


def _positions(e: Expr) -> Expr:
    return _Exact(of_data=False).of(e)


class _Exact:
    """Drops the casts of positions, and perhaps `of_data` such as a block's number in a slot."""

    def __init__(self, of_data: bool) -> None:
        self.of_data = of_data
        self.of = scalar.transform(self._rule)

    def _rule(self, e: Expr) -> Expr | None:
        if not e.is_int:
            return e
        if self.of_data and e.op in (Op.MIN, Op.MAX):  # a clamp would hide that a sum overflowed
            return _positions(e)
        inner = _unwrapped(e)
        if inner is not e and self._is_modest(inner, e.dtype if _may_wrap(e) else torch.int32):
            return self.of(inner)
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
        if len(poly) > 1:
            return self.of_data and all(abs(c) <= 2 ** (bits // 2) for c in poly.values())
        ((m, c),) = poly.items()  # a multiple, as in `word << 16`, is meant to drop the high bits
        return self.of_data and abs(c) == len(m) == 1 and algebra.fits(m[0], dtype)
