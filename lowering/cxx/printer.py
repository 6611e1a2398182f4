"""Expressions as scalar C++ statements. A target adds its loops, arguments and faults."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr, find
from compile_paged.ir.operations import Op
from compile_paged.lowering.cxx import formats
from compile_paged.lowering.cxx.formats import STORED

_INFIX = {
    **{"add": "+", "mul": "*", "truediv": "/", "prod": "*", "and": "&", "or": "|"},
    **{"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="},
    **{"bitand": "&", "bitor": "|", "bitxor": "^"},
}
_LIBM = {op: op for op in ("pow", "exp", "exp2", "log", "log2", "tanh", "sqrt", "erf")}
_LIBM |= {op: op for op in ("log1p", "expm1")}
_LIBM |= {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "abs": "fabs", "round": "rint"}
_CALLS = {"neg": "-", "not": "!", "shl": "shift_left", "shr": "shift_right"}
_ORDER = {"min": ("least", "nan_min"), "max": ("most", "nan_max")}


def outermost(roots: Iterable[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest subexpressions that are `wanted`."""
    found, seen, stack = [], set(), list(roots)[::-1]
    while stack:
        if (e := stack.pop()) not in seen:
            seen.add(e)
            if wanted(e):
                found.append(e)
            else:
                stack += e.args[:1] if e.op == Op.PICK else e.args[::-1]
    return found


class Printer(ABC):
    """One source file. A value is computed where it is first asked for, and once in a scope.

    No name in a spec reaches the source, so specs that differ only in names share a build.
    `libm` spells a function of the maths library, and `faster` replaces some by operation.
    """

    def __init__(self, headers: Iterable[str], libm: str, faster: dict[str, str]) -> None:
        self._calls = _CALLS | {op: libm.format(name) for op, name in _LIBM.items()} | faster
        self._lines = [f'#include "{header}"' for header in headers]
        self._known: ChainMap[Expr, str] = ChainMap()
        self._serial = itertools.count()

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("  " * (len(self._known.maps) - 1) + text)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serial)}"

    def let(self, kind: str, text: str) -> str:
        name = self.name("x")
        self.line(f"const {kind} {name} = {text};")
        return name

    def array(self, kind: str, entries: Iterable[str]) -> str:
        if not (text := ", ".join(entries)):
            return "nullptr"
        name = self.name("array")
        self.line(f"const {kind} {name}[] = {{{text}}};")
        return name

    def bind(self, e: Expr, text: str) -> None:
        self._known[e] = self.let(self.kind(e), text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """A part of the condition that holds a checked index is reached only if the rest hold."""
        parts = scalar.conjuncts(condition)
        checked = sorted(
            (c for c in parts if find(Op.INDEX, c)), key=lambda c: len(find(Op.INDEX, c))
        )
        with ExitStack() as stack:
            for part in (scalar.all_of(*(c for c in parts if c not in checked)), *checked):
                if scalar.conjuncts(part):
                    stack.enter_context(self.block(f"if ({self.value(part)})"))
            yield

    def hoist(self, *roots: Expr) -> None:
        """Computes now whatever depends only on what is already bound."""
        for e in outermost(roots, lambda e: e in self._known or self.bound(e.free)):
            self.value(e)

    def bound(self, expressions: Iterable[Expr]) -> bool:
        return all(e in self._known for e in expressions)

    def element(self, buffer: Expr, dtype: torch.dtype, address: Expr) -> str:
        return f"(({STORED[dtype]}*){self.value(buffer)})[{self.value(address)}]"

    # Values

    def kind(self, e: Expr) -> str:
        """The C++ type that holds `e`. A buffer is its address."""
        return "i64" if e.sort == "buffer" else formats.computed(e.dtype)

    def stored(self, e: Expr, dtype: torch.dtype) -> str:
        """`e` as it lies in memory. What is only moved keeps its bits, NaN payloads included."""
        if e.dtype == dtype and e.op == Op.LOAD:
            return self.let(STORED[dtype], self.element(e.args[0], dtype, e.args[1]))
        if e.dtype == dtype and e.op == Op.BITCAST:
            return formats.reinterpret(self.stored(e.args[0], e.attr), e.attr, dtype)
        if e.op == Op.WHERE:
            yes, no = (self.stored(arm, dtype) for arm in e.args[1:])
            return self.let(STORED[dtype], f"{self.value(e.args[0])} ? {yes} : {no}")
        source = e.args[0] if e.dtype == dtype and e.op == Op.CAST else e
        return self.let(STORED[dtype], formats.encode(self.value(source), source.dtype, dtype))

    def value(self, e: Expr) -> str:
        if e.op == Op.CONST:
            return formats.literal(e.attr)
        if e not in self._known:
            self._known[e] = self.let(self.kind(e), self._compute(e))
        return self._known[e]

    def _operands(self, e: Expr) -> list[str]:
        return [self.value(a) for a in e.args]

    def _compute(self, e: Expr) -> str:
        op = e.op
        if op in (Op.BUFFER, Op.SIZE):
            return self._argument(e)
        if op in (Op.LOAD, Op.CAST, Op.BITCAST):
            return formats.decode(self.stored(e, e.dtype), e.dtype)
        if op in (Op.VAR, Op.SLOT):
            raise ValueError(f"{e} is used where it has no value")
        if op == Op.PICK:
            return self._pick(e.args[0], e.args[1:])
        if op == Op.REDUCE:
            return self._reduce(e)
        args = self._operands(e)
        if op == Op.SUM:
            terms = zip(args, e.attr[0], strict=True)
            parts = [a if c == 1 else f"{formats.literal(c)} * {a}" for a, c in terms]
            return " + ".join([*parts, formats.literal(e.attr[1])] if e.attr[1] else parts)
        if op in (Op.DIV, Op.MOD):
            return _divide(e, *args)
        if op == Op.INDEX:
            return self._index(*args, wraps=e.attr)
        if op == Op.WHERE:
            return "{} ? {} : {}".format(*args)
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        return f"{_ORDER[op][e.is_float] if op in _ORDER else self._calls[op]}({', '.join(args)})"

    @abstractmethod
    def _argument(self, e: Expr) -> str:
        """A buffer's address, or a size."""

    @abstractmethod
    def _index(self, value: str, size: str, *, wraps: bool) -> str: ...

    @abstractmethod
    def _pick(self, member: Expr, options: Sequence[Expr]) -> str: ...

    @abstractmethod
    def _reduce(self, e: Expr) -> str: ...


def _divide(e: Expr, value: str, divisor: str) -> str:
    by = e.args[1]
    if by.op == Op.CONST and by.attr > 0 and by.attr & (by.attr - 1) == 0:
        shift = by.attr.bit_length() - 1
        return f"{value} >> {shift}" if e.op == Op.DIV else f"{value} & {by.attr - 1}"
    if by.op != Op.CONST or by.attr < 1:  # an empty axis or a dead lane must not trap
        divisor = f"most({divisor}, 1)"
    return f"floor_{e.op}({value}, {divisor})"
