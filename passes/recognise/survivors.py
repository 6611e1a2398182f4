"""Who else reads the scores. Fusing saves nothing unless every such reader goes too."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.fusion import Scene
from compile_paged.passes.memory import parent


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
            if user in ends or scene.survey.reduces(user):
                reductions[user] = None
            elif scene.memory.has_effect(user) or nodes.name(user) in nodes.PRODUCTS:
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
    memory, found = scene.memory, set()
    pending = list(tensors)
    while pending:
        node = pending.pop()
        if node not in found and memory.position[node] >= start:
            found.add(node)
            seen = (memory.ref(x, memory.position[node]).write for x in nodes.operands(node))
            pending += [*node.all_input_nodes, *filter(None, seen)]
    return found


def outlives(scene: Scene, start: Node, absorbed: Collection[Node]) -> bool:
    """Whether something needs `start` once the absorbed nodes are gone."""
    seen, pending = {start}, [start]
    while pending:
        for user in followers(scene, pending.pop()):
            if user in seen or user in absorbed or user in scene.replaced:
                continue
            if (
                scene.memory.has_effect(user)
                or nodes.name(user) in nodes.PRODUCTS
                or len(seen) > 64
            ):
                return True
            seen.add(user)
            pending.append(user)
    return False
