"""Index spaces: splitting a variable into digits or at a seam, so that its divisions go away."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, ZERO, Axis, Expr, const, var, walk
from compile_paged.ir.operations import Op
from compile_paged.passes.lift.joins import MAX_SEAMS

Index = tuple[Expr, ...]


def fresh(shape: Sequence[Expr], prefix: str = "i") -> Index:
    """Names sort in row-major order, and so do those of their digits."""
    return tuple(ZERO if n is ONE else var(f"{prefix}{d:02}", n) for d, n in enumerate(shape))


def variables(*expressions: Expr) -> list[Expr]:
    found = {v for e in expressions for v in e.free if v.op == Op.VAR}
    return sorted(found, key=lambda v: v.attr)


def splits(expressions: Iterable[Expr], among: Sequence[Expr]) -> dict[Expr, Expr]:
    """v = high * base + low, for each variable that meets a divisor of its extent."""
    found: dict[Expr, Expr] = {}
    for e in walk(*expressions):
        if e.op not in (Op.DIV, Op.MOD) or not e.args[1].static:
            continue
        for v in among:
            if v in found or v not in e.free:
                continue
            slope, _ = algebra.coefficient(e.args[0], v)
            base = algebra.quotient(e.args[1], slope) if slope.static else None
            count = algebra.quotient(v.extent, base) if base and algebra.nonnegative(base) else None
            if base and count and ONE not in (base, count):
                high, low = var(f"{v.attr}a", count), var(f"{v.attr}b", base)
                found[v] = algebra.add(algebra.mul(high, base), low)
    return found


def refine(index: Index, lift: Callable[[Index], Iterable[Expr]]) -> Index:
    """Split the variables of `index` until nothing that `lift` gives divides one of them."""
    while found := splits(lift(index), variables(*index)):
        index = tuple(scalar.substitute(i, found) for i in index)
    return index


def seams(expressions: Iterable[Expr], axis: Expr) -> list[int]:
    """The positions along a fixed axis at which a comparison with a constant flips."""
    found = set()
    for e in walk(*expressions):
        if e.op == Op.GE and e.args[0].is_int and axis in e.free:
            slope, rest = algebra.coefficient(e.args[0], axis)
            if slope.op == rest.op == Op.CONST and abs(slope.attr) == 1:
                found.add(-rest.attr if slope.attr > 0 else rest.attr + 1)
    return sorted(x for x in found if axis.extent.op == Op.CONST and 0 < x < axis.extent.attr)


def pieces(axis: Expr, cuts: Sequence[int]) -> list[tuple[Expr, Expr]]:
    """For each stretch between the cuts: its variable, and the position along `axis`."""
    if not cuts:
        return [(axis, axis)]
    edges = [0, *cuts, axis.extent.attr]
    stretches = [
        (var(f"{axis.attr}p{i}", const(stop - start)), start)
        for i, (start, stop) in enumerate(itertools.pairwise(edges))
    ]
    return [(v, algebra.add(v, start)) for v, start in stretches]


def cut(index: Index, lift: Callable[[Index], Sequence[Expr]]) -> list[Index]:
    """Split an index space into digits, and into pieces that each see one part of a `cat`."""
    index = refine(index, lift)
    for v in variables(*index):
        if 0 < len(cuts := seams(lift(index), v)) <= MAX_SEAMS:
            parts = (
                tuple(scalar.substitute(i, {v: at}) for i in index) for _, at in pieces(v, cuts)
            )
            return [piece for part in parts for piece in cut(part, lift)]
    return [index]


def rename(variables: Sequence[Expr], role: str) -> dict[Expr, Expr]:
    return {v: var(f"{role}{i}", v.extent, Axis(role)) for i, v in enumerate(variables)}
