"""The end of attention: outputs of whole units, and the merging of those that were split.

`device/softmax.py` lays out the partial results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from compile_paged.ir.expr import FLOAT
from compile_paged.ir.spec import MIXED, PEAK, Attention, substituted, sum_slot
from compile_paged.lowering.ranges import power_of_two
from compile_paged.lowering.triton import prefixes, printer, products, tiles, tuning
from compile_paged.lowering.triton.binaries import Binary
from compile_paged.lowering.triton.device.softmax import RECORD
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.scope import Scope
from compile_paged.lowering.triton.tuning import AttentionConfig, MergeConfig
from compile_paged.lowering.triton.writer import Axis, Source


def _width(step: Attention, unpacks: bool) -> int:
    values = products.values(step, unpacks)
    return len(values.parts) * products.depth(values.word, FLOAT) if values else 1


@dataclass(frozen=True)
class Split:
    """A balanced launch."""

    binary: Binary
    config: AttentionConfig
    programs: int
    lanes: int


def _named(name: str, config: AttentionConfig) -> str:
    return f"bundle_{name}" if config.bundles else name


def reserve(plan: Plan, step: Attention, splits: Sequence[Split]) -> None:
    """Only one of the launches has any work."""
    for split in splits:
        plan.reserve(_named("records", split.config), RECORD.value * split.programs)
    lines = max(2 * split.programs * split.config.rows for split in splits)
    plan.reserve("statistics", lines * (1 + len(step.sums)))
    plan.reserve("partials", lines * _width(step, splits[0].config.unpacks))


def _records(source: Source, config: AttentionConfig) -> str:
    return source.region(_named("records", config), torch.int32)


def begin(source: Source, config: AttentionConfig) -> None:
    source.emit(f"clear_record({_records(source, config)})")


def finish(tile: tiles.Tile, step: Attention, config: AttentionConfig, axis: Axis) -> None:
    """Takes `row_peak`, each `row_sum` and `mixed` of a piece."""
    source, width = tile.scope.source, _width(step, config.unpacks)
    if not config.balanced:
        _outputs(tile.rows(axis), step, axis, config.unpacks)
        return
    sums = [f"row_sum{i}" for i in range(len(step.sums))]
    segment = f" + {tile.first}" if config.bundles else ""  # its rows stand at the top of the tile
    source.emit(f"line = slot_lines(opens, {config.rows}){segment}")
    statistics = f"{source.region('statistics', FLOAT)} + line * {1 + len(sums)}"
    places = {name: statistics + f" + {i}" * bool(i) for i, name in enumerate(["row_peak", *sums])}
    if step.feature:
        feature = axis.beside("feature", width).lanes
        places["mixed"] = f"{source.region('partials', FLOAT)} + line * {width} + {feature}"
    present = f"{axis.lanes} < {tile.count}"
    ends, unit = "opens & (pieces == 1)", f"{tile.base} + {tile.first}, {tile.count}"
    if config.bundles:
        ends += " & (segment > 0)"
        unit = f"{tile.base}, members * {printer.integer(tile.scope, config.bundles.group)}"
        with source.block("if (segment > 0) & (members > 1)"):
            _add_prefix(source, places, present)
    with source.block(f"if {ends}"):
        _outputs(tile.rows(axis), step, axis, config.unpacks)
    with source.block("else"):
        source.emit(f"write_record({_records(source, config)}, opens, {unit}, pieces)")
        for name, place in places.items():
            source.emit(f"tl.store({place}, {name}, {present})")


def _add_prefix(source: Source, places: dict[str, str], present: str) -> None:
    """Other threads wrote these lines, and will write them again."""
    (_, peak), *others = places.items()
    source.emit(f"""
        tl.debug_barrier()
        row_peak, own, prefix = join_peaks(row_peak, tl.load({peak}, {present}, -INF))
    """)
    for name, place in others:
        source.emit(f"{name} = {name} * own + tl.load({place}, {present}, 0.0) * prefix")
    source.emit("tl.debug_barrier()")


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


def plan(plan: Plan, step: Attention, splits: Sequence[Split], may_bundle: bool) -> None:
    first, last = splits[0], splits[-1]
    rows, width = min(plan.count(*step.rows), first.config.rows), _width(step, first.config.unpacks)
    rows *= tuning.BUNDLE_MERGERS if may_bundle else 1
    config = tuning.merge(plan, first.config, step, width, first.binary.source.reports)
    plan.launch(
        plan.kernel(merge, step, config),
        first.programs * rows,
        rows=rows,
        lanes=first.lanes,
        height=first.config.rows,
        bundle_programs=last.programs,
        bundle_lanes=last.lanes,
    )


def merge(source: Source, step: Attention, config: MergeConfig) -> None:
    """A program to each row of each record. They share out the rows of bundles."""
    source.declare("rows", "lanes", "height")
    # The rows of bundles must not take registers that would keep a program from its place.
    source.threads(config.warps, registers=64 if config.bundles and config.warps == 1 else 0)
    source.follow()
    if config.bundles:
        source.emit(f"bundled = {prefixes.is_bundled(source)}")
    source.emit("owner, row = tl.program_id(0) // rows, tl.program_id(0) % rows")
    _merge_row(source, step, config, "records", "lanes, height")
    if config.bundles:
        with source.block("if bundled"):
            _merge_bundles(source, config.bundles.bundled(step), config)
    if config.checks:
        source.raise_faults()


def _merge_bundles(source: Source, step: Attention, config: MergeConfig) -> None:
    source.declare("bundle_programs", "bundle_lanes")
    records = source.region("bundle_records", torch.int32)
    source.emit(f"splits = count_splits({records}, bundle_programs)")
    with source.loop("line", "tl.program_id(0)", "tl.max(splits) * HEIGHT", "tl.num_programs(0)"):
        source.emit("owner, row = tl.sum((splits <= line // HEIGHT).to(tl.int32)), line % HEIGHT")
        _merge_row(source, step, config, "bundle_records", "bundle_lanes, HEIGHT")


def _merge_row(
    source: Source, step: Attention, config: MergeConfig, records: str, layout: str
) -> None:
    source.emit(f"point, count, pieces = read_record({source.region(records, torch.int32)}, owner)")
    with source.block("if row < count"):
        sums, width = len(step.sums), _width(step, config.unpacks)
        regions = ", ".join(source.region(name, FLOAT) for name in ("statistics", "partials"))
        shapes = f"SUMS={sums}, PADDED_SUMS={power_of_two(sums)}, WIDTH={width}"
        where = f"{regions}, owner, row, pieces, {layout}"
        source.emit(
            f"row_peak, sums, mixed = merge_pieces({where}, {shapes}, AT_ONCE={config.pieces})"
        )
        for i in range(sums):
            source.emit(f"row_sum{i} = column_of(sums, {i})")
        with tiles.at_point(source, step, "point + row") as scope:
            _outputs(scope, step, Axis("row", 1), config.unpacks)
