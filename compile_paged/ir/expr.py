"""Interned scalar expressions: equal expressions are one object.

`operations` defines what they can hold. `Expr.dtype` is the narrowest type known to hold a value
exactly, so widening needs no node and `cast` always rounds or wraps.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from compile_paged.ir.operations import Op, check

INT, FLOAT, BOOL = torch.int64, torch.float32, torch.bool
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by width in bytes

_table: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_serial = itertools.count()


class Axis(StrEnum):
    """A variable's role. The value is the letter that such variables are named with."""

    BATCH = "b"
    ROW = "r"
    COLUMN = "c"
    KEY = "n"
    RANK = "j"  # a place in a top-k
    OTHER = "i"


class Expr:
    """Build these with the constructors in `algebra` and `scalar`, which simplify."""

    op: Op
    dtype: torch.dtype
    args: tuple[Expr, ...]
    attr: Any
    role: Axis  # of a var
    free: frozenset[Expr]  # the vars and slots that the value depends on
    static: bool  # known from constants and sizes alone
    order: tuple[int, int]  # sorts operands alike in every layer and every process
    memo: dict[str, Any]

    def __repr__(self) -> str:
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
    def sort(self) -> str:
        """What it is to an operation's signature."""
        if self.op == Op.BUFFER or (self.op == Op.PICK and self.args[1].op == Op.BUFFER):
            return "buffer"
        return "float" if self.is_float else "int" if self.is_int else "bool"

    @property
    def extent(self) -> Expr:
        assert self.op == Op.VAR
        return self.args[0]


def make(
    op: str,
    dtype: torch.dtype,
    args: tuple[Expr, ...] = (),
    attr: Any = None,
    role: Axis = Axis.OTHER,
) -> Expr:
    """The node as given, checked against its operation's signature, with no simplification."""
    key = (op, dtype, args, repr(attr) if op == Op.CONST else attr, role)
    with _lock:
        if (known := _table.get(key)) is not None:
            return known
        e = Expr()
        e.op, e.dtype, e.args, e.attr, e.role, e.memo = Op[op.upper()], dtype, args, attr, role, {}
        check(e.op, tuple(a.sort for a in args), e.sort)
        e.static = e.op.definition.static and all(a.static for a in args)
        if op in (Op.VAR, Op.SLOT):
            e.free = frozenset((e,))
        else:
            e.free = frozenset().union(*(a.free for a in args))
            if op == Op.REDUCE:
                e.free -= {args[0]}
        e.order = (_outline(e), next(_serial))
        _table[key] = e
        return e


def _outline(e: Expr) -> int:
    """A hash that is blind to buffer names and to static offsets, which differ between layers."""
    if e.static and e.op != Op.BUFFER:
        return 0
    if e.op in (Op.VAR, Op.SLOT):
        return zlib.crc32(str(e.attr).encode())
    parts = [a.order[0] for a in e.args if a.order[0]]
    if e.op in (Op.SUM, Op.PROD):
        return sum(parts) % 2**32
    return zlib.crc32(f"{e.op}{parts}".encode())


def const(value: bool | int | float, dtype: torch.dtype | None = None) -> Expr:
    """A float is rounded to `dtype`, but is typed float32 so that equal values are one node."""
    if dtype is None:
        dtype = BOOL if isinstance(value, bool) else INT if isinstance(value, int) else FLOAT
    if dtype == BOOL:
        return make(Op.CONST, BOOL, (), bool(value))
    if not dtype.is_floating_point:
        return make(Op.CONST, INT, (), int(value))
    return make(Op.CONST, FLOAT, (), rounded(float(value), dtype))


def rounded(value: float, dtype: torch.dtype) -> float:
    if dtype == FLOAT:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    return computed(torch.clone, (repr(value),), dtype)


@functools.cache
def computed(
    function: Callable[..., torch.Tensor], operands: tuple[str, ...], dtype: torch.dtype = FLOAT
) -> float:
    """What PyTorch makes of float32 numbers, given as text so that -0.0 and NaN can be keys."""

    def run() -> float:
        tensors = (torch.tensor(rounded(float(x), FLOAT), dtype=FLOAT) for x in operands)
        return function(*tensors).to(dtype).float().item()

    with ThreadPoolExecutor(1) as untraced:  # a new thread is outside any trace that is under way
        return untraced.submit(run).result()


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)


