"""Which nodes a gradient flows through. Fused ops have none, so only those must stay as they are.

The retraced graph has no grad modes: what was read under `no_grad` is detached instead. It is then
differentiated op by op, unless a derivative was the user's own, which a trace does not hold.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from compile_paged import torch_compat
from compile_paged.passes import memory, nodes
from compile_paged.passes.memory import Memory
from compile_paged.torch_compat import HigherOrderOperator, OpOverload, OpOverloadPacket

_UNTRACED = ("hook", "retain_grad", "requires_grad", "backward")


def are_possible(gm: GraphModule) -> bool:
    targets = (node.target for node in gm.graph.nodes)
    return torch.is_grad_enabled() or torch_compat.set_grad_enabled in targets


def like(new: Tensor, old: Tensor) -> Tensor:
    """The fake `new`, which has no history, as much a leaf as `old` is."""
    if old.is_leaf or not old.requires_grad:
        return new.requires_grad_(old.requires_grad)
    with torch.enable_grad():
        return new.add_(new.new_zeros((), requires_grad=True))


def requiring(values: Any) -> list[Tensor]:
    return [x for x in torch_compat.tree_leaves(values) if getattr(x, "requires_grad", False)]


class Watch:
    """Follows autograd through a trace, for anything that the traced ops would not repeat."""

    def __init__(self) -> None:
        self.is_faithful = True
        self._seen: set[Any] = {None}

    def note(self, target: Any, arguments: Sequence[Any], result: Any) -> None:
        is_hidden = any(word in getattr(target, "__name__", str(target)) for word in _UNTRACED)
        if not (made := requiring(result)) and not is_hidden:
            return
        tensors = (x for x in (*arguments, *made) if isinstance(x, Tensor))
        is_wrapped = any(map(torch_compat.is_wrapper_subclass, tensors))
        self.is_faithful &= not (is_hidden or is_wrapped or isinstance(target, HigherOrderOperator))
        pending = [x.grad_fn for x in made] if self.is_faithful else []
        while pending:
            if (step := pending.pop()) not in self._seen:
                self._seen.add(step)
                pending += [before for before, _ in step.next_functions]  # type: ignore[union-attr]
                if isinstance(step, torch.autograd.function.BackwardCFunction):
                    self.is_faithful &= isinstance(target, (OpOverload, OpOverloadPacket))


def _downstream(graph: Graph, known: Memory, sources: set[Node]) -> set[Node]:
    found, tainted = set(sources), set[Node]()

    def carries(x: Node) -> bool:
        return x in found or (known.storage.get(x) in tainted and nodes.name(x) != "detach")

    for node in graph.nodes:
        value = nodes.value(node)
        is_real = not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex()
        passes_on = is_real and nodes.reads_data(node) and nodes.name(node) != "detach"
        if passes_on and any(map(carries, node.all_input_nodes)):
            found.add(node)
            tainted.update(known.storage[x] for x in nodes.written(node))
    return found


def mark(graph: Graph, requires_grad: Sequence[bool]) -> bool:
    """Set `needs_grad` on each node between an input that requires one and what outlives the call.

    The result says whether there is any.
    """
    placeholders = zip(graph.find_nodes(op="placeholder"), requires_grad, strict=True)
    if not (sources := {node for node, requires in placeholders if requires}):
        return False
    known = Memory(graph)
    carrying = _downstream(graph, known, sources)
    writes = [n for n in carrying if memory.changes_data(n)]
    pending = [n for n in writes if any(map(known.is_input, nodes.written(n)))]
    pending.append(graph.output_node())
    while pending:
        if (node := pending.pop()) in carrying and not node.meta.get("needs_grad"):
            node.meta["needs_grad"] = True
            pending += node.all_input_nodes
            pending += [write for x in nodes.operands(node) for write in known.writes(x)]
    return any(node.meta.get("needs_grad") for node in graph.nodes)


def exempt(graph: Graph) -> None:
    """Run each fused op under `no_grad`, since it may be given a tensor that was detached."""
    for node in [n for n in graph.nodes if "fusion" in n.meta]:
        with graph.inserting_before(node):
            graph.call_function(torch_compat.set_grad_enabled, (False,))
        with graph.inserting_after(node):
            graph.call_function(torch_compat.set_grad_enabled, (True,))
