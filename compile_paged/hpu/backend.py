"""Graphs from `torch.compile`, handed to Intel's `hpu_backend`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged.hpu import recipes, writes
from compile_paged.lowering.hpu import bridge
from compile_paged.torch_compat import lookup_backend


def check() -> None:
    """Raise if the bridge is in the mode that excludes `torch.compile`."""
    if not bridge.absent():
        bridge.require_mode(lazy=False)


def runner(gm: GraphModule, inputs: Sequence[Any], rewritten: bool) -> Callable[..., Any] | None:
    """None if the graph has no static form, and must run op by op."""
    if rewritten and not recipes.is_static(gm):
        return None
    run = recipes.Recipes(gm, _compile_static) if rewritten else _compile(gm, inputs)
    if bridge.absent() or not writes.spans_devices(inputs):
        return run

    def swap(*args: Any) -> Any:
        results = run(*args)
        bridge.module("hpu").synchronize()  # the caller may now free or read either pool
        return results

    return swap


def _compile_static(gm: GraphModule, inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    viewed = writes.as_tables(gm)
    compiled = _compile(gm, viewed(inputs))
    return lambda *tensors: compiled(*viewed(tensors))


def _compile(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Without the bridge the tensors are on the CPU, and the graph runs op by op."""
    if bridge.absent():
        return gm.forward
    bridge.module("core")  # registers the backend
    backend: Any = lookup_backend("hpu_backend")
    return backend(gm, list(inputs), options={"force_static_compile": True})
