"""Caches that hold several values in 16 bits, rewritten so that each word is loaded once.

However a format is spelled, each feature of a key reads certain bits of the cache. Features are
tried one by one, and grouped by their place in a 16-bit word. Each place is then a narrower tile
of its own, and all of them are computed from the same tile of words. A product does not care in
which order features come, so nothing has to be interleaved.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, Expr, buffer, const, find, load, slot, var, walk
from compile_paged.ir.operations import Op
from compile_paged.lowering.bitfields import Field, field

WORD = torch.uint16
_PLACES = (2, 4, 8, 16)


@dataclass(frozen=True)
class Packing:
    """Column `len(parts) * word + place` holds `parts[place]`, and is feature `order`."""

    column: Expr
    word: Expr
    parts: tuple[Expr, ...]
    order: Expr

    def feature(self, place: int) -> Expr:
        at = algebra.add(algebra.mul(self.word, len(self.parts)), place)
        return scalar.substitute(self.order, {self.column: at})


@dataclass(frozen=True)
class _Stream:
    """Where the words of one key begin."""

    buffer: Expr
    base: Expr


@functools.lru_cache(maxsize=256)
def unpack(e: Expr, column: Expr, key: Expr) -> Packing | None:
    """None unless the features of `e` are bit fields, of a byte at most, in a regular order."""
    data = {x: found for x in find(Op.LOAD, e) if (found := _packed(x, column, key))}
    others = (x for x in find(Op.LOAD, e) if x not in data and key in x.free)
    if not data or any(column in algebra.strides(x.args[1]) for x in others):
        return None  # scales for each feature are contiguous only in the features' own order
    streams = list(dict.fromkeys(stream for stream, _ in data.values()))
    # Stand-ins with short addresses make it quick to try each feature.
    brief = {
        x: load(buffer(-1 - streams.index(s), x.dtype), at, x.dtype) for x, (s, at) in data.items()
    }
    e = scalar.substitute(e, brief)
    reading = {x for x in walk(e) if not set(brief.values()).isdisjoint(walk(x))}
    places: dict[tuple[Expr, tuple[int, ...]], list[tuple[tuple[int, ...], int]]] = {}
    for feature in range(column.extent.attr):
        try:
            template, words = _at_feature(e, column, feature, reading)
        except _NotPacked:
            return None
        numbers, offsets = tuple(n for n, _ in words), tuple(offset for _, offset in words)
        places.setdefault((template, numbers), []).append((offsets, feature))
    groups = [sorted(members) for members in places.values()]
    if len(groups) not in _PLACES or len(set(map(len, groups))) > 1:
        return None
    order = _fit([feature for row in zip(*groups, strict=True) for _, feature in row], column)
    if not order:
        return None
    word = var(f"{column.attr} word", const(len(groups[0])))
    packing, parts = Packing(column, word, tuple(template for template, _ in places), order), []
    for place, ((template, numbers), members) in enumerate(zip(places, groups, strict=True)):
        mapping = {column: packing.feature(place)}
        for i, stream in enumerate(streams[n] for n in numbers):
            if not (offset := _fit([offsets[i] for offsets, _ in members], word)):
                return None
            mapping[_word(i)] = load(stream.buffer, algebra.add(stream.base, offset), WORD)
        parts.append(scalar.substitute(template, mapping))
    return replace(packing, parts=tuple(parts))


class _NotPacked(Exception):
    pass


def _packed(e: Expr, column: Expr, key: Expr) -> tuple[_Stream, Expr] | None:
    """The stream of a load that has over a bit for each feature, and its offset within it."""
    if e.dtype == BOOL or (e.is_float and e.dtype.itemsize > 1) or key not in e.free:
        return None
    inner, outer = algebra.partition(e.args[1], [column])
    constant = algebra.terms(outer).get((), 0) % 2
    inner, outer = algebra.add(inner, constant), algebra.sub(outer, constant)
    base = algebra.quotient(algebra.mul(outer, e.dtype.itemsize), const(WORD.itemsize))
    if inner.free != {column} or find(Op.LOAD, inner) or find(Op.SIZE, inner) or not base:
        return None
    features = range(column.extent.attr)
    distinct = len({scalar.substitute(inner, {column: const(i)}) for i in features})
    dense = 8 * e.dtype.itemsize * distinct > len(features)  # which a group's scale is not
    return (_Stream(e.args[0], base), inner) if dense else None


def _word(i: int) -> Expr:
    return slot(f"word{i}", WORD)


def _at_feature(
    e: Expr, column: Expr, feature: int, reading: set[Expr]
) -> tuple[Expr, list[tuple[int, int]]]:
    """`e` over `_word` slots, and each one's stream and offset. Scales keep the column."""
    fixed = scalar.transform({column: const(feature)}.get)
    words: list[tuple[int, int]] = []

    def bits(found: Field) -> Expr:
        source, offset = found.load.args
        at, shift = divmod(8 * found.load.dtype.itemsize * offset.attr + found.shift, 16)
        if found.width > 8 or shift + found.width > 16:
            raise _NotPacked
        if (place := (-1 - source.attr, at)) not in words:
            words.append(place)
        word, spare = _word(words.index(place)), 16 - found.width
        if found.signed:
            top = scalar.cast(algebra.mul(word, 1 << (spare - shift)), torch.int16)
            return algebra.mul(algebra.div(top, 1 << spare), 1 << found.zeros)
        code = algebra.mod(algebra.div(word, 1 << shift), 1 << found.width)
        return algebra.mul(code, 1 << found.zeros)

    def rule(x: Expr) -> Expr | None:
        if x not in reading:
            return x
        if x.op == Op.WHERE and (condition := fixed(x.args[0])).op == Op.CONST:
            return visit(x.args[1 if condition.attr else 2])
        if x.op == Op.LOAD and x.is_float and _stands_in(x):
            byte = Field(fixed(x), 0, 8, False)
            return scalar.bitcast(bits(byte), torch.uint8, x.dtype)
        found = field(fixed(x)) if x.is_int else None
        return bits(found) if found and _stands_in(found.load) else None

    visit = scalar.transform(rule)
    return visit(e), words


def _stands_in(e: Expr) -> bool:
    return e.args[0].op == Op.BUFFER and e.args[0].attr < 0  # type: ignore[no-any-return]


def _fit(values: Sequence[int], x: Expr) -> Expr | None:
    """`values[x]`, if each digit of `x` in some mixed radix has a stride of its own."""
    if len(values) == 1:
        return const(values[0])
    step = values[1] - values[0]
    for radix in range(len(values), 1, -1):
        starts = values[::radix]
        if list(values) == [start + step * i for start in starts for i in range(radix)]:
            high, low = algebra.divide(x, radix)
            rest = _fit(starts, high)
            return rest and algebra.add(rest, algebra.mul(low, step))
    return None
