"""The reference's grid, with no branch on the values of tensors.

Gaudi's bridge runs some spellings outside its graph, so none is used here: `aten.index`, a permute
of int64, and a NaN or a bool as a scalar argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged.ir.expr import BOOL, INT, ZERO, Expr, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store
from compile_paged.lowering.aten import rows
from compile_paged.lowering.aten.memory import Memory, movable, retyped
from compile_paged.lowering.reference import grid as reference


def _arranged(x: Tensor, have: Sequence[Expr], want: Sequence[Expr]) -> Tensor:
    order = [have.index(v) for v in want]
    return x if order == sorted(order) else x.permute(order)


class Grid(reference.Grid):
    """Moves whole rows of a buffer, and reports a bad index through `memory`."""

    def __init__(self, memory: Memory, sizes: Sequence[int]) -> None:
        super().__init__((), sizes, memory.device)
        self.memory = memory

    def _constant(self, value: float, dtype: torch.dtype) -> Tensor:
        if dtype == BOOL:
            return self._constant(int(value), INT) != 0
        if isinstance(value, float) and math.isnan(value):
            return self._constant(0.0, dtype) / self._constant(0.0, dtype)
        return super()._constant(value, dtype)

    def _checked(self, value: Tensor, size: Tensor, wraps: bool) -> Tensor:
        if wraps:
            value = torch.where(value < 0, value + size, value)
        bad = (((value < 0) | (value >= size)) & self.used).any()
        memory = self.memory
        memory.sound = ~bad if memory.sound is None else memory.sound & ~bad
        if memory.checks:  # adds 0, or fails as the user's own subscript would have
            zero = torch.zeros(1, dtype=INT, device=self.device)
            value = value + zero.index_select(0, bad.long().view(1)).view(())
        return torch.minimum(value, size - 1).clamp(min=0)

    def _split(
        self, address: Expr, axes: Sequence[Expr], length: int, dtype: torch.dtype
    ) -> rows.Rows:
        def tiles(width: Expr) -> bool:
            return statically_known_true(length % self.size(width) == 0)

        layout = rows.split(address, axes, tiles)
        permutes = self.axes[len(self.axes) - len(layout.inner) :] != layout.inner
        return rows.split(address, (), tiles) if permutes and dtype == INT else layout

    def _columns(self, layout: rows.Rows) -> Tensor:
        inner = Grid(self.memory, self.sizes).over(*layout.inner)
        return inner.spread(inner(layout.column), *layout.inner).reshape(-1)

    def _load(self, load: Expr, dtype: torch.dtype) -> Tensor:
        """Where possible, only what was gathered is reinterpreted."""
        source = self.memory[load.args[0].attr]
        if statically_known_true(source.numel() * source.itemsize < dtype.itemsize):
            return self._constant(0, INT).to(dtype)
        ratio = dtype.itemsize // source.itemsize
        source = retyped(source, dtype) if ratio == 0 else source
        ratio = max(ratio, 1)
        length = source.numel() // ratio
        if ratio > 1:
            source = source[: length * ratio]
        layout = self._split(load.args[1], self.axes, length, dtype)
        width = self.size(layout.width)
        table = source.view(length // width, width * ratio)
        outer = [v for v in self.axes if v not in layout.inner]
        shape = [1] * len(outer)
        if layout.row is not ZERO or not statically_known_true(length == width):
            row = self.aligned(self(layout.row))
            shape = [row.shape[self.axes.index(v)] for v in outer]
            table = table.index_select(0, row.reshape(-1).clamp(0, length // width - 1))
        table = retyped(table, dtype)
        if not layout.dense:
            table = table.index_select(1, self._columns(layout))
        found = table.view(shape + self.shape(layout.inner))
        return _arranged(found, [*outer, *layout.inner], self.axes)

    def prepare(self, store: Store) -> Callable[[], None]:
        """Read all that the store needs now; the result makes the write."""
        if self.is_empty(store.columns):
            return lambda: None
        grid = self.over(*(c for c in store.columns if c not in self.axes))
        own = self.memory[store.buffer.attr].dtype
        bits = movable(own if own.itemsize == store.dtype.itemsize else store.dtype)
        if store.value.op == Op.LOAD and store.value.dtype == store.dtype:
            value = grid._load(store.value, bits)
        else:
            value = retyped(grid(store.value).to(store.dtype), bits)
        length = self.memory[store.buffer.attr].numel() * own.itemsize // bits.itemsize
        free = grid.axes if self._used is None else store.columns
        layout = grid._split(store.address, free, length, bits)
        outer = [v for v in grid.axes if v not in layout.inner]
        count, width = math.prod(grid.shape(outer)), grid.size(layout.width)
        value = _arranged(grid.spread(value, *grid.axes), grid.axes, [*outer, *layout.inner])
        value = value.reshape(count, math.prod(grid.shape(layout.inner)))
        row = grid.spread(grid(layout.row), *outer).reshape(count).clamp(0, length // width - 1)
        conditions = []
        if self._used is not None:
            # A point that is not used repeats the write of one that is. No row is spare.
            used = grid.spread(grid.used, *outer).reshape(count)
            points = torch.arange(count, device=self.device)
            points = torch.where(used, points, torch.where(used, points, 0).amax())
            row, value = row.index_select(0, points), value.index_select(0, points)
            conditions.append(used.any())

        def commit() -> None:
            if statically_known_true(length == 0):
                return
            table = retyped(self.memory[store.buffer.attr], bits).view(length // width, width)
            if find(Op.INDEX, store.address) and self.memory.sound is not None:
                conditions.append(self.memory.sound)
            new = value.contiguous()
            if conditions or not layout.dense:
                old = table.index_select(0, row)
                new = new if layout.dense else old.index_copy(1, grid._columns(layout), new)
                for condition in conditions:
                    new = torch.where(condition, new, old)
            if statically_known_true(count == 1) and statically_known_true(length == width):
                table.copy_(new)
            else:
                table.index_copy_(0, row, new)

        return commit
