"""Queries, keys and values as the operands of loader.cuh."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from compile_paged.ir.expr import Expr
from compile_paged.lowering.cuda import words
from compile_paged.lowering.cuda.pairs import Pairs
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.staging import Staging, staging


@dataclass(frozen=True)
class Lines:
    """What a tile's lines are. `bind` gives values to the variables of the line numbered `line`."""

    parameters: str  # that `locate` takes after the line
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

    def define(self, name: str, lines: Lines) -> None:
        code, chunks = self.code, self.chunks
        count, staged = chunks.chunk.extent.attr, staging(code, chunks, self.copied)
        with code.struct(name):
            code.constants(
                "static constexpr",
                CHUNKS=count,
                SIXTEENS=self.bytes // count // 16,
                POINTERS=max(len(chunks.pointers), 1),
                WORDS=max(chunks.words, 1),
                FITS=staged.bytes <= self.panels * 128,
                FLOATS=bool(staged.floating),
                COPIED=self.copied,
            )
            head = "void locate(const char** at, const Call& call, const Unit& unit, i32 line"
            with code.function(f"{head}, {lines.parameters})", "on"):
                lines.bind(True)
                for i, (buffer, offset) in enumerate(chunks.pointers):
                    code.line(
                        f"at[{i}] = (const char*){code.value(buffer)} + {code.value(offset)};"
                    )
            self._parts(staged)
            self._blocks(staged)
            if not self.copied:
                self._convert(lines)

    def _parts(self, staged: Staging) -> None:
        code = self.code
        with code.function("void parts(const Call& call, const char* const* at, auto visit)"):
            for part in staged.parts:
                kind = f"Part<{part.size}, {part.count}, {part.start}>"
                with code.block(f"visit({kind}{{at[{part.pointer}]}}, [&](i32 piece)"):
                    code.bind(self.chunks.chunk, "piece")
                    dense = f"{part.first} + {part.size} * piece"
                    code.line(
                        f"return {dense if part.offset is None else code.value(part.offset)};"
                    )
                code.line(");")

    def _blocks(self, staged: Staging) -> None:
        code = self.code
        head = "void blocks(const Call& call, const char* const* at, i32 chunk, auto visit)"
        with code.function(head):
            code.bind(self.chunks.chunk, "chunk")
            for block in self.chunks.blocks:
                at = code.let("auto", f"at[{block.pointer}] + {code.value(block.offset)}")
                place = code.value(staged.places[block])
                place += f" + u64({at}) % 4" * (block in staged.floating)
                code.line(f"visit(Block<{block.size}, {block.word}>{{{at}, u32({place})}});")

    def _convert(self, lines: Lines) -> None:
        code, values = self.code, self.chunks.values
        head = "void convert(u32* to, const u32* words, const Call& call, const Unit& unit"
        with code.function(f"{head}, i32 line, i32 chunk)"):
            lines.bind(False)
            code.bind(self.chunks.chunk, "chunk")
            pairs = Pairs(code, self.chunks.held, self.dtype)
            for i in range(0, len(values), 2):
                code.line(f"to[{i // 2}] = {pairs.pair(*values[i : i + 2])};")
