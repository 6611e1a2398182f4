"""What only a GPU can show: large pools, CUDA graphs, streams, swaps and stray indices."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import fused, kinds
from torch._dynamo.utils import counters

from compile_paged import functional

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BF16, FP8, PAGE = torch.bfloat16, torch.float8_e4m3fn, 16


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randn(*shape, dtype=BF16):
    return torch.randn(*shape, device="cuda").to(dtype)


def attend(q, k_cache, v_cache, table, lens):
    k, v = k_cache[table].flatten(1, 2), v_cache[table].flatten(1, 2)
    scores = torch.einsum("bqhgd,bnhd->bhgqn", q, k).float() * q.shape[-1] ** -0.5
    ends = lens[:, None] - torch.arange(q.shape[1], device=q.device).flip(0)
    dead = torch.arange(k.shape[1], device=q.device) >= ends[:, None, None, :, None]
    probabilities = scores.masked_fill(dead, -torch.inf).softmax(-1).to(q.dtype)
    return torch.einsum("bhgqn,bnhd->bqhgd", probabilities, v)


def write(cache, new, slots):
    cache.flatten(0, 1)[slots] = new


def step(q, k_cache, v_cache, table, lens, k, v):
    last = lens.long()[:, None] - 1
    slots = (table.gather(1, last // PAGE).long() * PAGE + last % PAGE).flatten()
    write(k_cache, k, slots)
    write(v_cache, v, slots)
    return attend(q, k_cache, v_cache, table, lens)


def paged(lens=(2000, 700, 65), new=1, pool=400):
    """The table names the last pages of the pool."""
    caches = [torch.empty(pool, PAGE, 2, 128, dtype=BF16, device="cuda") for _ in range(2)]
    for cache in caches:
        cache[-400:].normal_()
    table = (pool - 1 - torch.randperm(400, device="cuda")[: 128 * len(lens)]).view(-1, 128)
    return randn(len(lens), new, 2, 4, 128), *caches, table.int(), torch.tensor(lens).cuda().int()


def select(q, cache, weights, table, lens):
    k = cache[table].flatten(1, 2).float()
    logits = ((q.float() @ k.mT).relu() * weights[..., None]).sum(1)
    dead = torch.arange(k.shape[1], device=q.device) >= lens[:, None]
    return logits.masked_fill(dead, -torch.inf).topk(64, sorted=False)


def selection():
    *_, table, lens = paged()
    cache = randn(400, PAGE, 128, dtype=FP8)
    return randn(3, 64, 128, dtype=FP8), cache, randn(3, 64).float(), table, lens


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pool_of_more_than_two_billion_elements(dynamic):
    q, k_cache, v_cache, table, lens = args = paged(pool=(1 << 19) + 1000)
    assert int(table.min()) * k_cache.stride(0) > 1 << 31
    new = randn(3, 2, 128), randn(3, 2, 128)
    copies = k_cache[-400:].clone(), v_cache[-400:].clone()
    want = step(q, *copies, table - (len(k_cache) - 400), lens, *new)
    compiled, report = fused(step, dynamic=dynamic)
    assert_close(compiled(*args, *new), want)
    assert kinds(report) == ["attention", "cache_write"]
    assert torch.equal(k_cache[-400:], copies[0])
    assert torch.equal(v_cache[-400:], copies[1])
    tall = randn(3, 40, 2, 4, 128), *args[1:]
    assert_close(fused(attend, dynamic=dynamic)[0](*tall), attend(*tall))


def test_cuda_graphs_follow_the_lengths():
    q, k_cache, v_cache, table, lens = paged()
    copies = k_cache.clone(), v_cache.clone()
    torch._dynamo.mark_static_address(k_cache)
    torch._dynamo.mark_static_address(v_cache)
    options = {"triton.cudagraphs": True, "strict": True}
    compiled, skips = torch.compile(step, backend="paged", options=options), counters["inductor"]
    before = skips["cudagraph_skips"]
    for _ in range(5):
        lens, new = torch.randint_like(lens, 1, 2049), (randn(3, 2, 128), randn(3, 2, 128))
        with torch.profiler.profile() as trace:
            got = compiled(q, k_cache, v_cache, table, lens, *new)
            torch.cuda.synchronize()
        assert_close(got, step(q, *copies, table, lens, *new))
    names = {event.name for event in trace.events()}
    assert {"cudaGraphLaunch", "paged_attention", "paged_scatter"} <= names
    assert skips["cudagraph_skips"] == before
    assert torch.equal(k_cache, copies[0])


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [(attend, paged), (attend, lambda: paged(new=60)), (select, selection)],
    ids=["decode", "prefill", "indexer"],
)
def test_threads_on_their_own_streams_repeat_bit_for_bit(fn, inputs):
    compiled, report = fused(fn, dynamic=False)
    jobs = [inputs() for _ in range(4)]
    alone = [compiled(*args) for args in jobs]
    torch.cuda.synchronize()

    def repeat(args):
        with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [compiled(*args) for _ in range(50)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(jobs)) as pool:
        for want, results in zip(alone, pool.map(repeat, jobs), strict=True):
            torch.testing.assert_close(results, [want] * 50, atol=0, rtol=0)
    assert len(report.matches) == 1


def test_blocks_swap_to_the_cpu_and_back():
    on_gpu, on_cpu = randn(9, PAGE, 2, 64), torch.zeros(20, PAGE, 2, 64, dtype=BF16)
    saved, pairs = on_gpu.clone(), torch.tensor([[1, 19], [8, 0], [3, 4]])
    swap = torch.compile(functional.swap_blocks, backend="paged")
    swap(on_gpu, on_cpu, pairs)
    assert torch.equal(on_cpu[pairs[:, 1]], saved[pairs[:, 0]].cpu())
    assert int(on_cpu.flatten(1).any(1).sum()) == 3
    on_gpu[pairs[:, 0]] = 0
    swap(on_cpu, on_gpu, pairs.flip(1))
    assert torch.equal(on_gpu, saved)


def pack(cache, k, slots, ue8m0):
    k = k.float()
    scale = k.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    scale = scale.log2().ceil().exp2() if ue8m0 else scale
    values, scales = (x.view(len(cache), PAGE, -1) for x in cache.split(PAGE * 128, dim=1))
    values[slots // PAGE, slots % PAGE] = (k / scale).to(FP8).view(torch.uint8)
    scales[slots // PAGE, slots % PAGE] = scale.view(torch.uint8)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_indexer_cache_holds_the_bytes_that_eager_writes(ue8m0):
    k = (randn(20000, 128) * torch.logspace(-6, 6, 20000, device="cuda")[:, None]).to(BF16)
    slots = torch.randperm(2000 * PAGE, device="cuda")[: len(k)]
    got, want = torch.ones(2, 2000, PAGE * 132, dtype=torch.uint8, device="cuda")
    compiled, report = fused(pack)
    compiled(got, k, slots, ue8m0)
    pack(want, k, slots, ue8m0)
    assert kinds(report) == ["cache_write"]
    assert int((got != want).sum()) == 0


def copy(cache, sources, places):
    cache.index_copy_(0, places, cache.index_select(0, sources))


def expand(cache, rows, weight):
    latent, rope = cache[rows].split([128, 32], dim=-1)
    k, v = (latent @ weight.T).view(len(rows), 4, -1).chunk(2, dim=-1)
    return torch.cat([k, rope[:, None].expand(-1, 4, -1)], dim=-1), v.contiguous()


def latent(q, cache, scales, table, lens):
    rows = (cache[table].float() * scales[table]).to(BF16).flatten(1, 2)
    dead = torch.arange(rows.shape[1], device=q.device) >= lens[:, None, None]
    return (q @ rows.mT).masked_fill(dead, -torch.inf).softmax(-1) @ rows[..., :512]


def stray(case):
    """Lengths far out of range, which are harmless; then a bad index, which ends the process."""
    bad = torch.tensor([3, 1 << 30, 7, -(1 << 20), 6400], device="cuda")
    quantised = randn(400, PAGE, 576, dtype=FP8), randn(400, PAGE, 1)
    calls = {
        "decode": lambda: (attend, paged()),
        "prefill": lambda: (attend, paged(new=60)),
        "latent": lambda: (latent, (randn(3, 16, 576), *quantised, *paged()[3:])),
        "prefixes": lambda: (attend, (*paged()[:3], paged()[3][[0, 0, 0]], paged()[4])),
        "indexer": lambda: (select, selection()),
        "write": lambda: (write, (paged()[1], randn(5, 2, 128), bad)),
        "copy": lambda: (copy, (paged()[1], bad, bad.flip(0))),
        "expand": lambda: (expand, (randn(6400, 160), bad, randn(512, 128))),
    }
    fn, args = calls[case]()
    compiled = fused(fn)[0]
    if fn in (attend, latent, select):
        *rest, table, lens = args
        compiled(*rest, table, lens.new_tensor([(1 << 31) - 1, -(1 << 31), 2049]))
        torch.cuda.synchronize()
        table[0, 5], table[1, 0], table[2, 1] = (1 << 31) - 1, -401, 400
    print("reached", flush=True)
    compiled(*args)
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    "case", ["decode", "prefill", "latent", "prefixes", "indexer", "write", "copy", "expand"]
)
def test_stray_index_asserts_and_touches_no_other_memory(case):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    root = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": root}
    command = [sanitizer, "--kernel-name", "kns=paged_", sys.executable, __file__, case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert "reached" in said and "ERROR SUMMARY" in said, said[-3000:]
    assert "compile_paged: index out of bounds" in said, said[-3000:]
    assert "========= Invalid" not in said, said[:3000]
    assert done.returncode != 0


if __name__ == "__main__":
    with torch.no_grad():
        stray(sys.argv[1])
