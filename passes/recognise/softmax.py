"""Reductions over one row of scores, written in terms of the kernel's running statistics.

Any shift that is free of the key will do: sum exp(s - M) * w is (sum exp(s - m) * w) * exp(m - M).
That one identity covers softmax, sinks, log-sum-exp and merges across blocks or ranks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import (
    BOOL,
    FALSE,
    FLOAT,
    TRUE,
    ZERO,
    Expr,
    const,
    depends,
    find,
    rounded,
    slot,
    walk,
)
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F0, F1, NEG_INF, compare, floating, where
from compile_paged.ir.spec import MIXED, PEAK
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import factors
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.recognise import masks
from compile_paged.passes.recognise.tiles import Products
from compile_paged.passes.softmaxes import MAX_SINKS
from compile_paged.passes.survey import Role

MASS = spec.sum_slot(0)
HAS_MASS = compare(Op.NE, MASS, F0)
_IS_NUMBER = slot("is a number", BOOL)  # stands among the gates for `nan_to_num`
# The kernel's maximum ignores NaN, and eager's does not. Where a sum is no witness, that shows.
_INF = const(math.inf)
_EAGER_PEAK = where(
    compare(Op.NE, MASS, MASS), where(compare(Op.EQ, PEAK, _INF), PEAK, const(math.nan)), PEAK
)


class Mismatch(Decline):
    """A reduction does not run over the scores of this softmax."""


@dataclass
class Affine:
    """A value as `outer(core)`, where `outer` scales by `slope` and shifts."""

    core: Expr
    rounded: Expr  # `core` with eager's last rounding
    slope: float = 1.0
    outer: Callable[[Expr], Expr] = lambda x: x
    shifts: tuple[Expr, ...] = ()
    unshifted: float = 1.0  # the part of `slope` that applies before any shift


@dataclass
class Term:
    """exp(exponent) times other factors; zero where a gate is false."""

    exponent: Affine
    factors: list[tuple[Expr, int]]  # and how many gates each lies inside: those hide its NaN
    gates: list[Expr]  # outermost first
    rounded: bool
    masks: Sequence[Expr] = ()  # the gates that have become a mask on the scores


def _followed(shift: Expr) -> list[Expr]:
    """The reductions that a shift grows with. It does not grow with a maximum's sign."""
    if shift.op in (Op.ADD, Op.NEG, Op.MUL, Op.TRUEDIV, Op.CAST, Op.WHERE, Op.MAX):
        return [x for part in shift.args if part.is_float for x in _followed(part)]
    return [shift] if shift.op == Op.CLOSED else []


