"""Specs that differ only in buffers, offsets and row counts, as one spec with parameters."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, ONE, ZERO, Axis, Expr, const, make, var
from compile_paged.ir.operations import Op

T = TypeVar("T")


def _is_ragged(v: Expr) -> bool:
    """Rows, keys and ranks may differ in number. Heads, features and columns may not."""
    return v.role in (Axis.ROW, Axis.KEY, Axis.RANK)


def _linear(e: Expr) -> tuple[dict[tuple[Expr, ...], Expr], Expr]:
    """An integer as static multiples of varying terms, plus a static rest."""
    groups = algebra.strides(e)
    rest = groups.pop(ONE, ZERO)
    return {m: weight for term, weight in groups.items() for m in algebra.terms(term)}, rest


def _outline(e: Expr) -> Expr:
    if "outline" not in e.memo:
        if e.sort == "int":
            groups = _linear(e)[0]
            atoms = tuple(_atom_outline(a) for term in groups for a in term)
            shape = tuple((len(term), weight is ONE) for term, weight in groups.items())
            e.memo["outline"] = make(Op.OUTLINE, INT, atoms, shape)
        else:
            e.memo["outline"] = _atom_outline(e)
    return e.memo["outline"]  # type: ignore[no-any-return]


def _atom_outline(e: Expr) -> Expr:
    if e.op == Op.BUFFER and not isinstance(e.attr, int):
        return make(Op.OUTLINE, e.dtype, (), "buffer")
    if e.op == Op.CONST or (e.op == Op.VAR and not _is_ragged(e)):
        return e
    args = tuple(map(_outline, e.args))
    if e.op in (Op.DIV, Op.MOD):
        args = (args[0], e.args[1])
    return make(Op.OUTLINE, e.dtype, args, (e.op, e.attr))


def outline(spec: Any) -> Hashable:
    """Equal for specs that `unify` can join."""
    if isinstance(spec, Expr):
        return _outline(spec)
    if isinstance(spec, tuple):
        return tuple(map(outline, spec))
    if dataclasses.is_dataclass(spec):
        return type(spec).__name__, *map(outline, vars(spec).values())
    return spec  # type: ignore[no-any-return]


def unify(
    specs: Sequence[T],
    choose: Callable[[Sequence[Expr]], Expr],
    extent: Callable[[Sequence[Expr]], Expr],
) -> T:
    """Join specs of equal outline.

    `choose` stands in for buffers or static integers that differ, and `extent` gives the extent
    for variables that differ.
    """
    atoms: dict[tuple[Expr, ...], Expr] = {}

    def number(options: Sequence[Expr]) -> Expr:
        if len(set(options)) == 1:
            return options[0]
        # A common factor stays in sight, since kernels vectorise by alignment.
        factor = const(math.gcd(*(c for x in options for c in algebra.terms(x).values())))
        reduced = tuple(algebra.split(x, factor)[0] for x in options)
        if reduced not in atoms:
            atoms[reduced] = choose(reduced)
        return algebra.mul(factor, atoms[reduced])

    def atom(options: tuple[Expr, ...]) -> Expr:
        first = options[0]
        if options not in atoms:
            if first.op == Op.BUFFER:
                atoms[options] = first if len(set(options)) == 1 else choose(options)
            elif first.op == Op.VAR:
                atoms[options] = (
                    first
                    if len(set(options)) == 1
                    else var(first.attr, extent(options), first.role)
                )
            else:
                args = zip(*(x.args for x in options), strict=True)
                atoms[options] = scalar.rebuild(first, [join(column) for column in args])
        return atoms[options]

    def join(options: Sequence[Any]) -> Any:
        first = options[0]
        if isinstance(first, Expr) and first.sort == "int":
            groups, rests = zip(*map(_linear, options), strict=True)
            parts = []
            for column in zip(*(g.items() for g in groups), strict=True):
                factors = zip(*(term for term, _ in column), strict=True)
                parts.append(algebra.mul(number([w for _, w in column]), *map(atom, factors)))
            return algebra.add(*parts, number(rests))
        if isinstance(first, Expr):
            return atom(tuple(options))
        if isinstance(first, tuple):
            return tuple(map(join, zip(*options, strict=True)))
        if dataclasses.is_dataclass(first) and not isinstance(first, type):
            return type(first)(**{k: join([getattr(x, k) for x in options]) for k in vars(first)})
        return first

    return join(specs)  # type: ignore[no-any-return]
