"""CUDA C++ for Hopper, built by NVRTC.

The headers in include/ hold the loops. A step's addresses, formats, mask, score and outputs are
printed as a `Spec` for them to call. What is declined here goes to `triton`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

import torch

from compile_paged.ir import spec
from compile_paged.ir.expr import walk
from compile_paged.ir.operations import Op
from compile_paged.lowering import Kernel, triton
from compile_paged.lowering.cuda import attention, expand, indexer, toolchain
from compile_paged.lowering.cuda.source import Source
from compile_paged.lowering.cuda.tuning import Unfit
from compile_paged.lowering.cxx.formats import STORED

__all__ = ["build", "cautions", "declines", "defers", "source", "unavailable"]

_UNREAD = (torch.float64, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def unavailable(device: torch.device) -> str | None:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not is_nvidia or torch.cuda.get_device_capability(device) != (9, 0):
        return "it runs only on Hopper GPUs, such as the H100 and H200"
    return _without_nvrtc()


@functools.cache
def _without_nvrtc() -> str | None:
    try:
        toolchain.version()
    except (ImportError, RuntimeError) as error:
        reason = f"NVRTC did not load ({error}); it comes with torch's CUDA wheels"
        warnings.warn(f"{reason}. Backend 'paged' uses slower Triton kernels", stacklevel=1)
        return reason
    return None


@functools.lru_cache(maxsize=256)
def generate(step: spec.Step) -> Source:
    """Raises `Unfit` if the step is not for this target."""
    if isinstance(step, spec.Scatter | spec.Matmul):
        raise Unfit("it leaves writes, copies and plain products to Triton")
    for e in walk(*spec.expressions(step)):
        if e.op == Op.REDUCE:
            raise Unfit("it has no kernel for a reduction inside a product's operands or scores")
        is_encoded = e.op == Op.CAST and e.is_float and e.dtype.itemsize == 1
        if e.op != Op.BUFFER and (e.dtype not in STORED or e.dtype in _UNREAD or is_encoded):
            raise Unfit(f"it has no conversion for {e.dtype}")
    if isinstance(step, spec.Attention):
        return attention.generate(step)
    return indexer.generate(step) if isinstance(step, spec.Indexer) else expand.generate(step)


def declines(step: spec.Step, device: torch.device) -> str | None:
    try:
        generate(step)
    except Unfit as why:
        return str(why)
    return None


def defers(step: spec.Step, device: torch.device) -> str | None:
    return None if triton.declines(step, device) else generate(step).slower


def cautions(step: spec.Step, device: torch.device) -> list[str]:
    advice = "keep each key's features side by side, from a multiple of 16 bytes"
    return [f"the cache is read in narrow loads; {advice}"] * generate(step).narrow


def source(step: spec.Step, device: torch.device) -> str:
    return generate(step).text


def build(step: spec.Step, device: torch.device, workspace: int) -> Kernel:
    from compile_paged.lowering.cuda import launch  # needs the driver

    attempt: launch.Attempt = launch.Launcher(generate(step), device)
    if isinstance(step, spec.Indexer):
        attempt = launch.ranked(step, attempt, workspace)

    @functools.cache
    def portable() -> Kernel:
        why = "a tensor or stride is not a multiple of 16 bytes, or a size is 2**30 or more"
        warnings.warn(f"backend 'paged' runs a call on 'triton', as {why}", stacklevel=1)
        return triton.build(step, device, workspace)

    def run(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        if not attempt(buffers, sizes):
            portable()(buffers, sizes)

    return run
