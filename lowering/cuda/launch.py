"""A step's launches for one set of sizes. Each call has its own scratch: streams share none."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compile_paged import torch_compat
from compile_paged.ir.operations import Op
from compile_paged.ir.scalar import count, evaluate
from compile_paged.ir.spec import Indexer
from compile_paged.lowering.cuda import topk
from compile_paged.lowering.cuda.driver import Launch, Module
from compile_paged.lowering.cuda.source import Planned, Source
from compile_paged.lowering.ranges import LIMIT, ceil_div

_UNIT = 64  # the bytes of work.cuh's struct
_CHECK = Launch("paged_check", (1, 1), 1)

Attempt = Callable[[Sequence[torch.Tensor], tuple[int, ...]], bool]
"""Runs a step, unless the call is one that it was not printed for: misaligned, or huge."""


class Prepared(NamedTuple):
    """`offsets` into the scratch, then `numbers`, are the fields of prelude.cuh's `Call`."""

    launches: tuple[Launch, ...]
    scratch: int
    offsets: Sequence[int]
    numbers: list[int]


class Launcher:
    """One source file as an `Attempt`."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.source = source
        self._device = torch.cuda.current_device() if device.index is None else device.index
        with torch.cuda.device(self._device):
            self._module = Module(source.text, self._device)
        processors = torch.cuda.get_device_properties(self._device).multi_processor_count
        self._programs, config = processors * source.config.resident, source.config
        self._work = Launch(source.kernel, (self._programs, 1), config.threads, config.shared)
        self._prepared = functools.lru_cache(maxsize=512)(self._prepare)
        places = enumerate(source.arguments, start=-len(source.arguments))
        self._pointers = [(i, e.attr) for i, e in places if e.op == Op.BUFFER]
        self._aligned = [(e.attr, n) for e, n in source.multiples.items() if e.op == Op.BUFFER]

    def _prepare(self, sizes: tuple[int, ...]) -> Prepared | None:
        source = self.source
        counts = [evaluate(e, sizes) for e in source.schedule.counts]
        strides = (evaluate(e, sizes) % n for e, n in source.multiples.items() if e.op != Op.BUFFER)
        if any(strides) or max(map(abs, (*sizes, math.prod(counts)))) >= LIMIT:
            return None
        arguments = [0 if e.op == Op.BUFFER else evaluate(e, sizes) for e in source.arguments]
        if not all(counts):
            return Prepared((), 0, (), [])
        if isinstance(source.schedule, Planned):
            prepared = self._planned(source.schedule, arguments, *counts)
            if source.kernel != "paged_indexer":
                return prepared
            *_, rows, pitch = sizes
            threads = topk.threads(rows, pitch, self._programs // source.config.resident)
            ranking = Launch("paged_topk", (rows, 1), threads)
            return prepared._replace(launches=(*prepared.launches[:-1], ranking))
        clear = Launch("paged_clear", (1, 1), 1, follows=False)
        return Prepared((clear, self._work, _CHECK), 4, [0] * 4, [0] * 10 + arguments)

    def _planned(self, schedule: Planned, arguments: list[int], *counts: int) -> Prepared:
        (unlike, alike, tokens, group), programs = counts, self._programs
        height = self.source.config.rows
        tiles = ceil_div(group, height)
        items, row_tiles = (unlike * tokens * tiles, 1) if schedule.by_row else (unlike, tiles)
        alike *= row_tiles
        block = 8 if schedule.by_row and tokens * group > height else 1
        seats = min(items, 1024) * (schedule.shares and 2 * group <= height)
        lines = min(max(tokens, seats) * group, height)
        lanes = math.gcd(alike, programs)
        numbers = [items, alike, row_tiles, lanes, alike // lanes, programs // lanes]
        numbers += [block, programs, lines, seats]
        regions = ((1 + programs) * _UNIT, (items + seats) * _UNIT, items * _UNIT)
        offsets = list(itertools.accumulate((ceil_div(n, 256) * 256 for n in regions), initial=0))
        warps = min(max(ceil_div(items, 32), 8), 32)
        plan = Launch("paged_plan", (1, 1), 32 * warps, follows=False)
        merging = min(ceil_div(lines, 8), 400 // programs) * (schedule.features > 0)
        last = Launch("paged_merge", (programs, merging), 256) if merging else _CHECK
        partials = 2 * (programs * lines + seats * alike * group) * schedule.partial * 4
        return Prepared(
            (plan, self._work, last), offsets[-1] + partials, offsets, numbers + arguments
        )

    def __call__(self, buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> bool:
        if torch_compat.cuda_current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(buffers, sizes)
        prepared, pointers = self._prepared(tuple(sizes)), [b.data_ptr() for b in buffers]
        if prepared is None or any(pointers[slot] % n for slot, n in self._aligned):
            return False
        if prepared.launches:
            scratch = torch_compat.empty_strided_cuda((prepared.scratch,), (1,), torch.uint8)
            start = scratch.data_ptr()
            fields = [start + offset for offset in prepared.offsets] + prepared.numbers
            for place, slot in self._pointers:
                fields[place] = pointers[slot]
            stream = torch_compat.cuda_current_stream(self._device)
            self._module.run(prepared.launches, stream, fields)
        return True


def ranked(step: Indexer, logits: Attempt, workspace: int) -> Attempt:
    """As many rows at a time as the workspace holds."""
    extents = count((*step.batch, *step.rows)), step.key.extent

    def run(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> bool:
        points, width = (evaluate(e, sizes) for e in extents)
        if not points * width:  # a top-k of no keys has no results either
            return True
        pitch = ceil_div(width, 32) * 32
        chunk = ceil_div(points, ceil_div(points, max(workspace // (4 * pitch), 1)))
        buffers = [*buffers, buffers[0].new_empty(chunk * pitch, dtype=torch.float32)]
        for first in range(0, points, chunk):
            window = (*sizes, first, min(chunk, points - first), pitch)
            if not logits(buffers, window):
                return False
        return True

    return run
