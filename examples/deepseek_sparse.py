#!/usr/bin/env python3
"""A DeepSeek-V3.2-style attention layer, with random weights: MLA over what an indexer selects.

It prefills a ragged batch and then decodes, eagerly and through backend="paged", and compares.
"""

from __future__ import annotations

import argparse
import copy
import logging
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from compile_paged import functional as paged

HIDDEN, QUERY_RANK, HEADS, NOPE, ROPE, LATENT, VALUE = 512, 256, 16, 128, 64, 512, 128
INDEX_HEADS, INDEX_SIZE, PAGE = 16, 128, 64
FP8 = torch.float8_e4m3fn


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE on the last `ROPE` channels of `x` [tokens, heads, size]."""
    angle = positions[:, None, None] * 1e4 ** (-torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    rest, a, b = x.split([x.shape[-1] - ROPE, ROPE // 2, ROPE // 2], dim=-1)
    return torch.cat([rest, a * cos - b * sin, b * cos + a * sin], dim=-1)


class SparseAttention(nn.Module):
    def __init__(self, blocks: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.q_down = nn.Sequential(nn.Linear(HIDDEN, QUERY_RANK, False), nn.RMSNorm(QUERY_RANK))
        self.q_up = nn.Linear(QUERY_RANK, HEADS * (NOPE + ROPE), False)
        self.kv_down, self.kv_norm = nn.Linear(HIDDEN, LATENT + ROPE, False), nn.RMSNorm(LATENT)
        self.k_up = nn.Parameter(torch.randn(HEADS, NOPE, LATENT) * LATENT**-0.5)
        self.v_up = nn.Parameter(torch.randn(HEADS, LATENT, VALUE) * LATENT**-0.5)
        self.out = nn.Linear(HEADS * VALUE, HIDDEN, False)
        self.index_q = nn.Linear(QUERY_RANK, INDEX_HEADS * INDEX_SIZE, False)
        self.index_k = nn.Sequential(nn.Linear(HIDDEN, INDEX_SIZE, False), nn.LayerNorm(INDEX_SIZE))
        self.index_weights = nn.Linear(HIDDEN, INDEX_HEADS, False)
        rows = paged.allocate_mla_cache(blocks, PAGE, LATENT, ROPE, dtype=torch.uint8)  # fp8_ds_mla
        self.register_buffer("cache", rows)
        self.register_buffer("index_cache", paged.allocate_indexer_cache(blocks, PAGE, INDEX_SIZE))

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        slots: Tensor,
        table: Tensor,
        lens: Tensor,
        starts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`x` [tokens, hidden] is packed at `starts`. Gives the output and chosen positions."""
        q_latent = self.q_down(x)
        latent, k_rope = rotate(self.kv_down(x)[:, None], positions)[:, 0].split([LATENT, ROPE], -1)
        paged.write_mla_cache(self.cache, self.kv_norm(latent), k_rope, slots)

        index_q = rotate(self.index_q(q_latent).unflatten(1, (INDEX_HEADS, -1)), positions).float()
        q_scale = index_q.abs().amax(-1).clamp(min=1e-4) / 448
        chosen = paged.sparse_indexer(
            (index_q / q_scale[..., None]).to(FP8),
            self.index_weights(x) * q_scale * (INDEX_HEADS * INDEX_SIZE) ** -0.5,
            rotate(self.index_k(x)[:, None], positions)[:, 0],
            self.index_cache,
            slots,
            table,
            lens,
            out=x.new_empty(x.shape[0], self.top_k, dtype=torch.int32),
            query_starts=starts,
            ue8m0=True,
        )

        q = rotate(self.q_up(q_latent).unflatten(1, (HEADS, -1)), positions)
        q = torch.cat([torch.einsum("thn,hnl->thl", q[..., :NOPE], self.k_up), q[..., NOPE:]], -1)
        mixed = paged.sparse_mla_attention(
            q, self.cache, table, chosen, scale=(NOPE + ROPE) ** -0.5, query_starts=starts
        )
        return self.out(torch.einsum("thl,hlv->thv", mixed, self.v_up).flatten(1)), chosen


def serve(
    layer: Callable[..., tuple[Tensor, Tensor]], steps: list[list[int]], x: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `steps`, each a count of new tokens for every request, on successive rows of `x`."""
    lens, results = torch.zeros(len(table), dtype=torch.int64, device=x.device), []
    for step, new in zip(steps, x.split([sum(step) for step in steps]), strict=True):
        counts = torch.tensor(step, device=x.device)
        request, starts = (
            torch.repeat_interleave(counts),
            nn.functional.pad(counts.cumsum(0), (1, 0)),
        )
        positions = torch.arange(len(new), device=x.device) + (lens - starts[:-1])[request]
        slots = table[request, positions // PAGE] * PAGE + positions % PAGE
        lens = lens + counts
        results.append(layer(new.clone(), positions, slots, table, lens, starts))
    outputs, chosen = zip(*results, strict=True)
    return torch.cat(outputs).float(), torch.cat(chosen).sort().values


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[150, 20, 97], help="lengths")
    parser.add_argument("--tokens", type=int, default=8, help="decode steps")
    parser.add_argument("--top-k", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    cli = parser.parse_args(argv)
    if min(*cli.prompts, cli.tokens, cli.top_k) < 1:
        parser.error("--prompts, --tokens and --top-k must be positive")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compile_paged").setLevel(logging.INFO)  # says what each graph fused

    torch.manual_seed(0)
    dtype = torch.float32 if cli.device == "cpu" else torch.bfloat16
    batch, width = len(cli.prompts), -(-(max(cli.prompts) + cli.tokens) // PAGE)
    table = torch.randperm(batch * width, device=cli.device).view(batch, width)
    layer = SparseAttention(batch * width, cli.top_k).to(cli.device, dtype)
    steps = [cli.prompts] + [[1] * batch] * cli.tokens
    x = torch.randn(sum(map(sum, steps)), HIDDEN, device=cli.device, dtype=dtype)

    want, want_chosen = serve(copy.deepcopy(layer), steps, x, table)
    print("Compiling one graph for prefill and decode...", flush=True)
    got, chosen = serve(torch.compile(layer, backend="paged", dynamic=True), steps, x, table)

    # Rounding in the projections can tip a near-tie, and that token then attends elsewhere.
    same = (chosen == want_chosen).all(1)
    shared = (chosen[:, :, None] == want_chosen[:, None]).any(2).float().mean(1)
    error = (got - want).norm(dim=1) / want.norm(dim=1)
    for phase, rows in (("prefill", slice(sum(steps[0]))), ("decode", slice(sum(steps[0]), None))):
        print(
            f"{phase}: {shared[rows].mean():.2%} of chosen positions are eager's; "
            f"median error {error[rows].median():.1e}"
        )
    agrees = bool(shared.mean() > 0.98 and same.any() and error[same].max() < 0.05)
    print("equal to eager" if agrees else "DIFFERENT from eager")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
