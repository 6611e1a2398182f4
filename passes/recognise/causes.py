"""Name the operation that stopped a match, and tell near misses from ordinary code."""

from __future__ import annotations

import torch
from torch.fx import Node

from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Scene
from compile_paged.passes.lift.lifter import Lifter
from compile_paged.passes.memory import Ref
from compile_paged.passes.survey import Role

NO_DROPOUT = "call `model.eval()`, or pass `training=False` or `dropout_p=0`"
_SCALES_AND_MASKS = {"_to_copy", "clone", "mul", "div", "where", "masked_fill", "nan_to_num", "cat"}
_SOFTMAX = {"_softmax", "_safe_softmax", "exp", "exp2"}


def truncates(node: Node) -> bool:
    """Whole numbers from float arithmetic, as in position buckets: one bit off would be a step."""
    sources = [x for x in nodes.operands(node)[:1] if nodes.value(x).is_floating_point()]
    is_integer = nodes.value(node).dtype in (torch.int32, torch.int64)
    steps = is_integer or nodes.name(node) in ("floor", "ceil", "trunc", "round")
    return steps and any(nodes.is_pointwise(x) and nodes.name(x) != "_to_copy" for x in sources)


def hidden(scene: Scene, lifter: Lifter, ref: Ref, what: str) -> Decline:
    """The reason why a context-sized tensor had to be taken as it is."""
    node = ref.write or ref.base
    if ref not in lifter.opaque and scene.survey.does(node, Effect.CONTRACTS):
        return _second_product(scene, lifter, node, what)
    why = lifter.opaque.get(ref) or Decline(f"{nodes.label(node)} computes them", node)
    if why.node and ("dropout" in why.reason or nodes.name(why.node) == "bernoulli"):
        return Decline("`dropout` is applied to the probabilities", why.node, NO_DROPOUT)
    advice = f"keep the {what} pointwise, or move this step out of the attention"
    if truncates(node):
        reason = "makes whole numbers of float arithmetic, which no kernel repeats to the bit"
        why = Decline(f"{nodes.label(node)} {reason}", node)
    elif why.node and nodes.is_pointwise(why.node):
        advice = "write it with arithmetic, `exp`, `log`, `tanh` and `where`"
    if what in ("keys", "values"):
        advice = f"apply it before the {what} are written to the cache"
    return Decline(f"cannot see through the {what}: {why.reason}", why.node, why.advice or advice)


def _second_product(scene: Scene, lifter: Lifter, first: Node, what: str) -> Decline:
    weights = (nodes.value(scene.memory.base[x]).ndim < 3 for x in nodes.operands(first))
    later = [n for n in lifter.seen if scene.survey.does(n, Effect.CONTRACTS) and n is not first]
    later.sort(key=scene.memory.when)
    if any(weights) or what == "values" or len(later) < 2:
        other = "result" if what == "values" else "queries"
        return Decline(
            f"the {what} are projected after they are gathered",
            first,
            f"apply the weight to the {other} instead, or project before the cache write",
        )
    return Decline("a second product mixes the scores", later[0], "keep the scores pointwise")


def after_softmax(scene: Scene, lifter: Lifter, why: Decline) -> Decline:
    """The step between the softmax and the values that is neither a scale nor a mask."""
    for node in sorted(lifter.seen, key=scene.memory.when):
        role = scene.survey[node]
        is_weight = role & Role.PROBABILITIES and not role & Role.STATISTIC
        if is_weight and nodes.name(node) not in _SCALES_AND_MASKS | _SOFTMAX:
            return type(why)(
                f"{nodes.label(node)} changes the probabilities",
                node,
                "apply nothing but casts, scales and masks between the softmax and the values",
            )
    return why


def reads_pages(scene: Scene, root: Node) -> bool:
    """Whether the scores that `root` weighs by come from pages or from a cache with heads."""
    survey, time = scene.survey, scene.memory.position[root]

    def inputs(node: Node) -> list[Node]:
        return nodes.operands(scene.memory.ref(node, time).write or node)

    def scores(found: list[Node]) -> list[Node]:
        return [x for x in found if survey[x] & Role.SOFT]

    way = nodes.reach(scores(nodes.operands(root)), lambda x: scores(inputs(x) + nodes.operands(x)))
    sums = (x for x in way if survey.does(x, Effect.CONTRACTS | Effect.REDUCES))
    is_cached = any(survey[x] & Role.CACHED for node in sums for x in inputs(node))
    return is_cached or survey.does(root, Effect.ATTENDS)
