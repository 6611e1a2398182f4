"""Expressions evaluated over whole index spaces, with one tensor axis for each variable."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged.ir import scalar
from compile_paged.ir.expr import BITS, BOOL, FLOAT, INT, Expr
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store

_POINTWISE = {op: op.definition.meaning for op in Op if op.definition.meaning}


def _compute_type(dtype: torch.dtype) -> torch.dtype:
    return FLOAT if dtype.is_floating_point else BOOL if dtype == BOOL else INT


def memory(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """All that `tensor` spans from its data pointer, as a flat tensor of `dtype`."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    raw = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
    return raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)


class Grid:
    """A new axis goes last. A value has a dimension for every axis, or else none."""

    def __init__(self, buffers: Sequence[Tensor], sizes: Sequence[int], device: torch.device):
        self._buffers, self.sizes, self.device = buffers, sizes, device
        self.axes: tuple[Expr, ...] = ()
        self._lengths: dict[Expr, int] = {}
        self._values: dict[Expr, Tensor] = {}
        self._used: Tensor | None = None

    def size(self, e: Expr) -> int:
        return scalar.evaluate(e, self.sizes)

    def shape(self, variables: Sequence[Expr]) -> list[int]:
        return [self.size(v.extent) for v in variables]

    def is_empty(self, variables: Sequence[Expr]) -> bool:
        return any(statically_known_true(n == 0) for n in self.shape(variables))

    def given(self, values: dict[Expr, Tensor]) -> Self:
        child = copy.copy(self)
        child._values = self._values | values
        return child

    def over(self, *variables: Expr, span: range | None = None) -> Self:
        """`span` is a part of the variables' extents."""
        child = self.given({})
        for v, extent in zip(variables, self.shape(variables), strict=True):
            start, length = (0, extent) if span is None else (span.start, len(span))
            child._values = {e: x for e, x in child._values.items() if v not in e.free}
            points = torch.arange(start, start + length, device=self.device)
            child._values[v] = points.view(*[1] * len(child.axes), length)
            child.axes, child._lengths = (*child.axes, v), child._lengths | {v: length}
        return child

    def only(self, condition: Expr | Tensor) -> Self:
        """Narrow the points at which a bad index is an error and a store takes effect."""
        if isinstance(condition, Expr):
            if not scalar.conjuncts(condition):
                return self
            condition = self(condition)
        child = self.given({})
        child._used = condition if self._used is None else self.used & self.aligned(condition)
        return child

    @property
    def used(self) -> Tensor:
        return self.aligned(self._constant(True, BOOL) if self._used is None else self._used)

    def aligned(self, x: Tensor) -> Tensor:
        """A value of an enclosing grid, with a dimension for each of this one's axes."""
        return x[(..., *[None] * (len(self.axes) - x.ndim))] if x.ndim < len(self.axes) else x

    def spread(self, x: Tensor, *variables: Expr) -> Tensor:
        """`x` at full length along `variables`."""
        lengths = [self._lengths[v] if v in variables else -1 for v in self.axes]
        return self.aligned(x).expand(lengths)

    def contract(self, a: Tensor, b: Tensor, axis: Expr) -> Tensor:
        """The sum of `a * b` along `axis`, as a matrix product."""
        labels = list(range(len(self.axes)))
        kept = [i for i in labels if self.axes[i] is not axis]
        return torch.einsum(self.spread(a, axis), labels, self.spread(b, axis), labels, kept)

    def __call__(self, e: Expr) -> Tensor:
        x = self._values[e] if e in self._values else self._evaluate(e)
        self._values[e] = x = self.aligned(x) if x.ndim else x
        return x

    def _constant(self, value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)

    def _evaluate(self, e: Expr) -> Tensor:
        if e.op in (Op.CONST, Op.SIZE):
            return self._constant(self.size(e), e.dtype)
        if e.op == Op.LOAD:
            return self._load(e, e.dtype).to(_compute_type(e.dtype))
        if e.op == Op.REDUCE:
            inner = self.over(e.args[0])
            body = inner.spread(inner(e.args[1]), e.args[0])
            return body.amax(-1) if e.attr == "max" else body.amin(-1)
        args = [self(a) for a in e.args]
        if e.op == Op.SUM:
            terms = (x if c == 1 else x * c for x, c in zip(args, e.attr[0], strict=True))
            total = functools.reduce(operator.add, terms)
            return total + e.attr[1] if e.attr[1] else total
        if e.op == Op.PICK:
            return torch.stack(args[1:]).index_select(0, args[0].flatten()).view(args[0].shape)
        if e.op == Op.INDEX:
            return self._checked(args[0], args[1], wraps=e.attr)
        if e.op in (Op.CAST, Op.BITCAST):
            narrow = args[0].to(e.attr).view(e.dtype) if e.attr else args[0].to(e.dtype)
            return narrow.to(_compute_type(e.dtype))
        return _POINTWISE[e.op](*args)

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
            return [(self._buffers[source.attr], None)]
        member = self(source.args[0])
        return [(self._buffers[b.attr], member == i) for i, b in enumerate(source.args[1:])]

    def _load(self, load: Expr, dtype: torch.dtype) -> Tensor:
        """The load's bits, as `dtype`."""
        source, offset, bits = load.args[0], self(load.args[1]), BITS[dtype.itemsize]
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

    def write(self, stores: Iterable[Store]) -> None:
        for commit in [self.prepare(store) for store in stores]:
            commit()
