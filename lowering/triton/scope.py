"""Values in a kernel under construction, and the masks that keep its memory accesses in bounds."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from compile_paged.ir.expr import BOOL, Expr
from compile_paged.ir.operations import Op
from compile_paged.lowering.triton.writer import Axis, Source

I32 = torch.int32


@dataclass(frozen=True)
class Value:
    text: str
    kind: torch.dtype = I32
    axes: frozenset[Axis] = frozenset()  # those along which it varies
    checks: tuple[Value, ...] = ()  # where one of these is false, an index was out of range

    def __str__(self) -> str:
        return self.text


class Scope:
    """What is known at one place in a kernel. A child serves a nested block or another tile.

    A guard masks every load that varies along all of the guard's axes. So does the check of each
    index in the load's address, which is why no bad index reaches memory.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.known: dict[Expr, Value] = {}
        self.guards: list[Value] = []
        self._names: dict[str, str] = {}

    def child(self) -> Scope:
        inner = copy.copy(self)
        inner.known, inner._names = dict(self.known), dict(self._names)
        inner.guards = list(self.guards)
        return inner

    def adopt(self, child: Scope) -> None:
        """Reuse the lines of a child that was written in this same block."""
        self._names = child._names

    def let(self, text: str, kind: torch.dtype, *inputs: Value | Axis, name: str = "") -> Value:
        """A value with the axes and the checks of its inputs. `name` is for readers."""
        values = [x for x in inputs if isinstance(x, Value)]
        axes = frozenset(x for x in inputs if isinstance(x, Axis)).union(*(v.axes for v in values))
        if kind == BOOL and not axes and self.source.hardware.interpreted:
            # It gives a scalar comparison the type of its operands, which shows when it is spread.
            text = f"tl.where({text}, True, False)"
        if not text.isidentifier():
            if text not in self._names:
                self._names[text] = self.source.fresh()
                self.source.emit(f"{self._names[text]} = {text}")
            text = self._names[text]
        return self.call(Value(text, kind, axes, checks_of(values)), name)

    def call(self, x: Value, name: str) -> Value:
        """Suggest a name for a value. The first suggestion holds, unless it ends in `?`.

        Such a one is for a value that needs no line of its own.
        """
        if name and self.source.names.get(x.text, "?").endswith("?"):
            self.source.names[x.text] = re.sub(r"[^\w?]+", "_", name)
        return x

    def bind(self, e: Expr, text: str, *axes: Axis, kind: torch.dtype | None = None) -> Value:
        kind = kind or (torch.float32 if e.is_float else I32)
        self.known[e] = self.let(
            text, kind, *axes, name=e.attr if e.op in (Op.VAR, Op.SLOT) else ""
        )
        return self.known[e]

    def guard(self, condition: Value) -> None:
        self.guards.append(replace(condition, checks=()))

    def both(self, conditions: Iterable[Value]) -> Value | None:
        parts = sorted(dict.fromkeys(conditions), key=lambda c: len(c.axes))
        return self.let(" & ".join(map(str, parts)), BOOL, *parts, name="mask") if parts else None

    def mask(self, axes: Iterable[Axis], extra: Sequence[Value] = ()) -> Value | None:
        within = frozenset(axes)
        return self.both([*(g for g in self.guards if g.axes <= within), *extra])

    def report(self, values: Iterable[Value], *axes: Axis) -> None:
        """Raise if an index behind `values` is out of range where the guards on `axes` hold."""
        for check in checks_of(values):
            used = self.mask(check.axes.union(axes))
            text = f"{used} & ~{check}" if used else f"~{check}"
            if text not in self._names:  # else it is reported already
                self._names[text] = text
                self.source.fault(text, check.axes | used.axes if used else check.axes)


def checks_of(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(check for value in values for check in value.checks))
