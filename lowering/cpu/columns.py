"""The same points under other loop variables, so that the innermost loop runs along memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, Expr, const, find, var, walk
from compile_paged.ir.operations import Op

Loops = tuple[tuple[Expr, ...], tuple[Expr, ...]]  # variables, and expressions over them

_MOST_CUTS = 4  # each is another copy of the loop to compile


def filled(variables: Sequence[Expr]) -> Expr:
    """Whether the variables span any point."""
    return scalar.all_of(*(scalar.compare(Op.GE, v.extent, ONE) for v in variables))


def replace(body: Sequence[Expr], mapping: dict[Expr, Expr]) -> tuple[Expr, ...]:
    # A reduction depends on the rows alone, though its own axis may be one of the columns.
    keep = scalar.transform(lambda e: mapping.get(e) if e.free & mapping.keys() else e)
    return tuple(map(keep, body))


def _divisions(body: Sequence[Expr], v: Expr) -> list[Expr]:
    return [e for e in walk(*body) if e.op in (Op.DIV, Op.MOD) and v in e.free]


def merged(variables: Sequence[Expr], body: Sequence[Expr]) -> Loops:
    """Joins the last variables for as long as they only ever appear as one flat index."""
    variables, body = tuple(variables), tuple(body)
    while len(variables) > 1:
        high, low = variables[-2:]
        flat = var(f"{high.attr},{low.attr}", scalar.count((high, low)))
        digits = algebra.divide(flat, low.extent)
        joined = replace(body, dict(zip((high, low), digits, strict=True)))
        if _divisions(joined, flat):
            break
        variables, body = (*variables[:-2], flat), joined
    return variables, body


def _cuts(body: Sequence[Expr], v: Expr) -> list[int]:
    """Where a comparison of `v` with a constant changes its answer, as in a concatenation."""
    cuts = set()
    for test in find(Op.GE, *body):
        if test.args[0].is_int and test.free == {v}:
            slope, rest = algebra.coefficient(test.args[0], v)
            if slope.op == rest.op == Op.CONST and abs(slope.attr) == 1:
                cuts.add(-rest.attr if slope.attr == 1 else rest.attr + 1)
    inside = sorted(cut for cut in cuts if 0 < cut < v.extent.attr)
    return inside if len(inside) <= _MOST_CUTS else []


def _split(variables: Sequence[Expr], body: Sequence[Expr]) -> Loops:
    """Takes the last variable apart where it is divided by a constant, as in an x-split cache."""
    *outer, v = variables
    divisors = [e.args[1].attr for e in _divisions(body, v) if e.args[1].op == Op.CONST]
    by = min((d for d in divisors if v.extent.attr % d == 0 and d < v.extent.attr), default=0)
    if not by:
        return tuple(variables), tuple(body)
    high, low = var(f"{v.attr}//", const(v.extent.attr // by)), var(f"{v.attr}%", const(by))
    return (*outer, high, low), replace(body, {v: algebra.add(algebra.mul(high, by), low)})


def pieces(variables: Sequence[Expr], body: Sequence[Expr]) -> list[Loops]:
    """Loops that together visit each point once."""
    variables, body = merged(variables, body)
    if not variables or variables[-1].extent.op != Op.CONST:
        return [(variables, body)]
    *outer, v = variables
    if not (cuts := _cuts(body, v)):
        return [_split(variables, body)]
    found = []
    for start, stop in itertools.pairwise((0, *cuts, v.extent.attr)):
        part = var(f"{v.attr}+", const(stop - start))
        found.append(_split((*outer, part), replace(body, {v: algebra.add(part, start)})))
    return found
