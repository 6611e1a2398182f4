"""Rewrites of the traced graph that leave fewer forms for the lifter to know."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged import ops
from compile_paged.passes import delay, flex, memory, nodes, softmaxes
from compile_paged.passes.editing import adder, evaluate
from compile_paged.passes.memory import Memory
from compile_paged.torch_compat import is_erased, schema_of

aten = torch.ops.aten
_DEVICE_SDPAS = {
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
}


def normalise(graph: Graph) -> None:
    """Runs under the fake mode of the trace."""
    for node in reversed(graph.nodes):  # what autograd saves, and unused results of an expansion
        is_extra = nodes.name(node) == "detach" or flex.is_part(node)
        if is_extra and not node.users and not nodes.written(node):
            graph.erase_node(node)
    for node in list(graph.nodes):
        if is_erased(node):
            continue
        if nodes.schema(node) and nodes.is_tensor(node.kwargs.get("out")):
            _without_out(node)
        elif nodes.name(node) in ("all", "any"):
            softmaxes.by_maximum(node)
        elif node.target in (aten.bmm.default, aten.mm.default):
            softmaxes.distribute(node)
        elif nodes.name(node) == "_softmax":
            softmaxes.write_out(node)
        elif nodes.schema(node) and nodes.name(node) in _DEVICE_SDPAS:
            _portable_sdpa(node)
    _name_sizes(graph)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    known = Memory(graph) if copies else None
    for node in copies:
        if known and _in_place(node, known):
            known = Memory(graph)
    delay.delay_writes(graph)


def _name_sizes(graph: Graph) -> None:
    """Give a node to each size that depends on data, so that a fused op can be passed it."""
    values = (nodes.value(node) for node in graph.nodes)
    named = {x.node.expr for x in values if isinstance(x, torch.SymInt)}
    for node in list(graph.nodes):
        for dim, n in enumerate(nodes.value(node).shape if nodes.is_tensor(node) else ()):
            is_symbol = isinstance(n, torch.SymInt) and n.node.expr.is_Symbol
            if is_symbol and n.node.expr not in named and node.op != "placeholder":
                named.add(n.node.expr)
                adder(node.next)(aten.sym_size.int, node, dim)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _sibling(packet: str, arguments: list[str]) -> Any:
    """The overload of `packet` that has these arguments."""
    found = getattr(aten, packet, None)
    overloads = (getattr(found, name) for name in found.overloads()) if found else ()
    plain = (op for op in overloads if not any(a.is_out for a in schema_of(op).arguments))
    return next((op for op in plain if _signature(schema_of(op)) == arguments), None)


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
    add = adder(node)
    value = add(pure, *node.args, **{k: v for k, v in node.kwargs.items() if k != "out"})
    if str(nodes.value(value).shape) == str(nodes.value(out).shape):
        _replace(node, add(aten.copy_.default, out, value))
    else:
        node.graph.erase_node(value)


def _portable_sdpa(node: Node) -> None:
    """A graph that was traced to ATen before it came here holds one device's form of SDPA."""
    given, used = nodes.arguments(node), [u for u in node.users if u.users]
    query, key, _ = operands = [given[name] for name in ("query", "key", "value")]
    is_square = statically_known_true(nodes.value(query).shape[-2] == nodes.value(key).shape[-2])
    is_aligned = is_square or not given["is_causal"] or nodes.value(query).is_cpu
    if given["dropout_p"] or not is_aligned or [u.args[1:] for u in used] != [(0,)]:
        return
    mask = given.get("attn_mask", given.get("attn_bias"))
    new = adder(node)(
        ops.SDPA, *operands, mask, 0.0, given["is_causal"], scale=given["scale"], enable_gqa=True
    )
    if str(nodes.value(new).stride()) != str(nodes.value(used[0]).stride()):
        node.graph.erase_node(new)
        return
    used[0].replace_all_uses_with(new)
    for dead in [*node.users, node]:
        node.graph.erase_node(dead)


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
            evaluate(nodes.producer(view))
        evaluate(view)
    _replace(copy, target)
    return True


def _accesses(known: Memory, storage: Node) -> list[Node]:
    users = (u for alias in known.aliases[storage] for u in nodes.readers(alias))
    return [u for u in users if not memory.is_view(u)]
