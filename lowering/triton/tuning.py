"""Tile sizes, from rules over shapes and hardware. Each rule lists fallbacks that need less memory.

The constants were fitted on an H100 with benchmarks/tune.py. Those for AMD are not measured.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, const, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Expand, Indexer, Scatter, Store, expressions
from compile_paged.lowering.ranges import LIMIT, ceil_div, power_of_two
from compile_paged.lowering.triton import prefixes, products
from compile_paged.lowering.triton.device.prefixes import HEIGHT
from compile_paged.lowering.triton.plans import Plan
from compile_paged.lowering.triton.prefixes import Sharing
from compile_paged.lowering.triton.tiles import Units

# Of the tables, for each multiprocessor. With half of it live, a search for prefixes costs 2%.
SEARCHED_BYTES = 12 << 20
BUNDLE_MERGERS = 2  # times the programs that merge other units, so that none takes two rows in turn


@dataclass(frozen=True)
class AttentionConfig:
    rows: int
    keys: int
    warps: int
    stages: int
    balanced: bool
    tf32: bool
    unpacks: bool  # a packed cache is read in words
    edges: bool = False  # only tiles at the edge of a range are masked
    single: bool = False  # one tile holds all the rows
    searches: Sharing | None = None  # it first looks for requests that begin alike
    bundles: Sharing | None = None  # its units are bundles of those
    overhead: int = 1  # what starting a unit costs, in key tiles

    def units(self, step: Attention) -> Units:
        return Units(step, self.rows, self.keys, True, self.single, self.overhead)


@dataclass(frozen=True)
class MergeConfig:
    pieces: int  # that a program loads at a time
    warps: int
    checks: bool
    unpacks: bool
    bundles: Sharing | None


@dataclass(frozen=True)
class IndexerConfig:
    rows: int
    heads: int  # of each row, in one product
    blocks: int  # of that many heads
    keys: int
    warps: int
    stages: int
    tf32: bool
    unpacks: bool

    def units(self, step: Indexer) -> Units:
        """A chunk of rows must be a range of units, so lockstep may not reorder the batch."""
        units = Units(step, self.rows, self.keys, lockstep=True)
        ordered = [v for v in units.digits if v in step.batch] == list(step.batch)
        return units if ordered and not step.runs else Units(step, self.rows, self.keys, False)


@dataclass(frozen=True)
class TopkConfig:
    warps: int
    depth: int  # logits that each thread holds
    streams: bool  # a row may be longer than all that they hold
    listed: int  # winners that are written at a time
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
    return plan.call.tf32 and plan.hardware.at_least(80)


def _unpacks(plan: Plan, *cached: Expr) -> bool:
    """Bytes may be read as words unless their buffer begins at an odd address."""
    narrow = (e.args[0] for e in find(Op.LOAD, *cached) if e.dtype.itemsize == 1)
    return plan.call.odd.isdisjoint(e.attr for e in find(Op.BUFFER, *narrow))


def _stages(plan: Plan, wanted: int) -> int:
    return wanted if plan.hardware.backend == "cuda" else min(wanted, 2)


def _longest_range(plan: Plan, step: Attention) -> int:
    """About the most keys that a row reads: the table's width, or the window that cuts it."""
    width, loads = plan.count(step.key), find(Op.LOAD, step.hi)
    if len(loads) != 1 or loads != find(Op.LOAD, step.lo) or not loads[0].is_int:
        return width
    point = dict.fromkeys(step.lo.free | step.hi.free, ZERO) | {loads[0]: const(width)}
    span = scalar.substitute(algebra.sub(step.hi, step.lo), point)
    return plan.number(span) if span.static else width


def _shared_by(keys: int, e: Expr, step: Attention) -> bool:
    lane, tile = var("lane", const(keys)), var("tile", step.key.extent)
    return (
        lane
        not in scalar.substitute(e, {step.key: algebra.add(algebra.mul(tile, keys), lane)}).free
    )


class _Load(enum.Enum):
    """How a call's units fill the GPU."""

    FEW = enum.auto()  # fewer than its processors, so they are split
    UNEVEN = enum.auto()  # enough, but their keys are worth sharing out
    ONE_WAVE = enum.auto()  # short, and all run at once
    PLENTY = enum.auto()


def _load(plan: Plan, step: Attention, height: int, keys: int, key_bytes: int) -> _Load:
    tiles = ceil_div(plan.count(*step.rows), height)
    each = plan.count(*step.batch) * tiles / plan.hardware.processors
    even = step.lo.static and step.hi.static and step.valid is TRUE
    # Sharing out keys costs a merge, which is more than units as short as these leave idle.
    # They must all run at once, or be so many that the last wave matters little.
    short = _longest_range(plan, step) * key_bytes <= 512 << 10
    tiny = step.key.extent.op == Op.CONST and plan.count(step.key) <= 2 * keys
    if 2 <= each <= 4 and (short or tiny):
        return _Load.ONE_WAVE
    if tiny or each >= (8 if short else 64) or (tiles > 2 and each >= 4):
        return _Load.PLENTY
    if even and height >= 64 and 0.85 <= each <= 1:
        return _Load.PLENTY
    return _Load.UNEVEN if each >= 1 else _Load.FEW


