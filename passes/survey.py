"""A quick sweep that marks what each tensor may be, to find the candidates that are worth lifting.

It knows operations only by their `Effect`, so a new lift rule is all that a new spelling needs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from enum import Flag, auto

import torch
from torch.fx import Graph, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.effects import Effect, Effects
from compile_paged.passes.lift.lifter import RULES
from compile_paged.passes.memory import Memory
from compile_paged.torch_compat import tree_leaves


class Role(Flag):
    INPUT = auto()  # an elementwise function of an input's data
    DENSE = auto()  # the same, of three or more axes
    FILLED = auto()  # the same, of one that holds codes or that this graph writes to
    GATHERED = auto()
    PAGED = auto()  # computed from gathered pages, by any means
    SUMMARY = auto()  # a cache's rows pooled block by block, which serve as a small cache
    LATENT = auto()  # a cache's rows times a weight
    TERMS = auto()  # data times another tensor, whose sum may be scores
    SCORES = auto()
    RECTIFIED = auto()
    LOGITS = auto()  # an indexer's, summed over heads
    PROBABILITIES = auto()
    STATISTIC = auto()  # a reduction of scores or probabilities, or a pointwise function of those
    CACHED = DENSE | GATHERED
    SOFT = SCORES | PROBABILITIES
    RANKABLE = SOFT | LOGITS


NONE = Role(0)
_DATA = Role.INPUT | Role.GATHERED | Role.LATENT
_ELEMENTS = Role.INPUT | Role.DENSE | Role.FILLED | Role.SUMMARY | Role.LATENT | Role.TERMS


def _union(roles: Iterable[Role]) -> Role:
    return functools.reduce(operator.or_, roles, NONE)


class Survey:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.memory, self.effects = memory, Effects(graph, memory)
        self.roles: dict[Node, Role] = {}
        self.attention: list[Node] = []  # products of probabilities and cached values
        self.indexer: set[Node] = set()  # sums of rectified scores
        self.pooled: set[Node] = set()  # reductions of probabilities, and whatever is ranked
        self.projections: list[Node] = []  # products with gathered rows
        self.gathers: list[Node] = []
        # A 16-bit maximum is a shift only for scores that every op rounds as eager does.
        self.after_narrow_peak: set[Node] = set()
        self._stored: dict[Node, Role] = {}  # what was written into an intermediate
        for node in graph.nodes:
            if ranks(node):
                self._ranked(nodes.operands(node)[0])
            if nodes.is_tensor(node):
                self.roles[node] = self._role(node)
                if self._follows_narrow_peak(node):
                    self.after_narrow_peak.add(node)
                if nodes.written(node) and not memory.is_input(node):
                    self._stored[memory.storage[node]] = self[node]

    def __getitem__(self, node: Node) -> Role:
        if node not in self.roles:  # a write with no result
            return NONE
        return self.roles[node] | self._stored.get(self.memory.storage[node], NONE)

    def does(self, node: Node, effect: Effect) -> bool:
        """Whether any of the operation's results has this effect."""
        results = [node] if nodes.is_tensor(node) else filter(nodes.is_tensor, node.users)
        own = (x for x in results if nodes.producer(x) is nodes.producer(node))
        return any(not memory.is_view(x) and self.effects[x] & effect for x in own)

    def _follows_narrow_peak(self, node: Node) -> bool:
        soft = [x for x in nodes.operands(node) if self[x] & Role.SOFT]
        is_peak = soft and nodes.value(node).itemsize == 2 and self.does(node, Effect.MAXIMISES)
        return bool(is_peak) or not self.after_narrow_peak.isdisjoint(soft)

    def _role(self, node: Node) -> Role:
        base = self.memory.base[node]
        if self.memory.may_be_cache(node) and not self.memory.is_update(base):
            dense = Role.DENSE if self.memory.rank(base) > 2 else NONE
            is_kept = self.memory.writes(node) or not nodes.value(base).is_floating_point()
            return Role.INPUT | dense | (Role.FILLED if is_kept else NONE)
        example, each = nodes.value(node), [self[x] for x in nodes.operands(node)]
        every = _union(each)
        if self.memory.is_input(node) or example.dtype == torch.bool or not nodes.reads_data(node):
            return NONE
        if not every or (memory.parent(node) is not None and not memory.changes_data(node)):
            return every
        does = self.effects[node]
        if does & Effect.GATHERS and each[0] & Role.INPUT and not self.memory.is_update(base):
            self.gathers.append(node)
            return Role.GATHERED | (Role.PAGED if each[0] & Role.DENSE else NONE)
        if not (example.is_floating_point() or example.is_complex() or example.itemsize == 1):
            return every if does & (Effect.ELEMENTWISE | Effect.GATHERS) else NONE
        if does & Effect.ATTENDS:
            if _union(each[1:3]) & (Role.CACHED | Role.LATENT):
                self.attention.append(node)
            return NONE
        if does & Effect.CONTRACTS:
            return self._product(node, *(nodes.operands(node) * 2)[-2:])
        if does & Effect.REDUCES:
            return self._reduction(node, every, bool(does & Effect.SUMS))
        is_statistic = _is_statistic(each)
        if does & Effect.EXPONENTIATES and every & (Role.SOFT | Role.TERMS) and not is_statistic:
            return Role.PROBABILITIES
        result = every & ~Role.STATISTIC
        is_decoded = does & Effect.GATHERS and not each[0]  # codes are looked up in a table
        if not (does & Effect.ELEMENTWISE or is_decoded or self.memory.is_update(base)):
            result &= ~_ELEMENTS
        if does & Effect.MULTIPLIES and every & _DATA:
            result |= Role.TERMS
        is_curved = does & Effect.CURVES or (not does and nodes.is_pointwise(node))
        is_bent = does & Effect.KINKS or (is_curved and every & Role.PAGED)
        if is_bent and every & Role.SCORES and (every & Role.PAGED or not every & Role.LATENT):
            result |= Role.RECTIFIED
        is_pointwise = does & Effect.ELEMENTWISE or nodes.is_pointwise(node)
        return result | Role.STATISTIC if is_statistic and is_pointwise else result

    def _product(self, node: Node, *pair: Node) -> Role:
        a, b = (self[x] for x in pair)
        both = a | b
        for x, y in ((a, b), (b, a)):
            is_value = y & (Role.LATENT | Role.PAGED) or (y & Role.CACHED and not y & Role.SOFT)
            if x & Role.PROBABILITIES and not y & Role.PROBABILITIES and is_value:
                self.attention.append(node)
                return NONE
        has_pages = any(x & Role.PAGED and x & Role.GATHERED and not x & Role.SOFT for x in (a, b))
        if both & Role.RECTIFIED and not both & Role.PROBABILITIES and not has_pages:
            self.indexer.add(node)
            return Role.LOGITS
        origin = both & Role.PAGED
        if both & Role.SOFT and not both & (Role.GATHERED | Role.FILLED):
            is_dense = any(x & Role.DENSE and not x & Role.SOFT for x in (a, b))
            is_keyed = is_dense or both & (Role.PAGED | Role.LATENT)
            return Role.SCORES | origin if is_keyed and not both & Role.PROBABILITIES else NONE
        if both & Role.GATHERED:
            self.projections.append(node)
        weights = [self.memory.base[x] for x in pair]
        for factor, base, rows in zip(pair, weights, (b, a), strict=True):
            is_matrix = 2 in (nodes.value(factor).ndim, nodes.value(base).ndim)
            if is_matrix and self.memory.is_input(factor) and rows & (Role.GATHERED | Role.FILLED):
                origin |= Role.LATENT
        if any(weight.meta.get("is_parameter") for weight in weights):
            return both & Role.GATHERED | origin
        return Role.SCORES | origin if both & _DATA else NONE

    def _reduction(self, node: Node, role: Role, is_sum: bool) -> Role:
        if role & Role.PROBABILITIES:
            if is_sum and role & Role.CACHED:
                self.attention.append(node)
            else:
                self.pooled.add(node)
        elif is_sum and role & Role.RECTIFIED:
            self.indexer.add(node)
            return Role.LOGITS
        if role & Role.SOFT:
            return role & Role.SOFT | Role.STATISTIC
        if is_sum and role & Role.TERMS:
            return Role.SCORES | role & Role.PAGED
        return (
            Role.SUMMARY | Role.INPUT | Role.DENSE
            if _pools_rows(node, role)
            else role & Role.LOGITS
        )

    def _ranked(self, ranked: Node) -> None:
        """Each sum or maximum on the way from a product of queries and keys to a ranking."""

        def sources(node: Node) -> list[Node]:
            is_first = self.does(node, Effect.CONTRACTS) and node not in self.indexer
            found = [*self.memory.writes(node), *([] if is_first else nodes.operands(node))]
            return [x for x in found if self[x] & Role.RANKABLE]

        way = nodes.reach([ranked] if self[ranked] & Role.RANKABLE else [], sources)
        self.pooled.update(x for x in way if self.does(x, Effect.REDUCES | Effect.CONTRACTS))


def ranks(node: Node) -> bool:
    """Whether it gives places along an axis of floats, in a way that no lift rule describes."""
    if not nodes.schema(node) or nodes.name(node) in RULES or "dim" not in nodes.arguments(node):
        return False
    has_floats = any(nodes.value(x).is_floating_point() for x in nodes.operands(node)[:1])
    results = tree_leaves(nodes.value(node))
    return has_floats and any(getattr(x, "dtype", None) == torch.int64 for x in results)


def _pools_rows(node: Node, role: Role) -> bool:
    if not role & (Role.DENSE | Role.PAGED) or role & Role.LOGITS or nodes.value(node).ndim < 3:
        return False
    rank, given = nodes.value(nodes.operands(node)[0]).ndim, nodes.arguments(node).get("dim")
    return all(d % rank < rank - 1 for d in tree_leaves([given or 0]))


def _is_statistic(roles: list[Role]) -> bool:
    soft = [role for role in roles if role & Role.SOFT]
    return bool(soft) and all(role & Role.STATISTIC for role in soft)
