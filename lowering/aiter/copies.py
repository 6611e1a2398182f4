"""Cache writes and swaps: stores that move whole rows unchanged."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, INT, ONE, TRUE, ZERO, Expr, const, find
from compile_paged.ir.operations import Op
from compile_paged.lowering.aiter import library
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    Staged,
    View,
    count_of,
    nest,
    position,
    require,
    static_part,
)
from compile_paged.lowering.aten.rows import dense_order

# AITER's copies dispatch on these types, and move their bits unchanged.
_CARRIERS = {1: torch.uint8, 2: torch.float16, 4: torch.float32}


@dataclass(frozen=True)
class Run:
    """`width` adjacent elements of a buffer, from `offset + moving`."""

    buffer: Expr
    dtype: torch.dtype
    width: Expr
    offset: Expr
    moving: Expr

    def slot(self, pitch: Expr) -> Expr:
        return count_of(self.moving, pitch, "its caches keep each token's row evenly spaced")

    def rows(self, pitch: Expr, count: Expr | None = None) -> View:
        return View(self.buffer, self.dtype, self.offset, (count, self.width), (pitch, ONE))

    def matrix(self, rows: tuple[Expr, ...]) -> View:
        """The runs of all `rows`, which must follow each other at one stride."""
        pitch = algebra.coefficient(self.moving, rows[-1])[0] if rows else self.width
        is_even = pitch.static and algebra.mul(position(rows), pitch) is self.moving
        require(is_even, "the new rows are not a strided matrix")
        return self.rows(pitch, scalar.count(rows))


def run_of(buffer: Expr, dtype: torch.dtype, address: Expr, columns: tuple[Expr, ...]) -> Run:
    """`columns` are in memory order."""
    rest = algebra.sub(address, position(columns))
    require(not rest.free & {*columns}, "its caches keep each token's row whole")
    require(buffer.op == Op.BUFFER, "it takes one cache to a call")
    return Run(buffer, dtype, scalar.count(columns), *static_part(rest))


def ends(store: spec.Store) -> tuple[Run, Run]:
    """Where the store writes, and where it reads."""
    value = store.value
    require(value.op == Op.LOAD and value.dtype == store.dtype, "it cannot compute what it stores")
    require(store.dtype.itemsize in _CARRIERS, "it does not move 8-byte elements")
    order = dense_order(algebra.partition(store.address, store.columns)[0], store.columns)
    require(order is not None, "its caches keep each token's row whole")
    carrier = _CARRIERS[store.dtype.itemsize]
    return (
        run_of(store.buffer, carrier, store.address, order or ()),
        run_of(value.args[0], carrier, value.args[1], order or ()),
    )


def stage_slots(plan: Plan, rows: tuple[Expr, ...], slot: Expr, valid: Expr) -> Staged:
    """A user's negative slot has wrapped by now, so -1 marks only the rows to skip."""
    slots = plan.array(INT, scalar.count(rows))
    plan.scatter(*slots.either(rows, [position(rows)], valid, slot, const(-1)))
    return slots


def write(plan: Plan, part: spec.Nest) -> None:
    require(len(part.stores) == 2, "it writes K with V, or a latent with its RoPE part")
    (first, one), (second, other) = pairs = [ends(store) for store in part.stores]
    require(first.dtype == second.dtype != torch.uint8, "it writes two caches of one float type")
    require(first.moving is second.moving, "its two caches take the same slots")
    if algebra.add(second.offset, second.width) is first.offset:
        (second, other), (first, one) = pairs
    sources, unit = (one.matrix(part.rows), other.matrix(part.rows)), plan.array(FLOAT, 1)
    plan.scatter(nest((), unit.store([ZERO], scalar.F1)))
    if first.buffer is second.buffer and algebra.add(first.offset, first.width) is second.offset:
        concatenate = library.op("concat_and_cache_mla")
        pitch = algebra.add(first.width, second.width)
        # One thread moves eight elements of RoPE, and there are only those that the latent needs.
        require(
            algebra.at_most(second.width, algebra.minimum(first.width, 1024)),
            "it would drop the end of a RoPE part that is wider than the latent",
        )
        slots = stage_slots(plan, part.rows, first.slot(pitch), part.valid)
        cache = dataclasses.replace(first, width=pitch).rows(pitch)

        @plan.call("concat_and_cache_mla")
        def _(frame: Frame) -> None:
            latent, rope = (frame[x] for x in sources)
            concatenate(latent, rope, frame[cache][:, None], frame[slots], "auto", frame[unit])

        return
    require(first.width is second.width, "keys and values have different head sizes")
    store = library.op("reshape_and_cache_flash")
    slots = stage_slots(plan, part.rows, first.slot(first.width), part.valid)

    @plan.call("reshape_and_cache_flash")
    def _(frame: Frame) -> None:
        new = (frame[x][:, None] for x in sources)
        caches = (frame[x.rows(x.width)][:, None, None] for x in (first, second))
        store(*new, *caches, frame[slots], "auto", frame[unit], frame[unit])


def moves_blocks(step: spec.Scatter) -> bool:
    """Whether rows go from looked-up places to looked-up places."""
    stores = [store for part in step.nests for store in part.stores]
    return all(
        s.value.op == Op.LOAD and find(Op.LOAD, s.address) and find(Op.LOAD, s.value.args[1])
        for s in stores
    )


def move_blocks(plan: Plan, parts: list[spec.Nest]) -> None:
    """It takes its pairs on the host, so under a CUDA graph our own kernel runs instead."""
    require(
        all(p.valid is TRUE and p.sequence is None for p in parts), "it copies all pairs at once"
    )
    require(len({p.rows for p in parts}) == 1, "it takes one list of pairs")
    rows, pairs = parts[0].rows, [ends(store) for part in parts for store in part.stores]
    written = {new.buffer for new, _ in pairs}
    require(
        not any(old.buffer in written for _, old in pairs),
        "its `copy_blocks` cannot be called: the schema takes tensors, and the C++ behind it lists",
    )
    mappings = {(old.slot(new.width), new.slot(new.width)) for new, old in pairs}
    require(len(mappings) == 1, "it takes one list of pairs, for caches with no gaps")
    swap, mapping = library.op("swap_blocks"), plan.array(INT, scalar.count(rows), 2)
    source, target = mappings.pop()
    pair = position(rows)
    plan.scatter(
        nest(rows, mapping.store([pair, ZERO], source), mapping.store([pair, ONE], target))
    )

    @plan.call("swap_blocks")
    def _(frame: Frame) -> bool:
        if frame[mapping].is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        listed = frame[mapping].cpu()
        for new, old in pairs:
            swap(frame[old.rows(old.width)], frame[new.rows(new.width)], listed)
        return True
