"""Corrections to Inductor, which hold only while it compiles one of our graphs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from compile_paged import torch_compat
from compile_paged.lowering import store
from compile_paged.passes import nodes
from compile_paged.torch_compat import (
    CustomGraphPass,
    GraphLowering,
    LoweringException,
    OpOverload,
    V,
    fallback_handler,
    get_node_storage,
)

log = logging.getLogger("compile_paged")
aten = torch.ops.aten
_UPDATES = {"index_put", "_unsafe_index_put"}
_UPDATES |= {f"{view}_scatter" for view in ("slice", "select", "diagonal", "as_strided")}
_COMMON = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
_COMMON |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}


class Reinplacing(CustomGraphPass):
    """Runs just before Inductor decides what to do in place, and after the user's `others`."""

    def __init__(self, others: Sequence[Callable[[Graph], None]]) -> None:
        self.others = others

    def __call__(self, graph: Graph) -> None:
        for other in self.others:
            other(graph)
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        final = {c.args[0]: c.args[1] for c in copies if c.args[0].op == "placeholder"}
        with V.fake_mode:
            _keep_copies(graph, final)

    def uuid(self) -> Any:
        """Our lowerings shape the generated code, and only this puts them in Inductor's key."""
        theirs = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self.others]
        return None if None in theirs else (store.source_hash(), *theirs)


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


class _Lowering(GraphLowering):
    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op that Inductor cannot lower is called as it is."""
        try:
            return super().call_function(target, args, kwargs)
        except LoweringException:
            if not isinstance(target, OpOverload):
                raise
            log.info("Inductor cannot lower %s, so it runs as in eager", target, exc_info=True)
            return fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)

    def mark_buffer_mutated(self, name: str) -> None:
        """A view as a wider or narrower type is a buffer of its own, whose reads must not wait."""
        names = [name]
        for buffer in self.buffers:
            if any(alias in names for alias in buffer.get_inputs_that_alias_output()):
                names.append(buffer.get_name())
        super().mark_buffer_mutated(name)
        for alias in names[1:]:
            for user in self.name_to_users.get(alias, ()):
                user.realize()


class _WaryLowering(_Lowering):
    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Inductor lowers some ops on rare types for which it then fails to write a kernel."""
        node = self.current_node
        tensors = filter(nodes.is_tensor, [node, *node.all_input_nodes])
        is_rare = any(nodes.value(x).dtype not in _COMMON for x in tensors)
        is_aten = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
        if is_rare and is_aten and not (target.is_view or nodes.written(node)):
            return fallback_handler(target, add_to_fallback_set=False)(*args, **kwargs)
        return super().call_function(target, args, kwargs)


@contextlib.contextmanager
def applied(is_wary: bool) -> Iterator[None]:
    """Inductor's patterns skip ops on complex or E8M0 tensors, yet one must remove this op."""
    writes = torch.ops.higher_order.auto_functionalized_v2
    with torch_compat.inductor_with(_WaryLowering if is_wary else _Lowering, always_matched=writes):
        yield
