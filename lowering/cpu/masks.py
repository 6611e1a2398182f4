"""What can be said of a mask over a range of keys, without reading its tables."""

from __future__ import annotations

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, Expr, find


def throughout(condition: Expr, key: Expr, first: Expr, last: Expr) -> Expr:
    """A condition, free of the key, under which `condition` holds from `first` to `last`."""
    if condition.op in ("and", "or"):
        parts = [throughout(c, key, first, last) for c in condition.args]
        return (scalar.all_of if condition.op == "and" else scalar.any_of)(*parts)
    if find("index", condition):
        return FALSE
    if key not in condition.free:
        return condition
    if condition.op == "ge" and condition.args[0].is_int and _monotonic(condition.args[0], key):
        return scalar.all_of(*(scalar.substitute(condition, {key: end}) for end in (first, last)))
    return FALSE


def _monotonic(e: Expr, key: Expr) -> bool:
    if e.op in ("div", "min", "max"):
        varying = [a for a in e.args if key in a.free]
        numerator = e.op != "div" or varying == [e.args[0]]
        return len(varying) == 1 and numerator and _monotonic(varying[0], key)
    atoms = [a for term in algebra.terms(e) for a in term if key in a.free]
    return e is key or (len(atoms) == 1 and atoms[0] is not e and _monotonic(atoms[0], key))
