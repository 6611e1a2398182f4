"""A graph through the passes and on to the next compiler, telling whoever watches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from compile_paged import compiler, handover
from compile_paged.compiler import Compilation
from compile_paged.export import importer
from compile_paged.lowering import fallible
from compile_paged.options import Options
from compile_paged.passes import aliasing
from compile_paged.passes.decline import Decline
from compile_paged.report import notices
from compile_paged.report.records import NotFusedError
from compile_paged.torch_compat import RestartAnalysis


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

    optimise &= handover.can_optimise(inputs, options)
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
    for listener in notices.listeners:
        listener(done)
    if run is None:
        raise NotFusedError("\n".join(["", *dict.fromkeys(map(str, done.report.misses))]))
    return run, done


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
