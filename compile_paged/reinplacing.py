"""Two corrections to Inductor's graph, just before it decides which ops to run in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from compile_paged.passes import nodes
from compile_paged.torch_compat import CustomGraphPass, V, get_hash_for_files, get_node_storage

aten = torch.ops.aten
_UPDATES = {"index_put", "_unsafe_index_put"}
_UPDATES |= {f"{view}_scatter" for view in ("slice", "select", "diagonal", "as_strided")}


class Corrections(CustomGraphPass):
    """Runs after `others`, the passes that the user asked for."""

    def __init__(self, others: Sequence[Callable[[Graph], None]]) -> None:
        self.others = others

    def __call__(self, graph: Graph) -> None:
        for other in self.others:
            other(graph)
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        final = {c.args[0]: c.args[1] for c in copies if c.args[0].op == "placeholder"}
        with V.fake_mode:
            _keep_copies(graph, final)
            _tell_apart(graph, list(final))

    def uuid(self) -> Any:
        theirs = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.others]
        return None if None in theirs else (get_hash_for_files((__file__,)), *theirs)


def _keep_copies(graph: Graph, final: dict[Node, Node]) -> None:
    """Inductor would make `y = x.index_put(...)` in `x`, though `x` ends up as something else."""
    returned = set(map(get_node_storage, graph.output_node().all_input_nodes))
    for node in graph.nodes:
        if nodes.name(node) not in _UPDATES or get_node_storage(node) not in returned:
            continue
        source = root = node.args[0]
        while nodes.name(root) in _UPDATES:
            root = root.args[0]
        if root in final and get_node_storage(final[root]) != get_node_storage(node):
            with graph.inserting_before(node):
                copy = graph.call_function(aten.clone.default, (source,))
            copy.meta["val"] = nodes.value(source).clone()
            node.update_arg(0, copy)


def _tell_apart(graph: Graph, changed: list[Node]) -> None:
    """Given `kv[0]` and `kv[1]`, Inductor would copy one for an op that writes to both.

    Changed inputs that do overlap never get here: AOTAutograd has made them views of one input.
    """
    sharing = defaultdict(list)
    for node in changed:
        sharing[get_node_storage(node)].append(node)
    moved = {node: storage for storage, group in sharing.items() for node in group[1:]}
    for node in moved:
        old = nodes.value(node)
        room = old.new_empty(old.untyped_storage().nbytes() // old.element_size())
        node.meta["val"] = room.as_strided(old.shape, old.stride(), old.storage_offset())
    for node in graph.nodes if moved else ():
        source = node.args[0] if node.args and isinstance(node.args[0], Node) else None
        if source in moved and (nodes.declares_view(node) or not nodes.is_tensor(source)):
            args, kwargs = map_arg((node.args, node.kwargs), nodes.value)
            node.meta["val"], moved[node] = node.target(*args, **kwargs), moved[source]
