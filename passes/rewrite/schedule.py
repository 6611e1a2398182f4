"""The order in which nodes and fused ops run. No read ever moves across a write to its storage."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch.fx import Node

from compile_paged.ir import spec
from compile_paged.ir.expr import find
from compile_paged.ir.operations import Op
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.fusion import Fusion, Scene
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.memory import Ref

Item = Node | Fusion


class Schedule:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self._slots: list[list[Item]] = [[node] for node in scene.graph.nodes]
        self._slot: dict[Item, int] = {slot[0]: i for i, slot in enumerate(self._slots)}
        self._owner: dict[Node, Item] = {node: node for node in scene.graph.nodes}
        self._after: dict[Item, set[Node]] = {}  # what each item must follow
        self._before: dict[Item, set[Node]] = {}  # and the writes that must follow it
        effect = None
        for node in scene.graph.nodes:
            self._after[node], self._before[node] = set(node.all_input_nodes), set()
            if nodes.reads_data(node) and not memory.is_view(node):
                time = scene.memory.position[node]
                self._read(node, (scene.memory.ref(x, time) for x in nodes.operands(node)))
            if memory.changes_data(node):
                time = scene.memory.position[node] + 1
                later = (
                    scene.memory.next_write(scene.memory.ref(x, time)) for x in nodes.written(node)
                )
                self._before[node] |= set(filter(None, later))
            is_store = nodes.written(node) and "." not in nodes.name(node)
            if node.op == "call_function" and scene.memory.has_effect(node) and not is_store:
                self._after[node] |= {effect} if effect else set()
                effect = node

    def _read(self, item: Item, read: Iterable[Ref]) -> None:
        for ref in read:
            self._after[item] |= set(filter(None, ref))
            self._before[item] |= set(filter(None, [self.scene.memory.next_write(ref)]))

    def order(self) -> list[Item]:
        return [item for slot in self._slots for item in slot]

    def fusions(self) -> list[Fusion]:
        return [item for item in self.order() if isinstance(item, Fusion)]

    def between(self, first: Item, last: Item) -> list[Item]:
        return [
            item for slot in self._slots[self._slot[first] : self._slot[last] + 1] for item in slot
        ]

    def place(self, fusion: Fusion) -> bool:
        """Put a fusion in the place of the nodes that it replaces, if the order allows."""
        expressions = list(spec.expressions(fusion.steps))
        symbols = (e.attr[0] for e in find(Op.SIZE, *expressions))
        late = [s for s in symbols if self.scene.sizes.hint(s) is None]
        if not all(s in self.scene.sizes.definition for s in late):
            raise Decline(
                "an offset that depends on a tensor's values has no name in the graph",
                advice="assert with `torch._check` that the bounds of each slice are in range",
            )
        self._after[fusion] = {self.scene.sizes.definition[s] for s in late}
        self._before[fusion] = set()
        self._read(fusion, refs(*expressions))
        for node in filter(self.scene.memory.has_effect, fusion.replaces):
            self._before[fusion] |= self._before[node] & set(self.scene.memory.writes(node))
        return self._contract(fusion, fusion.replaces)

    def merge(self, fusion: Fusion, members: Sequence[Fusion], inner: Iterable[Node] = ()) -> bool:
        """Put one fusion in the place of several, unless something must run between them.

        It computes the `inner` results for itself, where a later member read them.
        """
        self._after[fusion] = set().union(*(self._after[m] for m in members)).difference(inner)
        self._before[fusion] = set().union(*(self._before[m] for m in members))
        return self._contract(fusion, members)

    def needs(self, later: Fusion, earlier: Fusion) -> bool:
        return any(self._owner[node] is earlier for node in self._after[later])

    def _is_used(self, item: Item) -> bool:
        """Whether it will run. A node that fusions only look through will be pruned."""
        fusions = {x for x in self._owner.values() if isinstance(x, Fusion)}
        read = set[Node]().union(*(self._after[x] for x in fusions))
        later = nodes.reach(_nodes(item), lambda x: (u for u in x.users if self._owner[u] is u))
        return item in fusions or any(x in read or self.scene.memory.has_effect(x) for x in later)

    def _contract(self, fusion: Fusion, members: Sequence[Item]) -> bool:
        """The fusion runs where its last member did; what depends on the others moves after it."""
        first, last = (f(self._slot[m] for m in members) for f in (min, max))
        window = [item for slot in self._slots[first : last + 1] for item in slot]
        end = max(map(window.index, members))
        late: dict[Item, None] = {}
        started: set[Item] = set()
        blocked = {self._owner[node] for node in self._before[fusion]}
        if any(self._slot[x] < first for x in blocked):
            return False
        for item in window[:end]:
            if item in members:
                started.add(item)
            elif item in blocked or any(
                self._owner[x] in late or self._owner[x] in started for x in self._after[item]
            ):
                late[item] = None
                blocked |= {self._owner[node] for node in self._before[item]}
        waits = {self._owner[node] for node in self._after[fusion]}
        behind = {*late, *window[end + 1 :]}
        if any(x in behind or self._slot[x] > last for x in waits):
            return False
        writers = [m for m in members if any(map(self.scene.memory.has_effect, _nodes(m)))]
        stale = (x for x in late if any(self._owner[y] in writers for y in self._before[x]))
        if any(map(self._is_used, stale)):
            return False
        kept = [x for x in self._slots[last] if x not in behind and x not in members]
        for slot in self._slots[first:last]:
            slot[:] = [x for x in slot if x not in late and x not in members]
        self._slots[last] = [*kept, fusion, *late, *window[end + 1 :]]
        self._slot.update(dict.fromkeys(self._slots[last], last))
        self._owner.update(dict.fromkeys(fusion.replaces, fusion))
        return True


def _nodes(item: Item) -> list[Node]:
    return item.replaces if isinstance(item, Fusion) else [item]
