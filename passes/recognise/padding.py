"""Writes that skip padding tokens with no shape that depends on data."""

from __future__ import annotations

import dataclasses

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, TRUE, Expr, find, load, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store, substituted


def as_mask(axes: list[Expr], store: Store, valid: Expr) -> tuple[list[Expr], Store, Expr]:
    """`write(where(real(r), r, a))` for every row r is `write(r)` for the real rows.

    Here `write(i)` stores row i if it is real, and else puts back what is there. A padding row
    therefore repeats the write of row a, or changes nothing.
    """
    for choice in find(Op.WHERE, store.address) if valid is TRUE else ():
        real, row, other = choice.args
        if row not in axes or real.free != {row} or other.free:
            continue
        checks = (e.args for e in find(Op.INDEX, store.address))
        if not algebra.within(other, row.extent) and (choice, row.extent) not in checks:
            continue  # row a may be none of these rows
        rest = substituted(store, {choice: var("source", row.extent)})
        if row in rest.address.free | rest.value.free:
            continue
        own = substituted(store, {choice: row})
        if scalar.substitute(own.value, {real: FALSE}) is _contents(own, real):
            value = scalar.substitute(own.value, {real: TRUE})
            return axes, dataclasses.replace(own, value=value), real
    return axes, store, valid


def _contents(store: Store, real: Expr) -> Expr:
    """What is at the address of a row that is not real."""
    return load(store.buffer, scalar.substitute(store.address, {real: FALSE}), store.dtype)
