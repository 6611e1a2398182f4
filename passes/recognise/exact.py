"""What a write computes itself: only that of which a kernel gives eager's every bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from compile_paged.passes import nodes
from compile_paged.passes.fusion import Scene
from compile_paged.passes.lift.lifter import Index

_STEPS = ("round", "floor", "ceil", "trunc")
OPERATIONS = {
    *("clone", "_to_copy", "copy", "cat", "stack", "repeat", "flip", "constant_pad_nd", "where"),
    *("masked_fill", "masked_select", "nan_to_num", "mul", "div", "reciprocal", "neg", "abs"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "amax", "amin", "max", "min"),
    *(*_STEPS, "add", "sub", "rsub", "index_put", "zero", "fill"),
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "lift_fresh_copy"),
    *("full", "full_like", "new_full", "scalar_tensor", "empty", "empty_like", "new_empty"),
    *nodes.GATHERS,
}


def is_exact(node: Node) -> bool:
    """Maths libraries differ in the last place, but not in a scale such as 2 ** ceil(log2(x))."""
    if not nodes.value(node).is_floating_point():
        return True
    name = nodes.name(node)
    if name == "log2":
        users = [] if nodes.written(node) else nodes.readers(node)
        return bool(users) and all(nodes.name(user) in _STEPS for user in users)
    if name == "exp2" or (name == "pow" and nodes.arguments(node)["self"] == 2):
        return _is_whole(nodes.operands(node)[0])
    return name in OPERATIONS and nodes.arguments(node).get("alpha", 1) == 1  # which eager fuses


def _is_whole(x: Any) -> bool:
    if not nodes.is_tensor(x):
        return x is None or isinstance(x, int) or (isinstance(x, float) and x.is_integer())
    if not nodes.value(x).is_floating_point() or nodes.name(x) in _STEPS:
        return True
    keeps = ("_to_copy", "neg", "add", "sub", "clamp", "clamp_min", "clamp_max")
    return nodes.name(x) in keeps and all(map(_is_whole, x.args))


def inlining(scene: Scene) -> Callable[[Node, Index], bool]:
    """Look inside quantisation and packing; leave projections, norms and RoPE."""

    def inline(node: Node, index: Index) -> bool:
        if node in scene.replaced or not nodes.is_tensor(node):
            return False
        if nodes.name(node) in ("add", "sub", "rsub") and nodes.value(node).is_floating_point():
            shapes = map(scene.sizes.shape, nodes.operands(node))
            if sum(shape == scene.sizes.shape(node) for shape in shapes) > 1:
                return False
        return is_exact(node)

    return inline
