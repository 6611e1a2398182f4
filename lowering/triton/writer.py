"""The text of one kernel, and the arguments that it turns out to need."""

from __future__ import annotations

import functools
import itertools
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compile_paged.ir.expr import Expr
from compile_paged.lowering.triton.device import (
    arithmetic,
    conversions,
    pairs,
    prefixes,
    schedule,
    softmax,
    topk,
)
from compile_paged.lowering.triton.hardware import Hardware
from compile_paged.lowering.triton.tidy import tidy

WORK = -1  # the slot of the scratch memory that a step's kernels share
_LIBRARY = (arithmetic, conversions, pairs, schedule, prefixes, softmax, topk)


@dataclass(frozen=True)
class Axis:
    """One dimension of a tile, whose rank is 1 or 2."""

    name: str
    length: int
    dim: int = 0
    rank: int = 2

    @property
    def lanes(self) -> str:
        return self.take(f"tl.arange(0, {self.length})")

    def beside(self, name: str, length: int) -> Axis:
        """The other axis of the same tile."""
        return Axis(name, length, 1 - self.dim)

    def take(self, vector: str) -> str:
        """A vector, laid along this axis."""
        return vector + ("" if self.rank == 1 else ("[:, None]", "[None, :]")[self.dim])


def shape(axes: Iterable[Axis]) -> list[int]:
    lengths: list[int] = []
    for axis in axes:
        lengths = lengths or [1] * axis.rank
        lengths[axis.dim] = axis.length
    return lengths


