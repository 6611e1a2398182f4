"""Why something was left alone, at the user's line."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent)
)


def source_of(node: Node) -> str:
    """The innermost frame outside torch and this package, as "file:line"."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return ":".join(own[-1]) if own else "<unknown>:0"


class Decline(Exception):
    """A fact that could not be proved, where, and a change that would help."""

    def __init__(self, reason: str, node: Node | None = None, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.node, self.advice = reason, node, advice


class Unrelated(Decline):
    """The candidate is ordinary code, so leaving it alone is no miss."""
