"""Indexers: scores that are pooled over heads or queries into one for each key, and their top-k.

That covers DeepSeek's lightning indexer, the selection of blocks by their summaries, and the
attention that each key receives, as eviction wants it.
"""

from __future__ import annotations

import itertools
import math

from torch.fx import Node

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import FALSE, FLOAT, ONE, TRUE, Axis, Expr, const, depends, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import HEAD_SUM, LOGIT, Store
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Fusion, Result, Scene
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.lift.lifter import Index, refs
from compile_paged.passes.lift.views import replaced
from compile_paged.passes.recognise import indexer_steps, masks, ranking, survivors, tiles
from compile_paged.passes.survey import Role, ranks

MAX_FOLLOWED = 200  # nodes between the logits and their ranking


def recognise(scene: Scene, root: Node) -> Fusion:
    """`root` pools the scores, or is their product. The op takes the top-k too where it can."""
    after = _downstream(scene, root)
    rankings = list(filter(ranks, after))
    selections = [node for node in rankings if nodes.name(node) == "topk"]
    if root not in scene.survey.indexer and not scene.survey.does(root, Effect.REDUCES):
        _require_own_scores(scene, root, after)
    try:
        if _normalises(scene, root):
            raise Unrelated("the probabilities are summed along the keys")
        if len(selections) == 1 and (given := nodes.arguments(selections[0]))["largest"]:
            try:
                return _Match(scene, root, given["self"], given["dim"], selections[0]).fusion(True)
            except Decline:
                pass
        top = tiles.follow(scene, root, lambda node, user: _continues(scene, node, user))[-1]
        axes = [d for d, n in enumerate(scene.sizes.shape(top)) if n is not ONE]
        for axis in axes[:0:-1]:
            try:
                return _Match(scene, root, top, axis, None).fusion(bool(rankings))
            except Unrelated:
                continue
        return _Match(scene, root, top, (axes or [0])[0], None).fusion(bool(rankings))
    except Decline as why:
        if selections and root in scene.survey.indexer:
            raise
        raise Unrelated(why.reason, why.node, why.advice) from None


def _normalises(scene: Scene, root: Node) -> bool:
    """Whether it sums a row of exponentials, along which their maximum is taken too."""
    if not scene.survey[root] & Role.PROBABILITIES:
        return False
    lifter = scene.lifter(root, tiles.inlining(scene, [root]))
    for total in find(Op.CLOSED, lifter.at(root, digits.fresh(scene.sizes.shape(root))))[:1]:
        key = var(tiles.KEY, lifter.extent(total))
        peaks = (c for c in find(Op.CLOSED, lifter.open(total, key)) if c.attr.kind == "max")
        return any(key not in c.free and lifter.extent(c) is key.extent for c in peaks)
    return False


def _require_own_scores(scene: Scene, product: Node, after: list[Node]) -> None:
    """A bare product gives its scores in full, which must not undo the fusion of what follows."""

    def reads_summaries(node: Node) -> bool:
        return any(scene.survey[x] & Role.SUMMARY for x in nodes.operands(node))

    for node in after:
        is_gated = reads_summaries(product) and not reads_summaries(node)
        if node in scene.survey.indexer or (node in scene.survey.attention and not is_gated):
            raise Unrelated("the scores are summed too")


def _downstream(scene: Scene, root: Node) -> list[Node]:
    def onwards(node: Node) -> list[Node]:
        carries = node is root or scene.survey[node] & Role.RANKABLE or not nodes.is_tensor(node)
        return survivors.followers(scene, node) if carries and not ranks(node) else []

    return list(itertools.islice(nodes.reach([root], onwards), 1, MAX_FOLLOWED))


def _continues(scene: Scene, node: Node, user: Node) -> bool:
    if scene.memory.writes(node) or not nodes.is_tensor(user) or memory.changes_data(user):
        return False
    if user in scene.replaced:
        return False
    same = scene.sizes.shape(user) == scene.sizes.shape(node)
    is_logit = nodes.value(user).dtype in (FLOAT, *factors.HALVES)
    return tiles.rearranges(node, user) or (same and is_logit and nodes.is_pointwise(user))


