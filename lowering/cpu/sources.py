"""What a tile reads for each key, as the `Sources` of specs.h.

An address is an origin, which the tile decides, plus a shift, which the key decides. So the page
table is read and checked once for all heads, and every load can be fetched ahead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, ZERO, Expr, depends, find, load, slot
from compile_paged.ir.operations import Op
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx.printer import outermost

_SPARSEST = 32  # a stretch is fetched ahead if one in this many of its elements is read


Read = tuple[Expr, Expr | None, bool]  # an expression, its axis, and whether only values need it


class Source(NamedTuple):
    shift: Expr  # in elements, as are the next two
    origin: Expr
    along: Expr  # a function of the operand's axis
    late: bool


class Sources:
    """The loads in `reads` that depend on the `key`. What only values need comes last."""

    def __init__(self, key: Sequence[Expr], tile: Iterable[Expr], reads: Iterable[Read]) -> None:
        self._key, self.tile = key, frozenset(tile)
        self.each: dict[Expr, Source] = {}
        for e, axis, late in reads:
            self._gather(e, axis, late)
        self.shifts = list(dict.fromkeys(map(self._bytes, self.each)))

    def _gather(self, e: Expr, axis: Expr | None, late: bool) -> None:
        for x in outermost([e], lambda x: x.op == Op.LOAD):
            if depends(x, self._key) and (source := self._split(x, axis, late)):
                self.each.setdefault(x, source)
            else:
                self._gather(x.args[1], axis, late)

    def _split(self, x: Expr, axis: Expr | None, late: bool) -> Source | None:
        buffer, address = x.args
        along, rest = algebra.partition(address, [axis] if axis else [])
        # A checked index must wait until some key is known to be live.
        fixed = {m: c for m, c in algebra.terms(rest).items() if not find(Op.INDEX, *m)}
        origin = algebra.partition(algebra.from_terms(fixed), self._key)[1]
        shift = algebra.sub(rest, origin)
        apart = along.free <= {axis} and buffer.free | origin.free <= self.tile
        if not apart or not shift.free <= {*self.tile, *self._key}:
            return None
        return Source(shift, origin, along, late)

    def _bytes(self, x: Expr) -> Expr:
        return algebra.mul(self.each[x].shift, x.dtype.itemsize)

    def shift_of(self, x: Expr) -> int:
        return self.shifts.index(self._bytes(x))

    def _slot(self, x: Expr) -> Expr:
        return slot(f"shift{self.shift_of(x)}/{x.dtype.itemsize}", INT)

    def located(self, e: Expr) -> Expr:
        """`e` with each shift taken from the slot that `bind` fills."""

        def rule(x: Expr) -> Expr | None:
            if not (source := self.each.get(x)):
                return None
            address = algebra.add(self._slot(x), source.origin, source.along)
            return load(x.args[0], address, x.dtype)

        return scalar.transform(rule)(e)

    def bind(self, code: Code, j: str, shifts: str = "keys.shifts") -> None:
        """Takes up the `j`th of the keys in hand."""
        code.unflatten(self._key, f"keys.key[{j}]")
        for x in self.each:
            if not code.bound([self._slot(x)]):
                shift = f"{shifts}[{self.shift_of(x)} * KEYS + {j}]"
                code.bind(self._slot(x), f"{shift} >> {x.dtype.itemsize.bit_length() - 1}")

    def _stretch(self, x: Expr) -> tuple[Expr, Expr]:
        """Its first element past the origin, and its length in bytes."""
        along = self.each[x].along
        if along.op == Op.VAR:
            return ZERO, algebra.mul(along.extent, x.dtype.itemsize)
        low, high = algebra.interval(along)
        read = algebra.interval(scalar.count(list(along.free)))[1]
        if math.isinf(high - low) or high - low >= _SPARSEST * read:
            return ZERO, ZERO
        return algebra.lift(int(low)), algebra.lift(int(high - low + 1) * x.dtype.itemsize)

    def write(self, code: Code, bind_tile: Callable[[], None]) -> None:
        with code.function("origins", "const Tile& tile, const char** out"):
            bind_tile()
            for i, (x, source) in enumerate(self.each.items()):
                start = algebra.add(source.origin, self._stretch(x)[0])
                code.line(f"out[{i}] = (const char*)&{code.element(x.args[0], x.dtype, start)};")
        with code.function("locate", "const Tile& tile, const Keys& keys"):
            bind_tile()
            code.hoist(*self.shifts)
            with code.count("0", "keys.count") as j:
                code.unflatten(self._key, f"keys.key[{j}]")
                for i, shift in enumerate(self.shifts):
                    code.line(f"keys.shifts[{i} * KEYS + {j}] = {code.value(shift)};")

    def struct(self, code: Code) -> str:
        entries = [
            f"{{{self.shift_of(x)}, {code.value(self._stretch(x)[1])}, {int(source.late)}}}"
            for x, source in self.each.items()
        ]
        each = code.array("Source", entries)
        return f"{{{len(entries)}, {len(self.shifts)}, {each}, origins, locate}}"
