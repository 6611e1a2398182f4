"""Pointwise operations and factories, with eager's type promotion and roundings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, FALSE, FLOAT, INT, ONE, TRUE, ZERO, Expr, const
from compile_paged.ir.operations import FUNCTION, Op
from compile_paged.ir.scalar import F0, F1, cast, compare, floating, where
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import integers
from compile_paged.passes.lift.lifter import RULES, Call, Index, rule
from compile_paged.torch_compat import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

INF = const(math.inf)


def _operand(call: Call, x: Any, index: Index, dtype: torch.dtype, wide: bool = False) -> Expr:
    """`x` promoted to `dtype`. With `wide`, a float operand is kept in float32."""
    value = call.read(x, index)
    if dtype == torch.int32 and integers.is_length(value):
        return value
    return cast(value, FLOAT if wide and dtype.is_floating_point else dtype)


def _on_cpu(call: Call) -> bool:
    return bool(nodes.value(call.node).is_cpu)


def _is_number(call: Call, x: Any) -> bool:
    """Whether eager's kernel takes `x` as a scalar argument rather than as a tensor."""
    return not nodes.is_tensor(x) or (nodes.value(x).ndim == 0 and nodes.value(x).is_cpu)


def _pair(call: Call, index: Index) -> tuple[Expr, Expr]:
    """Both operands of arithmetic. A scalar keeps float32 precision, on a CPU only as a factor."""
    keeps = not _on_cpu(call) or call.name in ("mul", "div")
    dtype, other = _working_type(call), call.args["other"]
    a = _operand(
        call, call.source, index, dtype, not _on_cpu(call) and _is_number(call, call.source)
    )
    return a, _operand(call, other, index, dtype, keeps and _is_number(call, other))


def _working_type(call: Call) -> torch.dtype:
    """The result's dtype, or for an in-place operation the promoted one that is rounded to it."""
    return _common_type(call) if nodes.written(call.node) else call.dtype


def _common_type(call: Call) -> torch.dtype:
    pair = [call.source, call.args["other"]]
    examples = [nodes.value(x) if isinstance(x, torch.fx.Node) else x for x in pair]
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*examples, type_promotion_kind=kind)[1]


