"""Compile skeletons, and run them from launch plans that are made once for each set of sizes."""

from __future__ import annotations

import functools
import hashlib
import linecache
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from compile_paged.ir.expr import Expr
from compile_paged.ir.scalar import count, evaluate
from compile_paged.lowering.triton import formats, prelude
from compile_paged.lowering.triton.hardware import Hardware
from compile_paged.lowering.triton.ranges import LIMIT, ceil_div
from compile_paged.lowering.triton.writer import BAD_INDEX, Source

Config = TypeVar("Config", bound=Hashable)
Skeleton = Callable[[Source, Any, Any], None]

# Neither Triton's interpreter nor the loading of a binary may run in two threads at once.
_lock = threading.RLock()
# Inductor's allocator, which takes a third of the time of `torch.empty`.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def jit(source: Source) -> Any:
    text = source.text()
    name = f"<{source.name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = dict(vars(prelude))
    exec(compile(text, name, "exec"), namespace)
    return namespace[source.name]


@dataclass
class Binary:
    """One variant of a kernel. `compiled` is None where nothing is built."""

    source: Source
    function: Any = None
    compiled: Any = None

    @property
    def shared(self) -> int:
        return self.compiled.metadata.shared if self.compiled else 0


def build(source: Source, odd: Iterable[int], round_sizes: Iterable[int]) -> Binary:
    """`odd` are the buffers off a 16-byte boundary; `round_sizes` are multiples of 16."""
    hardware, function = source.hardware, jit(source)
    if hardware.interpreted:
        return Binary(source, function)
    signature = {
        name: f"*{formats.NAMES[formats.held_as(dtype, hardware)][1]}"
        for (_, dtype), name in source.pointers.items()
    }
    signature |= dict.fromkeys(source.sizes.values(), "i64" if source.wide else "i32")
    signature |= source.numbers
    aligned = {name for (slot, _), name in source.pointers.items() if slot not in odd}
    aligned |= {source.sizes[slot] for slot in round_sizes} | source.offsets
    hints = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(signature) if n in aligned}
    options = {"sanitize_overflow": False, "enable_fp_fusion": not source.exact, **source.options}
    if hardware.backend == "cuda":
        options["enable_reflect_ftz"] = not source.exact
    target = GPUTarget(hardware.backend, hardware.arch, hardware.warp)
    tree = ASTSource(function, signature, attrs=hints)
    return Binary(source, function, triton.compile(tree, target, options))


@dataclass
class Variants:
    """The kernels of one step. `stage` says how far they go: "print", "compile" or "load"."""

    hardware: Hardware
    stage: str
    sources: dict[Hashable, Source] = field(default_factory=dict)
    binaries: dict[Hashable, Binary] = field(default_factory=dict)


