"""The sparse indexer: logits summed over heads, and the top-k of them."""

from __future__ import annotations

import dataclasses
import math

from torch.fx import Node

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import FALSE, FLOAT, TRUE, Axis, Expr, const, depends, find, var
from compile_paged.ir.spec import COLUMN, HEAD_SUM, LOGIT, Indexer
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.fusion import Fusion, Result, Scene
from compile_paged.passes.lift.lifter import Index, Lifter
from compile_paged.passes.lift.views import replaced
from compile_paged.passes.recognise import digits, factors, masks, survivors, tiles
from compile_paged.passes.survey import Role


def recognise(scene: Scene, root: Node) -> Fusion:
    """`root` sums over heads. Where its logits have other uses, they are what the op returns."""
    after = _downstream(scene, root)
    selections = [node for node in after if nodes.name(node) == "topk"]
    try:
        if len(selections) == 1 and (given := nodes.arguments(selections[0]))["largest"]:
            try:
                return _match(scene, root, given["self"], given["dim"], selections[0])
            except Decline:
                pass
        top = tiles.follow(scene, root, lambda node, user: _continues(scene, node, user))[-1]
        axes = [d for d, n in enumerate(scene.sizes.shape(top)) if n is not scalar.ONE]
        for axis in axes[:0:-1]:
            try:
                return _match(scene, root, top, axis, None, gathered=not selections)
            except Unrelated:
                continue
        return _match(scene, root, top, (axes or [0])[0], None, gathered=not selections)
    except Decline as why:
        if selections or isinstance(why, Unrelated):
            raise
        raise Unrelated(why.reason) from None


def _downstream(scene: Scene, root: Node) -> list[Node]:
    found: dict[Node, None] = {}
    pending = [root]
    while pending and len(found) < 200:
        for user in survivors.followers(scene, pending.pop()):
            if user not in found and nodes.name(user) not in nodes.PRODUCTS:
                found[user] = None
                if nodes.is_tensor(user) and scene.survey[user] & Role.LOGITS:
                    pending.append(user)
    return list(found)


def _continues(scene: Scene, node: Node, user: Node) -> bool:
    if scene.memory.writes(node) or not nodes.is_tensor(user) or memory.changes_data(user):
        return False
    same = scene.sizes.shape(user) == scene.sizes.shape(node)
    is_logit = nodes.value(user).dtype in (FLOAT, *factors.HALVES)
    return tiles.rearranges(node, user) or (same and is_logit and nodes.is_pointwise(user))


def _match(
    scene: Scene,
    root: Node,
    logits: Node,
    axis: int,
    selection: Node | None,
    gathered: bool = False,
) -> Fusion:
    time = scene.memory.position[selection] if selection else scene.memory.position[logits] + 1
    lifter = Lifter(scene.memory, scene.sizes, time - (not selection), tiles.inlining(scene, []))
    shape = scene.sizes.shape(logits)
    if not shape:
        raise Unrelated("the sum is a single number")
    axis %= len(shape)
    key = var(tiles.KEY, shape[axis])

    def lift(index: Index) -> tuple[Expr, Expr, Expr, Expr]:
        logit = lifter.at(logits, (*index[:axis], key, *index[axis:]), time)
        own = [c for c in find("closed", logit) if c.attr.node is root]
        if len(own) != 1:
            tiles.require_visible(scene, lifter, key, Role.LOGITS, "logits", logit)
            raise Unrelated("the sum over heads is not used once")
        head = var("h", lifter.extent(own[0]))
        return logit, own[0], head, lifter.open(own[0], head)

    def probe(index: Index) -> list[Expr]:
        logit, _, _, term = lift(index)
        return [logit, *tiles.opened(lifter, term, key)]

    index = digits.refine(replaced(digits.fresh(shape), axis), probe)
    logit, closed, head, term = lift(index)
    products = tiles.Products(scene, lifter, key)
    term = lifter.close(factors.without_roundings(products.extract(term), products.slots))
    tiles.require_visible(scene, lifter, key, Role.SCORES, "per-head scores", term)
    keys = [d.k for d in products.dots]
    caches = tiles.require_cache(scene, lifter, key, "keys", *keys)
    if any(head in k.free for k in keys):
        raise Unrelated("the heads do not share one key")
    scene.sizes.require_constant(head.extent)
    sources = [c.attr.node for c in products.closed]
    _, others = survivors.frontier(scene, sources, [root], [], "per-head scores")
    if selection:
        others += survivors.frontier(scene, [root], [selection], [], "logits")[1]
    if others:
        raise Decline("the scores are also reduced here", others[0], "drop this use of the scores")

    logit = lifter.close(scalar.substitute(logit, {closed: HEAD_SUM}))
    live, fill = _mask(logit, key)
    if gathered and live is TRUE and not find("index", *keys):
        raise Unrelated("the keys are neither gathered nor masked, and none is selected")
    lo, hi, residue = masks.bounds(live, key)
    step = Indexer(
        batch=(),
        rows=(),
        key=key,
        dots=tuple(products.dots),
        operands=factors.operand_type([x for d in products.dots for x in (d.q, d.k)]),
        lo=lo,
        hi=hi,
        live=residue,
        outputs=(),
        head=head,
        term=term,
        logit=factors.without_roundings(masks.assume(logit, scalar.conjuncts(live)), [HEAD_SUM]),
        fill=fill,
        rank=None,
    )
    if selection:
        rank = var(Axis.RANK, scene.sizes.of(nodes.arguments(selection)["k"]))
        at = (*index[:axis], rank, *index[axis:])
        outputs = [
            scene.result(Result(selection, i), at, x, rank) for i, x in enumerate((LOGIT, COLUMN))
        ]
        step = dataclasses.replace(step, rank=rank, outputs=tuple(outputs))
    else:
        output = scene.result(Result(logits), (*index[:axis], key, *index[axis:]), LOGIT, key)
        step = dataclasses.replace(step, outputs=(output,))
    scene.sizes.fix_divisors(spec.expressions(step), caches)
    step = tiles.arrange(step, digits.variables(*index))
    return Fusion("indexer", (step,), [selection or logits], root, list(lifter.seen))


def _mask(logit: Expr, key: Expr) -> tuple[Expr, Expr]:
    """(which keys must be scored, what the others score). A fill must be one known number."""
    dead = masks.dead(logit, key, frozenset([HEAD_SUM]))
    if dead.condition is not FALSE and len(dead.fills) == 1:
        (fill,) = dead.fills
        if not math.isnan(fill):
            return scalar.negate(dead.condition), const(fill)
    if not depends(logit, [HEAD_SUM]):
        raise Unrelated("the logits are constant")
    return TRUE, scalar.NEG_INF
