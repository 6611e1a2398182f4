"""Simplifying constructors for conditions and floats, and substitution over any expression."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import (
    BOOL,
    FALSE,
    FLOAT,
    INT,
    ONE,
    TRUE,
    ZERO,
    Expr,
    computed,
    const,
    exact_in,
    make,
)
from compile_paged.ir.operations import Op

BIT_OPS = (Op.BITAND, Op.BITOR, Op.BITXOR, Op.SHL, Op.SHR)
COMPARISONS = (Op.LT, Op.LE, Op.GE, Op.EQ, Op.NE)
F0, F1, NEG_INF = const(0.0), const(1.0), const(-math.inf)


def floating(op: str, *args: Expr) -> Expr:
    """A float32 operation. Only identities that keep every bit are applied."""
    if all(a.op == Op.CONST for a in args):
        return const(computed(Op[op.upper()].definition.meaning, tuple(repr(a.attr) for a in args)))
    if op in (Op.ADD, Op.MUL, Op.MIN, Op.MAX) and args[0].op == Op.CONST:
        args = args[::-1]
    if op in (Op.MUL, Op.TRUEDIV) and args[1] is F1:
        return args[0]
    if op == Op.NEG and args[0].op == Op.NEG:
        return args[0].args[0]
    keeps_type = op in (Op.ABS, Op.MIN, Op.MAX) or (op == Op.NEG and args[0].dtype.is_signed)
    return make(op, _narrowest(args) if keeps_type else FLOAT, args)


def _narrowest(values: Sequence[Expr]) -> torch.dtype:
    for value in values:
        if all(exact_in(other, value.dtype) for other in values) and value.op != Op.CONST:
            return value.dtype
    return FLOAT


def bitwise(op: str, a: Expr, b: Expr) -> Expr:
    """Masks of low bits and shifts by a constant are arithmetic, which the algebra understands."""
    if a.op == b.op == Op.CONST:
        return const(evaluate(make(op, INT, (a, b)), ()))
    if a.op == Op.CONST and op not in (Op.SHL, Op.SHR):
        a, b = b, a
    if b.op == Op.CONST and 0 <= b.attr < 2**62:
        if op == Op.BITAND and b.attr & (b.attr + 1) == 0:
            return algebra.mod(a, b.attr + 1)
        if op in (Op.SHL, Op.SHR) and b.attr < 63:
            return (algebra.mul if op == Op.SHL else algebra.div)(a, 1 << b.attr)
    return make(op, INT, (a, b))


def wrapped(value: int, dtype: torch.dtype) -> int:
    """`value` as an integer type holds it."""
    least = torch.iinfo(dtype).min
    return (value - least) % 256**dtype.itemsize + least  # type: ignore[no-any-return]


def cast(e: Expr, dtype: torch.dtype) -> Expr:
    if e.dtype == torch.float8_e8m0fnu != dtype:
        e = _power_of_two(bitcast(e, e.dtype, torch.uint8))
    if dtype == BOOL:
        return e if e.dtype == BOOL else compare(Op.NE, e, F0 if e.is_float else ZERO)
    if e.dtype == BOOL:
        return where(e, const(1, dtype), const(0, dtype))
    if e.op == Op.CONST and dtype.is_floating_point:
        return const(e.attr, dtype)
    if e.op == Op.CONST and (e.is_int or abs(e.attr) < 128):
        return const(wrapped(int(e.attr), dtype))
    if e.op == Op.WHERE and e.args[1].op == e.args[2].op == Op.CONST:
        return where(e.args[0], cast(e.args[1], dtype), cast(e.args[2], dtype))
    if e.is_float and dtype.is_floating_point and exact_in(e, dtype):
        return e
    if e.is_int and not dtype.is_floating_point:
        return _wrap(e, dtype)
    return make(Op.CAST, dtype, (e,))


def _power_of_two(code: Expr) -> Expr:
    """An E8M0 scale is the exponent of a bfloat16. But 0 is 2**-127, and 255 is NaN."""
    is_end = any_of(*(compare(Op.EQ, code, const(n)) for n in (0, 255)))
    bits = algebra.add(algebra.mul(code, 128), where(is_end, const(64), ZERO))
    return bitcast(bits, torch.int16, torch.bfloat16)


def _wrap(e: Expr, dtype: torch.dtype) -> Expr:
    """A polynomial goes without its cast only with room to spare, for the algebra to regroup it."""
    if e.op == Op.SUM:
        e = algebra.from_terms({m: wrapped(c, INT) for m, c in algebra.terms(e).items()})
    if algebra.fits(e, dtype) and (e.op != Op.SUM or algebra.magnitude(e) <= 2**62):
        return e
    return cast(e, dtype) if e.op == Op.CONST else make(Op.CAST, dtype, (e,))


def bitcast(e: Expr, source: torch.dtype, dtype: torch.dtype) -> Expr:
    if source == dtype:
        return e
    if e.op == Op.LOAD and e.dtype == source:
        return make(Op.LOAD, dtype, e.args)
    if e.op == Op.BITCAST and e.dtype == source:
        return bitcast(e.args[0], e.attr, dtype)
    if e is F0 and not dtype.is_floating_point:
        return ZERO
    if e.op == Op.WHERE and e.is_float and all(x is F0 or x.op != Op.CONST for x in e.args[1:]):
        # What is only chosen keeps its bits: as a float, a NaN may lose its sign.
        return where(e.args[0], *(bitcast(arm, source, dtype) for arm in e.args[1:]))
    return make(Op.BITCAST, dtype, (e,), source)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """Integers are compared by their difference, unless its terms are too large for that."""
    if op == "gt":
        op, a, b = Op.LT, b, a
    if a.op == b.op == Op.CONST:
        return const(bool(getattr(operator, op)(a.attr, b.attr)))
    for x, y in ((a, b), (b, a)):
        if x.op == Op.WHERE and x.args[1].op == x.args[2].op == y.op == Op.CONST:
            yes, no = (compare(op, *((arm, y) if x is a else (y, arm))) for arm in x.args[1:])
            return where(x.args[0], yes, no)
    if a.is_float:
        return make(op, BOOL, (a, b))
    gap = algebra.sub(a, b)
    if b is not ZERO and not algebra.saturates(gap):
        return compare_as_given(op, a, b)
    if op in (Op.EQ, Op.NE):
        below, above = _at_least_zero(algebra.mul(gap, -1)), _at_least_zero(gap)
        if below.op == Op.CONST or above.op == Op.CONST:
            equal = all_of(below, above)
            return equal if op == Op.EQ else negate(equal)
        return make(op, BOOL, (gap, ZERO))
    if op == Op.GE:
        return _at_least_zero(gap)
    return _at_least_zero(algebra.sub(-1 if op == Op.LT else 0, gap))


def compare_as_given(op: str, a: Expr, b: Expr) -> Expr:
    """Integers compared with no arithmetic, which is right whatever they hold."""
    if op in (Op.EQ, Op.NE):
        return (
            const((a is b) == (op == Op.EQ)) if a.op == b.op == Op.CONST else make(op, BOOL, (a, b))
        )
    a, b = (b, a) if op in ("gt", "le") else (a, b)
    (low, high), (least, most) = algebra.span(a), algebra.span(b)
    less = TRUE if high < least else FALSE if low >= most else make(Op.LT, BOOL, (a, b))
    return less if op in ("lt", "gt") else negate(less)


def _at_least_zero(p: Expr) -> Expr:
    if algebra.nonnegative(p):
        return TRUE
    if algebra.nonnegative(algebra.sub(-1, p)):
        return FALSE
    return make(Op.GE, BOOL, (p, ZERO))


def negate(c: Expr) -> Expr:
    if c.op == Op.CONST:
        return const(not c.attr)
    if c.op == Op.NOT:
        return c.args[0]
    if c.op in (Op.AND, Op.OR):
        return (any_of if c.op == Op.AND else all_of)(*map(negate, c.args))
    if c.op in (Op.EQ, Op.NE):
        return make(Op.NE if c.op == Op.EQ else Op.EQ, BOOL, c.args)
    if c.op == Op.GE and c.args[0].is_int:
        return make(Op.GE, BOOL, (algebra.sub(-1, c.args[0]), ZERO))
    return make(Op.NOT, BOOL, (c,))


def _connect(op: str, unit: Expr, conditions: Sequence[Expr]) -> Expr:
    flat = {x: None for c in conditions for x in (c.args if c.op == op else (c,)) if x is not unit}
    if any(x.op == Op.CONST or (x.op not in (Op.AND, Op.OR) and negate(x) in flat) for x in flat):
        return negate(unit)
    parts = tuple(sorted(flat, key=lambda x: x.order))
    return make(op, BOOL, parts) if len(parts) > 1 else parts[0] if parts else unit


def all_of(*conditions: Expr) -> Expr:
    return _connect(Op.AND, TRUE, conditions)


def any_of(*conditions: Expr) -> Expr:
    return _connect(Op.OR, FALSE, conditions)


def conjuncts(c: Expr) -> tuple[Expr, ...]:
    return c.args if c.op == Op.AND else () if c is TRUE else (c,)


def where(c: Expr, a: Expr, b: Expr) -> Expr:
    if c.op == Op.CONST or a is b:
        return b if c is FALSE else a
    if a.dtype == BOOL:
        if a is TRUE or b is TRUE:
            return any_of(c, b) if a is TRUE else any_of(negate(c), a)
        return any_of(all_of(c, a), all_of(negate(c), b))
    if c.op == Op.NOT:
        return where(c.args[0], b, a)
    return make(Op.WHERE, _narrowest((a, b)) if a.is_float else INT, (c, a, b))


def pick(member: Expr, options: Sequence[Expr]) -> Expr:
    """`options[member]`, as arithmetic when the options step evenly."""
    if member.op == Op.CONST:
        return options[member.attr]  # type: ignore[no-any-return]
    first = options[0]
    if all(option is first for option in options):
        return first
    if first.op != Op.BUFFER and (formula := _progression(member, options)):
        return formula
    if not all(option.static for option in options):  # kernels pick among their arguments only
        half = len(options) // 2
        low = pick(algebra.minimum(member, half - 1), options[:half])
        high = pick(algebra.maximum(algebra.sub(member, half), 0), options[half:])
        return where(compare(Op.LT, member, const(half)), low, high)
    return make(Op.PICK, first.dtype if first.op == Op.BUFFER else INT, (member, *options))


def _progression(i: Expr, options: Sequence[Expr]) -> Expr | None:
    """first + step * i + jump * ((i + phase) // period), as tokens step through pages."""
    gaps = [algebra.sub(b, a) for a, b in itertools.pairwise(options)]
    ((step, _),) = Counter(gaps).most_common(1)
    even = algebra.add(options[0], algebra.mul(step, i))
    jumps = [n for n, gap in enumerate(gaps, start=1) if gap is not step]
    if len(jumps) < 2:
        return None if jumps else even
    period, jump = jumps[1] - jumps[0], gaps[jumps[0] - 1]
    regular = jumps[0] <= period and jumps == list(range(jumps[0], len(options), period))
    if not regular or any(gaps[n - 1] is not jump for n in jumps):
        return None
    page = algebra.div(algebra.add(i, period - jumps[0]), period)
    return algebra.add(even, algebra.mul(algebra.sub(jump, step), page))


def reduce(kind: str, axis: Expr, body: Expr) -> Expr:
    if axis not in body.free:
        return body
    return make(Op.REDUCE, body.dtype if body.is_float else INT, (axis, body), kind)


def rebuild(e: Expr, args: Sequence[Expr]) -> Expr:
    """`e`'s operation on new operands, simplified."""
    op = e.op
    if all(new is old for new, old in zip(args, e.args, strict=True)):
        return e
    if op == Op.SUM:
        return algebra.add(*map(algebra.mul, args, e.attr[0]), e.attr[1])
    if e.is_float and op.definition.meaning and op != Op.WHERE:
        return floating(op, *args)
    if op in _VARIADIC:
        return _VARIADIC[op](*args)
    if op in COMPARISONS:
        is_given = args[0].is_int and (op == Op.LT or e.args[1] is not ZERO)
        return (compare_as_given if is_given else compare)(op, *args)
    if op in BIT_OPS:
        return bitwise(op, *args)
    if op == Op.INDEX:
        return algebra.index(args[0], args[1], e.attr)
    if op == Op.CAST:
        return cast(args[0], e.dtype)
    if op == Op.BITCAST:
        return bitcast(args[0], e.attr, e.dtype)
    if op == Op.PICK:
        return pick(args[0], args[1:])
    if op == Op.REDUCE:
        return reduce(e.attr, *args)
    return make(op, e.dtype, tuple(args), e.attr, e.role)


_VARIADIC: dict[str, Callable[..., Expr]] = {
    Op.PROD: algebra.mul,
    Op.DIV: algebra.div,
    Op.MOD: algebra.mod,
    Op.MIN: algebra.minimum,
    Op.MAX: algebra.maximum,
    Op.AND: all_of,
    Op.OR: any_of,
    Op.NOT: negate,
    Op.WHERE: where,
}


def transform(rule: Callable[[Expr], Expr | None]) -> Callable[[Expr], Expr]:
    """A memoised rewriter that replaces the outermost nodes for which `rule` gives an answer."""
    done: dict[Expr, Expr] = {}

    def visit(e: Expr) -> Expr:
        if e not in done:
            done[e] = rule(e) or rebuild(e, [visit(a) for a in e.args])
        return done[e]

    return visit


def substitute(e: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    return transform(mapping.get)(e)


def evaluate(e: Expr, sizes: Sequence[int] | Mapping[Any, int]) -> int:
    """The value of a static integer expression. Works on SymInts too."""
    if e.op in (Op.CONST, Op.SIZE):
        return e.attr if e.op == Op.CONST else sizes[e.attr[0]]  # type: ignore[no-any-return]
    args = [evaluate(a, sizes) for a in e.args]
    if e.op == Op.SUM:
        return sum(map(operator.mul, args, e.attr[0]), e.attr[1])  # type: ignore[no-any-return]
    if e.op == Op.CAST:
        return wrapped(args[0], e.dtype)
    assert e.op.definition.fold is not None
    return e.op.definition.fold(*args)  # type: ignore[no-any-return]


def count(variables: Sequence[Expr]) -> Expr:
    """How many points the variables span."""
    return algebra.mul(ONE, *(v.extent for v in variables))
