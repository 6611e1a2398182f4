"""From loaded words to pairs of 16-bit values, two to an instruction wherever that is exact."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import Expr, const, exact_in, walk
from compile_paged.ir.operations import Op
from compile_paged.lowering.bitfields import field
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cxx import formats

NAMES = {torch.bfloat16: "Bfloat16", torch.float16: "Float16"}
_WIDEN = {torch.float8_e4m3fn: "widen_e4m3", torch.float8_e5m2: "widen_e5m2"}
# The bits of the number whose last place is 1, and how many places follow its leading one.
_COUNTING = {torch.bfloat16: (0x4300, 7), torch.float16: (0x6400, 10)}


@dataclass(frozen=True)
class Counted:
    """An integer that is `width` bits of the words, from bit `first`, xor `flip`, plus `offset`."""

    first: int
    width: int
    flip: int
    offset: int


class Pairs:
    """Prints a chunk's values. `held` gives the first byte of each load in the array `words`."""

    def __init__(self, code: Code, held: dict[Expr, int], dtype: torch.dtype) -> None:
        self.code, self.held, self.dtype, self.name = code, held, dtype, NAMES[dtype]
        self._done: dict[tuple[Expr, Expr], str] = {}

    def pair(self, a: Expr, b: Expr) -> str:
        """Both values, rounded to the type, in one register."""
        if (a, b) not in self._done:
            self._done[a, b] = self.code.let("u32", self._pair(*map(self._bare, (a, b))))
        return self._done[a, b]

    def _bare(self, e: Expr) -> Expr:
        while e.op == Op.CAST and e.dtype == self.dtype:
            e = e.args[0]
        if e.op == Op.ADD and e.args[1].op == Op.CONST and e.args[1].attr.is_integer():
            whole = self._bare(e.args[0])
            if whole.is_int and self._is_exact(whole) and abs(e.args[1].attr) <= 1024:
                return algebra.add(whole, int(e.args[1].attr))  # a zero point
        is_exact = e.op == Op.CAST and e.dtype == torch.float32 and self._is_exact(e.args[0])
        return e.args[0] if is_exact else e

    def _is_exact(self, e: Expr) -> bool:
        if e.is_int:
            return max(map(abs, algebra.interval(e))) <= 2 << _COUNTING[self.dtype][1]
        if e.op == Op.CAST and e.dtype == torch.float32:
            return self._is_exact(e.args[0])
        return exact_in(e, self.dtype)

    def _pair(self, a: Expr, b: Expr) -> str:
        if a.op == b.op == Op.CONST:
            return f"{self._literal(a.attr) | self._literal(b.attr) << 16:#x}u"
        if a.op == b.op == Op.NEG:
            return f"{self.pair(a.args[0], b.args[0])} ^ 0x80008000u"
        # float32 is so much wider that rounding to it first changes no sum or product.
        if a.op == b.op and a.op in (Op.ADD, Op.MUL) and all(map(self._is_exact, a.args + b.args)):
            return f"{self.name}::{a.op}({', '.join(map(self.pair, a.args, b.args))})"
        if a in self.held and b in self.held and a.dtype == b.dtype:
            if a.dtype == self.dtype:
                return self._gather(self.held[a] * 8, self.held[b] * 8, 2)
            if self.dtype == torch.float16 and a.dtype in _WIDEN and self._are_mates(a, b):
                return self._widened(a)
        if a.is_int and b.is_int and (counted := self._counted(a, b)):
            return counted
        return f"{self.name}::pack({self._float(a)}, {self._float(b)})"

    def _literal(self, value: float) -> int:
        exact = const(value, self.dtype).attr
        data = struct.pack("<e", exact) if self.dtype == torch.float16 else struct.pack("<f", exact)
        return int.from_bytes(data[-2:], "little")

    def _are_mates(self, a: Expr, b: Expr) -> bool:
        return self.held[a] % 2 == 0 and self.held[b] == self.held[a] + 1

    def _widened(self, e: Expr) -> str:
        at = self.held[e]
        return f"{_WIDEN[e.dtype]}(half_of(words[{at // 4}], {at % 4 // 2}))"

    def _gather(self, a: int, b: int, size: int) -> str:
        """`size` bytes from bit `a` in the low half, and from bit `b` in the high half."""
        words = ", ".join(f"words[{at // 32}] >> {at % 8}" for at in (a, b))
        low, high = (at % 32 // 8 * 0x11 + (size - 1) * 0x10 for at in (a, b))
        return f"__byte_perm({words}, {low | (high + 0x44) << 8:#x})"

    def _counted(self, a: Expr, b: Expr) -> str | None:
        """A small integer is put in the last places of a number, which is then subtracted."""
        one, two = self._field(a), self._field(b)
        base, places = _COUNTING[self.dtype]
        if not (one and two):
            return None
        if any(f.width > min(places, 8) or f.first % 32 + f.width > 32 for f in (one, two)):
            return None
        shifts = [const(float(f.offset - (1 << places))) for f in (one, two)]
        if not all(exact_in(shift, self.dtype) for shift in shifts):
            return None
        mask = (1 << one.width) - 1 | ((1 << two.width) - 1) << 16
        mark = base | one.flip | (base | two.flip) << 16
        counted = f"mask_and_flip({self._gather(one.first, two.first, 1)}, {mask:#x}, {mark:#x})"
        return f"{self.name}::add({counted}, {self.pair(*shifts)})"

    def _field(self, e: Expr) -> Counted | None:
        offset = algebra.terms(e).get((), 0)
        e, flip = algebra.sub(e, offset), 0
        if e.op == Op.BITXOR and e.args[1].op == Op.CONST:
            e, flip = e.args[0], e.args[1].attr
        bits = field(e)
        if not bits or bits.zeros or bits.load not in self.held:
            return None
        first, sign = 8 * self.held[bits.load] + bits.shift, 1 << (bits.width - 1)
        if bits.signed:
            return None if flip else Counted(first, bits.width, sign, offset - sign)
        return Counted(first, bits.width, flip, offset) if 0 <= flip < 2 * sign else None

    def _float(self, e: Expr) -> str:
        """One value by the scalar printer, which is first told what the words hold."""
        code = self.code
        for part in walk(e):
            if part in self.held and not code.bound([part]):
                code.bind(part, self._loaded(part))
        if e.is_float:
            return code.value(e)
        is_small = max(map(abs, algebra.interval(e))) < 1 << 22
        return (
            f"small_float({code.value(e)})" if is_small else code.value(scalar.cast(e, self.dtype))
        )

    def _loaded(self, e: Expr) -> str:
        word, byte = divmod(self.held[e], 4)
        if e.dtype in _WIDEN:
            return f"from_float16(half_of({self._widened(e)}, {byte % 2}))"
        if e.dtype.itemsize == 8:
            return f"words[{word}] | u64(words[{word + 1}]) << 32"
        bits = f"words[{word}] >> {8 * byte}"
        return formats.decode(formats.reinterpret(bits, torch.uint32, e.dtype), e.dtype)
