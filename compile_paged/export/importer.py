"""A rewritten graph, imported by torch-mlir."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from compile_paged.torch_compat import detect_fake_mode


def absent() -> str | None:
    if importlib.util.find_spec("torch_mlir"):
        return None
    return "torch-mlir is not installed; `pip install torch-mlir`, or the `mlir` extra, adds it"


def _searchsorted(
    bounds: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Packed batches find each token's request with it, and torch-mlir has no lowering."""
    bounds, x = bounds if bounds.ndim == 1 else bounds[..., None, :], x[..., None]
    passed = bounds <= x if right or side == "right" else bounds < x
    return passed.long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


def module(
    gm: GraphModule, kept: Sequence[int], fill: Callable[..., list[Any]], output_type: str
) -> Any:
    from torch_mlir import fx
    from torch_mlir.extras.fx_decomp_util import get_decomposition_table

    from compile_paged.export.functional import functional

    table = get_decomposition_table() | {torch.ops.aten.searchsorted.Tensor: _searchsorted}
    pure = functional(gm, kept, fill, expand=output_type != "torch", decompositions=table)
    lowered = output_type if output_type == "linalg-on-tensors" else "raw"
    return fx.stateless_fx_import(pure, output_type=lowered)


def dump(gm: GraphModule) -> str | None:
    """A rewritten graph in the Torch dialect, or a comment on why torch-mlir cannot import it."""
    if absent():
        return None
    inputs = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(inputs)
    assert mode is not None and mode.shape_env is not None
    try:
        with mode.shape_env.suppress_guards(), mode.shape_env.ignore_fresh_unbacked_symbols():
            return str(module(gm, range(len(inputs)), list, "torch"))
    except Exception as error:  # a dump must not change whether the function compiles
        return f"// torch-mlir cannot import this graph: {error!r}\n"
