"""Tensor-core products: the type they run in, and the tiles of their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, Expr, const, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Dot
from compile_paged.lowering.ranges import power_of_two
from compile_paged.lowering.triton import packing, pairs, printer
from compile_paged.lowering.triton.hardware import FP8, Hardware
from compile_paged.lowering.triton.packing import Packing
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.writer import Axis


def product_type(operands: torch.dtype, hardware: Hardware) -> torch.dtype:
    """`operands` if the GPU multiplies that, else a type that holds it."""
    if operands in FP8:
        return operands if hardware.converts(operands) else torch.float16
    if operands.is_floating_point:
        return operands
    return torch.float16 if operands.itemsize == 1 else torch.float32


def depth(axis: Expr, dtype: torch.dtype) -> int:
    """The padded length of a tile along a constant axis."""
    return power_of_two(axis.extent.attr, least=32 if dtype.itemsize == 1 else 16)


def parts(
    dot: Dot, key: Expr, dtype: torch.dtype, unpacks: bool, shared: bool = False
) -> list[Dot]:
    """Products that add up to `dot`. Tiles that are `shared` with the values are split as those."""
    # FP8 keys reach the tensor cores in wide loads as they are. Values must be transposed.
    direct = dtype.itemsize == 1 or (dot.k.op == Op.LOAD and dot.k.is_float and not shared)
    found = [dot]
    if unpacks and not direct and (packed := packing.unpack(dot.k, dot.axis, key)):
        queries = (
            scalar.substitute(dot.q, {dot.axis: packed.feature(i)})
            for i in range(len(packed.parts))
        )
        found = [Dot(packed.word, q, k) for q, k in zip(queries, packed.parts, strict=True)]
    return found if shared else [part for whole in found for part in _unpadded(whole, dtype)]


def _unpadded(dot: Dot, dtype: torch.dtype) -> list[Dot]:
    """A product over 80, 192 or 576 elements as two that need no padding."""
    length = dot.axis.extent.attr
    low = length & -length
    if length.bit_count() != 2 or low * dtype.itemsize < 32:
        return [dot]
    found = []
    for start, size in ((0, length - low), (length - low, low)):
        axis = var(f"{dot.axis.attr} from {start}", const(size))
        shift = {dot.axis: algebra.add(axis, start)}
        found.append(Dot(axis, scalar.substitute(dot.q, shift), scalar.substitute(dot.k, shift)))
    return found


def values(step: Attention, unpacks: bool) -> Packing | None:
    """The tiles of the values. Values that are not packed are one part, in their own order."""
    if not (step.value and step.feature):
        return None
    packed = unpacks and packing.unpack(step.value, step.feature, step.key)
    return packed or Packing(step.feature, step.feature, (step.value,), step.feature)


def across(
    outer: Scope, e: Expr, first: Axis, column: Expr, length: int, start: str = ""
) -> tuple[Scope, Axis]:
    """A scope for a tile of `e`, with `first` down it and the var `column` across it."""
    axis = first.beside(str(column.attr), length)
    printer.hoist(outer, [e])
    scope = outer.child()
    printer.lay(scope, column, axis, start)
    return scope, axis


def tile(
    outer: Scope, e: Expr, dtype: torch.dtype, first: Axis, column: Expr, masked: bool = False
) -> Value:
    """An operand that holds the whole of `column`. A dead key may hold anything if `masked`."""
    if dtype.itemsize == 2 and not pairs.applies(outer, e, dtype):
        e = _rounded_once(e, dtype, column)
    scope, axis = across(outer, e, first, column, depth(column, dtype))
    _spread_scales(scope, e, first, column, axis)
    zeros = not masked or any(axis in guard.axes for guard in scope.guards)
    writer = pairs.operand if pairs.applies(scope, e, dtype) else printer.operand
    x = writer(scope, e, dtype, first, axis, zeros=zeros)
    scope.report([x], first)
    outer.adopt(scope)
    return scope.call(x, "operand")


def _rounded_once(e: Expr, dtype: torch.dtype, column: Expr) -> Expr:
    """Sums and products of a tile stay in float32 until they become an operand."""
    if column in e.free and e.op == Op.CAST and e.dtype == dtype:
        return _rounded_once(scalar.cast(e.args[0], FLOAT), dtype, column)
    if column in e.free and e.op in (Op.ADD, Op.MUL, Op.NEG):
        return scalar.rebuild(e, [_rounded_once(x, dtype, column) for x in e.args])
    return e


def _spread_scales(scope: Scope, e: Expr, first: Axis, column: Expr, axis: Axis) -> None:
    """What neighbouring columns share is loaded and computed once for each group of them."""
    divisors = [x.args[1] for x in find(Op.DIV, e) if x.args[0] is column]
    if not divisors or e in scope.known:
        return
    size = math.gcd(
        axis.length, column.extent.attr, *(n.attr for n in divisors if n.op == Op.CONST)
    )
    group = var(f"{column.attr} group", const(column.extent.attr // size))
    member = var("member of a group", const(size))
    shared = scalar.substitute(e, {column: algebra.add(algebra.mul(group, size), member)})
    checked = any(group in x.free for x in find(Op.INDEX, shared))
    if size == 1 or checked or member in shared.free or not find(Op.LOAD, e):
        for part in e.args[e.op == Op.LOAD :]:
            _spread_scales(scope, part, first, column, axis)
        return
    inner, groups = scope.child(), first.beside(group.attr, axis.length // size)
    printer.lay(inner, group, groups)
    x = printer.whole(inner, printer.value(inner, shared), first, groups)
    scope.adopt(inner)
    spread = scope.let(f"spread({x}, {size})", x.kind, first, axis)
    scope.known[e] = replace(spread, checks=x.checks)


def multiply(factors: Sequence[tuple[object, object]], tf32: bool, onto: str = "None") -> str:
    """The sum of the matrix products of the pairs."""
    for a, b in factors:
        onto = f"tl.dot({a}, {b}, {onto}, '{'tf32' if tf32 else 'ieee'}')"
    return onto
