"""C++ source to a loaded library, through a disk cache that processes and threads can share."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
from pathlib import Path

from filelock import FileLock
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.runtime.cache_dir_utils import cache_dir

INCLUDE = Path(__file__).parent / "include"

NATIVE = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
_FLAGS = (
    *("-std=c++17", "-O2", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd"),
    *("-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fwrapv"),
    # Neither changes a result; without them, selects and square roots do not vectorise.
    *("-fno-math-errno", "-fno-trapping-math"),
)


@functools.cache
def _fingerprint(command: tuple[str, ...]) -> bytes:
    """The predefined macros name the compiler's version and every feature of this CPU."""
    headers = [path.read_text() for path in sorted(INCLUDE.glob("*.h"))]
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    return hashlib.sha256(repr((command, headers, macros)).encode()).digest()


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the C++ compiler failed: {' '.join(command)}\n{done.stderr}")
    return done.stdout


def library(source: str, *, contract: bool = False) -> ctypes.CDLL:
    """With `contract`, a multiply and an add may share one rounding."""
    command = (get_cpp_compiler(), *_FLAGS, *NATIVE)
    options = [f"-ffp-contract={'fast' if contract else 'off'}"]
    key = hashlib.sha256(_fingerprint(command) + repr((options, source)).encode()).hexdigest()
    built = Path(cache_dir(), "compile_paged", f"{key[:32]}.so")
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(built.with_suffix(".lock")):
            if not built.exists():
                text, unfinished = built.with_suffix(".cpp"), built.with_suffix(".part")
                text.write_text(source)
                _run([*command, *options, f"-I{INCLUDE}", str(text), "-o", str(unfinished)])
                unfinished.replace(built)
    return ctypes.CDLL(str(built))
