"""The text of one kernel, and the arguments that it turns out to need."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compile_paged.lowering.triton.hardware import Hardware

WORK = -1  # the slot of the scratch memory that a step's kernels share
BAD_INDEX = "compile_paged: index out of bounds"


@dataclass(frozen=True)
class Axis:
    """One dimension of a tile, whose rank is 1 or 2."""

    name: str
    length: int
    dim: int = 0
    rank: int = 2

    @property
    def lanes(self) -> str:
        return f"tl.arange(0, {self.length}){self.spread}"

    @property
    def spread(self) -> str:
        """The subscript that lays a vector along this axis."""
        return "" if self.rank == 1 else ("[:, None]", "[None, :]")[self.dim]

    def beside(self, name: str, length: int) -> Axis:
        """The other axis of the same tile."""
        return Axis(name, length, 1 - self.dim)

    def take(self, vector: str) -> str:
        """A vector from any tile, laid along this axis."""
        return vector + self.spread


def shape(axes: Iterable[Axis]) -> list[int]:
    lengths: list[int] = []
    for axis in axes:
        lengths = lengths or [1] * axis.rank
        lengths[axis.dim] = axis.length
    return lengths


class Source:
    """Arguments come in the order: pointers, sizes, then `numbers`, which the launch plan gives.

    A `wide` kernel assumes nothing about its sizes; any other is only run below `ranges.LIMIT`.
    An `exact` one rounds as eager does. One that `defers` leaves its faults in `WORK` for the next
    kernel to raise, because ptxas serialises every wgmma of a kernel that holds an assert.
    """

    def __init__(self, name: str, hardware: Hardware, wide: bool) -> None:
        self.name, self.hardware, self.wide = name, hardware, wide
        self.exact = self.defers = False
        self.reduction = 1024  # elements of a row that a `reduce` takes at a time
        self.options: dict[str, Any] = {}
        self.pointers: dict[tuple[int, torch.dtype], str] = {}
        self.sizes: dict[int, str] = {}
        self.strides: set[int] = set()  # sizes whose divisibility decides the width of a load
        self.numbers: dict[str, str] = {}  # by name, the type in the signature
        self.offsets: set[str] = set()  # numbers that are multiples of 16
        self.faults: dict[frozenset[Axis], str] = {}
        self.reports = 0  # how many words of faults each program leaves
        self.warps = 4
        self._lines: list[str] = []
        self._depth = 1
        self._serial = itertools.count()

    def fresh(self, stem: str = "x") -> str:
        return f"{stem}{next(self._serial)}"

    def emit(self, text: str) -> None:
        lines = textwrap.dedent(text).strip("\n").rstrip().splitlines()
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def threads(self, warps: int, stages: int = 1) -> None:
        self.warps = warps
        self.options.update(num_warps=warps, num_stages=stages)

    def loop(
        self, name: str, start: object, stop: object, step: object = 1, stages: int = 1
    ) -> AbstractContextManager[None]:
        over = "steps" if self.hardware.interpreted else "tl.range"
        return self.block(f"for {name} in {over}({start}, {stop}, {step}, num_stages={stages})")

    def full(self, axes: Collection[Axis], value: object, kind: str) -> str:
        return f"tl.full({shape(axes)}, {value}, tl.{kind})"

    def pointer(self, slot: int, dtype: torch.dtype) -> str:
        stem = "work" if slot == WORK else f"buffer{slot}"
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
            flag = self.faults.setdefault(axes, f"fault{len(self.faults)}")
            self.emit(f"{flag} = {flag} | ({condition})")
        elif self.hardware.interpreted:
            self.emit(f"assert {anywhere(f'({condition})', axes)} == 0, {BAD_INDEX!r}")
        else:
            self.options["debug"] = True
            self.emit(f"tl.device_assert(~({condition}), {BAD_INDEX!r})")

    def leave_faults(self) -> None:
        if self.faults:
            found = " | ".join(anywhere(flag, axes) for axes, flag in self.faults.items())
            place = f"{self.reports} * tl.num_programs(0) + tl.program_id(0)"
            self.emit(f"tl.store({self.region('faults', torch.int32)} + {place}, {found})")
            self.reports += 1

    def raise_faults(self) -> None:
        """Raise what the previous kernel left."""
        self.declare("reporters")
        axis = Axis("reporter", 256 * self.warps, rank=1)
        last = "tl.program_id(0) == tl.num_programs(0) - 1"
        with self.block(f"if {last}"), self.loop("chunk", 0, "reporters", axis.length):
            left = self.region("faults", torch.int32)
            self.emit(f"reporter = chunk + {axis.lanes}")
            self.emit(f"left = tl.load({left} + reporter, reporter < reporters, 0)")
            self.fault("left != 0", frozenset((axis,)))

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

    def _body(self) -> list[str]:
        flags = [f"    {f} = {self.full(a, 0, 'int1')}" for a, f in self.faults.items()]
        return flags + self._lines

    def text(self) -> str:
        header = f"def {self.name}({', '.join(self.arguments)}):"
        return "\n".join(["@triton.jit", header, *self._body(), ""])


def anywhere(condition: str, axes: Iterable[Axis]) -> str:
    """1 if the condition holds in any lane, else 0."""
    return f"tl.max({condition}.to(tl.int32))" if axes else f"{condition}.to(tl.int32)"
