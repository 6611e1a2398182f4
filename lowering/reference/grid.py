"""Expressions evaluated over whole index spaces, with one tensor axis for each variable."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compile_paged.ir import scalar
from compile_paged.ir.expr import BITS, BOOL, FLOAT, INT, Expr
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store

POINTWISE = {op: op.definition.meaning for op in Op if op.definition.meaning}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return FLOAT if dtype.is_floating_point else BOOL if dtype == BOOL else INT


def memory(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """All that `tensor` spans from its data pointer, as a flat tensor of `dtype`."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    raw = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
    return raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)


class Grid:
    """A new axis goes in front, so values from an enclosing grid broadcast against it."""

    def __init__(self, buffers: Sequence[Tensor], sizes: Sequence[int], device: torch.device):
        self.buffers, self.sizes, self.device = buffers, sizes, device
        self.axes: tuple[Expr, ...] = ()  # innermost first
        self.values: dict[Expr, Tensor] = {}
        self.used = torch.ones((), dtype=BOOL, device=device)

    def _child(self) -> Grid:
        child = copy.copy(self)
        child.values = dict(self.values)
        return child

    def extent(self, variable: Expr) -> int:
        return scalar.evaluate(variable.extent, self.sizes)

    def over(self, *variables: Expr, span: range | None = None) -> Grid:
        child = self._child()
        for v in variables:
            start, stop = (0, self.extent(v)) if span is None else (span.start, span.stop)
            child.values = {e: x for e, x in child.values.items() if v not in e.free}
            points = torch.arange(start, stop, device=self.device)
            child.values[v] = points.view(-1, *[1] * len(child.axes))
            child.axes = (*child.axes, v)
        return child

    def given(self, slots: dict[Expr, Tensor]) -> Grid:
        child = self._child()
        child.values.update(slots)
        return child

    def only(self, condition: Tensor) -> Grid:
        """Narrow the points at which a bad index is an error and a store takes effect."""
        child = self._child()
        child.used = self.used & condition
        return child

    def spread(self, x: Tensor) -> Tensor:
        """`x` with its leading axis at the full length of the newest variable."""
        return torch.broadcast_tensors(x, self.values[self.axes[-1]])[0]

    def __call__(self, e: Expr) -> Tensor:
        if e not in self.values:
            self.values[e] = self._evaluate(e)
        return self.values[e]

    def _evaluate(self, e: Expr) -> Tensor:
        if e.op in (Op.CONST, Op.SIZE):
            value = scalar.evaluate(e, self.sizes)
            return torch.full((), value, dtype=e.dtype, device=self.device)
        if e.op == Op.LOAD:
            return self._load(e.args[0], self(e.args[1]), e.dtype).to(compute_type(e.dtype))
        if e.op == Op.REDUCE:
            inner = self.over(e.args[0])
            body = inner.spread(inner(e.args[1]))
            return body.amax(0) if e.attr == "max" else body.amin(0)
        args = [self(a) for a in e.args]
        if e.op == Op.SUM:
            return sum(map(operator.mul, args, e.attr[0]), e.attr[1])  # type: ignore[no-any-return]
        if e.op == Op.PICK:
            return torch.stack(args[1:])[args[0]]
        if e.op == Op.INDEX:
            return self._checked(args[0], args[1], e.attr)
        if e.op == Op.CAST:
            return args[0].to(e.dtype).to(compute_type(e.dtype))
        if e.op == Op.BITCAST:
            return args[0].to(e.attr).view(e.dtype).to(compute_type(e.dtype))
        return POINTWISE[e.op](*args)

    def _checked(self, value: Tensor, size: Tensor, wraps: bool) -> Tensor:
        wrapped = torch.where(value < 0, value + size, value) if wraps else value
        outside = (wrapped < 0) | (wrapped >= size)
        if (bad := outside & self.used).any():
            first = value.expand(bad.shape)[bad][0]
            raise IndexError(f"index {first} is out of bounds for a dimension of size {size}")
        return wrapped.masked_fill(outside, 0)

    def _options(self, source: Expr) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor that `source` may stand for, and where it does."""
        if source.op == Op.BUFFER:
            return [(self.buffers[source.attr], None)]
        member = self(source.args[0])
        return [(self.buffers[b.attr], member == i) for i, b in enumerate(source.args[1:])]

    def _load(self, source: Expr, offset: Tensor, dtype: torch.dtype) -> Tensor:
        bits = BITS[dtype.itemsize]
        found = torch.zeros_like(offset, dtype=bits)
        for tensor, chosen in self._options(source):
            if len(flat := memory(tensor, bits)):
                part = torch.take(flat, offset.clamp(0, len(flat) - 1))
                found = part if chosen is None else torch.where(chosen, part, found)
        return found.view(dtype)

    def prepare(self, store: Store) -> Callable[[], None]:
        """Read all that the store needs now; the result makes the write."""
        grid = self.over(*(c for c in store.columns if c not in self.axes))
        bits = BITS[store.dtype.itemsize]
        value = grid(store.value).to(store.dtype).view(bits)
        writes = []
        for tensor, chosen in grid._options(store.buffer):
            used = grid.used if chosen is None else grid.used & chosen
            address, what, mask = torch.broadcast_tensors(grid(store.address), value, used)
            writes.append((memory(tensor, bits), address[mask], what[mask]))

        def commit() -> None:
            for flat, where, what in writes:
                flat[where] = what

        return commit
