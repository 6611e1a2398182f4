"""`flex_attention` as plain tensor code, which is then recognised like any other spelling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from compile_paged import torch_compat
from compile_paged.passes import nodes

_ONE_BLOCK = 1 << 30  # the block size of a call that gives no block mask


def _listed(counts: Tensor, blocks: Tensor, width: int) -> Tensor:
    """[batch, heads, query blocks, `width` key blocks]: which are among the first `counts`."""
    is_used = torch.arange(blocks.shape[-1], device=blocks.device) < counts[..., None]
    table = blocks.new_zeros((*blocks.shape[:-1], width + 1), dtype=torch.bool)
    return table.scatter(-1, torch.where(is_used, blocks, width).long(), True)[..., :width]


def _visited(block_mask: tuple[Any, ...], queries: int, keys: int) -> Tensor:
    """Compiled `flex_attention` skips a block that is not listed, whatever its mask says."""
    (counts, blocks, full_counts, full_blocks), (rows, columns) = block_mask[2:6], block_mask[-3:-1]
    width = torch.sym_max((keys + columns - 1) // columns, blocks.shape[-1])
    table = _listed(counts, blocks, width)
    if full_counts is not None:
        table = table | _listed(full_counts, full_blocks, width)
    query, key = (torch.arange(n, device=table.device) for n in (queries, keys))
    return table[:, :, query[:, None] // rows, key // columns]


def _ordered_as(x: Tensor, example: Tensor) -> Tensor:
    strides = list(map(torch_compat.hint, example.stride()))
    order = sorted(range(x.ndim), key=lambda d: -strides[d])
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.ndim)])


def expanded(
    example: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The op's three results: the output, and each row's log-sum-exp and maximum in base 2."""
    block_mask, (batch, heads, queries, _) = rest[1], query.shape
    with torch.fx.traceback.annotate({"flex": True}), torch_compat.disable_autocast():
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        key, value = (x.expand(batch, *x.shape[1:]) for x in (key, value))
        _, scores = torch_compat.flex_scores(query, key, value, *rest)
        if torch_compat.hint(block_mask[-2]) < _ONE_BLOCK:
            scores = torch.where(_visited(block_mask, queries, key.shape[2]), scores, -math.inf)
        out = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype) @ value
        sums = (x / math.log(2) for x in (scores.logsumexp(-1), scores.amax(-1)))
        return (_ordered_as(out, example), *sums)  # type: ignore[return-value]


def is_part(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get("flex"))


def is_left(graph: Graph) -> bool:
    """Whether an expansion still builds its scores, which the op itself would not."""
    return any(is_part(node) and nodes.name(node) in nodes.PRODUCTS for node in graph.nodes)