@dataclass
class Plan:
    """The launches of a step for one set of sizes. A skeleton's `plan` function fills it in."""

    variants: Variants
    sizes: Sequence[int]
    workspace: int
    odd: tuple[int, ...] = ()
    tf32: bool = False
    wide: bool = False
    scratch: int = 0
    regions: dict[str, int] = field(default_factory=dict)
    launches: list[tuple[Binary, int, tuple[int, ...]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hardware = self.variants.hardware
        self.wide = any(abs(size) >= LIMIT for size in self.sizes)

    def number(self, e: Expr) -> int:
        return evaluate(e, self.sizes)

    def count(self, *variables: Expr) -> int:
        return self.number(count(variables))

    def bounded(self, n: int, what: str) -> int:
        if n >= LIMIT:
            raise ValueError(f"the triton target takes fewer than 2**30 {what}, not {n}")
        return n

    def kernel(self, skeleton: Skeleton, step: Hashable, config: Hashable) -> Binary:
        variants, key = self.variants, (skeleton, config, self.wide)
        if key not in variants.sources:
            source = Source(f"paged_{skeleton.__name__}", self.hardware, self.wide)
            skeleton(source, step, config)
            variants.sources[key] = source
        source = variants.sources[key]
        if variants.stage == "print":
            return Binary(source)
        round_sizes = tuple(s for s in source.strides if self.sizes[s] % 16 == 0)
        variant = (key, self.odd, round_sizes)
        if variant not in variants.binaries:
            variants.binaries[variant] = build(source, self.odd, round_sizes)
        return variants.binaries[variant]

    def fitting(
        self, skeleton: Skeleton, step: Hashable, configs: Iterable[Config]
    ) -> tuple[Binary, Config]:
        """The first configuration whose kernel fits in shared memory."""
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
        if self.variants.stage != "load" or not binary.compiled:
            return self.hardware.processors
        kernel = binary.compiled
        kernel[1, 1, 1]  # loads it, which counts its registers
        threads = kernel.metadata.num_warps * self.hardware.warp
        registers = 1 << 16 if self.hardware.backend == "cuda" else 1 << 17
        by_registers = registers // (threads * 8 * ceil_div(kernel.n_regs, 8))
        by_memory = (self.hardware.shared + 1024) // (binary.shared + 1024)
        return self.hardware.processors * max(1, min(by_registers, by_memory, 1024 // threads))

    def reserve(self, name: str, elements: int, itemsize: int = 4) -> None:
        self.regions[f"{name}_at"] = self.scratch // itemsize
        self.scratch += ceil_div(elements * itemsize, 256) * 256

    def launch(self, binary: Binary, programs: int, **numbers: int) -> None:
        source, known = binary.source, self.regions | numbers
        values = (*(self.sizes[s] for s in source.sizes), *(known[n] for n in source.numbers))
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


class Launcher:
    """A step as a `Kernel`. Scratch is allocated for each call, so streams share nothing."""

    def __init__(
        self, planner: Callable[[Plan], None], hardware: Hardware, workspace: int, float32: bool
    ) -> None:
        self._planner, self._workspace, self._float32 = planner, workspace, float32
        self._variants = Variants(hardware, "load")
        self._prepared = functools.lru_cache(maxsize=512)(self._prepare)

    def _prepare(
        self, sizes: tuple[int, ...], odd: tuple[int, ...], tf32: bool
    ) -> tuple[int, list[tuple[Callable[..., None], list[int], tuple[int, ...]]]]:
        with _lock:
            plan = Plan(self._variants, sizes, self._workspace, odd, tf32)
            self._planner(plan)
            return plan.scratch, [
                (
                    _launcher(binary.compiled, programs)
                    if binary.compiled
                    else _interpret(binary, programs),
                    [slot for slot, _ in binary.source.pointers],
                    values,
                )
                for binary, programs, values in plan.launches
            ]

    def interpret(self, buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        scratch, launches = self._prepared(tuple(sizes), (), False)
        # Poisoned, so that a read of scratch that nothing wrote shows in tests.
        tensors = [*buffers, torch.full((scratch,), 255, dtype=torch.uint8, device="cpu")]
        for run, slots, values in launches:
            run([tensors[slot] for slot in slots], values)

    def run(
        self, device: torch.device, buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]
    ) -> None:
        if torch._C._cuda_getDevice() != device.index:
            with torch.cuda.device(device):
                return self.run(device, buffers, sizes)
        pointers = [b.data_ptr() for b in buffers]
        odd: tuple[int, ...] = ()
        if functools.reduce(operator.or_, pointers) % 16:
            odd = tuple(slot for slot, pointer in enumerate(pointers) if pointer % 16)
        tf32 = self._float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        scratch, launches = self._prepared(tuple(sizes), odd, tf32)
        if scratch:
            work = _empty((scratch,), (1,), torch.uint8)
            pointers.append(work.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        for run, slots, values in launches:
            run(stream, [pointers[slot] for slot in slots], values)


def _launcher(kernel: Any, programs: int) -> Callable[..., None]:
    """Triton's own launch, less the hooks that it looks up on every call."""
    launch = kernel.run  # loads the binary
    fixed = kernel.function, kernel.packed_metadata, None, None, None
    return lambda stream, pointers, sizes: launch(programs, 1, 1, stream, *fixed, *pointers, *sizes)


def _interpret(binary: Binary, programs: int) -> Callable[..., None]:
    source = binary.source
    types = [
        getattr(tl, formats.NAMES[formats.held_as(dtype, source.hardware)][0])
        for _, dtype in source.pointers
    ]

    def run(tensors: Sequence[torch.Tensor], values: Sequence[int]) -> None:
        pointers = map(triton.reinterpret, tensors, types)
        with _lock, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, about lanes that are masked
            try:
                binary.function[(programs,)](*pointers, *values)
            except triton.runtime.errors.InterpreterError as error:
                if isinstance(error.__cause__, AssertionError) and BAD_INDEX in str(error):
                    raise IndexError(BAD_INDEX) from None
                raise

    return run
