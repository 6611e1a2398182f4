"""What is computed from each result of a top-k, such as -1 for a masked key, joins its op."""

from __future__ import annotations

from torch.fx import Node

from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import COLUMN, LOGIT, Store
from compile_paged.passes import nodes
from compile_paged.passes.fusion import Result, Scene
from compile_paged.passes.lift.lifter import Index, refs


def outputs(scene: Scene, topk: Node, index: Index, rank: Expr) -> tuple[Node, tuple[Store, ...]]:
    """(the node that the op replaces, its stores). `index` is that of one result."""
    if region := _epilogue(scene, topk):
        last = region[-1]
        lifter = scene.lifter(last, lambda x, _: x in region or not nodes.operands(x) or _counts(x))
        slots = {
            lifter.at(x, index): (scalar.cast(LOGIT, nodes.value(x).dtype), COLUMN)[x.args[1]]  # type: ignore[index]
            for x in topk.users
        }
        value = scalar.substitute(lifter.at(last, index), slots)
        if not find(Op.CLOSED, value) and not any(
            r.base in (*region, *topk.users) for r in refs(value)
        ):
            return last, (scene.result(Result(last), index, value, rank),)
    pair = enumerate((LOGIT, COLUMN))
    return topk, tuple(scene.result(Result(topk, i), index, x, rank) for i, x in pair)


def _counts(node: Node) -> bool:
    """Arithmetic on positions and lengths, which would otherwise take a launch of its own."""
    tensors = (node, *nodes.operands(node))
    return nodes.is_pointwise(node) and not any(nodes.value(x).is_floating_point() for x in tensors)


def _epilogue(scene: Scene, topk: Node) -> list[Node]:
    """Pointwise steps on the results, of which other code reads only the last."""
    if nodes.arguments(topk)["sorted"]:
        return []

    def layout(node: Node) -> object:
        return nodes.is_tensor(node) and (scene.sizes.shape(node), nodes.value(node).device)

    region: list[Node] = []
    closed = 0
    readers = {u for x in topk.users for u in nodes.readers(x)}
    node = topk.next
    while readers and not nodes.written(node) and node.op != "output":
        if node in readers:
            if not nodes.is_pointwise(node) or layout(node) != layout(next(iter(topk.users))):
                break
            region.append(node)
            readers.remove(node)
            closed = closed if readers or nodes.value(node).is_floating_point() else len(region)
            readers.update(nodes.readers(node))
        node = node.next
    return region[:closed]
