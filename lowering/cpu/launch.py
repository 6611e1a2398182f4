"""Calling a built kernel: the `Call` struct of prelude.h, and its faults as exceptions."""

from __future__ import annotations

import array
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch

from compile_paged.lowering import Kernel
from compile_paged.lowering.cpu import toolchain
from compile_paged.lowering.cpu.printer import Code
from compile_paged.torch_compat import EXTENSION_FILE

_BAD_INDEX, _NO_MEMORY = 1, 2


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def kernel(code: Code, skeleton: str | None, workspace: int) -> Kernel:
    """`skeleton` names a header, which is built once for all the kernels that use it."""
    run = toolchain.library(code.text()).kernel
    run.argtypes, run.restype = [ctypes.c_void_p], None
    driver = 0
    if skeleton:
        source = f'#include "{skeleton}"\n'
        driver = _address(toolchain.library(source, contract=True).skeleton)
    # Torch's own OpenMP runtime, whichever compiler built the kernel: a second pool of spinning
    # threads would fight the first. GNU, LLVM and Intel runtimes all have this entry point.
    fork = _address(ctypes.CDLL(EXTENSION_FILE).GOMP_parallel)
    workspace = min(workspace, sys.maxsize)
    slots = list(code.arguments)
    used = [i for op, i in slots if op == "buffer"]

    def launch(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        for i in used:
            if not buffers[i].is_cpu:
                raise RuntimeError(f"a fused CPU kernel was given a tensor on {buffers[i].device}")
        call = array.array("q", (0, 0, 0, fork, driver, torch.get_num_threads(), workspace))
        call.extend([buffers[i].data_ptr() if op == "buffer" else sizes[i] for op, i in slots])
        run(call.buffer_info()[0])
        fault, value, size = call[:3]
        if fault == _BAD_INDEX:
            raise IndexError(f"index {value} is out of bounds for a dimension with size {size}")
        if fault == _NO_MEMORY:
            raise MemoryError(f"a fused CPU kernel could not allocate {value} bytes")

    return launch
