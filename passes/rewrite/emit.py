"""Build the graph that runs: the schedule's nodes, with an op call for each fusion."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from compile_paged import ops
from compile_paged.ir import codec
from compile_paged.passes import nodes
from compile_paged.passes.fusion import Fusion, Result, Scene, Scratch
from compile_paged.passes.rewrite.calls import OpCall
from compile_paged.passes.rewrite.schedule import Item

aten = torch.ops.aten


def emit(scene: Scene, order: Sequence[Item], calls: Mapping[Fusion | Scratch, OpCall]) -> Graph:
    graph = Graph()
    new: dict[Any, Node] = {}

    def add(origin: Node, target: Any, *args: Any, example: Any = None) -> Node:
        node = graph.call_function(target, args)
        node.meta.update(stack_trace=origin.meta.get("stack_trace"), val=example)
        return node

    def run(call: OpCall, fusion: Fusion) -> list[Node]:
        for name in call.inputs:
            if isinstance(name, Scratch) and name not in new:
                (new[name],) = run(calls[name], fusion)
        tensors = [new[name] for name in call.inputs]
        rest = [new[scene.sizes.definition[s]] for s in call.symbols], codec.encode(call.program)
        if call.written:
            node = add(
                fusion.anchor, ops.STORE, tensors[: call.written], tensors[call.written :], *rest
            )
        else:
            op = ops.PURE[fusion.kind if call is calls[fusion] else "mask_bounds"]
            node = add(fusion.anchor, op, tensors, *rest, example=[])
        node.meta["fusion"] = fusion
        examples = (r.example if isinstance(r, Result) else None for r in call.results)
        return [
            add(fusion.anchor, operator.getitem, node, i, example=x) for i, x in enumerate(examples)
        ]

    def select(topk: Node) -> None:
        """The op's top-k comes in any order."""
        values, columns, given = new[Result(topk, 0)], new[Result(topk, 1)], nodes.arguments(topk)
        if given["sorted"]:
            pair = add(topk, aten.sort.default, values, given["dim"], True, example=[])
            values, ranks = (add(topk, operator.getitem, pair, i) for i in range(2))
            columns = add(topk, aten.gather.default, columns, given["dim"], ranks)
        for user in topk.users:
            new[user] = (values, columns)[user.args[1]]  # type: ignore[index]
            new[user].meta["val"] = nodes.value(user)

    for item in order:
        if isinstance(item, Node):
            if item not in new:
                new[item] = graph.node_copy(item, new.__getitem__)
            continue
        new.update(zip(calls[item].results, run(calls[item], item), strict=True))
        for node in item.replaces:
            if Result(node, 0) in new:
                select(node)
            elif Result(node) in new:
                new[node] = new[Result(node)]
            else:  # a write, whose result is the view that it wrote to
                new[node] = _view(nodes.written(node)[0], graph, new)
    return graph


def _view(node: Node, graph: Graph, new: dict[Any, Node]) -> Node:
    if node not in new:
        new[node] = graph.node_copy(node, lambda x: _view(x, graph, new))
    return new[node]
