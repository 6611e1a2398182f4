"""Functions that read the operands of products, for the structs of specs.h."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, TRUE, Expr, exact_in, find, holds
from compile_paged.ir.operations import Op
from compile_paged.lowering.cpu import columns, fields, toolchain, vectors
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cpu.sources import Sources

_IN_PLACE = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16"}
_FEW = 8  # with more lines, it pays to unpack a key once and keep it
_MOST_VECTORS = 32  # of a row that is unpacked in registers: each is more code to compile
_IRREGULAR = (
    "too few elements of a key or value are decoded alike to share a vector, so they are decoded"
    " one by one; use one formula for the whole head, with any constants that differ in a tensor"
)


class Lines(NamedTuple):
    """How many query lines meet each key."""

    fewest: int  # in a typical tile, such as a decode's; 0 if that is not known to be few
    fixed: bool  # whether no tile has more

    @staticmethod
    def of(rows: Sequence[Expr], always: Sequence[Expr]) -> Lines:
        """`always` are those of the `rows` that no bound can part."""
        for count, fixed in ((scalar.count(rows), True), (scalar.count(always), False)):
            if count.op == Op.CONST and count.attr <= _FEW:
                return Lines(count.attr, fixed)
        return Lines(0, False)


def narrow(dtype: torch.dtype) -> int:
    """1 if operands that may be converted to `dtype` may be multiplied as bfloat16, else 0."""
    return int(holds(torch.bfloat16, dtype))


def unrounded(e: Expr, dtype: torch.dtype) -> Expr:
    """`e` without the roundings to `dtype` in its last sums and products.

    They stay under the addition of a constant, which is one way to round on purpose.
    """
    if e.op == Op.CAST and e.dtype == dtype:
        return unrounded(scalar.cast(e.args[0], FLOAT), dtype)
    if e.op == Op.ADD and e.args[1].op == Op.CONST:
        return e
    if e.is_float and e.op in (Op.ADD, Op.MUL, Op.TRUEDIV, Op.NEG, Op.WHERE):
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
            with code.loops([head] if head else [], e, simd=False):
                line = f"{r} * {code.value(head.extent)} + {code.value(head)}" if head else r
                _fill(code, _row(code, line), axis, e)
    return name


def keyed(
    code: Code,
    bind_tile: Callable[[], None],
    sources: Sources,
    axis: Expr,
    e: Expr,
    lines: Lines,
    products: Mapping[str, torch.dtype],
) -> Callable[[], str]:
    """Prints the reader. The result prints its `Operand`, once the entry point is open.

    `products` gives the type in which it may meet queries ("dot") and probabilities ("mix").
    """
    width, lanes = axis.extent, toolchain.lanes()
    whole = width.op == Op.CONST and width.attr > 0 and width.attr % (2 * lanes) == 0
    if whole and e in sources.each and sources.each[e].along is axis and e.dtype in _IN_PLACE:
        where = f"{list(sources.each).index(e)}, {sources.shift_of(e)}"
        return lambda: f"{{{width.attr}, {_IN_PLACE[e.dtype]}, {where}}}"

    e = sources.located(e)
    unchecked, safe = _without_checks(e, axis)
    found = fields.vectors(unchecked, axis, sources.tile, lanes)
    if found is None:
        if width.op == Op.CONST:
            code.cautions.add(_IRREGULAR)
        name = _plain(code, bind_tile, sources, axis, e)
        return lambda: f"{{{code.value(width)}, COMPUTED, 0, 0, {name}}}"

    name = code.name("Rows")
    with _rows(code, name, found):
        bind_tile()
        if safe is not TRUE:
            with code.when(scalar.negate(safe)), code.count("0", "keys.count") as j:
                sources.bind(code, j)
                with code.loops([axis], e):
                    code.hoist(*find(Op.INDEX, e))
        code.hoist(unchecked)
        row = vectors.Row(code, found, lanes)
        row.prepare(lambda j: sources.bind(code, j))
        code.line("const i64* const shifts = keys.shifts;")
        with code.block("loop([&](i64 j, auto use) INLINED", ");"):
            sources.bind(code, "j", "shifts")
            row.write()

    order = [d for vector in found for d in vector.elements]
    few = lines.fewest if len(found) * lanes == width.attr and len(found) <= _MOST_VECTORS else 0
    compute = "nullptr" if few and lines.fixed else f"unpack_rows<{name}>"
    twins = {p: narrow(t) * (p == "mix" or len(found) % 2 == 0) for p, t in products.items()}
    fused = [
        f"unpack_and_{p}<{name}, {few}, QUICK_TWINS && {twins[p]}>"
        if few and p in products
        else "nullptr"
        for p in ("dot", "mix")
    ]

    def struct() -> str:
        places = code.array("static u16", map(str, order if order != sorted(order) else ()))
        own = f"{compute}, {places}, {row.gain}, {few}, {', '.join(fused)}"
        return f"{{{width.attr}, COMPUTED, 0, 0, {own}}}"

    return struct


def _plain(code: Code, bind_tile: Callable[[], None], sources: Sources, axis: Expr, e: Expr) -> str:
    name = code.name("compute")
    with code.function(name, "const Tile& tile, const Keys& keys, float* out, i64 pitch"):
        bind_tile()
        code.hoist(e)
        with code.count("0", "keys.count") as j:
            sources.bind(code, j)
            _fill(code, _row(code, j), axis, e)
    return name


@contextmanager
def _rows(code: Code, name: str, found: Sequence[fields.Vector]) -> Iterator[None]:
    """A `Rows` of unpacking.h, with the body of its function open."""
    streams = {field.stream for vector in found for field, _ in vector.fields.values()}
    width = sum(len(vector.elements) for vector in found)
    size = min(sum(len(set(s.offsets)) * s.dtype.itemsize for s in streams), 2 * width)
    exact = all(exact_in(vector.shape, torch.bfloat16) for vector in found)
    places = itertools.accumulate((len(vector.elements) for vector in found), initial=0)
    code.line("")
    with code.block(f"struct {name}", ";"):
        code.line(f"static constexpr i64 VECTORS = {len(found)}, BYTES = {size};")
        code.line(f"static constexpr i64 PLACES[] = {{{', '.join(map(str, places))}}};")
        code.line(f"static constexpr bool EXACT = {int(exact)};")
        code.line(f"using Vector = {'Narrow' if vectors.whole_e4m3(found) else 'Vec'};")
        code.line("template <class Loop>")
        with code.block(
            "INLINE void each(Call& call, const Tile& tile, const Keys& keys, Loop loop)"
        ):
            yield


def _without_checks(e: Expr, axis: Expr) -> tuple[Expr, Expr]:
    """`e` with codes clamped to their codebooks, and when the sizes alone show that none fails.

    The length of a codebook may be dynamic. Where it is too short, the plain loop checks each code.
    """
    clamped, safe = {}, []
    for index in find(Op.INDEX, e):
        (code, size), (low, high) = index.args, algebra.interval(index.args[0])
        if axis in code.free and size.static and low >= 0 and high < 256:
            clamped[index] = algebra.minimum(code, algebra.sub(size, 1))
            safe.append(scalar.compare("gt", size, algebra.lift(int(high))))
    return scalar.substitute(e, clamped), scalar.all_of(*safe)
