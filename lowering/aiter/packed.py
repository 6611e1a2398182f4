"""The indexer's key cache, in which a page holds its FP8 values and then their float32 scales."""

from __future__ import annotations

import dataclasses
import math

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, const, find
from compile_paged.ir.operations import Op
from compile_paged.lowering.aiter import copies, library
from compile_paged.lowering.aiter.copies import Run
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    View,
    count_of,
    is_set,
    nest,
    position,
    require,
)

WIDTH = 128  # features, under one scale
SPARE_VISITS = 256  # part-filled pages that a gather allows for; rows beyond are redone
_LAYOUT = f"its packed pages hold {WIDTH} FP8 values for each token, then their scales"
_SCALE = "its scale is a key's largest magnitude, from 1e-4, over FP8's; perhaps rounded to `ue8m0`"


def _pages(run: Run) -> tuple[View, Expr, Expr, int]:
    """The cache as AITER declares it, the run's page and place in it, and the page size."""
    places = [e for e in run.moving.args if e.op == Op.MOD and e.args[1].op == Op.CONST]
    require(run.width is const(WIDTH) and run.dtype.itemsize == 1 and places, _LAYOUT)
    place, size = places[0], places[0].args[1].attr
    row, pitch = const(WIDTH + 4), const(size * (WIDTH + 4))
    page = count_of(algebra.sub(run.moving, algebra.mul(place, WIDTH)), pitch, _LAYOUT)
    require(algebra.quotient(run.offset, const(4)), _LAYOUT)
    view = View(run.buffer, torch.uint8, run.offset, (None, const(size), row), (pitch, row, ONE))
    return view, page, place, size


def _scale_stores(scale: Expr, buffer: Expr, start: Expr, given: spec.Store) -> list[spec.Store]:
    """The ways to store a float32 at byte `start`: whole, as its bits, or byte by byte."""
    bits, word = scalar.bitcast(scale, FLOAT, torch.int32), algebra.div(start, 4)
    ways = [spec.Store(buffer, FLOAT, word, scale), spec.Store(buffer, torch.int32, word, bits)]
    for byte in given.columns:
        if byte.extent is const(4):
            value = scalar.cast(scalar.bitwise(Op.SHR, bits, algebra.mul(byte, 8)), torch.uint8)
            ways.append(spec.Store(buffer, torch.uint8, algebra.add(start, byte), value, (byte,)))
    return ways


