"""Lay a graph out as a column of boxes joined by arcs.

A box is one line of source as reached by one chain of calls, so equal layers share their boxes and
thirty of them take the room of one.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import source_of
from compile_paged.report.names import bytes_of, is_view, maker, type_of

_FRAME = re.compile(r'File ".*", line \d+')
_MOST_OPS = 4


@dataclass(eq=False)
class Box:
    style: str  # "input", "plain", "fused", "op" or "missed"
    members: list[Node] = field(default_factory=list)
    title: str = ""
    source: str = ""
    result: str = ""  # the type of its largest tensor
    size: int | None = None
    visits: int = 0
    row: int = 0


@dataclass
class Picture:
    boxes: list[Box]
    arcs: list[tuple[int, int]]  # by row; one that goes upwards feeds the next layer
    operations: int


def picture(graph: Graph, style: Callable[[Node], str], name: Callable[[Node], str]) -> Picture:
    """`name` names inputs. Weights, sizes and views are left out."""
    boxes: dict[Hashable, Box] = {}
    shown_in: dict[Node, Box] = {}
    arcs: dict[tuple[Box, Box], None] = {}

    def add(node: Node, key: Hashable, kind: str) -> Box:
        box = shown_in[node] = boxes.setdefault(key, Box(kind))
        if all(nodes.name(member) != nodes.name(node) for member in box.members):
            box.row = len(shown_in)  # below all that its first visit reads
        box.members.append(node)
        return box

    def origin(node: Node) -> Box | None:
        node = maker(node)
        is_input = node.op == "placeholder" and not node.meta.get("is_parameter")
        if is_input and node not in shown_in and nodes.is_tensor(node):
            add(node, name(node), "input").title = name(node)
        return shown_in.get(node)

    operations = [n for n in graph.nodes if _is_drawn(n) or "fusion" in n.meta]
    for node in operations:
        sources = list(filter(None, map(origin, node.all_input_nodes)))
        calls = tuple(_FRAME.findall(node.meta.get("stack_trace") or ""))
        box = add(node, (calls, style(node)), style(node))
        arcs.update(dict.fromkeys((source, box) for source in sources if source is not box))
        if "fusion" in node.meta and nodes.name(node) == "store":  # later reads depend on it
            arcs.update(dict.fromkeys((box, b) for b in map(origin, node.args[0]) if b))  # type: ignore[arg-type]
    column = sorted(boxes.values(), key=lambda box: box.row)
    for row, box in enumerate(column):
        box.row = row
        _label(box)
    return Picture(column, [(a.row, b.row) for a, b in arcs], len(operations))


def _is_drawn(node: Node) -> bool:
    is_data = nodes.is_tensor(node) or isinstance(nodes.value(node), (tuple, list))
    is_split = any(memory.parent(user) and nodes.producer(user) is node for user in node.users)
    return node.op == "call_function" and is_data and not is_view(node) and not is_split


def _label(box: Box) -> None:
    first = box.members[0]
    results = [x for n in box.members for x in ([n] if nodes.is_tensor(n) else n.users)]
    largest = max(filter(nodes.is_tensor, results), key=lambda n: bytes_of(n) or 0, default=None)
    if largest:
        box.result, box.size = type_of(largest), bytes_of(largest)
    if box.style == "input":
        box.visits = len(box.members)
        return
    counts = Counter(nodes.name(n).strip("_") for n in box.members)
    words = [f"paged.{word}" if box.style == "op" else word for word in counts]
    box.title = ", ".join(words[:_MOST_OPS]) + " ..." * (len(words) > _MOST_OPS)
    box.source, box.visits = source_of(first), min(counts.values())
