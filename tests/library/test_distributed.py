"""Two gloo ranks on loopback, with uneven shares, against a single process."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from compile_paged import functional as P

ROOT, PAGE = Path(__file__).parents[2], 4
SHARES = [[11, 6], [3, 0], [0, 0], [0, 9]]  # each request's tokens on each rank
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def held(history, ranks):
    """The rows of `history` that `ranks` hold, with their slots, a table and lengths."""
    shares = history.split([count for request in SHARES for count in request])
    requests = [torch.cat([shares[2 * i + r] for r in ranks]) for i in range(len(SHARES))]
    lens, table = torch.tensor([len(rows) for rows in requests]), torch.randperm(20).view(4, 5)
    slots = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
    return torch.cat(requests), slots[torch.arange(20) < lens[:, None]], table, lens


def check_decode(rank):
    def attention(ranks):
        rows, slots, table, lens = held(history, ranks)
        cache = P.allocate_kv_cache(20, PAGE, 2, 8, dtype=torch.float32)
        P.write_kv_cache(cache, rows[:, 0], rows[:, 1], slots)
        return partial(
            P.paged_attention, cache=cache, block_table=table, seq_lens=lens, return_lse=True
        )

    history, q = torch.randn(29, 2, 2, 8), torch.randn(4, 6, 8)
    want, local, own = attention([0, 1])(q)[0], attention([rank]), slice(3 * rank, 3 * rank + 3)
    assert_close(P.context_parallel_decode(local, q), want)
    assert_close(P.context_parallel_decode(local, q[:, own], sharded_heads=True), want[:, own])
    compiled = torch.compile(P.context_parallel_decode, backend="aot_eager", fullgraph=True)
    assert_close(compiled(local, q), want)


def check_prefill(rank):
    history, weight = torch.randn(29, 24), torch.randn(2 * 7, 16)
    expand = partial(P.expand_context, weight=weight, num_heads=2, rope_size=8, value_size=3)

    def cached(rows, slots):
        cache = P.allocate_mla_cache(20, PAGE, 16, 8, dtype=torch.uint8)
        P.write_mla_cache(cache, rows[:, :16], rows[:, 16:], slots)
        return cache

    rows, slots, table, _ = held(history, [rank])
    cache, whole = cached(rows, slots), cached(history, torch.arange(29)).flatten(0, 1)
    shares = torch.arange(29).split([count for request in SHARES for count in request])
    workspace = torch.empty(36, 18, dtype=torch.bfloat16)
    for start in (0, 5, 10, 15):  # the last chunk is empty
        chunk = P.plan_context_chunk(SHARES, rank, starts=start, size=4)
        got = expand(P.gather_context(cache, table, chunk, workspace), chunk.row_indices)
        assert_close(got, expand(whole, torch.cat([x[start : start + 4] for x in shares])))
    with pytest.raises(ValueError, match="group has 2 ranks"):
        P.gather_context(cache, table, P.plan_context_chunk([[1, 1, 1]] * 4), workspace)


def run_rank(rank, store):
    dist.init_process_group("gloo", store, timedelta(minutes=3), world_size=2, rank=rank)
    torch.manual_seed(0)
    check_decode(rank)
    check_prefill(rank)
    dist.destroy_process_group()


def test_library_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.multiprocessing.spawn(run_rank, args=((tmp_path / "store").as_uri(),), nprocs=2)


def test_example_fuses_around_its_collectives():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run = subprocess.run(
        [*torchrun, *address, ROOT / "examples/context_parallel.py", "--device=cpu"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "rank 0 holds [80, 9, 32] of [150, 9, 53]: equal" in run.stdout
    assert "rank 1 holds [70, 0, 21] of [150, 9, 53]: equal" in run.stdout
    for kind, graphs in (("cache_gather", 1), ("mla_expand", 1), ("attention", 2)):
        assert run.stderr.count(f"1 {kind} (cpu)") == 2 * graphs, run.stderr
