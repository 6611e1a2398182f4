"""Specs evaluated in PyTorch: the oracle for other targets, and the last resort on any device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compile_paged.ir.formula import describe
from compile_paged.ir.spec import Step
from compile_paged.lowering import Kernel
from compile_paged.lowering.reference import attention, steps
from compile_paged.lowering.reference.grid import Grid


def unavailable(device: torch.device) -> str | None:
    return None


def declines(step: Step, device: torch.device) -> str | None:
    return None


def source(step: Step, device: torch.device) -> str:
    return describe(step)


def build(step: Step, device: torch.device, workspace: int) -> Kernel:
    def kernel(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            steps.run(step, Grid(buffers, sizes, device), workspace, attention.narrowed)

    return kernel
