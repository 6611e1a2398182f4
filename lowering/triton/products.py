"""Tensor-core products: the type they run in, and the tiles of their operands."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import Expr, const, var
from compile_paged.ir.spec import Dot
from compile_paged.lowering.ranges import power_of_two
from compile_paged.lowering.triton import printer
from compile_paged.lowering.triton.hardware import FP8, Hardware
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


def parts(dot: Dot, dtype: torch.dtype) -> list[Dot]:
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


def across(
    outer: Scope, e: Expr, first: Axis, column: Expr, length: int, start: str = ""
) -> tuple[Scope, Axis]:
    """A scope for a tile of `e`, with `first` down it and the var `column` across it."""
    axis = first.beside(str(column.attr), length)
    printer.hoist(outer, [e])
    scope = outer.child()
    printer.lay(scope, column, axis, start)
    return scope, axis


def tile(outer: Scope, e: Expr, dtype: torch.dtype, first: Axis, column: Expr) -> Value:
    """An operand that holds the whole of `column`."""
    scope, axis = across(outer, e, first, column, depth(column, dtype))
    x = operand(scope, e, dtype, first, axis)
    outer.adopt(scope)
    return x


def operand(scope: Scope, e: Expr, dtype: torch.dtype, first: Axis, axis: Axis) -> Value:
    x = printer.operand(scope, e, dtype, first, axis)
    scope.report([x], first)
    return x


def multiply(pairs: Sequence[tuple[object, object]], tf32: bool, onto: str = "None") -> str:
    """The sum of the matrix products of the pairs."""
    for a, b in pairs:
        onto = f"tl.dot({a}, {b}, {onto}, '{'tf32' if tf32 else 'ieee'}')"
    return onto
