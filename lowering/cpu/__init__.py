"""Vectorised, threaded C++.

The skeletons in include/ hold the tiling, threading and matrix products, and are built once. A
step's expressions are printed as small functions for them to call, which build quickly.
"""

from __future__ import annotations

import torch

from compile_paged.ir import spec
from compile_paged.ir.expr import walk
from compile_paged.ir.operations import Op
from compile_paged.lowering import Kernel, forms
from compile_paged.lowering.cpu import expand, launch, scatter, tiled
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx import formats
from compile_paged.torch_compat import InvalidCxxCompiler, get_cpp_compiler

__all__ = ["build", "cautions", "declines", "source", "unavailable"]


def unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it runs only on CPU tensors"
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return "no working C++ compiler was found; install g++ or clang++, or name one in CXX"
    return None


def declines(step: spec.Step, device: torch.device) -> str | None:
    for e in walk(*spec.expressions(step)):
        if e.dtype not in formats.STORED and e.op != Op.BUFFER:
            return f"it has no arithmetic for {e.dtype}"
        if e.op == Op.BITCAST and torch.float64 in (e.dtype, e.attr):
            return "it does not reinterpret the bits of a float64"
    if isinstance(step, spec.Indexer) and any(step.head in dot.k.free for dot in step.dots):
        return "the indexer's heads do not share their keys"
    return None


def _generate(step: spec.Step) -> tuple[Code, str | None]:
    """The kernel, and the header that holds its skeleton."""
    match step:
        case spec.Attention():
            return tiled.attention(step), "attention.h"
        case spec.Indexer():
            return tiled.indexer(step), "indexer.h"
        case spec.Matmul():
            return _generate(forms.as_indexer(step))
        case spec.Expand():
            return expand.generate(step), "expand.h"
        case spec.Scatter():
            return scatter.generate(step), None


def cautions(step: spec.Step, device: torch.device) -> list[str]:
    return sorted(_generate(step)[0].cautions)


def source(step: spec.Step, device: torch.device) -> str:
    return _generate(step)[0].text()


def build(step: spec.Step, device: torch.device, workspace: int) -> Kernel:
    return launch.kernel(*_generate(step), workspace)
