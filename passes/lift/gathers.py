"""Indexing by tensors: the index becomes part of a load's address, checked as eager checks it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, INT, ONE, ZERO, Expr, find, make, size, var
from compile_paged.ir.operations import Op
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import integers, pieces
from compile_paged.passes.lift.lifter import Call, Index, Lifter, rule
from compile_paged.passes.lift.views import replaced


class Filter(NamedTuple):
    """As the attribute of a `closed` expression of j: axis `dim` of a mask's j-th true point."""

    points: Index
    mask: Expr  # a function of `points`
    dim: int


def _true_point(call: Call, mask: Node, j: Expr) -> Index:
    if call.lifter.filters is None:
        raise Decline(
            "boolean indexing gives a size that depends on the data",
            advice="keep the full width and mask the scores instead",
        )
    points = tuple(var(f"t{d}", n) for d, n in enumerate(call.shape(mask)))
    condition = scalar.cast(call.read(mask, points), BOOL)
    call.lifter.require_current(condition)
    found = [make(Op.CLOSED, INT, (j,), Filter(points, condition, d)) for d in range(len(points))]
    call.lifter.filters += found  # an axis of one element drops its index, but not the filter
    return tuple(found)


def _is_mask(x: Node) -> bool:
    return nodes.value(x).dtype in (torch.bool, torch.uint8)


def _layout(call: Call) -> tuple[list[tuple[int, Node]], list[int], int, Index]:
    """(axis and tensor of each subscript, the other axes, where their shape goes, that shape)."""
    covered: list[int] = []
    subscripts, axis = [], 0
    for x in call.args["indices"]:
        width = nodes.value(x).ndim if x is not None and _is_mask(x) else 1
        if x is not None:
            subscripts.append((axis, x))
            covered += range(axis, axis + width)
        axis += width
    masks = [x for _, x in subscripts if _is_mask(x)]
    shapes = [call.shape(x) for _, x in subscripts if not _is_mask(x)]
    if not covered or (masks and any(shapes)) or len(masks) > 1:
        raise Decline("a boolean mask is combined with other subscripts")
    shapes += [(size(("true points", mask)),) for mask in masks]
    rank = max(map(len, shapes))
    columns = zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    common = tuple(next((n for n in column if n is not ONE), ONE) for column in columns)
    others = [d for d in range(len(call.shape(call.source))) if d not in covered]
    adjacent = covered[-1] - covered[0] + 1 == len(covered)
    return subscripts, others, covered[0] if adjacent else 0, common


def subscripted_shape(call: Call) -> Index:
    _, others, start, common = _layout(call)
    kept = [call.shape(call.source)[d] for d in others]
    return (*kept[:start], *common, *kept[start:])


def stretched(call: Call) -> list[tuple[int, Expr]]:
    """Each axis of `index_put`'s domain where an operand has another extent, with that extent."""
    subscripts, _, start, common = _layout(call)
    domain, values = subscripted_shape(call), call.shape(call.args["values"])
    if any(n is not ONE for n in values[: -len(domain) or None]):
        raise Decline("the values have more axes than the slots that they go to")
    for axis, mask in (pair for pair in subscripts if _is_mask(pair[1])):
        pairs = zip(call.shape(mask), call.shape(call.source)[axis:], strict=False)
        if not all(call.lifter.sizes.guard_equal(*pair) for pair in pairs):
            raise Decline("the mask may have another shape than the tensor that it picks from")
    shapes = [(start + len(common), call.shape(x)) for _, x in subscripts if not _is_mask(x)]
    return [
        (axis, n)
        for stop, shape in [*shapes, (len(domain), values)]
        for axis, n in zip(reversed(range(stop)), reversed(shape), strict=False)
        if n not in (ONE, domain[axis])
    ]


