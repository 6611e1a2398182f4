"""The end of attention: outputs of whole units, and the merging of those that were split.

`device/softmax.py` lays out the partial results.
"""

from __future__ import annotations

import torch

from compile_paged.ir.expr import FLOAT
from compile_paged.ir.spec import MIXED, PEAK, Attention, sum_slot
from compile_paged.lowering.forms import substituted
from compile_paged.lowering.ranges import power_of_two
from compile_paged.lowering.triton import printer, products, tiles, tuning
from compile_paged.lowering.triton.binaries import Binary
from compile_paged.lowering.triton.device.softmax import RECORD
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.tuning import AttentionConfig, MergeConfig
from compile_paged.lowering.triton.writer import Axis, Source


def _width(step: Attention, unpacks: bool) -> int:
    values = products.values(step, unpacks)
    return len(values.parts) * products.depth(values.word, FLOAT) if values else 1


def reserve(plan: Plan, step: Attention, config: AttentionConfig, programs: int) -> None:
    plan.reserve("records", RECORD.value * programs)
    plan.reserve("statistics", 2 * programs * config.rows * (1 + len(step.sums)))
    plan.reserve("partials", 2 * programs * config.rows * _width(step, config.unpacks))


def begin(source: Source) -> None:
    source.emit(f"clear_record({source.region('records', torch.int32)})")


def finish(tile: tiles.Tile, step: Attention, config: AttentionConfig, axis: Axis) -> None:
    """Takes `row_peak`, each `row_sum` and `mixed` of a piece."""
    source, width = tile.scope.source, _width(step, config.unpacks)
    if not config.balanced:
        _outputs(tile.rows(axis), step, axis, config.unpacks)
        return
    unit = f"{tile.base} + {tile.first}, {tile.count}, pieces"
    with source.block("if opens & (pieces == 1)"):
        _outputs(tile.rows(axis), step, axis, config.unpacks)
    with source.block("else"):
        names = ["row_peak", *(f"row_sum{i}" for i in range(len(step.sums)))]
        records = source.region("records", torch.int32)
        source.emit(f"""
            line = claim_lines({records}, opens, {unit}, {config.rows})
            present = {axis.lanes} < {tile.count}
        """)
        for i, name in enumerate(names):
            place = f"{source.region('statistics', FLOAT)} + line * {len(names)} + {i}"
            source.emit(f"tl.store({place}, {name}, present)")
        if step.feature:
            place = f"line * {width} + {axis.beside('feature', width).lanes}"
            source.emit(f"tl.store({source.region('partials', FLOAT)} + {place}, mixed, present)")


def _outputs(rows: Scope, step: Attention, axis: Axis, unpacks: bool) -> None:
    rows.bind(PEAK, "row_peak", axis)
    for i in range(len(step.sums)):
        rows.bind(sum_slot(i), f"row_sum{i}", axis)
    for output in step.outputs:
        scope, axes = rows.child(), [axis]
        if output.columns and (values := products.values(step, unpacks)):
            output = substituted(output, {values.column: values.order})
            axes.append(axis.beside("feature", _width(step, unpacks)))
            printer.lay(scope, values.column, axes[1])
            scope.bind(MIXED, "mixed", *axes)
        printer.store(scope, output, *axes)


def plan(
    plan: Plan, step: Attention, split: AttentionConfig, first: Binary, programs: int, lanes: int
) -> None:
    rows = min(plan.count(*step.rows), split.rows)
    config = tuning.merge(plan, split, step, _width(step, split.unpacks), first.source.reports)
    binary = plan.kernel(merge, step, config)
    plan.launch(binary, programs * rows, rows=rows, lanes=lanes, height=split.rows)


def merge(source: Source, step: Attention, config: MergeConfig) -> None:
    """A program to each row of each record."""
    source.declare("rows", "lanes", "height")
    source.threads(config.warps)
    source.follow()
    source.emit(f"""
        owner, row = tl.program_id(0) // rows, tl.program_id(0) % rows
        point, count, pieces = read_record({source.region("records", torch.int32)}, owner)
    """)
    with source.block("if row < count"):
        sums, width = len(step.sums), _width(step, config.unpacks)
        regions = ", ".join(source.region(name, FLOAT) for name in ("statistics", "partials"))
        shapes = f"SUMS={sums}, PADDED_SUMS={power_of_two(sums)}, WIDTH={width}"
        where = f"{regions}, owner, row, pieces, lanes, height"
        source.emit(
            f"row_peak, sums, mixed = merge_pieces({where}, {shapes}, AT_ONCE={config.pieces})"
        )
        for i in range(sums):
            source.emit(f"row_sum{i} = column_of(sums, {i})")
        with tiles.at_point(source, step, "point + row") as scope:
            _outputs(scope, step, Axis("row", 1), config.unpacks)
    if config.checks:
        source.raise_faults()
