"""Trace and rewrite a function without Dynamo, which Gaudi's lazy mode does not support."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from compile_paged import compiler
from compile_paged.export import importer
from compile_paged.export.sizes import formula
from compile_paged.options import Options, parse
from compile_paged.passes import module
from compile_paged.report import notices
from compile_paged.report.records import NotFusedError, Report
from compile_paged.torch_compat import (
    ConstantSource,
    FakeTensor,
    FakeTensorMode,
    TracingContext,
    check,
    pytree,
    real_tensors,
    tracing,
)

Place = tuple[int, int]  # the number of a tensor argument, and one of its dimensions


@dataclass(frozen=True)
class Captured:
    """`graph` takes the tensor arguments, then `state`, then the size at each of `places`."""

    graph: GraphModule
    state: list[Tensor]  # what the function reaches by itself: weights, buffers, closures
    places: dict[sympy.Symbol, Place]
    guards: list[sympy.Basic]  # on the symbols of `places`
    written: list[int]
    results: pytree.TreeSpec
    report: Report

    def sizes(self, tensors: Sequence[Tensor]) -> dict[sympy.Symbol, int]:
        return {symbol: tensors[i].shape[d] for symbol, (i, d) in self.places.items()}

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        sizes = {symbol: sympy.Integer(n) for symbol, n in self.sizes(tensors).items()}
        return all(guard.xreplace(sizes) == sympy.true for guard in self.guards)

    def inputs(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [*tensors, *self.state, *self.sizes(tensors).values()]


def settings(options: Mapping[str, Any] | None, target: str, caller: str) -> Options:
    known = ("strict", "dump_dir", "workspace_mib")
    if unknown := [key for key in options or () if key not in known]:
        raise ValueError(f"{caller} has no option {unknown[0]!r}; it takes {', '.join(known)}")
    return parse(None, {**(options or {}), "target": target})


def of_tensors(
    fn: Callable[..., Any], leaves: Sequence[Any], structure: pytree.TreeSpec
) -> Callable[..., Any]:
    """`fn` as a function of the tensors among the leaves of its `(args, kwargs)`."""

    def call(*tensors: Tensor) -> Any:
        left = iter(tensors)
        filled = [next(left) if isinstance(x, Tensor) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return fn(*args, **kwargs)

    return call


def plain(x: Any) -> Any:
    """The tensor in a subclass of `Parameter`, which fake tensors cannot meet.

    Gaudi's lazy mode makes one of every weight, so that it can share them.
    """
    if not isinstance(x, Parameter) or type(x) in (Parameter, FakeTensor):
        return x
    with real_tensors():
        return x.detach()


class _PlainParameters(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._plain = functools.cache(plain)  # so that tied weights stay one tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(Parameter, self._plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _fake(mode: FakeTensorMode, x: Tensor, number: int, dynamic: Collection[int]) -> Tensor:
    kinds = [DimDynamic.DYNAMIC if d in dynamic else DimDynamic.STATIC for d in range(x.ndim)]
    return mode.from_tensor(
        x,
        static_shapes=not dynamic,
        source=ConstantSource(f"tensor{number}"),
        symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds) if dynamic else None,
    )


def _add_input(gm: GraphModule, name: str) -> Node:
    first_other = next(node for node in gm.graph.nodes if node.op != "placeholder")
    with gm.graph.inserting_before(first_other):
        return gm.graph.placeholder(name)


def _lift_state(gm: GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that were found while tracing, since only an input is a cache."""
    lifted: dict[Tensor, Node] = {}
    for node in gm.graph.find_nodes(op="get_attr"):
        value = getattr(gm, str(node.target))
        is_literal = any(u.target is torch.ops.aten.lift_fresh_copy.default for u in node.users)
        if isinstance(value, Tensor) and not is_literal:
            if value not in lifted:
                lifted[value] = _add_input(gm, f"state{len(lifted)}")
            node.replace_all_uses_with(lifted[value])
            gm.graph.erase_node(node)
    return list(lifted)


def capture(
    fn: Callable[..., Any],
    tensors: Sequence[Tensor],
    dynamic: Mapping[int, Mapping[int, str]],
    options: Options,
) -> Captured:
    """`fn(*tensors)` for inference. Nothing is computed, and no tensor is changed.

    `dynamic` names dimensions, by tensor and position. Those of one name are equal.
    """
    env = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=env, static_shapes=True, allow_non_fake_inputs=True)
    tensors = [x.detach() for x in tensors]
    fakes = [_fake(mode, x, i, dynamic.get(i, ())) for i, x in enumerate(tensors)]
    first: dict[str, Place] = {}
    for i, names in dynamic.items():
        for d, name in names.items():
            j, e = first.setdefault(name, (i, d))
            check(fakes[i].shape[d] == fakes[j].shape[e])
    sizes = {(i, d): fakes[i].shape[d] for i, d in first.values()}
    places = {formula(n): place for place, n in sizes.items()}
    given, same = len(env.guards), dict(env.replacements)
    structures = []

    def flattened(*inputs: Tensor) -> list[Any]:
        with _PlainParameters():
            leaves, structure = pytree.tree_flatten(fn(*inputs))
        structures.append(structure)
        return leaves

    with torch.no_grad(), tracing(TracingContext(mode)):
        with mode:
            gm = make_fx(flattened, pre_dispatch=True, record_stack_traces=True)(*fakes)
        gm.graph.set_codegen(torch.fx.graph.CodeGen())
        state = _lift_state(gm)
        for symbol in places:
            _add_input(gm, str(symbol))
        gm.recompile()
        done = compiler.rewrite(gm, [*tensors, *state, *sizes.values()], options)
        if done.traced is None or (options.strict and done.refusals):
            raise NotFusedError("\n".join(["", *map(str, done.report.misses)]))
        if notices.wants_artefacts(options.dump_dir):
            from compile_paged.debug import publish

            publish.publish(done, options.dump_dir, importer.dump)
        graph = done.rewritten or module.of(gm, done.traced, done.traced.graph, "")
    guards = [guard.expr.xreplace(same) for guard in env.guards[given:]]
    return Captured(graph, state, places, guards, done.written_inputs(), structures[0], done.report)
