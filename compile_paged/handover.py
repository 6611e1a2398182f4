"""Give a graph to the compiler that takes care of everything we did not fuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import inductor
from compile_paged.hpu import recipes
from compile_paged.lowering.hpu import bridge
from compile_paged.options import Options
from compile_paged.torch_compat import lookup_backend


def _is_for_gaudi(device: torch.device, options: Options) -> bool:
    return device.type == "hpu" or options.target == "hpu"


def check(device: torch.device, options: Options) -> None:
    """Raise if the next compiler cannot be used as this process is set up."""
    if _is_for_gaudi(device, options) and not bridge.absent():
        bridge.require_mode(lazy=False)


def _hpu_backend(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Without the bridge the tensors are on the CPU, and the graph runs op by op."""
    if bridge.absent():
        return gm.forward
    bridge.module("core")  # registers the backend
    backend: Any = lookup_backend("hpu_backend")
    return backend(gm, list(inputs), options={"force_static_compile": True})


def runner(
    gm: GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    options: Options,
    *,
    rewritten: bool,
    optimise: bool,
) -> Callable[..., Any]:
    """Without `optimise`, the graph runs op by op."""
    check(device, options)
    if optimise and _is_for_gaudi(device, options):
        if not rewritten:
            return _hpu_backend(gm, inputs)
        if recipes.is_static(gm):
            return recipes.Recipes(gm, _hpu_backend)
    elif optimise:
        compile = inductor.compile_rewritten if rewritten else inductor.compile_original
        return compile(gm, inputs, options.inductor)
    return inductor.without_autocast(gm.forward) if rewritten else gm.forward
