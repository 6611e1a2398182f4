"""Queries, keys and values as the operands of loader.cuh."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import Expr
from compile_paged.lowering.cuda import words
from compile_paged.lowering.cuda.pairs import Pairs
from compile_paged.lowering.cuda.printer import Code


@dataclass(frozen=True)
class Lines:
    """What a tile's lines are. `bind` gives values to the variables of the line numbered `line`."""

    parameters: str  # that `locate` takes after the line
    checks: str
    bind: Callable[[bool], object]  # is told whether those parameters are in scope


class Operand:
    def __init__(self, code: Code, e: Expr, axis: Expr, dtype: torch.dtype) -> None:
        self.code, self.dtype = code, dtype
        self.chunks = chunks = words.chunks(code, e, axis, dtype.itemsize)
        self.bytes = axis.extent.attr * dtype.itemsize  # of a line in the tile
        self.panels = -(-self.bytes // 128)
        places = [chunks.held.get(x) if x.dtype == dtype else None for x in chunks.values]
        self.copied = places == list(range(0, 16, dtype.itemsize)) and len(chunks.blocks) == 1

    @property
    def is_narrow(self) -> bool:
        """Whether it takes a load for every element or two."""
        return 2 * len(self.chunks.blocks) >= len(self.chunks.values)

    def define(self, name: str, lines: Lines, warms: bool = False) -> None:
        code, chunks = self.code, self.chunks
        count = chunks.chunk.extent.attr
        with code.struct(name):
            code.constants(
                "static constexpr",
                CHUNKS=count,
                SIXTEENS=self.bytes // count // 16,
                POINTERS=max(len(chunks.pointers), 1),
                WORDS=max(chunks.words, 1),
                PARTS=any(block.size < 4 for block in chunks.blocks),
                COPIED=self.copied,
            )
            head = "void locate(const char** at, const Call& call, const Unit& unit, i32 line"
            with code.function(f"{head}, {lines.parameters})", "on", lines.checks):
                lines.bind(True)
                for i, (buffer, offset) in enumerate(chunks.pointers):
                    code.line(
                        f"at[{i}] = (const char*){code.value(buffer)} + {code.value(offset)};"
                    )
            self._warm(warms)
            self._blocks()
            if not self.copied:
                self._convert(lines)

    def _warm(self, warms: bool) -> None:
        spans = {(b.pointer, *algebra.interval(b.offset), b.size) for b in self.chunks.blocks}
        with self.code.function("void warm(const char* const* at)"):
            for pointer, low, high, size in sorted(spans):
                if warms and high - low < 2048:
                    self.code.line(f"prefetch<{high - low + size}>(at[{pointer}] + {low});")

    def _blocks(self) -> None:
        code = self.code
        head = "void blocks(const Call& call, const char* const* at, i32 chunk, auto visit)"
        with code.function(head):
            code.bind(self.chunks.chunk, "chunk")
            for block in self.chunks.blocks:
                at = f"at[{block.pointer}] + {code.value(block.offset)}"
                code.line(f"visit(Block<{block.size}, {block.word}>{{{at}}});")

    def _convert(self, lines: Lines) -> None:
        code, values = self.code, self.chunks.values
        head = "void convert(u32* to, const u32* words, const Call& call, const Unit& unit"
        with code.function(f"{head}, i32 line, i32 chunk)"):
            lines.bind(False)
            code.bind(self.chunks.chunk, "chunk")
            pairs = Pairs(code, self.chunks.held, self.dtype)
            for i in range(0, len(values), 2):
                code.line(f"to[{i // 2}] = {pairs.pair(*values[i : i + 2])};")
