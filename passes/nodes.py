"""Reading ATen nodes: names, arguments and example values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx import Node

from compile_paged.torch_compat import HigherOrderOperator, OpOverload, schema_of, tree_leaves

T = TypeVar("T")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "_scaled_mm"}
GATHERS = {"index", "_unsafe_index", "index_select", "gather", "embedding", "take"}
INDEXED = ("index_put", "_index_put_impl", "index_copy", "index_fill", "scatter")
REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "logsumexp"}
SIZE_QUERIES = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}
_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full")}
_SHAPE_ONLY |= {f"new_{fill}" for fill in ("empty", "zeros", "ones", "full")} | SIZE_QUERIES


def schema(node: Node) -> torch.FunctionSchema | None:
    return schema_of(node.target) if isinstance(node.target, OpOverload) else None


def producer(node: Node) -> Node:
    """The op behind one result of several, or else the node itself."""
    return node.args[0] if node.target is operator.getitem else node  # type: ignore[return-value]


def name(node: Node) -> str:
    """The op's name, the same for its in-place form and for each of its results."""
    found = schema(producer(node))
    if found is None:
        return node.op if node.op != "call_function" else getattr(node.target, "__name__", "")
    return _short_name(found.name, found.overload_name)


@functools.cache
def _short_name(full: str, overload: str) -> str:
    space, _, short = full.partition("::")
    if short.startswith("__"):
        return short.strip("_").removeprefix("i")
    short = short.removesuffix("_")
    if short in ("max", "min") and overload == "other":
        return f"{short}imum"
    return short if space in ("aten", "paged") else f"{space}.{short}"


def label(node: Node) -> str:
    """The op as users know it, quoted."""
    short = name(node).strip("_").removeprefix("native_").removeprefix("safe_")
    return f"`{'to' if short == 'to_copy' else short}`"


def arguments(node: Node) -> dict[str, Any]:
    """Every argument by its name in the schema, defaults included."""
    call = producer(node)
    found = schema(call)
    assert found is not None
    given = dict(zip((a.name for a in found.arguments), call.args, strict=False)) | call.kwargs
    return {a.name: given.get(a.name, a.default_value) for a in found.arguments}


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(x: Any) -> bool:
    return isinstance(x, Node) and isinstance(value(x), torch.Tensor)


def operands(node: Node) -> list[Node]:
    return [x for x in producer(node).all_input_nodes if is_tensor(x)]


def reads_data(node: Node) -> bool:
    """Whether the node wants more of its operands than their shapes and dtypes."""
    return name(node) not in _SHAPE_ONLY


def readers(node: Node) -> list[Node]:
    return list(filter(reads_data, node.users))


def reach(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`starts` and all that `step` leads to from them, each once and as it is found."""
    found = dict.fromkeys(starts)
    pending = list(found)
    yield from found
    while pending:
        for x in step(pending.pop()):
            if x not in found:
                found[x] = None
                pending.append(x)
                yield x


def declares_view(node: Node) -> bool:
    """By the schema alone, so also for an op with several results."""
    return isinstance(node.target, OpOverload) and node.target.is_view


def is_pointwise(node: Node) -> bool:
    tags = node.target.tags if isinstance(node.target, OpOverload) else ()
    return torch.Tag.pointwise in tags or name(node) in (
        "_to_copy",
        "clone",
        "masked_fill",
        "where",
    )


def written(node: Node) -> list[Node]:
    """The tensors that the node changes in place."""
    found = schema(node)
    if isinstance(node.target, HigherOrderOperator):  # a user's Triton kernel, say
        return operands(node)
    if found is None or not found.is_mutable:
        return []
    given = arguments(node)
    changed = [given[a.name] for a in found.arguments if a.alias_info and a.alias_info.is_write]
    return [x for x in tree_leaves(changed) if isinstance(x, Node)]


def out_of_place(node: Node) -> OpOverload | None:
    """The overload that computes what an in-place node writes."""
    found = schema(node)
    assert found is not None
    space, _, short = found.name.partition("::")
    packet = getattr(getattr(torch.ops, space), short.removesuffix("_"), None)
    twin = getattr(packet, found.overload_name or "default", None)
    return twin if twin and not schema_of(twin).is_mutable else None
