"""Tensors that are built in pieces, as loops build them, read by one load rather than many."""

from __future__ import annotations

from collections.abc import Sequence

from compile_paged.ir import algebra, scalar, unify
from compile_paged.ir.expr import ZERO, Expr, find, make
from compile_paged.ir.operations import Op
from compile_paged.passes.decline import Decline


def choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    """where(c, f(x), f(y)) is f(where(c, x, y)), so that only the chosen piece is loaded."""
    if condition.op == Op.CONST or a is b or not _alike(a, b):
        if b.op == Op.WHERE and b.args[2].op == Op.CONST and _alike(a, b.args[1]):
            either = scalar.any_of(condition, b.args[0])
            return scalar.where(either, choice(condition, a, b.args[1]), b.args[2])
        return scalar.where(condition, a, b)
    return scalar.rebuild(
        a, [_operand(condition, x, y) for x, y in zip(a.args, b.args, strict=True)]
    )


def _alike(a: Expr, b: Expr) -> bool:
    if (a.op, a.dtype, a.attr) != (b.op, b.dtype, b.attr):
        return False
    if a.op == Op.WHERE:
        return a.args[2] is b.args[2] and a.args[2].op == Op.CONST and _alike(a.args[1], b.args[1])
    if a.op == Op.LOAD:
        return a.args[0] is b.args[0]
    if a.op in (Op.INDEX, Op.DIV, Op.MOD):
        return a.args[1] is b.args[1]
    pairs = zip(a.args, b.args, strict=False)
    return a.op in (Op.CAST, Op.BITCAST, Op.MUL) and all(x is y or _alike(x, y) for x, y in pairs)


def _operand(condition: Expr, a: Expr, b: Expr) -> Expr:
    """Shared terms of an address stay outside, and so do its strides."""
    if a is b or not a.is_int:
        return choice(condition, a, b)
    shared = algebra.from_terms(dict(algebra.terms(a).items() & algebra.terms(b).items()))
    x, y = (algebra.strides(algebra.sub(e, shared)) for e in (a, b))
    parts = [shared]
    for term, stride in list(x.items()):
        twin = next((t for t, s in y.items() if s is stride and _alike(term, t)), None)
        if twin is not None:
            parts.append(algebra.mul(stride, choice(condition, term, twin)))
            del x[term], y[twin]
    a, b = (algebra.dot(list(rest), list(rest.values())) for rest in (x, y))
    stride = algebra.common_stride([a, b])
    chosen = scalar.where(condition, *(algebra.split(e, stride)[0] for e in (a, b)))
    return algebra.add(*parts, algebra.mul(stride, chosen))


def guarded(condition: Expr, e: Expr) -> Expr:
    """`e`, for an arm whose subscripts eager checks only where `condition` holds."""

    def rule(x: Expr) -> Expr | None:
        if x.op != Op.INDEX or x.args[0].static:
            return None
        if not algebra.at_most(1, x.args[1]):
            raise Decline("the indexed tensor may be empty", advice="give it a fixed size")
        value = scalar.where(condition, visit(x.args[0]), ZERO)
        return make(Op.INDEX, x.dtype, (value, x.args[1]), x.attr)

    visit = scalar.transform(rule)
    return visit(e)


def rolled(member: Expr, pieces: Sequence[Expr]) -> Expr | None:
    """`pieces[member]`, if they are one expression but for their offsets."""
    forms = {(unify.outline(e), e.free, *find(Op.BUFFER, e)) for e in pieces}
    if len(forms) > 1 or find(Op.CLOSED, pieces[0]) or not find(Op.LOAD, pieces[0]):
        return None
    return unify.unify(
        pieces, lambda options: scalar.pick(member, options), lambda vs: vs[0].extent
    )