class _Match:
    """`logits` has the keys along `axis`. The op replaces `selection`, or else `logits`."""

    def __init__(
        self, scene: Scene, root: Node, logits: Node, axis: int, selection: Node | None
    ) -> None:
        self.scene, self.root, self.logits, self.selection = scene, root, logits, selection
        self.time = scene.memory.position[selection or logits] + (not selection)
        self.lifter = scene.lifter(selection or logits, tiles.inlining(scene, []))
        shape = scene.sizes.shape(logits)
        if not shape:
            raise Unrelated("the sum is a single number")
        self.axis = axis % len(shape)
        self.key = var(tiles.KEY, shape[self.axis])
        index = replaced(digits.fresh(shape), self.axis)
        *_, heads = self._lift(index, ())

        def probe(both: Index) -> list[Expr]:
            logit, _, term, _ = self._lift(both[: len(index)], both[len(index) :])
            return [logit, *tiles.opened(self.lifter, term, self.key)]

        both = digits.refine((*index, *heads), probe)
        self.index, self.heads = both[: len(index)], both[len(index) :]

    def _at(self, index: Index, column: Expr) -> Index:
        return (*index[: self.axis], column, *index[self.axis :])

    def _lift(self, index: Index, heads: Index) -> tuple[Expr, Expr, Expr, Index]:
        """(a logit, the reduction in it, one term of that, the place of the term).

        A sum of sums is one sum, and likewise for maxima. A bare product is its own only term.
        """
        logit = self.lifter.at(self.logits, self._at(index, self.key), self.time)
        own = [c for c in find(Op.CLOSED, logit) if c.attr.node is self.root]
        if len(own) != 1 or self.key not in own[0].free or own[0].attr.kind == "min":
            tiles.require_visible(self.scene, self.lifter, self.key, Role.LOGITS, "logits", logit)
            raise Unrelated("the sum over heads is not used once")
        term = own[0]
        places: list[Expr] = []
        while (pool := self._pool(term, own[0].attr.kind)) is not None:
            level, extent = len(places), self.lifter.extent(pool)
            place = (*heads[level:], *digits.fresh([extent], f"h{level}"))[0]
            inner = self.lifter.open(pool, place)
            is_product = not any(tiles.is_product(c, self.key) for c in find(Op.CLOSED, inner))
            if is_product and (places or self.root not in self.scene.survey.indexer):
                break
            term = scalar.substitute(term, {pool: inner})
            places.append(place)
        return logit, own[0], term, tuple(places)

    def _pool(self, term: Expr, kind: str) -> Expr | None:
        """The reduction that `term` is, but for roundings and, in a sum, a fixed scale."""
        parts = factors.flatten(term, lambda e: kind == "sum" or factors.is_rounding(e))
        pool, *others = [f for f in parts if not f.static] or [term]
        return pool if not others and pool.op == Op.CLOSED and pool.attr.kind == kind else None

    def fusion(self, is_ranked: bool) -> Fusion:
        scene, lifter, key = self.scene, self.lifter, self.key
        logit, closed, term, _ = self._lift(self.index, self.heads)
        is_weight = bool(scene.survey[self.root] & Role.PROBABILITIES)
        if is_weight and all(key in c.free for c in find(Op.CLOSED, term)):
            raise Unrelated("the probabilities are summed along the keys")
        products = tiles.Products(scene, lifter, key)
        term = lifter.close(products.extract(term))
        if not (is_weight and self.root in scene.survey.after_narrow_peak):
            term = factors.without_roundings(term, products.slots)
        tiles.require_visible(scene, lifter, key, Role.SOFT, "per-head scores", term)
        keys = [d.k for d in products.dots]
        caches = tiles.require_cache(scene, lifter, key, "keys", *keys)
        self._require_sole_use([c.attr.node for c in products.closed], is_weight)
        logit = lifter.close(scalar.substitute(logit, {closed: HEAD_SUM}))
        draft = indexer_steps.Draft(
            axes=digits.variables(*self.index),
            heads=digits.variables(*self.heads),
            key=key,
            dots=products.dots,
            pool=closed.attr.kind,
            term=term,
            logit=logit,
            root=self.root,
        )
        _mask(draft)
        is_gathered = bool(find(Op.INDEX, *keys))
        if self.root in scene.survey.indexer:
            if any(depends(k, draft.heads) for k in keys):
                raise Unrelated("the heads do not share one key")
            if not (is_gathered or is_ranked or draft.live is not TRUE):
                raise Unrelated("the keys are neither gathered nor masked, and none is selected")
        elif not is_gathered:
            operands = refs(*(x for d in products.dots for x in (d.q, d.k)))
            inputs = [ref.base for ref in operands if scene.memory.is_input(ref.base)]
            if any(scene.memory.rank(x) == 2 for x in inputs):
                raise Unrelated("the product is with a plain matrix, as a router's is")
        rank, top, outputs = self._outputs()
        steps = indexer_steps.steps(scene, draft, rank, outputs)
        scene.sizes.fix_divisors(spec.expressions(steps), caches)
        return Fusion("indexer", steps, [top], self.root, list(lifter.seen))

    def _require_sole_use(self, products: list[Node], is_weight: bool) -> None:
        """What is pooled may also go to an attention, which is an op of its own."""
        scene, ends = self.scene, self.scene.survey.attention
        others: list[Node] = []
        if self.root not in products:
            roots = [nodes.producer(self.root)]
            _, others = survivors.frontier(scene, products, roots, ends, "per-head scores")
            is_shared = is_weight or any(x in ends for x in others)
            others = [] if is_shared else [x for x in others if x not in self.lifter.seen]
        if self.selection:
            others += survivors.frontier(scene, [self.root], [self.selection], [], "logits")[1]
        if others:
            advice = "drop this use of the scores"
            raise Decline("the scores are also reduced here", others[0], advice)

    def _outputs(self) -> tuple[Expr | None, Node, tuple[Store, ...]]:
        if not self.selection:
            at = self._at(self.index, self.key)
            return None, self.logits, (self.scene.result(Result(self.logits), at, LOGIT, self.key),)
        rank = var(Axis.RANK, self.scene.sizes.of(nodes.arguments(self.selection)["k"]))
        return rank, *ranking.outputs(self.scene, self.selection, self._at(self.index, rank), rank)


