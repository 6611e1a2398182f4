"""How long our passes take as a model gets deeper, and how many kernels its layers need.

python benchmarks/compile_time.py [--layers 32 320] [--dynamic]
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compile_paged import compiler, options
from compile_paged.passes import trace

PAGE, HEADS, KV_HEADS, DIM = 16, 8, 2, 32


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM)
        self.out = torch.nn.Linear(HEADS * DIM, HEADS * DIM)
        self.cache = torch.nn.Buffer(torch.zeros(2, 64, PAGE, KV_HEADS, DIM))

    def forward(self, x: torch.Tensor, table: torch.Tensor, lens: torch.Tensor) -> torch.Tensor:
        projected = self.qkv(F.rms_norm(x, x.shape[1:])).unflatten(1, (-1, DIM))
        q, *new = projected.split([HEADS, KV_HEADS, KV_HEADS], 1)
        block = table.gather(1, (lens[:, None] - 1) // PAGE)[:, 0]
        for cache, rows in zip(self.cache, new, strict=True):
            cache[block, (lens - 1) % PAGE] = rows
        k, v = (c[table].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, 2) for c in self.cache)
        scores = torch.einsum("bhd,bnhd->bhn", q, k) * DIM**-0.5
        scores = scores.masked_fill(torch.arange(k.shape[1]) >= lens[:, None, None], -torch.inf)
        return x + self.out(torch.einsum("bhn,bnhd->bhd", scores.softmax(-1), v).flatten(1))


def measure(depth: int, dynamic: bool) -> dict[str, float]:
    layers, found = torch.nn.ModuleList(Layer() for _ in range(depth)), {}
    retrace = trace.trace

    def model(x: torch.Tensor, *batch: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            x = layer(x, *batch)
        return x

    def timed_retrace(*args: Any) -> torch.fx.GraphModule:
        start = time.process_time()
        traced = retrace(*args)
        found["retrace s"] = time.process_time() - start
        return traced

    def backend(gm: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        found["Dynamo s"] = (start := time.process_time()) - began
        with mock.patch.object(trace, "trace", timed_retrace):
            done = compiler.rewrite(gm, inputs, options.parse(None, None))
        found["our passes s"] = time.process_time() - start - found["retrace s"]
        found["matches"] = len(done.report.matches)
        found["kernels"] = len({s for m in done.report.matches for s in m.program.steps})
        return gm.forward

    torch.compiler.reset()
    batch = torch.randn(3, HEADS * DIM), torch.randperm(64)[:15].view(3, 5).clone()
    began = time.process_time()
    with torch.no_grad():
        torch.compile(model, backend=backend, dynamic=dynamic)(*batch, torch.tensor([9, 70, 33]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--dynamic", action="store_true")
    cli = parser.parse_args()
    measure(1, cli.dynamic)  # imports and first-call costs
    for depth in cli.layers:
        figures = measure(depth, cli.dynamic)
        print(f"{depth} layers:", ", ".join(f"{x:.4g} {name}" for name, x in figures.items()))


if __name__ == "__main__":
    main()
