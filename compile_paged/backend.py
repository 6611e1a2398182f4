"""The `torch.compile` backend."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import compiler, lowering
from compile_paged.compiler import Compilation
from compile_paged.options import Options, parse
from compile_paged.passes.decline import Decline
from compile_paged.report.records import NotFusedError
from compile_paged.torch_compat import RestartAnalysis, register_backend

log = logging.getLogger("compile_paged")
listeners: list[Callable[[Compilation], None]] = []  # each is told of every graph


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return build(gm, example_inputs, parse(mode, options))[0]


def build(
    gm: GraphModule, inputs: Sequence[Any], options: Options, optimise: bool = True
) -> tuple[Callable[..., Any], Compilation]:
    """Without `optimise`, whatever is not fused runs op by op."""
    from compile_paged import handover  # slow to import
    from compile_paged.debug import publish, verify

    devices = {x.device for x in inputs if isinstance(x, torch.Tensor)} or {torch.device("cpu")}
    device = max(devices, key=lambda d: d.type != "cpu")
    lowering.resolve(options.target, device)
    handover.check(device, options)
    if device.type == "cpu" and (reason := lowering.target("cpu").unavailable(device)):
        _warn_once(f"{reason}, so backend 'paged' runs its reference kernels, which are slow")
        optimise = False
    optimise &= device.type != "meta"
    if options.dump_dir:
        publish.require_writable(options.dump_dir)
    run = None
    try:
        done = compiler.rewrite(gm, inputs, options)
        if done.rewritten and not (options.strict and done.refusals):
            if options.verify:
                run = verify.runner(done)
            else:
                run = handover.runner(
                    done.rewritten, inputs, device, options, rewritten=True, optimise=optimise
                )
    except RestartAnalysis:
        raise
    except Exception as error:
        if options.strict:
            raise
        warnings.warn(
            f"backend 'paged' failed, and leaves this graph unfused: {error!r}", stacklevel=1
        )
        log.debug("the failure", exc_info=True)
        advice = "this is a bug in compile_paged; `strict` shows its traceback"
        done = Compilation(gm).refuse(Decline(f"the backend failed: {error!r}", advice=advice))
    is_refused = options.strict and done.refusals
    if run is None and not is_refused:
        run = handover.runner(gm, inputs, device, options, rewritten=False, optimise=optimise)
    # The next compiler may restart the trace, so only now is this the graph that will run.
    publish.publish(done, options.dump_dir)
    for listener in listeners:
        listener(done)
    if run is None:
        raise NotFusedError("\n".join(["", *dict.fromkeys(map(str, done.report.misses))]))
    return run, done


_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def register() -> None:
    """An installed package is found by its entry point; a checkout is not."""
    if "paged" not in torch.compiler.list_backends(exclude_tags=()):
        register_backend(backend, name="paged")
