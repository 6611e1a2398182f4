"""A kernel that gives way to the next target's when it cannot be built or launched."""

from __future__ import annotations

import logging
import textwrap
import threading
import warnings
from collections.abc import Sequence

import torch

from compile_paged import lowering
from compile_paged.ir.spec import Step

log = logging.getLogger("compile_paged")
failed: dict[tuple[Step, str], tuple[str, str]] = {}  # the target that took over, and the error
_NOT_THE_KERNELS = (IndexError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError)


def brief(error: BaseException) -> str:
    """One line. A compiler's error may hold its whole input, in which the cause is one line."""
    lines = str(error).splitlines()
    cause = next((line for line in lines if "error:" in line), " ".join(lines[:3]))
    return f"{type(error).__name__}: {textwrap.shorten(cause[-2000:], 240)}"


def warn(what: str, error: BaseException) -> None:
    """The whole error goes to the log."""
    warnings.warn(f"backend 'paged' {what} ({brief(error)})", stacklevel=1)
    log.debug("backend 'paged' %s", what, exc_info=error)


class Fallible:
    """A target that raises must have written nothing that a second run would read."""

    def __init__(
        self, step: Step, target: str, device: torch.device, workspace: int, strict: bool
    ) -> None:
        self.step, self.target, self.device = step, target, device
        self._workspace, self._strict, self._lock = workspace, strict, threading.Lock()
        failed.pop((step, target), None)
        self._kernel = self._build()

    def _build(self) -> lowering.Kernel:
        try:
            return lowering.target(self.target).build(self.step, self.device, self._workspace)
        except Exception as error:
            return self._instead(error)

    def _instead(self, error: Exception) -> lowering.Kernel:
        after = lowering.after(self.target)
        if after is None or self._strict or isinstance(error, _NOT_THE_KERNELS):
            raise error
        target, _ = lowering.choose(self.step, after, self.device)
        warn(f"turns to target {target!r}, since a {self.target!r} kernel failed", error)
        failed[self.step, self.target] = target, brief(error)
        self.target = target
        return self._build()

    def launch(self, buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        kernel = self._kernel
        try:
            kernel(buffers, sizes)
        except Exception as error:
            with self._lock:
                if self._kernel is kernel:  # or else another thread has replaced it
                    self._kernel = self._instead(error)
            self.launch(buffers, sizes)
