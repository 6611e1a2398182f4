"""Run a function once and report on every graph in it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from compile_paged import building, compiler
from compile_paged.compiler import Compilation
from compile_paged.ir.spec import KINDS
from compile_paged.options import Options, parse
from compile_paged.report import breaks, findings, isolation, notices
from compile_paged.report.loops import function_of
from compile_paged.report.records import Report, grouped
from compile_paged.torch_compat import uncompiled


@contextlib.contextmanager
def collecting(fuses_whole: Callable[[], bool] = bool) -> Iterator[Report]:
    """A report on all that the backend compiles meanwhile.

    `fuses_whole` is asked afterwards, and only if need be, whether `fullgraph=True` is good advice.
    """
    report, stops = Report(), dict[str, breaks.Break]()

    def add(news: Compilation | breaks.Break) -> None:
        if isinstance(news, breaks.Break):
            stops[news.source] = news  # the innermost function, which knows most, comes last
            return
        report.matches += news.report.matches
        report.misses += news.report.misses
        report.graphs += 1

    notices.listeners.append(add)
    try:
        yield report
        if all(stop.setting for stop in stops.values()) and stops and fuses_whole():
            for stop in stops.values():
                stop.advice = stop.setting
    finally:
        notices.listeners.remove(add)
        for i, miss in enumerate(report.misses):
            if miss.source in stops and miss.reason.startswith("a graph break"):
                report.misses[i] = dataclasses.replace(miss, advice=stops[miss.source].advice)
        report.matches[:] = map(findings.as_it_ran, report.matches)
        report.graph_breaks += [stop.record() for stop in stops.values()]
        hiding = (stop for stop in stops.values() if stop.hides)
        by_function = grouped(hiding, lambda stop: function_of(stop.source))
        report.misses += [first.hidden() for first, *_ in by_function]


def _fuses_whole(
    fn: Callable[..., Any], args: Any, kwargs: Any, dynamic: bool | None, settings: Options
) -> bool:
    """Trace `fn` as one graph, and stop before any of it runs."""
    found: list[Compilation] = []

    def trial(gm: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        found.append(compiler.rewrite(gm, inputs, settings))
        raise NotImplementedError

    with isolation.fresh_dynamo(), contextlib.suppress(Exception):  # whatever Dynamo refuses
        torch.compile(fn, backend=trial, dynamic=dynamic, fullgraph=True)(*args, **kwargs)
    return any(done.fusions and not done.refusals for done in found)


def explain(
    fn: Callable[..., Any],
    dynamic: bool | None = None,
    fullgraph: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Report]:
    """`explain(fn)(*args)` says what `torch.compile(fn, backend="paged")(*args)` fuses.

    It runs a copy of `fn` once on copies of the arguments, and does not call Inductor.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    settings = parse(None, options)
    fn = uncompiled(fn)

    def run(*args: Any, **kwargs: Any) -> Report:
        sandbox = isolation.Sandbox()

        def paged(gm: torch.fx.GraphModule, inputs: list[Any], **_: Any) -> Callable[..., Any]:
            runner, done = building.build(gm, inputs, settings, optimise=False)
            return sandbox.guard(runner, done.written_inputs())

        trial = functools.partial(_fuses_whole, fn, args, kwargs, dynamic, settings)
        own, args, kwargs = sandbox.copy((fn, args, kwargs))
        with collecting(trial) as report, isolation.fresh_dynamo(), contextlib.closing(sandbox):
            how: Any = {"dynamic": dynamic, "fullgraph": fullgraph, "options": options}
            torch.compile(own, backend=paged, **how)(*args, **kwargs)
        return report

    return run


def assert_fuses(
    fn: Callable[..., Any],
    dynamic: bool | None = None,
    fullgraph: bool = False,
    options: Mapping[str, Any] | None = None,
    **counts: int,
) -> Callable[..., Report]:
    """As `explain`, but the call raises `AssertionError` unless `fn` fuses.

    That means some match, no miss, and no graph break that makes a function run eagerly. `counts`
    asks for exactly so many matches of a kind, as in `attention=30`.
    """
    if unknown := counts.keys() - KINDS:
        raise ValueError(f"unknown kind {min(unknown)!r}; the kinds are {', '.join(KINDS)}")
    explained = explain(fn, dynamic, fullgraph, options)

    def run(*args: Any, **kwargs: Any) -> Report:
        __tracebackhide__ = True  # pytest then shows the caller's line
        report = explained(*args, **kwargs)
        found = Counter(match.kind for match in report.matches)
        faults = [f"expected {n} {k}, found {found[k]}" for k, n in counts.items() if found[k] != n]
        faults += ["nothing was fused"] * (not found)
        faults += ["something was missed"] * bool(report.misses)
        faults += ["a function runs eagerly"] * any(b.skips_function for b in report.graph_breaks)
        if faults:
            raise AssertionError(f"{'; '.join(faults)}\n\n{report}")
        return report

    return run