def subscripted(call: Call, index: Index) -> Index:
    """The element of the source that `source[indices]` has at `index`."""
    subscripts, others, start, common = _layout(call)
    shape, stop = call.shape(call.source), start + len(common)
    result = dict(zip(others, index[:start] + index[stop:], strict=True))
    for axis, x in subscripts:
        if _is_mask(x):
            result.update(enumerate(_true_point(call, x, index[start]), start=axis))
        else:
            result[axis] = integers.subscript(
                call.read(x, index[start:stop]), shape[axis], wraps=True
            )
    return tuple(result[d] for d in range(len(shape)))


def along(call: Call, index: Index, position: Index, wraps: bool = False) -> Index:
    """`index` with one axis looked up in the call's index tensor."""
    dim, shape = call.dim(), call.shape(call.source)
    if not shape:
        raise Decline("a tensor with no axes is indexed")
    entry = call.read(call.args["index"], position)
    return replaced(index, dim, integers.subscript(entry, shape[dim], wraps))


@rule("index", "_unsafe_index")
def _index(call: Call, index: Index) -> Expr:
    return call.read(call.source, subscripted(call, index))


@rule("index_select")
def _index_select(call: Call, index: Index) -> Expr:
    return call.read(call.source, along(call, index, index[call.dim() :][:1]))


@rule("gather")
def _gather(call: Call, index: Index) -> Expr:
    return call.read(call.source, along(call, index, index))


@rule("embedding")
def _embedding(call: Call, index: Index) -> Expr:
    entry = call.read(call.args["indices"], index[:-1])
    row = integers.subscript(entry, call.shape(call.source)[0], wraps=False)
    return call.read(call.source, (row, index[-1]))


@rule("take")
def _take(call: Call, index: Index) -> Expr:
    shape = call.shape(call.source)
    flat = integers.subscript(call.read(call.args["index"], index), algebra.mul(*shape), wraps=True)
    return call.read(call.source, algebra.unflatten(flat, shape))


@rule("nonzero")
def _nonzero(call: Call, index: Index) -> Expr:
    if index[1].op != Op.CONST:
        raise Decline("the result of `nonzero` is used as a whole")
    return _true_point(call, call.source, index[0])[index[1].attr]  # type: ignore[no-any-return]


@rule("masked_select")
def _masked_select(call: Call, index: Index) -> Expr:
    if call.shape(call.source) != call.shape(call.args["mask"]):
        raise Decline("`masked_select` broadcasts its mask")
    return call.read(call.source, _true_point(call, call.args["mask"], index[0]))


@rule("index_put")
def _masked_assignment(call: Call, index: Index) -> Expr:
    """x[mask] = c is where(mask, c, x), and x[mask] = y[mask] is where(mask, y, x)."""
    given = [(axis, x) for axis, x in enumerate(call.args["indices"]) if x is not None]
    new, lifter = call.args["values"], call.lifter
    opaque = Decline(
        "an indexed assignment builds this tensor",
        advice="write to the cache in place, or build the tensor with `torch.where`",
    )
    if call.args["accumulate"] or len(given) > 1 or not _is_mask(given[0][1]):
        raise opaque
    ((axis, mask),) = given
    stop, j = axis + nodes.value(mask).ndim, var("selected", size(("true points", mask)))
    chosen = scalar.cast(call.read(mask, index[axis:stop]), BOOL)
    at = (*(ZERO,) * nodes.value(new).ndim, *index[:axis], j, *index[stop:])
    # The values are followed back to the mask's own points, wherever they are computed.
    inner = Lifter(
        lifter.memory,
        lifter.sizes,
        lifter.horizon,
        lambda node, place: any(j in i.free for i in place) or lifter.inline(node, place),
    )
    inner.filters = []
    own = Call(inner, call.node, call.time)
    points = dict(zip(_true_point(own, mask, j), index[axis:stop], strict=True))
    fill = scalar.substitute(own.read(new, at), points)
    if j in fill.free or find(Op.CLOSED, fill) or not set(inner.filters) <= set(points):
        raise opaque
    lifter.seen |= inner.seen
    fill = pieces.guarded(chosen, scalar.cast(fill, call.dtype))
    return scalar.where(chosen, fill, call.read(call.source, index))
