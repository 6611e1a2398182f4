"""Dynamo's graph breaks, which hide code from every backend."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from compile_paged.report.loops import Eager
from compile_paged.report.reads import is_cache_name
from compile_paged.report.records import GraphBreak, Miss
from compile_paged.torch_compat import disabled_call, ending_break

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
    r"[Dd]ata.dependent (branching|jump)|generic_jump": (
        "Python branches on a tensor's value (`if`, `while`, `assert`)",
        "use `torch.where` or a mask, or do this outside the compiled function",
        "",
    ),
}
_ADDRESS = re.compile(r"<function ([\w.<>]+) at 0x\w+>")
_UNKNOWN = "move this line out of the compiled function; `TORCH_LOGS=graph_breaks` gives details"


@dataclass
class Break:
    reason: str
    source: str
    advice: str
    setting: str  # advice that is better if it works, which only a trial can tell
    skips_function: bool
    hides: str  # the kind of the code that it leaves to run eagerly, if that uses a cache
    callee: str = ""  # the function that holds that code, if it is not the one with the break

    def record(self) -> GraphBreak:
        return GraphBreak(self.reason, self.source, self.advice, self.skips_function)

    def hidden(self) -> Miss:
        what = self.callee or "this function"
        reason = f"a graph break leaves {what} to run eagerly: {self.reason}"
        return Miss(self.hides, reason, self.source, self.advice)

    def cut(self, what: str) -> Miss:
        reason = f"a graph break cuts it in two, so the {what} are built in full: {self.reason}"
        return Miss("attention", reason, self.source, self.advice)


def understood(message: str, source: str, variables: Mapping[str, Any]) -> Break:
    """`message` is Dynamo's, and `variables` are the arguments of the function that it traces."""
    if (call := disabled_call()) and (stop := _disabled(*call, source)):
        return stop
    explained = _EXPLAINED.search(message)
    title = ": ".join(explained.groups()) if explained else message.partition("\n")[0]
    known = next((words for pattern, words in _KNOWN.items() if re.search(pattern, title)), None)
    reason, advice, setting = known or (_ADDRESS.sub(r"\1", title), _UNKNOWN, "")
    reason += ", inside a loop" * ("graph break in loop" in message)
    skips = "Skipping the function" in message
    code = Eager.around(source, skips, variables)
    advice = (known and code and code.batched()) or advice
    return Break(reason, source, advice, setting, skips, code.kind() if code else "")


def _disabled(function: Any, tensors: Mapping[str, Any], source: str) -> Break | None:
    """The break at a function that is kept from Dynamo, if that function uses a cache."""
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":  # it has no `def`
        return None
    code, name = function.__code__, function.__qualname__.rpartition("<locals>.")[2]
    last = max(line or 0 for *_, line in code.co_lines())
    body = Eager.around(f"{code.co_filename}:{last}", True, tensors)
    is_update = is_cache_name(name.rpartition(".")[0]) and any(t.ndim > 2 for t in tensors.values())
    if not (kind := (body and body.kind()) or "cache_write" * is_update):
        return None
    advice = f"remove `torch.compiler.disable` from `{name}`"
    if str(function.__module__).startswith("transformers.generation.continuous_batching"):
        advice = "serve inside `with compile_paged.continuous_batching(model):`"
    reason = "it is wrapped in `torch.compiler.disable`"
    return Break(reason, source, advice, "", False, kind, f"`{name}`")


def ending(gm: GraphModule) -> Break | None:
    """The break that ended this graph, if one did."""
    found = ending_break(gm)
    return understood(*found, {}) if found else None
