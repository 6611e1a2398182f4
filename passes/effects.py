"""What kind of work an operation does, learnt by applying its lift rule to opaque operands."""

from __future__ import annotations

from collections.abc import Hashable
from enum import Flag, auto

import torch
from torch.fx import Graph, Node

from compile_paged.ir import algebra
from compile_paged.ir.expr import FLOAT, Expr, buffer, find, load, var, walk
from compile_paged.ir.operations import Op
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import Lifter, digits, factors
from compile_paged.passes.lift.lifter import Index
from compile_paged.passes.memory import Memory, Ref
from compile_paged.passes.sizes import Sizes


class Effect(Flag):
    ELEMENTWISE = auto()  # each element comes from a few elements of the operands
    GATHERS = auto()
    MULTIPLIES = auto()  # one tensor by another
    EXPONENTIATES = auto()
    CURVES = auto()  # it is not linear
    KINKS = auto()  # nor even smooth, as a rectifier is not
    REDUCES = auto()
    SUMS = auto()
    MAXIMISES = auto()
    CONTRACTS = auto()  # a sum of products of two tensors
    ATTENDS = auto()  # a sum of exponentials times a tensor


UNKNOWN = Effect(0)
_KINDS = {"sum": Effect.SUMS, "max": Effect.MAXIMISES}
_LINEAR = ("load", "buffer", "const", "cast", "bitcast", "add", "mul", "truediv", "neg")
# Their rules refuse some uses, or fold on an axis of one element. A miss must still be explained.
_FAMILIES = {
    **dict.fromkeys(nodes.PRODUCTS, Effect.CONTRACTS),
    **dict.fromkeys(nodes.GATHERS, Effect.GATHERS),
    **dict.fromkeys(nodes.REDUCTIONS, Effect.REDUCES),
}


class _Probe(Lifter):
    """Lifts one node, whose operands are taken as they are."""

    operands: list[Node]

    def at(self, node: Node, index: Index, time: int | None = None) -> Expr:
        if node not in self.operands:
            return super().at(node, index, time)
        dtype = nodes.value(node).dtype
        dtype = FLOAT if dtype == torch.float64 else dtype
        return load(buffer(Ref(node, None), dtype), algebra.add(*index), dtype)


class Effects:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.memory, self.sizes = memory, Sizes(graph)  # what a probe fixes is never guarded
        self._known: dict[Hashable, Effect | Decline] = {}

    def __getitem__(self, node: Node) -> Effect:
        found = self.probed(node)
        own = found if isinstance(found, Effect) else UNKNOWN
        return own | _FAMILIES.get(nodes.name(node), UNKNOWN)

    def probed(self, node: Node) -> Effect | Decline:
        """What its rule shows, or why that refuses an operation like this one."""
        shapes = (nodes.value(x).shape for x in nodes.operands(node))
        key = (
            nodes.producer(node).target,
            *(nodes.value(x).dtype for x in (node, *nodes.operands(node))),
            *(isinstance(n, int) and n < 2 for shape in shapes for n in shape),
            *(repr(x) for x in nodes.producer(node).args if not isinstance(x, (Node, list))),
        )
        if key not in self._known:
            try:
                self._known[key] = self.sizes.attempt(lambda: self._probe(node))
            except Decline as why:
                self._known[key] = Decline(why.reason, advice=why.advice)
        return self._known[key]

    def _probe(self, node: Node) -> Effect:
        lifter = _Probe(self.memory, self.sizes, 0, lambda *_: True)
        lifter.operands = nodes.operands(node)
        if any(nodes.value(x).is_complex() for x in (node, *lifter.operands)):
            return UNKNOWN
        element = lifter.apply(node, digits.fresh(self.sizes.shape(node)))
        if _is_exponential(element):
            return Effect.EXPONENTIATES
        if not (reductions := find(Op.CLOSED, element)):
            return _elementwise(element)
        sums = [c for c in reductions if c.attr.kind == "sum"]
        terms = [lifter.open(c, var("k", lifter.extent(c))) for c in sums]
        if any(_is_exponential(term) and _tensors(term) for term in terms):
            return Effect.ATTENDS
        if any(len(_tensors(term)) > 1 for term in terms):
            return Effect.CONTRACTS
        if find(Op.LOAD, element):  # a normalisation
            return Effect.CURVES
        kinds = {_KINDS.get(c.attr.kind, UNKNOWN) for c in reductions}
        return Effect.REDUCES | (kinds.pop() if len(kinds) == 1 else UNKNOWN)


def _factors(e: Expr) -> list[Expr]:
    if e.op == Op.WHERE:
        return [*_factors(e.args[1]), *_factors(e.args[2])]
    parts = factors.flatten(e, lambda _: True)
    return [f.args[0] if f.op == Op.CAST else f for f in parts]


def _is_exponential(e: Expr) -> bool:
    return any(f.op in (Op.EXP, Op.EXP2) for f in _factors(e))


def _tensors(e: Expr) -> set[Expr]:
    return {f for f in _factors(e) if f.op == Op.LOAD}


def _elementwise(element: Expr) -> Effect:
    if any(find(Op.LOAD, x.args[1]) for x in find(Op.LOAD, element)):
        return Effect.GATHERS
    found = Effect.ELEMENTWISE
    for e in walk(element):
        if not e.is_float or not find(Op.LOAD, e):
            continue
        if e.op == Op.MUL and len(_tensors(e)) > 1:
            found |= Effect.MULTIPLIES
        elif e.op in (Op.MIN, Op.MAX, Op.ABS) or (e.op == Op.WHERE and find(Op.LOAD, e.args[0])):
            found |= Effect.KINKS
        elif e.op not in (*_LINEAR, Op.WHERE) or (e.op == Op.MUL and e.args[0] is e.args[1]):
            found |= Effect.CURVES
    if any(x.dtype == torch.bool for x in find(Op.LOAD, element)):  # as in `x * (x > 0)`
        found |= Effect.KINKS
    return found
