"""Give a graph to the compiler that takes care of everything we did not fuse."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import ops
from compile_paged.handover import inductor
from compile_paged.hpu import backend as gaudi
from compile_paged.lowering import fallible
from compile_paged.options import Options
from compile_paged.passes import aliasing, trace
from compile_paged.torch_compat import RestartAnalysis

Runner = Callable[..., Any]


def _compiled(
    gm: GraphModule, inputs: Sequence[Any], options: Options, rewritten: bool
) -> Runner | None:
    if gaudi.is_wanted(ops.device_of(inputs), options.target):
        return gaudi.runner(gm, inputs, rewritten)
    compile = inductor.compile_rewritten if rewritten else inductor.compile_original
    return compile(gm, inputs, options.inductor)


def _counting(written: Collection[int], run: Runner) -> Runner:
    """Kernels write behind autograd's back, which must learn that a saved tensor has changed."""

    def call(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[i] for i in written])
        return run(*args)

    return call


def runner(
    gm: GraphModule,
    rewritten: GraphModule | None,
    inputs: Sequence[Any],
    written: Collection[int],
    options: Options,
    optimise: bool,
) -> Runner:
    """Runs `rewritten`, or else `gm`, and does so op by op without `optimise`."""
    guard, graph, run = aliasing.Guard(gm, inputs, written), rewritten or gm, None
    op_by_op = graph.forward
    if rewritten:
        op_by_op = _counting(written, op_by_op)
        op_by_op = trace.without_autocast(op_by_op, rewritten.meta["needs_grad"])
    if guard.traced.absolute:  # AOTAutograd builds these in, but its cache key misses them
        graph.paged_placement = repr(guard.traced)  # type: ignore[assignment]
    try:
        if optimise and not guard.is_displaced:
            run = _compiled(graph, aliasing.apart(gm, inputs, written), options, bool(rewritten))
    except RestartAnalysis:
        raise
    except Exception as error:
        if options.strict or not rewritten:
            raise
        fallible.warn("runs a graph op by op, fused ops included, as its compiler failed", error)
    return guard.around(run or op_by_op, op_by_op)
