"""Standard forms that vendor kernels expect, read off a spec."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import sympy
import torch
from sympy.logic.boolalg import BooleanAtom

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import ONE, Expr, const, depends, find, var
from compile_paged.ir.operations import Op

P = TypeVar("P")
T = TypeVar("T", bound=spec.Tiled)


def at(part: P, variable: Expr, point: int) -> P:
    """A step or a nest at one point of one of its variables."""
    fields = {k: getattr(part, k) for k in ("batch", "rows") if hasattr(part, k)}
    others = {k: tuple(v for v in vs if v is not variable) for k, vs in fields.items()}
    part = dataclasses.replace(part, **others)  # type: ignore[type-var]
    return spec.substituted(part, {variable: const(point)})


def turns(step: spec.Scatter, size: Callable[[Expr], int]) -> Iterator[tuple[spec.Nest, ...]]:
    """The nests, in groups that take effect one after the other and have no order within."""
    yield tuple(nest for nest in step.nests if nest.sequence is None)
    for nest in step.nests:
        if turn := nest.sequence:
            coupled = tuple(v for v in nest.coupled if v is not turn)
            alone = dataclasses.replace(nest, coupled=coupled, sequence=None)
            yield from ((at(alone, turn, point),) for point in range(size(turn.extent)))


def members(part: P) -> Iterator[P]:
    """Undo the batching of requests or layers: a `pick` of buffers is no tensor operation."""
    picking = {v for e in find(Op.PICK, *spec.expressions(part)) for v in e.args[0].free}
    outer = (*getattr(part, "batch", ()), *getattr(part, "rows", ()))
    member = next((v for v in outer if v in picking and v.extent.op == Op.CONST), None)
    if member is None:
        yield part
        return
    for point in range(member.extent.attr):
        yield from members(at(part, member, point))


def page_size(step: spec.Tiled) -> int | None:
    """The least constant that divides the key on its way to a table."""
    divisions = find(Op.DIV, *(dot.k for dot in step.dots))
    divisors = (e.args[1] for e in divisions if e.args[0] is step.key)
    return min((d.attr for d in divisors if d.op == Op.CONST), default=None)


def without_runs(step: T) -> T:
    """A packed batch in which each token is a request of its own."""
    if step.runs is None:
        return step
    token, named = step.runs.token, {spec.RUN_VALUE: step.runs.value}
    rows = tuple(v for v in step.rows if v is not token)
    step = dataclasses.replace(step, batch=(token, *step.batch), rows=rows, runs=None)
    return spec.substituted(step, named)


def as_indexer(step: spec.Matmul) -> spec.Indexer:
    """For a target with no kernel of its own: one head's product is an indexer's logit."""
    product = spec.dot_slot(0)
    fields = vars(spec.substituted(step, {product: spec.LOGIT}))
    return spec.Indexer(
        **fields, head=var("h", ONE), term=product, logit=spec.HEAD_SUM, fill=scalar.F0, rank=None
    )


def is_normalised(step: spec.Attention) -> bool:
    """Whether the outputs need only the softmax-weighted values, and whether any key is live.

    They do if `f(peak, sum, mixed)` is `f(0, 1, mixed / sum)` for a finite peak. A kernel may then
    give those, or `(-inf, 0, 0)` for a row with no key.
    """
    if step.sums != (scalar.F1,) or step.value is None or not all(s.columns for s in step.outputs):
        return False
    peak, mixed = sympy.symbols("peak mixed", real=True)
    total = 1 + sympy.Symbol("others", nonnegative=True)  # the best key alone weighs one
    slots = (spec.PEAK, spec.sum_slot(0), spec.MIXED)
    given, normal = (
        [_over_reals(s.value, dict(zip(slots, values, strict=True))) for s in step.outputs]
        for values in ((peak, total, mixed), (sympy.S.Zero, sympy.S.One, mixed / total))
    )
    return all(sympy.expand(a - b) == 0 for a, b in zip(given, normal, strict=True))


_REAL: dict[str, Callable[..., sympy.Basic]] = {
    **{"add": sympy.Add, "mul": sympy.Mul, "truediv": operator.truediv, "neg": operator.neg},
    **{"exp": sympy.exp, "log": sympy.log, "abs": sympy.Abs, "max": sympy.Max},
    **{"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "ge": sympy.Ge},
}
_LOWEST = torch.finfo(torch.float32).min


def _over_reals(e: Expr, slots: Mapping[Expr, sympy.Basic]) -> sympy.Basic:
    """`e` for SymPy. What it is not told the meaning of is equal only to itself."""
    if e in slots:
        return slots[e]
    if e.op == Op.CONST and e.is_float and e.attr == e.attr:
        return sympy.Rational(e.attr) if math.isfinite(e.attr) else sympy.sympify(e.attr)
    if not depends(e, slots):
        return sympy.Symbol(f"x{id(e)}", real=True)
    args = [_over_reals(a, slots) for a in e.args]
    if e.op == Op.MAX and e.args[1] is const(_LOWEST):  # which every finite float32 reaches
        return args[0]
    if e.op == Op.WHERE and isinstance(args[0], BooleanAtom):
        return args[1] if args[0] else args[2]
    value = _REAL[e.op](*args) if e.op in _REAL else None
    if isinstance(value, (sympy.Expr, BooleanAtom)):
        return value
    return sympy.Symbol(f"{e.op} {e.dtype} {args}", real=True)


def factor(e: Expr, term: Expr) -> Expr | None:
    """The f for which `e` is `f * term`, up to rounding. It reads none of `term`'s slots."""
    if e is term:
        return scalar.F1
    if e.op == Op.NEG:
        inner = factor(e.args[0], term)
        return inner and scalar.floating(Op.NEG, inner)
    if e.op not in (Op.MUL, Op.TRUEDIV):
        return None
    for own, other in (e.args, e.args[::-1])[: 2 if e.op == Op.MUL else 1]:
        if (inner := factor(own, term)) and not depends(other, find(Op.SLOT, term)):
            return scalar.floating(e.op, inner, other)
    return None
