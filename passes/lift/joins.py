"""Concatenation and padding: a choice between pieces, by position."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch.fx import Node

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, const
from compile_paged.ir.operations import Op
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import pieces
from compile_paged.passes.lift.lifter import Call, Index, rule
from compile_paged.passes.lift.views import clamped, in_slice, replaced, selected

MAX_SEAMS = 7


@rule("cat", "stack")
def _cat(call: Call, index: Index) -> Expr:
    dim = call.dim(rank=len(index))
    tensors = [x for x in call.args["tensors"] if ZERO not in call.shape(x)]
    arms, start = [], ZERO
    for extent, run in _runs(call, dim, tensors):
        total = algebra.add(*(_length(call, x, dim) for x in run))
        position, start = algebra.sub(index[dim], start), algebra.add(start, total)
        before = scalar.compare(Op.LT, position, total)
        inside = scalar.all_of(before, scalar.compare(Op.GE, position, ZERO))
        if inside is FALSE:
            continue
        read = functools.partial(_pieces, call, index, dim, run, extent)
        position = position if len(run) == len(tensors) else clamped(position, total)
        if inside is TRUE or algebra.at_most(1, total) or len(run) == len(tensors):
            arms.append((before, read(position)))
        else:
            at = functools.partial(read, algebra.maximum(position, 0))
            arms.append((before, call.lifter.speculate(inside, at)))
    if not arms:
        raise Decline("the tensor is empty")
    return _chain(arms)


def _chain(arms: list[tuple[Expr, Expr]]) -> Expr:
    result = arms[-1][1]
    for before, arm in reversed(arms[:-1]):
        result = pieces.choice(before, arm, result)
    return result


def _length(call: Call, piece: Node, dim: int) -> Expr:
    return ONE if call.name == "stack" else call.shape(piece)[dim]


def _runs(call: Call, dim: int, tensors: list[Node]) -> list[tuple[Expr, list[Node]]]:
    """Neighbours of equal length, such as pages. The last of a run may be shorter.

    A few pieces along the last axis stay apart, so that a product or a write is cut at their seams.
    The planes of a word do not: they come from one load.
    """
    runs: list[tuple[Expr, list[Node]]] = []
    is_planes = not call.dtype.is_floating_point and len(set(map(call.shape, tensors))) == 1
    joins = dim < len(call.shape()) - 1 or len(tensors) > (2 if is_planes else MAX_SEAMS + 1)
    for piece in tensors:
        length = _length(call, piece, dim)
        if runs and joins and algebra.at_most(1, length):
            extent, run = runs[-1]
            is_last = piece is tensors[-1] and len(run) > 1 and algebra.at_most(length, extent)
            if length is extent or (is_last and length is not ONE):
                run.append(piece)
                continue
        runs.append((length, [piece]))
    return runs


def _pieces(call: Call, index: Index, dim: int, run: list[Node], extent: Expr, at: Expr) -> Expr:
    """Position `at` of a run."""

    def read(piece: Node, position: Expr) -> Expr:
        inner = replaced(index, dim, *(() if call.name == "stack" else (position,)))
        return scalar.cast(call.read(piece, inner), call.dtype)

    if len(run) == 1:
        return read(run[0], at)
    member, offset = algebra.divide(at, extent)
    if member.op == Op.CONST:
        return read(run[member.attr], offset)
    arms = [call.lifter.unread(read(piece, offset)) for piece in run[:2]]
    if pieces.rolled(member, arms):
        arms += [call.lifter.unread(read(piece, offset)) for piece in run[2:]]
        if found := pieces.rolled(member, arms):
            return found
    if dim == len(index) - 1 and _length(call, run[-1], dim) is extent:  # the planes of a word
        ends = [scalar.compare(Op.LE, member, const(i)) for i in range(len(run))]
        return _chain([(end, read(x, offset)) for end, x in zip(ends, run, strict=True)])
    starts = [algebra.mul(extent, i) for i in range(len(run) + 1)]
    ends = [scalar.compare(Op.LT, at, start) for start in starts]
    return _chain(
        [
            (ends[i + 1], read(x, clamped(algebra.sub(at, starts[i]), _length(call, x, dim))))
            for i, x in enumerate(run)
            if ends[i] is not TRUE and ends[i + 1] is not FALSE
        ]
    )


@rule("select_scatter", "slice_scatter")
def _overlaid(call: Call, index: Index) -> Expr:
    dim, new = call.dim(), call.args["src"]
    if call.name == "select_scatter":
        inside, inner = scalar.compare(Op.EQ, index[dim], selected(call)), replaced(index, dim)
    else:
        inside, inner = in_slice(call, index, call.shape(new)[dim])
    if inside.op == Op.CONST:
        chosen = call.read(new, inner) if inside is TRUE else call.read(call.source, index)
        return scalar.cast(chosen, call.dtype)
    arm = _arm(call, inside, new, inner)
    return pieces.choice(inside, scalar.cast(arm, call.dtype), call.read(call.source, index))


def _arm(call: Call, inside: Expr, tensor: Node, index: Sequence[Expr]) -> Expr:
    read = functools.partial(call.read, tensor, index)
    is_filled = algebra.positive(set(call.shape(tensor)) - set(call.shape()))
    return read() if is_filled else call.lifter.speculate(inside, read)


@rule("constant_pad_nd")
def _pad(call: Call, index: Index) -> Expr:
    inner, inside, shape = list(index), TRUE, call.shape(call.source)
    for back, before in enumerate(call.args["pad"][::2], start=1):
        position = algebra.sub(index[-back], call.size(before))
        limits = (
            scalar.compare(Op.GE, position, ZERO),
            scalar.compare(Op.LT, position, shape[-back]),
        )
        inside = scalar.all_of(inside, *limits)
        inner[-back] = algebra.maximum(clamped(position, shape[-back]), 0)
    fill = scalar.cast(call.read(call.args["value"]), call.dtype)
    return scalar.where(inside, _arm(call, inside, call.source, inner), fill)
