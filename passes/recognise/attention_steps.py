"""From a recognised attention to its steps: bounds, shared loads, and the redo for finite fills."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import (
    FALSE,
    FLOAT,
    INT,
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
from compile_paged.ir.scalar import F0, F1, floating
from compile_paged.ir.spec import PEAK, Attention, Dot, Nest, Scatter, Store
from compile_paged.passes.fusion import named, scratch
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.recognise import masks, tiles
from compile_paged.passes.recognise.softmax import HAS_MASS, simplify


@dataclass
class Draft:
    axes: list[Expr]
    key: Expr
    dots: list[Dot]
    core: Expr  # the score is slope * core; this still has eager's masks and roundings
    slope: float
    peak_type: torch.dtype
    keeps_roundings: bool
    may_skip: bool  # the keys that are masked
    sums: list[Expr]
    gates: dict[Expr, Expr]  # see `Softmax.gates`
    feature: Expr | None
    values: list[Expr]  # the factors that are summed with the probabilities
    rounded: bool  # whether eager rounds the probabilities or the result to 16 bits
    outputs: tuple[Store, ...]
    root: Node

    @property
    def slots(self) -> frozenset[Expr]:
        return frozenset(map(spec.dot_slot, range(len(self.dots))))

    def scaled(self, core: Expr) -> Expr:
        return floating(Op.MUL, core, const(self.slope))


def steps(draft: Draft) -> tuple[Attention | Scatter, ...]:
    dead = masks.dead(draft.scaled(draft.core), draft.key, draft.slots)
    dead = dead if draft.may_skip else masks.Dead()
    unmasked, written = scalar.negate(dead.condition), draft.outputs
    # A gate that is the mask itself keeps a key in just those rows that have any mass.
    alike = {slot: HAS_MASS for gate, slot in draft.gates.items() if _is_same(gate, unmasked)}
    before, kept = _any_key(draft, () if dead.finite else alike)
    draft.outputs = spec.substituted(_simplified(written, rounds=False), kept | alike)
    live = scalar.all_of(unmasked, _normalising_gate(draft))
    core = masks.assume(draft.core, scalar.conjuncts(live))
    core = core if draft.keeps_roundings else factors.without_roundings(core, draft.slots)
    if draft.peak_type in factors.HALVES:  # a maximum that is stored must be one of the scores
        core = scalar.cast(core, draft.peak_type)
    if not dead.finite:
        return *before, _step(draft, core, live, draft.outputs)
    # Under a finite fill, a row with no score well above it gives whatever eager's roundings make
    # of the whole row. Such rows are rare, and are done again at full width.
    peaks, row = scratch("peaks", draft.root, draft.axes, FLOAT)
    first = _step(draft, core, live, (*draft.outputs, Store(peaks, FLOAT, row, PEAK)))
    doubtful = scalar.compare(Op.LE, load(peaks, row, FLOAT), const(masks.MARGIN))
    outputs = spec.substituted(_simplified(written, rounds=True), kept)
    return *before, first, _step(draft, draft.core, TRUE, outputs, doubtful)


def _simplified(outputs: tuple[Store, ...], rounds: bool) -> tuple[Store, ...]:
    return tuple(dataclasses.replace(s, value=simplify(s.value, rounds)) for s in outputs)


def _is_same(a: Expr, b: Expr) -> bool:
    pairs = ((a, b), (b, a))
    return all(masks.assume(scalar.negate(x), scalar.conjuncts(y)) is FALSE for x, y in pairs)


def _any_key(draft: Draft, known: Collection[Expr]) -> tuple[list[Scatter], dict[Expr, Expr]]:
    """(the steps to run first, each gate's slot). A gate that is no range must be scanned."""
    key, scans, found = draft.key, [], {}
    for gate, slot in (pair for pair in draft.gates.items() if pair[1] not in known):
        lo, hi, rest = masks.bounds(gate, key)
        found[slot] = scalar.compare(Op.LT, lo, hi)
        if rest is not TRUE:
            rows = [v for v in digits.variables(gate) if v is not key]
            flags, row = scratch(slot.attr, draft.root, rows, INT)
            axis = var("k", algebra.maximum(key.extent, 1))
            flag = scalar.where(scalar.substitute(gate, {key: axis}), ONE, ZERO)
            store = Store(flags, INT, row, scalar.reduce("max", axis, flag))
            nest = Nest(tuple(rows), (store,), scalar.compare(Op.NE, key.extent, ZERO))
            scans.append(Scatter((named(nest, rows, ()),)))
            found[slot] = scalar.compare(Op.NE, load(flags, row, INT), ZERO)
    return scans, found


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
    draft: Draft, core: Expr, live: Expr, outputs: tuple[Store, ...], valid: Expr = TRUE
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
        key=draft.key,
        dots=tuple(dots),
        operands=operands,
        lo=lo,
        hi=hi,
        live=residue,
        valid=valid,
        outputs=outputs,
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
