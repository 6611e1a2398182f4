"""Retrace Dynamo's graph into ATen, with softmax, SDPA and in-place writes kept whole."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from compile_paged import ops, torch_compat
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.memory import Memory
from compile_paged.passes.normalise import normalise
from compile_paged.torch_compat import (
    FakeTensor,
    TracingContext,
    enable_python_dispatcher,
    schema_of,
)

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_RESTRIDES = ("resize", "resize_as", "set", "as_strided")


class _Marking(PropagateUnbackedSymInts):
    """Swaps SDPA for a marker, since it would be traced as a different op on every device."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target not in (
            torch.nn.functional.scaled_dot_product_attention,
            _SDPA,
            _SDPA.overloadpacket,
        ):
            return super().call_function(target, args, kwargs)
        given = dict(zip((a.name for a in schema_of(_SDPA).arguments), args, strict=False)) | kwargs
        device = given["query"].device.type
        if given.get("dropout_p"):
            return target(*args, **kwargs)
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            for name, x in given.items():
                if (
                    isinstance(x, torch.Tensor)
                    and x.is_floating_point()
                    and x.dtype != torch.float64
                ):
                    given[name] = x.to(torch.get_autocast_dtype(device))
        return ops.SDPA(**given)


def needs_gradients(gm: GraphModule, memory: Memory) -> bool:
    """Whether a result, or an input that is changed in place, joins an autograd graph."""
    pairs = zip(gm.graph.find_nodes(op="placeholder"), memory.position, strict=False)
    changed = [old for old, new in pairs if nodes.is_tensor(new) and memory.writes(new)]
    results = (
        n.meta.get("example_value") for n in gm.graph.output_node().all_input_nodes + changed
    )
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in results)


def _is_plain(x: torch.Tensor) -> bool:
    ordinary = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return x.layout == torch.strided and (ordinary or isinstance(x, FakeTensor))


def trace(gm: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    for x in inputs:
        if isinstance(x, torch.Tensor) and not _is_plain(x):
            raise Decline(
                f"an input is a {type(x).__name__} of layout {x.layout}, not a plain tensor",
                advice="compile the attention as a function of its own, on plain tensors",
            )
    mode = TracingContext.get().fake_mode
    assert mode is not None
    fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    grad = torch.is_grad_enabled()
    # The outer context puts the grad mode back, should the graph change it.
    with (
        torch.set_grad_enabled(grad),
        mode,
        torch.fx.traceback.preserve_node_meta(),
        enable_python_dispatcher(),
    ):
        fakes = [x.detach() if getattr(x, "requires_grad", False) else x for x in fakes]
        traced = make_fx(_Marking(gm).run)(*fakes)
        if torch.is_grad_enabled() != grad:
            raise Decline("the graph leaves the grad mode changed")
        normalise(traced.graph)
        traced.recompile()
    for node in traced.graph.nodes:
        if nodes.written(node) and nodes.name(node) in _RESTRIDES:
            raise Decline(f"`{nodes.name(node)}_` gives a tensor another shape or storage", node)
    pairs = zip(*(g.graph.find_nodes(op="placeholder") for g in (gm, traced)), inputs, strict=True)
    for old, new, real in pairs:
        new.meta["is_parameter"] = isinstance(real, torch.nn.Parameter) and (
            real.requires_grad or real.ndim < 3  # a frozen one with more axes may be a cache
        )
        new.meta["label"] = old.name.removeprefix("l_").strip("_")
    return traced  # type: ignore[no-any-return]


def module(gm: GraphModule, traced: GraphModule, graph: Graph, salt: str) -> GraphModule:
    """`graph` as a module that the next compiler takes for Dynamo's `gm`."""
    for node in graph.find_nodes(op="call_function", target=ops.SDPA):
        node.target = _SDPA
    result = GraphModule(traced, graph)
    torch_compat.inherit_inputs(gm, result)
    torch_compat.unregister_buffers(result)
    # AOTAutograd's cache key misses the values of constants.
    result.paged_key = hashlib.sha256(f"{salt}{gm.code}".encode()).hexdigest()  # type: ignore[assignment]
    return result
