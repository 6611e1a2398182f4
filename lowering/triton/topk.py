"""The best k of each row of logits, by `device/topk.py`, and the indexer's outputs for them."""

from __future__ import annotations

from compile_paged.ir.expr import FLOAT
from compile_paged.ir.spec import COLUMN, LOGIT, Indexer
from compile_paged.lowering.triton import printer, tiles
from compile_paged.lowering.triton.printer import integer, value
from compile_paged.lowering.triton.scope import I32
from compile_paged.lowering.triton.tuning import TopkConfig
from compile_paged.lowering.triton.writer import Axis, Source


def topk(source: Source, step: Indexer, config: TopkConfig) -> None:
    """A program to a row."""
    assert step.rank
    threads = config.warps * source.hardware.warp
    source.threads(config.warps, registers=min(64 + config.depth, (1 << 16) // threads))
    source.declare("first_point", "pitch")
    source.follow()
    logits = source.region("logits", FLOAT)
    with tiles.at_point(source, step, "first_point + tl.program_id(0)") as scope:
        lo, hi, width, k = (
            integer(scope, e) for e in (step.lo, step.hi, step.key.extent, step.rank.extent)
        )
        fill, line = value(scope, step.fill), "tl.program_id(0).to(tl.int64)"
        shape = f"THREADS={threads}, DEPTH={config.depth}, STREAMS={config.streams}"
        source.emit(f"""
            live = tl.maximum({hi} - {lo}, 0)
            row = {logits} + {line} * pitch + {lo}
            winners = {source.region("winners", I32)} + {line} * {k}
            taken = choose_best(row, live, {width} - live, {fill}, {k}, winners, {shape})
        """)
        axis = Axis("rank", config.listed, rank=1)
        with source.loop("listed", 0, k, axis.length):
            printer.lay(scope, step.rank, axis, "listed")
            found = f"{scope.known[step.rank]}, taken, winners, row, {lo}, live, {width}, {fill}"
            source.emit(f"column, logit = winner({found})")
            scope.bind(COLUMN, "column", axis)
            scope.bind(LOGIT, "logit", axis)
            for output in step.outputs:
                printer.store(scope, output, axis)
    if config.checks:
        source.raise_faults()
