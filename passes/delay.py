"""A write to a cache waits for the attention over what the cache held before it.

A ring buffer is read, then overwritten, and then the copy is attended to. With the write last, no
copy is needed.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.memory import Memory

_PRODUCTS = {**dict.fromkeys(nodes.PRODUCTS, 1), "sdpa": 2}  # an attention has two


def delay_writes(graph: Graph) -> None:
    if not any(map(memory.changes_data, graph.nodes)):
        return
    known = Memory(graph)
    for storage, aliases in known.aliases.items():
        if not (known.writes(storage) and known.is_input(storage) and known.may_be_cache(storage)):
            continue
        copies = {u for x in aliases for u in nodes.readers(x) if memory.parent(u) is None}
        uses = {copy: _last_product(copy, known) for copy in copies}
        for write in reversed(known.writes(storage)):
            ends = [end for copy, end in uses.items() if copy < write < end]
            if ends and not write.users and nodes.name(write) in (*nodes.INDEXED, "copy"):
                _move(write, max(ends), known)


def _last_product(copy: Node, known: Memory) -> Node:
    """Where an attention over the copied rows ends."""
    seen, pending = {copy}, [(copy, 0)]
    while pending:
        node, count = pending.pop()
        count += _PRODUCTS.get(nodes.name(node), 0)
        for user in nodes.readers(node) if count < 2 else ():
            if user not in seen and not known.has_effect(user):
                seen.add(user)
                pending.append((user, count))
    return max((x for x in seen if nodes.name(x) in _PRODUCTS), default=copy)


def _move(write: Node, last: Node, known: Memory) -> None:
    """Past `last` and up to the next product, unless something in between would notice."""
    target, sources = known.storage[write], {known.storage[x] for x in nodes.operands(write)}
    node = write.next
    while node.op != "output" and (node <= last or nodes.name(node) not in _PRODUCTS):
        reads = nodes.reads_data(node) and not memory.is_view(node)
        if any(known.storage[x] in sources for x in nodes.written(node)) or (
            reads and any(known.storage[x] is target for x in nodes.operands(node))
        ):
            break
        node = node.next
    if node > last:
        node.prepend(write)
