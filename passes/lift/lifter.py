"""Lift lazily, backwards from a root. A node without a rule is an opaque tensor, not an error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, buffer, const, find, load, make
from compile_paged.ir.operations import Op
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import pieces
from compile_paged.passes.lift.bits import reinterpreted
from compile_paged.passes.memory import Memory, Ref
from compile_paged.passes.sizes import Sizes

Index = tuple[Expr, ...]
Rule = Callable[["Call", Index], Expr]
Inverse = Callable[["Call", Index], tuple[Expr, Index]]

RULES: dict[str, Rule] = {}
NO_RULE = "*"  # the name under which the rule for all other operations stands
INVERSES: dict[str, Inverse] = {}  # from an index of a view's source to (is it in the view, where)
MAX_DEPTH, MAX_STEPS = 100, 20_000
_UNSUPPORTED = (torch.float64, torch.complex64, torch.complex128, torch.uint64)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Reduction(NamedTuple):
    """What a `closed` expression stands for. `part` is empty when it is the node's own value."""

    node: Node
    part: str
    kind: str  # "sum", "max" or "min"

    def __str__(self) -> str:
        return f"{self.kind}_{self.node.name}"


@dataclass
class Call:
    """A node as a rule sees it: its arguments by name, read at a given time."""

    lifter: Lifter
    node: Node
    time: int

    def __post_init__(self) -> None:
        self.args = nodes.arguments(self.node)
        self.name = nodes.name(self.node)

    @property
    def dtype(self) -> torch.dtype:
        return nodes.value(self.node).dtype  # type: ignore[no-any-return]

    @property
    def source(self) -> Node:
        return next(iter(self.args.values()))  # type: ignore[no-any-return]

    def shape(self, node: Node | None = None) -> Index:
        return self.lifter.sizes.shape(node or self.node)

    def size(self, x: Any) -> Expr:
        return self.lifter.sizes.of(x)

    def dim(self, name: str = "dim", rank: int | None = None) -> int:
        rank = len(self.shape(self.source)) if rank is None else rank
        return int(self.args[name]) % max(rank, 1)

    def read(self, x: Any, index: Sequence[Expr] = ()) -> Expr:
        """A tensor, broadcast against `index`, or a number."""
        if nodes.is_tensor(x):
            return self.lifter.at(x, tuple(index[len(index) - nodes.value(x).ndim :]), self.time)
        number = nodes.value(x) if isinstance(x, Node) else x
        if isinstance(number, torch.SymInt):
            return self.size(number)
        if isinstance(number, torch.SymFloat):
            if (
                nodes.name(x) == "_local_scalar_dense"
                and self.lifter.sizes.hint(number.node.expr) is None
            ):
                scalar_index = (ZERO,) * nodes.value(x.args[0]).ndim
                return self.lifter.at(x.args[0], scalar_index, self.lifter.memory.position[x])
            return const(float(self.lifter.sizes.number(number.node.expr)))
        if not isinstance(number, (bool, int, float)):
            raise Decline(f"`{self.name}` has an argument of type {type(number).__name__}")
        return const(number)

    def reduce(
        self,
        kind: str,
        extent: Expr,
        index: Index,
        body: Callable[[Index, Expr], Expr],
        part: str = "",
    ) -> Expr:
        """A reduction, left closed until a recogniser asks for its body."""
        key = Reduction(self.node, part, kind)
        self.lifter.bodies[key] = extent, body
        return make(Op.CLOSED, FLOAT, index, key)


