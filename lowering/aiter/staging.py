"""Plans: calls to AITER, between steps of our own that stage arguments and check results.

Staging resolves and checks the user's indices, so AITER sees only ones that are in range. Where its
kernel can differ from the spec on some data, a last step recomputes just the rows concerned.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compile_paged import lowering
from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, buffer, find, load, size
from compile_paged.ir.formula import describe
from compile_paged.ir.operations import Op
from compile_paged.lowering.reference.grid import memory

MAX_OFFSET = 2**31 - 1  # AMD's buffer loads take 32-bit offsets, in bytes


class Unfit(Exception):
    """Why AITER cannot take a step."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unfit(reason)


def constant(e: Expr, what: str) -> int:
    require(e.op == Op.CONST, f"{what} is not a constant")
    return int(e.attr)


def is_power_of_two(n: int, least: int = 16) -> bool:
    return n >= least and n & (n - 1) == 0


def position(variables: Sequence[Expr]) -> Expr:
    return algebra.flatten(variables, [v.extent for v in variables])


def strides_of(address: Expr, variables: Sequence[Expr], what: str) -> tuple[list[Expr], Expr]:
    """The address's static stride along each variable, and what is left of it."""
    strides = []
    for v in variables:
        stride, address = algebra.coefficient(address, v)
        require(stride.static and v not in address.free, f"{what} is not evenly strided")
        strides.append(stride)
    return strides, address


def static_part(address: Expr) -> tuple[Expr, Expr]:
    """The terms that are known from the sizes, and the others."""
    terms = algebra.terms(address)
    fixed = algebra.from_terms({m: c for m, c in terms.items() if all(a.static for a in m)})
    return fixed, algebra.sub(address, fixed)


def count_of(moving: Expr, pitch: Expr, reason: str) -> Expr:
    """How many times `pitch` goes into an address. AITER takes a negative count for "skip"."""
    count = algebra.quotient(moving, pitch) or ONE
    require(algebra.mul(count, pitch) is moving, reason)
    require(algebra.nonnegative(count), "the cache is addressed backwards")
    return count


@dataclass(frozen=True)
class Staged:
    """A contiguous tensor that a plan allocates."""

    buffer: Expr
    shape: tuple[Expr, ...]

    def __getitem__(self, index: Expr | tuple[Expr, ...]) -> Expr:
        index = index if isinstance(index, tuple) else (index,)
        return load(self.buffer, algebra.flatten(index, self.shape), self.buffer.dtype)

    def store(self, index: Sequence[Expr], value: Expr, *columns: Expr) -> spec.Store:
        dtype, address = self.buffer.dtype, algebra.flatten(index, self.shape)
        return spec.Store(self.buffer, dtype, address, scalar.cast(value, dtype), columns)

    def either(
        self, rows: Sequence[Expr], index: Sequence[Expr], valid: Expr, value: Expr, other: Expr
    ) -> tuple[spec.Nest, spec.Nest]:
        """Unlike a `where`, this checks `value`'s indices only at the rows that are `valid`."""
        return (
            nest(rows, self.store(index, value), valid=valid),
            nest(rows, self.store(index, other), valid=scalar.negate(valid)),
        )


@dataclass(frozen=True)
class View:
    """A strided part of one of the op's buffers. A first extent of None is "as many as fit"."""

    buffer: Expr
    dtype: torch.dtype
    offset: Expr
    shape: tuple[Expr | None, ...]
    strides: tuple[Expr, ...]

    def __post_init__(self) -> None:
        is_forward = all(map(algebra.nonnegative, (self.offset, *self.strides)))
        require(is_forward, "an offset or a stride may be negative")


