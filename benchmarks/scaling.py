#!/usr/bin/env python3
"""Show on CPU that a step's time and memory follow its live tokens, not the pool or the table.

Each step runs with the same live tokens over a small pool and table, over 16 times the pool, and
over 16 times the table width. Memory is how far resident memory rises during one step, which
counts what kernels allocate for themselves (Linux with glibc). Eager's rise shows the scale.
"""

from __future__ import annotations

import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import compile_paged  # noqa: F401  (registers the backend when it is not installed)

LENGTHS, PAGE, WIDTH = (4096, 2900, 1531, 700), 16, 256
GROWTH, ROUNDS = 16, 41
MAX_SLOWDOWN = 1.5
MAX_SHARE = 0.1  # of the live tokens' bytes, for the rise in memory


def decode(cache: Tensor, table: Tensor, lens: Tensor, new: Tensor, q: Tensor) -> Tensor:
    """Write one token of each request, then attend."""
    last = lens - 1
    page = table.gather(1, last[:, None] // PAGE)[:, 0]
    for side in range(2):
        cache[side][page, last % PAGE] = new[side]
    k, v = (cache[side][table].flatten(1, 2) for side in range(2))
    scores = torch.einsum("bhgd,bnhd->bhgn", q, k) * q.shape[-1] ** -0.5
    live = torch.arange(k.shape[1]) < lens[:, None, None, None]
    return torch.einsum("bhgn,bnhd->bhgd", scores.masked_fill(~live, -torch.inf).softmax(-1), v)


def indexer(cache: Tensor, table: Tensor, lens: Tensor, weights: Tensor, q: Tensor) -> Tensor:
    k = cache[0][table].flatten(1, 2).flatten(2)
    logits = ((q @ k.mT).relu() * weights[..., None]).sum(1)
    live = torch.arange(k.shape[1]) < lens[:, None]
    return logits.masked_fill(~live, -torch.inf).topk(512).values


# The step, a token's shape in the cache, how many such it reads, and its other arguments' shapes.
STEPS = {
    "decode": (decode, (4, 64), 2, [(2, len(LENGTHS), 4, 64), (len(LENGTHS), 4, 4, 64)]),
    "indexer": (indexer, (1, 128), 1, [(len(LENGTHS), 32), (len(LENGTHS), 32, 128)]),
}


def arguments(name: str, pool: int, width: int) -> list[Tensor]:
    _, token, sides, others = STEPS[name]
    lens = torch.tensor(LENGTHS)
    used = torch.arange(WIDTH * width) * PAGE < lens[:, None]
    pages = int(used.sum())
    table = torch.zeros(used.shape, dtype=torch.int64)
    table[used] = torch.randperm(pages * pool)[:pages]
    cache = torch.rand(sides, pages * pool, PAGE, *token)
    return [cache, table, lens, *map(torch.randn, others)]


def memory_rise(step: Callable[[], Tensor]) -> int:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse pages that are already resident
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = peak()
    step()
    return peak() - before


def measure(name: str) -> bool:
    fn, token, sides, _ = STEPS[name]
    shapes = {"base": (1, 1), f"{GROWTH}x pool": (GROWTH, 1), f"{GROWTH}x width": (1, GROWTH)}
    compiled = torch.compile(fn, backend="paged", dynamic=False, options={"strict": True})
    inputs = {label: arguments(name, *shape) for label, shape in shapes.items()}
    for args in inputs.values():
        torch.testing.assert_close(compiled(*args), fn(*args), atol=1e-3, rtol=1e-3)

    times: dict[str, list[float]] = {label: [] for label in inputs}
    for _ in range(ROUNDS):  # in turns, so that a busy spell falls on all alike
        for label, args in inputs.items():
            start = time.perf_counter()
            compiled(*args)
            times[label].append(time.perf_counter() - start)

    live_bytes, held = sum(LENGTHS) * sides * token[0] * token[1] * 4, True
    for label, args in inputs.items():
        seconds = statistics.median(times[label])
        ratio = seconds / statistics.median(times["base"])
        ours, eager = (memory_rise(partial(f, *args)) for f in (compiled, fn))
        ok = ratio < MAX_SLOWDOWN and ours < MAX_SHARE * live_bytes
        held &= ok
        mib = "".join(f"{size / 2**20:11.2f}" for size in (live_bytes, ours, eager))
        print(
            f"{name:9}{label:10}{seconds * 1e6:9.0f}{ratio:9.2f}{mib}  {'ok' if ok else 'FAILED'}"
        )
    return held


def main() -> int:
    torch.manual_seed(0)
    print(f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{'':19}{'µs':>9}{'x base':>9}{'live MiB':>11}{'our MiB':>11}{'eager MiB':>11}")
    with torch.no_grad():
        results = [measure(name) for name in STEPS]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
