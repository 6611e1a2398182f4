"""Specs: what a fused op computes, with no word of how it was spelled or where it runs.

Extents are static expressions. An `index` node that is out of range is an error only at a point
that is used (valid, and for a key, live); no memory may be touched through it either way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import INT, TRUE, Expr, slot

KINDS = ("attention", "indexer", "cache_write", "block_copy", "cache_gather", "mla_expand")
"""What matches are reported as. Each is an op of its own name, unless it writes in place."""

PEAK, MIXED = slot("m"), slot("o")
HEAD_SUM, LOGIT, COLUMN = slot("heads"), slot("logit"), slot("column", INT)
RUN_VALUE = slot("request", INT)


def dot_slot(i: int) -> Expr:
    return slot(f"dot{i}")


def sum_slot(i: int) -> Expr:
    return slot(f"l{i}")


@dataclass(frozen=True)
class Store:
    """`buffer[address] = value` for every point of `columns`, in elements of `dtype`."""

    buffer: Expr
    dtype: torch.dtype
    address: Expr
    value: Expr
    columns: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Dot:
    """The sum over `axis` of `q * k`. `q` is free of the key, and `k` of the rows."""

    axis: Expr
    q: Expr
    k: Expr


@dataclass(frozen=True)
class Runs:
    """A packed batch: keys see the row var `token` only through `value`, as `RUN_VALUE`.

    `value` depends on `token` alone. Neighbouring tokens of equal value can share a tile.
    """

    token: Expr
    value: Expr


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """Rows of queries against keys that they share.

    For each point of `batch` and `rows` where `valid` holds, a key is live if `lo <= key < hi`
    and `live` holds. Nothing else may be evaluated, or stored, for a point that is not valid.
    `lo` and `hi` are free of the key and lie in [0, key.extent]; `lo > hi` is an empty range.
    What is loaded for a key that is live for no row of a tile must not reach a result.
    """

    batch: tuple[Expr, ...] = ()
    rows: tuple[Expr, ...] = ()  # those that the bounds depend on come first
    key: Expr
    dots: tuple[Dot, ...]
    operands: torch.dtype  # each q and k may be converted to this for its product
    lo: Expr
    hi: Expr
    live: Expr = TRUE
    valid: Expr = TRUE
    runs: Runs | None = None
    outputs: tuple[Store, ...]


@dataclass(frozen=True, kw_only=True)
class Attention(Tiled):
    """With `s = score` (a function of the `dot_slot`s) over the live keys:

        PEAK        = max s, ignoring NaN; -inf if no key is live
        p           = exp(s - PEAK), or 0 where s is -inf
        sum_slot(i) = sum p * sums[i]
        MIXED       = sum p * weight * value, for each point of `feature`

    `outputs` are functions of those slots. One that reads MIXED has `feature` as its only column;
    the others have none. `value` is free of the rows. When `value` is a dot's `k` and `feature` its
    axis (MLA), one load serves both.
    """

    score: Expr
    sums: tuple[Expr, ...]
    weight: Expr
    feature: Expr | None  # None, with `value`, when only the statistics are wanted
    value: Expr | None
    probabilities: torch.dtype  # `p * weight` may be rounded to this: `operands` or float32


@dataclass(frozen=True, kw_only=True)
class Indexer(Tiled):
    """HEAD_SUM pools `term`, a function of the `dot_slot`s, over `head`. In a maximum NaN wins.

    A live key scores `logit`, a function of HEAD_SUM, and any other scores `fill`. With a `rank`,
    `outputs` have it as their column and list the `rank.extent` best keys in any order, by LOGIT
    and COLUMN; NaN is best. Without one, their column is `key` and they read LOGIT alone.
    """

    head: Expr
    term: Expr
    logit: Expr
    fill: Expr  # a constant
    rank: Expr | None
    pool: Literal["sum", "max"] = "sum"


@dataclass(frozen=True, kw_only=True)
class Matmul(Tiled):
    """A batched matrix product, whose columns are the keys. All are live, and there is one dot.

    `outputs` have `key` as their column, and are functions of `dot_slot(0)`.
    """


@dataclass(frozen=True)
class Nest:
    """Stores that share their rows. Each is made at every row where `valid` holds.

    Values and reductions are bit-exact: IEEE division, no fused multiply-add. Nothing else may be
    evaluated for a row that is not valid. A `reduce` depends on the rows alone.

    Points are independent, except along `coupled`, a subset of the rows: those may touch the same
    elements, but only within one column of one store. `sequence`, one of them, takes effect in
    order. With `reads_first`, the other coupled rows all read before any of them writes.
    """

    rows: tuple[Expr, ...]
    stores: tuple[Store, ...]
    valid: Expr = TRUE
    coupled: tuple[Expr, ...] = ()
    sequence: Expr | None = None
    reads_first: bool = False


@dataclass(frozen=True)
class Scatter:
    """Indexed stores in one launch. No nest touches what another writes."""

    nests: tuple[Nest, ...]


@dataclass(frozen=True)
class Product:
    """A store whose value reads `dot_slot(0)`: the sum over the axis of the row times `weight`."""

    weight: Expr  # a function of the axis and the store's columns
    store: Store


@dataclass(frozen=True)
class Expand:
    """Gathered rows, projected and packed. `copies` hold the parts that are not projected."""

    rows: tuple[Expr, ...]
    axis: Expr
    row: Expr
    operands: torch.dtype  # `row` and each weight may be converted to this
    products: tuple[Product, ...]
    copies: tuple[Store, ...]


Step = Attention | Indexer | Matmul | Scatter | Expand


@dataclass(frozen=True)
class Array:
    """A dense tensor that the op allocates."""

    dtype: torch.dtype
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Program:
    """One fused op. Buffer slots count its tensor arguments, then `outputs`, then `scratch`.

    The steps' size slots index `sizes`. Those, and the arrays' shapes, are functions of the op's
    integer arguments, so that layers which differ only in an offset have equal steps.
    """

    steps: tuple[Step, ...]
    sizes: tuple[Expr, ...] = ()
    outputs: tuple[Array, ...] = ()
    scratch: tuple[Array, ...] = ()
    # The slot of each tensor that the next compiler computes, and the strides that steps assume.
    computed: tuple[tuple[int, tuple[Expr, ...]], ...] = ()
    updated: tuple[int, ...] = ()  # the slots of those that it changes in place
    targets: tuple[str, ...] = ()  # one for each step, once lowered
    workspace: int = 256 << 20  # bytes that an indexer may hold at a time
    strict: bool = False  # whether a kernel that fails is an error, or falls to the next target


T = TypeVar("T")


def parts(spec: Any, kind: type[T]) -> Iterator[T]:
    """The outermost parts of this type in any spec, or tuple of specs, in field order."""
    if isinstance(spec, kind):
        yield spec
    elif isinstance(spec, tuple) or dataclasses.is_dataclass(spec):
        for item in spec if isinstance(spec, tuple) else vars(spec).values():
            yield from parts(item, kind)


def expressions(spec: Any) -> Iterator[Expr]:
    return parts(spec, Expr)


def map_expressions(spec: T, f: Callable[[Expr], Expr]) -> T:
    def visit(x: Any) -> Any:
        if isinstance(x, Expr):
            return f(x)
        if isinstance(x, tuple):
            return tuple(map(visit, x))
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            return type(x)(**{k.name: visit(getattr(x, k.name)) for k in dataclasses.fields(x)})
        return x

    return visit(spec)  # type: ignore[no-any-return]


def substituted(spec: T, values: Mapping[Expr, Expr]) -> T:
    return map_expressions(spec, scalar.transform(values.get))
