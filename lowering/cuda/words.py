"""A chunk of an operand as words in memory: which wide loads cover it, each word once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, ZERO, Expr, const, find, load, var
from compile_paged.ir.operations import Op
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cxx.printer import outermost

Stream = tuple[Expr, Expr, torch.dtype]  # a buffer, bytes into it, and what is read there


@dataclass(frozen=True)
class Block:
    """One load: `size` bytes at `offset` from a line's pointer, into words from `word` on."""

    pointer: int
    offset: Expr
    size: int
    word: int


@dataclass
class Chunks:
    """A line, cut into chunks of `len(values)` elements. `values` are those of chunk `chunk`."""

    chunk: Expr
    values: list[Expr]
    pointers: list[tuple[Expr, Expr]] = field(default_factory=list)  # buffer, and bytes into it
    blocks: list[Block] = field(default_factory=list)
    held: dict[Expr, int] = field(default_factory=dict)  # a load, and its first byte in the words
    words: int = 0


def chunks(code: Code, e: Expr, axis: Expr, itemsize: int) -> Chunks:
    """The longest chunks whose densest part fits one load. Each fills 16 to 64 bytes of a tile."""
    e = _one_load(e, axis)
    lengths = [n // itemsize for n in (64, 32, 16) if axis.extent.attr * itemsize % n == 0]
    for length in lengths:
        chunk = var("chunk", const(axis.extent.attr // length))
        first = algebra.mul(chunk, length)
        values = [scalar.substitute(e, {axis: algebra.add(first, i)}) for i in range(length)]
        streams = _streams(values, chunk)
        if all(len(loads) * _itemsize(loads) <= 16 for loads in streams.values()):
            break
    found = Chunks(chunk, values)
    for (buffer, base, _), loads in streams.items():
        _cover(code, found, buffer, base, loads)
    return found


def _one_load(e: Expr, axis: Expr) -> Expr:
    """A choice between two caches that holds for a whole line is a choice of address."""

    def rule(e: Expr) -> Expr | None:
        if e.op != Op.WHERE or axis in e.args[0].free or axis not in e.free:
            return None
        test, a, b = e.args[0], visit(e.args[1]), visit(e.args[2])
        if not (a.op == b.op == Op.LOAD and a.dtype == b.dtype):
            return None
        (along, one), (other, two) = (algebra.partition(x.args[1], [axis]) for x in (a, b))
        if along is not other or not a.args[0].op == b.args[0].op == Op.BUFFER:
            return None
        buffer = scalar.pick(scalar.where(test, ZERO, ONE), [a.args[0], b.args[0]])
        return load(buffer, algebra.add(scalar.where(test, one, two), along), a.dtype)

    visit = scalar.transform(rule)
    return visit(e)


def _itemsize(loads: dict[int, Expr]) -> int:
    return next(iter(loads.values())).dtype.itemsize


def _streams(values: Sequence[Expr], chunk: Expr) -> dict[Stream, dict[int, Expr]]:
    """Loads whose addresses differ by constants. Those from a codebook are not among them."""

    def is_plain(e: Expr) -> bool:
        if e.op != Op.LOAD or chunk in e.args[0].free:
            return False
        along = algebra.partition(e.args[1], [chunk])[0]
        return along.free <= {chunk} and not find(Op.LOAD, along) and not find(Op.INDEX, along)

    streams: dict[Stream, dict[int, Expr]] = defaultdict(dict)
    for e in outermost(values, is_plain):
        size, constant = e.dtype.itemsize, algebra.terms(e.args[1]).get((), 0)
        base = algebra.mul(algebra.sub(e.args[1], constant), size)
        streams[e.args[0], base, e.dtype][constant * size] = e
    return streams


def _cover(code: Code, found: Chunks, buffer: Expr, base: Expr, loads: dict[int, Expr]) -> None:
    """The widest aligned loads that read nothing else."""
    itemsize, size = _itemsize(loads), 16
    while size > itemsize and len({at // size for at in loads}) * size != len(loads) * itemsize:
        size //= 2
    size = code.widest(buffer, base, 1, size)
    line = algebra.partition(base, base.free - {found.chunk})[0]
    if (buffer, line) not in found.pointers:
        found.pointers.append((buffer, line))
    for start in sorted({at // size * size for at in loads}):
        offset = algebra.add(algebra.sub(base, line), start)
        found.blocks.append(Block(found.pointers.index((buffer, line)), offset, size, found.words))
        inside = (at for at in loads if start <= at < start + size)
        found.held |= {loads[at]: 4 * found.words + at - start for at in inside}
        found.words += -(-size // 4)
