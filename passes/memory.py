"""Which nodes share a storage, and which write each read sees."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from compile_paged.passes import nodes
from compile_paged.torch_compat import HigherOrderOperator, storage_id

_WORDS = (torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)


class Ref(NamedTuple):
    """A tensor that a fused op reads, as `write` left it; None means as it was made."""

    base: Node
    write: Node | None

    def __str__(self) -> str:
        return self.base.name


def parent(node: Node) -> Node | None:
    """The tensor that this one is a view of, or the result of changing in place."""
    call = nodes.producer(node)
    found = nodes.schema(call)
    if found is None or not found.returns or not nodes.is_tensor(node):
        return None
    if nodes.name(node) != "_unsafe_view" and not found.returns[0].alias_info:
        return None
    own = storage_id(nodes.value(node))
    shared = (x for x in nodes.operands(node) if storage_id(nodes.value(x)) == own)
    return next(shared, None)


def is_view(node: Node) -> bool:
    """Whether the node looks at another tensor's memory, and changes nothing."""
    return parent(node) is not None and not nodes.written(node)


def changes_data(node: Node) -> bool:
    reshapes = nodes.schema(node) is not None and torch.Tag.inplace_view in node.target.tags  # type: ignore[union-attr]
    return bool(nodes.written(node)) and not reshapes


def _varying_axes(node: Node) -> int:
    layout = zip(nodes.value(node).shape, nodes.value(node).stride(), strict=True)
    return sum(str(extent) != "1" and str(stride) != "0" for extent, stride in layout)


class Memory:
    """A snapshot of the graph as it was traced."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.base: dict[Node, Node] = {}
        self.storage: dict[Node, Node] = {}  # inputs may share one while being their own bases
        self.aliases: dict[Node, list[Node]] = defaultdict(list)
        self._writes: dict[Node, list[Node]] = defaultdict(list)
        self._ranks: dict[Node, int] = {}
        owners: dict[int, Node] = {}
        for node in graph.nodes:
            if nodes.is_tensor(node):
                above = parent(node)
                self.base[node] = node if above is None else self.base[above]
                key = storage_id(nodes.value(node))
                self.storage[node] = owners.setdefault(key, node)
                self.aliases[self.storage[node]].append(node)
            if changes_data(node):
                for storage in {self.storage[x] for x in nodes.written(node)}:
                    self._writes[storage].append(node)
        returned = {self.storage[x] for x in nodes.operands(graph.output_node())}
        self._allocated = set(filter(self._starts_a_cache, returned))
        self._grown: set[Node] = set()
        for node in sorted(returned, key=self.when):
            if nodes.name(node) == "cat" and any(map(self.may_be_cache, nodes.operands(node))):
                self._grown.add(node)

    def _starts_a_cache(self, base: Node) -> bool:
        """Whether it is made from no data, filled in part, and then read, as at a prompt's step."""
        if base.op != "call_function" or nodes.value(base).ndim < 3 or not self.writes(base):
            return False
        if nodes.reads_data(base) and nodes.operands(base):
            return False
        readers = (u for alias in self.aliases[base] for u in nodes.readers(alias))
        return any(u.op != "output" and parent(u) is None for u in readers)

    def when(self, node: Node) -> int:
        return self.position[node]

    def writes(self, node: Node) -> list[Node]:
        return self._writes.get(self.storage[node], [])

    def _count(self, node: Node, time: int) -> int:
        return bisect.bisect_left(self.writes(node), time, key=self.when)

    def ref(self, node: Node, time: int) -> Ref:
        """What a read of `node` sees just before position `time`."""
        count = self._count(node, time)
        return Ref(self.base[node], self.writes(node)[count - 1] if count else None)

    def next_write(self, ref: Ref) -> Node | None:
        count = self._count(ref.base, self.position[ref.write] + 1) if ref.write else 0
        writes = self.writes(ref.base)
        return writes[count] if count < len(writes) else None

    def is_input(self, node: Node) -> bool:
        """Whether its memory is there before the graph uses it, and stays afterwards."""
        storage = self.storage[node]
        return storage.op in ("placeholder", "get_attr") or storage in self._allocated

    def rank(self, base: Node) -> int:
        """Its number of axes. A flat allocation counts as what it is viewed as."""
        if base not in self._ranks:
            self._ranks[base] = nodes.value(base).ndim
            if self._ranks[base] == 1:
                self._ranks[base] = max(map(_varying_axes, self.aliases[self.storage[base]]))
        return self._ranks[base]

    def is_update(self, base: Node) -> bool:
        """Whether it is another tensor, copied whole and then assigned to by an index."""
        name = nodes.name(base)
        if name == "clone":
            return any(nodes.name(write) in nodes.INDEXED for write in self.writes(base))
        return name in nodes.INDEXED

    def may_be_cache(self, node: Node) -> bool:
        """An input that holds data and is not a weight, or an updated or longer copy of one."""
        base = self.base[node]
        if self.is_update(base):
            return self.may_be_cache(nodes.operands(base)[0])
        example = nodes.value(base)
        is_word = example.dtype in _WORDS  # tables have two axes
        is_code = example.dtype in (torch.uint8, torch.int8) or (is_word and example.ndim > 2)
        holds_data = example.is_floating_point() or is_code
        is_weight = base.meta.get("is_parameter") and not self.writes(base)
        is_kept = base.op == "placeholder" or base in self._allocated or base in self._grown
        return is_kept and holds_data and self.rank(base) > 1 and not is_weight

    def has_effect(self, node: Node) -> bool:
        """Whether the node matters even when nothing reads its result."""
        if node.op != "call_function":
            return node.op != "get_attr"
        if isinstance(node.target, HigherOrderOperator):
            return True
        if (changed := nodes.written(node)) and "." not in nodes.name(node):
            is_random = torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
            return is_random or any(map(self.is_input, changed))
        return node.is_impure() or (nodes.value(node) is None and not node.users)
