"""A graph over tensor subclasses, such as quantised or sharded weights, as one over their parts.

The graph itself puts each subclass together again. Retracing then dissolves its operations into
plain ones, as AOTAutograd would, and the passes never meet it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from compile_paged import torch_compat
from compile_paged.passes import trace
from compile_paged.torch_compat import TracingContext, is_wrapper_subclass

Runner = Callable[..., Any]


def _parts(x: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each plain tensor in `x`, after the attributes that lead to it."""
    if not is_wrapper_subclass(x):
        yield path, x
        return
    for name in x.__tensor_flatten__()[0]:
        if isinstance(getattr(x, name), Tensor):
            yield from _parts(getattr(x, name), (*path, name))


def _flattened(args: Sequence[Any], paths: Sequence[tuple[int, tuple[str, ...]]]) -> list[Any]:
    return [functools.reduce(getattr, path, args[i]) for i, path in paths]


@dataclass
class _Recipe:
    """How to make a subclass like an example, which is not kept alive."""

    kind: Any
    context: Any
    members: dict[str, _Recipe | None]  # None for a plain tensor
    others: dict[str, Any]
    rank: int

    @classmethod
    def of(cls, x: Any) -> _Recipe | None:
        if not is_wrapper_subclass(x):
            return None
        names, context = x.__tensor_flatten__()
        values = {name: getattr(x, name) for name in names}
        members = {name: cls.of(v) for name, v in values.items() if isinstance(v, Tensor)}
        others = {name: torch_compat.real_object(values[name]) for name in values.keys() - members}
        return cls(type(x), context, members, others, x.dim())

    def take_apart(self, x: Tensor) -> list[Any]:
        """Its sizes, its strides, and then those values of each member."""
        members = ((recipe, getattr(x, name)) for name, recipe in self.members.items())
        inner = (v for recipe, y in members for v in (recipe.take_apart(y) if recipe else [y]))
        return [*x.shape, *x.stride(), *inner]

    def make(self, values: Iterator[Any]) -> Tensor:
        shape, strides = (tuple(itertools.islice(values, self.rank)) for _ in range(2))
        members = {name: r.make(values) if r else next(values) for name, r in self.members.items()}
        return self.kind.__tensor_unflatten__(members | self.others, self.context, shape, strides)  # type: ignore[no-any-return]


def _placeholder(graph: Graph, old: Node, path: tuple[str, ...], whole: Any) -> Node:
    node = graph.placeholder("_".join([old.name, *path]))
    node.meta |= old.meta
    torch_compat.inherit_source(old, node, path)
    if path:
        node.meta["example_value"] = functools.reduce(getattr, path, old.meta["example_value"])
        node.meta["is_parameter"] = trace.is_weight(whole)
    return node


def _assemble(graph: Graph, recipe: _Recipe, fake: Tensor, parts: list[Node]) -> Node:
    def subclass(*tensors: Tensor) -> Tensor:
        left = iter(tensors)
        made = recipe.make(next(left) if torch.is_tensor(v) else v for v in recipe.take_apart(fake))
        return made.requires_grad_() if fake.requires_grad and not made.requires_grad else made

    return graph.call_function(subclass, tuple(parts))


def _dissolve(graph: Graph, recipe: _Recipe, node: Node) -> list[Node]:
    def parts(x: Tensor) -> list[Any]:
        return recipe.take_apart(x)

    values = graph.call_function(parts, (node,))
    count = len(recipe.take_apart(node.meta["example_value"]))
    return [graph.call_function(operator.getitem, (values, i)) for i in range(count)]


class Flat:
    """`graph` takes `inputs`: each argument of `gm` or, for a subclass, each of its parts."""

    def __init__(self, gm: GraphModule, inputs: Sequence[Any]) -> None:
        self._paths = [(i, path) for i, x in enumerate(inputs) for path, _ in _parts(x)]
        self._results: list[_Recipe | None] = []
        self.inputs = _flattened(inputs, self._paths)
        mode, graph = TracingContext.get().fake_mode, Graph()
        assert mode is not None
        new: dict[Node, Node] = {}
        placeholders = gm.graph.find_nodes(op="placeholder")
        parts: dict[int, list[Node]] = defaultdict(list)
        for i, path in self._paths:
            parts[i].append(_placeholder(graph, placeholders[i], path, inputs[i]))
        for i, (old, x) in enumerate(zip(placeholders, inputs, strict=True)):
            recipe = _Recipe.of(x)
            new[old] = (
                _assemble(graph, recipe, mode.from_tensor(x), parts[i]) if recipe else parts[i][0]
            )
        results: list[Node] = []
        outputs: Any = graph.graph_copy(gm.graph, new)
        for node in outputs:
            self._results.append(recipe := _Recipe.of(node.meta.get("example_value")))
            results += _dissolve(graph, recipe, node) if recipe else [node]
        graph.output(tuple(results))
        self.graph = GraphModule(gm, graph)
        torch_compat.inherit_notes(gm, self.graph)

    def owners(self, positions: Iterable[int]) -> list[int]:
        """Which arguments hold the flat graph's inputs at `positions`."""
        return sorted({self._paths[i][0] for i in positions})

    def around(self, run: Runner) -> Runner:
        """`run`, which is for the flat graph, as a function of the original arguments."""
        paths, results = self._paths, self._results  # not `self`, which holds the first inputs

        def call(*args: Any) -> list[Any]:
            values = iter(run(*_flattened(args, paths)))
            return [recipe.make(values) if recipe else next(values) for recipe in results]

        return call


def flat(gm: GraphModule, inputs: Sequence[Any]) -> Flat | None:
    """None if no input or result is a strided subclass."""
    results = (n.meta.get("example_value") for n in gm.graph.output_node().all_input_nodes)
    wrapped: list[Any] = [x for x in (*inputs, *results) if is_wrapper_subclass(x)]
    is_strided = all(x.layout == torch.strided for x in wrapped)
    return Flat(gm, inputs) if wrapped and is_strided else None
