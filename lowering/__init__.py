"""Targets that turn specs into kernels. Nothing here knows an FX pattern.

A target is a package here that provides the functions of `Target`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, cast

import torch

from compile_paged.ir.spec import Step

Kernel = Callable[[Sequence[torch.Tensor], tuple[int, ...]], None]
"""Runs a step on the op's buffers and sizes, each in slot order."""

NAMES = ("cuda", "triton", "cpu", "aiter", "hpu", "reference")
_NEXT = {"cuda": "triton", "aiter": "triton", "hpu": None, "reference": None}


class Target(Protocol):
    def unavailable(self, device: torch.device) -> str | None:
        """Why the target cannot run on this device here, and how to change that."""

    def declines(self, step: Step, device: torch.device) -> str | None:
        """Why the target cannot take this step. Builds nothing."""

    def source(self, step: Step, device: torch.device) -> str:
        """The generated code, for people to read. Builds nothing."""

    def build(self, step: Step, device: torch.device, workspace: int) -> Kernel:
        """Called once for each distinct step; the kernel may be called from several threads."""


def cautions(name: str, step: Step, device: torch.device) -> list[str]:
    """The slow paths that a target takes for a step, each a sentence that says what would help.

    A target that has such paths provides `cautions(step, device)`.
    """
    own = getattr(target(name), "cautions", None)
    return own(step, device) if own else []


def target(name: str) -> Target:
    return cast(Target, importlib.import_module(f"{__name__}.{name}"))


def after(name: str) -> str | None:
    """The target to ask when this one declines or fails."""
    return _NEXT.get(name, "reference")


def resolve(name: str, device: torch.device) -> str:
    """The target to ask first. One that was asked for by name must be able to run."""
    if name != "auto":
        if reason := target(name).unavailable(device):
            raise RuntimeError(f"target {name!r} cannot run on {device.type} here: {reason}")
        return name
    return next((n for n, why in preferred(device) if not why), "reference")


def preferred(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """The targets that `auto` asks, in order, each with the reason why it cannot run here."""
    gpu = ("aiter", "triton") if torch.version.hip else ("cuda", "triton")
    names = {"cuda": gpu, "cpu": ("cpu",), "hpu": ("hpu",)}.get(device.type, ())
    return ((name, target(name).unavailable(device)) for name in names)


def choose(step: Step, asked: str, device: torch.device) -> tuple[str, dict[str, str]]:
    """The first target in the chain that takes the step, and why each earlier one did not.

    Under "auto", one that provides `defers(step, device)` may also leave it to a faster one.
    """

    def objection(own: Target) -> str | None:
        defers = getattr(own, "defers", None) if asked == "auto" else None
        reason = own.unavailable(device) or own.declines(step, device)
        return reason or (defers(step, device) if defers else None)

    declined: dict[str, str] = {}
    name = resolve(asked, device) if asked == "auto" else asked
    while reason := objection(target(name)):
        declined[name] = reason
        if (following := after(name)) is None:
            raise NotImplementedError(f"target {name!r} declined: {reason}")
        name = following
    return name, declined
