"""Exact top-k of each row of logits: a radix select, one bit at a time, then a compaction."""

from __future__ import annotations

from contextlib import ExitStack

from compile_paged.ir.expr import BOOL, FLOAT, TRUE
from compile_paged.ir.spec import COLUMN, LOGIT, RUN_VALUE, Indexer
from compile_paged.lowering.triton import printer
from compile_paged.lowering.triton.printer import integer, value
from compile_paged.lowering.triton.scope import I32, Scope, Value
from compile_paged.lowering.triton.source import Axis, Source
from compile_paged.lowering.triton.tuning import TopkConfig

_LEAST = "-(1 << 31)"


def topk(source: Source, step: Indexer, config: TopkConfig) -> None:
    """A program to a row. Its candidates are the live range and up to k dead columns beside it."""
    assert step.rank
    source.options.update(num_warps=config.warps)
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
            lo = {lo}
            hi = tl.maximum({lo}, {hi})
            dead = {"tl.maximum(k - (hi - lo), 0)" if step.fill.attr == -float("inf") else "k"}
            stop = tl.minimum(hi + dead, {width})
            start = tl.maximum(lo - (dead - (stop - hi)), 0) // 16 * 16
        """)
        _threshold(source, config)
        _compact(scope, step, config)
    if config.checks:
        source.raise_faults()


def _read(source: Source, name: str, start: str, length: int) -> None:
    """Leaves keys under `name`, least past the candidates, with their columns and logits.

    The load is masked by whole groups of four, which lets it be a vector.
    """
    column, logit = f"{name}_column", f"{name}_logit"
    source.emit(f"""
        {column} = tl.multiple_of({start}, 16) + tl.arange(0, {length})
        {logit} = tl.load(logits + {column}, ({column} >= lo // 4 * 4) & ({column} < (hi + 3) // 4 * 4))
        {logit} = tl.where(({column} >= lo) & ({column} < hi), {logit}, fill)
        {name} = tl.where({column} < stop, ordered({logit}), {_LEAST})
    """)


def _threshold(source: Source, config: TopkConfig) -> None:
    """Leaves `cut`, such that `ties` keys equal to it and all above it are the best k."""
    source.emit(f"""
        cut = tl.full([], {_LEAST}, tl.int32)
        above = 0
        enough = stop - start
    """)
    header = "if"
    for length in config.held:
        last = length == config.held[-1]
        with source.block(f"{header} {'enough > k' if last else f'stop - start <= {length}'}"):
            _search(source, length, config.block if last and config.streams else 0)
        header = "elif"
    # A search that ends early has found a cut with exactly k keys at or above it.
    source.emit("ties = tl.where(enough == k, k, k - above)")


def _search(source: Source, length: int, block: int) -> None:
    """The first `length` keys stay in registers; with a `block`, the rest are read for each bit."""
    _read(source, f"held{length}", "start", length)
    source.emit("bit = 31")
    with source.block("while (bit >= 0) & (enough > k)"):
        source.emit(f"""
            trial = cut ^ (1 << bit)
            found = tl.sum((held{length} >= trial).to(tl.int32))
        """)
        if block:
            with source.block(f"if stop - start > {length}"):
                source.emit(f"counts = tl.full([{block}], 0, tl.int32)")
                with source.loop("offset", f"start + {length}", "stop", block):
                    _read(source, "streamed", "offset", block)
                    source.emit("counts += (streamed >= trial).to(tl.int32)")
                source.emit("found += tl.sum(counts)")
        source.emit("""
            cut = tl.where(found >= k, trial, cut)
            enough = tl.where(found >= k, found, enough)
            above = tl.where(found >= k, above, found)
            bit -= 1
        """)


def _compact(outer: Scope, step: Indexer, config: TopkConfig) -> None:
    """Ranks go by column, and the first ties win."""
    assert step.rank
    source, axis = outer.source, Axis("candidate", config.block, rank=1)
    source.emit("taken = 0")
    with source.loop("first", "start", "stop", config.block):
        _read(source, "order", "first", config.block)
        # One scan counts both kinds: those above the cut in its low half, the ties in its high.
        source.emit("""
            better = order > cut
            tied = (order == cut) & (order_column < stop)
            marks = better.to(tl.int32) + (tied.to(tl.int32) << 16)
            earlier = tl.cumsum(marks, 0) - marks
            rank = taken + (earlier & 0xFFFF) + tl.minimum(earlier >> 16, ties)
            chosen = (better | (tied & (earlier >> 16 < ties))) & (rank < k)
            marked = tl.sum(marks)
            taken += (marked & 0xFFFF) + tl.minimum(marked >> 16, ties)
            ties -= tl.minimum(marked >> 16, ties)
        """)
        scope = outer.child()
        scope.guard(Value("chosen", BOOL, frozenset((axis,))))
        scope.bind(step.rank, "rank", axis)
        scope.bind(COLUMN, "order_column", axis)
        scope.bind(LOGIT, "order_logit", axis)
        for output in step.outputs:
            printer.store(scope, output, axis)
