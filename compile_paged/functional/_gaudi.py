"""What differs in a process that has loaded Intel's Gaudi bridge. Nothing here loads it."""

from __future__ import annotations

import sys
from typing import Any

import torch


def _loaded(name: str) -> Any:
    return sys.modules.get(f"habana_frameworks.torch.{name}")


@torch.compiler.assume_constant_result
def is_gaudi2() -> bool:
    """True for host tensors too, whose blocks may later be swapped to the device."""
    hpu = _loaded("hpu")
    return hpu is not None and hpu.get_device_name().startswith("GAUDI2")


def launch(*, wait: bool) -> None:
    """Start the work that lazy mode holds back, and perhaps wait for the device."""
    if torch.compiler.is_compiling() or _loaded("core") is None:
        return
    if _loaded("utils.internal").is_lazy():
        _loaded("core").mark_step()
    if wait:
        _loaded("hpu").synchronize()
