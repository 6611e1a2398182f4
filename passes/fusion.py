"""What recognisers work from, and what they hand to the rewrite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch.fx import Graph, Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import ONE, Axis, Expr, buffer
from compile_paged.ir.spec import Array, Step, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.lift import digits
from compile_paged.passes.lift.lifter import Index, Lifter
from compile_paged.passes.memory import Memory
from compile_paged.passes.sizes import Sizes
from compile_paged.passes.survey import Survey

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """Names the buffer that takes the place of a node."""

    node: Node
    part: int | None = None  # which of the node's results

    def __str__(self) -> str:
        return f"new_{self.node.name}"

    @property
    def example(self) -> torch.Tensor:
        value = nodes.value(self.node)
        return value if self.part is None else value[self.part]  # type: ignore[no-any-return]


class Scratch(NamedTuple):
    """Names a buffer that passes between steps. Equal keys hold equal contents."""

    label: str
    key: object
    array: Array

    def __str__(self) -> str:
        return self.label


def scratch(
    label: str, owner: object, axes: Sequence[Expr], dtype: torch.dtype
) -> tuple[Expr, Expr]:
    """A buffer with an element for each point of `axes`, and that element's address."""
    array = Array(dtype, (scalar.count(axes),), (ONE,))
    address = algebra.flatten(axes, [v.extent for v in axes])
    return buffer(Scratch(label, owner, array), dtype), address


def named(part: T, rows: Sequence[Expr], columns: Sequence[Expr]) -> T:
    """With its axes named for their roles, so that equal computations have equal specs."""
    return spec.substituted(
        part, digits.rename(rows, Axis.ROW) | digits.rename(columns, Axis.COLUMN)
    )


@dataclass(eq=False)
class Fusion:
    """Steps whose buffers and sizes are still named after the graph's nodes and symbols."""

    kind: str
    steps: tuple[Step, ...]
    replaces: list[Node]  # values that the op returns, or writes that it makes
    anchor: Node  # the line to report
    region: list[Node]  # every computation that the op absorbs
    parts: list[Fusion] = field(default_factory=list)  # those that were merged into this one
    bindings: dict[object, Expr] = field(default_factory=dict)  # sizes that merging introduced
    first_chunk: Fusion | None = None  # if it is one chunk of a softmax
    shortfall: Decline | None = None  # why some of its pages are still gathered


class Scene:
    """A traced graph and what is known of it. Recognisers read it; only the rewrite changes it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.memory = Memory(graph)
        self.sizes = Sizes(graph)
        self.survey = Survey(graph, self.memory)
        self.replaced: set[Node] = set()  # later recognisers must not look inside these
        self.expanded: set[Node] = set()  # keys and values that an `mla_expand` gives
        self.loaded: set[Node] = set()  # what the fused ops so far read

    def lifter(self, place: Node, inline: Callable[[Node, Index], bool]) -> Lifter:
        """For an op that will run just before `place`."""
        return Lifter(self.memory, self.sizes, self.memory.position[place], inline)

    def result(self, name: Result, index: tuple[Expr, ...], value: Expr, *columns: Expr) -> Store:
        """The store that gives a node its value, with eager's strides."""
        dtype, strides = name.example.dtype, map(self.sizes.of, name.example.stride())
        return Store(buffer(name, dtype), dtype, algebra.dot(index, list(strides)), value, columns)