class Lifter:
    """Lifts for one fused op, which will run just before position `horizon`.

    `inline(node, index)` says whether to look inside a computed node or to take it as an input.
    """

    def __init__(
        self, memory: Memory, sizes: Sizes, horizon: int, inline: Callable[[Node, Index], bool]
    ) -> None:
        self.memory, self.sizes, self.horizon, self.inline = memory, sizes, horizon, inline
        self.bodies: dict[Reduction, tuple[Expr, Callable[[Index, Expr], Expr]]] = {}
        self.opaque: dict[Ref, Decline] = {}  # why a node that we wanted to see into is an input
        self.seen: dict[Node, None] = {}
        self.filters: list[Expr] | None = None  # see `gathers.Filter`; None forbids them
        self.speculative = False  # whether a tensor may be read at 0 although it is empty
        self._known: dict[tuple[Node, Index, Node | None, bool], Expr] = {}
        self._stale: dict[Expr, Node | None] = {}
        self._depth = 0

    def at(self, node: Node, index: Index, time: int | None = None) -> Expr:
        """The element of `node` at `index`, as it is just before position `time`."""
        time = self.memory.position[node] + 1 if time is None else time
        shape = self.sizes.shape(node)
        index = tuple(ZERO if n is ONE else i for i, n in zip(index, shape, strict=True))
        ref = self.memory.ref(node, time)
        key = (node, index, ref.write, self.speculative)
        if key not in self._known:
            if nodes.value(node).dtype in _UNSUPPORTED:
                raise Decline(
                    f"{nodes.value(node).dtype} is not supported",
                    node if node.op == "call_function" else None,
                    "use float32, float16 or bfloat16",
                )
            self._depth += 1
            try:
                self._known[key] = self._lift(node, index, time, ref)
            finally:
                self._depth -= 1
        return self._known[key]

    def _lift(self, node: Node, index: Index, time: int, ref: Ref) -> Expr:
        if (above := memory.parent(node)) is not None:
            if memory.changes_data(node):
                return self.at(above, index, time)
            if nodes.name(node) in RULES and not self.is_plain_view(node):
                try:
                    return RULES[nodes.name(node)](Call(self, node, time), index)
                except Decline as why:
                    self.opaque[ref] = Decline(why.reason, why.node or node, why.advice)
            return self.leaf(node, index, ref)
        maker = ref.write or node
        if self.memory.is_input(node) or not self.inline(maker, index):
            return self.leaf(node, index, ref)
        try:
            if self._depth > MAX_DEPTH or len(self._known) > MAX_STEPS:
                raise Decline("the computation is too long to follow", advice="simplify it")
            result = self._written(node, index, ref.write) if ref.write else self.apply(node, index)
            self.require_current(result)
        except Decline as why:
            self.opaque[ref] = Decline(why.reason, why.node or maker, why.advice)
            return self.leaf(node, index, ref)
        self.seen[maker] = None
        return result

    def is_plain_view(self, node: Node) -> bool:
        """A view of an input is its strides, unless they depend on tensor contents."""
        example = nodes.value(node)
        layout = (*example.stride(), example.storage_offset())
        symbolic = (x.node.expr for x in layout if isinstance(x, torch.SymInt))
        symbols = {s for x in symbolic for s in x.free_symbols}
        if self.speculative and not algebra.positive(self.sizes.shape(node)):
            return False
        return self.memory.is_input(node) and all(self.sizes.hint(s) is not None for s in symbols)

    def apply(self, node: Node, index: Index) -> Expr:
        """The value that `node` computes, before any later write."""
        whole = nodes.producer(node)
        found = nodes.schema(whole)
        if found is None or any(a.is_out for a in found.arguments):
            raise Decline(f"{nodes.label(node)} is not an operation that can be fused")
        lift = RULES.get(nodes.name(node), RULES[NO_RULE])
        return lift(Call(self, node, self.memory.position[whole]), index)

    def _written(self, base: Node, index: Index, write: Node) -> Expr:
        """After a write through a view: the new value inside the view, the old one outside."""
        if len(nodes.written(write)) > 1 or not nodes.is_tensor(write):
            raise Decline(f"{nodes.label(write)} is not an operation that can be fused")
        chain = []
        view = nodes.written(write)[0]
        while (above := memory.parent(view)) is not None:
            if not memory.changes_data(view):
                chain.append(view)
            view = above
        if view is not base:
            raise Decline("a tensor is changed through another that shares its memory")
        return self._after(write, base, chain[::-1], index)

    def _after(self, write: Node, top: Node, views: list[Node], index: Index) -> Expr:
        """An element of `top` after a write to the last of a chain of its views."""
        time, inside, inner, last = self.memory.position[write], TRUE, index, top
        read = functools.partial(self.apply, write)
        for i, view in enumerate(views):
            old, new = nodes.value(last).dtype, nodes.value(view).dtype
            if old != new:
                rest = functools.partial(self._after, write, view, views[i + 1 :])
                read = functools.partial(reinterpreted, self.sizes, rest, new, old)
                break
            if nodes.name(view) not in INVERSES:
                raise Decline(f"a tensor is changed in place through `{nodes.name(view)}`")
            condition, inner = INVERSES[nodes.name(view)](Call(self, view, time), inner)
            inside, last = scalar.all_of(inside, condition), view
        if inside.op == Op.CONST:
            return read(inner) if inside is TRUE else self.at(top, index, time)
        is_filled = algebra.positive(set(self.sizes.shape(last)) - set(self.sizes.shape(top)))
        value = read(inner) if is_filled else self.speculate(inside, lambda: read(inner))
        return pieces.choice(inside, value, self.at(top, index, time))

    def speculate(self, condition: Expr, read: Callable[[], Expr]) -> Expr:
        """Read what may have no elements, for an arm that is chosen only under `condition`."""
        before, self.speculative = self.speculative, True
        try:
            result = self.close(read())
        finally:
            self.speculative = before
        return pieces.guarded(condition, result)

    def unread(self, e: Expr) -> Expr:
        """Numbers that `.item()` took from a tensor, as loads from it."""

        def rule(x: Expr) -> Expr | None:
            if x.op != Op.INDEX or x.args[0].op != Op.SIZE:
                return None
            node = self.sizes.definition.get(x.args[0].attr[0])
            if node is None or nodes.name(node) != "_local_scalar_dense":
                return None
            (source,) = nodes.operands(node)
            entry = self.at(source, (ZERO,) * nodes.value(source).ndim, self.memory.position[node])
            return None if self.overwriter(entry) else algebra.index(entry, x.args[1], x.attr)

        return scalar.transform(rule)(e)

    def leaf(self, node: Node, index: Index, ref: Ref) -> Expr:
        view, base = nodes.value(node), nodes.value(ref.base)
        if view.is_neg() or view.layout != torch.strided:
            raise Decline("the tensor is not plainly strided", node)
        if self.speculative and not algebra.positive(self.sizes.shape(node)):
            raise Decline("the tensor may be empty", node, "assert its length with `torch._check`")
        start = algebra.sub(
            algebra.mul(self.sizes.of(view.storage_offset()), view.element_size()),
            algebra.mul(self.sizes.of(base.storage_offset()), base.element_size()),
        )
        offset = algebra.quotient(start, const(view.element_size()))
        if offset is None:
            raise Decline("a dtype view is not aligned with the tensor that it views", node)
        address = algebra.add(offset, algebra.dot(index, self.sizes.strides(node)))
        return load(buffer(ref, base.dtype), address, view.dtype)

    def overwriter(self, e: Expr) -> Node | None:
        """A write that changes something `e` loads before the fused op would run."""
        if e not in self._stale:
            if e.op == Op.BUFFER:
                write = self.memory.next_write(e.attr)
                found = write if write and self.memory.position[write] < self.horizon else None
            else:
                found = next(filter(None, map(self.overwriter, e.args)), None)
            self._stale[e] = found
        return self._stale[e]

    def require_current(self, e: Expr) -> None:
        if write := self.overwriter(e):
            raise Decline(
                "the tensor is overwritten here, after it was read and before the result is used",
                write,
                "move this write before the read, or after the last use of what was read",
            )

    def extent(self, closed: Expr) -> Expr:
        return self.bodies[closed.attr][0]

    def open(self, closed: Expr, position: Expr) -> Expr:
        """One term of a closed reduction."""
        term = self.bodies[closed.attr][1](closed.args, position)
        self.require_current(term)
        return term

    def materialise(self, closed: Expr) -> Expr:
        """A closed reduction as a load of the node that computes it."""
        node, part, _ = closed.attr
        if part and part != "total":
            raise Decline(
                f"{nodes.label(node)} does not run along the keys whose values are summed",
                node,
                "take it along the key axis, over all keys at once",
            )
        ref = self.memory.ref(node, self.memory.position[node] + 1)
        result = self.leaf(node, closed.args, ref)
        if self.overwriter(result):
            raise Decline(
                f"{nodes.label(node)} is needed in full, and is then changed in place",
                node,
                "normalise keys and values before the cache write, and scores out of place",
            )
        if part:  # a mean, which the lifter divides again
            return scalar.floating(Op.MUL, result, scalar.cast(self.extent(closed), FLOAT))
        return result

    def close(self, e: Expr) -> Expr:
        def rule(x: Expr) -> Expr | None:
            return self.materialise(x) if isinstance(x.attr, Reduction) else None

        return scalar.transform(rule)(e)


def refs(*expressions: Expr) -> list[Ref]:
    return [e.attr for e in find(Op.BUFFER, *expressions) if isinstance(e.attr, Ref)]
