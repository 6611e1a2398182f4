"""Expressions as scalar C++, in loops that the compiler can vectorise."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr, find, var
from compile_paged.ir.spec import Store
from compile_paged.lowering.cpu import columns, formats
from compile_paged.lowering.cpu.formats import STORED

_INFIX = {
    **{"add": "+", "mul": "*", "truediv": "/", "prod": "*", "and": "&", "or": "|"},
    **{"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="},
    **{"bitand": "&", "bitor": "|", "bitxor": "^"},
}
_LIBM = ("pow", "exp", "exp2", "log", "log2", "tanh", "sqrt", "floor", "ceil", "trunc")
_CALLS = {
    **{op: f"__builtin_{op}f" for op in _LIBM},
    **{"abs": "__builtin_fabsf", "round": "__builtin_rintf", "neg": "-", "not": "!"},
    **{"shl": "shift_left", "shr": "shift_right"},
}
_VECTOR_CALLS = {"exp": "simd_exp", "tanh": "simd_tanh"}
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
                stack += e.args[:1] if e.op == "pick" else e.args[::-1]
    return found


class Code:
    """One source file. A value is computed where it is first asked for, and once in a scope.

    No name in a spec reaches the source, so specs that differ only in names share a build.
    """

    def __init__(self, *headers: str, exact: bool) -> None:
        self.arguments: dict[tuple[str, int], int] = {}  # (op, slot) to its place in Call.arg
        self._calls = _CALLS if exact else _CALLS | _VECTOR_CALLS
        self._lines = [f'#include "{header}"' for header in headers]
        self._known: ChainMap[Expr, str] = ChainMap()
        self._serial = itertools.count()
        self._plain = False  # whether the open loop has no inner loop and no way out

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

    def run_skeleton(self, struct: str, *fields: str) -> None:
        self.line(f"const {struct} spec{{{', '.join(fields)}}};")
        self.line("call.skeleton(call, &spec);")

    def bind(self, e: Expr, text: str) -> None:
        self._known[e] = self.let(formats.computed(e.dtype), text)

    def unflatten(self, variables: Sequence[Expr], flat: str) -> None:
        """Binds the variables to the row-major digits of `flat`."""
        flat = self.let("i64", flat)
        for v in variables[:0:-1]:
            self.bind(v, f"u64({flat}) % {self.value(v.extent)}")
            flat = self.let("i64", f"u64({flat}) / {self.value(v.extent)}")
        if variables:
            self._known[variables[0]] = flat

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    @contextmanager
    def function(self, name: str, parameters: str) -> Iterator[None]:
        self.line("")
        with self.block(f"static void {name}(Call& call, {parameters})"):
            yield

    @contextmanager
    def entry(self) -> Iterator[None]:
        self.line("")
        with self.block("EXPORT void kernel(Call& call)"):
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """A part of the condition that holds a checked index is reached only if the rest hold."""
        parts = scalar.conjuncts(condition)
        checked = sorted(
            (c for c in parts if find("index", c)), key=lambda c: len(find("index", c))
        )
        with ExitStack() as stack:
            for part in (scalar.all_of(*(c for c in parts if c not in checked)), *checked):
                if scalar.conjuncts(part):
                    stack.enter_context(self.block(f"if ({self.value(part)})"))
            yield

    @contextmanager
    def count(self, begin: str, end: str, simd: str | None = None) -> Iterator[str]:
        """A loop. Give `simd`, the pragma's clauses, if its turns are independent."""
        i, start = self.name("j"), len(self._lines)
        self._plain = True
        with self.block(f"for (i64 {i} = {begin}; {i} < {end}; {i}++)"):
            yield i
        if simd is not None and self._plain:
            self._lines.insert(start, f"#pragma omp simd {simd}".rstrip())
        self._plain = False

    @contextmanager
    def loops(
        self, variables: Sequence[Expr], *body: Expr, simd: str | None = ""
    ) -> Iterator[None]:
        """Every point of the variables, with each part of `body` computed as far out as it can."""
        with ExitStack() as stack:
            stack.enter_context(self.when(columns.filled(variables)))
            for v in variables:
                self.hoist(*body)
                i = stack.enter_context(self.count("0", self.value(v.extent), simd))
                self._known[v] = i
            yield

    def hoist(self, *roots: Expr) -> None:
        """Computes now whatever depends only on what is already bound."""
        for e in outermost(roots, lambda e: e in self._known or self.bound(e.free)):
            self.value(e)

    def bound(self, expressions: Iterable[Expr]) -> bool:
        return all(e in self._known for e in expressions)

    def element(self, buffer: Expr, dtype: torch.dtype, address: Expr) -> str:
        return f"(({STORED[dtype]}*){self.value(buffer)})[{self.value(address)}]"

    def assign(self, store: Store) -> None:
        value = self.stored(store.value, store.dtype)
        self.line(f"{self.element(store.buffer, store.dtype, store.address)} = {value};")

    def store(self, store: Store) -> None:
        for variables, body in columns.pieces(
            store.columns, (store.buffer, store.address, store.value)
        ):
            with self.loops(variables, *body):
                self.assign(Store(body[0], store.dtype, body[1], body[2]))

    # Values

    def stored(self, e: Expr, dtype: torch.dtype) -> str:
        """`e` as it lies in memory. What is only moved keeps its bits, NaN payloads included."""
        if e.dtype == dtype and e.op == "load":
            return self.let(STORED[dtype], self.element(e.args[0], dtype, e.args[1]))
        if e.dtype == dtype and e.op == "bitcast":
            return formats.reinterpret(self.stored(e.args[0], e.attr), e.attr, dtype)
        if e.op == "where":
            yes, no = (self.stored(arm, dtype) for arm in e.args[1:])
            return self.let(STORED[dtype], f"{self.value(e.args[0])} ? {yes} : {no}")
        source = e.args[0] if e.dtype == dtype and e.op == "cast" else e
        return self.let(STORED[dtype], formats.encode(self.value(source), source.dtype, dtype))

    def value(self, e: Expr) -> str:
        if e.op == "const":
            return formats.literal(e.attr)
        if e not in self._known:
            kind = "i64" if (e.args[1] if e.op == "pick" else e).op == "buffer" else None
            self._known[e] = self.let(kind or formats.computed(e.dtype), self._compute(e))
        return self._known[e]

    def _place(self, e: Expr) -> int:
        key = (e.op, e.attr if e.op == "buffer" else e.attr[0])
        return self.arguments.setdefault(key, len(self.arguments))

    def _compute(self, e: Expr) -> str:
        op = e.op
        if op in ("buffer", "size"):
            return f"call.arg[{self._place(e)}]"
        if op in ("load", "cast", "bitcast"):
            return formats.decode(self.stored(e, e.dtype), e.dtype)
        if op in ("var", "slot"):
            raise ValueError(f"{e} is used where it has no value")
        if op == "pick":
            return self._pick(e.args[0], e.args[1:])
        if op == "reduce":
            return self._reduce(e)
        args = [self.value(a) for a in e.args]
        if op == "sum":
            terms = zip(args, e.attr[0], strict=True)
            parts = [a if c == 1 else f"{formats.literal(c)} * {a}" for a, c in terms]
            return " + ".join([*parts, formats.literal(e.attr[1])] if e.attr[1] else parts)
        if op in ("div", "mod"):
            return _divide(e, *args)
        if op == "index":
            return self._index(*args, wraps=e.attr)
        if op == "where":
            return "{} ? {} : {}".format(*args)
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        return f"{_ORDER[op][e.is_float] if op in _ORDER else self._calls[op]}({', '.join(args)})"

    def _index(self, value: str, size: str, *, wraps: bool) -> str:
        inside = self.let("i64", f"{value} < 0 ? {value} + {size} : {value}") if wraps else value
        self.line(f"if ({inside} < 0 || {inside} >= {size})")
        self.line(f"  return fail(call, BAD_INDEX, {value}, {size});")
        self._plain = False
        return inside

    def _pick(self, member: Expr, options: Sequence[Expr]) -> str:
        arguments = all(o.op in ("buffer", "size") for o in options)
        entries = [str(self._place(o)) if arguments else self.value(o) for o in options]
        fixed = arguments or all(o.op == "const" for o in options)
        chosen = f"{self.array('static i64' if fixed else 'i64', entries)}[{self.value(member)}]"
        return f"call.arg[{chosen}]" if arguments else chosen

    def _reduce(self, e: Expr) -> str:
        axis, body = e.args
        if axis in self._known:  # also the variable of an enclosing loop
            axis = var(self.name("axis"), axis.extent)
            body = scalar.substitute(body, {e.args[0]: axis})
        best, kind = self.name("best"), "i32" if e.is_float else "i64"
        top = f"__INT{kind[1:]}_MAX__"
        worst, nan = (f"-{top} - 1", top) if e.attr == "max" else (top, f"-{top} - 1")
        self.line(f"{kind} {best} = {worst};")
        with self.loops([axis], body, simd=f"reduction({e.attr}: {best})"):
            x = self.value(body)
            x = self.let(kind, f"to_order({x}, {nan})") if e.is_float else x
            self.line(f"{best} = {x} {'>' if e.attr == 'max' else '<'} {best} ? {x} : {best};")
        return f"from_order({best})" if e.is_float else best


def _divide(e: Expr, value: str, divisor: str) -> str:
    by = e.args[1]
    if by.op == "const" and by.attr > 0 and by.attr & (by.attr - 1) == 0:
        shift = by.attr.bit_length() - 1
        return f"{value} >> {shift}" if e.op == "div" else f"{value} & {by.attr - 1}"
    if by.op != "const" or by.attr < 1:  # an empty axis or a dead lane must not trap
        divisor = f"most({divisor}, 1)"
    return f"floor_{e.op}({value}, {divisor})"
