"""Retrace Dynamo's graph into ATen, with softmax, SDPA and in-place writes kept whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from compile_paged import ops, torch_compat
from compile_paged.passes import flex, gradients, nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.normalise import normalise
from compile_paged.torch_compat import (
    FakeTensor,
    TracingContext,
    enable_python_dispatcher,
    schema_of,
    tree_leaves,
    tree_map_only,
)

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_SDPAS = (torch.nn.functional.scaled_dot_product_attention, _SDPA, _SDPA.overloadpacket)
_RESTRIDES = ("resize", "resize_as", "set", "as_strided")


def _autocast(x: Any) -> Any:
    """An operand of attention, as autocast would pass it."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    is_on = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(
        x.device.type
    )
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_on else x


class _Retrace(PropagateUnbackedSymInts):
    def __init__(self, gm: GraphModule, expand_flex: bool, differentiate: bool) -> None:
        super().__init__(gm)
        self._expand_flex, self._differentiate = expand_flex, differentiate
        self.watch = gradients.Watch()
        self.results: list[Any] = []

    def run_node(self, node: Node) -> Any:
        self._node = node
        if node.op == "output":
            self.results = [self.env[x] for x in node.all_input_nodes]
        if not self._differentiate or not node.op.startswith("call"):
            return super().run_node(node)
        given = {x: self.env[x] for x in node.all_input_nodes}
        if torch.is_grad_enabled():
            result = super().run_node(node)
            self.watch.note(node.target, tree_leaves(list(given.values())), result)
            return result
        detached = {x: x.detach() for x in gradients.requiring(list(given.values()))}
        self.env |= tree_map_only(Tensor, lambda x: detached.get(x, x), given) if detached else {}
        result = super().run_node(node)
        self.env |= given
        return next((x for x, alias in detached.items() if alias is result), result)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if self._expand_flex and target is torch_compat.flex_attention:
            example = self._node.meta["example_value"][0]
            return flex.expanded(example, *map(_autocast, args[:3]), *args[3:])
        if target is torch.ops.higher_order.invoke_subgraph and not self._differentiate:
            return _Retrace(args[0], self._expand_flex, differentiate=False).run(*args[2:])
        if target in _SDPAS:  # it would be traced as a different op on every device
            names = (a.name for a in schema_of(_SDPA).arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            if not given.get("dropout_p"):
                return _marked_sdpa({name: _autocast(x) for name, x in given.items()})
        return super().call_function(target, args, kwargs)


def _marked_sdpa(given: dict[str, Any]) -> Any:
    is_wrapped = any(map(torch_compat.is_wrapper_subclass, given.values()))
    return (_SDPA if is_wrapped else ops.SDPA)(**given)


def _copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def _without_restrides(graph: Graph) -> None:
    """`x.as_strided_(...)` is a view if `x` is no input, as later uses of `x` name the new node."""
    for node in graph.nodes:
        if not nodes.written(node) or (name := nodes.name(node)) not in _RESTRIDES:
            continue
        tensor = node
        while nodes.written(tensor):
            tensor = nodes.written(tensor)[0]
        if name != "as_strided" or tensor.op != "call_function":
            advice = "make a new tensor or a view instead"
            raise Decline(f"`{name}_` gives a tensor another shape or storage", node, advice)
        node.target = torch.ops.aten.as_strided.default


def _is_plain(x: Tensor) -> bool:
    ordinary = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return x.layout == torch.strided and (ordinary or isinstance(x, FakeTensor))


def trace(gm: GraphModule, inputs: Sequence[Any], expand_flex: bool = True) -> GraphModule:
    for x in inputs:
        if isinstance(x, Tensor) and not _is_plain(x):
            raise Decline(
                f"an input is a {type(x).__name__} of layout {x.layout}, not a plain tensor",
                advice="compile the attention as a function of its own, on plain tensors",
            )
    mode = TracingContext.get().fake_mode
    assert mode is not None
    fakes = [mode.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs]
    grad, differentiate = torch.is_grad_enabled(), gradients.are_possible(gm)
    retrace = _Retrace(gm, expand_flex, differentiate)
    # The outer context puts the grad mode back, should the graph change it.
    with (
        torch.set_grad_enabled(grad),
        mode,
        torch_compat.without_autocast_cache(),
        torch_compat.quick_tracing(),
        torch.fx.traceback.preserve_node_meta(),
        enable_python_dispatcher(),
    ):
        for i, x in enumerate(fakes):
            if getattr(x, "requires_grad", False):
                fakes[i] = gradients.like(x.detach(), x) if differentiate else x.detach()
        sources = [getattr(x, "requires_grad", False) for x in fakes]  # before any is written
        # With no table at all, torch 2.14 turns `detach` into an alias.
        traced = make_fx(retrace.run, {torch.ops.aten._foreach_copy_.default: _copy_each})(*fakes)
        if torch.is_grad_enabled() != grad:
            raise Decline("the graph leaves the grad mode changed")
        _without_restrides(traced.graph)
        normalise(traced.graph)
    needs_grad = gradients.mark(traced.graph, sources)
    is_expected = bool(differentiate and gradients.requiring(retrace.results))
    if (needs_grad or is_expected) and not (needs_grad and retrace.watch.is_faithful):
        for node in traced.graph.nodes:
            node.meta["needs_grad"] = True
    pairs = zip(*(g.graph.find_nodes(op="placeholder") for g in (gm, traced)), inputs, strict=True)
    for old, new, real in pairs:
        new.meta["is_parameter"] = old.meta.get("is_parameter") or is_weight(real)
        new.meta["label"] = old.name.removeprefix("l_").strip("_")
    traced.recompile()
    return traced  # type: ignore[no-any-return]


def is_weight(x: Any) -> bool:
    """A frozen parameter with more than two axes may be a cache."""
    return isinstance(x, torch.nn.Parameter) and (x.requires_grad or x.ndim < 3)
