"""Each kind of step, written as its spec defines it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from compile_paged.ir import spec
from compile_paged.ir.expr import Expr
from compile_paged.lowering.reference.grid import Grid


def run(step: spec.Step, grid: Grid) -> None:
    if isinstance(step, spec.Scatter):
        _scatter(step, grid)
    elif isinstance(step, spec.Expand):
        _expand(step, grid)
    else:
        grid = grid.over(*step.batch, *step.rows)
        grid = grid.only(grid(step.valid))
        if any(grid.extent(v) == 0 for v in grid.axes) or not grid.used.any():
            return
        if step.runs:
            grid = grid.given({spec.RUN_VALUE: grid(step.runs.value)})
        if isinstance(step, spec.Attention):
            _attention(step, grid)
        else:
            _indexer(step, grid)


def _write(grid: Grid, stores: Iterable[spec.Store]) -> None:
    for commit in [grid.prepare(store) for store in stores]:
        commit()


def _contract(a: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """Sum `a * b` over one axis without holding the product."""
    rank = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (rank - x.ndim)].movedim(axis, -1) for x in (a, b))
    return torch.einsum("...i,...i->...", a, b)


def _dot(grid: Grid, axis: Expr, a: Expr, b: Expr) -> Tensor:
    inner = grid.over(axis)
    return _contract(inner.spread(inner(a)), inner.spread(inner(b)))


def _with_dots(step: spec.Tiled, grid: Grid) -> Grid:
    dots = {spec.dot_slot(i): _dot(grid, d.axis, d.q, d.k) for i, d in enumerate(step.dots)}
    return grid.given(dots)


def _live_keys(step: spec.Tiled, grid: Grid, span: range | None) -> Grid:
    keys = grid.over(step.key, span=span)
    keys = keys.only((grid(step.lo) <= keys(step.key)) & (keys(step.key) < grid(step.hi)))
    return keys.only(keys(step.live))


def _attention(step: spec.Attention, grid: Grid) -> None:
    first, last = (grid(x).masked_fill(~grid.used, 0) for x in (step.lo, step.hi))
    start = int(first.min())
    keys = _with_dots(step, _live_keys(step, grid, range(start, max(int(last.max()), start + 1))))
    live = keys.used
    score = torch.where(live, keys(step.score), -torch.inf)
    peak = score.masked_fill(score.isnan(), -torch.inf).amax(0)
    p = torch.where(score == -torch.inf, 0.0, (score - peak).exp())
    slots = {spec.PEAK: peak}
    for i, weight in enumerate(step.sums):
        slots[spec.sum_slot(i)] = torch.where(live, p * keys(weight), 0.0).sum(0)
    commits = []
    if step.feature is not None and step.value is not None:
        features = keys.over(step.feature)
        shared = live[(None,) * (len(keys.axes) - live.ndim)]
        for row in step.rows:
            if step.runs is None or row is not step.runs.token:
                shared = shared.any(-1 - keys.axes.index(row), keepdim=True)
        value = features.spread(torch.where(shared, features(step.value), 0.0))
        mixed = _contract(torch.where(live, p * keys(step.weight), 0.0), value, axis=1)
        result = grid.over(step.feature).given(slots | {spec.MIXED: mixed})
        commits = [result.prepare(store) for store in step.outputs if store.columns]
    _write(grid.given(slots), (store for store in step.outputs if not store.columns))
    for commit in commits:
        commit()


def _indexer(step: spec.Indexer, grid: Grid) -> None:
    keys = _live_keys(step, grid, None)
    start, pool = (0.0, torch.add) if step.pool == "sum" else (-torch.inf, torch.maximum)
    total = torch.full((), start, device=grid.device)
    for head in range(grid.extent(step.head)):
        one = _with_dots(step, keys.given({step.head: torch.tensor(head, device=grid.device)}))
        total = pool(total, one(step.term))
    live_logit = keys.given({spec.HEAD_SUM: total})(step.logit)
    logit = torch.where(keys.used, live_logit, keys(step.fill))
    if step.rank is None:
        _write(grid.over(step.key).given({spec.LOGIT: logit}), step.outputs)
    else:
        best, column = logit.topk(grid.extent(step.rank), dim=0)
        _write(grid.over(step.rank).given({spec.LOGIT: best, spec.COLUMN: column}), step.outputs)


def _scatter(step: spec.Scatter, grid: Grid) -> None:
    commits: list[Any] = []
    for nest in step.nests:
        if any(grid.extent(v) == 0 for v in nest.rows):
            continue
        rows = grid.over(*(v for v in nest.rows if v is not nest.sequence))
        if nest.sequence is None:
            commits += map(rows.only(rows(nest.valid)).prepare, nest.stores)
            continue
        for i in range(grid.extent(nest.sequence)):
            one = rows.over(nest.sequence, span=range(i, i + 1))
            _write(one.only(one(nest.valid)), nest.stores)
    for commit in commits:
        commit()


def _expand(step: spec.Expand, grid: Grid) -> None:
    rows = grid.over(*step.rows)
    for product in step.products:
        columns = rows.over(*product.store.columns)
        projected = _dot(columns, step.axis, step.row, product.weight)
        _write(columns.given({spec.dot_slot(0): projected}), [product.store])
    _write(rows, step.copies)
