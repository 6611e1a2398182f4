"""What compiled code assumes of where its inputs lie, and a check of that on every call.

Dynamo guards neither an input's offset nor whether two inputs share memory. Views of one pool that
share no element are compiled as separate tensors, so that one graph serves every layer. What is
left to check is which inputs do overlap one that is written, and where those lie.
"""

from __future__ import annotations

import functools
import itertools
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_paged.passes import gradients
from compile_paged.torch_compat import TracingContext, hint, storage_id, view_base

Runner = Callable[..., Any]
_EFFORT = 10_000  # steps of NumPy's exact search, after which two views are taken to overlap


class _View(NamedTuple):
    offset: int  # in elements, as are the strides
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @classmethod
    def of(cls, x: Tensor) -> _View:
        if type(offset := x.storage_offset()) is int and type(x) is Tensor:
            return cls(offset, x.shape, x.stride(), x.itemsize)
        shape, strides = (tuple(map(hint, sizes)) for sizes in (x.shape, x.stride()))
        return cls(hint(offset), shape, strides, x.itemsize)

    @property
    def start(self) -> int:
        return self.offset * self.itemsize

    def addresses(self) -> np.ndarray:
        """An array at made-up addresses, which must never be read."""
        interface = {
            "version": 3,
            "data": (self.start + 4096, True),
            "typestr": f"|V{self.itemsize}",
            "shape": tuple(self.shape),
            "strides": tuple(stride * self.itemsize for stride in self.strides),
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


@functools.lru_cache(maxsize=4096)
def _overlaps(views: tuple[_View, ...]) -> list[tuple[int, int]]:
    """The pairs among views of one storage that have a byte in common."""

    def overlap(a: np.ndarray, b: np.ndarray) -> bool:
        try:
            return np.shares_memory(a, b, max_work=_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    pairs = itertools.combinations(enumerate(view.addresses() for view in views), 2)
    return [(i, j) for (i, a), (j, b) in pairs if overlap(a, b)]


def _strided(inputs: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.layout == torch.strided]


def _sharing(
    inputs: Sequence[Any], among: Sequence[int], written: Collection[int]
) -> list[list[int]]:
    """Each set of several inputs in one storage, of which one is written."""
    storages = [storage_id(inputs[i]) for i in among]
    if len(set(storages)) == len(storages):
        return []
    groups = defaultdict(list)
    for i, storage in zip(among, storages, strict=True):
        groups[storage].append(i)
    return [g for g in groups.values() if len(g) > 1 and any(i in written for i in g)]


def _reaching(gm: GraphModule) -> dict[int, bool]:
    """The inputs whose storage is addressed directly, and whether from its very start."""

    def storage(node: Any) -> int | None:
        example = node.meta.get("example_value") if isinstance(node, Node) else None
        return storage_id(example) if _strided([example]) else None  # type: ignore[arg-type]

    found: dict[int | None, bool] = defaultdict(bool)
    for node in gm.graph.nodes:
        name = getattr(node.target, "__name__", str(node.target)) if "call" in node.op else ""
        if name.startswith(("as_strided", "storage_offset")):
            is_absolute = name == "storage_offset" or len(node.args) + len(node.kwargs) > 3
            found[storage(node.all_input_nodes[0])] |= is_absolute
    found.pop(None, None)
    inputs = enumerate(map(storage, gm.graph.find_nodes(op="placeholder") if found else ()))
    return {i: found[key] for i, key in inputs if key in found}


def _overlapping(
    inputs: Sequence[Any], group: Sequence[int], reaching: Collection[int]
) -> list[tuple[int, int]]:
    if any(i in reaching for i in group):
        return list(itertools.combinations(group, 2))
    return [(group[i], group[j]) for i, j in _overlaps(tuple(_View.of(inputs[i]) for i in group))]


def apart(
    gm: GraphModule, inputs: Sequence[Any], written: Collection[int] | None = None
) -> list[Any]:
    """`inputs`, with a fake of its own storage for each view that overlaps no other input.

    With `written`, only in the storages that hold one of those inputs.
    """
    result, tensors = list(inputs), _strided(inputs)
    groups = _sharing(inputs, tensors, tensors if written is None else written)
    mode, reaching = TracingContext.get().fake_mode, _reaching(gm) if groups else {}
    assert mode is not None
    for group in groups:
        for i in set(group).difference(*_overlapping(inputs, group, reaching)):
            old = mode.from_tensor(inputs[i])
            with mode, torch.no_grad():
                room = old.new_empty(old.untyped_storage().nbytes() // old.element_size())
                new = room.as_strided(old.shape, old.stride(), old.storage_offset()).detach()
                result[i] = gradients.like(new, old)
    return result


class Placement(NamedTuple):
    relative: tuple[object, ...]  # what the passes assume
    absolute: tuple[object, ...]  # what AOTAutograd, which passes their base instead, assumes too


class Guard:
    def __init__(self, gm: GraphModule, inputs: Sequence[Any], written: Collection[int]) -> None:
        self._original, self._written, self._reaching = gm, frozenset(written), _reaching(gm)
        self._pinned = [i for i, is_absolute in self._reaching.items() if is_absolute]
        self._watched = _strided(inputs) if written else []
        if len(self._watched) > 32:  # a model: its weights are many, and none lies in a cache
            shared = set().union(*_sharing(inputs, self._watched, written), written)
            is_weight = [isinstance(x, torch.nn.Parameter) and x.ndim < 3 for x in inputs]
            self._watched = [i for i in self._watched if i in shared or not is_weight[i]]
        self.traced = self.placement(inputs)

    @property
    def is_displaced(self) -> bool:
        """Whether the graph counts from the start of a storage, and its input lies further on."""
        return any(self.traced.absolute[: len(self._pinned)])

    def placement(self, inputs: Sequence[Any]) -> Placement:
        pinned = [_View.of(inputs[i]).start for i in self._pinned]
        relative: list[object] = [*pinned]
        absolute: list[object] = [*pinned]
        for group in _sharing(inputs, self._watched, self._written):
            pairs = _overlapping(inputs, group, self._reaching)
            members = sorted(set().union(*pairs))
            if self._written.intersection(members):
                starts = [_View.of(inputs[i]).start for i in members]
                relative.append((*pairs, *(start - starts[0] for start in starts)))
                absolute += [starts[0], *(_View.of(view_base(inputs[i])) for i in members)]
        return Placement(tuple(relative), tuple(absolute))

    def around(self, compiled: Runner, op_by_op: Runner) -> Runner:
        """`compiled` where the inputs lie as traced, and otherwise what is right for them."""
        if len(self._watched) < 2 and not self._pinned:
            return compiled
        is_apart, watched = not self.traced.relative, self._watched

        @functools.wraps(compiled, updated=())
        def call(*args: Any) -> Any:
            if is_apart and len({storage_id(args[i]) for i in watched}) == len(watched):
                return compiled(*args)  # the usual case, in which a microsecond counts
            if (placement := self.placement(args)) == self.traced:
                return compiled(*args)
            if placement.relative == self.traced.relative:
                return op_by_op(*args)
            warnings.warn(
                "backend 'paged' runs this call eagerly: its inputs overlap, or lie in their "
                "storage, otherwise than when it was compiled; pass the whole pool and slice it "
                "inside the compiled function",
                stacklevel=1,
            )
            return self._original.forward(*args)

        return call
