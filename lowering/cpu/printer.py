"""Expressions as scalar C++, in loops that the compiler can vectorise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compile_paged.ir import scalar
from compile_paged.ir.expr import Expr, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Store
from compile_paged.lowering.cpu import columns
from compile_paged.lowering.cxx import formats
from compile_paged.lowering.cxx.printer import Printer

_VECTORISED = ("exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log1p")


class Code(Printer):
    """One source file, whose functions take their arguments from prelude.h's `Call`."""

    def __init__(self, *headers: str, exact: bool) -> None:
        faster = {} if exact else {op: f"simd_{op}" for op in _VECTORISED}
        super().__init__(headers, "__builtin_{}f", faster)
        self.arguments: dict[tuple[str, int], int] = {}  # (op, slot) to its place in Call.arg
        self.exact = exact
        self.cautions: set[str] = set()  # the slow paths that were taken
        self._plain = False  # whether the open loop has no inner loop and no way out

    def run_skeleton(self, struct: str, *fields: str) -> None:
        self.line(f"const {struct} spec{{{', '.join(fields)}}};")
        self.line("call.skeleton(call, &spec);")

    def unflatten(self, variables: Sequence[Expr], flat: str) -> None:
        """Binds the variables to the row-major digits of `flat`."""
        flat = self.let("i64", flat)
        for v in variables[:0:-1]:
            self.bind(v, f"u64({flat}) % {self.value(v.extent)}")
            flat = self.let("i64", f"u64({flat}) / {self.value(v.extent)}")
        if variables:
            self._known[variables[0]] = flat

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        with super().block(head):
            yield
        self._lines[-1] += tail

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
    def count(self, begin: str, end: str, simd: bool = False) -> Iterator[str]:
        """A loop. With `simd`, its turns are independent.

        A reduction is left for the compiler to find: GCC joins the lanes of OpenMP's one by one.
        """
        i, start = self.name("j"), len(self._lines)
        self._plain = True
        with self.block(f"for (i64 {i} = {begin}; {i} < {end}; {i}++)"):
            yield i
        if simd and self._plain:
            self._lines.insert(start, "#pragma omp simd")
        self._plain = False

    @contextmanager
    def loops(self, variables: Sequence[Expr], *body: Expr, simd: bool = True) -> Iterator[None]:
        """Every point of the variables, with each part of `body` computed as far out as it can."""
        with ExitStack() as stack:
            stack.enter_context(self.when(columns.filled(variables)))
            for v in variables:
                self.hoist(*body)
                i = stack.enter_context(self.count("0", self.value(v.extent), simd))
                self._known[v] = i
            yield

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
        if e in self._known and not self.bound(e.free):  # a lane of a vector, without its operands
            return self.let(formats.STORED[dtype], formats.encode(self.value(e), e.dtype, dtype))
        if e.op == Op.CAST and e.is_int and e.dtype == dtype and e.args[0].is_float:
            # GCC 12 folds float(i64(x)) into trunc(x), which would keep -0 and infinity.
            x, top = self.value(e.args[0]), f"0x1p{formats.converted_bits(dtype) - 1}f"
            size = self.let("float", f"__builtin_fabsf({x})")
            x = self.let("float", f"{size} < 1 ? 0.f : {size} < {top} ? {x} : -{top}")
            return self.let(formats.STORED[dtype], formats.encode(x, e.args[0].dtype, dtype))
        return super().stored(e, dtype)

    def _place(self, e: Expr) -> int:
        key = (e.op, e.attr if e.op == Op.BUFFER else e.attr[0])
        return self.arguments.setdefault(key, len(self.arguments))

    def _argument(self, e: Expr) -> str:
        return f"call.arg[{self._place(e)}]"

    def _index(self, value: str, size: str, *, wraps: bool) -> str:
        inside = self.let("i64", f"{value} < 0 ? {value} + {size} : {value}") if wraps else value
        self.line(f"if ({inside} < 0 || {inside} >= {size})")
        self.line(f"  return fail(call, BAD_INDEX, {value}, {size});")
        self._plain = False
        return inside

    def _pick(self, member: Expr, options: Sequence[Expr]) -> str:
        arguments = all(o.op in (Op.BUFFER, Op.SIZE) for o in options)
        entries = [str(self._place(o)) if arguments else self.value(o) for o in options]
        fixed = arguments or all(o.op == Op.CONST for o in options)
        chosen = f"{self.array('static i64' if fixed else 'i64', entries)}[{self.value(member)}]"
        return f"call.arg[{chosen}]" if arguments else chosen

    def _reduce(self, e: Expr) -> str:
        axis, body = e.args
        if axis in self._known:  # also the variable of an enclosing loop
            axis = var(self.name("axis"), axis.extent)
            body = scalar.substitute(body, {e.args[0]: axis})
        if e.attr == "max" and body.op == Op.ABS:
            return self._largest_magnitude(axis, body.args[0])
        best, kind = self.name("best"), "i32" if e.is_float else "i64"
        top = f"__INT{kind[1:]}_MAX__"
        worst, nan = (f"-{top} - 1", top) if e.attr == "max" else (top, f"-{top} - 1")
        self.line(f"{kind} {best} = {worst};")
        with self.loops([axis], body, simd=False):
            x = self.value(body)
            x = self.let(kind, f"to_order({x}, {nan})") if e.is_float else x
            self.line(f"{best} = {x} {'>' if e.attr == 'max' else '<'} {best} ? {x} : {best};")
        return f"from_order({best})" if e.is_float else best

    def _largest_magnitude(self, axis: Expr, x: Expr) -> str:
        """Without their signs, floats sort as their bits do, and NaN comes last."""
        narrow = x.op == Op.LOAD and x.dtype.itemsize == 2
        best, kind = self.name("best"), "i16" if narrow else "i32"
        self.line(f"{kind} {best} = 0;")
        with self.loops([axis], x, simd=False):
            bits = self.stored(x, x.dtype) if narrow else f"to_bits({self.value(x)})"
            bits = self.let(kind, f"{bits} & __INT{kind[1:]}_MAX__")
            self.line(f"{best} = {bits} > {best} ? {bits} : {best};")
        return formats.decode(best, x.dtype) if narrow else f"from_bits({best})"
