"""Which inputs look like caches, judged by how a graph reaches into them."""

from __future__ import annotations

import math
import re
from enum import IntEnum
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_paged.passes import nodes
from compile_paged.passes.memory import Memory
from compile_paged.report.names import elements, extents, input_name, is_view
from compile_paged.torch_compat import source_name

RANKINGS = {"topk", "sort", "argsort", "argmax"}
_CACHE = re.compile(r"cache(?!d)|pool(?![ei])|pages|past_?k|(k|key|v|value)_past|past_v\b")
_LEARNED = re.compile(r"emb|table|weight|codebook|expert")
_OTHER = re.compile(
    r"table|len(s|gth|\b)|pos|ids|indic|indptr|num_|use_|size|scale|mask|state"
    r"|cos|sin[_'\]]|sin$|rope|rotar|freq"
)


class Sign(IntEnum):
    """How strongly a read suggests a cache."""

    NONE = 0  # any activation is read like this
    GROWN = 1  # joined to new tokens by a `cat`
    CHOSEN = 2  # indexed, but a parameter or by a ranking, as experts are
    INDEXED = 3  # indexed by other inputs, as embeddings also are
    WRITTEN = 4
    PAGED = 5  # indexed by a table, or pieced together row by row


class Read(NamedTuple):
    sign: Sign
    source: Node  # the input
    node: Node  # where the read is made


def is_cache_name(name: str) -> bool:
    """Not that of a table, a length, a scale, rotary angles or a recurrent state."""
    return bool(_CACHE.search(name.lower()) and not _OTHER.search(name.lower()))


def _is_learned(source: Node) -> bool:
    """Rows that ids pick from a plain tensor are pages or embeddings: only its name can tell."""
    return bool(_LEARNED.search(input_name(source).lower()))


class Inputs:
    def __init__(self, memory: Memory, parameters: set[Node], named: set[Node]) -> None:
        self.memory, self._parameters = memory, parameters
        self.named = named  # the inputs that the user calls caches
        self.given: set[Node] = set()  # computed from an input
        self._ranked: set[Node] = set()  # indices that come from a ranking
        for node in memory.position:
            above = nodes.operands(node) if nodes.reads_data(node) else []
            if node.op == "placeholder" or not self.given.isdisjoint(above):
                self.given.add(node)
            inherits = is_index(node) and not self._ranked.isdisjoint(above)
            if inherits or nodes.name(node) in RANKINGS:
                self._ranked.add(node)

    @classmethod
    def of(cls, original: GraphModule, memory: Memory) -> Inputs:
        """`memory` is that of the trace of `original`."""
        given = dict(
            zip(memory.position, original.graph.find_nodes(op="placeholder"), strict=False)
        )
        parameters = {
            ours
            for ours, theirs in given.items()
            if isinstance(theirs.meta.get("example_value"), torch.nn.Parameter)
            or ours.meta.get("is_parameter")
        }
        named = {ours for ours, theirs in given.items() if is_cache_name(source_name(theirs))}
        learned = {ours for ours, theirs in given.items() if _is_learned(theirs)}
        return cls(memory, parameters | (learned - named), named - parameters)

    def inside(self, call: Node, body: GraphModule) -> Inputs:
        """Those of a branch or a loop's body, which are the last operands of its call."""
        inner = filter(nodes.is_tensor, reversed(body.graph.find_nodes(op="placeholder")))
        outer = (self.memory.storage[x] for x in reversed(nodes.operands(call)))
        given = dict(zip(inner, outer, strict=False))
        kinds = ({x for x in given if given[x] in kind} for kind in (self._parameters, self.named))
        return Inputs(Memory(body.graph), *kinds)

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
        ndim = nodes.value(cat).ndim
        own = [x for x in nodes.operands(cat) if self._is_cut_from(read.source, x)]
        along_tokens = nodes.arguments(cat)["dim"] % ndim < ndim - 1
        if not own or not along_tokens or self.rank(read.source) < 3:
            return read
        is_ragged = len(own) > 1 and ndim < self.rank(read.source)
        if is_ragged and any(None in extents(x) or extents(x) != extents(own[0]) for x in own):
            return Read(Sign.PAGED, read.source, cat)
        is_returned = any(u.op == "output" for x in self.memory.aliases[cat] for u in x.users)
        is_kept = is_returned or self._is_memory(read.source, cat)
        return Read(max(read.sign, Sign.GROWN), read.source, cat) if is_kept else read

    def _is_cut_from(self, source: Node, x: Node) -> bool:
        """Whether it is a view of `source`, or of a `cat` of such views."""
        whole = self.memory.storage[x]
        parts = nodes.operands(whole) if nodes.name(whole) == "cat" else [whole]
        return all(self.memory.storage[part] is source for part in parts)

    def _is_memory(self, source: Node, cat: Node) -> bool:
        """Whether `cat` puts it before fewer new tokens, which unlike it have other uses."""
        old, *_, new = nodes.operands(cat) * 2
        if self.memory.storage[old] is not source or elements(old) < elements(new):
            return False
        uses = (u for x in self.memory.aliases[self.memory.storage[new]] for u in nodes.readers(x))
        return not self.is_weight(source) and any(u is not cat and not is_view(u) for u in uses)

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

    def is_cache(self, source: Node) -> bool:
        """Whether it is one whatever is done with it: by its name, or since rows are put in it."""
        is_put = any(nodes.name(w) in nodes.INDEXED for w in self.memory.writes(source))
        is_told = (
            self.rank(source) > 2 if source in self.named else is_put and self.rank(source) > 3
        )
        return is_told and bool(self.read(source))

    def strongest(self, reads: frozenset[Read]) -> Read:
        """Of keys and their scales, the keys."""
        when = self.memory.when
        return max(
            reads, key=lambda r: (r.sign, elements(r.node), elements(r.source), when(r.node))
        )


def is_index(node: Node) -> bool:
    example = nodes.value(node)
    return nodes.is_tensor(node) and example.dtype in (torch.int16, torch.int32, torch.int64)


def _takes_pages(gather: Node, indices: list[Node]) -> bool:
    """Whole rows with heads are listed for each request, or pages are joined into one axis."""
    source, shape = extents(nodes.operands(gather)[0]), extents(gather)
    if len(source) < 3 or source[-1] != shape[-1]:
        return False
    is_table = nodes.name(gather) != "gather" and any(nodes.value(x).ndim > 1 for x in indices)
    return (is_table and len(source) > 3) or joins_pages(gather)


def joins_pages(gather: Node) -> bool:
    source, shape = extents(nodes.operands(gather)[0]), extents(gather)
    row, views = source[2:], [extents(u) for u in gather.users if nodes.name(u) == "view"]
    if not row or None in shape or shape[1 - len(source) :] != source[1:]:
        return False
    tokens = math.prod(shape[-len(source) : -len(row)])  # type: ignore[arg-type]
    return any(len(v) < len(shape) and v[-len(row) - 1 :] == [tokens, *row] for v in views)
