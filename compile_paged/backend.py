"""The `torch.compile` backend."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from compile_paged import compiler, lowering
from compile_paged.compiler import Compilation
from compile_paged.options import Options, parse

log = logging.getLogger("compile_paged")


class NotFusedError(RuntimeError):
    """Raised under `strict` for a near miss."""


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

    devices = {x.device for x in inputs if isinstance(x, torch.Tensor)} or {torch.device("cpu")}
    device = max(devices, key=lambda d: d.type != "cpu")
    lowering.resolve(options.target, device)
    if device.type == "cpu" and (reason := lowering.target("cpu").unavailable(device)):
        _warn_once(f"{reason}, so backend 'paged' runs its reference kernels, which are slow")
        optimise = False
    optimise &= device.type != "meta"
    try:
        done = compiler.rewrite(gm, inputs, options)
        if options.strict and done.report.misses:
            raise NotFusedError("\n".join(map(str, done.report.misses)))
        run = None
        if done.rewritten:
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
        done, run = Compilation(gm), None
    if run is None:
        run = handover.runner(gm, inputs, device, options, rewritten=False, optimise=optimise)
    log.info("%s", done.report.summary())
    return run, done


_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def register() -> None:
    """An installed package is found by its entry point; a checkout is not."""
    if "paged" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name="paged")