def plus(a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return scalar.any_of(a, b)
    return floating(Op.ADD, a, b) if a.is_float else algebra.add(a, b)


def times(a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return scalar.all_of(a, b)
    return floating(Op.MUL, a, b) if a.is_float else algebra.mul(a, b)


def negative(a: Expr) -> Expr:
    return floating(Op.NEG, a) if a.is_float else algebra.mul(a, -1)


def extreme(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype == BOOL:
        return (scalar.any_of if op == Op.MAX else scalar.all_of)(a, b)
    if a.is_float:
        return floating(op, a, b)
    return (algebra.maximum if op == Op.MAX else algebra.minimum)(a, b)


@rule("add", "sub", "rsub")
def _add(call: Call, index: Index) -> Expr:
    a, b = _pair(call, index)
    if call.name == "rsub":
        a, b = b, a
    if call.args["alpha"] != 1:
        b = times(b, cast(call.read(call.args["alpha"]), FLOAT if b.is_float else INT))
    return cast(plus(a, b if call.name == "add" else negative(b)), call.dtype)


@rule("mul")
def _mul(call: Call, index: Index) -> Expr:
    return cast(times(*_pair(call, index)), call.dtype)


@rule("div", "floor_divide", "remainder", "fmod")
def _div(call: Call, index: Index) -> Expr:
    a, b = _pair(call, index)
    mode = call.args.get("rounding_mode")
    if call.name == "div" and mode is None:
        # A GPU multiplies by the reciprocal of a scalar, which can differ in the last bit.
        if not _on_cpu(call) and _is_number(call, call.args["other"]):
            return cast(floating(Op.MUL, a, floating(Op.TRUEDIV, F1, b)), call.dtype)
        return cast(floating(Op.TRUEDIV, a, b), call.dtype)
    if a.is_float or not algebra.at_most(1, b):
        raise Decline(f"`{call.name}` is fused only for integers and a positive divisor")
    part = call.name in ("remainder", "fmod")
    quotient, remainder = algebra.divide(a, b)
    if mode == "trunc" or call.name == "fmod":
        is_below = scalar.all_of(compare(Op.LT, a, ZERO), compare(Op.NE, remainder, ZERO))
        quotient = algebra.add(quotient, cast(is_below, INT))
        remainder = algebra.sub(remainder, where(is_below, b, ZERO))
    return cast(remainder if part else quotient, call.dtype)


@rule("maximum", "minimum")
def _extreme(call: Call, index: Index) -> Expr:
    a, b = (_operand(call, x, index, call.dtype) for x in (call.source, call.args["other"]))
    return extreme(call.name[:3], a, b)


@rule("clamp", "clamp_min", "clamp_max", "hardtanh", "relu")
def _clamp(call: Call, index: Index) -> Expr:
    result = _operand(call, call.source, index, call.dtype)
    limits = {"min": 0} if call.name == "relu" else {k[:3]: v for k, v in call.args.items()}
    for name, op in (("min", "max"), ("max", "min")):
        if limits.get(name) is not None:
            result = extreme(op, result, _operand(call, limits[name], index, call.dtype))
    return result


@rule("lt", "le", "gt", "ge", "eq", "ne")
def _compare(call: Call, index: Index) -> Expr:
    dtype = _common_type(call)
    if dtype == torch.float64:
        raise Decline("a comparison in float64")
    dtype = INT if dtype == BOOL else dtype
    a, b = (_operand(call, x, index, dtype) for x in (call.source, call.args["other"]))
    return cast((compare if a.is_float else integers.compare)(call.name, a, b), call.dtype)


_LOGIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "and": scalar.all_of,
    "or": scalar.any_of,
    "xor": lambda a, b: where(a, scalar.negate(b), b),
}


@rule(*(f"{kind}{op}" for kind in ("", "logical_", "bitwise_") for op in _LOGIC))
def _logic(call: Call, index: Index) -> Expr:
    op = call.name.rpartition("_")[2]
    dtype = BOOL if call.name.startswith("logical") else call.dtype
    a, b = (_operand(call, x, index, dtype) for x in (call.source, call.args["other"]))
    return cast(_LOGIC[op](a, b) if dtype == BOOL else scalar.bitwise(f"bit{op}", a, b), call.dtype)


@rule("lshift", "rshift", "bitwise_left_shift", "bitwise_right_shift")
def _shift(call: Call, index: Index) -> Expr:
    """A shift that is negative, or as wide as the type, moves every bit out."""
    dtype = _working_type(call)
    a, b = (_operand(call, x, index, dtype) for x in (call.source, call.args["other"]))
    width = const(8 * dtype.itemsize)
    inside = scalar.all_of(compare(Op.GE, b, ZERO), compare(Op.LT, b, width))
    b = algebra.minimum(algebra.maximum(b, 0), width.attr - 1)
    if call.name in ("lshift", "bitwise_left_shift"):
        return cast(where(inside, cast(scalar.bitwise(Op.SHL, a, b), dtype), ZERO), call.dtype)
    return cast(scalar.bitwise(Op.SHR, a, where(inside, b, const(63))), call.dtype)


@rule("logical_not", "bitwise_not")
def _not(call: Call, index: Index) -> Expr:
    x = call.read(call.source, index)
    if call.name == "bitwise_not" and x.is_int:
        return cast(algebra.sub(-1, x), call.dtype)
    return cast(scalar.negate(cast(x, BOOL)), call.dtype)


@rule("where")
def _where(call: Call, index: Index) -> Expr:
    chosen = _operand(call, call.args["condition"], index, BOOL)
    return where(
        chosen, *(_operand(call, call.args[k], index, call.dtype) for k in ("self", "other"))
    )


@rule("masked_fill")
def _masked_fill(call: Call, index: Index) -> Expr:
    fill = _operand(call, call.args["value"], index, call.dtype)
    return where(call.read(call.args["mask"], index), fill, call.read(call.source, index))


@rule("tril", "triu")
def _triangle(call: Call, index: Index) -> Expr:
    edge = algebra.add(index[-2], call.size(call.args["diagonal"]))
    kept = compare(Op.LE if call.name == "tril" else Op.GE, index[-1], edge)
    return where(kept, call.read(call.source, index), const(0, call.dtype))


@rule("_to_copy", "copy")
def _convert(call: Call, index: Index) -> Expr:
    source = call.args.get("src", call.source)
    if nodes.is_tensor(source):
        before, after = nodes.value(source), nodes.value(call.node)
        if before.device != after.device and before.is_floating_point() and before.ndim:
            raise Decline("the data moves between devices", advice="keep the cache on one device")
    return _operand(call, source, index, call.dtype)


def _power(x: Expr, y: Expr) -> Expr:
    if y.op == Op.CONST and y.attr in (1, 2, 0.5, -1):
        forms = {1: x, 2: times(x, x), 0.5: floating(Op.SQRT, x), -1: floating(Op.TRUEDIV, F1, x)}
        return forms[y.attr]
    return floating(Op.EXP2, y) if x is const(2.0) else floating(Op.POW, x, y)


def _whole_power(x: Expr, y: Expr) -> Expr:
    if x.is_int and y.op == Op.CONST and 0 <= y.attr <= 4:
        return algebra.mul(*[x] * y.attr)
    if x.is_int and x.op == Op.CONST and x.attr > 0 and x.attr.bit_count() == 1:
        shift = algebra.mul(y, x.attr.bit_length() - 1)
        if algebra.within(shift, const(63)):
            return scalar.bitwise(Op.SHL, ONE, shift)
    raise Decline("`pow` of integers is fused only for a small exponent, or a base of 2, 4, 8 ...")


@rule("pow")
def _pow(call: Call, index: Index) -> Expr:
    x, y = (_operand(call, call.args[k], index, call.dtype) for k in ("self", "exponent"))
    return cast(_power(x, y) if x.is_float else _whole_power(x, y), call.dtype)


def _float_function(function: Callable[[Expr], Expr]) -> Callable[[Call, Index], Expr]:
    def lift(call: Call, index: Index) -> Expr:
        if call.args.get("decimals"):
            raise Decline("`round` is fused only to whole numbers")
        x = call.read(call.source, index)
        if not call.dtype.is_floating_point and call.dtype != BOOL:
            return x  # rounding an integer
        return cast(function(cast(x, FLOAT)), call.dtype)

    return lift


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    # A function of one float lifts the ATen operation of its name.
    **{op: functools.partial(floating, op) for op in Op if op.definition.signature == FUNCTION},
    "reciprocal": lambda x: floating(Op.TRUEDIV, F1, x),
    "rsqrt": lambda x: floating(Op.TRUEDIV, F1, floating(Op.SQRT, x)),
    "sigmoid": lambda x: floating(Op.TRUEDIV, F1, plus(floating(Op.EXP, negative(x)), F1)),
    "isnan": lambda x: compare(Op.NE, x, x),
    "isinf": lambda x: compare(Op.EQ, floating(Op.ABS, x), INF),
    "isposinf": lambda x: compare(Op.EQ, x, INF),
    "isneginf": lambda x: compare(Op.EQ, x, scalar.NEG_INF),
}
RULES.update({name: _float_function(function) for name, function in _FUNCTIONS.items()})


@rule("sign", "sgn")
def _sign(call: Call, index: Index) -> Expr:
    x = call.read(call.source, index)
    if x.dtype == BOOL:
        return x
    zero, one, minus = (const(n, FLOAT if x.is_float else INT) for n in (0, 1, -1))
    return where(compare("gt", x, zero), one, where(compare(Op.LT, x, zero), minus, zero))


@rule("neg", "abs")
def _negated(call: Call, index: Index) -> Expr:
    x = call.read(call.source, index)
    if call.name == "neg":
        return cast(negative(x), call.dtype)
    if x.is_float:
        return floating(Op.ABS, x)
    return x if algebra.nonnegative(x) else extreme(Op.MAX, x, cast(negative(x), call.dtype))


@rule("nan_to_num")
def _nan_to_num(call: Call, index: Index) -> Expr:
    x = call.read(call.source, index)
    if not x.is_float:
        return x
    limits = torch.finfo(call.dtype)
    result = x
    for name, test, default in (
        ("posinf", compare(Op.EQ, x, INF), limits.max),
        ("neginf", compare(Op.EQ, x, scalar.NEG_INF), limits.min),
        ("nan", compare(Op.NE, x, x), 0.0),
    ):
        fill = default if call.args[name] is None else call.args[name]
        result = where(test, _operand(call, fill, index, call.dtype), result)
    return result


@rule("arange")
def _arange(call: Call, index: Index) -> Expr:
    start, step = (
        call.read(call.args.get(k, default)) for k, default in (("start", 0), ("step", 1))
    )
    if not (start.is_int and step.is_int) or call.dtype in (torch.float16, torch.bfloat16):
        raise Decline("`arange` is fused only with whole steps and exact values")
    return cast(algebra.add(start, algebra.mul(index[0], step)), call.dtype)


@rule(
    "zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided"
)
def _zeros(call: Call, index: Index) -> Expr:
    return FALSE if call.dtype == BOOL else F0 if call.dtype.is_floating_point else ZERO


@rule("ones", "ones_like", "new_ones")
def _ones(call: Call, index: Index) -> Expr:
    return cast(TRUE, call.dtype)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(call: Call, index: Index) -> Expr:
    fill = next(call.args[k] for k in ("fill_value", "value", "s") if k in call.args)
    return _operand(call, fill, index, call.dtype)
