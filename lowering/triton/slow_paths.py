"""Where a kernel will be well short of the hardware's speed, and what would help."""

from __future__ import annotations

import math
from collections.abc import Iterator

from compile_paged.ir import algebra
from compile_paged.ir.expr import FLOAT, ONE, Expr, depends, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Scatter, Step, Tiled
from compile_paged.lowering.triton import launch, masks, products
from compile_paged.lowering.triton.hardware import Hardware

_WIDE = 16  # bytes


def find_all(step: Step, hardware: Hardware) -> Iterator[str]:
    if isinstance(step, Scatter):
        return
    dtype = products.product_type(step.operands, hardware)
    if dtype == FLOAT and not launch.tf32_allowed():
        yield (
            "its products are in float32, which uses no tensor cores: use bfloat16 or float16, "
            'or call `torch.set_float32_matmul_precision("high")`'
        )
    if not isinstance(step, Tiled):
        return
    for dot in step.dots:
        for part in products.parts(dot, step.key, dtype, unpacks=True):
            yield from _narrow_loads("keys", part.k, part.axis, step.key)
    if isinstance(step, Attention) and (values := products.values(step, unpacks=True)):
        for value in values.parts:
            yield from _narrow_loads("values", value, values.word, step.key)
    tables = [e for e in find(Op.LOAD, step.live) if step.key in e.free]
    if tables and depends(step.live, step.rows) and not masks.surely_live(step.live, step.key):
        yield (
            "the mask is read for every query and key, and no tile is skipped: write what "
            "depends on positions alone as comparisons with `torch.arange`"
        )


def _narrow_loads(what: str, e: Expr, column: Expr, key: Expr) -> Iterator[str]:
    loads = [x for x in find(Op.LOAD, e) if {column, key} <= x.free]
    # Scales and tables of codes are small, so the widest load is the one that counts.
    width = max((_width(x, column, key) for x in loads), default=_WIDE)
    if width < min(_WIDE, min((column.extent.attr * x.dtype.itemsize for x in loads), default=0)):
        yield (
            f"the {what} are read {width} byte{'s' * (width > 1)} at a time: keep each token's "
            f"features side by side, in records that begin at multiples of {_WIDE} bytes"
        )


def _width(e: Expr, column: Expr, key: Expr) -> int:
    """The bytes in one access: a run along the column or the keys, as far as all else aligns."""
    strides = algebra.strides(e.args[1])
    for term, stride in strides.items():
        run = term.args[0] if term.op == Op.MOD else term
        if stride is ONE and run in (column, key):
            others = [c for x, n in strides.items() if x is not term for c in _constants(n)]
            length = term.args[-1].attr if term.args[-1].op == Op.CONST else 0
            return math.gcd(_WIDE, math.gcd(length, *others) * e.dtype.itemsize)
    return e.dtype.itemsize


def _constants(stride: Expr) -> list[int]:
    """A symbolic stride has a kernel for when it is aligned."""
    return [stride.attr] if stride.op == Op.CONST else []
