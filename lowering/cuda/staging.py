"""Where a line's words wait in shared memory, between their copying and their conversion."""

from __future__ import annotations

from dataclasses import dataclass, field

from compile_paged.ir import algebra
from compile_paged.ir.expr import ZERO, Expr
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.words import Block, Chunks


@dataclass(frozen=True)
class Part:
    """`count` copies of `size` bytes, side by side from byte `start`; each takes a word at least.

    `offset` from the line's pointer is a function of the chunk, which numbers the copies here.
    Without one, they are side by side in memory too, from `first`.
    """

    pointer: int
    offset: Expr | None
    first: int
    size: int
    count: int
    start: int


@dataclass
class Staging:
    parts: list[Part] = field(default_factory=list)
    places: dict[Block, Expr] = field(default_factory=dict)  # the byte at which each is found
    floating: set[Block] = field(default_factory=set)  # those at their address's place in a word
    bytes: int = 0

    def add(self, pointer: int, offset: Expr | None, first: int, size: int, count: int) -> int:
        length = max(size, 4) * count
        self.bytes += -self.bytes % min(1 << (length - 1).bit_length(), 128)
        self.parts.append(Part(pointer, offset, first, size, count, self.bytes))
        self.bytes += length
        return self.parts[-1].start


def staging(code: Code, chunks: Chunks, final: bool) -> Staging:
    """What lies close together is copied as it lies, unless the copy is the `final` tile."""
    found, count = Staging(), chunks.chunk.extent.attr
    for pointer, (buffer, line) in enumerate(chunks.pointers):
        blocks = [block for block in chunks.blocks if block.pointer == pointer]
        low = min(algebra.interval(block.offset)[0] for block in blocks)
        span = max(algebra.interval(block.offset)[1] + block.size for block in blocks) - low
        widest = max(block.size for block in blocks)
        if not final and span <= count * sum(b.size for b in blocks) and low % widest == 0:
            low, span = int(low), int(span)
            size = code.widest(buffer, algebra.add(line, low), 1, min(span & -span, 16))
            if size >= max(widest, 4):
                start = found.add(pointer, None, low, size, span // size)
                found.places |= {b: algebra.add(b.offset, start - low) for b in blocks}
                continue
        for block in blocks:
            varies = chunks.chunk in block.offset.free
            start = found.add(pointer, block.offset, 0, block.size, count if varies else 1)
            along = algebra.mul(chunks.chunk, max(block.size, 4)) if varies else ZERO
            found.places[block] = algebra.add(along, start)
            if block.size < 4:
                found.floating.add(block)
    return found
