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
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.tiles import Tile
from compile_paged.lowering.triton.tuning import AttentionConfig, MergeConfig
from compile_paged.lowering.triton.writer import Axis, Source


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
    config = tuning.merge(tiles, width(step), programs // units, bool(first.source.reports))
    plan.launch(plan.kernel(merge, step, config), programs * rows, rows=rows, lanes=lanes)


def merge(source: Source, step: Attention, config: MergeConfig) -> None:
    """A program to each row of each record."""
    source.declare("rows", "lanes")
    source.threads(config.warps)
    source.follow()
    source.emit(f"""
        owner = tl.program_id(0) // rows
        row = tl.program_id(0) % rows
        record = {source.region("records", torch.int32)} + 2 * owner
        unit = tl.load(record)
        pieces = tl.load(record + 1)
    """)
    with source.block("if pieces > 0"):
        tile = config.tiles.units(step).open(Scope(source), "unit")
        with source.block(f"if row < {tile.count}"):
            _combine(source, step, config)
            axis = Axis("row", 1)
            _outputs(tile.rows(axis, f"row + {axis.lanes}"), step, axis)
    if config.checks:
        source.raise_faults()


def _combine(source: Source, step: Attention, config: MergeConfig) -> None:
    """Tiles are pieces by features."""
    names, features = _statistics(step), width(step)
    totals = dict.fromkeys(names[1:], 1) | ({"mixed": features} if step.feature else {})
    source.emit("row_peak = tl.full([1, 1], -INF, tl.float32)")
    for name, length in totals.items():
        source.emit(f"row_{name} = tl.full([1, {length}], 0, tl.float32)")
    with source.loop("merged", 0, "pieces", config.pieces):
        source.emit(f"""
            piece = merged + tl.arange(0, {config.pieces})[:, None]
            slot = 2 * (owner + piece * lanes) + (piece == 0).to(tl.int32)
            line = slot * {config.tiles.rows} + row
            statistics = {source.region("statistics", FLOAT)} + line * {len(names)}
            peak = tl.load(statistics, piece < pieces, -INF)
        """)
        for i, name in enumerate(names[1:], 1):
            source.emit(f"{name} = tl.load(statistics + {i}, piece < pieces, 0.0)")
        if step.feature:
            place = f"{source.region('partials', FLOAT)} + line * {features}"
            place += f" + tl.arange(0, {features})[None, :]"
            source.emit(f"mixed = tl.load({place}, piece < pieces, 0.0)")
        source.emit("""
            top = raised(row_peak, tl.max(peak, 0, keep_dims=True))
            shift = tl.where(top == -INF, 0.0, top)
            factor = tl.exp(peak - shift)
            decay = tl.exp(row_peak - shift)
            row_peak = top
        """)
        for name in totals:
            added = f"tl.sum({name} * factor, 0, keep_dims=True)"
            source.emit(f"row_{name} = row_{name} * decay + {added}")
