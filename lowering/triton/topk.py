"""Exact top-k of each row of logits: a radix select, one bit at a time, then a compaction."""

from __future__ import annotations

from contextlib import ExitStack

from compile_paged.ir.expr import FLOAT, TRUE
from compile_paged.ir.spec import COLUMN, LOGIT, RUN_VALUE, Indexer
from compile_paged.lowering.triton import printer
from compile_paged.lowering.triton.printer import integer, value
from compile_paged.lowering.triton.scope import I32, Scope
from compile_paged.lowering.triton.tuning import TopkConfig
from compile_paged.lowering.triton.writer import Axis, Source

_LEAST = "-(1 << 31)"


def topk(source: Source, step: Indexer, config: TopkConfig) -> None:
    """A program to a row. Its candidates are the live range and up to k dead columns beside it."""
    assert step.rank
    source.threads(config.warps)
    source.declare("first_point", "pitch")
    source.offsets.add("pitch")
    source.follow()
    scope = Scope(source)
    rows = step.rows
    if step.runs:
        rows = (step.runs.token, *(v for v in rows if v is not step.runs.token))
    printer.unflatten(scope, scope.let("first_point + tl.program_id(0)", I32), (*step.batch, *rows))
    if step.runs:
        scope.known[RUN_VALUE] = value(scope, step.runs.value)
    with ExitStack() as blocks:
        if step.valid is not TRUE:
            blocks.enter_context(source.block(f"if {value(scope, step.valid)}"))
        lo, hi, width, k = (
            integer(scope, e) for e in (step.lo, step.hi, step.key.extent, step.rank.extent)
        )
        source.emit(f"""
            logits = {source.region("logits", FLOAT)} + tl.program_id(0).to(tl.int64) * pitch
            fill = {value(scope, step.fill)}
            k = {k}
            winners = {source.region("winners", I32)} + tl.program_id(0).to(tl.int64) * k
            lo = {lo}
            hi = tl.maximum({lo}, {hi})
            dead = {"tl.maximum(k - (hi - lo), 0)" if step.fill.attr == -float("inf") else "k"}
            stop = tl.minimum(hi + dead, {width})
            start = tl.maximum(lo - (dead - (stop - hi)), 0) // 16 * 16
        """)
        _threshold(source, config)
        _compact(source, config)
        _outputs(scope, step, config)
    if config.checks:
        source.raise_faults()


def _read(source: Source, name: str, start: str, length: int) -> None:
    """Leaves keys under `name`, least past the candidates, and their columns.

    The load is masked by whole groups of four, which lets it be a vector.
    """
    column = f"{name}_column"
    source.emit(f"""
        {column} = tl.multiple_of({start}, 16) + tl.arange(0, {length})
        {name} = ordered(
            tl.load(logits + {column}, ({column} >= lo // 4 * 4) & ({column} < (hi + 3) // 4 * 4))
        )
        {name} = tl.where(({column} >= lo) & ({column} < hi), {name}, ordered(fill))
        {name} = tl.where({column} < stop, {name}, {_LEAST})
    """)


def _threshold(source: Source, config: TopkConfig) -> None:
    """Leaves `cut`. There are `enough` keys at or above it: k, or more if some equal it."""
    source.emit(f"cut = tl.full([], {_LEAST}, tl.int32)\nenough = stop - start")
    header = "if"
    for length in config.held:
        last = length == config.held[-1]
        with source.block(f"{header} {'enough > k' if last else f'stop - start <= {length}'}"):
            _search(source, length, config.block if last and config.streams else 0)
        header = "elif"


def _search(source: Source, length: int, block: int) -> None:
    """The first `length` keys stay in registers; with a `block`, the rest are read for each bit."""
    held = f"held{length}"

    def settle(count: str) -> None:
        source.emit(f"found = {count}")
        if block:
            with source.block(f"if stop - start > {length}"):
                source.emit(f"counts = tl.full([{block}], 0, tl.int32)")
                with source.loop("offset", f"start + {length}", "stop", block):
                    _read(source, "streamed", "offset", block)
                    source.emit("counts += (streamed >= trial).to(tl.int32)")
                source.emit("found += tl.sum(counts)")
        source.emit("cut = tl.where(found >= k, trial, cut)")
        source.emit("enough = tl.where(found >= k, found, enough)")

    _read(source, held, "start", length)
    source.emit("trial = 0")
    settle(f"{length} + tl.sum({held} >> 31)")
    # With the sign settled no difference overflows, and its top bit is cheaper than a comparison.
    source.emit(f"{held} = tl.where(cut < 0, tl.minimum({held}, -1), tl.maximum({held}, -1))")
    source.emit("bit = 30")
    with source.block("while (bit >= 0) & (enough > k)"):
        source.emit("trial = cut | (1 << bit)")
        settle(f"{length} + tl.sum(({held} - trial) >> 31)")
        source.emit("bit -= 1")


def _compact(source: Source, config: TopkConfig) -> None:
    """Lists the best columns in `winners`.

    A thread takes several columns at a time, so only the threads' totals are scanned across warps.
    """
    threads = min(config.block, config.warps * source.hardware.warp)
    own = range(config.block // threads)

    def append(test: str) -> None:
        with source.loop("first", "start", "stop", config.block):
            for i in own:
                source.emit(f"""
                    at{i} = first + {i * threads} + tl.arange(0, {threads})
                    order = ordered(tl.load(logits + at{i}, (at{i} >= lo) & (at{i} < hi), fill))
                    mark{i} = (({test}) & (at{i} < stop)).to(tl.int32)
                """)
            source.emit(f"marks = {' + '.join(f'mark{i}' for i in own)}")
            source.emit("rank = taken + tl.cumsum(marks, 0) - marks\ntaken += tl.sum(marks)")
            for i in own:
                source.emit(f"tl.store(winners + rank, at{i}, (mark{i} != 0) & (rank < k))")
                source.emit(f"rank += mark{i}")

    source.emit(f"taken = 0\nbar = tl.where((enough == k) & (cut > {_LEAST}), cut - 1, cut)")
    append("order > bar")
    with source.block("if taken < k"):
        append("order == cut")
    source.emit("tl.debug_barrier()")


def _outputs(outer: Scope, step: Indexer, config: TopkConfig) -> None:
    assert step.rank
    source, scope = outer.source, outer.child()
    axis = Axis("rank", min(config.block, 2048), rank=1)
    with source.loop("listed", 0, "k", axis.length):
        printer.lay(scope, step.rank, axis, "listed")
        rank = scope.known[step.rank]
        source.emit(f"""
            column = tl.load(winners + {rank}, {rank} < k, -1)
            logit = tl.load(logits + column, (column >= lo) & (column < hi), fill)
        """)
        scope.bind(COLUMN, "column", axis)
        scope.bind(LOGIT, "logit", axis)
        for output in step.outputs:
            printer.store(scope, output, axis)
