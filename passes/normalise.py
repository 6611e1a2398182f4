"""Rewrites of the traced graph that leave fewer forms for the lifter to know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged.passes import memory, nodes
from compile_paged.passes.memory import Memory

aten = torch.ops.aten


def normalise(graph: Graph) -> None:
    """Runs under the fake mode of the trace."""
    for node in list(graph.nodes):
        if nodes.schema(node) and nodes.is_tensor(node.kwargs.get("out")):
            _without_out(node)
        elif nodes.name(node) == "_softmax":
            _softmax_by_parts(node)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    known = Memory(graph) if copies else None
    for node in copies:
        if known and _in_place(node, known):
            known = Memory(graph)


def _adder(beside: Node) -> Callable[..., Node]:
    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        with beside.graph.inserting_before(beside):
            node = beside.graph.call_function(target, args, kwargs)
        node.meta["stack_trace"] = beside.meta.get("stack_trace")
        _evaluate(node)
        return node

    return add


def _evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), nodes.value)
    node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator, misc, arg-type]


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _sibling(packet: str, arguments: list[str]) -> Any:
    """The overload of `packet` that has these arguments."""
    found = getattr(aten, packet, None)
    overloads = (getattr(found, name) for name in found.overloads()) if found else ()
    plain = (op for op in overloads if not any(a.is_out for a in op._schema.arguments))
    return next((op for op in plain if _signature(op._schema) == arguments), None)


def _signature(schema: torch.FunctionSchema) -> list[str]:
    return [f"{a.type} {a.name}" for a in schema.arguments if not a.is_out]


def _without_out(node: Node) -> None:
    """f(x, out=y) is y.copy_(f(x))."""
    schema, name = nodes.schema(node), nodes.name(node)
    assert schema is not None
    pure = _sibling(name, _signature(schema))
    out: Any = node.kwargs["out"]
    same = all(nodes.value(x).dtype == nodes.value(out).dtype for x in nodes.operands(node)[:1])
    if pure is None or not same:
        return
    add = _adder(node)
    value = add(pure, *node.args, **{k: v for k, v in node.kwargs.items() if k != "out"})
    if str(nodes.value(value).shape) == str(nodes.value(out).shape):
        _replace(node, add(aten.copy_.default, out, value))
    else:
        node.graph.erase_node(value)


def _softmax_by_parts(node: Node) -> None:
    """softmax(cat(a, b)) is cat(exp(a - m), exp(b - m)) / l, so each part has its own statistics.

    That matters when each part goes on to a product of its own.
    """
    source: Any = node.args[0]
    while nodes.name(source) == "_to_copy":
        source = source.args[0]
    example, user = nodes.value(node), node
    while len(user.users) == 1 and nodes.name(next(iter(user.users))) in ("_to_copy", "clone"):
        user = next(iter(user.users))
    cuts = [u for u in user.users if nodes.name(u) in ("slice", "split", "split_with_sizes")]
    if nodes.name(source) != "cat" or not cuts or (len(cuts) == 1 and nodes.is_tensor(cuts[0])):
        return
    dim = int(node.args[1]) % example.ndim  # type: ignore[arg-type]
    given = nodes.arguments(source)
    sizes = [nodes.value(x).shape for x in given["tensors"]]
    if given["dim"] % example.ndim != dim or example.dtype == torch.float64:
        return
    if not all(len(s) == example.ndim and statically_known_true(s[dim] > 0) for s in sizes):
        return
    step = source
    while step is not node:
        if nodes.written(step := step.next):
            return
    add = _adder(node)

    def fold(op: Any, parts: list[Node]) -> Node:
        return parts[0] if len(parts) == 1 else add(op, parts[0], fold(op, parts[1:]))

    parts = [add(aten._to_copy.default, x, dtype=torch.float32) for x in given["tensors"]]
    peak = fold(aten.maximum.default, [add(aten.amax.default, x, [dim], True) for x in parts])
    parts = [add(aten.exp.default, add(aten.sub.Tensor, x, peak)) for x in parts]
    mass = fold(aten.add.Tensor, [add(aten.sum.dim_IntList, x, [dim], True) for x in parts])
    whole = add(aten.cat.default, [add(aten.div.Tensor, x, mass) for x in parts], dim)
    layout = {"dtype": example.dtype, "memory_format": torch.contiguous_format}
    result = add(aten._to_copy.default, whole, **layout)
    result.meta["val"] = example  # the views of it share this storage
    _replace(node, result)


def _in_place(copy: Node, known: Memory) -> bool:
    """cache.copy_(cache.index_put(...)) is cache.index_put_(...)."""
    target, source = nodes.operands(copy)[0], nodes.operands(copy)[-1]
    update = known.base[source]
    if nodes.name(update) not in nodes.INDEXED or not known.is_input(target):
        return False
    old, *others = nodes.operands(update)
    storage, schema = known.storage[target], nodes.schema(update)
    assert schema is not None
    mutating = _sibling(f"{nodes.name(update)}_", _signature(schema))
    tensors = [nodes.value(x) for x in (target, source, old, update)]
    if mutating is None or known.storage[old] is not storage or known.writes(update):
        return False
    layouts = {(str(x.numel()), x.dtype, x.is_contiguous()) for x in tensors}
    if layouts != {(str(tensors[0].numel()), tensors[0].dtype, True)}:
        return False
    if str(tensors[0].shape) != str(tensors[1].shape):
        return False
    if str(tensors[0].storage_offset()) != str(tensors[2].storage_offset()):
        return False
    # Nothing may see the old cache after the update, nor the new tensor after a later write.
    start, end = known.position[update], known.position[copy]
    later = [known.position[w] for w in known.writes(target) if known.position[w] > end]
    if any(known.storage[x] is storage for x in others) or any(
        start < known.position[u] < end for u in _accesses(known, storage)
    ):
        return False
    last = min(later, default=len(known.position) - 1)
    if any(known.position[u] >= last for u in _accesses(known, update)):
        return False
    update.target = mutating
    for view in known.aliases[update]:
        if not nodes.is_tensor(nodes.producer(view)):
            _evaluate(nodes.producer(view))
        _evaluate(view)
    _replace(copy, target)
    return True


def _accesses(known: Memory, storage: Node) -> list[Node]:
    users = (u for alias in known.aliases[storage] for u in nodes.readers(alias))
    return [u for u in users if memory.parent(u) is None or nodes.written(u)]
