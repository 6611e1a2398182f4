"""Decode attention over a flat block list: the live blocks of all requests, end to end.

Each entry attends to one block, and a request's entries are then merged. The merge goes by index
and not through a one-hot matrix product, in which one request's NaN would reach all the others.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import TRUE, Expr, const, var
from compile_paged.lowering import forms
from compile_paged.lowering.aten.grid import Grid
from compile_paged.lowering.hpu import bridge
from compile_paged.lowering.reference import attention
from compile_paged.lowering.reference.attention import Slots
from compile_paged.torch_compat import OpOverloadPacket

UNPAGED_BLOCK = 128  # Gaudi's usual block size
MAX_QUERY_TOKENS = 16  # beyond this it is prefill, where partial results outweigh the gather


@dataclass(frozen=True)
class BlockList:
    """`requests` are the batch variables that the bounds depend on; `others` stay dense axes."""

    size: int
    requests: tuple[Expr, ...]
    others: tuple[Expr, ...]


def block_size(step: spec.Attention) -> int:
    return forms.page_size(step) or UNPAGED_BLOCK


def only_bounds(step: spec.Attention) -> spec.Attention:
    blank = {"score": scalar.F0, "weight": scalar.F1, "live": TRUE, "feature": None, "value": None}
    return replace(step, dots=(), sums=(), outputs=(), **blank)  # type: ignore[arg-type]


def plan(step: spec.Attention, size: int) -> BlockList | None:
    """None for prefill, and where every request has the same keys live."""
    varying = step.lo.free | step.hi.free
    requests = tuple(v for v in step.batch if v in varying)
    tokens = scalar.count([v for v in step.rows if v in varying])
    if not requests or not algebra.at_most(tokens, MAX_QUERY_TOKENS):
        return None
    if algebra.at_most(step.key.extent, size):
        return None
    others = tuple(v for v in (*step.batch, *step.rows) if v not in requests)
    return BlockList(size, requests, others)


def extents(step: spec.Attention, blocks: BlockList, grid: Grid) -> tuple[Tensor, Tensor]:
    """Each request's first live block, and how many it has."""
    rows = grid.over(*blocks.requests, *blocks.others).only(step.valid)
    lo, hi = rows(step.lo), rows(step.hi)
    live = rows.used & (lo < hi)
    first, last = (
        rows.spread(torch.where(live, x, unused), *blocks.requests).reshape(
            math.prod(grid.shape(blocks.requests)), -1
        )
        for x, unused in ((lo, grid.size(step.key.extent)), (hi, 0))
    )
    first = first.amin(1) // blocks.size
    return first, ((last.amax(1) + blocks.size - 1) // blocks.size - first).clamp(min=0)


def attend(step: spec.Attention, blocks: BlockList, grid: Grid, capacity: int | None) -> None:
    """`capacity` is the length of the list, if fewer than all blocks are known to be live."""
    first, count = extents(step, blocks, grid)
    requests, width = len(count), -(-grid.size(step.key.extent) // blocks.size)
    entry = var("entry", const(min(capacity or requests * width, requests * width)))
    listed, ends = grid.over(entry), count.cumsum(0)
    groups = torch.searchsorted(ends, listed(entry), right=True)  # `requests` for padding
    owner = groups.clamp(max=requests - 1)
    is_listed = groups < requests
    position = listed(entry) + (first + count - ends).index_select(0, owner)

    block, offset = var("block", const(width)), var("offset", const(blocks.size))
    given = {block: position.clamp(max=width - 1)}
    for v in reversed(blocks.requests):
        given[v], owner = owner % grid.size(v.extent), owner // grid.size(v.extent)
    rows = listed.given(given).only(is_listed).over(*blocks.others).only(step.valid)
    key = algebra.add(algebra.mul(block, blocks.size), offset)
    parts = attention.statistics(spec.substituted(step, {step.key: key}), rows, offset)
    shape = grid.shape(rows.axes)
    parts = {slot: x.expand(*shape, *x.shape[len(shape) :]) for slot, x in parts.items()}

    adjust = bridge.fused_op("block_softmax_adjustment", grid.device)
    if adjust and forms.is_normalised(step) and bridge.is_gaudi3():
        merged = _merge_normalised(parts, groups, requests, adjust)
    else:
        merged = _merge(parts, groups, requests)
    leading = grid.shape(blocks.requests)
    merged = {slot: x[:requests].view(*leading, *x.shape[1:]) for slot, x in merged.items()}
    attention.finish(step, grid.over(*blocks.requests, *blocks.others).only(step.valid), merged)


def _summed(x: Tensor, groups: Tensor, requests: int) -> Tensor:
    return x.new_zeros(requests + 1, *x.shape[1:]).index_add(0, groups, x)


def _merge(parts: Slots, groups: Tensor, requests: int) -> Slots:
    own = parts[spec.PEAK]
    index = groups.view(-1, *[1] * (own.ndim - 1)).expand_as(own)
    peak = own.new_full((requests + 1, *own.shape[1:]), -torch.inf)
    peak = peak.scatter_reduce(0, index, own, "amax")
    share = torch.where(own == -torch.inf, 0.0, (own - peak.index_select(0, groups)).exp())
    return {spec.PEAK: peak} | {
        slot: _summed(x * (share[..., None] if slot is spec.MIXED else share), groups, requests)
        for slot, x in parts.items()
        if slot is not spec.PEAK
    }


def _merge_normalised(
    parts: Slots, groups: Tensor, requests: int, adjust: OpOverloadPacket
) -> Slots:
    """The fused op gives each block's share of its request's softmax. It expects no empty block."""
    total = parts[spec.sum_slot(0)]
    peak = parts[spec.PEAK].clamp(min=torch.finfo(total.dtype).min)
    shape = [len(total), total[0].numel(), 1, 1]
    owners = torch.where(groups < requests, groups, -1)
    share = adjust(peak.reshape(shape), total.reshape(shape), owners, requests, shape)
    share = torch.where(total == 0, 0.0, share.view(total.shape))
    mixed = _summed(parts[spec.MIXED] * share[..., None], groups, requests)
    return normalised(mixed, _summed(total, groups, requests) != 0)


def normalised(mixed: Tensor, any_live: Tensor) -> Slots:
    """The slots of a step that `forms.is_normalised`, from its softmax-weighted values."""
    peak = torch.where(any_live, 0.0, -torch.inf)
    return {spec.PEAK: peak, spec.sum_slot(0): any_live.float(), spec.MIXED: mixed}
