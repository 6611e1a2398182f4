"""Adding nodes to a traced graph, each with its example value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from compile_paged.passes import nodes


def adder(beside: Node) -> Callable[..., Node]:
    """Adds calls just before a node, at its line of the user's code."""

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        with beside.graph.inserting_before(beside):
            node = beside.graph.call_function(target, args, kwargs)
        node.meta["stack_trace"] = beside.meta.get("stack_trace")
        evaluate(node)
        return node

    return add


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), nodes.value)
    node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator, misc, arg-type]
