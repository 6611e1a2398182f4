"""A step's kernels, and the launches of them that one call needs.

A rule may let a symbolic size choose between kernels only through `Plan.choose` or `Plan.bracket`.
Before the first launch, `Variants` plans every combination of those choices and builds all the
kernels side by side. So no later size meets a kernel that is not built.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from compile_paged.ir.expr import Expr
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import count, evaluate
from compile_paged.ir.spec import Step
from compile_paged.lowering import ranges
from compile_paged.lowering.ranges import LIMIT, ceil_div, power_of_two
from compile_paged.lowering.triton.binaries import Binary
from compile_paged.lowering.triton.hardware import Hardware
from compile_paged.lowering.triton.names import buffer_names
from compile_paged.lowering.triton.writer import Source

T = TypeVar("T")
Config = TypeVar("Config", bound=Hashable)
Skeleton = Callable[[Source, Any, Any], None]


@dataclass(frozen=True)
class Call:
    """What a plan depends on. `odd` are the slots of the buffers off a 16-byte boundary."""

    sizes: Sequence[int]
    workspace: int
    odd: frozenset[int] = frozenset()
    tf32: bool = False


class Plan:
    """The launches for one call. A skeleton's `plan` function fills it in.

    With a `script`, the choices take the options that it numbers, and after it their first.
    """

    def __init__(self, variants: Variants, call: Call, script: Sequence[int] | None = None) -> None:
        self.call, self.hardware = call, variants.hardware
        self.wide = any(abs(size) >= LIMIT for size in call.sizes)
        self.scratch = 0
        self.regions: dict[str, int] = {}
        self.launches: list[tuple[Binary, int, tuple[int, ...]]] = []
        self.forks: list[int] = []  # how many options each choice had
        self._variants, self._script = variants, script
        variants.planner(self)

    def number(self, e: Expr) -> int:
        return evaluate(e, self.call.sizes)

    def count(self, *variables: Expr) -> int:
        return self.number(count(variables))

    def choose(self, options: Sequence[T], wanted: T, *causes: Expr) -> T:
        """`wanted`, which is one of `options` whatever the sizes in `causes`."""
        if self._script is None or all(e.op == Op.CONST for e in causes):
            return wanted
        turn = len(self.forks)
        self.forks.append(len(options))
        return options[self._script[turn] if turn < len(self._script) else 0]

    def bracket(self, e: Expr, least: int, most: int, middle: bool = True) -> int:
        """A power of two that holds `e`, or `most`. A symbolic `e` gets one of two or three."""
        low, high = (power_of_two(int(min(n, most)), least, most) for n in _span(e))
        ladder = sorted({low, power_of_two(math.isqrt(low * high)) if middle else low, high})
        return self.choose(ladder, next((n for n in ladder if n >= self.number(e)), high), e)

    def bounded(self, n: int, what: str) -> int:
        if n >= LIMIT and self._script is None:
            raise ValueError(f"the triton target takes fewer than 2**30 {what}, not {n}")
        return n

    def kernel(self, skeleton: Skeleton, step: Hashable, config: Hashable) -> Binary:
        source = self._variants.source(skeleton, step, config, self.wide, aligned=True)
        aligned = not any(map(self.number, source.remainders))
        if not self.choose((True, False), aligned, *source.remainders):
            source = self._variants.source(skeleton, step, config, self.wide, aligned=False)
        odd = self.call.odd & source.vectors
        return self._variants.binaries.setdefault((source, odd), Binary(source, odd))

    def fitting(
        self, skeleton: Skeleton, step: Hashable, configs: Iterable[Config]
    ) -> tuple[Binary, Config]:
        """The first configuration whose kernel fits in shared memory, or may once it is built."""
        for config in configs:
            binary = self.kernel(skeleton, step, config)
            if binary.shared <= self.hardware.shared:
                return binary, config
        raise RuntimeError(
            f"the smallest tile of {binary.source.name} needs {binary.shared} bytes of shared "
            f"memory, and this GPU has {self.hardware.shared}"
        )

    def capacity(self, binary: Binary) -> int:
        """How many programs of a kernel the whole GPU runs at once."""
        if self._variants.device is None or not binary.compiled:
            return self.hardware.processors
        threads = binary.compiled.metadata.num_warps * self.hardware.warp
        registers = 1 << 16 if self.hardware.backend == "cuda" else 1 << 17
        warps = 4 * (
            registers // 4 // (self.hardware.warp * 8 * ceil_div(binary.compiled.n_regs, 8))
        )
        by_registers = warps * self.hardware.warp // threads  # each quarter has its own
        by_memory = (self.hardware.shared + 1024) // (binary.shared + 1024)
        return self.hardware.processors * max(1, min(by_registers, by_memory, 1024 // threads, 16))

    def reserve(self, name: str, elements: int, itemsize: int = 4) -> None:
        self.regions[f"{name}_at"] = self.scratch // itemsize
        self.scratch += ceil_div(elements * itemsize, 256) * 256

    def launch(self, binary: Binary, programs: int, **numbers: int) -> None:
        source, known = binary.source, self.regions | numbers
        values = (*(self.call.sizes[s] for s in source.sizes), *(known[n] for n in source.numbers))
        self.launches.append((binary, self.bounded(programs, "programs"), values))

    def launch_deferring(self, binary: Binary, programs: int, **numbers: int) -> None:
        """Launch a kernel whose faults the next one raises."""
        self.regions["reporters"] = programs * binary.source.reports
        self.reserve("faults", self.regions["reporters"])
        self.launch(binary, programs, **numbers)

    def check(self, binary: Binary) -> None:
        """Raise the faults of a kernel that no other follows."""
        if binary.source.reports:
            self.launch(self.kernel(check, None, None), 1)


def check(source: Source, step: None, config: None) -> None:
    source.follow()
    source.raise_faults()


def _span(e: Expr) -> tuple[float, float]:
    low, high = ranges.interval(e, wide=True)
    return max(low, 0), high


class Variants:
    """The kernels of one step. Without a device they are compiled but not loaded."""

    def __init__(
        self, planner: Callable[[Plan], None], hardware: Hardware, device: torch.device | None
    ) -> None:
        self.planner, self.hardware, self.device = planner, hardware, device
        self.binaries: dict[Hashable, Binary] = {}
        self._sources: dict[Hashable, Source] = {}
        self._lock = threading.Lock()

    def source(
        self, skeleton: Skeleton, step: Hashable, config: Hashable, wide: bool, aligned: bool
    ) -> Source:
        key = skeleton, config, wide, aligned
        if key not in self._sources:
            source = Source(f"paged_{skeleton.__name__}", self.hardware, wide, aligned)
            source.buffers = (buffer_names(step) if isinstance(step, Step) else {}) | source.buffers
            skeleton(source, step, config)
            self._sources[key] = source
        return self._sources[key]

    def plan(self, call: Call) -> Plan:
        with self._lock:
            plan = Plan(self, call)
            if not self._unbuilt():
                return plan
            # A kernel that turns out too large makes the next round ask for a smaller one.
            while unbuilt := self._explore(call):
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    list(pool.map(lambda binary: binary.build(self.device), unbuilt))
            return Plan(self, call)

    def text(self, call: Call) -> str:
        """Every kernel that may run, for sizes like these or those of the calls so far."""
        self.plan(call)
        with self._lock:
            fit = (b.source for b in self.binaries.values() if b.shared <= self.hardware.shared)
            return "\n\n".join(dict.fromkeys(source.text for source in fit))

    def _unbuilt(self) -> list[Binary]:
        return [binary for binary in self.binaries.values() if binary.function is None]

    def _explore(self, call: Call) -> list[Binary]:
        scripts: list[tuple[int, ...]] = [()]
        while scripts:
            script = scripts.pop()
            for options in Plan(self, call, script).forks[len(script) :]:
                scripts += [(*script, other) for other in range(1, options)]
                script = (*script, 0)
        return self._unbuilt()
