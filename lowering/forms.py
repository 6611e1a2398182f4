"""Standard forms that vendor kernels expect, read off a spec."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TypeVar

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import Expr, const, depends, find

P = TypeVar("P")
T = TypeVar("T", bound=spec.Tiled)


def substituted(step: P, mapping: Mapping[Expr, Expr]) -> P:
    return spec.map_expressions(step, scalar.transform(mapping.get))


def at(part: P, variable: Expr, point: int) -> P:
    """A step or a nest at one point of one of its variables."""
    fields = {k: getattr(part, k) for k in ("batch", "rows") if hasattr(part, k)}
    others = {k: tuple(v for v in vs if v is not variable) for k, vs in fields.items()}
    part = dataclasses.replace(part, **others)  # type: ignore[type-var]
    return substituted(part, {variable: const(point)})


def members(part: P) -> Iterator[P]:
    """Undo the batching of requests or layers: a `pick` of buffers is no tensor operation."""
    member = next((v for e in find("pick", *spec.expressions(part)) for v in e.args[0].free), None)
    if member is None:
        yield part
        return
    for point in range(member.extent.attr):
        yield from members(at(part, member, point))


def page_size(step: spec.Tiled) -> int | None:
    """The least constant that divides the key on its way to a table."""
    divisions = find("div", *(dot.k for dot in step.dots))
    divisors = (e.args[1] for e in divisions if e.args[0] is step.key)
    return min((d.attr for d in divisors if d.op == "const"), default=None)


def without_runs(step: T) -> T:
    """A packed batch in which each token is a request of its own."""
    if step.runs is None:
        return step
    token, named = step.runs.token, {spec.RUN_VALUE: step.runs.value}
    rows = tuple(v for v in step.rows if v is not token)
    step = dataclasses.replace(step, batch=(token, *step.batch), rows=rows, runs=None)
    return substituted(step, named)


def is_normalised(step: spec.Attention) -> bool:
    """Whether the outputs need only the softmax-weighted values, and whether any key is live.

    Then MIXED may hold the weighted values, and the sum 1, or both 0 for a row with no key.
    """
    total = spec.sum_slot(0)
    slots = (spec.PEAK, spec.MIXED, total)

    def linear(e: Expr) -> bool:
        varying = [a for a in e.args if depends(a, slots)]
        return e is spec.MIXED or (e.op == "mul" and len(varying) == 1 and linear(varying[0]))

    def homogeneous(e: Expr) -> bool:
        if e.op == "truediv" and e.args[1] is total:
            return linear(e.args[0])
        if e.op in ("eq", "ne") and e.args == (total, scalar.F0):
            return True
        return e not in slots and all(homogeneous(a) for a in e.args if depends(a, slots))

    is_softmax = step.sums == (scalar.F1,) and step.value is not None
    return is_softmax and all(s.columns and homogeneous(s.value) for s in step.outputs)


def factor(e: Expr, term: Expr) -> Expr | None:
    """The f for which `e` is `f * term`, up to rounding. It reads none of `term`'s slots."""
    if e is term:
        return scalar.F1
    if e.op not in ("mul", "truediv"):
        return None
    for own, other in (e.args, e.args[::-1])[: 2 if e.op == "mul" else 1]:
        if (inner := factor(own, term)) and not depends(other, find("slot", term)):
            return scalar.floating(e.op, inner, other)
    return None
