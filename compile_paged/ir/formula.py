"""Specs as text for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from compile_paged.ir.expr import TRUE, Expr, formula, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import (
    Attention,
    Expand,
    Indexer,
    Nest,
    Scatter,
    Step,
    Store,
    Tiled,
    expressions,
)

_LONG = 48  # characters, beyond which a part that is used twice gets a name
Namer = Callable[[Expr], str | None]


def describe(step: Step, buffers: Sequence[str] = ()) -> str:
    """A step as the loops that define it. `buffers` names its buffer slots."""
    roots = list(expressions(step))
    parts = list(walk(*roots))
    uses = Counter([*roots, *(arg for e in parts for arg in e.args)])
    names = {e: buffers[e.attr] for e in parts if buffers and e.op == Op.BUFFER}
    notes: list[str] = []
    for e in parts:  # written out in full, shared parts could grow exponentially
        if uses[e] > 1 and e.args and len(text := formula(e, names.get)) > _LONG:
            names[e] = f"t{len(notes)}"
            notes.append(f"    {names[e]} = {text}")
    return "\n".join([*_Loops(names.get).step(step), *["where:"] * bool(notes), *notes])


class _Loops:
    def __init__(self, name: Namer) -> None:
        self.name = name

    def text(self, template: str, *parts: Expr) -> str:
        return template.format(*(formula(e, self.name) for e in parts))

    def ranges(self, *axes: Expr) -> str:
        return ", ".join(self.text("{} < {}", v, v.extent) for v in axes)

    def loop(self, axes: Sequence[Expr], valid: Expr, body: Iterable[str]) -> Iterator[str]:
        yield f"for {self.ranges(*axes) or 'one point'}{self.only(valid)}:"
        yield from (f"    {line}" for line in body)

    def only(self, condition: Expr) -> str:
        return "" if condition is TRUE else self.text(" if {}", condition)

    def store(self, store: Store) -> str:
        view = "" if store.dtype == store.buffer.dtype else str(store.dtype).removeprefix("torch")
        text = self.text("{}" + view + "[{}] = {}", store.buffer, store.address, store.value)
        return text + (f" for {self.ranges(*store.columns)}" if store.columns else "")

    def step(self, step: Step) -> Iterator[str]:
        if isinstance(step, Scatter):
            for nest in step.nests:
                yield from self.loop(nest.rows, nest.valid, self.nest(nest))
        elif isinstance(step, Expand):
            yield from self.loop(step.rows, TRUE, self.expand(step))
        else:
            yield from self.loop((*step.batch, *step.rows), step.valid, self.tile(step))

    def nest(self, nest: Nest) -> Iterator[str]:
        if nest.sequence:
            yield self.text("# in the order of {}", nest.sequence)
        if nest.reads_first:
            yield "# all rows read before any writes"
        yield from map(self.store, nest.stores)

    def expand(self, step: Expand) -> Iterator[str]:
        yield self.text("row = {} for ", step.row) + self.ranges(step.axis)
        for product in step.products:
            yield self.text("dot0 = sum(row * {} for {})", product.weight, step.axis)
            yield self.store(product.store)
        yield from map(self.store, step.copies)

    def tile(self, step: Tiled) -> Iterator[str]:
        if step.runs:
            yield self.text("request = {}", step.runs.value)
        yield (
            self.text("for {} in [{}, {})", step.key, step.lo, step.hi) + f"{self.only(step.live)}:"
        )
        for i, dot in enumerate(step.dots):
            yield self.text("    q = {}", dot.q)
            yield self.text("    k = {}", dot.k)
            yield f"    dot{i} = sum(q * k for {self.ranges(dot.axis)})"
        if isinstance(step, Attention):
            yield from self.softmax(step)
        elif isinstance(step, Indexer):
            yield from self.logits(step)
        yield from map(self.store, step.outputs)

    def softmax(self, step: Attention) -> Iterator[str]:
        def total(weight: Expr, rest: str = "") -> str:
            factor = (
                "" if weight.op == Op.CONST and weight.attr == 1 else self.text(" * {}", weight)
            )
            return f"sum(exp(s - m){factor}{rest} for {self.text('{}', step.key)})"

        yield self.text("    s = {}", step.score)
        if step.value:
            yield self.text("    v = {}", step.value)
        yield self.text("m = max(s for {})", step.key)
        yield from (f"l{i} = {total(weight)}" for i, weight in enumerate(step.sums))
        if step.value:
            yield f"o = {total(step.weight, ' * v')}"

    def logits(self, step: Indexer) -> Iterator[str]:
        yield f"    heads = {step.pool}({self.text('{}', step.term)} for {self.ranges(step.head)})"
        yield self.text("    logit = {}", step.logit)
        yield self.text("logit = {} for every other {} < {}", step.fill, step.key, step.key.extent)
        if step.rank:
            yield self.text("logit, column = the {} best, in any order", step.rank.extent)
