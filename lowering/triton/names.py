"""What to call a step's buffers, for readers of its kernels."""

from __future__ import annotations

from collections.abc import Iterator

from compile_paged.ir.expr import Expr, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Expand, Scatter, Step, Store, Tiled, expressions


def stores(step: Step) -> list[Store]:
    if isinstance(step, Scatter):
        return [store for nest in step.nests for store in nest.stores]
    if isinstance(step, Expand):
        return [*(product.store for product in step.products), *step.copies]
    return list(step.outputs)


def buffer_names(step: Step) -> dict[int, str]:
    """By slot. A buffer with several uses is named for the first."""
    names: dict[int, str] = {}
    for name, roots in _uses(step):
        for e in find(Op.BUFFER, *roots):
            names.setdefault(e.attr, name)
    return names


def _uses(step: Step) -> Iterator[tuple[str, list[Expr]]]:
    yield "cache" if isinstance(step, Scatter) else "out", [s.buffer for s in stores(step)]
    if isinstance(step, Tiled):
        yield "bounds", [step.lo, step.hi]
    reads = [e.args[1] for e in find(Op.LOAD, *expressions(step))]
    yield "table", [*reads, *(store.address for store in stores(step))]
    if isinstance(step, Tiled):
        yield "q", [dot.q for dot in step.dots]
        yield "k", [dot.k for dot in step.dots]
        yield "live", [step.live]
    if isinstance(step, Attention) and step.value:
        yield "v", [step.value]
