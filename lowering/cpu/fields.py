"""A key's row as vectors, whatever its format.

Each element is a function, its shape, of some bit fields in memory. Elements of one shape share a
vector, in whichever order takes whole words apart with the fewest shuffles. A function of a few
bits becomes a table.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, FLOAT, Expr, const, find, slot
from compile_paged.ir.operations import Op
from compile_paged.lowering.cpu import bits

_TABLE_BITS = 4  # sixteen entries fill one AVX-512 register


class Stream(NamedTuple):
    """A load along the row. Element d lies `offsets[d]` elements past `start`."""

    buffer: Expr
    dtype: torch.dtype
    start: Expr
    offsets: tuple[int, ...]  # the least is zero

    @property
    def bytes(self) -> int:
        return (max(self.offsets) + 1) * self.dtype.itemsize


class Groups(NamedTuple):
    """A value that many elements share, such as a scale. Each key's are computed beforehand."""

    value: Expr  # a function of `words`
    words: tuple[tuple[Expr, Stream], ...]  # with an offset for each group
    offsets: tuple[int, ...]  # each element's group
    dtype: torch.dtype = FLOAT

    @property
    def bytes(self) -> int:
        return 4 * (max(self.offsets) + 1)


class Field(NamedTuple):
    """Bits of a stream, read as a `dtype`, or as the index of an entry of `table`."""

    stream: Stream | Groups
    bits: int
    dtype: torch.dtype
    table: tuple[Expr, ...] = ()


class Vector(NamedTuple):
    shape: Expr
    elements: list[int]  # one for each lane, but a shape's last vector may have fewer
    fields: dict[Expr, tuple[Field, list[int]]]  # for each slot of the shape, each lane's first bit


Parts = dict[Expr, tuple[Field, int]]  # for each slot, the field and its first bit in the element