def _key_loads(step: Attention) -> list[Expr]:
    return [x for d in step.dots for x in find(Op.LOAD, d.k) if {d.axis, step.key} <= x.free]


def _is_quantised(step: Attention) -> bool:
    return any(x.is_int or x.dtype.itemsize == 1 for x in _key_loads(step))


def worth_searching(plan: Plan, step: Attention, shared: Sharing) -> bool:
    units, axes = plan.count(*step.batch), (step.feature, *(dot.axis for dot in step.dots))
    key_bytes = sum(map(plan.count, filter(None, axes))) * (1 if _is_quantised(step) else 2)
    is_large = units * plan.count(step.key) * key_bytes >= SEARCHED_BYTES * plan.hardware.processors
    return is_large and plan.count(*shared.requests) > 1 and units * HEIGHT.value < LIMIT


def _searches(plan: Plan, step: Attention, config: AttentionConfig) -> Sharing | None:
    shared = prefixes.sharing(step)
    if not (shared and config.balanced and config.single and 2 * config.rows <= HEIGHT.value):
        return None
    is_fixed = scalar.count((*step.batch, step.key)).op == Op.CONST
    is_futile = is_fixed and not worth_searching(plan, step, shared)
    return None if is_futile or algebra.at_most(scalar.count(shared.requests), 1) else shared


def attention(
    plan: Plan, step: Attention, bundles: Sharing | None = None
) -> Iterator[AttentionConfig]:
    rows = scalar.count(step.rows)
    dtype = products.product_type(step.operands, plan.hardware)
    width = products.depth(step.feature, FLOAT) if step.feature else 16
    depth = sum(products.depth(dot.axis, dtype) for dot in step.dots)
    vector = dtype == FLOAT and not _tf32(plan)  # no tensor cores: operands live in registers
    tallest = 32 if vector else 128 if width <= 128 and not step.runs else 64
    keys, stages = 32 if vector else 64, 3
    if dtype == FLOAT and max(width, depth) > 128:
        tallest = keys = 16
    # A packed batch that is symbolic may hold a prompt, whatever the size of this one.
    height = plan.bracket(rows, tallest if step.runs and rows.op != Op.CONST else 16, tallest)
    warps = 8 if height * width >= 128 * 128 else 4

    load, loads = _load(plan, step, height, keys, (depth + width) * dtype.itemsize), list(_Load)
    if step.runs or (rows.op != Op.CONST and height < tallest):  # to have fewer kernels
        loads = [_Load.FEW, _Load.UNEVEN]
    causes = rows, scalar.count(step.batch), step.key.extent, *find(Op.SIZE, step.lo, step.hi)
    load = load if load in loads else _Load.UNEVEN
    load = _Load.UNEVEN if bundles else plan.choose(loads, load, *causes)
    if height == 16 and max(width, depth) <= 128 and dtype.itemsize <= 2:
        if _is_quantised(step):
            # Conversions set the pace, and one warp needs no barriers. What all the keys of a tile
            # share is loaded once.
            reads = _key_loads(step)
            paged = any(_shared_by(16, x, step) and not _shared_by(32, x, step) for x in reads)
            keys, warps = 16 if paged else 32, 1
        else:  # with few units, finer tiles give more even shares
            shapes = {_Load.FEW: (64, 2), _Load.UNEVEN: (128, 2), _Load.ONE_WAVE: (32, 3)}
            keys, stages = shapes.get(load, (keys, stages))
    if step.key.extent.op == Op.CONST:
        keys = power_of_two(step.key.extent.attr, 16, keys)
    config = AttentionConfig(
        height,
        keys,
        warps,
        _stages(plan, stages),
        balanced=load in (_Load.FEW, _Load.UNEVEN),
        tf32=_tf32(plan),
        unpacks=_unpacks(plan, *(dot.k for dot in step.dots), step.value or ZERO),
        edges=height >= 64,
        single=height < tallest or algebra.at_most(rows, height),
        bundles=bundles,
        overhead=5 if height >= 64 and step.live is not TRUE else 1,
    )
    while True:
        yield replace(config, searches=_searches(plan, step, config) if dtype != FLOAT else None)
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


