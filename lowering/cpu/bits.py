"""Which bits of a loaded integer an expression reads."""

from __future__ import annotations

from compile_paged.ir.expr import Expr
from compile_paged.ir.operations import Op

_ALL = -1  # masks are two's complement, so a negative one has every higher bit


def power_of_two(e: Expr) -> int | None:
    """The k for which `e` is the constant 2**k."""
    is_power = e.op == Op.CONST and e.attr > 0 and e.attr & (e.attr - 1) == 0
    return e.attr.bit_length() - 1 if is_power else None


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def read(e: Expr, word: Expr, wanted: int = _ALL) -> int:
    """A mask that holds every bit of `word` on which the `wanted` bits of `e` may depend."""
    found, seen, stack = 0, set(), [(e, wanted)]
    while stack:
        x, mask = entry = stack.pop()
        if mask and word in x.free and entry not in seen:
            seen.add(entry)
            if x is word:
                found |= _within(mask, word)
            stack += zip(x.args, _needed(x, mask), strict=True)
    return found


def _within(mask: int, e: Expr) -> int:
    """Above its dtype's width, a value repeats its sign bit, or is zero."""
    width = 8 * e.dtype.itemsize
    return mask % (1 << width) | bool(e.dtype.is_signed and mask >> width) << (width - 1)


def _needed(e: Expr, mask: int) -> list[int]:
    """For each operand, the bits that decide those of `mask` in the result."""
    args, below = e.args, _ALL if mask < 0 else (1 << mask.bit_length()) - 1
    if e.is_int and args:
        by = args[-1].attr if args[-1].op == Op.CONST else None
        if e.op in (Op.DIV, Op.MOD) and (k := power_of_two(args[1])) is not None:
            return [mask << k if e.op == Op.DIV else mask % (1 << k), 0]
        if e.op in (Op.SHR, Op.SHL) and by is not None and 0 <= by < 64:
            return [mask << by if e.op == Op.SHR else mask >> by, 0]
        if e.op == Op.BITAND:
            return [mask & (other.attr if other.op == Op.CONST else _ALL) for other in args[::-1]]
        if e.op in (Op.BITOR, Op.BITXOR):
            return [mask, mask]
        if e.op == Op.SUM:  # carries move only upwards
            return [below >> lowest(c) for c in e.attr[0]]
        if e.op == Op.CAST and args[0].is_int:
            return [_within(mask, e)]
        if e.op == Op.WHERE:
            return [_ALL, mask, mask]
    return [_ALL] * len(args)
