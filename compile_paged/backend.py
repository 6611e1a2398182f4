"""The `torch.compile` backend. A start with warm caches never imports the passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import ops  # noqa: F401  (defines them)
from compile_paged.options import parse
from compile_paged.report import notices
from compile_paged.report.records import NotFusedError
from compile_paged.torch_compat import (
    BackendCompilerFailed,
    TracingContext,
    on_graph_break,
    register_backend,
)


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

    is_watched = notices.listeners or settings.verify or notices.wants_artefacts(settings.dump_dir)
    memo = None if is_watched else Memo.of(gm, example_inputs, settings)
    if memo and (entry := memo.recall()):
        optimise, lines = handover.can_optimise(example_inputs, settings), entry.warnings
        run = handover.runner(
            gm, entry.rewritten, example_inputs, entry.written, settings, optimise
        )
    else:
        from compile_paged.building import build

        run, done = build(gm, example_inputs, settings, keep=memo.keep if memo else None)
        lines = done.warnings
    for line in lines:
        notices.warn(line)
    return run


backend.reset = notices.forget  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def _broke(message: str, source: str, variables: Any, options: Mapping[str, Any] | None) -> None:
    from compile_paged.report import breaks

    stop = breaks.understood(message, source, variables)
    for listener in notices.listeners:
        listener(stop)
    if stop.hides and (options or {}).get("strict"):
        raise BackendCompilerFailed(backend, NotFusedError(f"\n{stop.hidden()}"), None)
    if stop.hides and not notices.listeners:
        notices.warn(notices.of_misses([stop.hidden()]))


def register() -> None:
    """An installed package is found by its entry point; a checkout is not."""
    on_graph_break("paged", _broke)
    if "paged" not in torch.compiler.list_backends(exclude_tags=()):
        register_backend(backend, name="paged")
