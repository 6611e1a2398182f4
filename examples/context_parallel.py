#!/usr/bin/env python3
"""Context-parallel MLA on an FP8 cache, with heads sharded over the same ranks.

    torchrun --nproc-per-node 2 examples/context_parallel.py

Pages are dealt to the ranks in turn, so shares are uneven and a short request leaves some ranks
empty. Each rank checks its compiled results against one process that holds everything.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compile_paged import functional as paged

HEADS_PER_RANK, NOPE, ROPE, LATENT, VALUE, PAGE, NEW_TOKENS = 8, 128, 64, 512, 128, 16, 5
SCALE = (NOPE + ROPE) ** -0.5


class Share(NamedTuple):
    """One rank's part of every request's context."""

    cache: Tensor
    cache_scale: Tensor
    table: Tensor
    lens: Tensor


def deal(contexts: list[Tensor], rank: int, ranks: int) -> tuple[Share, paged.ContextChunk]:
    """Cache the pages that fall to `rank`, and plan one chunk that covers all the context."""
    owners = [torch.arange(len(rows)) // PAGE % ranks for rows in contexts]
    rank_lens = torch.stack([owner.bincount(minlength=ranks) for owner in owners])
    width = -(-int(rank_lens.max()) // PAGE)
    table = torch.randperm(len(contexts) * width).view(-1, width)
    cache = paged.allocate_mla_cache(table.numel(), PAGE, dtype=torch.float8_e4m3fn)
    share = Share(cache, torch.tensor(0.02), table, rank_lens[:, rank].clone())
    for rows, owner, blocks in zip(contexts, owners, table, strict=True):
        latent, rope = rows[owner == rank].split([LATENT, ROPE], dim=1)
        slots = (blocks[:, None] * PAGE + torch.arange(PAGE)).flatten()[: len(latent)]
        paged.write_mla_cache(cache, latent, rope, slots, cache_scale=share.cache_scale)
    return share, paged.plan_context_chunk(rank_lens, rank, device=cache.device)


def prefill(
    q: Tensor, weight: Tensor, share: Share, chunk: paged.ContextChunk, workspace: Tensor
) -> Tensor:
    """What new tokens `q` [batch, new, heads, size] draw from the cached context."""
    gathered = paged.gather_context(share.cache, share.table, chunk, workspace)
    k, v = paged.expand_context(
        gathered, chunk.row_indices, weight, num_heads=q.shape[2], cache_scale=share.cache_scale
    )
    # A request's rows come by rank and not by position, which is fine as all are in the past.
    row, bounds = torch.arange(k.shape[0], device=q.device), chunk.cu_seq_lens[:, None, None, None]
    scores = torch.einsum("bqhd,nhd->bqhn", q, k).float() * SCALE
    probs = scores.masked_fill((row < bounds[:-1]) | (row >= bounds[1:]), -torch.inf).softmax(-1)
    return torch.einsum("bqhn,nhd->bqhd", probs.to(v.dtype), v)


def attend(share: Share, q: Tensor) -> tuple[Tensor, Tensor]:
    cache, cache_scale, table, lens = share
    return paged.mla_attention(
        q, cache, table, lens, scale=SCALE, cache_scale=cache_scale, return_lse=True
    )


def decode(q: Tensor, share: Share) -> Tensor:
    return paged.context_parallel_decode(partial(attend, share), q, sharded_heads=True)


@torch.no_grad()
def compare(lens: list[int], device: torch.device) -> bool:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    heads, own = HEADS_PER_RANK * ranks, slice(rank * HEADS_PER_RANK, (rank + 1) * HEADS_PER_RANK)
    torch.manual_seed(0)  # every rank draws the same model and requests
    with device:
        contexts = [torch.randn(length, LATENT + ROPE) for length in lens]
        weight = torch.randn(heads, NOPE + VALUE, LATENT, dtype=dtype) * LATENT**-0.5
        q_new = torch.randn(len(lens), NEW_TOKENS, heads, NOPE + ROPE, dtype=dtype)
        q_last = torch.randn(len(lens), heads, LATENT + ROPE, dtype=dtype)
        workspace = torch.empty((ranks + 1) * sum(lens), LATENT + ROPE, dtype=torch.uint8)
        whole, whole_chunk = deal(contexts, 0, 1)
        share, chunk = deal(contexts, rank, ranks)

    expected = {
        "prefill": prefill(q_new, weight.flatten(0, 1), whole, whole_chunk, workspace)[:, :, own],
        "decode": attend(whole, q_last)[0][:, own],
    }
    q_new, q_last, weight = q_new[:, :, own].clone(), q_last[:, own].clone(), weight[own].clone()
    compiled = partial(torch.compile, backend="paged", fullgraph=True)
    actual = {
        "prefill": compiled(prefill)(q_new, weight.flatten(0, 1), share, chunk, workspace),
        "decode": compiled(decode)(q_last, share),
    }
    errors = {k: float((actual[k] - x).norm() / x.norm()) for k, x in expected.items()}
    agrees = all(error < (1e-4 if dtype == torch.float32 else 3e-2) for error in errors.values())
    print(
        f"rank {rank} holds {share.lens.tolist()} of {lens}: "
        f"{'equal to' if agrees else 'DIFFERENT from'} one process "
        f"(errors: prefill {errors['prefill']:.1e}, decode {errors['decode']:.1e})\n",
        end="",  # one write, so that ranks' lines do not mix
    )
    return agrees


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--lens", type=int, nargs="+", default=[150, 9, 53], help="context lengths")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda, given a GPU a rank"
    )
    cli = parser.parse_args(argv)
    if min(cli.lens) < 1:
        parser.error("--lens must be positive")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(cli.device or ("cuda" if enough_gpus else "cpu"))
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    logging.basicConfig(format=f"rank {dist.get_rank()}: %(message)s")
    logging.getLogger("compile_paged").setLevel(logging.INFO)  # says what each graph fused
    agrees = compare(cli.lens, device)
    dist.destroy_process_group()
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
