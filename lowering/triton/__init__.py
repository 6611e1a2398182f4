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
from compile_paged.ir.spec import Attention, Expand, Scatter, Step, Tiled, expressions
from compile_paged.lowering import Kernel
from compile_paged.lowering.triton import formats
from compile_paged.lowering.triton.hardware import hardware_of

if TYPE_CHECKING:
    from compile_paged.lowering.triton.launch import Plan

__all__ = ["build", "declines", "source", "unavailable"]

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
    if isinstance(step, Scatter):
        stores = [store for nest in step.nests for store in nest.stores]
    elif isinstance(step, Expand):
        stores = [*(product.store for product in step.products), *step.copies]
    else:
        stores = list(step.outputs)
    dtypes = {e.dtype for e in walk(*roots) if e.op in ("load", "cast", "bitcast")}
    if unknown := (dtypes | {store.dtype for store in stores}) - formats.NAMES.keys():
        return f"it has no conversion for {min(map(str, unknown))}"
    if not isinstance(step, Scatter) and find("reduce", *roots):
        return "it has no kernel for a reduction inside a product's operands or scores"
    for axis in _product_axes(step):
        if axis.extent.op != "const" or not 0 < axis.extent.attr <= _WIDEST:
            return f"it takes head sizes that are constants from 1 to {_WIDEST}, not {axis.extent}"
    return None


def source(step: Step, device: torch.device) -> str:
    """The kernels as they are for sizes of about 64. Tile sizes follow the sizes of each call."""
    from compile_paged.lowering.triton.launch import Plan, Variants

    sizes = {e.attr[0]: algebra.interval(e) for e in find("size", *expressions(step))}
    typical = [0] * (max(sizes, default=-1) + 1)
    for slot, (least, most) in sizes.items():
        typical[slot] = int(min(max(64, least), most))
    plan = Plan(Variants(hardware_of(device), "print"), typical, workspace=1 << 62)
    planner(step)(plan)
    return "\n\n".join(binary.source.text() for binary, *_ in plan.launches)


def build(step: Step, device: torch.device, workspace: int) -> Kernel:
    from compile_paged.lowering.triton.launch import Launcher

    hardware = hardware_of(device)
    float32 = not isinstance(step, Scatter) and step.operands == FLOAT
    launcher = Launcher(planner(step), hardware, workspace, float32)
    if hardware.interpreted:
        return launcher.interpret
    if device.index is None:
        device = torch.device(device.type, torch.cuda.current_device())
    return functools.partial(launcher.run, device)


def planner(step: Step) -> Callable[[Plan], None]:
    """Skeletons import Triton, which need not be installed for `unavailable` to answer."""
    skeleton = importlib.import_module(f"{__name__}.{type(step).__name__.lower()}")
    return functools.partial(skeleton.plan, step=step)


def _product_axes(step: Step) -> list[Expr]:
    if not isinstance(step, Tiled):
        return [step.axis] if isinstance(step, Expand) else []
    feature = step.feature if isinstance(step, Attention) else None
    return [dot.axis for dot in step.dots] + ([feature] if feature else [])
