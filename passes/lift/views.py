"""Views and copies: each is a change of index."""

from __future__ import annotations

import functools

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, const
from compile_paged.ir.operations import Op
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift.bits import reinterpreted
from compile_paged.passes.lift.lifter import INVERSES, Call, Index, rule
from compile_paged.passes.memory import Ref
from compile_paged.torch_compat import real_tensors

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach")
PERMUTES = ("permute", "transpose", "t")
SLICES = ("slice", "split", "split_with_sizes")
SELECTS = ("select", "unbind")


def regroup(index: Index, old: Index, new: Index) -> Index:
    """An index into shape `old` as one into `new`. Axes that do not change keep their index."""
    pending = [(i, n) for i, n in zip(index, old, strict=True) if n is not ONE]
    axes = [a for a, n in enumerate(new) if n is not ONE]
    result = [ZERO] * len(new)
    while axes:
        groups = (
            (i, j)
            for total in range(2, len(pending) + len(axes))
            for i in range(max(1, total - len(axes)), min(len(pending), total - 1) + 1)
            for j in [total - i]
            if algebra.mul(*(n for _, n in pending[-i:]))
            is algebra.mul(*(new[a] for a in axes[-j:]))
        )
        i, j = next(groups, (len(pending), len(axes)))
        flat = algebra.flatten(*zip(*pending[-i:], strict=True)) if pending else ZERO
        digits = algebra.unflatten(flat, [new[a] for a in axes[-j:]])
        for axis, digit in zip(axes[-j:], digits, strict=True):
            result[axis] = digit
        pending, axes = pending[:-i], axes[:-j]
    return tuple(result)


@rule(*RESHAPES)
def _reshape(call: Call, index: Index) -> Expr:
    if (old := nodes.value(call.source).dtype) != call.dtype:
        read = functools.partial(call.read, call.source)
        return reinterpreted(call.lifter.sizes, read, old, call.dtype, index)
    return call.read(call.source, regroup(index, call.shape(), call.shape(call.source)))


def _unreshape(call: Call, index: Index) -> tuple[Expr, Index]:
    return TRUE, regroup(index, call.shape(call.source), call.shape())


def _order(call: Call) -> list[int]:
    """For each axis of a permuted view, the axis of its source."""
    rank = len(call.shape())
    if call.name == "permute":
        return [d % rank for d in call.args["dims"]]
    order = list(range(rank))
    if rank > 1:
        a, b = (0, 1) if call.name == "t" else (call.dim("dim0"), call.dim("dim1"))
        order[a], order[b] = b, a
    return order


@rule(*PERMUTES)
def _permute(call: Call, index: Index) -> Expr:
    order = _order(call)
    return call.read(call.source, [index[order.index(d)] for d in range(len(order))])


def replaced(index: Index, dim: int, *new: Expr) -> Index:
    return (*index[:dim], *new, *index[dim + 1 :])


def clamped(position: Expr, extent: Expr) -> Expr:
    """In range, for an arm of a `where` that is evaluated but not chosen."""
    return algebra.minimum(algebra.maximum(position, 0), algebra.sub(extent, 1))


def _slice_start(call: Call) -> tuple[Expr, Expr]:
    """The first position and the step. A start counts from the end if negative, and is clamped."""
    if "split" in call.name:
        piece: int = call.node.args[1]  # type: ignore[assignment]
        widths = call.args.get("split_sizes") or [call.args["split_size"]] * piece
        return algebra.add(*map(call.size, widths[:piece])), ONE
    start, extent = call.size(call.args["start"] or 0), call.shape(call.source)[call.dim()]
    if not algebra.nonnegative(start):
        wrapped = algebra.maximum(algebra.add(start, extent), 0)
        start = scalar.where(scalar.compare(Op.LT, start, ZERO), wrapped, start)
    # A start past the end gives an empty slice, which is never read.
    return start, call.size(call.args["step"])


