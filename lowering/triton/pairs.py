"""A place of a packed word as a 16-bit operand, in few instructions. For NVIDIA from sm_80.

What has no rule here is computed in float32 by the printer, as on any other GPU. Triton loads the
words straight into a product's layout only if the operand is made of tiles and constants alone.
A mask or a scalar sends the unpacked tile through shared memory.
"""

from __future__ import annotations

import math

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, ZERO, Expr, const, exact_in, find, var
from compile_paged.ir.operations import Op
from compile_paged.lowering.bitfields import Field, field
from compile_paged.lowering.triton import formats, printer
from compile_paged.lowering.triton.packing import WORD
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.writer import Axis

_HALVES = (torch.bfloat16, torch.float16)
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_NIBBLE = var("code", const(16))


def applies(scope: Scope, e: Expr, dtype: torch.dtype) -> bool:
    return _is_packed(e) and dtype in _HALVES and scope.source.hardware.at_least(80)


def _is_packed(e: Expr) -> bool:
    return any(x.dtype == WORD for x in find(Op.LOAD, e))


def operand(scope: Scope, e: Expr, dtype: torch.dtype, *axes: Axis, zeros: bool) -> Value:
    """Like `printer.operand`, but where a guard fails it need only be finite."""
    x = printer.whole(scope, _half(scope, e, dtype), *axes)
    if zeros and not _finite_unread(scope, e, axes[0]) and (mask := scope.mask(axes)):
        x = scope.let(f"zeroed_pairs({x}, {mask})", dtype, x)
    return x


def _finite_unread(scope: Scope, e: Expr, keys: Axis) -> bool:
    """Whether `e` is finite at a key that is guarded out, all of whose loads give 0."""

    def unread(x: Expr) -> Expr | None:
        if x.op == Op.BITCAST and field(x.args[0]) and zero(x.args[0]) is ZERO:
            return const(0, x.dtype)
        if x.op != Op.LOAD or _is_packed(x.args[1]):
            return None  # a table of codes is read all the same
        return const(0, x.dtype) if any(keys in scope.known[v].axes for v in x.free) else x

    zero = scalar.transform(unread)
    return zero(e).op == Op.CONST and math.isfinite(zero(e).attr)


def _half(scope: Scope, e: Expr, dtype: torch.dtype) -> Value:
    """`e`, rounded to `dtype`."""
    if code := _code(e):
        (bits, plus), name = code, formats.NAMES[dtype][0]
        words = printer.held(scope, bits.load, WORD)
        place = f"SHIFT={bits.shift}, WIDTH={bits.width}, SIGNED={bits.signed}, PLUS={plus}"
        return scope.let(f"integer_pairs({words}, tl.{name}, {place})", dtype, words)
    if dtype == torch.float16 and (byte := _fp8(scope, e)):
        return byte
    if _is_rounding(e, dtype) and e not in scope.known:
        return _half(scope, e.args[0], dtype)
    if book := _book(e, dtype):
        return _look_up(scope, *book, dtype)
    if operands := _fused(e, dtype):
        parts = [_half(scope, x, dtype) for x in operands]
        form = "mul_pairs({}, {})" if len(parts) == 2 else "fma_pairs({}, {}, {})"
        return scope.let(form.format(*parts), dtype, *parts)
    e = scalar.cast(e, FLOAT)
    _bind_codes(scope, e)
    x = printer.value(scope, e)
    return scope.let(printer.narrowed(scope, x.text, dtype), dtype, x)


def _is_rounding(e: Expr, dtype: torch.dtype) -> bool:
    """Whether `e` is a conversion that rounding to `dtype` makes needless."""
    return e.op == Op.CAST and e.is_float and (e.dtype == dtype or _exact(e.args[0], e.dtype))


def _book(e: Expr, dtype: torch.dtype) -> tuple[Expr, int, Expr] | None:
    """`_table`, unless one multiplication does as well."""
    if _is_rounding(e, dtype):
        return _book(e.args[0], dtype)
    return None if any(map(_code, [e, *(_fused(e, dtype) or ())])) else _table(e)


