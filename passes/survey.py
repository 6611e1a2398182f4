"""A quick sweep that marks what each node seems to be, to find candidates and to tell misses.

It only decides where to look. What is fused is decided by lifting.
"""

from __future__ import annotations

from enum import Flag, auto

import torch
from torch.fx import Graph, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.memory import Memory


class Role(Flag):
    INPUT = auto()  # an input's data, perhaps converted or scaled
    DENSE = auto()  # the same, of three or more axes
    GATHERED = auto()
    SCORES = auto()
    PROBABILITIES = auto()
    RECTIFIED = auto()
    LOGITS = auto()  # an indexer's, summed over heads
    STATISTIC = auto()  # a row's maximum or sum, or a pointwise function of those
    CACHED = DENSE | GATHERED
    SOFT = SCORES | PROBABILITIES


NONE = Role(0)
_EXPONENTIALS = {"_softmax", "_safe_softmax", "exp", "exp2"}
_RECTIFIERS = {"relu", "clamp", "clamp_min", "maximum", "threshold", "where", "masked_fill"}
_KEEP_INPUT = {"_to_copy", "clone", "mul", "div", "cat", "repeat", "where", "masked_fill"}


class Survey:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.memory = memory
        self.roles: dict[Node, Role] = {}
        self.attention: list[Node] = []  # products of probabilities and cached values
        self.indexer: list[Node] = []  # sums of rectified scores
        self.projections: list[Node] = []  # products with gathered rows
        self._stored: dict[Node, Role] = {}  # what was written into an intermediate
        for node in graph.nodes:
            if nodes.is_tensor(node):
                self.roles[node] = self._role(node)
                if nodes.written(node) and not memory.is_input(node):
                    self._stored[memory.storage[node]] = self.roles[node]

    def __getitem__(self, node: Node) -> Role:
        return self.roles[node] | self._stored.get(self.memory.storage[node], NONE)

    def _role(self, node: Node) -> Role:
        example, name = nodes.value(node), nodes.name(node)
        if self.memory.is_input(node):
            if not self.memory.may_be_cache(node):
                return NONE
            return Role.INPUT | (
                Role.DENSE if nodes.value(self.memory.base[node]).ndim > 2 else NONE
            )
        if (
            not (example.is_floating_point() or example.element_size() == 1)
            or example.dtype == torch.bool
        ):
            return NONE
        if not nodes.reads_data(node):
            return NONE
        each = [self[x] for x in nodes.operands(node)]
        every = NONE
        for role in each:
            every |= role
        if memory.parent(node) is not None and not memory.changes_data(node):
            return every
        if name == "sdpa":
            if (each[1] | each[2]) & Role.CACHED:
                self.attention.append(node)
            return NONE
        if name in nodes.PRODUCTS:
            return self._product(node, *each[-2:])
        if name in nodes.GATHERS and each[0] & Role.INPUT:
            return Role.GATHERED
        if name in _EXPONENTIALS and every & (Role.SOFT | Role.CACHED):
            if not _is_statistic(each):
                return Role.PROBABILITIES
        if name in nodes.REDUCTIONS:
            return self._reduction(node, every)
        result = every & ~Role.STATISTIC
        if name not in _KEEP_INPUT:
            result &= ~(Role.INPUT | Role.DENSE)
        if name in _RECTIFIERS and every & Role.SCORES:
            result |= Role.RECTIFIED
        if nodes.is_pointwise(node) and _is_statistic(each):
            result |= Role.STATISTIC
        return result

    def _product(self, node: Node, a: Role, b: Role) -> Role:
        for x, y in ((a, b), (b, a)):
            if x & Role.PROBABILITIES and y & Role.CACHED and not y & Role.SOFT:
                self.attention.append(node)
                return NONE
        if (a | b) & Role.RECTIFIED and not (a | b) & Role.PROBABILITIES:
            self.indexer.append(node)
            return Role.LOGITS
        if (a | b) & Role.SOFT and not (a | b) & Role.GATHERED:
            return NONE
        if (a | b) & Role.GATHERED:
            self.projections.append(node)
        weights = [self.memory.base[x].meta.get("is_parameter") for x in nodes.operands(node)[-2:]]
        if any(weights):
            return (a | b) & Role.GATHERED
        return Role.SCORES if (a | b) & (Role.INPUT | Role.GATHERED) else NONE

    def _reduction(self, node: Node, role: Role) -> Role:
        if nodes.name(node) == "sum":
            if role & Role.PROBABILITIES and role & Role.CACHED:
                self.attention.append(node)
            elif role & Role.RECTIFIED and not role & Role.PROBABILITIES:
                self.indexer.append(node)
                return Role.LOGITS
            if not role & Role.SOFT:
                return Role.SCORES if role & (Role.INPUT | Role.GATHERED) else NONE
        return role & Role.SOFT | Role.STATISTIC if role & Role.SOFT else NONE


def _is_statistic(roles: list[Role]) -> bool:
    soft = [role for role in roles if role & Role.SOFT]
    return bool(soft) and all(role & Role.STATISTIC for role in soft)
