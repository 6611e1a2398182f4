"""A graph's values in the user's terms: names, lines and sizes."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import source_of
from compile_paged.passes.fusion import Result
from compile_paged.passes.memory import Ref
from compile_paged.report.records import code_at
from compile_paged.torch_compat import hint, source_name

_ASSIGNED = re.compile(r"([\w.]+) = ")
_LARGE = 65_537  # a prime, and so a multiple of no other extent
_LAST_WORD = re.compile(r"([^\W\d]\w*)([\W\d]*)$")


class Names:
    """Names that are the same in every layer, so that equal layers read alike."""

    def __init__(self, original: GraphModule, traced: GraphModule) -> None:
        inputs = (g.graph.find_nodes(op="placeholder") for g in (original, traced))
        self._inputs = {new: input_name(old) for old, new in zip(*inputs, strict=True)}

    def __call__(self, x: Any) -> str:
        """`x` is a node, or whatever else names a buffer."""
        if isinstance(x, Result):
            return "out"
        x = x.base if isinstance(x, Ref) else x
        if not isinstance(x, Node):
            return str(x)
        if x in self._inputs:
            return self._inputs[x]
        assigned = _ASSIGNED.match(code_at(source_of(x)))
        if assigned:
            return assigned[1]
        return nodes.name(x).strip("_").replace("local_scalar_dense", "item")


def input_name(placeholder: Node) -> str:
    """The last word of a path such as `L['self']._modules['3']._buffers['k_cache']`.

    A subscript after it counts layers if the tensor holds data, and otherwise tells inputs apart.
    """
    if not (last := _LAST_WORD.search(source_name(placeholder))):
        return placeholder.name
    if last[1].startswith("___stack"):  # it was on Python's stack at a graph break
        return "a tensor"
    dtype = getattr(placeholder.meta.get("example_value"), "dtype", None)
    is_index = dtype in (torch.int32, torch.int64)
    return last[1] + "".join(re.findall(r"\[\d+\]", last[2])) * is_index


def is_view(node: Node) -> bool:
    """Whether the node computes nothing: it is a view, or one result of several."""
    is_part = nodes.producer(node) is not node
    return is_part or (memory.parent(node) is not None and not memory.changes_data(node))


def maker(node: Node) -> Node:
    """The node that computes what this one shows."""
    while is_view(node):
        node = memory.parent(node) or nodes.producer(node)
    return node


def extents(node: Node) -> list[int | None]:
    """Those of the traced call. None where one depends on a tensor's contents."""
    return list(map(hint, nodes.value(node).shape))


def elements(node: Node) -> int:
    """For comparing tensors. An extent that depends on a tensor's contents counts as large."""
    return math.prod(_LARGE if n is None else n for n in extents(node))


def bytes_of(node: Node) -> int | None:
    return None if None in extents(node) else elements(node) * nodes.value(node).element_size()


def type_of(node: Node) -> str:
    """As in "bfloat16[8, 32, 128]"."""
    example = nodes.value(node)
    shape = ", ".join("?" if n is None else str(n) for n in extents(node))
    return f"{str(example.dtype).removeprefix('torch.')}[{shape}]"
