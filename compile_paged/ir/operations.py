"""The scalar operations, each defined once. A target adds only its own spelling.

Values are computed in one of three types: int64, float32 or bool. Evaluation is strict: both arms
of a `where` may be evaluated, and both are safe to evaluate.

`sum`, `prod` and `shl` stand for exact integers, which is what lets the algebra reason about them,
and targets compute them modulo 2**64. Where eager's arithmetic may wrap, a `cast` stands above it.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch

Interval = tuple[float, float]
FUNCTION = "float -> float"


@dataclass(frozen=True)
class Definition:
    signature: str  # the sorts of the operands and the result; `...` repeats, `|` gives a choice
    meaning: Callable[..., torch.Tensor] | None = None  # on tensors; also folds float constants
    symbol: str = ""  # printed between the operands; without one, it is printed as a call
    fold: Callable[..., Any] | None = None  # on Python's integers and on SymInts
    range: Callable[..., Interval | None] | None = None  # from `attr` and the operands' ranges
    static: bool = True  # whether its value is known once its operands' are
    lowered: bool = True  # whether a spec may hold it


def _product(_: object, *factors: Interval) -> Interval:
    result: Interval = (1, 1)
    for factor in factors:
        corners = [x * y if x and y else 0 for x in result for y in factor]
        result = min(corners), max(corners)
    return result


def _sum(attr: tuple[tuple[int, ...], int], *terms: Interval) -> Interval:
    parts = [_product(None, (c, c), term) for c, term in zip(attr[0], terms, strict=True)]
    return sum(low for low, _ in parts) + attr[1], sum(high for _, high in parts) + attr[1]


def _size(attr: tuple[object, int | None, int | None]) -> Interval:
    _, least, most = attr
    return -math.inf if least is None else least, math.inf if most is None else most


def _position(_: object, *operands: Interval) -> Interval:
    return 0, max(operands[-1][1] - 1, 0)


def _options(_: object, chooser: Interval, *options: Interval) -> Interval:
    return min(low for low, _ in options), max(high for _, high in options)


def _quotient(_: object, value: Interval, divisor: Interval) -> Interval:
    def floored(x: float, d: float) -> float:
        if abs(x) == math.inf:
            return x
        return (0 if x >= 0 else -1) if d == math.inf else x // max(d, 1)

    ends = [floored(x, d) for x in value for d in divisor]
    return min(ends), max(ends)


def _remainder(_: object, value: Interval, divisor: Interval) -> Interval:
    return 0, min(value[1], divisor[1] - 1) if value[0] >= 0 else divisor[1] - 1


def _mixed_bits(_: object, *operands: Interval) -> Interval | None:
    largest = max(max(-low - 1, high) for low, high in operands)
    if largest == math.inf:
        return None
    limit = 1 << int(largest).bit_length()
    return -limit if any(low < 0 for low, _ in operands) else 0, limit - 1


def _common_bits(_: object, *operands: Interval) -> Interval | None:
    caps = [high for low, high in operands if low >= 0]
    return (0, min(caps)) if caps else _mixed_bits(None, *operands)


def _powers(shift: Interval) -> Interval:
    return 1 << int(min(max(shift[0], 0), 63)), 1 << int(min(max(shift[1], 0), 63))


def _chained(join: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(join, operands)


def _function(meaning: Callable[..., torch.Tensor]) -> Definition:
    return Definition(FUNCTION, meaning)


def _arithmetic(meaning: Callable[..., torch.Tensor], symbol: str) -> Definition:
    return Definition("float float -> float", meaning, symbol)


def _relation(test: Callable[[Any, Any], Any], symbol: str) -> Definition:
    return Definition("int int -> bool | float float -> bool", test, symbol, test)


def _bits(function: Callable[[Any, Any], Any], symbol: str, ends: Callable[..., Any]) -> Definition:
    return Definition("int int -> int", function, symbol, function, ends)


def _extreme(
    meaning: Callable[..., torch.Tensor], fold: Callable[..., Any], choose: Callable[..., float]
) -> Definition:
    def ends(_: object, a: Interval, b: Interval) -> Interval:
        return choose(a[0], b[0]), choose(a[1], b[1])

    return Definition("int int -> int | float float -> float", meaning, "", fold, ends)


class Op(StrEnum):
    """The comment above an operation names its operands, and after a semicolon its `attr`."""

    definition: Definition

    def __new__(cls, name: str, definition: Definition) -> Op:
        member = str.__new__(cls, name)
        member._value_, member.definition = name, definition
        return member

    # ; value
    CONST = "const", Definition("-> value", range=lambda value: (value, value))
    # ; (name, least, most). An integer argument of the call; in a spec, `name` is its slot.
    # A limit of None is for what counts elements of a tensor, which memory keeps from overflow.
    SIZE = "size", Definition("-> int", range=_size)
    # extent; name. An index in [0, extent).
    VAR = "var", Definition("int -> int", range=_position, static=False)
    # ; name. A value that the kernel supplies, such as a dot product.
    SLOT = "slot", Definition("-> value", static=False)
    # ; name. A tensor argument; in a spec, `name` is its slot.
    BUFFER = "buffer", Definition("-> buffer")
    # buffer, offset. The offset counts elements of the load's dtype from the data pointer.
    LOAD = "load", Definition("buffer int -> value", static=False)
    # member, *options. Is `options[member]`; integer options are static.
    PICK = (
        "pick",
        Definition("int int... -> int | int buffer... -> buffer", range=_options, static=False),
    )
    # value, size; wraps. The value, plus `size` if it is negative and `wraps`, checked for range.
    INDEX = "index", Definition("int int -> int", range=_position, static=False)
    # var, body; "max" or "min". Over a non-empty `var`; NaN wins.
    REDUCE = (
        "reduce",
        Definition("int float -> float | int (int|bool) -> int", range=_options, static=False),
    )
    # value. Converts as `Tensor.to` does; an integer wraps.
    CAST = "cast", Definition("value -> (int|float)")
    # value; its dtype. Reinterprets the bits, at equal width.
    BITCAST = "bitcast", Definition("value -> value")

    # *terms; (coefficients, constant)
    SUM = "sum", Definition("int... -> int", range=_sum)
    PROD = (
        "prod",
        Definition("int... -> int", _chained(operator.mul), "*", _chained(operator.mul), _product),
    )
    # value, divisor. Rounded towards minus infinity; the divisor is positive where it matters.
    DIV = (
        "div",
        Definition(
            "int int -> int",
            lambda a, b: torch.div(a, b.clamp(min=1), rounding_mode="floor"),
            "//",
            operator.floordiv,
            _quotient,
        ),
    )
    MOD = (
        "mod",
        Definition(
            "int int -> int", lambda a, b: a % b.clamp(min=1), "%", operator.mod, _remainder
        ),
    )
    BITAND = "bitand", _bits(operator.and_, "&", _common_bits)
    BITOR = "bitor", _bits(operator.or_, "|", _mixed_bits)
    BITXOR = "bitxor", _bits(operator.xor, "^", _mixed_bits)
    # value, shift. The shift is in [0, 63].
    SHL = "shl", _bits(operator.lshift, "<<", lambda _, a, b: _product(None, a, _powers(b)))
    SHR = "shr", _bits(operator.rshift, ">>", lambda _, a, b: _quotient(None, a, _powers(b)))

    # NaN wins.
    MIN = "min", _extreme(torch.minimum, torch.sym_min, min)
    MAX = "max", _extreme(torch.maximum, torch.sym_max, max)

    ADD = "add", _arithmetic(torch.add, "+")
    MUL = "mul", _arithmetic(torch.mul, "*")
    TRUEDIV = "truediv", _arithmetic(torch.div, "/")
    POW = "pow", _arithmetic(torch.pow, "**")
    NEG = "neg", _function(torch.neg)
    ABS = "abs", _function(torch.abs)
    EXP = "exp", _function(torch.exp)
    EXP2 = "exp2", _function(torch.exp2)  # exact for a whole number
    EXPM1 = "expm1", _function(torch.expm1)
    LOG = "log", _function(torch.log)
    LOG2 = "log2", _function(torch.log2)
    LOG1P = "log1p", _function(torch.log1p)
    ERF = "erf", _function(torch.erf)
    TANH = "tanh", _function(torch.tanh)
    SQRT = "sqrt", _function(torch.sqrt)
    FLOOR = "floor", _function(torch.floor)
    CEIL = "ceil", _function(torch.ceil)
    ROUND = "round", _function(torch.round)
    TRUNC = "trunc", _function(torch.trunc)

    # Integers are compared as `p >= 0`, `p == 0` or `p != 0`, unless that `p` could overflow.
    LT = "lt", _relation(operator.lt, "<")
    LE = "le", _relation(operator.le, "<=")
    GE = "ge", _relation(operator.ge, ">=")
    EQ = "eq", _relation(operator.eq, "==")
    NE = "ne", _relation(operator.ne, "!=")
    AND = "and", Definition("bool... -> bool", _chained(operator.and_), "and", lambda *xs: all(xs))
    OR = "or", Definition("bool... -> bool", _chained(operator.or_), "or", lambda *xs: any(xs))
    NOT = "not", Definition("bool -> bool", torch.logical_not, fold=operator.not_)
    WHERE = (
        "where",
        Definition(
            "bool int int -> int | bool float float -> float",
            torch.where,
            fold=lambda chosen, a, b: a if chosen else b,
            range=_options,
        ),
    )

    # *index; what it stands for. A reduction or a filter that no recogniser has opened yet.
    CLOSED = "closed", Definition("(int... )?-> value", static=False, lowered=False)
    # *outlines; a shape. What `unify` compares.
    OUTLINE = "outline", Definition(".*", lowered=False)


@functools.cache
def check(op: Op, operands: tuple[str, ...], result: str) -> None:
    """Raise unless the operation takes operands of these sorts, and gives a result of that one."""
    pattern = op.definition.signature.replace(" | ", "|").replace("value", "(int|float|bool)")
    given = " ".join((*operands, "->", result))
    if not re.fullmatch(re.sub(r"(\w+)\.\.\.", r"\1( \1)*", pattern), given):
        raise TypeError(f"`{op}` is {op.definition.signature}, not {given}")
