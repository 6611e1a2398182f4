"""Triton kernels for NVIDIA and AMD GPUs: a few skeletons, with a spec's expressions printed in."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import FLOAT, Expr, find, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Expand, Matmul, Scatter, Step, Tiled, expressions
from compile_paged.lowering import Kernel, forms
from compile_paged.lowering.triton import formats
from compile_paged.lowering.triton.hardware import hardware_of
from compile_paged.lowering.triton.names import stores

if TYPE_CHECKING:
    from compile_paged.lowering.triton.plans import Plan, Variants

__all__ = ["build", "cautions", "declines", "source", "unavailable"]

_WIDEST = 1024  # elements of a product's operand: a tile holds all of them


def unavailable(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed: pip install triton"
    import triton

    if device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret):
        return None
    return "it needs a GPU; for CPU tensors, start Python with TRITON_INTERPRET=1"


def declines(step: Step, device: torch.device) -> str | None:
    roots = list(expressions(step))
    dtypes = {e.dtype for e in walk(*roots) if e.op in (Op.LOAD, Op.CAST, Op.BITCAST)}
    if unknown := (dtypes | {store.dtype for store in stores(step)}) - formats.NAMES.keys():
        return f"it has no conversion for {min(map(str, unknown))}"
    if not isinstance(step, Scatter) and find(Op.REDUCE, *roots):
        return "it has no kernel for a reduction inside a product's operands or scores"
    for axis in _product_axes(step):
        if axis.extent.op != Op.CONST or not 0 < axis.extent.attr <= _WIDEST:
            return f"it takes head sizes that are constants from 1 to {_WIDEST}, not {axis.extent}"
    return None


def cautions(step: Step, device: torch.device) -> list[str]:
    from compile_paged.lowering.triton import slow_paths

    return list(dict.fromkeys(slow_paths.find_all(step, hardware_of(device))))


def source(step: Step, device: torch.device) -> str:
    """The very kernels that `build` runs, among which a call's sizes choose. It compiles them."""
    from compile_paged.lowering.triton import launch, plans

    sizes = {e.attr[0]: algebra.interval(e) for e in find(Op.SIZE, *expressions(step))}
    typical = [0] * (max(sizes, default=-1) + 1)
    for slot, (least, most) in sizes.items():
        typical[slot] = int(min(max(64, least), most))
    call = plans.Call(typical, 1 << 62, tf32=_float32(step) and launch.tf32_allowed())
    return _variants(step, _indexed(device)).text(call)


def build(step: Step, device: torch.device, workspace: int) -> Kernel:
    from compile_paged.lowering.triton import launch

    return launch.kernel(_variants(step, _indexed(device)), workspace, _float32(step))


def planner(step: Step) -> Callable[[Plan], None]:
    """Skeletons import Triton, which need not be installed for `unavailable` to answer."""
    step = forms.as_indexer(step) if isinstance(step, Matmul) else step
    module = importlib.import_module(f"{__name__}.{type(step).__name__.lower()}")
    return functools.partial(module.plan, step=step)


@functools.cache
def _variants(step: Step, device: torch.device) -> Variants:
    from compile_paged.lowering.triton.plans import Variants

    hardware = hardware_of(device)
    return Variants(planner(step), hardware, None if hardware.interpreted else device)


def _indexed(device: torch.device) -> torch.device:
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def _float32(step: Step) -> bool:
    return not isinstance(step, Scatter) and step.operands == FLOAT


def _product_axes(step: Step) -> list[Expr]:
    if not isinstance(step, Tiled):
        return [step.axis] if isinstance(step, Expand) else []
    feature = step.feature if isinstance(step, Attention) else None
    return [dot.axis for dot in step.dots] + ([feature] if feature else [])
