"""What can be said of a mask over a range of keys, without reading its tables."""

from __future__ import annotations

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, Expr, find
from compile_paged.ir.operations import Op
from compile_paged.lowering.ranges import unwrapped


def throughout(condition: Expr, key: Expr, first: Expr, last: Expr) -> Expr:
    """A condition, free of the key, under which `condition` holds from `first` to `last`."""
    return _at_both_ends(scalar.all_of(*unwrapped(condition, key)), key, first, last)


def _at_both_ends(condition: Expr, key: Expr, first: Expr, last: Expr) -> Expr:
    if condition.op in (Op.AND, Op.OR):
        parts = [_at_both_ends(c, key, first, last) for c in condition.args]
        return (scalar.all_of if condition.op == Op.AND else scalar.any_of)(*parts)
    if find(Op.INDEX, condition):
        return FALSE
    if key not in condition.free:
        return condition
    if condition.op == Op.GE and condition.args[0].is_int and _monotonic(condition.args[0], key):
        return scalar.all_of(*(scalar.substitute(condition, {key: end}) for end in (first, last)))
    return FALSE


def _monotonic(e: Expr, key: Expr) -> bool:
    if e.op in (Op.DIV, Op.MIN, Op.MAX):
        varying = [a for a in e.args if key in a.free]
        numerator = e.op != Op.DIV or varying == [e.args[0]]
        return len(varying) == 1 and numerator and _monotonic(varying[0], key)
    atoms = [a for term in algebra.terms(e) for a in term if key in a.free]
    return e is key or (len(atoms) == 1 and atoms[0] is not e and _monotonic(atoms[0], key))