def _fused(e: Expr, dtype: torch.dtype) -> tuple[Expr, ...] | None:
    """The operands, if `e` is `a * b` or `a * b + c` of something packed.

    Each is exact in `dtype`, but for the factors of a bare product in bfloat16, which has the range
    for them: a value and its scale may be rounded apart.
    """
    if not _is_packed(e):
        return None
    forms = [e.args] if e.op == Op.MUL else []
    if forms and dtype == torch.bfloat16 and any(_code(x) or _table(x) for x in e.args):
        return e.args
    if e.op == Op.ADD:
        for x, y in (e.args, e.args[::-1]):
            product = x.args[0] if x.op == Op.CAST and x.dtype == dtype else x
            forms += [(*product.args, y)] * (product.op == Op.MUL) + [(x, scalar.F1, y)]
    if e.op == Op.SUM:  # a code less its zero point
        forms += [(x, scalar.F1, algebra.sub(e, x)) for x in e.args if _code(x)]
    return next((xs for xs in forms if all(_exact(x, dtype) for x in xs)), None)


def _exact(e: Expr, dtype: torch.dtype) -> bool:
    if e.op == Op.CAST and e.is_float and e.dtype.itemsize > 1 and e.args[0].is_int:
        return e.dtype == dtype or _exact(e.args[0], dtype)
    is_small = max(map(abs, algebra.interval(e))) <= 256 if e.is_int else bool(_code(e))
    return (is_small and dtype.itemsize > 1) or exact_in(e, dtype)


def _code(e: Expr) -> tuple[Field, int] | None:
    """A field of a word plus a whole number, if any 16-bit float holds `e` exactly."""
    found, offset = None, 0
    if e.op == Op.CAST and e.is_float and e.dtype.itemsize > 1:
        return _code(e.args[0])
    if e.op == Op.ADD and e.args[1].op == Op.CONST and e.args[1].attr.is_integer():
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
    if e.op != Op.BITCAST or e.dtype not in _FP8 or not scope.source.hardware.at_least(89):
        return None
    byte = field(e.args[0])
    if not byte or byte.load.dtype != WORD or byte.width != 8 or byte.shift % 8 or byte.zeros:
        return None
    words = printer.held(scope, byte.load, WORD)
    return scope.let(
        f"fp8_pairs({words}, {_FP8[e.dtype]!r}, SHIFT={byte.shift})", torch.float16, words
    )


def _bind_codes(scope: Scope, e: Expr) -> None:
    """For float32 arithmetic: codes by pairs, and other functions of a nibble by a table."""
    if not _is_packed(e):
        return
    is_whole = e.is_float and _code(e)
    if half := _half(scope, e, torch.float16) if is_whole else _fp8(scope, e):
        scope.known[e] = scope.let(f"{half}.to(tl.float32)", FLOAT, half)
    elif e.is_float and (table := _table(e)):
        scope.known[e] = _look_up(scope, *table, FLOAT)
    else:
        for part in e.args:
            _bind_codes(scope, part)


def _look_up(scope: Scope, word: Expr, shift: int, entry: Expr, dtype: torch.dtype) -> Value:
    """Each lane of a warp holds an entry. No guard applies to those, so they leave the loop."""
    lanes = Scope(scope.source)
    lanes.bind(_NIBBLE, "lane_number() % 16")
    table = lanes.call(printer.held(lanes, entry, dtype), "code_book")
    words, function = printer.held(scope, word, WORD), "look_up" + "_pairs" * (dtype != FLOAT)
    return scope.let(f"{function}({table}, {words}, SHIFT={shift})", dtype, words)


def _table(e: Expr) -> tuple[Expr, int, Expr] | None:
    """A word, the shift of a nibble in it, and `e` as a function of that `_NIBBLE` alone."""
    nibbles: set[tuple[Expr, int]] = set()

    def note(x: Expr) -> Expr | None:
        if (found := field(x)) and found.load.dtype == WORD:
            nibbles.update((found.load, (found.shift + i) // 4 * 4) for i in range(found.width))
            return x
        return None

    scalar.transform(note)(e)
    if len(nibbles) != 1:
        return None
    ((word, shift),) = nibbles
    entry = scalar.substitute(e, {word: algebra.mul(_NIBBLE, 1 << shift)})
    return (word, shift, entry) if entry.free == {_NIBBLE} and not find(Op.INDEX, entry) else None
