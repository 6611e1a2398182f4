"""HPU Graphs, for Gaudi's lazy mode, in which `torch.compile` cannot be used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compile_paged.torch_compat import pytree, view_base

if TYPE_CHECKING:
    from compile_paged.export.capture import Captured
    from compile_paged.report.records import Report


def _is_table(x: Tensor) -> bool:
    """Whether the last dimension may be a table's width, which changes from step to step."""
    is_index = x.dtype in (torch.int32, torch.int64)
    return is_index and x.ndim == 2 and x.shape[1] > 1 and x.is_contiguous()


def _signature(leaves: Sequence[Any]) -> Hashable:
    """All that a trace takes as fixed."""
    bases = [id(view_base(x)) if torch.is_tensor(x) else 0 for x in leaves]

    def describe(x: Any, base: int) -> Hashable:
        if isinstance(x, Tensor):
            layout = x.shape[:1] if _is_table(x) else (x.shape, x.stride(), x.storage_offset())
            return x.dtype, x.device, layout, bases.index(base)
        if not isinstance(x, (bool, int, float, str, torch.dtype, torch.device, type(None))):
            raise TypeError(
                f"hpu_graph cannot take a {type(x).__name__}: pass tensors, numbers and strings, "
                "or lists, tuples and dicts of them"
            )
        return repr(x)

    casts = [torch.get_autocast_dtype(d) for d in ("cpu", "hpu") if torch.is_autocast_enabled(d)]
    return (*map(describe, leaves, bases), *casts)


def hpu_graph(
    fn: Callable[..., Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`fn` with its attention and cache writes rewritten for Gaudi, replayed as HPU Graphs.

    `fn` is a function or a module, for inference. It is traced once for each set of shapes, so it
    must not branch on a tensor's contents. Needs `PT_HPU_LAZY_MODE=1`.
    """
    return graphed(fn, options, lambda report: None)


def graphed(
    fn: Callable[..., Any], options: Mapping[str, Any] | None, listener: Callable[[Report], None]
) -> Callable[..., Any]:
    """`hpu_graph`, which tells `listener` of each trace."""
    from compile_paged.export import capture  # slow to import
    from compile_paged.hpu import recipes, writes
    from compile_paged.lowering.hpu import bridge

    settings = capture.settings(options, "hpu", "hpu_graph")
    if reason := bridge.absent():
        raise RuntimeError(f"hpu_graph cannot run here: {reason}")
    bridge.require_mode(lazy=True)
    mark_step, hpu = bridge.module("core").mark_step, bridge.module("hpu")
    traces: dict[Hashable, list[tuple[Captured, recipes.Recipes]]] = {}

    def wrap(gm: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        writes.on_bases(gm)
        # With the tensor cache, a replay would copy each KV cache in, and write to that copy.
        replay = hpu.wrap_in_hpu_graph(gm, disable_tensor_cache=True)

        def run(*args: Tensor) -> list[Any]:
            mark_step()  # work that is pending must not be captured
            results = replay(*args)
            # The next replay writes to the same results.
            results = [
                x.clone() if torch.is_tensor(x) and not any(x is y for y in args) else x
                for x in results
            ]
            mark_step()
            return results

        return run

    def trace(leaves: list[Any], structure: pytree.TreeSpec) -> tuple[Captured, recipes.Recipes]:
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        widths = {i: {1: f"width{i}"} for i, x in enumerate(tensors) if _is_table(x)}
        captured = capture.capture(
            capture.of_tensors(fn, leaves, structure), tensors, widths, settings
        )
        if not recipes.is_static(captured.graph):
            raise ValueError(
                "hpu_graph needs static shapes, but this function reads a tensor's contents "
                "(`.item()`, `.tolist()` or a boolean subscript); use a length mask instead"
            )
        if writes.spans_devices([*tensors, *captured.state]):
            raise ValueError(
                "hpu_graph cannot replay a copy between the host and the device; "
                "swap blocks outside it"
            )
        listener(captured.report)
        return captured, recipes.Recipes(captured.graph, wrap)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        leaves = [capture.plain(x) for x in leaves]
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        known = traces.setdefault((structure, _signature(leaves)), [])
        found = next((pair for pair in known if pair[0].admits(tensors)), None)
        if found is None:
            known.append(found := trace(leaves, structure))
        captured, run = found
        return pytree.tree_unflatten(run(*captured.inputs(tensors)), captured.results)

    return call
