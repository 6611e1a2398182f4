"""Rewrites around a softmax that leave each sum over keys to one fused op."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from compile_paged.passes import editing, memory, nodes
from compile_paged.torch_compat import hint

aten = torch.ops.aten
MAX_SINKS = 8
_COPIES = ("_to_copy", "clone")
Add = Callable[..., Node]


def write_out(softmax: Node) -> None:
    """For one whose result is also pooled over queries or heads, or is only read in stretches."""
    example = nodes.value(softmax)
    if example.dtype == torch.float64 or not example.ndim or softmax.meta.get("needs_grad"):
        return
    scores, dim = nodes.operands(softmax)[0], nodes.arguments(softmax)["dim"] % example.ndim
    copies = [softmax]
    while len(users := list(copies[-1].users)) == 1 and nodes.name(users[0]) in _COPIES:
        copies += users
    add = editing.adder(softmax)
    is_changed = any(nodes.written(u) for view in _views(copies[-1]) for u in view.users)
    _equate_stretches(scores, copies[-1], dim)
    cuts, spare = ([], 0) if is_changed else _stretches(copies[-1], dim)
    bounds = [x for cut in cuts for x in nodes.producer(cut).all_input_nodes[1:]]
    if cuts and all(_hoist(x, softmax) for x in bounds):
        pieces = _pieces(softmax, scores, cuts, dim)
        parts = pieces or [_same_cut(add, scores, cut) for cut in cuts]
        sinks = [add(aten.slice.Tensor, scores, dim, -spare)] if spare else []
        for cut, part in zip(cuts, _by_parts(add, parts + sinks, dim), strict=False):
            _substitute(cut, _converted(add, part, copies))
        for dead in [*reversed(_views(copies[-1])), *reversed(copies[:-1])]:
            if not dead.users:
                dead.graph.erase_node(dead)
    elif _is_pooled(softmax):
        wide = add(aten._to_copy.default, scores, dtype=torch.float32)
        terms = _exp(add, wide, add(aten.amax.default, wide, [dim], True))
        weights = add(aten.div.Tensor, terms, add(aten.sum.dim_IntList, terms, [dim], True))
        _substitute(softmax, _converted(add, weights, [softmax]))
        softmax.graph.erase_node(softmax)


def distribute(product: Node) -> None:
    """(p - c * r) @ v is p @ v - (c * r) @ v, which is two attentions."""
    steps = [nodes.operands(product)[0]]
    while memory.is_view(steps[-1]) or nodes.name(steps[-1]) in _COPIES:
        steps.append(nodes.operands(steps[-1])[0])
    total, parts = steps[-1], nodes.operands(steps[-1])
    forms = {(str(nodes.value(x).shape), nodes.value(x).dtype) for x in (total, *parts)}
    if nodes.name(total) not in ("add", "sub") or len(parts) != 2 or len(forms) > 1:
        return
    is_private = all(len(x.users) == 1 and nodes.producer(x) is x for x in steps)
    keeps_values = all(nodes.value(x).dtype == nodes.value(total).dtype for x in steps)
    if not (is_private and keeps_values and all(map(_is_softmax, parts))):
        return
    if (
        total.kwargs
        or _is_written_between(total, product)
        or not nodes.value(total).is_contiguous()
    ):
        return
    add, results = editing.adder(product), []
    for part in parts:
        x = add(aten.clone.default, part, memory_format=torch.contiguous_format)
        for step in reversed(steps[:-1]):
            x = add(step.target, x, *step.args[1:], **step.kwargs)
        results.append(add(product.target, x, product.args[1]))
    _substitute(product, add(total.target, *results))
    for dead in (product, *steps):
        dead.graph.erase_node(dead)


def _is_softmax(x: Node) -> bool:
    if memory.is_view(x) or nodes.name(x) in (*_COPIES, "mul"):
        return any(map(_is_softmax, nodes.operands(x)))
    return nodes.name(x) == "_softmax"


def _is_written_between(first: Node, last: Node) -> bool:
    while first is not last and not nodes.written(first):
        first = first.next
    return first is not last


def by_maximum(test: Node) -> None:
    """All of a row is -inf if its maximum is, and that is a statistic which a kernel keeps."""
    given, (each,) = nodes.arguments(test), nodes.operands(test)
    form, scores = (nodes.name(test), nodes.name(each)), nodes.operands(each)
    is_compared = form in (("all", "eq"), ("any", "ne")) and each.args[1] == -math.inf
    if not (is_compared or form == ("all", "isneginf")) or not isinstance(given.get("dim"), int):
        return
    example = nodes.value(scores[0])
    is_filled = example.ndim and statically_known_true(example.shape[given["dim"]] > 0)
    if is_filled and example.is_floating_point() and list(each.users) == [test]:
        if nodes.written(each) or example.itemsize == 1:
            return
        add = editing.adder(each)
        peak = add(aten.amax.default, scores[0], [given["dim"]], given["keepdim"])
        _substitute(test, add(each.target, peak, *each.args[1:]))
        test.graph.erase_node(test)
        each.graph.erase_node(each)


def _exp(add: Add, x: Node, shift: Node) -> Node:
    return add(aten.exp.default, add(aten.sub.Tensor, x, shift))


def _hoist(size: Node, before: Node) -> bool:
    """Compute a size earlier, if it needs no later tensor."""
    if size > before:
        reads = nodes.is_tensor(size) or (nodes.operands(size) and nodes.reads_data(size))
        if reads or not all(_hoist(x, before) for x in size.all_input_nodes):
            return False
        before.prepend(size)
    return size is not before


def _same_cut(add: Add, scores: Node, cut: Node) -> Node:
    call = nodes.producer(cut)
    found = add(call.target, scores, *call.args[1:])
    return found if cut is call else add(cut.target, found, cut.args[1])


def _equate_stretches(scores: Node, whole: Node, dim: int) -> None:
    """Keys and values have sizes of their own. Where the slices of a softmax over a `cat` are as
    long as its pieces in this call, a guard says that they always are."""
    while nodes.is_pointwise(scores) and nodes.operands(scores):
        scores = nodes.operands(scores)[0]
    cuts = [x for x in nodes.readers(whole) if nodes.name(x) == "slice"]
    cuts.sort(key=lambda x: hint(nodes.value(x).storage_offset()) or 0)
    if nodes.name(scores) == "cat" and nodes.value(scores).ndim == nodes.value(whole).ndim:
        for piece, cut in zip(nodes.arguments(scores)["tensors"], cuts, strict=False):
            if nodes.value(piece).ndim == nodes.value(cut).ndim:
                guard_or_false(nodes.value(piece).shape[dim] - nodes.value(cut).shape[dim] == 0)


def _pieces(softmax: Node, x: Node, cuts: list[Node], dim: int) -> list[Node] | None:
    """The stretches of f(cat(a, b)) as f(a) and f(b), so that neither needs the other."""
    add = editing.adder(softmax)
    if _is_written_between(x, softmax) or nodes.value(x).ndim != nodes.value(softmax).ndim:
        return None
    if nodes.name(x) == "cat":
        tensors = nodes.arguments(x)["tensors"]
        shapes = ([str(nodes.value(y).shape) for y in ys] for ys in (tensors, cuts))
        return [_converted(add, y, [x]) for y in tensors] if operator.eq(*shapes) else None
    inputs = nodes.operands(x) if nodes.is_pointwise(x) and not memory.is_view(x) else []
    found = {y: parts for y in inputs if (parts := _pieces(softmax, y, cuts, dim))}
    if not found or torch.Tag.nondeterministic_seeded in x.target.tags:  # type: ignore[union-attr]
        return None
    for y in (y for y in inputs if y not in found and nodes.value(y).ndim):
        whole = y
        while nodes.value(whole).ndim < nodes.value(x).ndim:
            whole = add(aten.unsqueeze.default, whole, 0)
        if not statically_known_true(nodes.value(whole).shape[dim] == 1):
            found[y] = [_same_cut(add, whole, cut) for cut in cuts]

    def piece(i: int) -> Node:
        args, kwargs = map_arg((x.args, x.kwargs), lambda y: found[y][i] if y in found else y)
        return add(x.target, *args, **kwargs)

    return list(map(piece, range(len(cuts))))


def _by_parts(add: Add, parts: list[Node], dim: int) -> list[Node]:
    """Each part has a maximum and a sum of its own, so that one pass over its keys gives both."""
    parts = [add(aten._to_copy.default, x, dtype=torch.float32) for x in parts]
    peaks = [add(aten.amax.default, x, [dim], True) for x in parts]
    peak = functools.reduce(functools.partial(add, aten.maximum.default), peaks)
    masses = []
    for part, own in zip(parts, peaks, strict=True):
        shift = add(aten.clamp_min.default, own, torch.finfo(torch.float32).min)
        mass = add(aten.sum.dim_IntList, _exp(add, part, shift), [dim], True)
        masses.append(add(aten.mul.Tensor, mass, _exp(add, own, peak)))
    mass = functools.reduce(functools.partial(add, aten.add.Tensor), masses)
    return [add(aten.div.Tensor, _exp(add, x, peak), mass) for x in parts]


def _converted(add: Add, x: Node, like: list[Node]) -> Node:
    for node in like:
        example = nodes.value(node)
        x = add(aten._to_copy.default, x, dtype=example.dtype, device=example.device)
    return add(aten.clone.default, x, memory_format=torch.contiguous_format)


def _substitute(old: Node, new: Node) -> None:
    views = _views(old)[1:]
    old.replace_all_uses_with(new)
    for view in views:
        editing.evaluate(view)


def _views(node: Node) -> list[Node]:
    """`node` and all that views it or changes it in place, each after its source."""
    own = (
        u
        for u in node.users
        if nodes.declares_view(u) or nodes.written(u) == [node] or not nodes.is_tensor(node)
    )
    return [node, *(view for user in own for view in _views(user))]


def _is_pooled(node: Node) -> bool:
    """Whether a reduction reads it, or some function of each of its elements."""
    pending, seen = [node], {node}
    while pending:
        for view in _views(pending.pop()):
            for user in set(nodes.readers(view)) - seen:
                if nodes.name(user) in nodes.REDUCTIONS:
                    return True
                shapes = {str(nodes.value(x).shape) for x in (view, user) if nodes.is_tensor(x)}
                if nodes.is_pointwise(user) and len(shapes) == 1:
                    seen.add(user)
                    pending.append(user)
    return False


def _stretches(whole: Node, dim: int) -> tuple[list[Node], int]:
    """(the slices along `dim` through which alone `whole` is read, how many columns are left)."""
    example, readers = nodes.value(whole), nodes.readers(whole)
    if not all(nodes.name(u) in ("slice", "split", "split_with_sizes") for u in readers):
        return [], 0
    cuts = [x for u in readers for x in ([u] if nodes.is_tensor(u) else u.users)]
    views = [view for cut in cuts for view in _views(cut)]
    if any(u.op == "output" or nodes.name(u) == "as_strided" for x in views for u in x.users):
        return [], 0

    def starts_at(cut: Node, start: Any) -> bool:
        x, given = nodes.value(cut), nodes.arguments(cut)
        offset = x.storage_offset() - example.storage_offset()
        is_run = given["dim"] % x.ndim == dim and given.get("step", 1) == 1
        return is_run and statically_known_true(offset == start * example.stride(dim))

    found, start = [], 0
    while cut := next((x for x in cuts if x not in found and starts_at(x, start)), None):
        found.append(cut)
        start = start + nodes.value(cut).shape[dim]
    is_filled = all(statically_known_true(nodes.value(x).shape[dim] > 0) for x in found)
    left = example.shape[dim] - start
    spare = next((n for n in range(MAX_SINKS + 1) if statically_known_true(left == n)), None)
    is_tiled = is_filled and len(cuts) == len(found) > 1
    return (found, spare) if is_tiled and spare is not None else ([], 0)
