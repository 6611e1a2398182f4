"""Rewrites of the traced graph that leave fewer forms for the lifter to know."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged import ops
from compile_paged.passes import flex, memory, nodes
from compile_paged.passes.memory import Memory
from compile_paged.torch_compat import schema_of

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
        if node._erased:
            continue
        if nodes.schema(node) and nodes.is_tensor(node.kwargs.get("out")):
            _without_out(node)
        elif nodes.name(node) == "_softmax":
            _softmax_by_parts(node)
        elif nodes.schema(node) and nodes.name(node) in _DEVICE_SDPAS:
            _portable_sdpa(node)
    _name_sizes(graph)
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


def _name_sizes(graph: Graph) -> None:
    """Give a node to each size that depends on data, so that a fused op can be passed it."""
    values = (nodes.value(node) for node in graph.nodes)
    named = {x.node.expr for x in values if isinstance(x, torch.SymInt)}
    for node in list(graph.nodes):
        for dim, n in enumerate(nodes.value(node).shape if nodes.is_tensor(node) else ()):
            is_symbol = isinstance(n, torch.SymInt) and n.node.expr.is_Symbol
            if is_symbol and n.node.expr not in named and node.op != "placeholder":
                named.add(n.node.expr)
                _adder(node.next)(aten.sym_size.int, node, dim)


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
    add = _adder(node)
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
    new = _adder(node)(
        ops.SDPA, *operands, mask, 0.0, given["is_causal"], scale=given["scale"], enable_gqa=True
    )
    if str(nodes.value(new).stride()) != str(nodes.value(used[0]).stride()):
        node.graph.erase_node(new)
        return
    used[0].replace_all_uses_with(new)
    for dead in [*node.users, node]:
        node.graph.erase_node(dead)


def _softmax_by_parts(node: Node) -> None:
    """The parts of softmax(cat(a, b)) are exp(a - m) / l and exp(b - m) / l.

    Where they are cut apart again, each can then go on to a product of its own.
    """
    source: Any = node.args[0]
    whole = node
    while nodes.name(source) == "_to_copy" and nodes.value(source).dtype == torch.float32:
        source = source.args[0]
    while len(whole.users) == 1 and nodes.name(next(iter(whole.users))) in ("_to_copy", "clone"):
        if nodes.value(whole).dtype != nodes.value(node).dtype:  # one conversion is made again
            break
        whole = next(iter(whole.users))
    example = nodes.value(whole)
    if nodes.name(source) != "cat" or nodes.value(node).dtype == torch.float64:
        return
    given, dim = nodes.arguments(source), nodes.arguments(node)["dim"] % example.ndim
    shapes = [nodes.value(x).shape for x in given["tensors"]]
    if given["dim"] % example.ndim != dim or any(len(s) != example.ndim for s in shapes):
        return
    cuts = _cuts(whole, dim, shapes)
    step = source
    while cuts and step is not whole and not nodes.written(step):
        step = step.next
    if len(set(cuts.values())) < 2 or step is not whole:
        return
    add = _adder(whole)

    def fold(op: Any, parts: list[Node]) -> Node:
        return functools.reduce(functools.partial(add, op), parts)

    parts = [add(aten._to_copy.default, x, dtype=torch.float32) for x in given["tensors"]]
    peak = fold(aten.maximum.default, [add(aten.amax.default, x, [dim], True) for x in parts])
    parts = [add(aten.exp.default, add(aten.sub.Tensor, x, peak)) for x in parts]
    mass = fold(aten.add.Tensor, [add(aten.sum.dim_IntList, x, [dim], True) for x in parts])
    layout = {"dtype": example.dtype, "memory_format": torch.contiguous_format}
    parts = [add(aten._to_copy.default, add(aten.div.Tensor, x, mass), **layout) for x in parts]
    for cut, i in cuts.items():
        views = _views(cut)[1:]
        cut.replace_all_uses_with(parts[i])
        for view in views:
            _evaluate(view)
    for dead in [*reversed(_views(whole)), node, source]:
        if not dead.users and not dead._erased:
            dead.graph.erase_node(dead)


def _views(node: Node) -> list[Node]:
    """`node` and all that views it, each after its source."""
    own = (u for u in node.users if nodes.declares_view(u) or not nodes.is_tensor(node))
    return [node, *(view for user in own for view in _views(user))]


def _cuts(whole: Node, dim: int, shapes: list[torch.Size]) -> dict[Node, int]:
    """Which part each view is, if `whole` is only ever read part by part."""
    example, views = nodes.value(whole), _views(whole)
    starts = [0, *itertools.accumulate(s[dim] * example.stride(dim) for s in shapes)]
    places = [str((s, example.stride(), at)) for s, at in zip(shapes, starts, strict=False)]
    found: dict[Node, int] = {}
    inside: set[Node] = set()
    for view in views:
        x = nodes.value(view)
        place = str((x.shape, x.stride(), x.storage_offset())) if nodes.is_tensor(view) else ""
        if view not in inside and place in places:
            found[view] = places.index(place)
            inside.update(_views(view))
        readers = [u for u in nodes.readers(view) if u not in views]
        escapes = any(u.op == "output" or nodes.written(u) for u in readers)
        if escapes or nodes.name(view) == "as_strided" or (readers and view not in inside):
            return {}
    return found if all(statically_known_true(s[dim] > 0) for s in shapes) else {}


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
    return [u for u in users if not memory.is_view(u)]
