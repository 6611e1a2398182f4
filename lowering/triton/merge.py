"""The end of attention: outputs of whole units, and the merging of those that were split.

A program leaves at most two partial results: in slot 0 for a unit that an earlier program began,
and in slot 1 for one that it begins and later ones finish. Its record names the latter, and how
many pieces it has. Pieces are merged in order, so results do not depend on timing.
"""

from __future__ import annotations

import torch

from compile_paged.ir.expr import FLOAT
from compile_paged.ir.spec import MIXED, PEAK, Attention, sum_slot
from compile_paged.lowering.triton import printer, products, tuning
from compile_paged.lowering.triton.launch import Binary, Plan
from compile_paged.lowering.triton.ranges import ceil_div
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.source import Axis, Source
from compile_paged.lowering.triton.tiles import Tile, Units
from compile_paged.lowering.triton.tuning import AttentionConfig, MergeConfig


def width(step: Attention) -> int:
    return products.depth(step.feature, FLOAT) if step.feature else 1


def _statistics(step: Attention) -> list[str]:
    return ["peak", *(f"sum{i}" for i in range(len(step.sums)))]


def reserve(plan: Plan, step: Attention, config: AttentionConfig, programs: int) -> None:
    plan.reserve("records", 2 * programs)
    plan.reserve("statistics", 2 * programs * config.rows * len(_statistics(step)))
    plan.reserve("partials", 2 * programs * config.rows * width(step))


def begin(source: Source) -> None:
    source.emit(f"""
        record = {source.region("records", torch.int32)} + 2 * tl.program_id(0)
        split_unit = 0
        split_into = 0
    """)


def end(source: Source) -> None:
    source.emit("tl.store(record, split_unit)\ntl.store(record + 1, split_into)")


def finish(tile: Tile, step: Attention, config: AttentionConfig, axis: Axis) -> None:
    """Takes `row_peak`, each `row_sum` and `row_mixed` of a piece."""
    source = tile.scope.source
    if not config.balanced:
        _outputs(tile.rows(axis), step, axis)
        return
    with source.block("if (at == begin) & (end <= limit)"):
        _outputs(tile.rows(axis), step, axis)
    with source.block("else"):
        with source.block("if at == begin"):
            source.emit("split_unit = unit\nsplit_into = (end - 1) // quota - begin // quota + 1")
        names = _statistics(step)
        source.emit(f"""
            slot = 2 * tl.program_id(0) + (at == begin).to(tl.int32)
            line = slot * {config.rows} + {axis.lanes}
            present = {axis.lanes} < {tile.count}
        """)
        for i, name in enumerate(names):
            place = f"{source.region('statistics', FLOAT)} + line * {len(names)} + {i}"
            source.emit(f"tl.store({place}, row_{name}, present)")
        if step.feature:
            place = f"line * {width(step)} + {axis.beside('feature', width(step)).lanes}"
            source.emit(
                f"tl.store({source.region('partials', FLOAT)} + {place}, row_mixed, present)"
            )


def _outputs(rows: Scope, step: Attention, axis: Axis) -> None:
    rows.bind(PEAK, "row_peak", axis)
    for i in range(len(step.sums)):
        rows.bind(sum_slot(i), f"row_sum{i}", axis)
    for output in step.outputs:
        scope, axes = rows.child(), [axis]
        if output.columns:
            axes.append(axis.beside("feature", width(step)))
            printer.lay(scope, output.columns[0], axes[1])
            scope.bind(MIXED, "row_mixed", *axes)
        printer.store(scope, output, *axes)


def plan(
    plan: Plan,
    step: Attention,
    tiles: AttentionConfig,
    first: Binary,
    programs: int,
    units: int,
    lanes: int,
) -> None:
    rows = min(plan.count(*step.rows), tiles.rows)
    config = tuning.merge(tiles.rows, rows, width(step), programs // units, first.source.reports)
    blocks = ceil_div(rows, config.rows)
    plan.launch(plan.kernel(merge, step, config), programs * blocks, blocks=blocks, lanes=lanes)


def merge(source: Source, step: Attention, config: MergeConfig) -> None:
    source.declare("blocks", "lanes")
    source.threads(config.warps)
    source.follow()
    source.emit(f"""
        owner = tl.program_id(0) // blocks
        record = {source.region("records", torch.int32)} + 2 * owner
        unit = tl.load(record)
        pieces = tl.load(record + 1)
    """)
    with source.block("if pieces > 0"):
        tile = Units(step, config.height, 0, lockstep=True).open(Scope(source), "unit")
        axis = Axis("row", config.rows)
        source.emit(f"row = tl.program_id(0) % blocks * {config.rows} + {axis.lanes}")
        with source.block(f"if tl.program_id(0) % blocks * {config.rows} < {tile.count}"):
            _combine(source, step, config, f"row < {tile.count}")
            _outputs(tile.rows(axis, "row"), step, axis)
    if config.checks:
        source.raise_faults()


def _combine(source: Source, step: Attention, config: MergeConfig, present: str) -> None:
    names, features = _statistics(step), width(step)
    source.emit(f"row_peak = tl.full([{config.rows}, 1], -INF, tl.float32)")
    for name in names[1:]:
        source.emit(f"row_{name} = tl.full([{config.rows}, 1], 0, tl.float32)")
    if step.feature:
        source.emit(f"row_mixed = tl.full([{config.rows}, {features}], 0, tl.float32)")
    with source.loop("merged", 0, "pieces", config.pieces):
        pieces = range(config.pieces)
        for i in pieces:  # unrolled, so that the loads overlap and no sum crosses threads
            source.emit(f"""
                piece = merged + {i}
                slot = 2 * (owner + piece * lanes) + (piece == 0).to(tl.int32)
                line = slot * {config.height} + row
                present = (piece < pieces) & ({present})
                statistics = {source.region("statistics", FLOAT)} + line * {len(names)}
            """)
            for j, name in enumerate(names):
                other = "-INF" if name == "peak" else 0.0
                source.emit(f"{name}_{i} = tl.load(statistics + {j}, present, {other})")
            if step.feature:
                place = f"line * {features} + tl.arange(0, {features})[None, :]"
                partials = source.region("partials", FLOAT)
                source.emit(f"mixed_{i} = tl.load({partials} + {place}, present, 0.0)")
        source.emit("top = row_peak\n" + "".join(f"top = raised(top, peak_{i})\n" for i in pieces))
        source.emit("shift = tl.where(top == -INF, 0.0, top)")
        for name in names[1:] + ["mixed"] * bool(step.feature):
            terms = " + ".join(f"{name}_{i} * tl.exp(peak_{i} - shift)" for i in pieces)
            source.emit(f"row_{name} = row_{name} * tl.exp(row_peak - shift) + {terms}")
        source.emit("row_peak = top")