def _mask(draft: indexer_steps.Draft) -> None:
    """Find which keys must be scored, and what the others score: one known number."""
    slots = frozenset(map(spec.dot_slot, range(len(draft.dots))))
    inner = masks.dead(draft.term, draft.key, slots)
    if inner.fills == {-math.inf} and not depends(inner.condition, draft.heads):
        dead = scalar.substitute(draft.logit, {HEAD_SUM: scalar.NEG_INF})
        if dead is scalar.NEG_INF and _is_filled(draft.term, inner.condition):
            draft.logit = scalar.where(inner.condition, dead, draft.logit)
    outer = masks.dead(draft.logit, draft.key, frozenset([HEAD_SUM]))
    if outer.condition is not FALSE and len(outer.fills) == 1:
        (fill,) = outer.fills
        if not math.isnan(fill):
            draft.live, draft.fill = scalar.negate(outer.condition), const(fill)
    if not depends(draft.logit, [HEAD_SUM]):
        raise Unrelated("the logits are constant")
    facts = scalar.conjuncts(draft.live)
    draft.term = masks.assume(draft.term, facts)
    draft.logit = factors.without_roundings(masks.assume(draft.logit, facts), [HEAD_SUM])


def _is_filled(term: Expr, condition: Expr) -> bool:
    return masks.assume(term, [condition, *scalar.conjuncts(condition)]) is scalar.NEG_INF
