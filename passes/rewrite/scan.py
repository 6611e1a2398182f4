"""Bounds for masks that could not be solved: scan the mask once, for all layers that use it."""

from __future__ import annotations

import dataclasses

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, ONE, TRUE, ZERO, buffer, const, find, load
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Array, Nest, Scatter, Step, Store, Tiled
from compile_paged.passes.fusion import Scratch
from compile_paged.passes.lift import digits

MIN_WIDTH = 256  # below this, a scan costs more than the tiles that it could save


def bounded(step: Step) -> Step:
    if not isinstance(step, Tiled) or step.valid is not TRUE or step.hi is not step.key.extent:
        return step
    key, live = step.key, step.live
    addresses = set(find(Op.LOAD, *(d.k for d in step.dots)))
    is_index_list = any(x in addresses and not find(Op.DIV, x) for x in find(Op.LOAD, live))
    if key not in live.free or is_index_list or algebra.interval(key.extent)[1] < MIN_WIDTH:
        return step
    if not algebra.at_most(1, key.extent) or not find(Op.LOAD, live):
        return step
    axes = [v for v in digits.variables(live) if v is not key]
    row = algebra.mul(algebra.flatten(axes, [v.extent for v in axes]), 2)
    ends = (
        scalar.reduce("min", key, scalar.where(live, key, key.extent)),
        scalar.reduce("max", key, scalar.where(live, algebra.add(key, 1), ZERO)),
    )
    array = Array(INT, (algebra.mul(scalar.count(axes), 2),), (ONE,))
    found = buffer(Scratch("bounds", None, array), INT)
    stores = (Store(found, INT, algebra.add(row, i), end) for i, end in enumerate(ends))
    source = buffer(Scratch("bounds", Scatter((Nest(tuple(axes), tuple(stores)),)), array), INT)
    lo, hi = (load(source, algebra.add(row, const(i)), INT) for i in range(2))
    rows = sorted(
        step.rows, key=lambda v: v not in axes and not (step.runs and v is step.runs.token)
    )
    return dataclasses.replace(step, lo=algebra.maximum(step.lo, lo), hi=hi, rows=tuple(rows))
