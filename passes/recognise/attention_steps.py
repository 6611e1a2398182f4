"""From a recognised attention to its steps: bounds, shared loads, and the redo for finite fills."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import (
    FALSE,
    FLOAT,
    ONE,
    TRUE,
    ZERO,
    Expr,
    const,
    find,
    load,
    var,
)
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F0, F1, NEG_INF, floating
from compile_paged.ir.spec import PEAK, Attention, Dot, Store
from compile_paged.passes.decline import Decline
from compile_paged.passes.fusion import scratch
from compile_paged.passes.lift import factors
from compile_paged.passes.recognise import masks, tiles
from compile_paged.passes.recognise.softmax import UNGATED, simplify


@dataclass
class Draft:
    axes: list[Expr]
    key: Expr
    dots: list[Dot]
    core: Expr  # the score is slope * core; this still has eager's masks and roundings
    slope: float
    peak_type: torch.dtype
    keeps_roundings: bool
    may_skip: bool  # not if the score holds a statistic, which can undo a fill
    sums: list[Expr]
    gates: list[Expr]
    feature: Expr | None
    values: list[Expr]  # the factors that are summed with the probabilities
    rounded: bool  # whether eager rounds the probabilities or the result to 16 bits
    outputs: list[Store]
    root: Node

    @property
    def slots(self) -> frozenset[Expr]:
        return frozenset(map(spec.dot_slot, range(len(self.dots))))

    def scaled(self, core: Expr) -> Expr:
        return floating(Op.MUL, core, const(self.slope))


def steps(draft: Draft) -> tuple[Attention, ...]:
    dead = masks.dead(draft.scaled(draft.core), draft.key, draft.slots)
    dead = dead if draft.may_skip else masks.Dead()
    written = draft.outputs
    gated = [dataclasses.replace(s, value=simplify(s.value)) for s in written]
    draft.outputs = _given(gated, {UNGATED: FALSE})
    live = scalar.all_of(scalar.negate(dead.condition), _normalising_gate(draft))
    facts = scalar.conjuncts(live)
    core = masks.assume(draft.core, facts)
    core = core if draft.keeps_roundings else factors.without_roundings(core, draft.slots)
    if draft.peak_type in factors.HALVES:  # a maximum that is stored must be one of the scores
        core = scalar.cast(core, draft.peak_type)
    # Zeroing masked probabilities hides an empty row's NaN only if it zeroes all masked keys.
    leaks = -torch.inf in dead.fills and any(
        masks.assume(dead.condition, scalar.conjuncts(gate)) is not FALSE for gate in draft.gates
    )
    if not dead.finite and not leaks:
        return (_step(draft, core, live, draft.outputs),)
    if leaks and (dead.finite or len(set(draft.gates)) > 1):
        raise Decline(
            "the probabilities are zeroed under another mask than the scores",
            draft.root,
            "use one mask for both, or mask the scores alone",
        )
    peaks, row = scratch("peaks", draft.root, draft.axes, FLOAT)
    first = _step(draft, core, live, [*draft.outputs, Store(peaks, FLOAT, row, PEAK)])
    peak = load(peaks, row, FLOAT)
    if leaks:
        return first, _empty_rows(draft, gated, scalar.compare(Op.EQ, peak, NEG_INF))
    # Under a finite fill, a row with no score well above it gives whatever eager's roundings make
    # of the whole row. Such rows are rare, and are done again at full width.
    doubtful = scalar.compare(Op.LE, peak, const(masks.MARGIN))
    outputs = [dataclasses.replace(s, value=simplify(s.value, rounds=True)) for s in written]
    return first, _step(draft, draft.core, TRUE, _given(outputs, {UNGATED: FALSE}), doubtful)


def _given(outputs: list[Store], values: dict[Expr, Expr]) -> list[Store]:
    return [dataclasses.replace(s, value=scalar.substitute(s.value, values)) for s in outputs]


def _empty_rows(draft: Draft, outputs: list[Store], empty: Expr) -> Attention:
    """A row with no live key is NaN, unless all its probabilities are zeroed: count the others."""
    values = dict.fromkeys([spec.MIXED, *map(spec.sum_slot, range(len(draft.sums)))], F0)
    values |= {PEAK: NEG_INF, UNGATED: scalar.compare(Op.NE, spec.sum_slot(1), F0)}
    never = scalar.compare(Op.LT, spec.sum_slot(0), F0)  # a store with a column must read MIXED
    outputs = [
        dataclasses.replace(s, value=scalar.where(never, spec.MIXED, s.value)) if s.columns else s
        for s in _given(outputs, values)
    ]
    counting = dataclasses.replace(draft, sums=[F1, scalar.where(draft.gates[0], F1, F0)])
    finite = scalar.where(scalar.compare(Op.EQ, spec.dot_slot(0), spec.dot_slot(0)), F0, F1)
    return _step(counting, finite, TRUE, outputs, empty)


def _normalising_gate(draft: Draft) -> Expr:
    """sum(e * keep * v) / sum(e * keep) does not depend on the scores that `keep` drops."""
    used = {x for store in draft.outputs for x in store.value.free if x.op == Op.SLOT}
    if len(draft.sums) != 2 or used != {spec.MIXED, spec.sum_slot(1)}:
        return TRUE
    quotient = floating(Op.TRUEDIV, spec.MIXED, spec.sum_slot(1))
    gate = draft.sums[1]
    if gate in draft.values and [factors.unrounded(s.value) for s in draft.outputs] == [quotient]:
        return scalar.compare(Op.NE, gate, F0)
    return TRUE


def _step(
    draft: Draft, core: Expr, live: Expr, outputs: list[Store], valid: Expr = TRUE
) -> Attention:
    facts = scalar.conjuncts(live)
    lo, hi, residue = masks.bounds(live, draft.key)
    dots, score = _under(draft.dots, draft.scaled(core), facts, draft.key)
    value, weights, zeroed = None, [], []
    if draft.feature is not None:
        kept = [masks.assume(f, facts) for f in draft.values]
        changed = (f for f in draft.values if f not in kept)
        zeroed = [f for f in changed if f.op == Op.WHERE and draft.feature in f.free]
        if draft.feature.extent is ONE:
            inner = [f for f in kept if f is not F1 and f.op != Op.WHERE]
            weights = [f for f in kept if f not in inner]
        else:
            inner, weights = factors.hoist(kept, [draft.feature])
        value = factors.product(inner)
    operands = factors.operand_type(
        [x for d in dots for x in (d.q, d.k)] + ([value] if value else [])
    )
    if operands.itemsize == 1:
        operands = torch.bfloat16
    step = Attention(
        batch=(),
        rows=(),
        key=draft.key,
        dots=tuple(dots),
        operands=operands,
        lo=lo,
        hi=hi,
        live=residue,
        valid=valid,
        outputs=tuple(outputs),
        score=score,
        sums=tuple(masks.assume(w, facts) for w in draft.sums),
        weight=factors.product(weights),
        feature=draft.feature,
        value=value,
        probabilities=operands if draft.rounded else FLOAT,
    )
    return tiles.arrange(_share(step), draft.axes, zeroed)


def _under(
    dots: list[Dot], score: Expr, facts: tuple[Expr, ...], key: Expr
) -> tuple[list[Dot], Expr]:
    """Keys that were zeroed where they are masked anyway need no zeroing, and shed their scales."""
    result, scales = [], {}
    for i, dot in enumerate(dots):
        if (k := masks.assume(dot.k, facts)) is not dot.k and dot.axis in k.free and key in k.free:
            inner, outer = factors.hoist([k], [dot.axis])
            scales[spec.dot_slot(i)] = factors.product([spec.dot_slot(i), *outer])
            dot = Dot(dot.axis, dot.q, factors.product(inner))
        result.append(dot)
    return result, scalar.substitute(score, scales)


def _share(step: Attention) -> Attention:
    """MLA: where the values are a stretch of the keys, make that stretch a product of its own."""
    if step.feature is None or step.value is None or not find(Op.LOAD, step.value):
        return step
    width = step.feature.extent.attr
    for i, dot in enumerate(step.dots):
        spare = dot.axis.extent.attr - width
        for start in dict.fromkeys((0, spare)) if spare >= 0 else ():
            at = {dot.axis: algebra.add(step.feature, start)}
            if scalar.substitute(dot.k, at) is not step.value:
                continue
            shared = Dot(step.feature, scalar.substitute(dot.q, at), step.value)
            dots = [shared, *step.dots[:i], *step.dots[i + 1 :]]
            order = [i, *range(i), *range(i + 1, len(step.dots))]
            slots = {spec.dot_slot(old): spec.dot_slot(new) for new, old in enumerate(order)}
            if spare:
                rest = var(dot.axis.attr, const(spare))
                at = {dot.axis: algebra.add(rest, ZERO if start else width)}
                dots.append(Dot(rest, *(scalar.substitute(x, at) for x in (dot.q, dot.k))))
                slots[spec.dot_slot(i)] = floating(
                    Op.ADD, spec.dot_slot(0), spec.dot_slot(len(dots) - 1)
                )
            return dataclasses.replace(
                step, dots=tuple(dots), score=scalar.substitute(step.score, slots)
            )
    return step
