"""The three ways to lay out a batch's queries, reduced to one."""

from __future__ import annotations

import torch
from torch import Tensor

from compile_paged.functional._checks import INDICES, expect


def packed_requests(query_starts: Tensor, tokens: int, block_table: Tensor) -> Tensor:
    """The request of each packed token. Padding, past `query_starts[-1]`, joins the last one."""
    batch = block_table.shape[0]
    expect("query_starts", query_starts, (batch + 1,), INDICES, block_table)
    token = torch.arange(tokens, dtype=query_starts.dtype, device=query_starts.device)
    return (torch.searchsorted(query_starts, token, right=True) - 1).clamp(max=batch - 1)


def check_layout(query: Tensor, block_table: Tensor, query_starts: Tensor | None) -> None:
    if query.ndim != 3 and (query.ndim != 4 or query_starts is not None):
        raise ValueError(
            "query must have shape [batch, heads, size], [batch, new, heads, size] or, with "
            f"query_starts, [tokens, heads, size], not {list(query.shape)}"
        )
    batch = query.shape[0] if query_starts is None else "batch"
    expect("block_table", block_table, (batch, "width"), INDICES, query)


def arrange(
    query: Tensor, block_table: Tensor, seq_lens: Tensor, query_starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries [rows, new, heads, size], each row's table and length, and positions [rows, new].

    A request's queries are its last tokens. A packed token is a row of its own, and one that is
    padding has length zero.
    """
    check_layout(query, block_table, query_starts)
    expect("seq_lens", seq_lens, block_table.shape[:1], INDICES, query)
    if query_starts is None:
        query = query.unsqueeze(1) if query.ndim == 3 else query
        new = query.shape[1]
        positions = seq_lens[:, None] - new + torch.arange(new, device=query.device)
        return query, block_table, seq_lens, positions
    request = packed_requests(query_starts, query.shape[0], block_table)
    to_come = query_starts[request + 1] - torch.arange(query.shape[0], device=query.device)
    lens = seq_lens[request]
    positions = torch.where(to_come > 0, lens - to_come, -1)
    lens = torch.where(to_come > 0, lens, 0)
    return query.unsqueeze(1), block_table[request], lens, positions[:, None]
