"""Attention as two matrix products around a masked softmax, in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import Expr
from compile_paged.ir.operations import Op
from compile_paged.lowering.reference.grid import Grid

Slots = dict[Expr, Tensor]
G = TypeVar("G", bound=Grid)


def valid_rows(step: spec.Tiled, grid: Grid) -> Grid:
    rows = grid.over(*step.batch, *step.rows).only(step.valid)
    return rows.given({spec.RUN_VALUE: rows(step.runs.value)}) if step.runs else rows


def live_keys(step: spec.Tiled, rows: G, axis: Expr, span: range | None = None) -> G:
    """`axis` is the key, or the part of it that `rows` does not give."""
    keys = rows.over(axis, span=span)
    inside = (scalar.compare(Op.LE, step.lo, step.key), scalar.compare(Op.LT, step.key, step.hi))
    return keys.only(scalar.all_of(*inside)).only(step.live)


def dots(step: spec.Tiled, along: Callable[[Expr], Grid]) -> Slots:
    """`along` adds a dot's axis to the grid of keys."""
    grids = [along(dot.axis) for dot in step.dots]
    return {
        spec.dot_slot(i): grid.contract(grid(dot.q), grid(dot.k), dot.axis)
        for i, (dot, grid) in enumerate(zip(step.dots, grids, strict=True))
    }


def blanked(step: spec.Tiled, grid: Grid, e: Expr) -> Tensor:
    """`e`, but 0 at keys that no row attends to: 0 times their garbage could be NaN."""
    shared = grid.used
    for row in step.rows:
        if step.runs is None or row is not step.runs.token:
            shared = shared.any(grid.axes.index(row), keepdim=True)
    return torch.where(shared, grid(e), 0.0)


def statistics(step: spec.Attention, rows: Grid, axis: Expr, span: range | None = None) -> Slots:
    """The slots of `spec.Attention`, over the keys along `axis`."""
    keys = live_keys(step, rows, axis, span)
    along = functools.cache(keys.over)  # in MLA, keys and values then share a gather
    keys = keys.given(dots(step, along))
    live = keys.used
    score = keys.spread(torch.where(live, keys(step.score), -torch.inf), axis)
    peak = torch.where(score != score, -torch.inf, score).amax(-1)
    p = torch.where(score == -torch.inf, 0.0, (score - peak[..., None]).exp())

    def weighted(weight: Expr) -> Tensor:
        return p if weight is scalar.F1 else torch.where(live, p * keys(weight), 0.0)

    slots = {spec.sum_slot(i): weighted(w).sum(-1) for i, w in enumerate(step.sums)}
    if step.feature is not None and step.value is not None:
        grid = along(step.feature)
        value = grid.spread(blanked(step, grid, step.value), step.feature)
        slots[spec.MIXED] = grid.contract(weighted(step.weight), value, axis)
    return slots | {spec.PEAK: peak}


def finish(step: spec.Attention, rows: Grid, slots: Slots) -> None:
    for store in step.outputs:
        rows.over(*store.columns).given(slots).write([store])


def dense(step: spec.Attention, grid: Grid) -> None:
    """Every row against the full width of its keys."""
    rows = valid_rows(step, grid)
    finish(step, rows, statistics(step, rows, step.key))


def narrowed(step: spec.Attention, grid: Grid) -> None:
    """Only the keys that some row's bounds include, which takes a look at the data."""
    rows = valid_rows(step, grid)
    if rows.used.any():
        lo, hi = (torch.where(rows.used, rows(x), 0) for x in (step.lo, step.hi))
        first = min(int(lo.min()), grid.size(step.key.extent) - 1)
        span = range(first, max(int(hi.max()), first + 1))
        finish(step, rows, statistics(step, rows, step.key, span))
