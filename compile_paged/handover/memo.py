"""Rewritten graphs on disk, so that a later process neither retraces nor recognises again.

An entry also holds the guards on sizes that the rewrite added. It serves only a call that meets
them, and they are then added again.
"""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import operator
import pickle
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from compile_paged import lowering, ops, torch_compat
from compile_paged.lowering import store
from compile_paged.options import Options
from compile_paged.passes import aliasing, module
from compile_paged.passes.nodes import SYMBOLIC
from compile_paged.report import notices
from compile_paged.torch_compat import FakeTensor, OpOverload, TracingContext

if TYPE_CHECKING:
    from compile_paged.compiler import Compilation

FEWEST_NODES = 64  # a smaller graph is rewritten in a few tenths of a second
_OPAQUE = re.compile(r"torch\.ops\.(?!aten\.|prims\.|_c10d)|self\.")  # the code shows only a name
_text = functools.lru_cache(maxsize=4096)(str)  # SymPy prints slowly


class Entry(NamedTuple):
    rewritten: GraphModule | None
    written: list[int]
    warnings: list[str]


class _Pickler(pickle.Pickler):
    def persistent_id(self, x: Any) -> tuple[str, str] | None:
        if isinstance(x, (FakeTensor, *SYMBOLIC)):
            raise pickle.PicklingError("it means nothing outside this trace")
        if isinstance(x, Node):
            return "node", x.name
        return ("op", str(x)) if isinstance(x, OpOverload) else None


class _Unpickler(pickle.Unpickler):
    nodes: dict[str, Node]

    def persistent_load(self, given: tuple[str, str]) -> Any:
        kind, name = given
        return self.nodes[name] if kind == "node" else operator.attrgetter(name)(torch.ops)


def _described(x: Any) -> Any:
    if isinstance(x, Tensor):
        layout = map(_described, (*x.shape, *x.stride(), x.storage_offset()))
        return *layout, x.dtype, x.device, x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg()
    if isinstance(x, (list, tuple)):
        return list(map(_described, x))
    return _text(x.node.expr) if isinstance(x, SYMBOLIC) else x if type(x) is int else None


def _is_plain(x: Any) -> bool:
    is_ordinary = type(x) in (Tensor, torch.nn.Parameter, FakeTensor)
    return not isinstance(x, Tensor) or (is_ordinary and x.layout == torch.strided)


class Memo:
    """The entries for one graph of Dynamo's, under everything that the passes can see of it."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self._gm, device = gm, ops.device_of(inputs)
        mode: Any = TracingContext.get().fake_mode
        self._sizes = mode.shape_env
        self._guarded = len(self._sizes.guards)
        storages: dict[int, int] = {}
        facts = (
            store.source_hash(),
            torch_compat.global_state(),
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            lowering.resolve(options.target, device),
            (options.target, options.strict, options.workspace_mib),
            gm.code,
            [(_described(n.meta.get("example_value")), n.stack_trace) for n in gm.graph.nodes],
            [
                (type(x), storages.setdefault(torch_compat.storage_id(x), i))
                for i, x in enumerate(inputs)
                if isinstance(x, Tensor)
            ],
            aliasing.Guard(gm, inputs, range(len(inputs))).traced,
            [_text(guard.expr) for guard in self._sizes.guards],
            self._sizes.var_to_range,
        )
        self._key = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._free = 0  # the first place under that key which holds no entry

    @classmethod
    def of(cls, gm: GraphModule, inputs: Sequence[Any], options: Options) -> Memo | None:
        """None if the graph is not worth keeping, or has a meaning that its code does not give."""
        examples = [node.meta.get("example_value") for node in gm.graph.nodes]
        is_kept = (
            len(examples) >= FEWEST_NODES
            and ops.device_of(inputs).type in ("cpu", "cuda")
            and options.target != "hpu"
            and all(map(_is_plain, [*inputs, *examples]))
            and not any("unbacked_bindings" in node.meta for node in gm.graph.nodes)
            and not _OPAQUE.search(gm.code)
            and torch_compat.is_cacheable(gm, options.inductor)
        )
        return cls(gm, inputs, options) if is_kept else None

    def recall(self) -> Entry | None:
        for self._free in itertools.count():
            if (path := store.found((self._key, self._free), ".graph")) is None:
                break
            source = _Unpickler(io.BytesIO(path.read_bytes()))
            guards, written, warnings, count = source.load()
            if all(g.xreplace(self._sizes.backed_var_to_val) == True for g in guards):  # noqa: E712
                for guard in guards:
                    self._sizes.evaluate_expr(guard)
                return Entry(self._module(source, count) if count else None, written, warnings)
        return None

    def _module(self, source: _Unpickler, count: int) -> GraphModule:
        graph, source.nodes = Graph(), {}
        constants = source.load()
        for _ in range(count):
            op, target, args, kwargs, name, lines = source.load()
            source.nodes[name] = node = graph.create_node(op, target, args, kwargs, name)
            node.stack_trace = lines
        return module.of(self._gm, constants, graph, store.source_hash())

    def keep(self, done: Compilation) -> None:
        """Call it before the next compiler, which adds guards of its own."""
        if done.plan is None or done.needs_grad:
            return
        nodes = list(done.rewritten.graph.nodes) if done.rewritten else []
        if any("unbacked_bindings" in n.meta for n in nodes):  # as `narrow` by a tensor makes
            return
        constants = {
            n.target: getattr(done.rewritten, n.target) for n in nodes if n.op == "get_attr"
        }
        guards = [guard.expr for guard in self._sizes.guards[self._guarded :]]
        sink = _Pickler(data := io.BytesIO())
        try:
            sink.dump((guards, done.changed(), done.warnings, len(nodes)))
            sink.dump(constants)
            for n in nodes:
                sink.dump((n.op, n.target, n.args, n.kwargs, n.name, n.stack_trace))
            store.built((self._key, self._free), ".graph", lambda f: f.write_bytes(data.getvalue()))
        except (pickle.PicklingError, TypeError, AttributeError, OSError):
            notices.log.debug("the rewritten graph is not kept on disk", exc_info=True)
