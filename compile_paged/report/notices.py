"""What a user is told without having asked: one line, once."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

from compile_paged.report.records import Miss, short
from compile_paged.torch_compat import current_compiler, trace_log

log = logging.getLogger("compile_paged")
listeners: list[Callable[[Any], None]] = []  # told of each `Compilation` and `Break`
_LEFT = "backend 'paged' left"
_warned: set[object] = set()


def of_misses(missed: list[Miss]) -> str:
    first = min(missed, key=lambda m: ("no_grad" not in m.advice, m.kind != "attention"))
    what = "a whole graph" if first.kind == "graph" else first.kind
    why = ", since it needs gradients: call it under torch.no_grad()"
    return (
        f"{_LEFT} {what} unfused at {short(first.source)}"
        f"{why * ('no_grad' in first.advice)}; compile_paged.explain gives reasons and advice"
    )


def warn(line: str) -> None:
    """Each line comes once. A compiled function gets one on misses, whatever its graphs."""
    keys: set[object] = {line}
    if line.startswith(_LEFT) and (compiler := current_compiler()):
        keys.add((compiler, "no_grad" in line))
    if _warned.isdisjoint(keys):
        warnings.warn(line, stacklevel=1)
    _warned.update(keys)


def forget() -> None:
    """After `torch.compiler.reset()`, each warning may come again."""
    _warned.clear()


def is_traced() -> bool:
    """Whether `TORCH_TRACE` is set."""
    return any(getattr(handler, "root_dir", None) for handler in trace_log.handlers)


def wants_artefacts(dump_dir: str | os.PathLike[str] | None) -> bool:
    """Whether anything asks for what `debug.publish` gives."""
    return bool(dump_dir) or is_traced() or log.isEnabledFor(logging.INFO)