class Source:
    """Arguments come in the order: pointers, sizes, then `numbers`, which the launch plan gives.

    A `wide` kernel assumes nothing about its sizes; any other is only run below `ranges.LIMIT`.
    An `aligned` one is only run when its `remainders` are all 0, which lets accesses be vectors.
    An `exact` one rounds as eager does. One that `defers` leaves its faults in `WORK` for the next
    kernel to raise, because ptxas serialises every wgmma of a kernel that holds an assert.
    """

    def __init__(self, name: str, hardware: Hardware, wide: bool, aligned: bool) -> None:
        self.name, self.hardware, self.wide, self.aligned = name, hardware, wide, aligned
        self.exact = self.defers = False
        self.reports = False  # whether it has faults to leave
        self.reduction = 1024  # elements of a row that a `reduce` takes at a time
        self.options: dict[str, Any] = {"num_warps": 4}
        self.pointers: dict[tuple[int, torch.dtype], str] = {}
        self.sizes: dict[int, str] = {}
        self.numbers: dict[str, str] = {}  # by name, the type in the signature
        self.offsets: set[str] = set()  # numbers that are multiples of 16
        self.columns: set[Axis] = set()  # those along which an access may be a vector
        self.unbounded: set[Axis] = set()  # and keys along which a whole tile's may be
        self.across: Axis | None = None  # the keys of a tile of scores
        self.vectors: set[int] = {WORK}  # the slots of the buffers that have such accesses
        self.remainders: set[Expr] = set()
        self.names: dict[str, str] = {}  # what to call some of the temporaries
        self.buffers = {WORK: "work"}  # and some of the slots
        self._faults: dict[frozenset[Axis], str] = {}
        self._functions: list[str] = []
        self._captured: dict[str, list[str]] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._serial = itertools.count()

    def fresh(self, stem: str = "") -> str:
        """A temporary, which must be assigned once, or with a stem a variable."""
        return f"{stem or 'x'}{next(self._serial)}"

    def emit(self, text: str) -> None:
        lines = textwrap.dedent(text).strip("\n").rstrip().splitlines()
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def function(self, name: str, *parameters: str) -> Iterator[None]:
        """A function beside the kernel. After its own parameters it takes `captured(name)`."""
        outer, self._lines = self._lines, []
        yield
        flags = [f"    {flag} = {self.full(a, 0, 'int1')}" for a, flag in self._faults.items()]
        if self._faults:
            found = " | ".join(anywhere(flag, axes) for axes, flag in self._faults.items())
            self.emit(f"tl.store({self._fault_word()}, 1, ({found}) != 0)")
        body = tidy(self._definition(name, parameters, flags + self._lines), self.names)
        self._captured[name] = used = [a for a in self.arguments if a in _words(body)]
        header = f"def {name}({', '.join([*parameters, *used])}):"
        self._functions.append(re.sub(r"def .*", header, body, count=1))
        self._lines, self._faults = outer, {}

    def captured(self, function: str) -> str:
        """The kernel's arguments that a function uses, each with a comma."""
        return "".join(f"{name}, " for name in self._captured[function])

    def closure(self, function: str) -> str:
        """A function and what it has captured, as two arguments of another."""
        return f"{function}, ({self.captured(function)})"

    def threads(self, warps: int, stages: int = 1, registers: int = 0) -> None:
        """Left to itself, ptxas may take so many `registers` that too few programs run at once."""
        self.options.update(num_warps=warps, num_stages=stages)
        if registers and self.hardware.backend == "cuda":
            self.options["maxnreg"] = registers

    def loop(
        self, name: str, start: object, stop: object, step: object = 1, stages: int = 1
    ) -> AbstractContextManager[None]:
        over = "steps" if self.hardware.interpreted else "tl.range"
        return self.block(f"for {name} in {over}({start}, {stop}, {step}, num_stages={stages})")

    def full(self, axes: Collection[Axis], value: object, kind: str) -> str:
        return f"tl.full({shape(axes)}, {value}, tl.{kind})"

    def stem(self, slot: int) -> str:
        return self.buffers.get(slot, "input")

    def pointer(self, slot: int, dtype: torch.dtype) -> str:
        stem = f"{self.stem(slot)}{slot if slot >= 0 else ''}"
        return self.pointers.setdefault((slot, dtype), f"{stem}_{str(dtype).split('.')[1]}")

    def size(self, slot: int) -> str:
        return self.sizes.setdefault(slot, f"size{slot}")

    def declare(self, *names: str, kind: str = "i32") -> None:
        self.numbers.update(dict.fromkeys(names, kind))

    def region(self, name: str, dtype: torch.dtype) -> str:
        """A pointer to the part of `WORK` that the plan reserved under `name`."""
        self.declare(f"{name}_at", kind="i64")
        self.offsets.add(f"{name}_at")
        return f"({self.pointer(WORK, dtype)} + {name}_at)"

    def fault(self, condition: str, axes: frozenset[Axis]) -> None:
        if self.defers:
            self.reports = True
            flag = self._faults.setdefault(axes, f"fault{len(self._faults)}")
            self.emit(f"{flag} |= {condition}")
        else:
            self.options["debug"] = True
            self.emit(f"refuse({condition})")

    def clear_faults(self) -> None:
        """Comes after the functions that have faults are written, and before they are called."""
        if self.reports:
            self.emit(f"tl.store({self._fault_word()}, 0)")

    def raise_faults(self) -> None:
        """Raise what the previous kernel left."""
        self.declare("reporters")
        self.options["debug"] = True
        block = 256 * self.options["num_warps"]
        self.emit(f"raise_faults({self.region('faults', torch.int32)}, reporters, BLOCK={block})")

    def _fault_word(self) -> str:
        return f"{self.region('faults', torch.int32)} + tl.program_id(0)"

    def follow(self) -> None:
        """Let this kernel start while the previous one drains; wait for that one here."""
        if self.hardware.at_least(90):
            self.options["launch_pdl"] = True
            self.emit("tl.extra.cuda.gdc_wait()")

    def lead(self) -> None:
        """From here on, a kernel that follows may take its place on the GPU, and wait there."""
        if self.hardware.at_least(90):
            self.emit("tl.extra.cuda.gdc_launch_dependents()")

    @property
    def arguments(self) -> list[str]:
        return [*self.pointers.values(), *self.sizes.values(), *self.numbers]

    def _definition(self, name: str, parameters: Iterable[str], lines: list[str]) -> str:
        return "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *lines])

    @functools.cached_property
    def text(self) -> str:
        """A module, to be read once the kernel is complete."""
        kernel = tidy(self._definition(self.name, self.arguments, self._lines), self.names)
        code = "\n\n\n".join([*self._functions, kernel])
        options = ", ".join(f"{k}={v}" for k, v in self.options.items())
        return "\n".join([f"# {self.name}: {options}", *_imports(_words(code)), "\n", code, ""])


def _words(code: str) -> set[str]:
    """The names in some code, without attributes."""
    return set(re.findall(r"(?<![\w.])\w+", code))


def _imports(words: set[str]) -> Iterator[str]:
    yield "import triton\nimport triton.language as tl"
    if "libdevice" in words:
        yield "from triton.language.extra import libdevice"
    wanted = words - {"tl", "triton"}
    for module in _LIBRARY:
        if names := wanted.intersection(vars(module)):
            wanted -= names
            yield f"from {module.__name__} import {', '.join(sorted(names))}"


def anywhere(condition: str, axes: Iterable[Axis]) -> str:
    """1 if the condition holds in any lane, else 0."""
    return f"tl.max({condition}.to(tl.int32))" if axes else f"{condition}.to(tl.int32)"
