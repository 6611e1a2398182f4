"""What the specs of attention and the indexer share: the operands that producer.cuh loads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr, depends, slot
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Dot, Tiled, dot_slot
from compile_paged.lowering.cuda.operands import Lines, Operand
from compile_paged.lowering.cuda.source import Planned
from compile_paged.lowering.cuda.tuning import Unfit
from compile_paged.lowering.cuda.units import Units

PRODUCT = slot("product")


def dots(step: Tiled) -> list[Dot]:
    """In an order in which they lie end to end in a tile, as one product."""
    size = step.operands.itemsize
    extents = [dot.axis.extent for dot in step.dots]
    if not extents or any(n.op != Op.CONST or n.attr * size % 32 or not n.attr for n in extents):
        raise Unfit(f"it takes head sizes that are multiples of {32 // size}")
    if sum(n.attr * size % 128 > 0 for n in extents) > 1:
        raise Unfit(f"all its products but one must be a multiple of {128 // size} wide")
    return sorted(step.dots, key=lambda dot: dot.axis.extent.attr * size % 128 > 0)


def one_product(dots: tuple[Dot, ...], score: Expr) -> Expr:
    """`score` as a function of PRODUCT, the sum of all the dots."""
    slots = {dot_slot(i) for i in range(len(dots))}

    def addends(e: Expr) -> list[Expr]:
        return [x for arg in e.args for x in addends(arg)] if e.op == Op.ADD else [e]

    def is_total(e: Expr) -> bool:
        return len(parts := addends(e)) == len(slots) and set(parts) == slots

    score = scalar.transform(lambda e: PRODUCT if is_total(e) else None)(score)
    if depends(score, slots):
        raise Unfit("it takes several products only where they are added")
    return score


@contextmanager
def spec(
    units: Units,
    query_lines: int,
    queries: Sequence[tuple[Operand, Lines]],
    keys: Sequence[Operand],
    values: Sequence[Operand],
) -> Iterator[None]:
    """Prints the operands, and opens the `Spec`."""
    code, lines = units.code, units.key_lines()
    units.declare()
    sides = {"Queries": queries, "Keys": [(k, lines) for k in keys]}
    sides["Values"] = [(v, lines) for v in values]
    for side, operands in sides.items():
        for i, (operand, own) in enumerate(operands):
            operand.define(f"{side}{i}", own)
    with code.struct("Spec"):
        for side, operands in sides.items():
            shape = f"{query_lines}, false" if side == "Queries" else "KEYS, true"
            names = "".join(f", {side}{i}" for i in range(len(operands)))
            code.line(f"using {side} = Loader<{shape}{names}>;")
        steps = sum(k.bytes for k in keys) // 32
        code.constants("static constexpr", QUERY_LINES=query_lines, STEPS=steps)
        units.define()
        yield


def schedule(units: Units, features: int = 0, partial: int = 0) -> Planned:
    counts = scalar.count(units.unlike), scalar.count(units.alike), units.tokens, units.group
    return Planned(counts, units.by_row, units.shares, features, partial)