@functools.lru_cache(maxsize=64)
def vectors(e: Expr, axis: Expr, outer: frozenset[Expr], lanes: int) -> list[Vector] | None:
    """None if too few elements are alike. Tables may depend on `outer`, and on nothing else."""
    if axis.extent.op != Op.CONST:
        return None
    loads = {x: stream for x in find(Op.LOAD, e) if (stream := _stream(x, axis))}
    words = {x: slot(f"word{i}", x.dtype) for i, x in enumerate(loads)}
    streams: dict[Expr, Stream | Groups] = {words[x]: stream for x, stream in loads.items()}

    def shared(x: Expr) -> Expr | None:
        if not (found := _groups(x, {words[y]: s for y, s in loads.items()}, outer, lanes)):
            return None
        word = slot(f"word{len(streams)}")
        streams[word] = found
        return word

    e = scalar.transform(shared)(scalar.substitute(e, words))
    cutter = _Cutter(streams, outer, lanes)
    groups: dict[Expr, dict[int, Parts]] = defaultdict(dict)
    cut = functools.cache(cutter.cut)
    for d in range(axis.extent.attr):
        shape, parts = cut(scalar.substitute(e, {axis: const(d)}))
        if shape.free & cutter.streams.keys():
            return None
        groups[shape][d] = parts
    found = [v for shape, group in groups.items() for v in _deal(shape, group, lanes)]
    return found if len(found) <= 2 * (axis.extent.attr // lanes + 2) else None


def _stream(x: Expr, axis: Expr) -> Stream | None:
    buffer, address = x.args
    along, rest = algebra.partition(address, [axis])
    if along.free != {axis} or axis in buffer.free or x.dtype in (BOOL, torch.float64):
        return None
    places = [scalar.substitute(along, {axis: const(d)}) for d in range(axis.extent.attr)]
    if not places or any(place.op != Op.CONST for place in places):
        return None
    least = min(place.attr for place in places)
    offsets = tuple(place.attr - least for place in places)
    return Stream(buffer, x.dtype, algebra.add(rest, least), offsets)


def _groups(
    e: Expr, streams: dict[Expr, Stream], outer: frozenset[Expr], lanes: int
) -> Groups | None:
    """`e` as groups, if it takes few values along the row, and some work to find each."""
    words = [word for word in streams if word in e.free]
    if not e.is_float or not words or not e.free <= {*words, *outer} or find(Op.INDEX, e):
        return None
    if e in streams and e.dtype in (FLOAT, torch.bfloat16):
        return None
    if any(word.is_int and bits.read(e, word).bit_count() < 8 for word in words):  # codes
        return None
    places = list(zip(*(streams[word].offsets for word in words), strict=True))
    distinct = sorted(set(places))
    if len(distinct) > min(len(places) // 8, 2 * lanes):
        return None
    own = (
        streams[word]._replace(offsets=at)
        for word, at in zip(words, zip(*distinct, strict=True), strict=True)
    )
    return Groups(e, tuple(zip(words, own, strict=True)), tuple(map(distinct.index, places)))


class _Cutter:
    """Replaces the words of one element's expression by fields."""

    def __init__(
        self, streams: dict[Expr, Stream | Groups], outer: frozenset[Expr], lanes: int
    ) -> None:
        self.streams, self._outer, self._lanes = streams, outer, lanes
        self._numbers: dict[Field, int] = {}

    def cut(self, e: Expr) -> tuple[Expr, Parts]:
        """A word remains if no 32 bits of it are enough."""
        self._parts: Parts = {}
        e = scalar.transform(self._tabulated)(e)
        whole = {word: self._whole(e, word) for word in self.streams if word in e.free}
        return scalar.substitute(e, whole), self._parts

    def _slot(self, field: Field, low: int) -> Expr:
        """Named for the field and not for its place, so that like elements have one shape."""
        number = self._numbers.setdefault(field, len(self._numbers))
        before = list(dict.fromkeys(at for f, at in self._parts.values() if f == field))
        made = slot(f"field{number}.{[*before, low].index(low)}", field.dtype)
        self._parts[made] = field, low
        return made

    def _window(self, e: Expr, word: Expr) -> tuple[int, int] | None:
        """The first bit that is read and the count, if they lie within one 32-bit lane."""
        mask = bits.read(e, word) or 1
        low, high = bits.lowest(mask), mask.bit_length()
        return (low, high - low) if low // 32 == (high - 1) // 32 else None

    def _whole(self, e: Expr, word: Expr) -> Expr:
        stream, width = self.streams[word], 8 * word.dtype.itemsize
        if word.is_float:
            return self._slot(Field(stream, width, word.dtype), 0)
        if not (window := self._window(e, word)):
            return word
        low, count = window
        signed = word.dtype.is_signed and low + count == width
        size = next(n for n in (8, 16, 32) if count <= n)
        dtype = getattr(torch, f"{'int' if signed else 'uint'}{size}")
        return algebra.mul(self._slot(Field(stream, count, dtype), low), 1 << low)

    def _tabulated(self, e: Expr) -> Expr | None:
        if not e.is_float or len(free := e.free - self._outer) != 1 or find(Op.INDEX, e):
            return None
        (word,) = free
        if word not in self.streams or word.is_float or not (window := self._window(e, word)):
            return None
        low, count = window
        if count > _TABLE_BITS:
            return None
        least, span = torch.iinfo(word.dtype).min, 256**word.dtype.itemsize
        values = (const(((code << low) - least) % span + least) for code in range(1 << count))
        table = tuple(scalar.substitute(e, {word: value}) for value in values)
        # Arithmetic is quicker than a table that one instruction cannot search.
        if self._lanes < max(len(table), 8) and (line := _line(table)):
            code = self._slot(Field(self.streams[word], count, torch.uint8), low)
            return scalar.substitute(line, {_CODE: code})
        return self._slot(Field(self.streams[word], count, FLOAT, table), low)


_CODE = slot("code", torch.uint8)


def _line(table: tuple[Expr, ...]) -> Expr | None:
    """The table as a * code + b, where the code may be in two's complement."""
    if any(entry.op != Op.CONST for entry in table):
        return None
    slope = const(table[1].attr - table[0].attr)
    for first in (0, len(table) // 2):
        rank = scalar.cast(algebra.mod(algebra.add(_CODE, first), len(table)), FLOAT)
        line = scalar.floating(Op.ADD, scalar.floating(Op.MUL, rank, slope), table[first])
        if all(scalar.substitute(line, {_CODE: const(c)}) is x for c, x in enumerate(table)):
            return line
    return None


def _deal(shape: Expr, group: dict[int, Parts], lanes: int) -> Iterator[Vector]:
    fields = {s: field for s, (field, _) in next(iter(group.values())).items() if s in shape.free}

    def bit(s: Expr, d: int) -> int:
        stream = fields[s].stream
        return 8 * stream.dtype.itemsize * stream.offsets[d] + group[d][s][1]

    order = list(group)
    varied = [s for s in fields if 2 * len({bit(s, d) for d in order}) > len(order)]
    if varied and not any(fields[s].stream.dtype.is_floating_point for s in varied):
        # Each lane takes one word, and each vector the same bits of them all.
        at = {d: bit(varied[0], d) for d in order}
        order.sort(key=lambda d: (at[d] // (32 * lanes), at[d] % 32, at[d]))
    for first in range(0, len(order), lanes):
        own = order[first : first + lanes]
        padded = (own + own[-1:] * lanes)[:lanes]
        yield Vector(shape, own, {s: (f, [bit(s, d) for d in padded]) for s, f in fields.items()})
