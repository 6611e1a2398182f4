"""From the text of a kernel to something that can be launched."""

from __future__ import annotations

import hashlib
import linecache
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from compile_paged.lowering.triton import disk, formats
from compile_paged.lowering.triton.device.schedule import BAD_INDEX
from compile_paged.lowering.triton.tidy import PARSER
from compile_paged.lowering.triton.writer import Source

_ENTRIES = 8  # places in Triton's disk cache that one kernel may try
_interpreter = threading.Lock()  # it patches Triton's language while it runs


@dataclass
class Binary:
    """One variant of a kernel. `odd` are the slots of its buffers off a 16-byte boundary."""

    source: Source
    odd: frozenset[int]
    function: Any = None  # None until it is built
    compiled: Any = None  # None in the interpreter

    @property
    def shared(self) -> int:
        return self.compiled.metadata.shared if self.compiled else 0

    def build(self, device: torch.device | None) -> None:
        """Compile it and, given a device, load it if it fits. Binaries may build side by side."""
        function = _define(self.source)
        if not self.source.hardware.interpreted:
            self.compiled = _compile(function, self.source, self.odd)
            if device is not None and self.shared <= self.source.hardware.shared:
                with torch.cuda.device(device):
                    self.compiled[1, 1, 1]  # loads it, which counts its registers
        self.function = function

    def launcher(self, programs: int) -> Callable[..., None]:
        """Triton's own launch, less the hooks that it looks up on every call."""
        kernel = self.compiled
        run, fixed = kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)
        return lambda stream, pointers, ints: run(programs, 1, 1, stream, *fixed, *pointers, *ints)

    def interpret(self, programs: int, tensors: Sequence[torch.Tensor], *values: int) -> None:
        source = self.source
        held = (formats.held_as(dtype, source.hardware) for _, dtype in source.pointers)
        pointers = map(
            triton.reinterpret, tensors, (getattr(tl, formats.NAMES[t][0]) for t in held)
        )
        with _interpreter, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, about lanes that are masked
            try:
                self.function[(programs,)](*pointers, *values)
            except triton.runtime.errors.InterpreterError as error:
                if BAD_INDEX.value in str(error):
                    raise IndexError(BAD_INDEX.value) from None
                raise


def _define(source: Source) -> Any:
    text = source.text
    name = f"<{source.name} {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace = {"__name__": source.name}
    with PARSER:
        exec(compile(text, name, "exec"), namespace)
    return namespace[source.name]


class _Tree(ASTSource):  # type: ignore[misc]
    entry = 0

    def hash(self) -> str:
        with PARSER:
            return f"{super().hash()}-{self.entry}"

    def make_ir(self, *args: Any, **options: Any) -> Any:
        with PARSER:
            return super().make_ir(*args, **options)


def _compile(function: Any, source: Source, odd: frozenset[int]) -> Any:
    """When an entry in Triton's disk cache is cut short, we move on to another."""
    hardware = source.hardware
    signature = {
        name: f"*{formats.NAMES[formats.held_as(dtype, hardware)][1]}"
        for (_, dtype), name in source.pointers.items()
    }
    signature |= dict.fromkeys(source.sizes.values(), "i64" if source.wide else "i32")
    signature |= source.numbers
    aligned = {n for (slot, _), n in source.pointers.items() if slot in source.vectors - odd}
    aligned |= source.offsets
    hints = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(signature) if n in aligned}
    options = {"sanitize_overflow": False, "enable_fp_fusion": not source.exact, **source.options}
    if hardware.backend == "cuda":
        options["enable_reflect_ftz"] = not source.exact
    target = GPUTarget(hardware.backend, hardware.arch, hardware.warp)
    tree = _Tree(function, signature, attrs=hints)
    while True:
        try:
            compiled = triton.compile(tree, target, options)
            if not disk.is_whole(compiled.kernel):
                raise ValueError("a kernel in Triton's disk cache is cut short")
            return compiled
        except (ValueError, KeyError):  # its JSON, its binary, or a missing file
            tree.entry += 1
            if tree.entry == _ENTRIES:
                raise
