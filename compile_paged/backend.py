"""The `torch.compile` backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import compiler, lowering, ops
from compile_paged.compiler import Compilation
from compile_paged.export import importer
from compile_paged.lowering import fallible
from compile_paged.options import Options, parse
from compile_paged.passes import aliasing
from compile_paged.passes.decline import Decline
from compile_paged.report import breaks, notices
from compile_paged.report.records import NotFusedError
from compile_paged.torch_compat import (
    BackendCompilerFailed,
    RestartAnalysis,
    TracingContext,
    on_graph_break,
    register_backend,
)

listeners: list[Callable[[Compilation | breaks.Break], None]] = []  # told of each graph and break


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = parse(mode, options)
    if TracingContext.try_get() is None:  # from `torch.export` or `make_fx`, so nothing guards it
        again = functools.partial(backend, mode=mode, options=options)
        return torch.compile(gm, backend=again, fullgraph=True)
    from compile_paged import handover  # slow to import
    from compile_paged.handover.memo import Memo

    is_watched = listeners or settings.verify or notices.wants_artefacts(settings.dump_dir)
    memo = None if is_watched else Memo.of(gm, example_inputs, settings)
    if memo and (entry := memo.recall()):
        optimise, lines = _can_optimise(example_inputs, settings), entry.warnings
        run = handover.runner(
            gm, entry.rewritten, example_inputs, entry.written, settings, optimise
        )
    else:
        run, done = build(gm, example_inputs, settings, keep=memo.keep if memo else None)
        lines = notices.warnings_of(done)
    for line in lines:
        notices.warn(line)
    return run


backend.reset = notices.forget  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def build(
    gm: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    optimise: bool = True,
    keep: Callable[[Compilation], None] | None = None,
) -> tuple[Callable[..., Any], Compilation]:
    """Without `optimise`, whatever is not fused runs op by op."""
    if is_watched := notices.wants_artefacts(options.dump_dir):
        from compile_paged.debug import publish

    optimise &= _can_optimise(inputs, options)
    if options.dump_dir:
        publish.require_writable(options.dump_dir)
    done = _rewritten(gm, inputs, options)
    is_refused = options.strict and done.refusals
    if keep and not is_refused:
        keep(done)
    run = None if is_refused else runner(gm, inputs, done, options, optimise)
    # The next compiler may restart the trace, so only now is this the graph that will run.
    if is_watched:
        publish.publish(done, options.dump_dir, importer.dump)
    for listener in listeners:
        listener(done)
    if run is None:
        raise NotFusedError("\n".join(["", *dict.fromkeys(map(str, done.report.misses))]))
    return run, done


def _can_optimise(inputs: Sequence[Any], options: Options) -> bool:
    """Whether there is a next compiler. Raises if the options cannot be met."""
    from compile_paged.hpu import backend as gaudi  # slow to import

    device = ops.device_of(inputs)
    lowering.resolve(options.target, device)
    gaudi.check(device, options.target)
    if device.type == "cpu" and (reason := lowering.target("cpu").unavailable(device)):
        notices.warn(f"{reason}, so backend 'paged' runs its reference kernels, which are slow")
        return False
    return device.type != "meta"


def _rewritten(gm: GraphModule, inputs: Sequence[Any], options: Options) -> Compilation:
    try:
        return compiler.rewrite(gm, inputs, options)
    except RestartAnalysis:
        raise
    except Exception as error:
        if options.strict:
            raise
        fallible.warn("failed, and leaves this graph unfused", error)
        advice = "this is a bug in compile_paged; `strict` shows its traceback"
        why = Decline(f"the backend failed: {fallible.brief(error)}", advice=advice)
        return Compilation(gm).refuse(why)


def runner(
    gm: GraphModule, inputs: Sequence[Any], done: Compilation, options: Options, optimise: bool
) -> Callable[..., Any]:
    """What Dynamo calls in the place of `gm`."""
    from compile_paged import handover

    if done.rewritten is None:
        written = done.written_inputs() if done.plan else range(len(inputs))
        return handover.runner(gm, None, inputs, written, options, optimise)
    inputs = done.flat.inputs if done.flat else inputs
    if options.verify:
        from compile_paged.debug import verify

        run = verify.runner(done)
        run = aliasing.Guard(done.original, inputs, done.changed()).around(run, run)
    else:
        run = handover.runner(
            done.original, done.rewritten, inputs, done.changed(), options, optimise
        )
    return done.flat.around(run) if done.flat else run


def _broke(message: str, source: str, variables: Any, options: Mapping[str, Any] | None) -> None:
    stop = breaks.understood(message, source, variables)
    for listener in listeners:
        listener(stop)
    if stop.hides and (options or {}).get("strict"):
        raise BackendCompilerFailed(backend, NotFusedError(f"\n{stop.hidden()}"), None)
    if stop.hides and not listeners:
        notices.warn(notices.of_misses([stop.hidden()]))


def register() -> None:
    """An installed package is found by its entry point; a checkout is not."""
    on_graph_break("paged", _broke)
    if "paged" not in torch.compiler.list_backends(exclude_tags=()):
        register_backend(backend, name="paged")
