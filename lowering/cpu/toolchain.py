"""C++ source to a loaded library."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import subprocess
from pathlib import Path

from compile_paged.lowering import store
from compile_paged.torch_compat import get_cpp_compiler

INCLUDE = Path(__file__).parent / "include"

NATIVE = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
_FLAGS = (
    *("-std=c++17", "-O2", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fopenmp-simd"),
    *("-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fwrapv"),
    # Neither changes a result; without them, selects and square roots do not vectorise.
    *("-fno-math-errno", "-fno-trapping-math"),
)


@functools.cache
def _macros(command: tuple[str, ...]) -> list[str]:
    """The predefined macros name the compiler's version and every feature of this CPU."""
    return sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())


@functools.cache
def _headers() -> list[str]:
    return [path.read_text() for path in sorted(INCLUDE.glob("*.h"))]


def _command() -> tuple[str, ...]:
    return (get_cpp_compiler(), *_FLAGS, *NATIVE)


def has(*features: str) -> bool:
    return {f"__{name}__" for name in features} <= {line.split()[1] for line in _macros(_command())}


def lanes() -> int:
    """How many floats a vector holds."""
    return 16 if has("AVX512BW") else 8 if has("AVX2", "F16C", "FMA") else 4


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith("collect2")]
        errors = [line for line in lines if re.search(r"error|\bld\b", line)] or lines
        message = "\n".join(line[:300] for line in errors[:3])
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}:\n{message}")
    return done.stdout


def library(source: str, *, contract: bool = False) -> ctypes.CDLL:
    """With `contract`, a multiply and an add may share one rounding."""
    command = _command()
    options = [f"-ffp-contract={'fast' if contract else 'off'}", f"-DLANES={lanes()}"]
    if not contract:
        options.append("-ftree-vectorize")
    if lanes() == 16:
        options.append("-mprefer-vector-width=512")

    def build(output: Path) -> None:
        text = output.with_suffix(".cpp")
        text.write_text(source)
        _run([*command, *options, f"-I{INCLUDE}", str(text), "-o", str(output)])

    key = (command, options, _macros(command), _headers(), source)
    return ctypes.CDLL(str(store.built(key, ".so", build)))
