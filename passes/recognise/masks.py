"""Which keys a score masks out, and the range of keys that this leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, TRUE, ZERO, Axis, Expr, const, depends, find
from compile_paged.ir.operations import Op
from compile_paged.passes.lift import integers
from compile_paged.passes.lift.factors import is_rounding

FILL = -9984.0  # -1e4 in bfloat16: a key filled at or below this may be skipped
MARGIN = FILL / 2  # ... provided that the row's maximum is above this
MAX_CONDITIONS = 6
Hull = tuple[Expr, Expr, bool]  # a condition holds only in [lo, hi), and if exact, throughout


@dataclass(frozen=True)
class Dead:
    """When a key is masked, and what it may then score: NaN stands for a fill plus a product."""

    condition: Expr = FALSE
    fills: frozenset[float] = frozenset()

    @property
    def finite(self) -> bool:
        return any(fill != -math.inf for fill in self.fills)


def assume(e: Expr, facts: Iterable[Expr], in_subscripts: bool = True) -> Expr:
    """A fact may be what keeps a subscript in range, so it is assumed only in a key's subscripts,
    which are checked only for live keys."""
    known: dict[Expr, Expr] = {}
    for fact in facts:
        known |= {fact: TRUE, scalar.negate(fact): FALSE}

    def rule(x: Expr) -> Expr | None:
        if x.op == Op.INDEX and not (in_subscripts and any(v.role is Axis.KEY for v in x.free)):
            return x
        return known.get(x)

    return scalar.transform(rule)(e)


def _fill(e: Expr) -> tuple[float, bool]:
    """(c, exact): `e` is c, or else c plus something of a score's usual size.

    c is NaN if a tensor is subtracted: an empty row's maximum is its fill, and undoes it.
    """
    if e.op == Op.CONST:
        return e.attr, True
    if is_rounding(e):
        return _fill(e.args[0])
    if e.op not in (Op.ADD, Op.MUL, Op.TRUEDIV, Op.NEG, Op.MIN, Op.MAX):
        return 0.0, False
    (a, exact), (b, other_exact) = _fill(e.args[0]), _fill(e.args[-1])
    if e.op == Op.NEG:
        return math.nan if _is_tensor(e.args[0]) else -a, exact
    if math.isnan(a) or math.isnan(b):
        return -math.inf if e.op == Op.ADD and -math.inf in (a, b) else math.nan, False
    if e.op == Op.ADD:
        return a + b, False
    if e.op in (Op.MIN, Op.MAX):
        return (min if e.op == Op.MIN else max)(a, b), False
    # In `(keep - 1) * 1e9` the part of usual size is what decides.
    if other_exact and b and math.isfinite(b) and abs(a) >= -FILL:
        return a * b if e.op == Op.MUL else a / b, False
    return 0.0, False


def _may_undo(e: Expr, products: frozenset[Expr]) -> bool:
    """Whether it does to a masked score what `_fill` cannot follow, as `x * x` in `x + x * x`."""
    if e.op in (Op.ADD, Op.MIN, Op.MAX, Op.WHERE, Op.CAST, Op.LOAD, Op.CLOSED):
        return False
    if e.op in (Op.MUL, Op.TRUEDIV) and e.args[1].op == Op.CONST and 0 < e.args[1].attr < math.inf:
        return False
    fills = (_fill(x) for x in e.args if x.is_float)
    large = [(c, exact) for c, exact in fills if abs(c) >= -FILL]
    return any(math.isinf(c) or not exact or depends(e, products) for c, exact in large)


def _is_tensor(e: Expr) -> bool:
    """Whether it is made of loaded floats alone, unlike a slope times a distance."""
    parts = list(_arithmetic(e))
    is_counted = any(x.op == Op.CAST and x.args[0].is_int for x in parts)
    return any(x.op in (Op.LOAD, Op.CLOSED) for x in parts) and not is_counted


def _arithmetic(e: Expr) -> Iterator[Expr]:
    """The float operations that `e` is made of, outermost first."""
    yield e
    if e.op not in (Op.LOAD, Op.CLOSED):
        for arg in e.args:
            if arg.is_float:
                yield from _arithmetic(arg)


def _addends(e: Expr) -> list[Expr]:
    if e.op == Op.ADD:
        return [*_addends(e.args[0]), *_addends(e.args[1])]
    return _addends(e.args[0]) if is_rounding(e) else [e]


def dead(score: Expr, key: Expr, products: frozenset[Expr], budget: int = MAX_CONDITIONS) -> Dead:
    """Assume each condition true and then false, and see whether the score folds to a fill."""
    choices = (e.args[0] for e in _arithmetic(score) if e.op == Op.WHERE)
    condition = next((c for c in choices if not depends(c, products)), None)
    fill, exact = _fill(score)
    if fill == -math.inf or (fill <= FILL and condition is None):
        if any(_may_undo(e, products) for e in _arithmetic(score)):
            return Dead()
        # A row's given shift may be infinite, as an empty row's log-sum-exp is, and undo any fill.
        addends = (x for e in _arithmetic(score) if e.op == Op.ADD for x in e.args)
        shifts = (x for x in addends if _is_tensor(x) and not depends(x, [key, *products]))
        sizes = (scalar.floating(Op.ABS, x) for x in shifts)
        stays = scalar.all_of(*(scalar.compare(Op.LT, x, const(math.inf)) for x in sizes))
        return Dead(stays, frozenset([fill if exact or fill == -math.inf else math.nan]))
    if condition is None or not budget:
        # A mask that is a tensor of fills can only be tested when the kernel runs.
        biases = [a for a in _addends(score) if not depends(a, products)]
        if not any(key in x.free for x in find(Op.LOAD, *biases)):
            return Dead()
        bias = functools.reduce(lambda a, b: scalar.floating(Op.ADD, a, b), biases)
        return Dead(scalar.compare(Op.LE, bias, const(FILL)), frozenset([math.nan, -math.inf]))
    yes, no = (
        dead(assume(score, [fact], in_subscripts=False), key, products, budget - 1)
        for fact in (condition, scalar.negate(condition))
    )
    return Dead(scalar.where(condition, yes.condition, no.condition), yes.fills | no.fills)


def _solve(p: Expr, key: Expr) -> Hull | None:
    """The keys for which p >= 0, exactly."""
    varying, rest = algebra.partition(p, [key])
    poly = algebra.terms(varying)
    if len(poly) != 1:
        return None
    ((monomial, slope),) = poly.items()
    if len(monomial) != 1:
        return None
    atom, rising = monomial[0], slope > 0
    if rising:
        edge = algebra.mul(algebra.div(rest, slope), -1)  # atom >= edge
    else:
        edge = algebra.add(algebra.div(rest, -slope), 1)  # atom < edge
    if atom is key:
        return (edge, key.extent, True) if rising else (ZERO, edge, True)

    def solved(gap: Expr) -> Hull | None:
        return _solve(gap if rising else algebra.sub(-1, gap), key)

    if atom.op == Op.DIV and key not in atom.args[1].free:
        return solved(algebra.sub(atom.args[0], algebra.mul(edge, atom.args[1])))
    if wrap := integers.wrap(atom, key, edge):
        rare, usual = solved(wrap.high), solved(algebra.sub(wrap.total, edge))
        return rare and usual and _either(wrap.rows, rare, usual)
    return None


def _either(choice: Expr, a: Hull, b: Hull) -> Hull:
    return scalar.where(choice, a[0], b[0]), scalar.where(choice, a[1], b[1]), a[2] and b[2]


def _hull(condition: Expr, key: Expr) -> Hull:
    if key not in condition.free:
        return ZERO, scalar.where(condition, key.extent, ZERO), True
    if condition.op == Op.EQ and condition.args[0].is_int:
        sides = (scalar.compare(op, *condition.args) for op in ("ge", "le"))
        return _hull(scalar.all_of(*sides), key)
    if condition.op == Op.OR and (always := [c for c in condition.args if key not in c.free]):
        others = scalar.any_of(*(c for c in condition.args if c not in always))
        return _either(scalar.any_of(*always), _hull(TRUE, key), _hull(others, key))
    if condition.op in (Op.AND, Op.OR):
        parts = [_hull(c, key) for c in condition.args]
        los, his, exact = zip(*parts, strict=True)
        both = condition.op == Op.AND
        lo = functools.reduce(algebra.maximum if both else algebra.minimum, los)
        hi = functools.reduce(algebra.minimum if both else algebra.maximum, his)
        return lo, hi, all(exact) and (both or _is_one_range(los, his, key))
    if p := integers.margin(condition):
        if found := _solve(p, key):
            return found
        if cases := _cases(p, key):
            return _hull(cases, key)
    return ZERO, key.extent, False


def _is_one_range(los: Sequence[Expr], his: Sequence[Expr], key: Expr) -> bool:
    """Whether they leave no gap: all end at the last key, or each joins one from the first."""
    ends = [hi for lo, hi in zip(los, his, strict=True) if lo is ZERO]
    joins = (lo is ZERO or any(algebra.at_most(lo, end) for end in ends) for lo in los)
    return all(hi is key.extent for hi in his) or all(joins)


def _cases(p: Expr, key: Expr) -> Expr | None:
    """p >= 0 without a clamp or a choice in `p` that varies with the key."""
    atoms = [a for monomial in algebra.terms(p) for a in monomial if key in a.free]
    if len(find(Op.WHERE, p) + find(Op.MIN, p) + find(Op.MAX, p)) > MAX_CONDITIONS:
        return None
    for atom in (a for a in atoms if a.op in (Op.MIN, Op.MAX, Op.WHERE)):
        slope, rest = algebra.coefficient(p, atom)
        if slope.op != Op.CONST:
            continue
        sides = (algebra.add(algebra.mul(slope, x), rest) for x in atom.args[-2:])
        a, b = (scalar.compare(Op.GE, side, ZERO) for side in sides)
        if atom.op == Op.WHERE:
            return scalar.where(atom.args[0], a, b)
        return (scalar.any_of if (atom.op == Op.MAX) == (slope.attr > 0) else scalar.all_of)(a, b)
    return None


def bounds(live: Expr, key: Expr) -> tuple[Expr, Expr, Expr]:
    """(lo, hi, the part of `live` that they do not capture)."""
    lo, hi, _ = _hull(live, key)
    rest = [c for c in scalar.conjuncts(live) if not _hull(c, key)[2]]
    lo, hi = (algebra.minimum(algebra.maximum(x, 0), key.extent) for x in (lo, hi))
    return lo, hi, scalar.all_of(*rest)
