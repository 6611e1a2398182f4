"""Fused ops in a rewritten graph, and their expansion into ATen operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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


def is_fused(node: Node) -> bool:
    return node.target is ops.STORE or node.target in ops.PURE.values()


@contextlib.contextmanager
def laid_out(call: Call) -> Iterator[list[Tensor]]:
    """The call's tensors, which a functional graph may address by their strides.

    There, an update in place leaves a value that is laid out otherwise than its strides say.
    """
    tensors = list(call.tensors)
    for slot in call.program.updated:
        tensors[slot] = memory.copied(tensors[slot])
    yield tensors
    for target, written in zip(call.tensors[: call.written], tensors, strict=False):
        if written is not target:
            target.copy_(written)


def expand(
    call: Call, run: Callable[[int, Grid], None], extra: Sequence[Tensor] = (), checks: bool = True
) -> list[Tensor]:
    """The op's results, where `run` carries out each step by its number.

    `extra` buffers take the slots after the program's own.
    """
    program, device = call.program, ops.device_of(call.tensors[: call.written] or call.tensors)
    made = [memory.allocate(x, call.arguments, device) for x in program.outputs + program.scratch]
    sizes = [evaluate(e, call.arguments) for e in program.sizes]
    with laid_out(call) as tensors:
        grid = Grid(memory.Memory([*tensors, *made, *extra], device, checks), sizes)
        for number in range(len(program.steps)):
            run(number, grid)
    pairs = zip(made, program.outputs, strict=False)
    return [memory.shaped(contents, array, call.arguments) for contents, array in pairs]
