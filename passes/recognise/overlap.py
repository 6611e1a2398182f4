"""Proofs about which memory two accesses may share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import ZERO, Expr, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Nest
from compile_paged.passes import nodes
from compile_paged.passes.fusion import Scene
from compile_paged.passes.lift import digits
from compile_paged.passes.memory import Ref


class Access(NamedTuple):
    storage: object
    address: Expr  # in bytes from the start of the storage
    width: int


def _accesses(scene: Scene, source: Expr, offset: Expr, width: int) -> Iterator[Access]:
    for option in find(Op.BUFFER, source):
        if isinstance(option.attr, Ref):
            base = nodes.value(option.attr.base)
            start = algebra.mul(scene.sizes.of(base.storage_offset()), base.element_size())
            address = algebra.add(start, algebra.mul(offset, width))
            yield Access(scene.memory.storage[option.attr.base], address, width)


def writes(scene: Scene, nest: Nest) -> list[Access]:
    return [a for s in nest.stores for a in _accesses(scene, s.buffer, s.address, s.dtype.itemsize)]


def reads(scene: Scene, nest: Nest) -> list[Access]:
    loads = find(Op.LOAD, *spec.expressions(nest))
    return [a for x in loads for a in _accesses(scene, x.args[0], x.args[1], x.dtype.itemsize)]


def disjoint(a: Access, b: Access) -> bool:
    """Whether the two lie in separate stretches: of the whole storage, or of every row of it."""
    if a.storage is not b.storage:
        return True
    primed = {v: var(f"{v.attr}'", v.extent) for v in digits.variables(b.address)}
    x, y = a.address, scalar.substitute(b.address, primed)
    periods = [
        s for term, s in algebra.strides(x).items() if not term.static and algebra.at_most(2, s)
    ]
    for period in (None, *periods):
        p, q = (algebra.mod(z, period) if period else z for z in (x, y))
        ends = algebra.add(p, a.width), algebra.add(q, b.width)
        apart = algebra.at_most(ends[0], q) or algebra.at_most(ends[1], p)
        if apart and (period is None or all(algebra.at_most(end, period) for end in ends)):
            return True
    return False


def conflict(scene: Scene, a: Nest, b: Nest) -> bool:
    return any(
        not disjoint(x, y)
        for first, second in ((a, b), (b, a))
        for x in writes(scene, first)
        for y in writes(scene, second) + reads(scene, second)
    )


def private_columns(accesses: Sequence[Access], columns: Sequence[Expr]) -> bool:
    """Whether accesses that differ in a column never meet, whatever their rows.

    They do not if the rows choose one digit of the address, and the columns those around it.
    """
    parts = [algebra.partition(a.address, columns) for a in accesses]
    across = parts[0][0]
    if len({(a.storage, a.width, part[0]) for a, part in zip(accesses, parts, strict=True)}) > 1:
        return False
    if not across.free <= set(columns) or find(Op.LOAD, across):
        return False
    strides = algebra.strides(across)
    for period in (None, *strides.values()):
        inner = across if period is None else algebra.split(across, period)[1]
        layers = [(ZERO, r) if period is None else algebra.divide(r, period) for _, r in parts]
        if any(layer is not layers[0][0] or not layer.static for layer, _ in layers):
            continue
        rows = [r for _, r in layers]
        if all(r is rows[0] and r.static for r in rows):
            return True
        fits = period is None or all(algebra.within(algebra.add(r, inner), period) for r in rows)
        offset = algebra.strides(rows[0]).get(scalar.ONE, ZERO)
        step = algebra.common_stride([algebra.sub(r, offset) for r in rows])
        if fits and algebra.within(inner, step):
            return True
    return False
