"""Indexers over contexts of different lengths, widened to the longest so that they share a launch.

An attention just stops at each length, but an indexer's results are as wide as its context. So it
writes to a padded scratch, and a second step moves what is real to each request's own tensors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, INT, ONE, TRUE, ZERO, Axis, Expr, buffer, const, load, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import COLUMN, LOGIT, Array, Indexer, Nest, Store, substituted
from compile_paged.passes.fusion import Scratch

LEAST = const(torch.finfo(FLOAT).min)  # real keys score at least this, to rank above the padding


def cap(step: Indexer) -> Expr | None:
    """K, for a top-k of min(K, length). None if it lists every key, or if there is no top-k."""
    if step.rank is None or step.rank.extent is step.key.extent:
        return None
    count, length = step.rank.extent, step.key.extent
    options = count.args if count.op == Op.MIN else ()
    return next((k for k in options if algebra.minimum(k, length) is count), count)


def widened(steps: Sequence[Indexer], width: Expr, owner: object) -> list[tuple[Indexer, Nest]]:
    """`width` is at least every step's length. The steps have one `cap`."""
    most = cap(steps[0]) or width
    column = var(Axis.RANK if steps[0].rank else Axis.KEY, algebra.minimum(most, width))
    counts = [algebra.mul(scalar.count((*s.batch, *s.rows)), column.extent) for s in steps]
    logits, columns = (
        buffer(Scratch(label, owner, Array(dtype, (algebra.add(*counts),), (ONE,))), dtype)
        for label, dtype in (("logits", FLOAT), ("columns", INT))
    )
    found = []
    for i, step in enumerate(steps):
        axes, length = (*step.batch, *step.rows, column), step.key.extent
        address = algebra.add(*counts[:i], algebra.flatten(axes, [v.extent for v in axes]))
        outputs = [Store(logits, FLOAT, address, LOGIT, (column,))]
        logit = load(logits, address, FLOAT)
        if step.rank is None:
            key = column
            taken = {step.key: key, LOGIT: logit}
        else:
            outputs.append(Store(columns, INT, address, COLUMN, (column,)))
            key = load(columns, address, INT)
            place = scalar.where(scalar.compare(Op.LE, length, most), key, column)
            if step.fill is scalar.NEG_INF:
                logit = scalar.where(scalar.compare(Op.LE, logit, LEAST), step.fill, logit)
            place = algebra.index(place, step.rank.extent, wraps=False)
            taken, step = {step.rank: place, LOGIT: logit, COLUMN: key}, _ranked_first(step)
        stores = tuple(dataclasses.replace(s, columns=()) for s in step.outputs)
        stores = substituted(stores, taken)
        step = substituted(step, {step.key: var(Axis.KEY, width)})
        step = dataclasses.replace(step, rank=step.rank and column, outputs=tuple(outputs))
        found.append((step, Nest(axes, stores, scalar.compare(Op.LT, key, length))))
    return found


def _ranked_first(step: Indexer) -> Indexer:
    """Keys that the user masked are scored too, since they may be chosen and padding may not."""
    inside = scalar.compare(Op.GE, step.key, step.lo), scalar.compare(Op.LT, step.key, step.hi)
    logit = scalar.where(scalar.all_of(*inside, step.live), step.logit, step.fill)
    return dataclasses.replace(
        step,
        lo=ZERO,
        hi=step.key.extent,
        live=TRUE,
        logit=scalar.floating(Op.MAX, logit, LEAST),
        fill=scalar.NEG_INF,
    )
