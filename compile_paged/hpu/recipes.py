"""A rewritten graph as static ATen graphs for Gaudi, one for each bucket of shapes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from compile_paged.export import expansion
from compile_paged.export.sizes import dimensions, formula, symbols
from compile_paged.hpu import buckets
from compile_paged.hpu.buckets import Values
from compile_paged.lowering import hpu
from compile_paged.lowering.aten import memory
from compile_paged.lowering.aten.grid import Grid
from compile_paged.passes import module, nodes
from compile_paged.torch_compat import make_fx_on_fakes, unregister_buffers

Compile = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]
_ITEM = torch.ops.aten._local_scalar_dense.default


def _is_python_float(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor, and the graph reads it back."""
    value = nodes.value(node)
    is_scalar = nodes.is_tensor(node) and value.is_cpu and value.dtype == torch.float64
    return is_scalar and node.op == "placeholder" and any(u.target is _ITEM for u in node.users)


def is_static(gm: GraphModule) -> bool:
    """Whether the shapes of the inputs decide every other shape."""
    reads_back = gm.graph.find_nodes(op="call_function", target=_ITEM)
    if not all(_is_python_float(n.all_input_nodes[0]) for n in reads_back):
        return False
    inputs = (nodes.value(n) for n in gm.graph.find_nodes(op="placeholder") if symbols(n))
    given = {formula(n) for x in inputs for n in dimensions(x)}
    return all(symbols(node) <= given for node in gm.graph.nodes)


def _subscript(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """The caller's own `x[i]`, which the bridge would run outside its graph."""
    i, *others = indices
    if others or i is None or i.dtype not in (torch.int32, torch.int64) or i.device != x.device:
        return NotImplemented
    if not (x.is_contiguous() and i.is_contiguous()):  # the result's strides would differ
        return NotImplemented
    rows = torch.where(i < 0, i + len(x), i).view(-1)
    return x.index_select(0, rows).view((*i.shape, *x.shape[1:]))


class _Expander(Interpreter):
    """Runs the graph at fixed sizes, with each op of the `hpu` target expanded."""

    def __init__(
        self,
        gm: GraphModule,
        values: Values,
        floats: Mapping[Node, float],
        widths: Mapping[sympy.Symbol, Tensor],
        capacities: Mapping[tuple[Node, int], int | None],
    ) -> None:
        super().__init__(gm)
        self._values, self._floats = values, floats
        self._widths, self._capacities = widths, capacities

    def run_node(self, node: Node) -> Any:
        if isinstance(nodes.value(node), torch.SymInt) and node.op != "placeholder":
            return int(formula(node).xreplace(self._values))
        if node.target is _ITEM:
            return self._floats[node.all_input_nodes[0]]
        if not expansion.is_fused(node):
            return super().run_node(node)
        call = expansion.Call.of(self.fetch_args_kwargs_from_env(node)[0])
        if set(call.program.targets) != {"hpu"}:
            return super().run_node(node)
        named = [formula(x) for x in expansion.Call.of(node.args).arguments]
        rounded = [i for i, name in enumerate(named) if name in self._widths]
        program = (buckets.with_true_widths(call, rounded) if rounded else call).program

        def run(number: int, grid: Grid) -> None:
            capacity = self._capacities.get((node, number))
            hpu.run(program.steps[number], grid, program.workspace, capacity)

        return expansion.expand(call, run, [self._widths[named[i]] for i in rounded])


class Recipes:
    """Called as the graph is. `compiled` grows by one for each bucket that is met."""

    def __init__(self, gm: GraphModule, compile: Compile) -> None:
        self._gm, self._compile = gm, compile
        self._inputs = list(gm.graph.find_nodes(op="placeholder"))
        self._floats = [i for i, node in enumerate(self._inputs) if _is_python_float(node)]
        self._layouts = {
            i: [formula(n) for n in dimensions(nodes.value(node))]
            for i, node in enumerate(self._inputs)
            if symbols(node)
        }
        self._widths = buckets.table_widths(gm.graph)
        self._padded = [i for i in self._layouts if symbols(self._inputs[i]) & {*self._widths}]
        self._counts = buckets.counts(gm.graph)
        self._distinct_counts = list(dict.fromkeys(self._counts.values()))
        self._lock = threading.Lock()
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def _bind(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        pairs = (zip(names, dimensions(args[i]), strict=True) for i, names in self._layouts.items())
        return {name: n for layout in pairs for name, n in layout if name.is_Symbol}

    def _pad(self, x: Any, number: int, rounded: Values) -> Any:
        """A table keeps its true strides, and gains a tail."""
        layout = [int(n.xreplace(rounded)) for n in self._layouts[number]]
        if not isinstance(x, Tensor):
            return layout[0]
        length, contents = memory.span(layout[: x.ndim], layout[x.ndim : -1]), memory.flat(x)
        return torch.cat([contents, contents.new_zeros(length - len(contents))])

    def __call__(self, *args: Any) -> Any:
        with module.modes(needs_grad=False):
            values = self._bind(args)
            lengths = {count: count(args, values) for count in self._distinct_counts}
            rounded = values | {s: buckets.bucket(values[s]) for s in self._widths}
            inputs = list(args)
            for i in self._padded:
                inputs[i] = self._pad(args[i], i, rounded)
            tables = (args[i] for i in self._padded if isinstance(args[i], Tensor))
            device = next((t.device for t in tables), None)
            inputs += [torch.tensor([values[s]], device=device) for s in self._widths]
            tensors = [x for x in inputs if isinstance(x, Tensor)]
            floats = {self._inputs[i]: args[i].item() for i in self._floats}
            key = (*rounded.values(), *lengths.values(), *map(repr, floats.values()))
            with self._lock:
                if key not in self.compiled:
                    capacities = {at: lengths[count] for at, count in self._counts.items()}
                    static = self._trace(inputs, rounded, floats, capacities)
                    self.compiled[key] = self._compile(static, tensors)
            return self.compiled[key](*tensors)

    def _trace(
        self,
        inputs: Sequence[Any],
        values: Values,
        floats: Mapping[Node, float],
        capacities: Mapping[tuple[Node, int], int | None],
    ) -> GraphModule:
        def run(*tensors: Tensor) -> Any:
            left, own = iter(tensors), len(self._inputs)
            args = [next(left) if isinstance(x, Tensor) else x for x in inputs]
            widths = dict(zip(self._widths, args[own:], strict=True))
            return _Expander(self._gm, values, floats, widths, capacities).run(*args[:own])

        tensors = (x for x in inputs if isinstance(x, Tensor))
        table = {torch.ops.aten.index.Tensor: _subscript}
        static: GraphModule = make_fx_on_fakes(run, table)(*tensors)
        static.graph.eliminate_dead_code()
        static.recompile()
        unregister_buffers(static)
        return static
