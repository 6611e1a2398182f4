"""What is needed of Intel's PyTorch bridge, `habana_frameworks.torch`."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch

from compile_paged.torch_compat import DispatchKey


def absent() -> str | None:
    if importlib.util.find_spec("habana_frameworks"):
        return None
    return (
        "Intel's Gaudi bridge (habana_frameworks) is not installed; it is not on PyPI, so use "
        "Intel's installer or a Gaudi container image (https://docs.habana.ai)"
    )


def module(name: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{name}")


def is_lazy() -> bool:
    return bool(module("utils.internal").is_lazy())


def require_mode(*, lazy: bool) -> None:
    if is_lazy() == lazy:
        return
    if lazy:
        raise RuntimeError(
            "HPU Graphs need Gaudi's lazy mode: set PT_HPU_LAZY_MODE=1 before importing torch, "
            "or use torch.compile(backend='paged')"
        )
    raise RuntimeError(
        "torch.compile needs Gaudi's eager mode: set PT_HPU_LAZY_MODE=0 before importing torch, "
        "or use compile_paged.hpu_graph"
    )


def fused_op(name: str, device: torch.device) -> Any:
    """`torch.ops.hpu.<name>`, if this release has it for the device."""
    op = getattr(torch.ops.hpu, name, None)
    if op is None or device.type == "hpu":
        return op
    return op if op.default.has_kernel_for_dispatch_key(DispatchKey.CPU) else None


def is_gaudi3() -> bool:
    return bool(module("hpu").get_device_name() == "GAUDI3")
