"""An operation with no rule is lifted through PyTorch's own decomposition of it.

The decomposition is traced on the side. The graph keeps the operation, for code that does not fuse.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged import torch_compat
from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift.lifter import NO_RULE, Call, Index, Lifter, rule
from compile_paged.passes.memory import Memory, Ref

_traces: weakref.WeakKeyDictionary[Node, Graph | None] = weakref.WeakKeyDictionary()
_OPAQUE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}


@rule(NO_RULE)
def _decomposed(call: Call, index: Index) -> Expr:
    whole = nodes.producer(call.node)
    callers = call.lifter.callers if isinstance(call.lifter, _Inside) else ()
    if whole not in _traces:
        _traces[whole] = _trace(whole)
    refusal = Decline(f"{nodes.label(whole)} is not an operation that can be fused")
    if (graph := _traces[whole]) is None or whole.target in callers:
        raise refusal
    results = torch_compat.tree_leaves(graph.output_node().args)
    inside = _Inside(call, graph, (*callers, whole.target), refusal)
    result = results[0 if whole is call.node else call.node.args[1]]  # type: ignore[index]
    element = inside.at(result, index, len(graph.nodes))
    if inside.bodies:  # a reduction must be one of the graph's, to be loaded if it stays closed
        raise refusal
    return scalar.cast(element, call.dtype)


def _definition(node: Node) -> Callable[..., Any] | None:
    """Only those that are pointwise or that the next compiler uses too: others may add guards."""
    op: Any = node.target
    if not isinstance(op, torch_compat.OpOverload) or _OPAQUE.intersection(op.tags):
        return None
    if nodes.written(node):
        op = nodes.out_of_place(node)
    if op is None or op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    shapes = [str(nodes.value(x).shape) for x in nodes.operands(node)]
    is_unary = shapes == [str(getattr(nodes.value(node), "shape", None))]
    # Older versions of torch leave some functions of one tensor without the tag.
    is_wanted = is_unary or torch.Tag.pointwise in op.tags or op in _core_decompositions()
    return torch_compat.decomposition_table.get(op) if is_wanted else None


@functools.cache
def _core_decompositions() -> frozenset[object]:
    return frozenset(torch_compat.core_decompositions())


def _trace(node: Node) -> Graph | None:
    """A graph whose placeholders stand for the node's inputs, in order."""
    inputs = node.all_input_nodes
    mode = torch_compat.detect_fake_mode([nodes.value(x) for x in (node, *inputs)])
    if (definition := _definition(node)) is None or mode is None:
        return None

    def run(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return torch_compat.tree_leaves(definition(*args, **kwargs))  # type: ignore[misc, arg-type]

    # Tracing tells tensors apart by identity, and a write gives back the tensor that it was given.
    with mode, torch.no_grad(), torch_compat.disable_autocast():
        values = [nodes.value(x).detach() if nodes.is_tensor(x) else nodes.value(x) for x in inputs]
        try:
            graph: Graph = make_fx(run)(*values).graph
        except (RuntimeError, NotImplementedError, TypeError):  # it branches on data, say
            return None
    results = torch_compat.tree_leaves(graph.output_node().args)
    return graph if all(map(nodes.is_tensor, results)) else None


class _Inside(Lifter):
    """Lifts a decomposition. None of its tensors will exist, so all must be looked into."""

    def __init__(
        self, call: Call, graph: Graph, callers: tuple[object, ...], refusal: Decline
    ) -> None:
        outer = call.lifter
        super().__init__(Memory(graph), outer.sizes, outer.horizon, lambda *_: True)
        self.call, self.callers, self.refusal = call, callers, refusal
        self.speculative = outer.speculative
        inputs = nodes.producer(call.node).all_input_nodes
        self.given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))

    def at(self, node: Node, index: Index, time: int | None = None) -> Expr:
        if node not in self.given:
            return super().at(node, index, time)
        if self.speculative != self.call.lifter.speculative:
            raise self.refusal
        return self.call.read(self.given[node], index)

    def leaf(self, node: Node, index: Index, ref: Ref) -> Expr:
        raise self.refusal

    def overwriter(self, e: Expr) -> Node | None:
        return None  # the caller checks the whole result

    def materialise(self, closed: Expr) -> Expr:
        raise self.refusal

    def is_plain_view(self, node: Node) -> bool:
        return False
