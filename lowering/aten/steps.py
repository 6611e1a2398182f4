"""Each kind of step on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from compile_paged.ir import algebra, spec
from compile_paged.ir.expr import ONE, ZERO, Expr, const, find, var
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aten import attention
from compile_paged.lowering.aten.grid import Grid

T = TypeVar("T")
Attend = Callable[[spec.Attention, Grid], None]


def specialised(step: T, sizes: Sequence[Any] | Mapping[int, int]) -> T:
    """With constants for the sizes that are plain ints, so that addresses fold."""
    slots = find(Op.SIZE, *spec.expressions(step))
    known = {e: const(sizes[e.attr[0]]) for e in slots if isinstance(sizes[e.attr[0]], int)}
    return forms.substituted(step, known)


def run(step: spec.Step, grid: Grid, workspace: int, attend: Attend = attention.dense) -> None:
    step = specialised(step, grid.sizes)
    if isinstance(step, spec.Scatter):
        return _scatter(step, grid)
    if isinstance(step, spec.Expand):
        return _expand(step, grid)
    for part in map(forms.without_runs, forms.members(step)):
        if grid.is_empty((*part.batch, *part.rows)):
            continue
        if isinstance(part, spec.Indexer):
            _indexer(part, grid, workspace)
        elif isinstance(part, spec.Attention) and part.key.extent is ZERO:  # one key, not live
            attend(forms.substituted(part, {part.key: var(part.key.attr, ONE)}), grid)
        elif isinstance(part, spec.Attention):
            attend(part, grid)


def _scatter(step: spec.Scatter, grid: Grid) -> None:
    commits: list[Callable[[], None]] = []
    for nest in (part for whole in step.nests for part in forms.members(whole)):
        if grid.is_empty(nest.rows):
            continue
        if nest.sequence is None or nest.sequence not in nest.rows:
            commits += map(grid.over(*nest.rows).only(nest.valid).prepare, nest.stores)
            continue
        for point in range(grid.size(nest.sequence.extent)):
            one = forms.at(nest, nest.sequence, point)
            grid.over(*one.rows).only(one.valid).write(one.stores)
    for commit in commits:
        commit()


def _expand(step: spec.Expand, grid: Grid) -> None:
    if grid.is_empty(step.rows):
        return
    rows = grid.over(*step.rows)
    for product in step.products:
        columns = rows.over(*product.store.columns)
        inner = columns.over(step.axis)
        projected = inner.contract(inner(step.row), inner(product.weight), step.axis)
        columns.given({spec.dot_slot(0): projected}).write([product.store])
    rows.write(step.copies)


def _head_groups(step: spec.Indexer, grid: Grid, workspace: int) -> Iterator[tuple[Expr, Expr]]:
    """(an axis, the head along it), in groups whose products fit the workspace."""
    heads = grid.size(step.head.extent)
    each = 4 * math.prod(grid.shape((*step.batch, *step.rows, step.key)))
    group = max(workspace // each, 1) if isinstance(each, int) else heads
    for first in range(0, heads, group):
        axis = var(step.head.attr, const(min(group, heads - first)))
        yield axis, algebra.add(axis, first)


def _indexer(step: spec.Indexer, grid: Grid, workspace: int) -> None:
    if grid.is_empty([step.key]):
        return
    rows = grid.over(*step.batch, *step.rows).only(step.valid)
    keys = attention.live_keys(step, rows, step.key)
    pool, join = (torch.sum, torch.add) if step.pool == "sum" else (torch.amax, torch.maximum)
    total = None
    for axis, head in _head_groups(step, grid, workspace):
        group, heads = forms.substituted(step, {step.head: head}), keys.over(axis)
        heads = heads.given(attention.dots(group, heads.over))
        part = pool(heads.spread(heads(group.term), axis), -1)
        total = part if total is None else join(total, part)
    assert total is not None
    logit = keys.given({spec.HEAD_SUM: total})(step.logit)
    logit = keys.spread(torch.where(keys.used, logit, keys(step.fill)), step.key)
    if step.rank is None:
        rows.over(step.key).given({spec.LOGIT: logit}).write(step.outputs)
    else:
        best, column = logit.topk(grid.size(step.rank.extent))
        rows.over(step.rank).given({spec.LOGIT: best, spec.COLUMN: column}).write(step.outputs)