def size(name: Hashable, least: int | None = 0, most: int | None = None) -> Expr:
    return make(Op.SIZE, INT, (), (name, least, most))


def var(name: str | Axis, extent: Expr, role: Axis = Axis.OTHER) -> Expr:
    """The only variable of a role may be given that role in place of a name."""
    return make(Op.VAR, INT, (extent,), str(name), name if isinstance(name, Axis) else role)


def slot(name: str, dtype: torch.dtype = FLOAT) -> Expr:
    return make(Op.SLOT, dtype, (), name)


def buffer(name: Hashable, dtype: torch.dtype) -> Expr:
    return make(Op.BUFFER, dtype, (), name)


def load(source: Expr, offset: Expr, dtype: torch.dtype) -> Expr:
    return make(Op.LOAD, dtype, (source, offset))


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
            in_range = torch.finfo(narrow).max <= torch.finfo(wide).max
            return wide.itemsize > narrow.itemsize and in_range
        return wide.itemsize > narrow.itemsize and narrow.itemsize <= 2
    if narrow.is_floating_point:
        return False
    outer, inner = torch.iinfo(wide), torch.iinfo(narrow)
    return outer.min <= inner.min and inner.max <= outer.max


def exact_in(e: Expr, dtype: torch.dtype) -> bool:
    """Whether converting `e` to `dtype` loses nothing."""
    if e.op == Op.CONST:
        return e.attr != e.attr or const(e.attr, dtype).attr == e.attr
    if e.op == Op.CAST and holds(e.dtype, e.args[0].dtype):
        return exact_in(e.args[0], dtype)
    if e.op == Op.WHERE:
        return exact_in(e.args[1], dtype) and exact_in(e.args[2], dtype)
    return holds(dtype, e.dtype)


def formula(e: Expr, name: Callable[[Expr], str | None] = lambda e: None) -> str:
    """`e` as text for people. `name` may give any part a text of its own."""

    def operand(e: Expr) -> str:
        return f"({show(e)})" if e.op.definition.symbol or e.op == Op.SUM else show(e)

    def side(e: Expr, sign: int) -> list[str]:
        pairs = zip(e.args, e.attr[0], strict=True)
        parts = [(show(t) if t.op == Op.PROD else operand(t), c * sign) for t, c in pairs]
        text = [t if c == 1 else f"{c}*{t}" for t, c in parts if c > 0]
        return [*text, str(e.attr[1] * sign)] if e.attr[1] * sign > 0 else text

    def show(e: Expr) -> str:
        if given := name(e):
            return given
        dtype = str(e.dtype).removeprefix("torch.")
        if e.op == Op.CONST:
            return f"{e.attr:g}" if e.is_float else str(e.attr)
        if e.op in (Op.VAR, Op.SLOT):
            return str(e.attr)
        if e.op in (Op.SIZE, Op.BUFFER):
            own = e.attr[0] if e.op == Op.SIZE else e.attr
            return f"{e.op}{own}" if isinstance(own, int) else str(own)
        if e.op == Op.LOAD:
            view = "" if e.dtype == e.args[0].dtype else f".{dtype}"
            return f"{show(e.args[0])}{view}[{show(e.args[1])}]"
        if e.op == Op.SUM:
            return " - ".join([" + ".join(side(e, 1)) or "0", *side(e, -1)])
        if e.op in (Op.GE, Op.EQ, Op.NE) and e.args[0].op == Op.SUM and e.args[1].attr == 0:
            left, right = (" + ".join(side(e.args[0], sign)) or "0" for sign in (1, -1))
            return f"{left} {e.op.definition.symbol} {right}"
        if e.op == Op.ADD and e.args[1].op == Op.NEG:
            return f"{operand(e.args[0])} - {operand(e.args[1].args[0])}"
        if e.op.definition.symbol:
            return f" {e.op.definition.symbol} ".join(map(operand, e.args))
        if e.op == Op.INDEX:
            return f"{'wrap' if e.attr else 'check'}({show(e.args[0])}, {show(e.args[1])})"
        if e.op == Op.REDUCE:
            return f"{e.attr}({show(e.args[1])} for {show(e.args[0])} < {show(e.args[0].extent)})"
        call = {"cast": dtype, "bitcast": f"as_{dtype}", "closed": str(e.attr)}.get(e.op, e.op)
        return f"{call}({', '.join(map(show, e.args))})"

    return show(e)
