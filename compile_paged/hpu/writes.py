"""Cache writes in the forms that Gaudi keeps in place.

A store expands to `index_copy_` on a view of its cache as a table of rows. In neither mode does the
bridge write through a view: it makes a new tensor, and copies that over the whole cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from compile_paged.lowering.aten import memory
from compile_paged.passes import nodes

aten = torch.ops.aten


def _through_views(gm: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each write to a view of the whole of an input that has no gaps: (the input, the write)."""
    for write in gm.graph.find_nodes(op="call_function", target=aten.index_copy_.default):
        base = table = write.all_input_nodes[0]
        while getattr(base.target, "is_view", False):
            base = base.all_input_nodes[0]
        cache, rows = nodes.value(base), nodes.value(table)
        is_whole = cache.nbytes == rows.nbytes and rows.is_contiguous() and write.args[1] == 0
        is_dense = memory.memory_order(cache.shape, cache.stride()) is not None
        if base.op == "placeholder" and base is not table and is_whole and is_dense:
            yield base, write


def as_tables(gm: GraphModule) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """For `hpu_backend`: make each cache an input in the shape of its first write.

    The backend puts that write back in place, and any that follow it. The result makes the
    graph's new inputs from the old.
    """
    inputs, tables = list(gm.graph.find_nodes(op="placeholder")), dict[int, Tensor]()
    for base, write in list(_through_views(gm)):
        if (number := inputs.index(base)) in tables:
            continue
        cache, users = nodes.value(base), list(base.users)
        tables[number] = nodes.value(write.all_input_nodes[0])
        order = memory.memory_order(cache.shape, cache.stride()) or []
        with gm.graph.inserting_before(inputs[-1].next):
            restored = gm.graph.call_function(aten.view.default, (base, [-1]))
            if cache.dtype != tables[number].dtype:
                restored = gm.graph.call_function(aten.view.dtype, (restored, cache.dtype))
            shape = [cache.shape[d] for d in order]
            restored = gm.graph.call_function(aten.view.default, (restored, shape))
            if order != sorted(order):
                inverse = [order.index(d) for d in range(len(order))]
                restored = gm.graph.call_function(aten.permute.default, (restored, inverse))
        for user in users:
            user.replace_input_with(base, restored)
        write.update_arg(0, base)
        base.meta["val"] = tables[number]
    gm.recompile()

    def viewed(tensors: Sequence[Tensor]) -> list[Tensor]:
        result = list(tensors)
        for i, table in tables.items():
            result[i] = memory.flat(tensors[i]).view(table.dtype).view(table.shape)
        return result

    return viewed


def on_bases(gm: GraphModule) -> None:
    """For lazy mode, where an input that is a view does not help: subscript the cache itself."""
    for base, write in list(_through_views(gm)):
        cache, table = nodes.value(base), nodes.value(write.all_input_nodes[0])
        order = memory.memory_order(cache.shape, cache.stride()) or []
        width, spare = divmod(table.shape[1] * table.itemsize, cache.itemsize)
        if spare:
            continue
        # A row of the table is `pieces` slices, each of which is the cache's last axes whole.
        first = next(
            d
            for d in range(1, cache.ndim + 1)
            if order[d:] == [*range(d, cache.ndim)] and width % math.prod(cache.shape[d:]) == 0
        )
        pieces = width // math.prod(cache.shape[first:])
        _, _, row, new = write.args
        with gm.graph.inserting_before(write):
            call = gm.graph.call_function
            if cache.dtype != table.dtype:
                new = call(aten.view.dtype, (new, cache.dtype))
            new = call(aten.view.default, (new, [-1, *cache.shape[first:]]))
            if pieces > 1:
                piece = call(aten.arange.default, (pieces,), {"device": cache.device})
                row = call(aten.mul.Tensor, (call(aten.unsqueeze.default, (row, 1)), pieces))
                row = call(aten.view.default, (call(aten.add.Tensor, (row, piece)), [-1]))
            places = [row] * first
            for outer, d in reversed([*itertools.pairwise(order[:first])]):
                places[outer] = call(aten.floor_divide.default, (places[d], cache.shape[d]))
                places[d] = call(aten.remainder.Scalar, (places[d], cache.shape[d]))
            if first > 1 or memory.movable(cache.dtype) != cache.dtype:
                call(aten.index_put_.default, (base, places, new))
            else:
                call(aten.index_copy_.default, (base, 0, row, new))
        write.replace_all_uses_with(write.all_input_nodes[0])
        gm.graph.erase_node(write)
    gm.recompile()


def spans_devices(inputs: Sequence[Any]) -> bool:
    """Whether there are caches on the host and on the device, as in a swap."""
    tensors = (x for x in inputs if isinstance(x, Tensor) and x.ndim > 1)
    return len({x.device for x in tensors if x.dtype not in (torch.int32, torch.int64)}) > 1
