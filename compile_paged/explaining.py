"""Run a function once and report on every graph in it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from compile_paged import backend
from compile_paged.options import parse
from compile_paged.report import Report


def explain(
    fn: Callable[..., Any],
    dynamic: bool | None = None,
    fullgraph: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Report]:
    settings = parse(None, options)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()

        def record(gm: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            runner, done = backend.build(gm, inputs, settings, optimise=False)
            report.matches += done.report.matches
            report.misses += done.report.misses
            return runner

        args, kwargs = copy.deepcopy((args, kwargs))
        torch.compile(fn, backend=record, dynamic=dynamic, fullgraph=fullgraph)(*args, **kwargs)
        return report

    return run
