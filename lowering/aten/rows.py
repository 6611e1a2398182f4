"""Addresses as whole rows of a buffer, so that one index moves a page and not an element."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, ZERO, Expr, find
from compile_paged.ir.operations import Op


@dataclass(frozen=True)
class Rows:
    """`address = width * row + column`. `column` depends on `inner` alone, and `row` never does."""

    width: Expr
    row: Expr
    column: Expr
    inner: tuple[Expr, ...]
    dense: bool  # the points of `inner`, in row-major order, are the columns


def dense_order(column: Expr, variables: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """The order of `variables` in which `column` is their row-major position."""
    order: list[Expr] = []
    while left := [v for v in variables if v not in order]:
        stride = scalar.count(order)
        following = [v for v in left if algebra.coefficient(column, v)[0] is stride]
        if not following:
            return None
        order.insert(0, min(following, key=lambda v: v.extent is not ONE))
    return tuple(order) if algebra.flatten(order, [v.extent for v in order]) is column else None


def _widths(address: Expr) -> Iterator[Expr]:
    for monomial, coefficient in algebra.terms(address).items():
        moving = [atom for atom in monomial if not atom.static]
        if moving and coefficient > 0:
            stride = algebra.mul(coefficient, *(atom for atom in monomial if atom.static))
            yield stride
            if len(moving) == 1 and moving[0].op == Op.VAR:
                yield algebra.mul(stride, moving[0].extent)


def split(address: Expr, axes: Sequence[Expr], tiles: Callable[[Expr], bool]) -> Rows:
    """The widest rows that `axes` fill at least by half. `tiles` says which fit the buffer."""
    best = Rows(ONE, address, ZERO, (), dense=True)
    for width in dict.fromkeys(_widths(address)):
        row, column = algebra.divide(address, width)
        inner = tuple(v for v in axes if v in column.free)
        if len(inner) < len(column.free) or column.free & row.free or find(Op.LOAD, column):
            continue
        points = scalar.count(inner)
        order = dense_order(column, inner) if points is width else None
        is_better = (len(inner), bool(order)) > (len(best.inner), best.dense)
        if is_better and algebra.at_most(width, algebra.mul(points, 2)) and tiles(width):
            best = Rows(width, row, column, order or inner, bool(order))
    return best
