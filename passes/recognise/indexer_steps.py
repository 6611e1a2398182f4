"""From pooled scores to their steps. What is pooled over decides which kernel suits them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Literal

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, TRUE, ZERO, Expr, const, depends, load, var
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import F1, NEG_INF, floating
from compile_paged.ir.spec import HEAD_SUM, LOGIT, Attention, Dot, Indexer, Nest, Scatter, Store
from compile_paged.passes.decline import Decline
from compile_paged.passes.fusion import Scene, named, scratch
from compile_paged.passes.lift import factors
from compile_paged.passes.recognise import masks, tiles

MAX_HEADS = 128  # more probabilities than this are summed as a loop of their own
MAX_GROUP = 16  # so few are taken for heads, whose number is worth a guard
MAX_PARTS = 64  # heads that have keys of their own


@dataclass
class Draft:
    axes: list[Expr]
    heads: list[Expr]  # the axes that are pooled
    key: Expr
    dots: list[Dot]
    pool: Literal["sum", "max"]
    term: Expr
    logit: Expr
    root: Node
    live: Expr = TRUE
    fill: Expr = NEG_INF


def steps(
    scene: Scene, draft: Draft, rank: Expr | None, outputs: tuple[Store, ...]
) -> tuple[spec.Step, ...]:
    """Heads that share their keys are pooled in the kernel, and any others afterwards."""
    apart = [v for v in draft.heads if any(v in dot.k.free for dot in draft.dots)]
    shared = [v for v in draft.heads if v not in apart]
    count = scalar.count(shared)
    if rank is not None and scene.sizes.traced(count) <= MAX_GROUP:
        scene.sizes.require_constant(count)
    is_long = count.op != Op.CONST or count.attr > MAX_HEADS
    weights = _exponential(draft) if is_long else None
    if not weights:
        scene.sizes.require_constant(count)
    if not apart and not weights:
        return (_indexer(draft, rank, outputs),)
    if rank is not None:
        raise Decline("the logits are complete only after a second step", draft.root)
    scene.sizes.require_constant(scalar.count(apart))
    if scalar.count(apart).attr > MAX_PARTS:
        raise Decline(f"up to {MAX_PARTS} heads with keys of their own are pooled", draft.root)
    parts, address = scratch("parts", draft.root, [*draft.axes, *apart, draft.key], FLOAT)
    store = Store(parts, FLOAT, address, LOGIT, (draft.key,))
    each = dataclasses.replace(draft, axes=draft.axes + apart, heads=shared, logit=HEAD_SUM)
    first = _transposed(each, *weights, store) if weights else _indexer(each, None, (store,))
    return first, _pooled(draft, apart, load(parts, address, FLOAT), *outputs)


def _joined(axes: list[Expr], joint: Expr) -> dict[Expr, Expr]:
    """The axes as digits of one. A symbolic extent goes first, so that nothing is divided by it."""
    axes = sorted(axes, key=lambda v: v.extent.op == Op.CONST)
    return dict(zip(axes, algebra.unflatten(joint, [v.extent for v in axes]), strict=True))


def _indexer(draft: Draft, rank: Expr | None, outputs: tuple[Store, ...]) -> Indexer:
    head = var("h", scalar.count(draft.heads))
    lo, hi, residue = masks.bounds(draft.live, draft.key)
    step = Indexer(
        key=draft.key,
        dots=tuple(draft.dots),
        operands=factors.operand_type([x for d in draft.dots for x in (d.q, d.k)]),
        lo=lo,
        hi=hi,
        live=residue,
        outputs=outputs,
        head=head,
        term=draft.term,
        logit=draft.logit,
        fill=draft.fill,
        rank=rank,
        pool=draft.pool,
    )
    return tiles.arrange(spec.substituted(step, _joined(draft.heads, head)), draft.axes)


def _exponential(draft: Draft) -> tuple[Expr, Expr] | None:
    """(s, w), if what is summed is exp(s) * w and `w` holds no product."""
    slots = [spec.dot_slot(i) for i in range(len(draft.dots))]
    parts = factors.flatten(draft.term, lambda e: depends(e, slots))
    scored = [f for f in parts if depends(f, slots)]
    if draft.pool != "sum" or [f.op for f in scored] != ["exp"]:
        return None
    return scored[0].args[0], factors.product(f for f in parts if f not in scored)


def _transposed(draft: Draft, score: Expr, weight: Expr, store: Store) -> Attention:
    """A sum over queries is an attention's sum, with keys and queries exchanged."""
    query, row = var(tiles.KEY, scalar.count(draft.heads)), var("cached", draft.key.extent)
    exchange = scalar.transform((_joined(draft.heads, query) | {draft.key: row}).get)
    dots = tuple(Dot(d.axis, exchange(d.k), exchange(d.q)) for d in draft.dots)
    total = floating(Op.MUL, spec.sum_slot(1), floating(Op.EXP, spec.PEAK))
    step = Attention(
        key=query,
        dots=dots,
        operands=factors.operand_type([x for d in dots for x in (d.q, d.k)]),
        lo=ZERO,
        hi=query.extent,
        outputs=(Store(store.buffer, store.dtype, exchange(store.address), total),),
        score=exchange(score),
        sums=(F1, exchange(weight)),
        weight=F1,
        feature=None,
        value=None,
        probabilities=FLOAT,
    )
    return tiles.arrange(step, [*draft.axes, row])


def _pooled(draft: Draft, heads: list[Expr], part: Expr, output: Store) -> Scatter:
    points = itertools.product(*(map(const, range(v.extent.attr)) for v in heads))
    parts = [scalar.substitute(part, dict(zip(heads, at, strict=True))) for at in points]
    join = functools.partial(floating, "add" if draft.pool == "sum" else "max")
    logit = scalar.substitute(draft.logit, {HEAD_SUM: functools.reduce(join, parts)})
    value = scalar.cast(scalar.where(draft.live, logit, draft.fill), output.dtype)
    nest = Nest(tuple(draft.axes), (dataclasses.replace(output, value=value),))
    return Scatter((named(nest, nest.rows, [draft.key]),))