def merge(
    plan: Plan, split: AttentionConfig, step: Attention, width: int, checks: bool
) -> MergeConfig:
    """The time goes on waiting for loads. Few units are each cut into many pieces."""
    count = scalar.count(split.units(step).digits)
    few = plan.choose((False, True), 2 * plan.number(count) < plan.hardware.processors, count)
    at_once = min(max(8192 // width, 4), 64) if few else 8 if width <= 128 else 4
    warps = power_of_two(at_once * width // 1024, most=4)
    return MergeConfig(at_once, warps, checks, split.unpacks, split.searches)


def indexer(plan: Plan, step: Indexer) -> Iterator[IndexerConfig]:
    dtype = products.product_type(step.operands, plan.hardware)
    pairs, keys = (32, 32) if dtype == FLOAT else (256, 64)
    # A model's heads never change, so even when they are symbolic no other kernel is built ahead.
    heads = power_of_two(plan.count(step.head), most=min(pairs, 128))
    pairs = min(pairs, max(8 * heads, 64))  # each row's logits take registers too
    rows = plan.bracket(scalar.count(step.rows), max(16 // heads, 1), pairs // heads)
    blocks = max(ceil_div(plan.count(step.head), heads), 1)
    unpacks = _unpacks(plan, *(dot.k for dot in step.dots))
    config = IndexerConfig(rows, heads, blocks, keys, 4, _stages(plan, 3), _tf32(plan), unpacks)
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


def topk(plan: Plan, step: Indexer, checks: bool) -> TopkConfig:
    assert step.rank
    hardware = plan.hardware
    least, most = (128, 256) if hardware.interpreted else (4096, 32768)
    held = plan.bracket(step.key.extent, least, most)
    threads = max(held // 64, 32 if hardware.interpreted else 256)
    k = step.rank.extent.attr if step.rank.extent.op == Op.CONST else held
    listed = power_of_two(k, threads, 8 * threads)
    streams = held == most and not algebra.at_most(step.key.extent, most)
    return TopkConfig(threads // hardware.warp, held // threads, streams, listed, checks)


def _is_strided(store: Store) -> bool:
    """Whether no two columns are neighbours in memory."""
    return bool(store.columns) and ONE not in map(algebra.strides(store.address).get, store.columns)


def scatter(plan: Plan, step: Scatter, tall: Sequence[Expr | None]) -> tuple[NestConfig, ...]:
    """`tall` has, for each nest whose tile must span all its coupled rows, how many those are.

    All that is symbolic shares one choice of width and one of height.
    """
    columns = [[scalar.count(store.columns) for store in nest.stores] for nest in step.nests]
    reduced = [[e.args[0].extent for e in find(Op.REDUCE, *expressions(n))] for n in step.nests]
    lengths = [n for group in (*columns, *reduced) for n in group]
    widest = plan.bracket(_greatest(lengths), 128, 1024, middle=False)
    tallest = plan.bracket(_greatest([n for n in tall if n]), 64, 512)

    def length(n: Expr) -> int:
        return power_of_two(n.attr, most=1024) if n.op == Op.CONST else widest

    def nest(i: int) -> NestConfig:
        widths, reduction = list(map(length, columns[i])), max(map(length, reduced[i]), default=1)
        reduction = 1024 if reduction > 256 else reduction
        if (together := tall[i]) is None:
            height = min(max(1, 2048 // max(*widths, reduction)), 128)
            if any(map(_is_strided, step.nests[i].stores)):
                # A warp's lanes run down the rows first. So each row gets four, to share a line.
                height = min(height, 8)
            count, warps = scalar.count(step.nests[i].rows), 2
            if count.op == Op.CONST and count.attr < height * 4 * plan.hardware.processors:
                height, warps = ceil_div(height, 4), 4  # too few to hide a wait for memory
            return NestConfig(height, tuple(widths), reduction, warps, False)
        rows = together.attr if together.op == Op.CONST else tallest
        height = power_of_two(rows, most=256)
        most = max(16, 8192 // height // power_of_two(len(widths)))
        staged = step.nests[i].reads_first and rows > height
        return NestConfig(height, tuple(min(n, most) for n in widths), reduction, 4, staged)

    return tuple(map(nest, range(len(step.nests))))


def _greatest(counts: Sequence[Expr]) -> Expr:
    """Of those that are symbolic."""
    return functools.reduce(algebra.maximum, (n for n in counts if n.op != Op.CONST), ZERO)


def expand(plan: Plan, step: Expand) -> Iterator[ExpandConfig]:
    dtype = products.product_type(step.operands, plan.hardware)
    depth = min(products.depth(step.axis, dtype), 64)
    config = ExpandConfig(128, 128, depth, 8, _stages(plan, 3), _tf32(plan))
    if dtype == FLOAT:
        config = ExpandConfig(64, 64, 16, 4, 2, _tf32(plan))
    yield config
    yield replace(config, rows=64, columns=64, warps=4, stages=2)
