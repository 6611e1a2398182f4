"""Hopper's asynchronous copies and products, in Gluon. Operands are 16 bits wide."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import triton

from compile_paged.ir import algebra
from compile_paged.ir.expr import Expr
from compile_paged.lowering.triton import formats, printer, products
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.writer import Axis, Source

PUBLISH = "hopper.fence_async_shared()\ntl.debug_barrier()"  # shared memory, to the tensor cores
FILLERS = 4  # warps
_FILLER_REGISTERS, _USER_REGISTERS = 56, 224  # of each thread: with two teams, all that there are

# Gluon is experimental, so each release is listed, with its name for a copy. Any other release
# gets the portable kernels.
_COPY = {"3.6": "async_copy_global_to_shared", "3.9": "async_load"}.get(
    ".".join(triton.__version__.split(".")[:2])
)


def copyable(plan: Plan, dtype: torch.dtype, e: Expr, column: Expr) -> bool:
    """Whether `e` is runs of memory that can go straight to a product, 16 bytes at a time."""
    if plan.hardware.arch != 90 or plan.odd or not _COPY:
        return False
    if e.op != "load" or e.dtype != dtype or dtype.itemsize != 2 or column.extent.attr % 16:
        return False
    rest = algebra.sub(e.args[1], column)
    return column not in rest.free and not any(c % 8 for c in algebra.terms(rest).values())


def copy_layout(warps: int) -> str:
    """Eight threads to a row, so that each has few addresses to work out."""
    return f"gl.BlockedLayout([1, 8], [4, 8], [{warps}, 1], [1, 0])"


def sum_layout(rows: int, columns: int, warps: int) -> str:
    """Warp groups that the rows have no use for share out the columns."""
    across = warps * 16 // rows
    instruction = [16, columns // across, 16]
    return f"gl.NVMMADistributedLayout([3, 0], {[warps // across, across]}, {instruction})"


def allocate(
    source: Source, dtype: torch.dtype, shape: list[int], initial: Value | None = None
) -> str:
    name, layout = source.fresh("held"), f"gl.NVMMASharedLayout({min(2 * shape[-1], 128)}, 16, 2)"
    arguments = f"{formats.type_name(dtype, source.hardware)}, {shape}, {layout}"
    source.emit(f"{name} = gl.allocate_shared_memory({arguments}{f', {initial}' * bool(initial)})")
    return name


class Ring:
    """Buffers, `stages` turns deep, that some warps of a program fill and `teams` of others use.

    A warp stalls while it issues copies, so those that feed the tensor cores must issue none. Teams
    drift apart, so that one multiplies while another does the rest. All go through the same turns,
    and count them in `served`.
    """

    def __init__(
        self,
        source: Source,
        dtype: torch.dtype,
        shapes: Mapping[Any, list[int]],
        stages: int,
        teams: int,
    ) -> None:
        self.source, self.stages, self.teams = source, stages, teams
        self.buffers = {k: allocate(source, dtype, [stages, *shape]) for k, shape in shapes.items()}
        for name, arrivals in (("filled", 32 * FILLERS), ("freed", teams)):
            layout = "hopper.mbarrier.MBarrierLayout()"
            source.emit(f"{name} = gl.allocate_shared_memory(tl.int64, [{stages}, 1], {layout})")
            for i in range(stages):
                source.emit(f"hopper.mbarrier.init({name}.index({i}), count={arrivals})")
        source.shared = [*self.buffers.values(), "filled", "freed"]

    @contextmanager
    def using(self, team: int) -> Iterator[None]:
        with self.source.partition(f"use{team}", self.source.warps):
            self.source.emit("served = 0")
            yield

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Follows `using`, and ends the kernel."""
        source = self.source
        with source.partition("fill", FILLERS):
            source.emit("served = 0")
            yield
        names = ", ".join(source.arguments + source.shared)
        partitions = ", ".join(f"({name}, ({names}))" for name in source.partitions)
        # The first team has the program's own warps, and the registers that the others leave.
        warps = [source.warps] * (self.teams - 1) + [FILLERS]
        registers = [_USER_REGISTERS] * (self.teams - 1) + [_FILLER_REGISTERS]
        source.emit(f"gl.warp_specialize([{partitions}], {warps}, {registers})")

    def slot(self, key: Hashable) -> str:
        return self._at(self.buffers[key])

    def _at(self, name: str) -> str:
        return f"{name}.index(served % {self.stages})"

    def fill(self, outer: Scope, first: Axis, tiles: Mapping[Any, tuple[Expr, Expr]]) -> None:
        """One turn: each load, with a var across its tile, and zeros wherever a guard fails."""
        source = self.source
        source.emit(f"hopper.mbarrier.wait({self._at('freed')}, ~(served // {self.stages}) & 1)")
        for key, (e, column) in tiles.items():
            scope, axis = products.across(outer, e, first, column, products.depth(column, e.dtype))
            pointer = printer.address(scope, e.args[0], e.args[1], e.dtype)
            pointer = printer.whole(scope, pointer, first, axis)
            scope.report([pointer], first)
            arguments = f"{self.slot(key)}, {pointer}, {scope.mask(pointer.axes, pointer.checks)}"
            source.emit(f"hopper.async_copy.{_COPY}({arguments})")
        source.emit(f"hopper.async_copy.mbarrier_arrive({self._at('filled')}, False)\nserved += 1")

    def take(self) -> None:
        """Begins a team's turn."""
        phase = f"(served // {self.stages}) & 1"
        self.source.emit(f"hopper.mbarrier.wait({self._at('filled')}, {phase})")
        self.source.emit("hopper.fence_async_shared()")

    def free(self) -> None:
        """Ends it. One thread arrives for the team, once all have finished with the buffers."""
        self.source.emit("tl.debug_barrier()")
        self.source.emit(f"hopper.mbarrier.arrive({self._at('freed')})\nserved += 1")