@rule(*SLICES)
def _slice(call: Call, index: Index) -> Expr:
    (start, step), dim = _slice_start(call), call.dim()
    position = algebra.add(start, algebra.mul(index[dim], step))
    if call.lifter.speculative and not algebra.at_most(1, call.shape()[dim]):
        position = algebra.maximum(clamped(position, call.shape(call.source)[dim]), 0)
    return call.read(call.source, replaced(index, dim, position))


def in_slice(call: Call, index: Index, extent: Expr) -> tuple[Expr, Index]:
    """Whether a slice of `extent` elements has this element of its source, and where."""
    (start, step), dim = _slice_start(call), call.dim()
    if extent is ZERO:
        return FALSE, index
    position, between = algebra.divide(algebra.sub(index[dim], start), step)
    inside = scalar.all_of(
        scalar.compare(Op.GE, position, ZERO),
        scalar.compare(Op.LT, position, extent),
        scalar.compare(Op.EQ, between, ZERO),
    )
    return inside, replaced(index, dim, algebra.maximum(clamped(position, extent), 0))


def selected(call: Call) -> Expr:
    position = call.args["index"] if call.name != "unbind" else call.node.args[1]
    return algebra.index(call.size(position), call.shape(call.source)[call.dim()], wraps=True)


@rule(*SELECTS)
def _select(call: Call, index: Index) -> Expr:
    return call.read(call.source, (*index[: call.dim()], selected(call), *index[call.dim() :]))


def _unselect(call: Call, index: Index) -> tuple[Expr, Index]:
    return scalar.compare(Op.EQ, index[call.dim()], selected(call)), replaced(index, call.dim())


INVERSES.update(dict.fromkeys(RESHAPES, _unreshape))
INVERSES.update(
    dict.fromkeys(PERMUTES, lambda call, at: (TRUE, tuple(at[d] for d in _order(call))))
)
INVERSES.update(
    dict.fromkeys(SLICES, lambda call, at: in_slice(call, at, call.shape()[call.dim()]))
)
INVERSES.update(dict.fromkeys(SELECTS, _unselect))


@rule("lift_fresh", "lift_fresh_copy")
def _literal(call: Call, index: Index) -> Expr:
    """`torch.tensor(number)` is that number."""
    source = call.source
    if source.op != "get_attr":
        return call.read(source, index)
    if any(n is not ONE for n in call.shape()):  # AOTAutograd gives no op a bare constant
        return call.lifter.leaf(call.node, index, Ref(call.node, None))
    with real_tensors():
        return const(getattr(source.graph.owning_module, str(source.target)).item(), call.dtype)


@rule("expand", "clone")
def _same(call: Call, index: Index) -> Expr:
    return call.read(call.source, index)


@rule("repeat")
def _repeat(call: Call, index: Index) -> Expr:
    shape = call.shape(call.source)
    own = index[len(index) - len(shape) :]
    return call.read(call.source, [algebra.mod(i, n) for i, n in zip(own, shape, strict=True)])


@rule("flip")
def _flip(call: Call, index: Index) -> Expr:
    dims = {d % len(index) for d in call.args["dims"]}
    pairs = enumerate(zip(index, call.shape(), strict=True))
    return call.read(
        call.source, [algebra.sub(algebra.sub(n, 1), i) if d in dims else i for d, (i, n) in pairs]
    )


@rule("roll")
def _roll(call: Call, index: Index) -> Expr:
    inner, shape = list(index), call.shape()
    if not call.args["dims"]:
        raise Decline("`roll` is fused only along given axes", advice="pass `dims`")
    for shift, d in zip(call.args["shifts"], call.args["dims"], strict=True):
        inner[d] = algebra.mod(algebra.sub(inner[d], call.size(shift)), shape[d])
    return call.read(call.source, inner)


@rule("unfold")
def _unfold(call: Call, index: Index) -> Expr:
    dim = call.dim("dimension")
    position = algebra.add(algebra.mul(index[dim], call.size(call.args["step"])), index[-1])
    return call.read(call.source, replaced(index[:-1], dim, position))
