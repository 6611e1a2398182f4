"""Products, reductions, softmax and SDPA, each as closed sums and maxima."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import BOOL, FLOAT, ONE, Expr, const
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F0, NEG_INF, cast, compare, floating, where
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift.lifter import Call, Index, rule
from compile_paged.passes.lift.pointwise import INF, negative, plus, times
from compile_paged.passes.lift.views import replaced

Body = Callable[[Index, Expr], Expr]


def _require_float(call: Call) -> None:
    if not call.dtype.is_floating_point:
        raise Decline(f"`{call.name}` is fused only for floats", advice="take it in float32")


@rule("mm", "bmm", "mv", "dot", "addmm", "baddbmm")
def _product(call: Call, index: Index) -> Expr:
    _require_float(call)
    biased = call.name in ("addmm", "baddbmm")
    a, b = list(call.args.values())[biased : biased + 2]

    def term(at: Index, k: Expr) -> Expr:
        if nodes.value(b).ndim == 1:
            return times(call.read(a, (*at, k)), call.read(b, (k,)))
        return times(call.read(a, (*at[:-1], k)), call.read(b, (*at[:-2], k, at[-1])))

    total = call.reduce("sum", call.shape(a)[-1], index, term, "product" if biased else "")
    if biased:
        alpha, beta = (cast(call.read(call.args[k]), FLOAT) for k in ("alpha", "beta"))
        total = times(total, alpha)
        if beta is not F0:
            total = plus(total, times(call.read(call.source, index), beta))
    return cast(total, call.dtype)


def _reduced(call: Call) -> tuple[Expr, Body]:
    """The extent of the reduced axes, taken as one, and the source's element along it."""
    shape = call.shape(call.source)
    given = call.args.get("dim")
    listed = [given] if isinstance(given, int) else given or range(len(shape))
    dims = sorted(d % len(shape) for d in listed) if shape else []
    extents = [shape[d] for d in dims]

    def element(at: Index, k: Expr) -> Expr:
        inner = [i for d, i in enumerate(at) if not call.args.get("keepdim") or d not in dims]
        for d, digit in zip(dims, algebra.unflatten(k, extents), strict=True):
            inner.insert(d, digit)
        return cast(call.read(call.source, inner), call.dtype)

    return algebra.mul(*extents), element


@rule("sum", "amax", "amin", "max", "min")
def _reduction(call: Call, index: Index) -> Expr:
    _require_float(call)
    extent, element = _reduced(call)
    if extent is ONE and call.name != "sum":
        return element(index, const(0))
    return cast(call.reduce(call.name[-3:], extent, index, element), call.dtype)


@rule("mean")
def _mean(call: Call, index: Index) -> Expr:
    extent, element = _reduced(call)
    total = call.reduce("sum", extent, index, element, "total")
    return cast(floating(Op.TRUEDIV, total, cast(extent, FLOAT)), call.dtype)


def _shifted(x: Expr, shift: Expr) -> Expr:
    return plus(x, negative(shift))


@rule("logsumexp")
def _logsumexp(call: Call, index: Index) -> Expr:
    extent, element = _reduced(call)

    def peak(at: Index) -> Expr:
        return call.reduce("max", extent, at, element, "peak")

    def term(at: Index, k: Expr) -> Expr:
        return floating(Op.EXP, _shifted(element(at, k), peak(at)))

    total = plus(floating(Op.LOG, call.reduce("sum", extent, index, term, "mass")), peak(index))
    for end in (INF, NEG_INF):
        total = where(compare(Op.EQ, peak(index), end), end, total)
    return cast(total, call.dtype)


def _softmax_parts(call: Call, extent: Expr, score: Body, row: Index) -> tuple[Expr, Expr]:
    """The maximum of a row of scores, and the sum of their shifted exponentials."""

    def term(at: Index, k: Expr) -> Expr:
        return floating(
            Op.EXP, _shifted(score(at, k), call.reduce("max", extent, at, score, "peak"))
        )

    return call.reduce("max", extent, row, score, "peak"), call.reduce(
        "sum", extent, row, term, "mass"
    )


@rule("_softmax", "_safe_softmax", "_log_softmax")
def _softmax(call: Call, index: Index) -> Expr:
    dim = call.dim()
    if not index:
        raise Decline("a softmax of a single number")

    def score(at: Index, k: Expr) -> Expr:
        return cast(call.read(call.source, (*at[:dim], k, *at[dim:])), call.dtype)

    row = replaced(index, dim)
    peak, mass = _softmax_parts(call, call.shape()[dim], score, row)
    shifted = _shifted(score(row, index[dim]), peak)
    if call.name == "_log_softmax":
        return cast(_shifted(shifted, floating(Op.LOG, mass)), call.dtype)
    result = cast(floating(Op.TRUEDIV, floating(Op.EXP, shifted), mass), call.dtype)
    return (
        where(compare(Op.EQ, peak, NEG_INF), F0, result) if call.name == "_safe_softmax" else result
    )


@rule("sdpa")
def _sdpa(call: Call, index: Index) -> Expr:
    q, k, v, mask = (call.args[name] for name in ("query", "key", "value", "attn_mask"))
    width, depth = call.shape(k)[-2:]
    call.lifter.sizes.guard_equal(width, call.shape(v)[-2])  # torch's CPU kernel does not check
    if call.args["scale"] is None:
        call.lifter.sizes.require_constant(depth)
        scale = const(1 / math.sqrt(depth.attr))
    else:
        scale = cast(call.read(call.args["scale"]), FLOAT)

    def cached(x: torch.fx.Node, row: Index, n: Expr, d: Expr) -> Expr:
        lead = row[:-1]
        if call.args["enable_gqa"]:
            group = algebra.div(call.shape(q)[-3], call.shape(x)[-3])
            lead = (*lead[:-1], algebra.div(lead[-1], group))
        return call.read(x, (*lead, n, d))

    def term(at: Index, d: Expr) -> Expr:
        return times(call.read(q, (*at[:-1], d)), cached(k, at[:-1], at[-1], d))

    def score(row: Index, n: Expr) -> Expr:
        result = times(call.reduce("sum", depth, (*row, n), term, "product"), scale)
        if mask is not None:
            entry = call.read(mask, (*row, n))
            result = where(entry, result, NEG_INF) if entry.dtype == BOOL else plus(result, entry)
        return (
            where(compare(Op.LE, n, row[-1]), result, NEG_INF) if call.args["is_causal"] else result
        )

    def weighted(at: Index, n: Expr) -> Expr:
        peak, mass = _softmax_parts(call, width, score, at[:-1])
        p = floating(Op.TRUEDIV, floating(Op.EXP, _shifted(score(at[:-1], n), peak)), mass)
        return times(cast(p, call.dtype), cached(v, at[:-1], n, at[-1]))

    peak, _ = _softmax_parts(call, width, score, index[:-1])
    mixed = call.reduce("sum", width, index, weighted, "mixed")
    return cast(where(compare(Op.EQ, peak, NEG_INF), F0, mixed), call.dtype)
