"""Follow each input's data through a graph, to the places where it is used as a cache is.

This asks no recogniser, so it also finds what they overlook. An operation that it does not know
passes its operands' data on. Only misses depend on what it guesses.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from compile_paged.passes import memory, nodes
from compile_paged.report.names import elements, extents, is_view
from compile_paged.report.reads import RANKINGS, Inputs, Read, Sign

_WHOLE_ATTENTIONS = ("sdpa", "scaled_dot_product", "flex_attention")
_RECTIFIERS = {"relu", "clamp", "clamp_min", "maximum", "threshold"}


@dataclass(frozen=True)
class Flow:
    """What a tensor is made of."""

    reads: frozenset[Read] = frozenset()
    products: frozenset[Node] = frozenset()  # of queries and keys, so that it holds scores
    is_soft: bool = False  # it has been through a softmax
    is_rectified: bool = False
    is_statistic: bool = False  # scores, reduced along some axis
    is_weight: bool = False  # it is made of weights alone


EMPTY = Flow()


@dataclass
class Site:
    """Where an attention mixes its values, or an indexer ranks its scores."""

    kind: str
    node: Node
    products: frozenset[Node]
    keys: Read | None
    values: Read | None = None
    is_soft: bool = True


def _merged(flows: Iterable[Flow]) -> Flow:
    flows = list(flows)
    scored = [f for f in flows if f.products]
    return Flow(
        frozenset().union(*(f.reads for f in flows)),
        frozenset().union(*(f.products for f in flows)),
        any(f.is_soft for f in flows),
        any(f.is_rectified for f in flows),
        bool(scored) and all(f.is_statistic for f in scored),
        all(f.is_weight for f in flows),
    )


def _data(node: Node) -> list[Node]:
    """The operands that give a node its values, as opposed to its indices and conditions."""
    found = nodes.operands(node) if nodes.reads_data(node) else []
    if nodes.name(node) in nodes.GATHERS:
        return found[:1]
    if nodes.name(node) in nodes.INDEXED:
        found = [x for x in found if nodes.value(x).dtype == nodes.value(found[0]).dtype]
    return [x for x in found if nodes.value(x).dtype != torch.bool]


class Sweep:
    def __init__(self, inputs: Inputs, ends: set[Node]) -> None:
        """Nothing is followed past `ends`."""
        self.inputs, self.memory = inputs, inputs.memory
        self.sites: list[Site] = []
        self.cache_free: set[Node] = set()  # attentions that are known to read no cache
        self.weighed: set[Node] = set()  # the products whose scores have met some values
        self.flows: dict[Node, Flow] = {}  # of each node, when it was made
        self._held: dict[Node, Flow] = {}  # of each storage, after the latest write
        self._keys: dict[Node, frozenset[Read]] = {}  # what reaches just one side of a product
        self._shared: dict[Node, set[Node]] = {}  # the inputs that reach both
        for node in self.memory.position:
            if nodes.producer(node) is node and any(
                word in nodes.name(node) for word in _WHOLE_ATTENTIONS
            ):
                self._attend_at_once(node)
            if not nodes.is_tensor(node):
                continue
            storage = self.memory.storage[node]
            if storage is node or not (is_view(node) or self.memory.is_input(node)):
                flow = EMPTY if node in ends else self._flow(node)
                self._held[storage] = flow
            self.flows[node] = self._held[storage]

    def __getitem__(self, node: Node) -> Flow:
        return self._held[self.memory.storage[node]]

    def origins(self, flow: Flow) -> frozenset[Read]:
        return flow.reads | self.keys(flow.products)

    def keys(self, products: Iterable[Node]) -> frozenset[Read]:
        return frozenset().union(*(self._keys[p] for p in products))

    def path(self, end: Node, read: Read | None, products: frozenset[Node]) -> list[Node]:
        """The computations that lead to `end` from a read or from some scores, in order."""
        found, pending = set[Node](), [end]
        while pending:
            node = pending.pop()
            for x in _data(node):
                write = self.memory.ref(x, self.memory.when(node)).write
                for step in {x, write or x} & self.flows.keys() - found:
                    flow = self.flows[step]
                    if flow.is_statistic and nodes.name(end) not in RANKINGS:
                        continue
                    if read in self.origins(flow) or flow.products & products:
                        found.add(step)
                        pending += [step] * (not self.memory.is_input(step))
        computed = (n for n in found if not (memory.is_view(n) or self.memory.is_input(n)))
        return sorted(computed, key=self.memory.when)

    def _flow(self, node: Node) -> Flow:
        name, data = nodes.name(node), _data(node)
        if self.memory.is_input(node):
            read = self.inputs.read(node)
            return Flow(frozenset([read] if read else []), is_weight=self.inputs.is_weight(node))
        if any(word in name for word in _WHOLE_ATTENTIONS):
            return EMPTY
        if not data:
            return Flow(is_weight=node not in self.inputs.given)
        if name in nodes.PRODUCTS:
            a, b = data[:2] if name == "_scaled_mm" else data[-2:]
            return self._product(node, a, b)
        if name in ("sum", "mean") and (factors := self._factors(data[0])):
            return self._product(node, *factors)
        is_summary = name in nodes.REDUCTIONS or name in RANKINGS or is_view(node)
        flow = _merged(
            self[x]
            for x in data
            if not self[x].is_statistic or is_summary or elements(x) == elements(node)
        )
        if name in nodes.GATHERS:
            reads = frozenset(self.inputs.gathered(read, node) for read in flow.reads)
            return dataclasses.replace(flow, reads=reads, is_weight=False)
        if name == "cat":
            reads = frozenset(self.inputs.joined(read, node) for read in flow.reads)
            return dataclasses.replace(flow, reads=reads)
        if name in RANKINGS:
            self._rank(nodes.producer(node), flow)
            return flow if name == "sort" else EMPTY
        if "softmax" in name or (name in ("exp", "exp2") and flow.products):
            is_statistic = flow.is_statistic and "softmax" not in name
            return dataclasses.replace(flow, is_soft=True, is_statistic=is_statistic)
        if name in nodes.REDUCTIONS and flow.products:
            return dataclasses.replace(flow, is_statistic=True)
        if name in _RECTIFIERS and flow.products:
            return dataclasses.replace(flow, is_rectified=True)
        return flow

    def _factors(self, node: Node) -> list[Node] | None:
        """The two tensors of a product that is spelled as a multiplication and a sum."""
        while nodes.is_pointwise(node) or is_view(node):
            data = [x for x in _data(node) if nodes.value(x).ndim]
            if nodes.name(node) == "mul" and len(data) == 2:
                scores = [x for x in data if self[x].products or self[x].is_soft]
                if len(scores) != 1 or elements(scores[0]) < elements(node):
                    return data
            if not data or nodes.written(node):
                break
            node = max(data, key=elements)
        return None

    def _product(self, node: Node, a: Node, b: Node) -> Flow:
        x, y = (EMPTY if self[n].is_statistic and not self[n].is_soft else self[n] for n in (a, b))
        if (y.is_soft, bool(y.products)) > (x.is_soft, bool(x.products)):
            x, y, a, b = y, x, b, a
        if x.is_soft:
            is_merge = any(site.node is self.memory.storage[b] for site in self.sites)
            if not (y.is_soft or x.is_statistic or is_merge):
                self._attend(node, x, y, _is_square(node, b))
            return EMPTY
        if x.is_weight or y.is_weight:
            both = _merged([x, y])
            if both.is_rectified:
                return both
            reads = (r for r in both.reads if r.sign and nodes.name(r.node) != "embedding")
            pages = (r for r in self.keys(both.products) if r.sign is Sign.PAGED)
            return Flow(frozenset((*reads, *pages)))
        if (keys := self.keys(x.products)) and y.reads:
            best, other = self.inputs.strongest(keys), self.inputs.strongest(y.reads)
            rest = frozenset(r for r in keys if r.source is not best.source)
            is_linear = rest and elements(other.node) < elements(best.node)  # q @ (k.mT @ v)
            pair = best, self.inputs.strongest(rest) if is_linear and not other.sign else other
            is_kept = pair[1].sign > Sign.GROWN or elements(node) % (elements(pair[1].node) or 1)
            if is_attention := is_kept and self.inputs.are_keys_and_values(*pair):
                self.sites.append(Site("attention", node, x.products, *pair, is_soft=False))
            if is_attention or min(read.sign for read in pair) >= Sign.CHOSEN:
                return EMPTY
        self._score(node, x, y)
        is_rectified = x.is_rectified or y.is_rectified
        return Flow(products=x.products | y.products | {node}, is_rectified=is_rectified)

    def _score(self, node: Node, x: Flow, y: Flow) -> None:
        """What reaches both the queries and the keys is the model's own input, and no cache."""
        left, right = self.origins(x), self.origins(y)
        shared = self._shared[node] = {r.source for r in left} & {r.source for r in right}
        self._keys[node] = self._telling(left | right, shared)

    def _telling(self, reads: frozenset[Read], shared: set[Node]) -> frozenset[Read]:
        own = (r for r in reads if r.source not in shared or r.sign in (Sign.GROWN, Sign.PAGED))
        return frozenset(r for r in own if r.sign or not self.inputs.is_weight(r.source))

    def _attend_at_once(self, node: Node) -> None:
        q, k, v = node.args[:3]
        if isinstance(q, Node) and isinstance(k, Node) and isinstance(v, Node):
            self._score(node, self[q], self[k])
            if own := self._keys[node] & self.origins(self[k]):
                self._keys[node] = own
            elif not self.origins(self[v]):
                self._keys[node] = frozenset()
            is_square = extents(q)[-2] == extents(k)[-2] is not None
            self._attend(node, Flow(products=frozenset([node])), self[v], is_square)

    def _attend(self, node: Node, weights: Flow, mixed: Flow, is_square: bool) -> None:
        """With as many queries as keys, nothing need have been kept from an earlier call."""
        self.weighed |= weights.products
        shared = set().union(*(self._shared[p] for p in weights.products))
        keys, values = self.keys(weights.products), self._telling(self.origins(mixed), shared)
        sign = _sign(keys | values)
        if not weights.products:  # the scores are an input, or something else has made them
            keys, values = (self._gathered(flow) for flow in (weights, mixed))
            if len(weights.reads) > 1 and not (keys or values or is_square):
                keys, values = self._alike(weights, mixed)
            is_cached = bool(keys and values) or _sign(keys | values) is Sign.PAGED
        elif (is_square and sign <= Sign.GROWN) or (
            not sign and self._is_cross(node, weights, values)
        ):
            self.cache_free.add(node)
            return
        else:  # one stack of matrices that has met only activations is a layer of experts
            is_layer = mixed.products and [self.inputs.rank(r.source) for r in values] == [3]
            is_cached = bool(values and not is_layer) or sign >= Sign.GROWN
        if is_cached:
            k, v = (self.inputs.strongest(x) if x else None for x in (keys, values))
            self.sites.append(Site("attention", node, weights.products, k, v))

    def _is_cross(self, node: Node, weights: Flow, values: frozenset[Read]) -> bool:
        """Several queries see all of an input that is being trained, or is its own keys."""
        sources, keys = {r.source for r in values}, {r.source for r in self.keys(weights.products)}
        if not sources or 1 in extents(node)[-2:] or sources & self.inputs.named:
            return False
        scores = [node, *self.path(node, None, weights.products)]
        if any(nodes.value(x).dtype == torch.bool for n in scores for x in nodes.operands(n)):
            return False
        whole = set(map(elements, _data(node))) if len(weights.products) == 1 else ()
        own_keys = {x for x in keys if self.inputs.rank(x) == 3 and elements(x) in whole}
        return all(x.meta.get("needs_grad") or x in own_keys for x in sources)

    def _gathered(self, flow: Flow) -> frozenset[Read]:
        reads = (r for r in flow.reads if r.node is not r.source)
        return frozenset(filter(self.inputs.is_context, reads))

    def _alike(self, weights: Flow, mixed: Flow) -> list[frozenset[Read]]:
        """Dense keys that are scored without a product, as by a distance, and their values."""
        pairs = itertools.product(weights.reads - mixed.reads, mixed.reads)
        found = [(k, v) for k, v in pairs if self.inputs.are_keys_and_values(k, v)]
        return [frozenset(pair[i] for pair in found) for i in range(2)]

    def _rank(self, node: Node, scores: Flow) -> None:
        if not (keys := self.keys(scores.products)) or any(s.node is node for s in self.sites[-1:]):
            return
        best = self.inputs.strongest(keys)
        has_heads = self.inputs.rank(best.source) > 3
        if scores.is_rectified or has_heads or best.sign >= Sign.WRITTEN:
            self.sites.append(Site("indexer", node, scores.products, best))


def _is_square(product: Node, values: Node) -> bool:
    """Whether each head that shares the values has a query for every one of them."""
    return elements(values) > 0 and elements(product) % elements(values) == 0


def _sign(reads: Iterable[Read]) -> Sign:
    return max((read.sign for read in reads), default=Sign.NONE)
