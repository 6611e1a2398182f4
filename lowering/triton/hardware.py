"""What the tuning rules and the printer need to know about a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from compile_paged.lowering.triton import disk

_OCP = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))
_FNUZ = frozenset((torch.float8_e4m3fnuz, torch.float8_e5m2fnuz))
FP8 = _OCP | _FNUZ


@dataclass(frozen=True)
class Hardware:
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str
    warp: int
    processors: int
    shared: int  # bytes that one program may use

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    def at_least(self, capability: int) -> bool:
        """Whether this is an NVIDIA GPU of that generation or a later one."""
        return self.backend == "cuda" and int(self.arch) >= capability

    def converts(self, dtype: torch.dtype) -> bool:
        """Whether Triton has `dtype` here. Any other is held as its bits."""
        if dtype in _OCP:
            return self.at_least(89) or self.arch == "gfx950"
        if dtype in _FNUZ:
            return self.arch == "gfx942"
        return dtype != torch.bfloat16 or not self.interpreted


H100 = Hardware("cuda", 90, 32, processors=132, shared=227 << 10)
MI300 = Hardware("hip", "gfx942", 64, processors=304, shared=64 << 10)
MI355 = Hardware("hip", "gfx950", 64, processors=256, shared=160 << 10)
# More than one processor, so that small inputs are split as large ones are on a GPU.
INTERPRETER = Hardware("interpreter", 0, 32, processors=8, shared=227 << 10)


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    import triton

    if triton.knobs.runtime.interpret:
        return INTERPRETER
    disk.check_launchers()  # the driver is the first
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        limits = driver.utils.get_device_properties(torch.cuda.current_device())
    processors, shared = limits["multiprocessor_count"], limits["max_shared_mem"]
    return Hardware(target.backend, target.arch, target.warp_size, processors, shared)
