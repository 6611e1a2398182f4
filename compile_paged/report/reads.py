"""Which inputs look like caches, judged by how a graph reaches into them."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_paged.passes import nodes
from compile_paged.passes.memory import Memory
from compile_paged.report.names import elements, extents

RANKINGS = {"topk", "sort", "argsort", "argmax"}


class Sign(IntEnum):
    """How strongly a read suggests a cache."""

    NONE = 0  # any activation is read like this
    GROWN = 1  # joined to something by a `cat` that is also returned
    CHOSEN = 2  # indexed, but a parameter or by a ranking, as experts are
    INDEXED = 3  # indexed by other inputs, as embeddings also are
    WRITTEN = 4
    PAGED = 5  # indexed by a table, or pieced together row by row


class Read(NamedTuple):
    sign: Sign
    source: Node  # the input
    node: Node  # where the read is made


class Inputs:
    def __init__(self, original: GraphModule, memory: Memory) -> None:
        self.memory = memory
        theirs = original.graph.find_nodes(op="placeholder")
        self._parameters = {
            ours
            for node, ours in zip(theirs, memory.position, strict=False)
            if isinstance(node.meta.get("example_value"), torch.nn.Parameter)
            or ours.meta.get("is_parameter")
        }
        self.given: set[Node] = set()  # computed from an input
        self._ranked: set[Node] = set()  # indices that come from a ranking
        for node in memory.position:
            above = nodes.operands(node) if nodes.reads_data(node) else []
            if node.op == "placeholder" or not self.given.isdisjoint(above):
                self.given.add(node)
            inherits = is_index(node) and not self._ranked.isdisjoint(above)
            if inherits or nodes.name(node) in RANKINGS:
                self._ranked.add(node)

    def rank(self, node: Node) -> int:
        return self.memory.rank(self.memory.storage[node])

    def is_filled(self, source: Node) -> bool:
        return any(nodes.name(w) in (*nodes.INDEXED, "copy") for w in self.memory.writes(source))

    def is_weight(self, source: Node) -> bool:
        is_fixed = source in self._parameters or source.op == "get_attr" or self.rank(source) < 3
        return is_fixed and not self.is_filled(source)

    def read(self, source: Node) -> Read | None:
        """An input as a whole. Lengths, tables, masks and weights are no reads."""
        example, rank = nodes.value(source), self.rank(source)
        if source.op != "placeholder" or example.dtype == torch.bool:
            return None
        least = 3 if is_index(source) or source in self._parameters else 2
        if rank > 1 and self.is_filled(source) and not (is_index(source) and rank < least):
            return Read(Sign.WRITTEN, source, source)
        return Read(Sign.NONE, source, source) if rank >= least else None

    def gathered(self, read: Read, node: Node) -> Read:
        """`read`, once the gather `node` has indexed it."""
        indices = [x for x in nodes.operands(node)[1:] if x in self.given and is_index(x)]
        if not indices or read.sign is Sign.PAGED:
            return read
        is_expert = read.source in self._parameters or not self._ranked.isdisjoint(indices)
        if is_expert and read.sign is not Sign.WRITTEN:
            return Read(Sign.CHOSEN, read.source, node)
        is_paged = self.rank(read.source) > 2 and _takes_pages(node, indices)
        return Read(Sign.PAGED if is_paged else max(read.sign, Sign.INDEXED), read.source, node)

    def joined(self, read: Read, cat: Node) -> Read:
        """`read`, once it is a part of `cat`."""
        memory, ndim = self.memory, nodes.value(cat).ndim
        own = [x for x in nodes.operands(cat) if memory.storage[x] is read.source]
        along_tokens = nodes.arguments(cat)["dim"] % ndim < ndim - 1
        if not own or not along_tokens or self.rank(read.source) < 3:
            return read
        is_ragged = len(own) > 1 and ndim < self.rank(read.source)
        if is_ragged and any(None in extents(x) or extents(x) != extents(own[0]) for x in own):
            return Read(Sign.PAGED, read.source, cat)
        is_returned = any(u.op == "output" for x in memory.aliases[cat] for u in x.users)
        return Read(max(read.sign, Sign.GROWN), read.source, cat) if is_returned else read

    def are_keys_and_values(self, a: Read, b: Read) -> bool:
        """With no softmax to go by, as opposed to the two matrices of an expert or an adapter."""
        weakest = min(a.sign, b.sign)
        is_alike = extents(a.source)[:-1] == extents(b.source)[:-1]
        is_picked = weakest is Sign.INDEXED and self.rank(a.source) > 2
        has_heads = weakest is not Sign.CHOSEN and self.rank(a.source) > 3
        return weakest >= Sign.WRITTEN or (is_alike and (is_picked or has_heads))

    def is_context(self, read: Read) -> bool:
        """Whether it is more than an embedding, or a rotary table whose rows end in pairs."""
        width = extents(read.source)[-1] or 0
        return read.sign >= Sign.INDEXED and self.rank(read.source) > 2 and width > 2

    def strongest(self, reads: frozenset[Read]) -> Read:
        """Of keys and their scales, the keys."""
        return max(reads, key=lambda r: (r.sign, elements(r.node), self.memory.when(r.node)))


def is_index(node: Node) -> bool:
    example = nodes.value(node)
    return nodes.is_tensor(node) and example.dtype in (torch.int16, torch.int32, torch.int64)


def _takes_pages(gather: Node, indices: list[Node]) -> bool:
    """Whole rows with heads are listed for each request, or pages are joined into one axis."""
    source, shape = extents(nodes.operands(gather)[0]), extents(gather)
    if len(source) < 3 or source[-1] != shape[-1]:
        return False
    is_table = nodes.name(gather) != "gather" and any(nodes.value(x).ndim > 1 for x in indices)
    if is_table and len(source) > 3:
        return True
    row, views = source[2:], [extents(u) for u in gather.users if nodes.name(u) == "view"]
    if None in shape or shape[1 - len(source) :] != source[1:]:
        return False
    tokens = math.prod(shape[-len(source) : -len(row)])  # type: ignore[arg-type]
    return any(len(v) < len(shape) and v[-len(row) - 1 :] == [tokens, *row] for v in views)
