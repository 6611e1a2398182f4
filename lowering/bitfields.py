"""Integers that are a run of a loaded word's bits, however the shifts and masks are spelled."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compile_paged.ir.expr import Expr
from compile_paged.ir.operations import Op


@dataclass(frozen=True)
class Field:
    """`width` bits of an integer load from bit `shift` on, followed by some `zeros`."""

    load: Expr
    shift: int
    width: int
    signed: bool
    zeros: int = 0

    def shifted(self, left: int) -> Field | None:
        lost = max(-left - self.zeros, 0)
        moved = replace(self, shift=self.shift + lost, width=self.width - lost)
        return replace(moved, zeros=self.zeros + left + lost) if lost < self.width else None

    def truncated(self, bits: int, signed: bool) -> Field | None:
        kept = bits - self.zeros
        if kept > self.width:
            return self if signed or not self.signed else None
        return replace(self, width=kept, signed=signed) if kept > 0 else None


def field(e: Expr) -> Field | None:
    if not e.is_int or not e.args:
        return None
    if e.op == Op.LOAD:
        return Field(e, 0, 8 * e.dtype.itemsize, e.dtype.is_signed)
    if not (inner := field(e.args[0])):
        return None
    if e.op == Op.CAST:
        return inner.truncated(8 * e.dtype.itemsize, e.dtype.is_signed)
    if e.op == Op.SUM:
        (factor, *others), constant = e.attr
        plain = factor > 0 and factor.bit_count() == 1 and not others and not constant
        return inner.shifted(factor.bit_length() - 1) if plain else None
    if len(e.args) != 2 or e.args[1].op != Op.CONST or (n := e.args[1].attr) <= 0:
        return None
    if e.op in (Op.SHL, Op.SHR):
        return inner.shifted(n if e.op == Op.SHL else -n)
    low = (n & -n).bit_length() - 1
    if e.op == Op.BITAND and (n + (1 << low)).bit_count() == 1:
        upper = inner.shifted(-low)
        kept = upper and upper.truncated(n.bit_count(), False)
        return kept and kept.shifted(low)
    if n.bit_count() == 1 and e.op in (Op.DIV, Op.MOD):
        return inner.shifted(-low) if e.op == Op.DIV else inner.truncated(low, False)
    return None
