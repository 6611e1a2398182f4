"""CUDA C++ to a binary for Hopper, by the NVRTC that PyTorch's wheels bring. It needs no GPU."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from compile_paged.lowering import store

INCLUDE = Path(__file__).parent / "include"
# A multiply and an add share a rounding only where a header says so: masks must be exact.
_FLAGS = [b"-arch=sm_90a", b"-std=c++20", b"-fmad=false", b"-default-device", b"-Xptxas=-v"]
_FLAGS += [b"-diag-suppress=68,177"]  # an integer that wraps, and a variable that is never used


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call to NVRTC or the driver, which return their status first."""
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


@functools.cache
def version() -> tuple[int, int]:
    """Raises if NVRTC cannot be loaded."""
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


@functools.cache
def headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(INCLUDE.glob("*.cuh"))}


def compile(source: str) -> tuple[bytes, str]:
    """The binary, and the compiler's report of registers and spills."""
    from cuda.bindings import nvrtc

    names, texts = list(headers()), list(headers().values())
    program = checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"paged.cu", len(names), texts, names)
    )
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(_FLAGS), _FLAGS)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC failed: {log.decode()}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def binary(source: str) -> bytes:
    key = (source, headers(), _FLAGS, version())
    return store.built(
        key, ".cubin", lambda path: path.write_bytes(compile(source)[0])
    ).read_bytes()
