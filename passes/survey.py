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
    PAGED = auto()  # computed from gathered pages, by any means
    FILLED = auto()  # an input's data, which this graph also writes to
    LATENT = auto()  # a cache's rows times a weight
    CACHED = DENSE | GATHERED
    SOFT = SCORES | PROBABILITIES


NONE = Role(0)
_EXPONENTIALS = {"_softmax", "_safe_softmax", "exp", "exp2"}
_RECTIFIERS = {"relu", "clamp", "clamp_min", "maximum", "threshold", "where", "masked_fill"}
_RECTIFIERS |= {"abs", "hardtanh"}
_SMOOTH_RECTIFIERS = {"softplus", "gelu", "silu", "elu", "leaky_relu"}
_KEEP_INPUT = {"_to_copy", "clone", "mul", "div", "cat", "repeat", "where", "masked_fill"}
_KEEP_INPUT |= {"stack", "flip", "roll", "constant_pad_nd", "copy", "nan_to_num", "sub"}
_KEEP_INPUT |= {"select_scatter", "slice_scatter", *nodes.INDEXED}


class Survey:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self.memory = memory
        self.roles: dict[Node, Role] = {}
        self.attention: list[Node] = []  # products of probabilities and cached values
        self.indexer: list[Node] = []  # sums of rectified scores
        self.projections: list[Node] = []  # products with gathered rows
        self.unweighted: list[Node] = []  # products of pages and scores that met no softmax
        self.projected: set[Node] = set()  # attention whose keys or values may be `LATENT`
        self._stored: dict[Node, Role] = {}  # what was written into an intermediate
        for node in graph.nodes:
            if nodes.is_tensor(node):
                self.roles[node] = self._role(node)
                if nodes.written(node) and not memory.is_input(node):
                    self._stored[memory.storage[node]] = self[node]

    def __getitem__(self, node: Node) -> Role:
        if node not in self.roles:  # a write with no result
            return NONE
        return self.roles[node] | self._stored.get(self.memory.storage[node], NONE)

    def _role(self, node: Node) -> Role:
        example, name = nodes.value(node), nodes.name(node)
        is_grown = nodes.name(self.memory.base[node]) == "cat" and self.memory.may_be_cache(node)
        if self.memory.is_input(node) or is_grown:
            if not self.memory.may_be_cache(node):
                return NONE
            is_dense = self.memory.rank(self.memory.base[node]) > 2
            return Role.INPUT | (Role.DENSE if is_dense else NONE) | self._filled(node)
        is_data = example.is_floating_point() or example.is_complex() or example.itemsize == 1
        if not is_data or example.dtype == torch.bool or not nodes.reads_data(node):
            return NONE
        each = [self[x] for x in nodes.operands(node)]
        every = NONE
        for role in each:
            every |= role
        if memory.parent(node) is not None and not memory.changes_data(node):
            return every
        if name == "sdpa":
            if (each[1] | each[2]) & (Role.CACHED | Role.LATENT):
                self._attends(node, every)
            return NONE
        if name in nodes.PRODUCTS:
            return self._product(node, *each[-2:])
        if name in nodes.GATHERS and each[0] & Role.INPUT:
            return Role.GATHERED | (Role.PAGED if each[0] & Role.DENSE else NONE)
        if name in _EXPONENTIALS and every & (Role.SOFT | Role.CACHED) and not _is_statistic(each):
            return Role.PROBABILITIES | every & Role.LATENT
        if name in nodes.REDUCTIONS:
            return self._reduction(node, every)
        result = every & ~Role.STATISTIC
        if name not in _KEEP_INPUT:
            result &= ~(Role.INPUT | Role.DENSE | Role.FILLED | Role.LATENT)
        by_sign = any(nodes.name(x) in ("gt", "ge") for x in nodes.operands(node))
        is_smooth = name in _SMOOTH_RECTIFIERS and every & Role.PAGED
        if (name in _RECTIFIERS or by_sign or is_smooth) and every & Role.SCORES:
            result |= Role.RECTIFIED
        if nodes.is_pointwise(node) and _is_statistic(each):
            result |= Role.STATISTIC
        return result

    def _filled(self, node: Node) -> Role:
        fills = (nodes.name(w) in (*nodes.INDEXED, "copy") for w in self.memory.writes(node))
        return Role.FILLED if any(fills) else NONE

    def _attends(self, node: Node, operands: Role) -> None:
        self.attention.append(node)
        if operands & Role.LATENT:
            self.projected.add(node)

    def _product(self, node: Node, a: Role, b: Role) -> Role:
        both = a | b
        for x, y in ((a, b), (b, a)):
            is_value = y & (Role.LATENT | Role.PAGED) or (y & Role.CACHED and not y & Role.SOFT)
            if x & Role.PROBABILITIES and not y & Role.PROBABILITIES and is_value:
                self._attends(node, both)
                return NONE
        if a & b & Role.PAGED and both & Role.SCORES and not both & Role.PROBABILITIES:
            self.unweighted.append(node)
        if both & Role.RECTIFIED and not both & Role.PROBABILITIES:
            self.indexer.append(node)
            return Role.LOGITS
        origin = both & (Role.PAGED | Role.LATENT)
        if both & Role.SOFT and not both & Role.GATHERED:
            return Role.SCORES | origin if origin and not both & Role.PROBABILITIES else NONE
        if both & Role.GATHERED:
            self.projections.append(node)
        pair = nodes.operands(node)[-2:]
        weights = [self.memory.base[x] for x in pair]
        for factor, base, rows in zip(pair, weights, (b, a), strict=True):
            is_matrix = 2 in (nodes.value(factor).ndim, nodes.value(base).ndim)
            if is_matrix and self.memory.is_input(factor) and rows & (Role.GATHERED | Role.FILLED):
                origin |= Role.LATENT
        if any(weight.meta.get("is_parameter") for weight in weights):
            return both & Role.GATHERED | origin
        return Role.SCORES | origin if both & (Role.INPUT | Role.GATHERED | Role.LATENT) else NONE

    def _reduction(self, node: Node, role: Role) -> Role:
        if nodes.name(node) in ("sum", "mean"):
            if role & Role.PROBABILITIES and role & Role.CACHED:
                self.attention.append(node)
            elif role & Role.RECTIFIED and not role & Role.PROBABILITIES:
                self.indexer.append(node)
                return Role.LOGITS
            if not role & Role.SOFT:
                return (
                    Role.SCORES | role & Role.PAGED if role & (Role.INPUT | Role.GATHERED) else NONE
                )
        return role & Role.SOFT | Role.STATISTIC if role & Role.SOFT else NONE


def _is_statistic(roles: list[Role]) -> bool:
    soft = [role for role in roles if role & Role.SOFT]
    return bool(soft) and all(role & Role.STATISTIC for role in soft)
