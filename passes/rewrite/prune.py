"""Remove what the fused ops made dead, including tensors that were kept only for their sizes."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from compile_paged.passes import memory, nodes
from compile_paged.passes.memory import Memory
from compile_paged.passes.nodes import SYMBOLIC
from compile_paged.torch_compat import PythonReferenceAnalysis, sympy_interp

_COUNTS = ("index", "nonzero", "masked_select")  # ops whose size is a count of true points


def _symbols(x: Any) -> set[sympy.Symbol]:
    if isinstance(x, torch.Tensor):
        return set().union(*map(_symbols, (*x.shape, *x.stride())))
    return x.node.expr.free_symbols if isinstance(x, SYMBOLIC) else set()  # type: ignore[no-any-return]


class _Liveness:
    def __init__(self, graph: Graph) -> None:
        self.memory = Memory(graph)
        self.data: set[Node] = set()
        self.shape: set[Node] = set()
        self.definition: dict[sympy.Symbol, Node] = {}
        for node in graph.nodes:
            if isinstance(nodes.value(node), SYMBOLIC) and nodes.value(node).node.expr.is_Symbol:
                self.definition.setdefault(nodes.value(node).node.expr, node)

    def is_husk(self, node: Node) -> bool:
        """Whether an empty tensor can stand in: every size is known without the node."""
        known = (self.definition.get(s) for s in _symbols(nodes.value(node)))
        position = self.memory.position
        return node.op == "call_function" and all(d and position[d] < position[node] for d in known)

    def keep(self, start: Node) -> None:
        pending = [(start, True)]
        while pending:
            node, for_data = pending.pop()
            if node in self.data or (not for_data and node in self.shape):
                continue
            is_view = memory.is_view(node)
            if not for_data and self.is_husk(node):
                self.shape.add(node)
                pending += [(self.definition[s], True) for s in _symbols(nodes.value(node))]
                continue
            (self.shape if is_view and not for_data else self.data).add(node)
            reads = nodes.reads_data(node) and (for_data or not is_view)
            for x in node.all_input_nodes:
                pending.append((x, reads or not nodes.is_tensor(x)))
                if reads and not is_view and nodes.is_tensor(x):
                    write = self.memory.ref(x, self.memory.position[node]).write
                    pending += [(write, True)] if write else []


def prune(graph: Graph) -> None:
    live = _Liveness(graph)
    checks = [node for node in graph.nodes if nodes.name(node) == "_assert_scalar"]
    for node in graph.nodes:
        if live.memory.has_effect(node) and nodes.name(node) != "_assert_scalar":
            live.keep(node)
    # A check on how many points a mask selects would cost a host sync, for a count nobody needs.
    counted = (n for n in graph.nodes if nodes.name(n) in _COUNTS and n not in live.data)
    counts = {
        s
        for n in counted
        for s in _symbols(nodes.value(n)).difference(
            *(_symbols(nodes.value(x)) for x in n.all_input_nodes)
        )
        if live.definition.get(s) not in live.data
    }
    for node in checks:
        if not any(_symbols(nodes.value(x)) & counts for x in node.all_input_nodes):
            live.keep(node)
    for node in reversed(list(graph.nodes)):
        if node in live.data:
            continue
        if node not in live.shape:
            graph.erase_node(node)
        elif live.is_husk(node):
            _hollow(node, live.definition)


def _hollow(node: Node, definition: dict[sympy.Symbol, Node]) -> None:
    example, tracer = nodes.value(node), GraphAppendingTracer(node.graph)
    symbols = {s: Proxy(definition[s], tracer) for s in _symbols(example)}

    def emitted(x: Any) -> Any:
        found = (
            sympy_interp(PythonReferenceAnalysis, symbols, x.node.expr)
            if isinstance(x, SYMBOLIC)
            else x
        )
        return found.node if isinstance(found, Proxy) else int(found)

    with node.graph.inserting_before(node):
        node.args = [emitted(n) for n in example.shape], [emitted(n) for n in example.stride()]
    node.target = torch.ops.aten.empty_strided.default
    node.kwargs = {"dtype": example.dtype, "device": example.device}
    node.meta.pop("unbacked_bindings", None)
