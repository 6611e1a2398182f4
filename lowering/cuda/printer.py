"""Expressions as CUDA C++ with no branches: in 32 bits where they fit, and loads under a guard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import INT, Expr, const, find
from compile_paged.ir.operations import Op
from compile_paged.lowering import ranges
from compile_paged.lowering.cxx.formats import STORED
from compile_paged.lowering.cxx.printer import Printer


class Code(Printer):
    """One source file, whose functions take their arguments from prelude.cuh's `Call`."""

    def __init__(self, faster: dict[str, str] | None = None) -> None:
        super().__init__((), "{}f", {})
        self.arguments: list[Expr] = []  # the buffers and static integers in `Call.arg`
        self.multiples: dict[Expr, int] = {}  # what wide accesses assume of those, in bytes
        self.guard = self._checks = "true"
        self._faster = faster or {}
        self._digits: dict[Expr, tuple[str, Sequence[Expr], bool]] = {}

    def constants(self, prefix: str, **values: bool | int | float) -> None:
        for name, value in values.items():
            self.line(f"{prefix} {type(value).__name__} {name} = {self.value(const(value))};")

    @contextmanager
    def struct(self, name: str) -> Iterator[None]:
        with self.block(f"struct {name}"):
            yield
        self._lines[-1] += ";"

    @contextmanager
    def function(self, head: str, guard: str = "true", checks: str = "true") -> Iterator[None]:
        """Nothing is loaded unless `guard` holds. A bad index is a fault if `checks` does too."""
        self.guard, self._checks, self._digits = guard, checks, {}
        with self.block(f"static INLINE {head}"):
            yield

    def narrow(self, condition: Expr) -> None:
        """Adds to the guard. A part that holds a checked index is reached only if the rest hold."""
        for part in sorted(scalar.conjuncts(condition), key=lambda c: len(find(Op.INDEX, c))):
            self.guard = self.let("bool", f"{self.guard} & {self.value(part)}")

    def unflatten(self, variables: Sequence[Expr], flat: str) -> None:
        """The variables are the row-major digits of `flat`. Each is printed when it is used."""
        self._digits |= {v: (flat, variables[i + 1 :], i > 0) for i, v in enumerate(variables)}

    def bound(self, expressions: Iterable[Expr]) -> bool:
        return all(e in self._known or e in self._digits for e in expressions)

    def record(self, name: str, fields: Iterable[Expr], *others: str, each: str = "") -> None:
        """A struct that carries these values, or an array of `each`, to another function."""
        own = [f"{self.kind(e)} x{i}{each};" for i, e in enumerate(fields)]
        self.line(f"struct {name} {{ {' '.join([*others, *own])} }};")

    def give(self, fields: Iterable[Expr | str]) -> None:
        texts = [x if isinstance(x, str) else f"{self.kind(x)}({self.value(x)})" for x in fields]
        self.line(f"return {{{', '.join(texts)}}};")

    def receive(self, record: str, fields: Iterable[Expr], each: str = "") -> None:
        self._known.update({e: f"{record}.x{i}{each}" for i, e in enumerate(fields)})

    def widest(self, buffer: Expr, address: Expr, itemsize: int, most: int) -> int:
        """The widest access, up to `most` bytes, that stays aligned at any such address.

        Buffers and symbolic strides are taken to be aligned, and each launch checks that.
        """
        steps = [algebra.mul(step, itemsize) for step in _steps(address)]
        while any(step.op == Op.CONST and step.attr % most for step in steps):
            most //= 2
        for e in (*steps, *find(Op.BUFFER, *buffer.args[1:] or [buffer])):
            if e.op == Op.BUFFER or any(c % most for c in algebra.terms(e).values()):
                self.multiples[e] = max(self.multiples.get(e, 1), most)
        return most

    def kind(self, e: Expr) -> str:
        kind = super().kind(e)
        is_buffer = (e.args[1] if e.op == Op.PICK else e).op == Op.BUFFER
        fits = e.is_int and not is_buffer and ranges.kind(e, wide=False) != INT
        return "i32" if fits else kind

    def element(self, buffer: Expr, dtype: torch.dtype, address: Expr) -> str:
        at = f"(const {STORED[dtype]}*){self.value(buffer)} + {self.value(address)}"
        return f"__ldg({at})" if self.guard == "true" else f"load_if({self.guard}, {at})"

    def place(self, load: Expr) -> str:
        buffer, address = map(self.value, load.args)
        return f"(const char*){buffer} + {load.dtype.itemsize} * i64({address})"

    def _operands(self, e: Expr) -> list[str]:
        args = super()._operands(e)
        if e.op not in (Op.SUM, Op.PROD) or self.kind(e) == "i32":
            return args
        low, high = ranges.interval(e, wide=False)
        kind = "i64" if low >= -(2**63) and high < 2**63 else "u64"  # which wraps
        return [f"{kind}({a})" for a in args]

    def _compute(self, e: Expr) -> str:
        if e in self._digits:
            flat, lower, wraps = self._digits[e]
            digit = f"u32({flat})" + "".join(f" / {self.value(v.extent)}" for v in lower)
            return f"{digit} % {self.value(e.extent)}" if wraps else digit
        if e.op in (Op.DIV, Op.MOD) and all(map(self._is_natural, e.args)):
            value, by = self._operands(e)
            return f"u32({value}) {'/' if e.op == 'div' else '%'} u32({by})"
        if e.op in self._faster and any(x.op == Op.SLOT and x.is_float for x in e.args[0].free):
            return self._faster[e.op].format(*self._operands(e))
        return super()._compute(e)

    def _is_natural(self, e: Expr) -> bool:
        return self.kind(e) == "i32" and algebra.nonnegative(e)

    def _argument(self, e: Expr) -> str:
        if e not in self.arguments:
            self.arguments.append(e)
        return f"call.arg[{self.arguments.index(e)}]"

    def _index(self, value: str, size: str, *, wraps: bool) -> str:
        counts = " & ".join(dict.fromkeys((self.guard, self._checks)))
        return f"checked({value}, {size}, {str(wraps).lower()}, {counts}, call.fault())"

    def _pick(self, member: Expr, options: Sequence[Expr]) -> str:
        chosen, first = self.value(member), len(self.arguments)
        self.arguments += options
        return f"call.arg[{first} + ({self.guard} ? {chosen} : 0)]"

    def _reduce(self, e: Expr) -> str:
        raise NotImplementedError("no CUDA kernel reduces inside an expression")


def _steps(address: Expr) -> Iterator[Expr]:
    """Static integers, of which any value of `address` is a sum of multiples."""
    for term, stride in algebra.strides(address).items():
        if term.op in (Op.WHERE, Op.PICK):
            yield from (algebra.mul(s, stride) for arm in term.args[1:] for s in _steps(arm))
        else:
            yield stride
