"""The reference's steps, less what no tensor operation does: picks of buffers, and runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from compile_paged.ir import spec
from compile_paged.ir.expr import const, find
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aten.grid import Grid
from compile_paged.lowering.reference import attention, steps

T = TypeVar("T")
Attend = Callable[[spec.Attention, Grid], None]


def specialised(step: T, sizes: Sequence[Any] | Mapping[int, int]) -> T:
    """With constants for the sizes that are plain ints, so that addresses fold."""
    slots = find(Op.SIZE, *spec.expressions(step))
    known = {e: const(sizes[e.attr[0]]) for e in slots if isinstance(sizes[e.attr[0]], int)}
    return spec.substituted(step, known)


def run(step: spec.Step, grid: Grid, workspace: int, attend: Attend = attention.dense) -> None:
    step = specialised(step, grid.sizes)
    if isinstance(step, spec.Scatter):
        for nests in forms.turns(step, grid.size):
            parts = tuple(part for nest in nests for part in forms.members(nest))
            steps.run(spec.Scatter(parts), grid, workspace, attend)
    elif isinstance(step, spec.Tiled):
        for part in map(forms.without_runs, forms.members(step)):
            steps.run(part, grid, workspace, attend)
    else:
        steps.run(step, grid, workspace, attend)