class Softmax:
    def __init__(self, products: Products, keeps_roundings: bool) -> None:
        self.products, self.lifter, self.key = products, products.lifter, products.key
        self.keeps_roundings = keeps_roundings
        self.main: Affine | None = None
        self.sums = [F1]
        # For each condition outside which probabilities are zeroed: whether any key meets it.
        self.gates: dict[Expr, Expr] = {}
        self.peak_type = FLOAT
        self.known: dict[Expr, Expr] = {}
        self.express = scalar.transform(self._rule)

    def peel(self, e: Expr) -> Affine:
        """Strip roundings, constant scales, and shifts by a statistic."""
        if factors.is_rounding(e):
            inner = self.peel(e.args[0])
            if self.keeps_roundings and not inner.shifts:
                return Affine(e, e)
            if inner.core is e.args[0]:
                inner.rounded = e
            elif not inner.shifts and self._overflows(inner.core, inner.slope, e.dtype):
                return Affine(e, e)
            return inner
        if e.op in (Op.ADD, Op.MUL, Op.TRUEDIV):
            side = e.op == Op.ADD and not self.products.varies(e.args[0])
            x, other = e.args[side], e.args[not side]
            scales = e.op != Op.ADD and other.op == Op.CONST and 0 < other.attr < math.inf
            shifts = (
                e.op == Op.ADD and not self.products.varies(other) and self.has_statistic(other)
            )
            if scales or shifts:
                inner = self.peel(x)
                ratio = 1.0 if shifts else other.attr if e.op == Op.MUL else 1 / other.attr
                outer = lambda y: floating(e.op, inner.outer(y), other)  # noqa: E731
                slope = inner.slope * ratio
                if ratio > 1 and not inner.shifts and self._overflows(inner.core, slope, FLOAT):
                    return Affine(e, e)
                found = (*inner.shifts, other) if shifts else inner.shifts
                return Affine(
                    inner.core,
                    inner.rounded,
                    1.0 if _is_same(slope, 1.0) else slope,  # as when exp2 undoes log2(e)
                    outer,
                    found,
                    inner.unshifted if found else slope,
                )
        return Affine(e, e)

    def _overflows(self, core: Expr, slope: float, dtype: torch.dtype) -> bool:
        """Whether a finite fill becomes infinite at this scale, which makes an empty row NaN."""
        fills = masks.dead(core, self.key, self.products.slots).fills - {-math.inf}
        return any(math.isinf(rounded(fill * slope, dtype)) for fill in fills)

    def has_statistic(self, e: Expr) -> bool:
        roles = (self.products.scene.survey[ref.write or ref.base] for ref in refs(e))
        return bool(find(Op.CLOSED, e)) or any(role & Role.STATISTIC for role in roles)

    def _scored(self, e: Expr) -> bool:
        return depends(e, self.products.slots)

    def term(self, e: Expr, closed: Expr) -> Term:
        exponents, others = [], []
        gates: list[Expr] = []
        pending = factors.flatten(e, self._scored)
        while pending:
            pending.sort(key=self._scored, reverse=True)
            f = pending.pop()
            if self.key not in f.free and not self._scored(f):
                others.append((f, len(gates)))
            elif not self._scored(f) and _IS_NUMBER not in gates:
                kept = scalar.all_of(*(g for g in gates if self.key in g.free))
                hidden = f if _keeps(f) else where(kept, f, F0)  # its NaN is hidden too
                others.append((hidden, len(gates)))
            elif not self._scored(f):
                exponents += [f, f]
            elif f.op in (Op.EXP, Op.EXP2):
                scale = const(math.log(2) if f.op == Op.EXP2 else 1.0)
                exponents.append(floating(Op.MUL, f.args[0], scale))
            elif f.op == Op.WHERE and F0 in f.args[1:] and not self._scored(f.args[0]):
                is_first = f.args[2] is F0
                gates.append(f.args[0] if is_first else scalar.negate(f.args[0]))
                pending += factors.flatten(f.args[1 if is_first else 2], self._scored)
            elif (inner := _under_nan_test(f)) is not None:
                gates.append(_IS_NUMBER)
                pending += factors.flatten(inner, self._scored)
            else:
                exponents += [f, f]
        if len(exponents) != 1:
            raise Mismatch(
                "what is summed over the keys is not exp(score) times a weight",
                closed.attr.node,
                "apply nothing but casts, scales and masks between the softmax and this line",
            )
        is_rounded = any(
            factors.is_rounding(x) and self._scored(x) and find(Op.EXP, x) for x in walk(e)
        )
        term = Term(self.peel(exponents[0]), others, gates, is_rounded)
        self._mask_zeroed_keys(term, exponents[0])
        return term

    def _mask_zeroed_keys(self, term: Term, exponent: Expr) -> None:
        """where(c, exp(s - M), 0) is exp(where(c, s, -inf) - M).

        Unless M is the maximum of all of s, a zeroed key must stay out of the kernel's maximum, or
        one with a huge score would leave the others no weight.
        """
        value = term.exponent
        gates = [g for g in term.gates if self.key in g.free]
        ones = [f for f, _ in term.factors if self.key in f.free and _keeps(f) is not None]
        kept = scalar.all_of(*gates, *filter(None, map(_keeps, ones)))
        if kept is TRUE or find(Op.CLOSED, kept):
            return
        for core in self._maximised(value):
            if core is value.core:
                return
            unmasked = masks.assume(core, scalar.conjuncts(kept))
            if (masked := self.peel(scalar.substitute(exponent, {unmasked: core}))).core is core:
                term.exponent = masked
                return
        hidden = masks.dead(value.core, self.key, self.products.slots).condition
        if masks.assume(scalar.negate(hidden), [scalar.negate(kept)]) is FALSE:
            return
        value.core, value.rounded = (where(kept, x, NEG_INF) for x in (value.core, value.rounded))
        term.factors = [(f, depth) for f, depth in term.factors if f not in ones]
        term.masks = gates

    def _maximised(self, value: Affine) -> list[Expr]:
        """The cores whose maxima shift this value."""
        count = len(self.products.dots), len(self.products.closed)
        cores = [
            self.peel(self.products.extract(self.lifter.open(closed, position))).core
            for closed in dict.fromkeys(x for shift in value.shifts for x in _followed(shift))
            if closed.attr.kind == "max"
            for position in self._positions(closed)
        ]
        self.products.forget(*count)
        return cores

    def _positions(self, closed: Expr) -> list[Expr]:
        """Where the key may lie in a reduction that has a few sink columns before or after."""
        extra = algebra.sub(self.lifter.extent(closed), self.key.extent)
        if extra.op != Op.CONST or not 0 <= extra.attr <= MAX_SINKS or closed.attr.kind == "min":
            return []
        return list(dict.fromkeys((self.key, algebra.add(self.key, extra))))

    def _require_finite_fills(self, value: Affine, closed: Expr) -> None:
        """The kernel scales before it shifts, so a fill must not overflow where eager's did not."""
        if value.slope <= max(value.unshifted, 1.0):
            return
        fills = masks.dead(value.core, self.key, self.products.slots).fills - {-math.inf}
        if any(not math.isfinite(rounded(fill * value.slope, FLOAT)) for fill in fills):
            raise Decline(
                "the scores are scaled up after they are shifted, and their fill could overflow",
                closed.attr.node,
                "scale the scores before the mask",
            )

    def peak_of(self, value: Affine, closed: Expr) -> Expr:
        """The value at the row's best key. The first value asked about defines the scores."""
        self.main = self.main or value
        if value.core is not self.main.core:
            raise Mismatch(
                "this reduction does not run along the keys of the scores that weigh the values",
                closed.attr.node,
                "normalise the masked scores along the key axis",
            )
        return self.express(value.outer(floating(Op.TRUEDIV, PEAK, const(self.main.slope))))

    def total(self, term: Term, closed: Expr, accumulator: Callable[[list[Expr]], Expr]) -> Expr:
        """A sum over the keys. `accumulator` names the slot that sums the factors that vary."""
        self.main = self.main or term.exponent
        if term.exponent.core is self.main.core:
            self._require_finite_fills(term.exponent, closed)
            if not _is_same(term.exponent.slope, self.main.slope):
                raise Mismatch(
                    "this sum of exponentials is at another temperature than the softmax",
                    closed.attr.node,
                    "scale the scores once, and take both from the result",
                )
        shift = floating(Op.EXP, self.peak_of(term.exponent, closed))
        varying = [f for f, _ in term.factors if self.key in f.free]
        gates = [g for g in term.gates if self.key in g.free and g not in term.masks]
        varying += [where(g, F1, F0) for g in gates]
        if find(Op.CLOSED, *varying):
            reason = "a weight depends on both the key and a statistic"
            raise Mismatch(reason, closed.attr.node, "apply the statistic after the sum")
        result, probability, kept = accumulator(varying), F1, TRUE
        for depth in range(len(term.gates), -1, -1):
            scales = [shift] * (depth == len(term.gates))
            scales += [
                self.express(f) for f, at in term.factors if at == depth and self.key not in f.free
            ]
            if scales:
                result, kept = factors.product([where(kept, result, F0), *scales]), TRUE
                probability = factors.product([probability, *scales])
            if depth:
                test = self._passes(term, term.gates[:depth], probability, closed)
                kept = scalar.all_of(kept, test)
        has_keys = compare(Op.NE, self.key.extent, ZERO)  # a sum over no keys is 0, never NaN
        return where(scalar.all_of(kept, has_keys), result, F0)

    def _passes(self, term: Term, gates: list[Expr], probability: Expr, closed: Expr) -> Expr:
        """Whether the last of nested gates lets a row's sum through, and with it any NaN."""
        gate = gates[-1]
        if gate is _IS_NUMBER:
            if MASS not in probability.free:
                reason = "NaN is replaced in weights that are not normalised"
                raise Decline(reason, closed.attr.node, "replace it after the division")
            return compare(Op.EQ, probability, probability)
        if self.key not in gate.free:
            return self.express(gate)
        if gate in term.masks:
            return HAS_MASS
        kept = scalar.all_of(*(g for g in gates if self.key in g.free))
        return self.gates.setdefault(kept, slot(f"kept{len(self.gates)}", BOOL))

    def weighted_sum(self, varying: list[Expr]) -> Expr:
        weight = factors.product(varying)
        if weight not in self.sums:
            self.sums.append(weight)
        return spec.sum_slot(self.sums.index(weight))

    def _rule(self, e: Expr) -> Expr | None:
        if e.op != Op.CLOSED:
            return None
        if e not in self.known:
            count = len(self.products.dots), len(self.products.closed)
            try:
                self.known[e] = self.resolve(e)
            except Mismatch:
                if e.attr.part:
                    raise
                self.products.forget(*count)
                self.known[e] = self.lifter.materialise(e)
        return self.known[e]

    def resolve(self, closed: Expr) -> Expr:
        """A maximum or a sum along the keys, with up to a few sink columns before or after."""
        extra = algebra.sub(self.lifter.extent(closed), self.key.extent)
        failure = Mismatch(
            "the softmax is not over the keys whose values are summed",
            closed.attr.node,
            "take the softmax along the key axis, over all keys at once",
        )
        for position in self._positions(closed):
            try:
                result = self.along(closed, position)
            except Mismatch as mismatch:
                failure = mismatch
                continue
            start = self.key.extent if position is self.key else ZERO
            sinks = (self.lifter.open(closed, algebra.add(start, i)) for i in range(extra.attr))
            join = functools.partial(floating, "add" if closed.attr.kind == "sum" else "max")
            return functools.reduce(join, map(self.express, sinks), result)
        raise failure

    def along(self, closed: Expr, position: Expr) -> Expr:
        body = self.products.extract(self.lifter.open(closed, position))
        if closed.attr.kind == "sum":
            return self.total(self.term(body, closed), closed, self.weighted_sum)
        result = self.peak_of(self.peel(body), closed)
        if not closed.attr.part:
            self.peak_type = nodes.value(closed.attr.node).dtype
        return result


