"""A tensor's bytes, seen as elements of another type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BITS, BOOL, ZERO, Expr, const, load
from compile_paged.ir.operations import Op
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.sizes import Sizes

Index = tuple[Expr, ...]


def reinterpreted(
    sizes: Sizes, read: Callable[[Index], Expr], old: torch.dtype, new: torch.dtype, index: Index
) -> Expr:
    """An element of `x.view(new)`, where `read` gives those of x, which are of type `old`."""
    if BOOL in (old, new):
        raise Decline("booleans are viewed as numbers", advice="convert them with `to`")
    if old.itemsize == new.itemsize:
        return scalar.bitcast(read(index), old, new)
    if old.itemsize > new.itemsize:
        ratio = old.itemsize // new.itemsize
        element, part = algebra.divide(index[-1], ratio)
        whole = read((*index[:-1], element))
        if whole.op == Op.LOAD and whole.dtype == old:
            return load(whole.args[0], algebra.add(algebra.mul(whole.args[1], ratio), part), new)
        word = scalar.bitcast(whole, old, BITS[old.itemsize])
        return _from_bits(scalar.bitwise(Op.SHR, word, algebra.mul(part, 8 * new.itemsize)), new)
    ratio = new.itemsize // old.itemsize
    start = algebra.mul(index[-1], ratio)
    parts = [read((*index[:-1], algebra.add(start, i))) for i in range(ratio)]
    if wide := _one_load(sizes, parts, old, new):
        return wide
    word = ZERO
    for i, part in enumerate(parts):
        bits = algebra.mod(scalar.bitcast(part, old, BITS[old.itemsize]), 256**old.itemsize)
        word = scalar.bitwise(
            Op.BITOR, word, scalar.bitwise(Op.SHL, bits, const(8 * i * old.itemsize))
        )
    return _from_bits(word, new)


def _from_bits(word: Expr, dtype: torch.dtype) -> Expr:
    return scalar.bitcast(scalar.cast(word, BITS[dtype.itemsize]), BITS[dtype.itemsize], dtype)


def _one_load(
    sizes: Sizes, parts: Sequence[Expr], old: torch.dtype, new: torch.dtype
) -> Expr | None:
    """Neighbouring narrow loads are one wide load."""
    if parts[0].op != Op.LOAD:
        return None
    source, offset = parts[0].args
    if any(part is not load(source, algebra.add(offset, i), old) for i, part in enumerate(parts)):
        return None
    base = nodes.value(source.attr.base)
    start = algebra.mul(sizes.of(base.storage_offset()), base.itemsize)
    is_aligned = algebra.quotient(start, const(new.itemsize))
    if is_aligned and (wide := algebra.quotient(offset, const(len(parts)))):
        return load(source, wide, new)
    sizes.prefer_constant(start, *algebra.strides(offset).values())
    return None
