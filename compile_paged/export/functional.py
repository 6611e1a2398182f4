"""A rewritten graph with no mutation, for a compiler whose tensors are values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged import ops
from compile_paged.export import expansion
from compile_paged.ir import codec
from compile_paged.lowering.aten import memory, steps
from compile_paged.lowering.aten.grid import Grid
from compile_paged.passes import module, nodes
from compile_paged.passes.memory import Memory
from compile_paged.torch_compat import (
    FunctionalTensorMode,
    detect_fake_mode,
    dispatch_functionalize,
    enable_python_dispatcher,
)


@torch.library.custom_op("paged::stored", mutates_args=())
def _stored(
    targets: list[Tensor], inputs: list[Tensor], sizes: list[int], program: str
) -> list[Tensor]:
    copies = [x.clone() for x in targets]
    ops.STORE(copies, inputs, sizes, program)
    return copies


_stored.register_fake(lambda targets, *rest: [torch.empty_like(x) for x in targets])


class _Whole(Interpreter):
    """Keeps the fused ops. A value has no strides, so each operand is given flat, as addressed."""

    def run_node(self, node: Node) -> Any:
        if not expansion.is_fused(node):
            return super().run_node(node)
        call = expansion.Call.of(self.fetch_args_kwargs_from_env(node)[0])
        rest = call.arguments, codec.encode(dataclasses.replace(call.program, computed=()))
        with expansion.laid_out(call) as tensors:
            flat = list(map(memory.flat, tensors))
            if node.target is not ops.STORE:
                return node.target(flat, *rest)  # type: ignore[operator]
            targets, inputs = flat[: call.written], flat[call.written :]
            for old, new in zip(
                targets, torch.ops.paged.stored(targets, inputs, *rest), strict=True
            ):
                old.copy_(new)
        return None


class _Expanded(Interpreter):
    def run_node(self, node: Node) -> Any:
        if not expansion.is_fused(node):
            return super().run_node(node)
        call = expansion.Call.of(self.fetch_args_kwargs_from_env(node)[0])

        def run(number: int, grid: Grid) -> None:
            steps.run(call.program.steps[number], grid, call.program.workspace)

        # A failed subscript is undefined there, so indices are clamped and nothing more.
        return expansion.expand(call, run, checks=False)


def _flatten_first(graph: Graph) -> None:
    """torch-mlir may pair the wrong dimensions in a view of several dynamic ones."""
    aten = torch.ops.aten
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            source = nodes.value(node.args[0])
            if nodes.value(node).ndim > 1 and sum(not isinstance(n, int) for n in source.shape) > 1:
                with graph.inserting_before(node):
                    flat = graph.call_function(aten.view.default, (node.args[0], [-1]))
                flat.meta["val"] = source.new_empty(source.numel())
                node.update_arg(0, flat)


def functional(
    gm: GraphModule,
    kept: Sequence[int],
    fill: Callable[[Sequence[Any]], list[Any]],
    *,
    expand: bool,
    decompositions: Mapping[Any, Callable[..., Any]],
) -> GraphModule:
    """Takes `gm`'s inputs number `kept`, from which `fill` makes all of them.

    Returns the tensors among `gm`'s results, then the new value of each input that it changes.
    """
    inputs, writes = gm.graph.find_nodes(op="placeholder"), Memory(gm.graph).writes
    written = [i for i, x in enumerate(inputs) if nodes.is_tensor(x) and writes(x)]

    def run(*given: Any) -> tuple[Tensor, ...]:
        args = [x.clone() if i in written else x for i, x in enumerate(fill(given))]
        results = (_Expanded if expand else _Whole)(gm).run(*args)
        return (*(x for x in results if isinstance(x, Tensor)), *(args[i] for i in written))

    examples = [nodes.value(inputs[i]) for i in kept]
    mode = detect_fake_mode([nodes.value(x) for x in inputs])
    assert mode is not None
    with module.modes(needs_grad=False), mode, enable_python_dispatcher():
        pure = dispatch_functionalize(run, FunctionalTensorMode())
        result: GraphModule = make_fx(pure, decomposition_table=dict(decompositions))(*examples)
        if expand:
            _flatten_first(result.graph)
    result.graph.eliminate_dead_code()
    result.recompile()
    return result
