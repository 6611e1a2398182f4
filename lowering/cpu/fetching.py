"""Prefetches for a loop over the rows of a scatter, whose addresses the hardware cannot foresee."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ZERO, Expr, depends, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store
from compile_paged.lowering.cpu import columns
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx.printer import outermost

_STEP_BYTES = 1088  # a step is the rows that move about this much: 1 KiB, and its scales
_LEAD, _BURST = 3, 16  # in steps


def reads(store: Store) -> list[Store]:
    """The stretches that a store's value is made from."""
    loads = outermost([store.value], lambda e: e.op in (Op.LOAD, Op.REDUCE))
    along = (x for x in loads if x.op == Op.LOAD and depends(x, store.columns))
    return [Store(x.args[0], x.dtype, x.args[1], x, store.columns) for x in along]


def ahead(
    code: Code, rows: Sequence[Expr], row: str, end: str, valid: Expr, touched: Sequence[Store]
) -> None:
    """Fetches for the rows after `row`.

    Addresses that come from a table are first visited in bursts, so that the processor looks up
    their pages side by side.
    """
    if not (scattered := [store for store in touched if find(Op.LOAD, store.address)]):
        return
    size = algebra.maximum(algebra.add(*map(_bytes, scattered)), 64)
    step = code.value(algebra.maximum(algebra.div(_STEP_BYTES, size), 1))

    @contextmanager
    def later(steps: str) -> Iterator[None]:
        other = code.let("i64", f"{row} + ({steps}) * {step}")
        with code.block(f"if ({other} < {end})"):
            code.unflatten(rows, other)
            with code.when(valid):
                yield

    with (
        code.block(f"if (u64({row}) % ({_BURST} * {step}) == 0)"),
        code.count("0", str(_BURST)) as i,
        later(f"{i} + {_BURST // 2}"),
    ):
        for store in scattered:
            _fetch(code, store, whole=False)
    with later(f"{code.value(size)} > {2 * _STEP_BYTES} ? 1 : {_LEAD}"):
        for store in touched:
            _fetch(code, store, whole=True)


def _bytes(store: Store) -> Expr:
    return algebra.mul(scalar.count(store.columns), store.dtype.itemsize)


def _fetch(code: Code, store: Store, *, whole: bool) -> None:
    def corner(point: dict[Expr, Expr]) -> str:
        buffer, address = columns.replace((store.buffer, store.address), point)
        return code.element(buffer, store.dtype, address)

    with code.when(columns.filled(store.columns)):
        first = corner(dict.fromkeys(store.columns, ZERO))
        last = corner({v: algebra.sub(v.extent, 1) for v in store.columns}) if whole else first
        code.line(f"fetch_between(&{first}, &{last}, {code.value(_bytes(store))});")