def quantise(plan: Plan, part: spec.Nest) -> None:
    write = library.op("indexer_k_quant_and_cache")
    require(len(part.stores) == 2, "its only quantised write is the indexer's, with its scale")
    values, scales = sorted(part.stores, key=lambda s: scalar.count(s.columns) is not const(WIDTH))
    run = copies.run_of(values.buffer, values.dtype, values.address, values.columns)
    cache, page, place, size = _pages(run)
    code = values.value.args[0] if values.value.op == Op.BITCAST else values.value
    require(code.op == Op.CAST and len(values.columns) == 1, _LAYOUT)
    library.require_native(code.dtype)
    top, ratio = const(torch.finfo(code.dtype).max), code.args[0]
    limits = {Op.MIN: top.attr, Op.MAX: -top.attr}
    while ratio.op in limits and ratio.args[1].attr == limits[ratio.op]:
        ratio = ratio.args[0]  # a clamp to the type's range, which the scale has ensured
    require(
        ratio.op == Op.TRUEDIV and ratio.args[0].op == Op.LOAD, "it divides stored keys by a scale"
    )
    key, scale = ratio.args
    (column,), each = values.columns, next((e.args[0] for e in find(Op.REDUCE, scale)), ONE)
    largest = scalar.reduce(
        "max", each, scalar.floating(Op.ABS, scalar.substitute(key, {column: each}))
    )
    require(each.op == Op.VAR and each.extent is column.extent, _SCALE)
    peak = scalar.floating(Op.MAX, largest, const(1e-4))
    theirs = scalar.floating(Op.TRUEDIV, peak, top)
    # On a GPU, eager divides by a constant as a product with its reciprocal.
    formulas = [theirs, scalar.floating(Op.MUL, peak, _reciprocal(top))]
    is_rounded = scale not in formulas
    if is_rounded:
        exponents = [scalar.floating(Op.CEIL, scalar.floating(Op.LOG2, x)) for x in formulas]
        theirs = scalar.floating(Op.EXP2, exponents[0])
        powers = [scalar.floating(Op.POW, const(2.0), x) for x in exponents]
        require(scale in (*powers, *(scalar.floating(Op.EXP2, x) for x in exponents)), _SCALE)
    start = algebra.add(run.offset, algebra.mul(page, size * (WIDTH + 4)), size * WIDTH)
    start = algebra.add(start, algebra.mul(place, 4))
    require(scales in _scale_stores(scale, run.buffer, start, scales), _LAYOUT)
    keys = copies.run_of(key.args[0], key.dtype, key.args[1], values.columns).matrix(part.rows)
    require(
        keys.strides[0] is const(WIDTH) and key.dtype.itemsize > 1, "its keys are contiguous floats"
    )

    # Its maximum ignores NaN, and it multiplies by the scale's reciprocal, which may round a code
    # the other way. Rows whose bytes would differ are left to our own kernel.
    agrees = scalar.all_of(
        scalar.compare(Op.LT, largest, const(math.inf)), scalar.compare(Op.EQ, scale, theirs)
    )
    if not is_rounded:
        their_code = scalar.cast(scalar.floating(Op.MUL, key, _reciprocal(theirs)), code.dtype)
        is_same = scalar.cast(scalar.compare(Op.EQ, code, their_code), FLOAT)
        all_same = scalar.reduce("min", column, is_same)
        agrees = scalar.all_of(agrees, scalar.compare(Op.EQ, all_same, scalar.F1))
    slot = scalar.where(agrees, algebra.add(algebra.mul(page, size), place), const(-1))
    slots = copies.stage_slots(plan, part.rows, slot, part.valid)

    @plan.call("indexer_k_quant_and_cache")
    def _(frame: Frame) -> None:
        pages, scale_format = frame[cache].view(code.dtype), "ue8m0" if is_rounded else ""
        write(frame[keys], pages, frame[slots], WIDTH, scale_format)

    is_left = scalar.all_of(part.valid, scalar.compare(Op.LT, slots[position(part.rows)], ZERO))
    plan.scatter(dataclasses.replace(part, valid=is_left))


def _reciprocal(x: Expr) -> Expr:
    return scalar.floating(Op.TRUEDIV, scalar.F1, x)


def gather(plan: Plan, part: spec.Nest) -> None:
    """AITER gathers sequences from their first token. Each visit to a page is given as one."""
    read = library.op("cp_gather_indexer_k_quant_cache")
    require(len(part.stores) == 1 and part.valid is TRUE, "its only gather is the indexer's")
    new, old = copies.ends(part.stores[0])
    (cache, page, place, size), keys = _pages(old), new.matrix(part.rows)
    require(keys.strides[0] is const(WIDTH), "its gathered keys are contiguous")
    row, count = position(part.rows), scalar.count(part.rows)
    pages, places, redo = (plan.array(torch.int32, count) for _ in range(3))
    scales = plan.array(FLOAT, count, 1)
    plan.scatter(nest(part.rows, pages.store([row], page), places.store([row], place)))

    @plan.call("cp_gather_indexer_k_quant_cache")
    def _(frame: Frame) -> None:
        rows, page, place = frame.size(count), frame[pages], frame[places]
        numbers, visits = torch.arange(rows, device=page.device), rows // size + SPARE_VISITS
        visit = ((place == 0) & (numbers > 0)).cumsum(0).clamp(max=visits - 1)
        starts = torch.searchsorted(visit, torch.arange(visits + 1, device=page.device))
        # A visit that outlasts its page reads later entries, so there are enough of those.
        table = page.new_zeros(visits + rows // size + 1, 1)
        table[:visits, 0] = page[starts[:-1].clamp(max=rows - 1)]
        read(frame[cache], frame[keys], frame[scales], table[:visits], starts.int())
        frame[redo].copy_((place != numbers - starts[visit]) | (page != table[visit, 0]))

    plan.scatter(dataclasses.replace(part, valid=is_set(redo[row])))