def _is_same(slope: float, other: float) -> bool:
    return math.isclose(slope, other, rel_tol=2e-7)  # as near as float32 constants come


def _keeps(factor: Expr) -> Expr | None:
    """c, if the factor is 1 where c holds and 0 elsewhere."""
    if factor.op != Op.WHERE or {*factor.args[1:]} != {F0, F1}:
        return None
    return factor.args[0] if factor.args[1] is F1 else scalar.negate(factor.args[0])


def _under_nan_test(e: Expr) -> Expr | None:
    """x, if `e` is x with NaN replaced by zero. A probability is never infinite."""
    if e.op != Op.WHERE or e.args[0].op not in (Op.EQ, Op.NE):
        return None
    test, (x, y) = e.args[0], e.args[0].args
    zeroed, kept = e.args[1:] if test.op == Op.NE else e.args[:0:-1]
    while kept.op == Op.WHERE and kept.args[0].op == Op.EQ and kept.args[0].args[0] is x:
        limit = kept.args[0].args[1]
        if limit.op != Op.CONST or math.isfinite(limit.attr):
            break
        kept = kept.args[2]
    return x if x is y is kept and zeroed is F0 else None


def simplify(result: Expr, rounds: bool = False) -> Expr:
    """Cancel what the shift leaves behind, so that a plain softmax comes out as MIXED / MASS.

    With `rounds`, statistics keep eager's roundings: beside a huge fill, log(MASS) rounds away.
    """
    sums = [x for x in result.free if x.op == Op.SLOT and x.is_float and x is not PEAK]
    if not sums:
        return scalar.substitute(result, {PEAK: _EAGER_PEAK})

    def is_unit(f: Expr) -> bool:
        """exp(x - x): one, or NaN for an empty row, where the sums give NaN too."""
        x = f.args[0] if f.op == Op.EXP else f
        while x.op == Op.MUL and x.args[1].op == Op.CONST:
            x = x.args[0]
        negated = x.args[1] if f.op == Op.EXP and x.op == Op.ADD else x
        return negated.op == Op.NEG and factors.unrounded(negated.args[0]) is x.args[0]

    def rule(e: Expr) -> Expr | None:
        if e.op in scalar.COMPARISONS and PEAK in e.free and not depends(e, sums):
            is_peak = factors.unrounded(e.args[0]) is PEAK
            if e.op in (Op.EQ, Op.NE) and is_peak and e.args[1] in (NEG_INF, _INF):
                return compare(e.op, MASS, F0) if e.args[1] is NEG_INF else e
            return scalar.substitute(e, {PEAK: _EAGER_PEAK})
        if e.op not in (Op.MUL, Op.TRUEDIV) or MIXED not in e.free:
            return None
        parts = factors.flatten(e, lambda x: depends(x, sums))
        for unit in filter(is_unit, list(parts)):
            if factors.reciprocal(unit) in parts:
                parts.remove(unit)
                parts.remove(factors.reciprocal(unit))
        return factors.product(scalar.rebuild(f, [visit(a) for a in f.args]) for f in parts)

    visit = scalar.transform(rule)
    return visit(result if rounds else factors.without_roundings(result, sums))
