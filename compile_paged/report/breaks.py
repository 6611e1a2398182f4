"""Dynamo's graph breaks, which hide code from every backend."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator

from torch._dynamo.symbolic_convert import InstructionTranslator, graph_break_log
from torch.fx import GraphModule

from compile_paged.report.records import GraphBreak

_LOGGED = re.compile(r"in user code at (.*:\d+)\nGraph Break Reason: (.*)", re.DOTALL)
_EXPLAINED = re.compile(r"^(.+)\n +Explanation: (.*)", re.MULTILINE)

# Dynamo's words for a break, and ours for its cause and its remedy.
_KNOWN = {
    r"Tensor\.(item|tolist)|Data dependent operator": (
        "a tensor's value is read into Python (`.item()`, `.tolist()`, `int()`, a slice bound)",
        "pass `fullgraph=True`, or set `torch._dynamo.config.capture_scalar_outputs = True`",
    ),
    r"builtin operator `range` with .*Tensor": (
        "a tensor's value sets the length of a loop",
        "loop over a shape or a Python int, and mask what lies past the length",
    ),
    r"Dynamic shape operator": (
        "a result's shape depends on a tensor's values",
        "pass `fullgraph=True`, or set "
        "`torch._dynamo.config.capture_dynamic_output_shape_ops = True`",
    ),
    r"[Dd]ata.dependent (branching|jump)": (
        "Python branches on a tensor's value (`if`, `while`, `assert`)",
        "use `torch.where` or a mask, or do this outside the compiled function",
    ),
}


def _understood(message: str, source: str) -> GraphBreak:
    explained = _EXPLAINED.search(message)
    title = ": ".join(explained.groups()) if explained else message.partition("\n")[0]
    reason, advice = next(
        (words for pattern, words in _KNOWN.items() if re.search(pattern, title)),
        (title, "move this line out of the compiled function; `fullgraph=True` gives details"),
    )
    reason += ", inside a loop" * ("graph break in loop" in message)
    return GraphBreak(reason, source, advice, "Skipping the function" in message)


def ending(gm: GraphModule) -> list[GraphBreak]:
    """The break that ended this graph, if one did."""
    why = getattr(gm, "compile_subgraph_reason", None)
    if why is None or not why.graph_break or not why.user_stack:
        return []
    return [_understood(why.reason, f"{why.user_stack[-1].filename}:{why.user_stack[-1].lineno}")]


@contextlib.contextmanager
def watching(found: list[GraphBreak]) -> Iterator[None]:
    """Collect the breaks under our backend, one to a line.

    A break in a loop leaves no graph at all, so Dynamo's log is the only witness.
    """
    level, wanted = graph_break_log.level, graph_break_log.isEnabledFor(logging.DEBUG)
    by_line: dict[str, GraphBreak] = {}

    def note(record: logging.LogRecord) -> bool:
        logged = _LOGGED.search(record.getMessage())
        if logged and InstructionTranslator.current_tx().output.compiler_fn.__name__ == "paged":  # type: ignore[union-attr]
            by_line[logged[1]] = _understood(logged[2], logged[1])  # the innermost frame is last
        return wanted

    with contextlib.ExitStack() as undo:
        undo.callback(lambda: found.extend(by_line.values()))
        undo.callback(graph_break_log.removeFilter, note)
        undo.callback(graph_break_log.setLevel, level)
        graph_break_log.addFilter(note)
        graph_break_log.setLevel(logging.DEBUG)
        yield
