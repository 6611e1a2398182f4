"""The standard paged layout behind a spec's addresses: a strided cache, a table and lengths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import ONE, TRUE, ZERO, Expr, const, find, var, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import without_overflow
from compile_paged.lowering import forms
from compile_paged.lowering.aiter.staging import (
    Plan,
    Staged,
    View,
    count_of,
    is_power_of_two,
    nest,
    position,
    require,
    static_part,
    strides_of,
)


@dataclass(frozen=True)
class Paging:
    """The key as `size * block + offset`."""

    key: Expr
    size: int
    block: Expr
    offset: Expr

    @staticmethod
    def of(step: spec.Tiled, most: int | None = None) -> Paging:
        """Pages of more than `most` keys are taken in parts, as pages of that size."""
        size = forms.page_size(step) or 1
        require(size > 1, "the keys are not read in pages through a block table")
        require(is_power_of_two(size), f"pages must be a power of two from 16, not {size}")
        size = min(size, most or size)
        blocks = algebra.div(algebra.add(step.key.extent, size - 1), size)
        return Paging(step.key, size, var("block", blocks), var("offset", const(size)))

    def split(self, e: Expr) -> Expr:
        key = algebra.add(algebra.mul(self.block, self.size), self.offset)
        return scalar.substitute(e, {self.key: key})

    def overlaps(self, lo: Expr, hi: Expr) -> Expr:
        start = algebra.mul(self.block, self.size)
        end = algebra.add(start, self.size)
        return scalar.all_of(scalar.compare(Op.LT, start, hi), scalar.compare(Op.LT, lo, end))

    def cache(self, e: Expr, heads: Sequence[Expr], axis: Expr) -> tuple[View, Expr]:
        """`e` as a `[pages, page size, heads, features]` view, and its page number."""
        require(e.op == Op.LOAD and e.args[0].op == Op.BUFFER, "the cache needs converting first")
        (head,) = heads or [var("head", ONE)]
        axes = (self.offset, head, axis)
        strides, rest = strides_of(self.split(e.args[1]), axes, "a page of the cache")
        require(strides[-1] is ONE, "a head's features are not adjacent in the cache")
        offset, moving = static_part(rest)
        require(find(Op.LOAD, moving), "pages are not chosen by a table")
        strides.insert(0, algebra.common_stride([moving]))
        strides[2] = strides[2] if heads else axis.extent
        page = count_of(moving, strides[0], "pages are not evenly spaced")
        is_short = page.op != Op.SUM or algebra.at_most(axis.extent, strides[0])  # for int32
        require(is_short, "pages are not evenly spaced")
        shape = (None, *(v.extent for v in axes))
        return View(e.args[0], e.dtype, offset, shape, tuple(strides)), page


def _unclamped(e: Expr) -> Expr:
    def rule(x: Expr) -> Expr | None:
        moving = [a for a in x.args if not a.static]
        return _unclamped(moving[0]) if x.op in (Op.MIN, Op.MAX) and len(moving) == 1 else None

    return scalar.transform(rule)(e)


def window(step: spec.Tiled) -> int | None:
    """How many keys a row sees, if not all from the first. A guess, which each row then checks."""
    lo, hi = map(without_overflow, (step.lo, step.hi))
    if lo is ZERO:
        return None
    lo, hi = _unclamped(lo), _unclamped(hi)
    gaps = (algebra.sub(e, lo) for e in walk(hi) if e.is_int and e.op != Op.BUFFER)
    widths = [gap.attr for gap in gaps if gap.op == Op.CONST and gap.attr > 0]
    require(widths, "its masks are causal, or a causal window of constant width")
    return int(widths[-1])


@dataclass(frozen=True)
class Requests:
    """AITER's view of a batch: packed tokens, each request's last `count` of its `lengths`.

    `row` is a point's packed token. `is_standard` says whether its bounds are those AITER assumes.
    """

    starts: Staged
    lengths: Staged
    table: Staged
    tokens: Expr
    longest: Expr  # an upper bound on one request's tokens
    row: Expr
    is_standard: Expr


def stage_requests(
    plan: Plan, step: spec.Tiled, paging: Paging, page: Expr, token: Expr, width: int | None
) -> Requests:
    """Adds the phases that fill the three index tensors. `width` is the window's."""
    variables = [v for v in step.batch if v in page.free | step.lo.free | step.hi.free]
    if step.runs is None:
        count, request, own = scalar.count(variables), position(variables), position(variables)
        tokens, longest = algebra.mul(count, token.extent), token.extent
    else:
        own = step.runs.value
        is_linear = any(e.op == Op.SUM and token in e.args for e in walk(step.hi))
        require(own.op == Op.INDEX and is_linear, "packed tokens may not be in order of position")
        require(not variables, "its packed batches have one axis")
        count, tokens, longest = own.args[1], token.extent, algebra.maximum(token.extent, 2)
        variables = [request := var("request", count)]
    starts = plan.array(torch.int32, algebra.add(count, 1))
    edge = var("edge", starts.shape[0])
    if step.runs is None:
        plan.scatter(nest([edge], starts.store([edge], algebra.mul(edge, token.extent))))
        row, rows = algebra.add(algebra.mul(own, token.extent), token), token.extent
        first, last, after, is_placed = ZERO, algebra.sub(rows, 1), token.extent, TRUE
    else:
        later = scalar.where(scalar.compare(Op.GE, own, edge), token, tokens)
        plan.scatter(nest([edge], starts.store([edge], scalar.reduce("min", token, later))))
        row, after = token, starts[algebra.add(request, 1)]
        rows = algebra.sub(after, starts[request])
        first = algebra.minimum(starts[request], algebra.sub(tokens, 1))
        last = algebra.maximum(algebra.sub(after, 1), 0)
        is_placed = scalar.all_of(
            scalar.compare(Op.LE, starts[request], token), scalar.compare(Op.LT, token, after)
        )

    def at(e: Expr, point: Expr) -> Expr:
        return scalar.substitute(e, {token: point, spec.RUN_VALUE: request})

    # AITER needs a key for every token, and at least one. Other rows are found below and redone.
    length = algebra.add(algebra.maximum(at(step.hi, first), 1), algebra.maximum(rows, 1), -1)
    lo, hi = at(step.lo, first), at(step.hi, last)
    lengths = plan.array(torch.int32, count)
    blocks = algebra.add(algebra.div(algebra.add(step.key.extent, longest), paging.size), 1)
    table, block = plan.array(torch.int32, count, blocks), var("block", blocks)
    is_read = scalar.all_of(paging.overlaps(lo, hi), scalar.compare(Op.GE, rows, ONE))
    entries = table.either(
        [*variables, paging.block], [request, paging.block], is_read, at(page, first), ZERO
    )
    plan.scatter(
        nest(variables, lengths.store([request], length)),
        *spec.substituted(entries, {paging.block: block}),
    )
    assumed = algebra.add(lengths[request], token, algebra.sub(1, after))
    is_standard = scalar.all_of(
        is_placed,
        scalar.compare(Op.EQ, step.hi, assumed),
        scalar.compare(
            Op.EQ, step.lo, algebra.maximum(algebra.sub(assumed, width), 0) if width else ZERO
        ),
        scalar.compare(Op.LE, lo, step.lo),
        scalar.compare(Op.LE, step.hi, hi),
    )
    if step.runs is not None:
        is_standard = scalar.substitute(is_standard, {request: own})
    if token not in step.rows:  # decoding: one token to a request
        row, is_standard = at(row, ZERO), at(is_standard, ZERO)
    return Requests(starts, lengths, table, tokens, longest, row, is_standard)
