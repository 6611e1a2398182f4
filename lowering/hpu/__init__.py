"""Intel Gaudi: steps as static-shape ATen operations, which also run on CPU tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compile_paged.ir import spec
from compile_paged.ir.expr import find
from compile_paged.ir.formula import describe
from compile_paged.ir.operations import Op
from compile_paged.lowering import Kernel, forms
from compile_paged.lowering.aten import steps
from compile_paged.lowering.aten.grid import Grid
from compile_paged.lowering.aten.memory import Memory
from compile_paged.lowering.hpu import blocks, prefill


def unavailable(device: torch.device) -> str | None:
    return None if device.type in ("hpu", "cpu") else "it takes HPU or CPU tensors"


def declines(step: spec.Step, device: torch.device) -> str | None:
    return None


def source(step: spec.Step, device: torch.device) -> str:
    return describe(step)


def build(step: spec.Step, device: torch.device, workspace: int) -> Kernel:
    def kernel(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            run(step, Grid(Memory(buffers, device), sizes), workspace)

    return kernel


def run(step: spec.Step, grid: Grid, workspace: int, capacity: int | None = None) -> None:
    """`capacity` must be at least `live_blocks`."""

    def attend(part: spec.Attention, grid: Grid) -> None:
        assert isinstance(step, spec.Attention)
        if listed := blocks.plan(part, blocks.block_size(step)):
            blocks.attend(part, listed, grid, capacity)
        else:
            prefill.attend(part, grid)

    steps.run(step, grid, workspace, attend)


def bounds(step: spec.Step) -> tuple[spec.Attention, int] | None:
    """An attention step less all that `live_blocks` does not read, and its block size."""
    if not isinstance(step, spec.Attention) or find(Op.PICK, *spec.expressions(step)):
        return None
    return blocks.only_bounds(forms.without_runs(step)), blocks.block_size(step)


def live_blocks(step: spec.Attention, size: int, grid: Grid) -> int | None:
    """How long the block list is for the lengths in `grid`, if the step uses one."""
    listed = blocks.plan(step, size)
    if listed is None or grid.is_empty((*step.batch, *step.rows)):
        return None
    return int(blocks.extents(step, listed, grid)[1].sum())
