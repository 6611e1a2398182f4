"""Tile sizes, from rules over shapes and hardware. Each rule lists fallbacks that need less memory.

The constants were fitted on an H100 with benchmarks/sweep.py. Those for AMD are not measured.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, TRUE, ZERO, const, find
from compile_paged.ir.spec import Attention, Expand, Indexer, Nest
from compile_paged.lowering.triton import products
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.ranges import ceil_div, power_of_two
from compile_paged.lowering.triton.tiles import Units


@dataclass(frozen=True)
class AttentionConfig:
    rows: int
    keys: int
    warps: int
    stages: int
    balanced: bool
    tf32: bool
    edges: bool = False  # only tiles at the edge of a range are masked
    single: bool = False  # one tile holds all the rows

    def units(self, step: Attention) -> Units:
        return Units(step, self.rows, self.keys, lockstep=True, single=self.single)


@dataclass(frozen=True)
class MergeConfig:
    tiles: AttentionConfig  # that were split
    pieces: int  # that a program loads at a time
    warps: int
    checks: bool


@dataclass(frozen=True)
class IndexerConfig:
    rows: int
    heads: int  # of each row, in one product
    blocks: int  # of that many heads
    keys: int
    warps: int
    stages: int
    tf32: bool


@dataclass(frozen=True)
class TopkConfig:
    held: tuple[int, ...]  # the lengths of row that have a search of their own
    streams: bool  # a row may be longer than the last of them
    block: int
    warps: int
    checks: bool


@dataclass(frozen=True)
class NestConfig:
    rows: int
    columns: tuple[int, ...]  # for each store
    reduction: int
    warps: int
    staged: bool  # coupled rows that do not fit in one tile go through scratch


@dataclass(frozen=True)
class ExpandConfig:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tf32: bool


def _tf32(plan: Plan) -> bool:
    return plan.tf32 and plan.hardware.at_least(80)


def _stages(plan: Plan, wanted: int) -> int:
    return wanted if plan.hardware.backend == "cuda" else min(wanted, 2)


def _longest_range(plan: Plan, step: Attention) -> int:
    """About the most keys that a row reads: the table's width, or the window that cuts it."""
    width, loads = plan.count(step.key), find("load", step.hi)
    if len(loads) != 1 or loads != find("load", step.lo) or not loads[0].is_int:
        return width
    point = dict.fromkeys(step.lo.free | step.hi.free, ZERO) | {loads[0]: const(width)}
    span = scalar.substitute(algebra.sub(step.hi, step.lo), point)
    return plan.number(span) if span.static else width


