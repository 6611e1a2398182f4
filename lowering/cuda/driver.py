"""Loading a binary on a device, and launching its kernels."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from compile_paged.lowering.cuda import toolchain
from compile_paged.lowering.cuda.toolchain import checked


class Launch(NamedTuple):
    """One that `follows` may start before the last kernel ends, and waits for it by itself."""

    kernel: str
    grid: tuple[int, int]
    threads: int
    shared: int = 0
    follows: bool = True


class Module:
    """The kernels of one source file. Each takes the same struct of 64-bit fields."""

    def __init__(self, source: str, device: int) -> None:
        self._context = checked(
            driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device)))
        )
        driver.cuCtxSetCurrent(self._context)
        self._module = checked(driver.cuModuleLoadData(toolchain.binary(source)))
        self._prepared = functools.lru_cache(maxsize=1024)(self._prepare)

    def _prepare(self, launches: tuple[Launch, ...], stream: int) -> list[tuple[Any, Any]]:
        prepared = []
        for launch in launches:
            kernel = checked(driver.cuModuleGetFunction(self._module, launch.kernel.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(kernel, limit, launch.shared))
            early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
            kinds = driver.CUlaunchAttributeID
            early.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = launch.follows
            config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
            config.sharedMemBytes, config.hStream = launch.shared, driver.CUstream(stream)
            config.attrs, config.numAttrs = [early], 1
            prepared.append((config, kernel))
        return prepared

    def run(self, launches: tuple[Launch, ...], stream: int, fields: Sequence[int]) -> None:
        """The module's device must be torch's current one."""
        driver.cuCtxSetCurrent(self._context)  # a new thread has none
        cells = array.array("q", (0, *fields))  # the list of parameters, and then the only one
        address = cells.buffer_info()[0]
        cells[0] = address + 8
        for config, kernel in self._prepared(launches, stream):
            checked(driver.cuLaunchKernelEx(config, kernel, address, 0))
