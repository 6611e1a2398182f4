"""Functions that read the operands of products, for the structs of specs.h."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, Expr, find, holds
from compile_paged.lowering.cpu import columns, fields, toolchain, vectors
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cpu.sources import Sources

_IRREGULAR = (
    "too few elements of a key or value are decoded alike to share a vector, so they are decoded"
    " one by one; use one formula for the whole head, with any constants that differ in a tensor"
)


def narrow(dtype: torch.dtype) -> int:
    """1 if operands that may be converted to `dtype` may be multiplied as bfloat16, else 0."""
    return int(holds(torch.bfloat16, dtype))


def unrounded(e: Expr, dtype: torch.dtype) -> Expr:
    """`e` without the roundings to `dtype` in its last sums and products.

    They stay under the addition of a constant, which is one way to round on purpose.
    """
    if e.op == "cast" and e.dtype == dtype:
        return unrounded(scalar.cast(e.args[0], FLOAT), dtype)
    if e.op == "add" and e.args[1].op == "const":
        return e
    if e.is_float and e.op in ("add", "mul", "truediv", "neg", "where"):
        return scalar.rebuild(e, [unrounded(a, dtype) for a in e.args])
    return e


def _fill(code: Code, row: str, axis: Expr, e: Expr) -> None:
    for variables, (place, value) in columns.pieces([axis], [axis, e]):
        with code.loops(variables, value):
            code.line(f"{row}[{code.value(place)}] = {code.value(value)};")


def _row(code: Code, line: str) -> str:
    name = code.name("row")
    code.line(f"float* {name} = out + ({line}) * pitch;")
    return name


def queries(
    code: Code,
    bind_tile: Callable[[], None],
    rows: Sequence[Expr],
    head: Expr | None,
    axis: Expr,
    e: Expr,
) -> str:
    name = code.name("query")
    with code.function(name, "const Tile& tile, float* out, i64 pitch"):
        bind_tile()
        with code.count("0", "tile.rows") as r:
            code.unflatten(rows, f"tile.first + {r}")
            with code.loops([head] if head else [], e, simd=None):
                line = f"{r} * {code.value(head.extent)} + {code.value(head)}" if head else r
                _fill(code, _row(code, line), axis, e)
    return name


def keyed(
    code: Code, bind_tile: Callable[[], None], sources: Sources, axis: Expr, e: Expr
) -> Callable[[], str]:
    """Prints the reader. The result prints its `Operand`, once the entry point is open."""
    width, lanes = axis.extent, toolchain.lanes()
    whole = width.op == "const" and width.attr > 0 and width.attr % (2 * lanes) == 0
    if whole and e in sources.each and sources.each[e].along is axis and e.dtype in vectors.STORAGE:
        where = f"{list(sources.each).index(e)}, {sources.shift_of(e)}"
        return lambda: f"{{{width.attr}, {vectors.STORAGE[e.dtype]}, {where}}}"

    name = code.name("compute")
    with code.function(name, "const Tile& tile, const Keys& keys, float* out, i64 pitch"):
        bind_tile()
        order = _compute(code, sources, axis, sources.located(e), lanes)

    def struct() -> str:
        places = code.array("static u16", map(str, order if order != sorted(order) else ()))
        return f"{{{code.value(width)}, COMPUTED, 0, 0, {name}, {places}}}"

    return struct


def _compute(code: Code, sources: Sources, axis: Expr, e: Expr, lanes: int) -> list[int]:
    """Gives the order of the elements."""

    @contextmanager
    def each_key(e: Expr) -> Iterator[str]:
        code.hoist(e)
        with code.count("0", "keys.count") as j:
            sources.bind(code, j)
            yield _row(code, j)

    unchecked, safe = _without_checks(e, axis)
    found = fields.vectors(unchecked, axis, frozenset(v for v in e.free if code.bound([v])), lanes)
    if found is None and axis.extent.op == "const":
        code.cautions.add(_IRREGULAR)
    if found is None or scalar.conjuncts(safe):
        needed = scalar.negate(safe) if found else scalar.all_of()
        with code.when(needed), each_key(e) as row:
            _fill(code, row, axis, e)
    if found is None:
        return []
    printer = vectors.Row(code, found, lanes)
    with each_key(unchecked) as row:
        printer.write(row)
    return [d for vector in found for d in vector.elements]


def _without_checks(e: Expr, axis: Expr) -> tuple[Expr, Expr]:
    """`e` with codes clamped to their codebooks, and when the sizes alone show that none fails.

    The length of a codebook may be dynamic. Where it is too short, the plain loop checks each code.
    """
    clamped, safe = {}, []
    for index in find("index", e):
        (code, size), (low, high) = index.args, algebra.interval(index.args[0])
        if axis in code.free and size.static and low >= 0 and high < 256:
            clamped[index] = algebra.minimum(code, algebra.sub(size, 1))
            safe.append(scalar.compare("gt", size, algebra.lift(int(high))))
    return scalar.substitute(e, clamped), scalar.all_of(*safe)
