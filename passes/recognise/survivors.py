"""Who else reads the scores. Fusing saves nothing unless every such reader goes too."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torch.fx import Node

from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Scene
from compile_paged.passes.memory import parent

MAX_FOLLOWED = 64  # a statistic that leads to more nodes is taken to be needed


def followers(scene: Scene, node: Node) -> list[Node]:
    """The readers of a node; after a write, those of every alias."""
    memory = scene.memory
    if not nodes.written(node):
        return nodes.readers(node)
    aliases = memory.aliases[memory.storage[nodes.written(node)[0]]]
    later = (u for a in aliases for u in nodes.readers(a))
    return [u for u in later if memory.position[u] > memory.position[node]]


def frontier(
    scene: Scene,
    products: Iterable[Node],
    roots: Collection[Node],
    ends: Collection[Node],
    what: str,
) -> tuple[list[Node], list[Node]]:
    """(the region from the products to the roots, the other reductions in which it ends)."""
    region = dict.fromkeys(products)
    reductions: dict[Node, None] = {}
    pending = list(region)
    while pending:
        node = pending.pop()
        for user in followers(scene, node):
            if user in region or user in roots or user in scene.replaced:
                continue
            if user in ends or scene.survey.does(user, Effect.REDUCES):
                reductions[user] = None
            elif _consumes(scene, user):
                reader = summary(node, region) if user.op == "output" else user
                raise needed(what, reader or node, returned=not reader)
            else:
                region[user] = None
                pending.append(user)
    return list(region), list(reductions)


def needed(what: str, node: Node, returned: bool = False) -> Decline:
    use = "returned" if returned else f"read by {nodes.label(node)}"
    return Decline(
        f"the {what} are also {use}, so they must be built in full",
        node,
        f"drop that use of the {what}, or keep only a maximum or a sum along the keys",
    )


def summary(node: Node, region: Collection[Node]) -> Node | None:
    """The first step towards `node` that is no part of an attention, such as `std` or `sort`."""
    found = None
    while inputs := [x for x in nodes.operands(node) if x in region]:
        computes = nodes.is_tensor(node) and not (parent(node) or nodes.is_pointwise(node))
        if computes and "softmax" not in nodes.name(node) and nodes.name(node) != "cat":
            found = node
        node = inputs[0]
    return found


def ancestors(scene: Scene, tensors: Iterable[Node], start: float) -> set[Node]:
    """The nodes from position `start` on that these tensors are computed from."""
    memory = scene.memory

    def sources(node: Node) -> Iterator[Node]:
        seen = (memory.ref(x, memory.position[node]).write for x in nodes.operands(node))
        return (x for x in (*node.all_input_nodes, *seen) if x and memory.position[x] >= start)

    return set(nodes.reach((x for x in tensors if memory.position[x] >= start), sources))


def outlives(scene: Scene, start: Node, absorbed: Collection[Node]) -> bool:
    """Whether something needs `start` once the absorbed nodes are gone."""

    def onwards(node: Node) -> list[Node]:
        return [x for x in followers(scene, node) if x not in absorbed and x not in scene.replaced]

    later = enumerate(nodes.reach(onwards(start), onwards))
    return any(count >= MAX_FOLLOWED or _consumes(scene, node) for count, node in later)


def _consumes(scene: Scene, node: Node) -> bool:
    return scene.memory.has_effect(node) or scene.survey.does(node, Effect.CONTRACTS)
