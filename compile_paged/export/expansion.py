"""Fused ops in a rewritten graph, and their expansion into ATen operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compile_paged import ops
from compile_paged.ir import codec
from compile_paged.ir.scalar import evaluate
from compile_paged.ir.spec import Program
from compile_paged.lowering.aten import memory
from compile_paged.lowering.aten.grid import Grid


@dataclass(frozen=True)
class Call:
    """A fused op's arguments, as nodes or as values. The `written` tensors come first."""

    tensors: list[Any]
    written: int
    arguments: list[Any]
    program: Program

    @staticmethod
    def of(args: Sequence[Any]) -> Call:
        *lists, arguments, text = args
        written = len(lists[0]) if len(lists) > 1 else 0
        return Call([x for xs in lists for x in xs], written, list(arguments), codec.decode(text))

    @property
    def device(self) -> torch.device:
        candidates = self.tensors[: self.written] or self.tensors
        return next((t for t in candidates if not t.is_cpu), candidates[0]).device

    @property
    def sizes(self) -> list[int]:
        return [evaluate(e, self.arguments) for e in self.program.sizes]


def is_fused(node: Node) -> bool:
    return node.target is ops.STORE or node.target in ops.PURE.values()


def expand(
    call: Call, run: Callable[[int, Grid], None], extra: Sequence[Tensor] = (), checks: bool = True
) -> list[Tensor]:
    """The op's results, where `run` carries out each step by its number.

    `extra` buffers take the slots after the program's own.
    """
    program = call.program
    made = [
        memory.allocate(array, call.arguments, call.device)
        for array in program.outputs + program.scratch
    ]
    grid = Grid(memory.Memory([*call.tensors, *made, *extra], call.device, checks), call.sizes)
    for number in range(len(program.steps)):
        run(number, grid)
    pairs = zip(made, program.outputs, strict=False)
    return [memory.shaped(contents, array, call.arguments) for contents, array in pairs]
