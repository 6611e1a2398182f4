"""MLA's expansion of gathered latents into keys and values."""

from __future__ import annotations

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, ONE, ZERO, Expr, const, load
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aiter import library
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    View,
    constant,
    count_of,
    is_power_of_two,
    nest,
    position,
    require,
    static_part,
)

RANK, BF16 = 512, torch.bfloat16


def _scale(store: spec.Store, term: Expr) -> Expr | None:
    value = store.value.args[0] if store.value.op == Op.CAST else store.value
    return forms.factor(value, term) if store.dtype == BF16 else None


def _result(store: spec.Store, rows: Expr, shape: tuple[Expr, ...], start: int = 0) -> View:
    """The `[rows, heads, width]` array, of which the store fills the columns from `start`."""
    head, column = store.columns
    address = algebra.flatten((rows, head, algebra.add(column, start)), shape)
    require(store.address is address, "its keys and values are contiguous, with the heads inside")
    return View(store.buffer, BF16, ZERO, shape, (algebra.mul(*shape[1:]), shape[2], ONE))


def plan(step: spec.Expand) -> Plan:
    project = library.op("gather_kv_b_proj")
    require(step.axis.extent is const(RANK), f"its latent is {RANK} wide")
    require(step.operands == BF16, "it multiplies in bfloat16")
    require(len(step.products) == 2 and len(step.copies) == 1, "it makes K with RoPE, and V")
    (copy,), latent = step.copies, step.row
    k, v = sorted(step.products, key=lambda p: p.store.buffer is not copy.buffer)
    stores = (k.store, v.store, copy)
    require(all(len(s.columns) == 2 for s in stores), "its results have heads and features")
    nope, v_width, rope = (constant(s.columns[1].extent, "a head size") for s in stores)
    heads = copy.columns[0].extent
    require(all(s.columns[0].extent is heads for s in stores), "K and V have different heads")
    require(
        is_power_of_two(rope, 1) and min(nope, v_width) >= 16, "it cannot tile these head sizes"
    )

    require(
        latent.op == Op.LOAD and latent.args[0].op == Op.BUFFER, "the latent is converted first"
    )
    if latent.dtype != BF16:
        library.require_native(latent.dtype)
    first = algebra.sub(latent.args[1], step.axis)
    offset, moving = static_part(first)
    width = const(RANK + rope)
    slot = count_of(moving, width, "the cache's rows are not latent, then RoPE")
    require(step.axis not in slot.free, "a token's features are not adjacent in the cache")
    rope_part = load(latent.args[0], algebra.add(first, RANK, copy.columns[1]), latent.dtype)
    scale = _scale(copy, rope_part)
    require(
        scale
        and not scale.free
        and all(_scale(p.store, spec.dot_slot(0)) is scale for p in (k, v)),
        "it applies one scale to the whole cache",
    )
    assert scale is not None
    require(latent.dtype != BF16 or scale is scalar.F1, "it ignores the scale of a bfloat16 cache")

    require(k.weight.op == Op.LOAD and k.weight.dtype == BF16, "the weight is converted first")
    source, start = k.weight.args[0], static_part(k.weight.args[1])[0]
    for product, row in ((k, 0), (v, nope)):
        head, column = product.store.columns
        row_of = algebra.add(algebra.mul(head, nope + v_width), column, row)
        address = algebra.add(start, algebra.mul(row_of, RANK), step.axis)
        require(
            product.weight is load(source, address, BF16), "each head's weight is K's, then V's"
        )
    outputs = algebra.mul(heads, nope + v_width)
    weight = View(source, BF16, start, (outputs, const(RANK)), (const(RANK), ONE))

    rows, count = position(step.rows), scalar.count(step.rows)
    keys = _result(k.store, rows, (count, heads, const(nope + rope)))
    require(
        _result(copy, rows, (count, heads, const(nope + rope)), nope) == keys, "RoPE is not in K"
    )
    values = _result(v.store, rows, (count, heads, const(v_width)))
    cache = View(latent.args[0], latent.dtype, offset, (None, ONE, width), (width, width, ONE))

    result = Plan(step)
    result.needs = step.rows
    slots, scales = result.array(torch.int32, count), result.array(FLOAT, 1)
    unread = result.array(torch.int32, 2)  # prefix sums, which pages of one token do not need
    result.scatter(
        nest(step.rows, slots.store([rows], slot)), nest((), scales.store([ZERO], scale))
    )

    @result.call("gather_kv_b_proj")
    def _(frame: Frame) -> None:
        inputs = (cache, scales, unread, slots, unread, weight)
        project(*(frame[x] for x in inputs), None, frame[keys], frame[values])

    return result
