"""Give a graph to the compiler that takes care of everything we did not fuse."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import hpu, lowering, ops
from compile_paged.handover import inductor
from compile_paged.lowering import fallible
from compile_paged.options import Options
from compile_paged.passes import aliasing, module
from compile_paged.report import notices
from compile_paged.torch_compat import RestartAnalysis

Runner = Callable[..., Any]


def can_optimise(inputs: Sequence[Any], options: Options) -> bool:
    """Whether there is a next compiler. Raises if the options cannot be met."""
    device = ops.device_of(inputs)
    lowering.resolve(options.target, device)
    if hpu.is_wanted(device, options.target):
        from compile_paged.hpu import backend as gaudi  # slow to import

        gaudi.check()
    if device.type == "cpu" and (reason := lowering.target("cpu").unavailable(device)):
        notices.warn(f"{reason}, so backend 'paged' runs its reference kernels, which are slow")
        return False
    return device.type != "meta"


def _compiled(
    gm: GraphModule, inputs: Sequence[Any], options: Options, rewritten: bool
) -> Runner | None:
    if hpu.is_wanted(ops.device_of(inputs), options.target):
        from compile_paged.hpu import backend as gaudi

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
    op_by_op: Runner = lambda *args: graph.forward(*args)  # noqa: E731  (made on first use)
    if rewritten:
        op_by_op = _counting(written, op_by_op)
        op_by_op = module.without_autocast(op_by_op, rewritten.meta["needs_grad"])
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
