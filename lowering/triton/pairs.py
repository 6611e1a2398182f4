"""A place of a packed word as a 16-bit operand, in few instructions. For NVIDIA from sm_80.

What has no rule here is computed in float32 by the printer, as on any other GPU. Triton loads the
words straight into a product's layout only if the operand is made of tiles and constants alone.
A mask or a scalar sends the unpacked tile through shared memory.
"""

from __future__ import annotations

import math

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, ZERO, Expr, const, exact_in, find, var, walk
from compile_paged.lowering.triton import formats, printer
from compile_paged.lowering.triton.packing import WORD, Field, field
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.writer import Axis

_HALVES = (torch.bfloat16, torch.float16)
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def applies(scope: Scope, e: Expr, dtype: torch.dtype) -> bool:
    packed = any(x.dtype == WORD for x in find("load", e))
    return packed and dtype in _HALVES and scope.source.hardware.at_least(80)


def operand(scope: Scope, e: Expr, dtype: torch.dtype, *axes: Axis) -> Value:
    """Like `printer.operand`, but where a guard fails it need only be finite."""
    _bind_codes(scope, e)
    x = printer.whole(scope, _half(scope, e, dtype), *axes)
    if not _finite_unread(scope, e, axes[0]) and (mask := scope.mask(axes)):
        x = scope.let(f"zeroed_pairs({x}, {mask})", dtype, x)
    return x


def _finite_unread(scope: Scope, e: Expr, keys: Axis) -> bool:
    """Whether `e` is finite at a key that is guarded out, all of whose loads give 0."""

    def unread(x: Expr) -> Expr | None:
        if x.op == "bitcast" and field(x.args[0]) and zero(x.args[0]) is ZERO:
            return const(0, x.dtype)
        if x.op != "load" or any(y.dtype == WORD for y in find("load", x.args[1])):
            return None  # a table of codes is read all the same
        return const(0, x.dtype) if any(keys in scope.known[v].axes for v in x.free) else x

    zero = scalar.transform(unread)
    return zero(e).op == "const" and math.isfinite(zero(e).attr)


def _half(scope: Scope, e: Expr, dtype: torch.dtype) -> Value:
    """`e`, rounded to `dtype`."""
    if code := _code(e):
        (bits, plus), name = code, formats.NAMES[dtype][0]
        words = printer.held(scope, bits.load, WORD)
        place = f"SHIFT={bits.shift}, WIDTH={bits.width}, SIGNED={bits.signed}, PLUS={plus}"
        return scope.let(f"integer_pairs({words}, tl.{name}, {place})", dtype, words)
    if dtype == torch.float16 and (byte := _fp8(scope, e)):
        return byte
    if e.op == "cast" and e.is_float and (e.dtype == dtype or exact_in(e.args[0], e.dtype)):
        return _half(scope, e.args[0], dtype)
    if operands := _fused(e, dtype):
        parts = [_half(scope, x, dtype) for x in operands]
        function = "mul_pairs" if len(parts) == 2 else "fma_pairs"
        return scope.let(f"{function}({', '.join(map(str, parts))})", dtype, *parts)
    x = printer.value(scope, scalar.cast(e, FLOAT))
    return scope.let(printer.narrowed(scope, x.text, dtype), dtype, x)


def _fused(e: Expr, dtype: torch.dtype) -> tuple[Expr, ...] | None:
    """The operands, each exact in `dtype`, if `e` is `a * b` or `a * b + c` of something packed."""
    if not e.is_float or not any(x.dtype == WORD for x in find("load", e)):
        return None
    forms = [e.args] if e.op == "mul" else []
    if e.op == "add":
        for x, y in (e.args, e.args[::-1]):
            forms += [(*x.args, y)] * (x.op == "mul") + [(x, scalar.F1, y)]
    return next((xs for xs in forms if all(_code(x) or exact_in(x, dtype) for x in xs)), None)


def _code(e: Expr) -> tuple[Field, int] | None:
    """A field of a word plus a whole number, if any 16-bit float holds `e` exactly."""
    found, offset = None, 0
    if e.op == "cast" and e.is_float and e.dtype.itemsize > 1:
        return _code(e.args[0])
    if e.op == "add" and e.args[1].op == "const" and e.args[1].attr.is_integer():
        found, offset = _code(e.args[0]) or (None, 0)
        offset += int(e.args[1].attr)
    elif e.is_int:
        offset = algebra.terms(e).get((), 0)
        found = field(algebra.sub(e, offset))
    if not found or found.load.dtype != WORD or found.zeros or found.width > 8:
        return None
    least = offset - (found.signed << (found.width - 1))
    return (found, offset) if -128 <= least <= 0 else None


def _fp8(scope: Scope, e: Expr) -> Value | None:
    """As float16. One permutation serves both bytes of the words."""
    if e.op != "bitcast" or e.dtype not in _FP8 or not scope.source.hardware.at_least(89):
        return None
    byte = field(e.args[0])
    if not byte or byte.load.dtype != WORD or byte.width != 8 or byte.shift % 8 or byte.zeros:
        return None
    words = printer.held(scope, byte.load, WORD)
    return scope.let(
        f"fp8_pairs({words}, {_FP8[e.dtype]!r}, SHIFT={byte.shift})", torch.float16, words
    )


def _bind_codes(scope: Scope, e: Expr) -> None:
    """For float32 arithmetic: FP8 by pairs, and any other function of a short code by a table."""
    if _code(e) or not any(x.dtype == WORD for x in find("load", e)):
        return
    if byte := _fp8(scope, e):
        scope.known[e] = scope.let(f"{byte}.to(tl.float32)", FLOAT, byte)
    elif e.is_float and (table := _table(e)):
        word, shift, lane, entry = table
        scope.bind(lane, f"lane_number() % {lane.extent.attr}")
        words, entries = printer.held(scope, word, WORD), printer.value(scope, entry)
        scope.known[e] = scope.let(f"look_up({entries}, {words}, {shift})", FLOAT, words)
    else:
        for part in e.args:
            _bind_codes(scope, part)


def _table(e: Expr) -> tuple[Expr, int, Expr, Expr] | None:
    """A word, a shift, a code of up to 5 bits from there, and `e` as a function of that alone."""
    fields: list[Field] = []

    def note(x: Expr) -> Expr | None:
        if (found := field(x)) and found.load.dtype == WORD:
            fields.append(found)
            return x
        return None

    scalar.transform(note)(e)
    shift = min(f.shift for f in fields)
    width = max(f.shift + f.width for f in fields) - shift
    if width > 5 or len({f.load for f in fields}) > 1:
        return None
    lane = var("code", const(1 << width))
    entry = scalar.substitute(e, {fields[0].load: algebra.mul(lane, 1 << shift)})
    checked = any(x.op == "index" for x in walk(entry))
    return (fields[0].load, shift, lane, entry) if entry.free == {lane} and not checked else None
