"""A retraced graph as a module for the next compiler, and the modes in which it runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from compile_paged import ops, torch_compat
from compile_paged.passes import gradients, nodes
from compile_paged.torch_compat import LazyGraphModule, TracingContext


def of(
    gm: GraphModule, constants: GraphModule | dict[str, Any], graph: Graph, salt: str
) -> GraphModule:
    """`graph` as a module that the next compiler takes for Dynamo's `gm`."""
    for node in graph.find_nodes(op="call_function", target=ops.SDPA):
        node.target = torch.ops.aten.scaled_dot_product_attention.default
    if needs_grad := any(node.meta.get("needs_grad") for node in graph.nodes):
        gradients.exempt(graph)
    if any(nodes.name(node) == "_local_scalar_dense" for node in graph.nodes):
        # `narrow` reads a host tensor without `.item()`, so Dynamo never allowed such reads.
        TracingContext.get().fake_mode.allow_scalar_outputs = True  # type: ignore[union-attr]
    result = LazyGraphModule(constants, graph)  # or Inductor generates its code five times
    for old, new in zip(*(g.find_nodes(op="placeholder") for g in (gm.graph, graph)), strict=True):
        torch_compat.inherit_source(old, new)
    torch_compat.inherit_notes(gm, result)
    torch_compat.unregister_buffers(result)
    result.meta["needs_grad"] = needs_grad
    # AOTAutograd's cache key misses the values of constants.
    result.paged_key = hashlib.sha256(f"{salt}{gm.code}".encode()).hexdigest()  # type: ignore[assignment]
    return result


@contextlib.contextmanager
def modes(needs_grad: bool) -> Iterator[None]:
    """A retraced graph holds its casts already, and has one grad mode throughout."""
    with torch.set_grad_enabled(needs_grad), torch_compat.disable_autocast():
        yield


def without_autocast(run: Callable[..., Any], needs_grad: bool = False) -> Callable[..., Any]:
    if not torch_compat.is_any_autocast_enabled() and torch.is_grad_enabled() == needs_grad:
        return run

    @functools.wraps(run, updated=())
    def call(*args: Any) -> Any:
        with modes(needs_grad):
            return run(*args)

    return call
