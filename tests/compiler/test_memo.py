"""Rewritten graphs on disk. `torch.compiler.reset()` stands for a new process."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from compile_paged import compiler
from compile_paged.handover import memo
from compile_paged.lowering import store


def step(q, cache, table, lens, scale):
    cache[table[:, 0], 1] = q * torch.tensor([1.0, 2.0])[:, None]
    keys = cache[table].flatten(1, 2)
    dead = torch.arange(keys.shape[1]) >= lens[:, None, None]
    scores = (torch.einsum("bhd,bnhd->bhn", q, keys) * scale).masked_fill(dead, -torch.inf)
    return torch.einsum("bhn,bnhd->bhd", scores.softmax(-1), keys)


def missed(q, cache, table, lens, scale):
    keys = cache[table].flatten(1, 2)
    weights = torch.einsum("bhd,bnhd->bhn", q, keys).sort().values.softmax(-1)
    return torch.einsum("bhn,bnhd->bhd", weights, keys)


def inputs(batch=3, head=16, page=8, scale=0.25, dtype=torch.float32):
    q, cache = torch.randn(batch, 2, head, dtype=dtype), torch.randn(40, page, 2, head, dtype=dtype)
    table = torch.randperm(40)[: batch * 5].view(batch, 5).clone()
    return q, cache, table, torch.randint(1, 5 * page, (batch,)), scale


@pytest.fixture
def rewrites(monkeypatch, tmp_path):
    """The graphs that the passes were given."""
    seen, rewrite = [], compiler.rewrite
    monkeypatch.setattr(compiler, "rewrite", lambda *args: seen.append(1) or rewrite(*args))
    monkeypatch.setattr(memo, "FEWEST_NODES", 0)
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path)
    return seen


def in_new_process(*calls, fn=step, dynamic=None, **options):
    torch.compiler.reset()
    options = {"target": "reference"} | options
    run = torch.compile(fn, backend="paged", dynamic=dynamic, options=options)
    for q, cache, *rest in calls:
        twin = cache.clone()
        got, want = run(q, cache, *rest), fn(q, twin, *rest)
        torch.testing.assert_close((got, cache), (want, twin), rtol=2e-4, atol=2e-4)
    return run


def test_a_warm_start_skips_the_passes_and_finds_the_compiled_graph(rewrites):
    for _ in range(2):
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        run = in_new_process(inputs())
    assert len(rewrites) == 1 and counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    with torch.profiler.profile() as profile:
        run(*inputs())
    assert {"paged::store", "paged::attention"} <= {event.name for event in profile.events()}


def test_sizes_and_scales_that_were_fixed_are_guarded_again(rewrites, no_inductor):
    others = [inputs(head=32), inputs(page=4), inputs(scale=0.5)]
    in_new_process(inputs(), dynamic=True)
    in_new_process(inputs(batch=6), dynamic=True)
    assert len(rewrites) == 1
    in_new_process(inputs(), *others, dynamic=True)
    assert len(rewrites) == 4
    in_new_process(inputs(), *others, dynamic=True)
    assert len(rewrites) == 4


def test_other_inputs_and_options_have_entries_of_their_own(rewrites, no_inductor):
    q, cache, *rest = inputs()
    in_new_process((q, cache, *rest))
    in_new_process((q, cache.mT.contiguous().mT, *rest))
    in_new_process(inputs(scale=0.5))
    in_new_process(inputs(), workspace_mib=1)
    in_new_process(inputs(), fx_graph_cache=False)
    in_new_process(inputs(), verify=True)
    assert len(rewrites) == 6


def test_a_miss_is_warned_of_again(rewrites, no_inductor):
    for _ in range(2):
        with pytest.warns(UserWarning, match="left attention unfused at .*test_memo.py"):
            in_new_process(inputs(), fn=missed)
    assert len(rewrites) == 1


def test_a_damaged_entry_is_made_again(rewrites, no_inductor, tmp_path):
    in_new_process(inputs())
    (entry,) = tmp_path.rglob("*.graph")
    os.truncate(entry, 100)
    for _ in range(2):
        in_new_process(inputs())
    assert len(rewrites) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_that_overlap_otherwise_have_entries_of_their_own(rewrites, no_inductor, dynamic):
    def fn(q, written, read, table):
        written[table[:, 0], 1] = q
        keys = read[table].flatten(1, 2)
        return torch.einsum(
            "bhn,bnhd->bhd", torch.einsum("bhd,bnhd->bhn", q, keys).softmax(-1), keys
        )

    for shift in (25, 11, 12):
        torch.compiler.reset()
        run = torch.compile(fn, backend="paged", dynamic=dynamic, options={"target": "reference"})
        (q, pool, *_), table = inputs(), torch.arange(15).view(3, 5).clone()
        pools = pool, pool.clone()
        got, want = (
            f(q, x[shift : shift + 15], x[9:24], table)
            for f, x in zip((run, fn), pools, strict=True)
        )
        torch.testing.assert_close((got, pools[0]), (want, pools[1]), rtol=2e-4, atol=2e-4)
    assert len(rewrites) == 3


def test_a_warm_start_does_not_load_the_passes():
    code = (
        "import sys, compile_paged.handover.memo; print(*sys.modules); "
        "from compile_paged import *; print(explain.__name__)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    *loaded, last = run.stdout.split()
    assert last == "explain" and "compile_paged.backend" in loaded
    assert not [
        x for x in loaded if x.startswith(("compile_paged.passes.lift", "compile_paged.compiler"))
    ]