class Frame:
    """The values of one call."""

    def __init__(self, buffers: list[Tensor], sizes: tuple[int, ...]) -> None:
        self.buffers, self.sizes = buffers, sizes

    def size(self, e: Expr) -> int:
        return scalar.evaluate(e, self.sizes)

    def __getitem__(self, x: Staged | View) -> Tensor:
        if isinstance(x, Staged):
            return self.buffers[x.buffer.attr]
        contents = memory(self.buffers[x.buffer.attr], x.dtype)[self.size(x.offset) :]
        shape, strides = [self.size(n or ONE) for n in x.shape], [*map(self.size, x.strides)]
        if x.shape[0] is None:
            one = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            shape[0] = max((len(contents) - one) // max(strides[0], 1) + 1, 0)
        return contents.as_strided(shape, strides)


@dataclass(frozen=True)
class Call:
    """`run` gets the frame. If it returns False, our own kernel takes the whole step instead."""

    name: str
    run: Callable[[Frame], bool | None]


class Plan:
    """Built by adding to `phases`, which run in order."""

    def __init__(self, step: spec.Step) -> None:
        self.step = step
        self.phases: list[spec.Step | Call] = []
        self.needs: tuple[Expr, ...] = ()  # variables; with no point among them, nothing runs
        self._arrays: list[Staged] = []
        self._chunks: tuple[Expr, Expr, Expr] | None = None
        roots = list(spec.expressions(step))
        self._buffers = 1 + max(e.attr for e in find(Op.BUFFER, *roots))
        self._sizes = 1 + max((e.attr[0] for e in find(Op.SIZE, *roots)), default=-1)

    def array(self, dtype: torch.dtype, *shape: Expr | int) -> Staged:
        name = buffer(self._buffers + len(self._arrays), dtype)
        self._arrays.append(Staged(name, tuple(map(algebra.lift, shape))))
        return self._arrays[-1]

    def scatter(self, *nests: spec.Nest) -> None:
        """The nests join the launch before them, if neither reads what the other writes."""
        nests = tuple(n for n in nests if n.valid is not FALSE)
        last = self.phases[-1] if self.phases else None
        if isinstance(last, spec.Scatter) and not _meet(last.nests, nests):
            self.phases[-1] = spec.Scatter(last.nests + nests)
        else:
            self.phases.append(spec.Scatter(nests))

    def call(self, name: str) -> Callable[[Callable[[Frame], bool | None]], None]:
        return lambda run: self.phases.append(Call(name, run))

    def in_chunks(self, groups: Expr, rows: Expr, row_bytes: Expr) -> tuple[Expr, Expr]:
        """Run all phases for as many of a group's `rows` at a time as fit the workspace.

        Gives the number of the first, counted through all groups, and how many there are.
        """
        self._chunks = groups, rows, row_bytes
        return size(self._sizes), size(self._sizes + 1, 1)

    def source(self) -> str:
        texts = (
            f"aiter.{p.name}(...)" if isinstance(p, Call) else describe(p) for p in self.phases
        )
        return "\n\n".join(texts)

    def _rounds(self, sizes: tuple[int, ...], workspace: int) -> Iterator[tuple[int, ...]]:
        if self._chunks is None:
            yield sizes
            return
        groups, rows, row_bytes = (scalar.evaluate(e, sizes) for e in self._chunks)
        most = max(min(workspace, MAX_OFFSET) // row_bytes, 1)
        for group, first in itertools.product(range(groups), range(0, rows, most)):
            yield (*sizes[: self._sizes], group * rows + first, min(most, rows - first))

    def build(self, device: torch.device, workspace: int) -> lowering.Kernel:
        def own(step: spec.Step) -> lowering.Kernel:
            name, _ = lowering.choose(step, "triton", device)
            return lowering.target(name).build(step, device, workspace)

        phases = [p if isinstance(p, Call) else own(p) for p in self.phases]
        whole = own(self.step)

        def allocate(array: Staged, sizes: tuple[int, ...]) -> Tensor:
            shape = [scalar.evaluate(n, sizes) for n in array.shape]
            return torch.empty(shape, dtype=array.buffer.dtype, device=device)

        def kernel(buffers: Sequence[Tensor], sizes: tuple[int, ...]) -> None:
            if not scalar.evaluate(scalar.count(self.needs), sizes):
                return whole(buffers, sizes)
            for values in self._rounds(sizes, workspace):
                arrays = (allocate(array, values) for array in self._arrays)
                frame = Frame([*buffers[: self._buffers], *arrays], values)
                for phase in phases:
                    if not isinstance(phase, Call):
                        phase(frame.buffers, values)
                    elif phase.run(frame) is False:
                        return whole(buffers, sizes)

        return kernel


def _meet(some: tuple[spec.Nest, ...], others: tuple[spec.Nest, ...]) -> bool:
    return any(
        store.buffer in find(Op.BUFFER, *spec.expressions(touching))
        for writing, touching in ((some, others), (others, some))
        for part in writing
        for store in part.stores
    )


def nest(rows: Sequence[Expr], *stores: spec.Store, valid: Expr = TRUE) -> spec.Nest:
    return spec.Nest(tuple(rows), stores, valid)


def is_set(flag: Expr) -> Expr:
    return scalar.compare(Op.NE, flag, ZERO)
