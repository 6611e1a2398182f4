"""Each kind of step, written as its spec defines it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from compile_paged.ir import algebra, spec
from compile_paged.ir.expr import ONE, Expr, const, var
from compile_paged.lowering import forms
from compile_paged.lowering.reference import attention
from compile_paged.lowering.reference.attention import G
from compile_paged.lowering.reference.grid import Grid


def run(
    step: spec.Step, grid: G, workspace: int, attend: Callable[[spec.Attention, G], None]
) -> None:
    if isinstance(step, spec.Scatter):
        _scatter(step, grid)
    elif isinstance(step, spec.Expand):
        _expand(step, grid)
    elif grid.is_empty((*step.batch, *step.rows)):
        return
    elif isinstance(step, spec.Attention):
        if grid.is_empty([step.key]):  # one key, which is not live
            step = spec.substituted(step, {step.key: var(step.key.attr, ONE)})
        attend(step, grid)
    else:
        _indexer(forms.as_indexer(step) if isinstance(step, spec.Matmul) else step, grid, workspace)


def _scatter(step: spec.Scatter, grid: Grid) -> None:
    for nests in forms.turns(step, grid.size):
        grids = ((grid.over(*n.rows).only(n.valid), n) for n in nests if not grid.is_empty(n.rows))
        for commit in [rows.prepare(store) for rows, nest in grids for store in nest.stores]:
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
    rows = attention.valid_rows(step, grid)
    keys = attention.live_keys(step, rows, step.key)
    pool, join = (torch.sum, torch.add) if step.pool == "sum" else (torch.amax, torch.maximum)
    total = None
    for axis, head in _head_groups(step, grid, workspace):
        group, heads = spec.substituted(step, {step.head: head}), keys.over(axis)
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
