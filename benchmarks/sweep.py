#!/usr/bin/env python3
"""Time the Triton kernels of a workload under changes to the tuning rules' choices.

    python sweep.py decode prefill --try "attention keys=64,128 stages=2,3"

Each --try names a rule of lowering/triton/tuning.py and the values to try for fields of its
configuration, in every combination. `decode,prefill: attention ...` limits one to some workloads.
Variants are compiled in parallel, checked against eager, and then timed one at a time.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import run
import torch
from workloads import NEIGHBOURS, WORKLOADS

from compile_paged import backend, ops, options
from compile_paged.ir import codec, spec
from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import launch, tuning
from compile_paged.lowering.triton.hardware import hardware_of

Variant = tuple[str, dict[str, Any]]
GPU = torch.device("cuda", 0)


def variants(name: str, trials: list[str]) -> Iterator[Variant]:
    yield "attention", {}
    for trial in trials:
        names, _, change = trial.rpartition(":")
        if names and name not in names.split(","):
            continue
        rule, *fields = change.split()
        choices = {k: ast.literal_eval(f"[{v}]") for k, v in (f.split("=") for f in fields)}
        for values in itertools.product(*choices.values()):
            yield rule, dict(zip(choices, values, strict=True))


@contextmanager
def changed(variant: Variant) -> Iterator[None]:
    name, changes = variant
    rule = getattr(tuning, name)

    def changed_rule(*args: Any) -> Any:
        chosen = rule(*args)
        if dataclasses.is_dataclass(chosen):
            return dataclasses.replace(chosen, **changes)
        return [dataclasses.replace(next(chosen), **changes)] if changes else chosen

    with mock.patch.object(tuning, name, changed_rule):
        yield


def build(text: str, sizes: tuple[int, ...], variant: Variant) -> str:
    """Fill Triton's cache, and describe the kernels as registers, spills and shared KiB."""
    program = codec.decode(text)
    plan = launch.Plan(launch.Variants(hardware_of(GPU), "load"), sizes, program.workspace)
    with changed(variant):
        target.planner(program.steps[0])(plan)
    notes = []
    for binary, programs, _ in plan.launches:
        kernel = binary.compiled
        kernel[1, 1, 1]  # loads it, which counts its registers
        notes.append(f"{programs}x r{kernel.n_regs}+{kernel.n_spills} {binary.shared >> 10}K")
    return ", ".join(notes)


def op_by_op(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Our backend without Inductor, which would take most of a sweep's time."""
    return backend.build(graph, inputs, options.Options(strict=True), optimise=False)[0]


def forget_kernels() -> None:
    ops._kernel.cache_clear()
    ops._kernels.cache_clear()


class Swappable:
    """A compiled workload whose kernels can be built again, under other rules."""

    def __init__(self, name: str, dynamic: bool) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device(GPU):
            self.work = work = (WORKLOADS | NEIGHBOURS)[name](1)
        self.fresh = [tensor.clone() for tensor in work.written]
        self.expected = run.outcome(partial(work.fn, *work.args), work, self.fresh)
        torch.cuda.empty_cache()
        compiled = torch.compile(work.fn, backend=op_by_op, dynamic=dynamic)
        self.step = partial(compiled, *work.args)
        self.calls: dict[spec.Step, tuple[int, ...]] = {}
        forget_kernels()
        with mock.patch.object(target, "build", self._recorder):
            self.step()

    def _recorder(self, step: spec.Step, device: torch.device, workspace: int) -> Any:
        return lambda buffers, sizes: self.calls.update({step: tuple(sizes)})

    def measure(self, variant: Variant) -> str:
        forget_kernels()
        with changed(variant):
            actual = run.outcome(self.step, self.work, self.fresh)
        worst = max(run.error(*pair) for pair in zip(self.expected, actual, strict=True))
        return f"{run.gpu_seconds(self.step) * 1e6:7.1f} us  error {worst:.3f}"

    def profile(self) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            self.step()
            torch.cuda.synchronize()
        events = [e for e in trace.events() if e.device_time]
        return ", ".join(f"{e.name[:24]} {e.device_time:.0f}" for e in events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--try", dest="trials", action="append", default=[])
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time")
    parser.add_argument("--workers", type=int, default=max(len(os.sched_getaffinity(0)) - 2, 1))
    cli = parser.parse_args()
    jobs = []
    with ProcessPoolExecutor(cli.workers, multiprocessing.get_context("spawn")) as pool:
        for _ in range(cli.workers):  # start them while the first workload is traced
            pool.submit(hardware_of, GPU)
        for name in cli.names:
            loaded = Swappable(name, cli.dynamic)
            calls = [(codec.encode(spec.Program((s,))), n) for s, n in loaded.calls.items()]
            for variant in variants(name, cli.trials):
                builds = [pool.submit(build, *call, variant) for call in calls]
                jobs.append((name, loaded, variant, builds))
        for name, loaded, variant, builds in jobs:
            label = " ".join(f"{k}={v}" for k, v in variant[1].items())
            try:
                notes = "; ".join(future.result() for future in builds)
            except Exception as failure:
                print(f"{name:16}{label}: {str(failure)[-160:]}", flush=True)
                continue
            print(f"{name:16}{loaded.measure(variant)}  {label}  [{notes}]", flush=True)
            if cli.profile and not label:
                print(f"{'':16}{loaded.profile()}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
