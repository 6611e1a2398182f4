"""A graph's symbolic sizes, as SymPy expressions."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from compile_paged.passes import nodes


def formula(x: Any) -> sympy.Expr:
    """An int, a SymInt, or a node that holds one."""
    x = nodes.value(x) if isinstance(x, Node) else x
    return x.node.expr if isinstance(x, torch.SymInt) else sympy.Integer(x)


def dimensions(x: Any) -> tuple[Any, ...]:
    """The integers in a graph's input."""
    return (*x.shape, *x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else (x,)


def symbols(node: Node) -> set[sympy.Symbol]:
    value = nodes.value(node)
    return set(free_symbols(value)) if isinstance(value, (torch.Tensor, torch.SymInt)) else set()
