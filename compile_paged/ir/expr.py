"""Interned scalar expressions: equal expressions are one object.

Values are computed in one of three types: int64, float32 or bool. `Expr.dtype` is the narrowest
type known to hold a value exactly, so widening needs no node and `cast` always rounds or wraps.
Evaluation is strict: both arms of a `where` may be evaluated, and both are safe to evaluate.

| op | args | attr | meaning |
|---|---|---|---|
| const | | value | |
| size | | (name, least, most) | an integer argument of the call; in a spec, `name` is its slot |
| var | extent | name | an index in [0, extent) |
| slot | | name | a value that the kernel supplies, such as a dot product |
| buffer | | name | a tensor argument; in a spec, `name` is its slot |
| load | buffer, offset | | `offset` counts elements of the load's dtype from the data pointer |
| pick | member, *options | | `options[member]`; options are all buffers or all static integers |
| index | value, size | wraps | `value` (plus `size` if negative and `wraps`), checked for range |
| sum | *terms | (coefficients, constant) | integer polynomial |
| prod | *factors | | integer product |
| div, mod | value, divisor | | rounded towards minus infinity; the divisor is positive |
| bitand, bitor, bitxor, shl, shr | a, b | | integer |
| add, mul, truediv, pow | a, b | | float |
| min, max | a, b | | integer or float; NaN wins |
| neg, abs, exp, exp2, log, log2, tanh, sqrt, floor, ceil, round, trunc | a | | float |
| lt, le, ge, eq, ne | a, b | | both integer or both float |
| and, or | *conditions | | |
| not | a | | |
| where | condition, a, b | | |
| cast | a | | convert as `Tensor.to` does |
| bitcast | a | source dtype | reinterpret the bits, at equal width |
| reduce | var, body | "max" or "min" | over a non-empty `var`; NaN wins |
"""

from __future__ import annotations

import itertools
import threading
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

INT, FLOAT, BOOL = torch.int64, torch.float32, torch.bool

_table: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_serial = itertools.count()
_DYNAMIC = {"var", "slot", "load", "pick", "index", "reduce", "closed"}


class Expr:
    """Build these with the constructors in `algebra` and `scalar`, which simplify."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "free", "memo", "op", "order", "static")
    op: str
    dtype: torch.dtype
    args: tuple[Expr, ...]
    attr: Any
    free: frozenset[Expr]  # the vars and slots that the value depends on
    static: bool  # known from constants and sizes alone
    order: tuple[int, int]  # sorts operands alike in every layer and every process
    memo: dict[str, Any]

    def __repr__(self) -> str:
        from compile_paged.ir.formula import formula

        return formula(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Expr:
        return self

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_int(self) -> bool:
        return not self.dtype.is_floating_point and self.dtype != BOOL

    @property
    def extent(self) -> Expr:
        assert self.op == "var"
        return self.args[0]


def make(op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    """The node as given, with no simplification."""
    key = (op, dtype, args, repr(attr) if op == "const" else attr)
    with _lock:
        if (known := _table.get(key)) is not None:
            return known
        e = _table[key] = Expr()
        e.op, e.dtype, e.args, e.attr, e.memo = op, dtype, args, attr, {}
        e.static = op not in _DYNAMIC and all(a.static for a in args)
        if op in ("var", "slot"):
            e.free = frozenset((e,))
        else:
            e.free = frozenset().union(*(a.free for a in args))
            if op == "reduce":
                e.free -= {args[0]}
        e.order = (_outline(e), next(_serial))
        return e


def _outline(e: Expr) -> int:
    """A hash that is blind to buffer names and to static offsets, which differ between layers."""
    if e.static and e.op != "buffer":
        return 0
    if e.op in ("var", "slot"):
        return zlib.crc32(str(e.attr).encode())
    parts = [a.order[0] for a in e.args if a.order[0]]
    if e.op in ("sum", "prod"):
        return sum(parts) % 2**32
    return zlib.crc32(f"{e.op}{parts}".encode())


def const(value: bool | int | float, dtype: torch.dtype | None = None) -> Expr:
    """A float is rounded to `dtype`, but is typed float32 so that equal values are one node."""
    if dtype is None:
        dtype = BOOL if isinstance(value, bool) else INT if isinstance(value, int) else FLOAT
    if dtype == BOOL:
        return make("const", BOOL, (), bool(value))
    if not dtype.is_floating_point:
        return make("const", INT, (), int(value))
    return make("const", FLOAT, (), rounded(float(value), dtype))


def rounded(value: float, dtype: torch.dtype) -> float:
    key = (repr(value), dtype)
    if key not in _roundings:
        with (
            torch._subclasses.fake_tensor.unset_fake_temporarily(),
            torch.utils._python_dispatch._disable_current_modes(),
        ):
            exact = torch.tensor(value, dtype=torch.float64, device="cpu")
            _roundings[key] = exact.float().to(dtype).float().item()
    return _roundings[key]


_roundings: dict[tuple[str, torch.dtype], float] = {}

ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)


def size(name: Hashable, least: int | None = 0, most: int | None = None) -> Expr:
    return make("size", INT, (), (name, least, most))


def var(name: str, extent: Expr) -> Expr:
    return make("var", INT, (extent,), name)


def slot(name: str, dtype: torch.dtype = FLOAT) -> Expr:
    return make("slot", dtype, (), name)


def buffer(name: Hashable, dtype: torch.dtype) -> Expr:
    return make("buffer", dtype, (), name)


def load(source: Expr, offset: Expr, dtype: torch.dtype) -> Expr:
    return make("load", dtype, (source, offset))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        e, expanded = stack.pop()
        if expanded:
            yield e
        elif e not in seen:
            seen.add(e)
            stack.append((e, True))
            stack.extend((a, False) for a in reversed(e.args))


def find(op: str, *roots: Expr) -> list[Expr]:
    return [e for e in walk(*roots) if e.op == op]


def depends(e: Expr, variables: Iterable[Expr]) -> bool:
    return not e.free.isdisjoint(variables)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide == narrow or narrow == BOOL:
        return True
    if wide == BOOL:
        return False
    if wide.is_floating_point:
        if narrow.is_floating_point:
            return wide.itemsize > narrow.itemsize
        return wide.itemsize > narrow.itemsize and narrow.itemsize <= 2
    if narrow.is_floating_point:
        return False
    outer, inner = torch.iinfo(wide), torch.iinfo(narrow)
    return outer.min <= inner.min and inner.max <= outer.max


def exact_in(e: Expr, dtype: torch.dtype) -> bool:
    """Whether converting `e` to `dtype` loses nothing."""
    if e.op == "const":
        return e.attr != e.attr or const(e.attr, dtype).attr == e.attr
    if e.op == "cast" and holds(e.dtype, e.args[0].dtype):
        return exact_in(e.args[0], dtype)
    if e.op == "where":
        return exact_in(e.args[1], dtype) and exact_in(e.args[2], dtype)
    return holds(dtype, e.dtype)