def attention(plan: Plan, step: Attention) -> Iterator[AttentionConfig]:
    hardware, rows = plan.hardware, plan.count(*step.rows)
    dtype = products.product_type(step.operands, hardware)
    width = products.depth(step.feature, FLOAT) if step.feature else 16
    depth = sum(products.depth(dot.axis, dtype) for dot in step.dots)
    vector = dtype == FLOAT and not _tf32(plan)  # no tensor cores: operands live in registers
    tallest = 32 if vector else 128 if width <= 128 else 64
    height = power_of_two(rows, 16, min(tallest, 64) if step.runs else tallest)
    keys, warps, stages = 32 if vector else 64, 8 if height * width >= 128 * 128 else 4, 3
    if dtype == FLOAT and max(width, depth) > 128:
        height, keys = 16, 16

    tiles = ceil_div(rows, height)
    units = plan.count(*step.batch) * tiles
    even = step.lo.static and step.hi.static and step.valid is TRUE
    # Sharing out keys costs a merge, which is more than units as short as these leave idle.
    # They must all run at once, or be so many that the last wave matters little.
    short = _longest_range(plan, step) * (depth + width) * dtype.itemsize <= 512 << 10
    at_once = 2 <= units / hardware.processors <= 4
    plain = not step.runs and (
        (step.key.extent.op == "const" and plan.count(step.key) <= 2 * keys)
        or (short and at_once)
        or units >= (8 if short else 64) * hardware.processors
        or (tiles > 2 and units >= 4 * hardware.processors)
        or (even and height >= 64 and 0.85 <= units / hardware.processors <= 1)
    )
    if height == 16 and max(width, depth) <= 128 and dtype.itemsize <= 2:
        if all(dot.k.dtype.itemsize == 1 for dot in step.dots):  # conversions set the pace
            keys, warps = 32, 2
        elif not plain:  # with few units, finer tiles give more even shares
            keys, stages = 128 if units >= hardware.processors else 64, 2
        elif at_once:
            keys = 32
    if step.key.extent.op == "const":
        keys = power_of_two(step.key.extent.attr, 16, keys)
    config = AttentionConfig(
        height, keys, warps, _stages(plan, stages), not plain, _tf32(plan), edges=height >= 64
    )
    config = replace(config, single=tiles == 1)
    while True:
        yield config
        if config.stages > 2:
            config = replace(config, stages=config.stages - 1)
        elif config.keys > 16:
            config = replace(config, keys=config.keys // 2)
        elif config.rows > 16:
            config = replace(config, rows=config.rows // 2, single=False)
        elif config.stages > 1:
            config = replace(config, stages=1)
        else:
            return


def merge(tiles: AttentionConfig, width: int, pieces: int, checks: bool) -> MergeConfig:
    """`pieces` is how many a unit has if all are alike. The time goes on waiting for loads."""
    at_once = power_of_two(2 * pieces, least=8 if width <= 128 else 4, most=max(8192 // width, 4))
    at_once = min(at_once, 64)
    return MergeConfig(tiles, at_once, power_of_two(at_once * width // 1024, most=4), checks)


def indexer(plan: Plan, step: Indexer) -> Iterator[IndexerConfig]:
    dtype = products.product_type(step.operands, plan.hardware)
    pairs, keys = (32, 32) if dtype == FLOAT else (256, 64)
    heads = power_of_two(plan.count(step.head), most=min(pairs, 128))
    rows = power_of_two(plan.count(*step.rows), max(16 // heads, 1), pairs // heads)
    blocks = max(ceil_div(plan.count(step.head), heads), 1)
    config = IndexerConfig(rows, heads, blocks, keys, 4, _stages(plan, 3), _tf32(plan))
    while True:
        yield config
        if config.keys > 32:
            config = replace(config, keys=config.keys // 2)
        elif config.rows > 1 and config.rows * heads > 16:
            config = replace(config, rows=config.rows // 2)
        elif config.stages > 1:
            config = replace(config, stages=1, keys=16)
        else:
            return


def topk(plan: Plan, width: int, checks: bool) -> TopkConfig:
    most = 256 if plan.hardware.interpreted else 32768
    lengths = (most // 32, most // 8, most // 4, most // 2, most)
    longest = next((n for n in lengths if n >= width), most)
    held = tuple(n for n in lengths if longest // 8 <= n <= longest)[-4:]
    threads = max(longest // 64, 256)
    block = min(longest, max(longest // 4, most // 16))
    return TopkConfig(held, width > longest, block, threads // plan.hardware.warp, checks)


def nest(
    plan: Plan,
    spec: Nest,
    together: bool,
    outer: int,
    rows: int,
    columns: Sequence[int],
    reduced: Sequence[int],
) -> NestConfig:
    """`rows` are those of the tile; `reduced` are the lengths of the reductions."""
    reduction = power_of_two(max(reduced, default=1), most=1024)
    reduction = 1024 if reduction > 256 else reduction
    if together:
        height = power_of_two(rows, min(rows, 16), 256)
        widest = max(16, 8192 // height // power_of_two(len(columns)))
        lengths = tuple(power_of_two(n, most=min(widest, 1024)) for n in columns)
        return NestConfig(
            power_of_two(height), lengths, reduction, 4, spec.reads_first and rows > height
        )
    lengths = tuple(power_of_two(n, most=1024) for n in columns)
    height = max(1, 2048 // max(*lengths, reduction))
    return NestConfig(min(height, 128), lengths, reduction, 4, False)


def expand(plan: Plan, step: Expand) -> Iterator[ExpandConfig]:
    dtype = products.product_type(step.operands, plan.hardware)
    depth = min(products.depth(step.axis, dtype), 64)
    config = ExpandConfig(128, 128, depth, 8, _stages(plan, 3), _tf32(plan))
    if dtype == FLOAT:
        config = ExpandConfig(64, 64, 16, 4, 2, _tf32(plan))
    yield config
    yield replace(config, rows=64, columns=64, warps=4, stages=2)
