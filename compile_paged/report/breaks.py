"""Dynamo's graph breaks, which hide code from every backend."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from compile_paged.report.loops import Loop
from compile_paged.report.records import GraphBreak, Miss, Report
from compile_paged.torch_compat import InstructionTranslator, ending_break, graph_break_log

_LOGGED = re.compile(r"in user code at (.*:\d+)\nGraph Break Reason: (.*)", re.DOTALL)
_EXPLAINED = re.compile(r"^(.+)\n +Explanation: (.*)", re.MULTILINE)
_SETTING = "pass `fullgraph=True`, or set `torch._dynamo.config.{} = True`"

# Dynamo's words for a break; ours for its cause and its remedy; a setting that may trace it.
_KNOWN = {
    r"Tensor\.(item|tolist)|Data dependent operator": (
        "a tensor's value is read into Python (`.item()`, `.tolist()`, `int()`, a slice bound)",
        "keep the value in a tensor: index with it, or compare positions with it in a mask",
        _SETTING.format("capture_scalar_outputs"),
    ),
    r"builtin operator `range` with .*Tensor": (
        "a tensor's value sets the length of a loop",
        "loop over a shape or a Python int, and mask what lies past the length",
        "",
    ),
    r"Dynamic shape operator": (
        "a result's shape depends on a tensor's values",
        "keep the shape fixed, with `torch.where` or a mask",
        _SETTING.format("capture_dynamic_output_shape_ops"),
    ),
    r"[Dd]ata.dependent (branching|jump)": (
        "Python branches on a tensor's value (`if`, `while`, `assert`)",
        "use `torch.where` or a mask, or do this outside the compiled function",
        "",
    ),
}
_HIDDEN, _CUT = "a graph break leaves this loop to run eagerly", "a graph break cuts it in two"
_UNKNOWN = "move this line out of the compiled function; `TORCH_LOGS=graph_breaks` gives details"


@dataclass
class Break:
    reason: str
    source: str
    advice: str
    setting: str  # advice that is better if it works, which only a trial can tell
    skips_function: bool
    hides_attention: bool

    def record(self) -> GraphBreak:
        return GraphBreak(self.reason, self.source, self.advice, self.skips_function)

    def hidden(self) -> Miss | None:
        reason = f"{_HIDDEN}: {self.reason}"
        return Miss("attention", reason, self.source, self.advice) if self.hides_attention else None

    def cut(self, what: str) -> Miss:
        reason = f"{_CUT}, so the {what} are built in full: {self.reason}"
        return Miss("attention", reason, self.source, self.advice)

    def add_to(self, report: Report) -> None:
        """A graph knew less of the break that ended it, so its miss is brought up to date."""
        report.graph_breaks.append(self.record())
        misses = report.misses
        for i, miss in reversed(list(enumerate(misses))):
            if miss.source == self.source and miss.reason.startswith(_HIDDEN):
                del misses[i]
            elif miss.source == self.source and miss.reason.startswith(_CUT):
                misses[i] = dataclasses.replace(miss, advice=self.advice)
        misses += filter(None, [self.hidden()])


def _understood(message: str, source: str, variables: Mapping[str, Any]) -> Break:
    explained = _EXPLAINED.search(message)
    title = ": ".join(explained.groups()) if explained else message.partition("\n")[0]
    known = next((words for pattern, words in _KNOWN.items() if re.search(pattern, title)), None)
    reason, advice, setting = known or (title, _UNKNOWN, "")
    reason += ", inside a loop" * ("graph break in loop" in message)
    loop = Loop.around(source)
    if loop and known:
        advice = loop.batched(variables)
    hides = bool(loop and loop.attends_itself)
    return Break(reason, source, advice, setting, "Skipping the function" in message, hides)


def ending(gm: GraphModule) -> Break | None:
    """The break that ended this graph, if one did."""
    found = ending_break(gm)
    return _understood(*found, {}) if found else None


@contextlib.contextmanager
def watching(by_line: dict[str, Break]) -> Iterator[None]:
    """Collect the breaks under our backend.

    A break in a loop leaves no graph at all, so Dynamo's log is the only witness.
    """
    level, wanted = graph_break_log.level, graph_break_log.isEnabledFor(logging.DEBUG)

    def note(record: logging.LogRecord) -> bool:
        if logged := _LOGGED.search(record.getMessage()):
            frame: Any = InstructionTranslator.current_tx()
            if frame.output.compiler_fn.__name__ == "paged":  # the innermost frame comes last
                by_line[logged[1]] = _understood(logged[2], logged[1], frame.f_locals)
        return wanted

    with contextlib.ExitStack() as undo:
        undo.callback(graph_break_log.removeFilter, note)
        undo.callback(graph_break_log.setLevel, level)
        graph_break_log.addFilter(note)
        graph_break_log.setLevel(logging.DEBUG)
        yield
