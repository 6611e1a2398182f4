#!/usr/bin/env python3
"""Time the Triton kernels of a workload under changes to the tuning rules' choices.

    python tune.py decode prefill --try "attention keys=64,128 stages=2,3"

Each --try names a rule of lowering/triton/tuning.py and the values to try for fields of its
configuration, in every combination. `decode,prefill: attention ...` limits one to some workloads.
Variants are compiled in parallel, checked against eager, and then timed one at a time.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import itertools
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import run
import torch
from workloads import NEIGHBOURS

from compile_paged import building, ops, options
from compile_paged.ir import spec
from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import launch, plans, tuning
from compile_paged.lowering.triton.hardware import hardware_of

Variant = tuple[str, dict[str, Any]]
GPU = torch.device("cuda", 0)
_rules = threading.Lock()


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

    def changed_rule(rule: Any, *args: Any) -> Any:
        chosen = rule(*args)
        if isinstance(chosen, tuple):
            return tuple(dataclasses.replace(one, **changes) for one in chosen)
        if dataclasses.is_dataclass(chosen):
            return dataclasses.replace(chosen, **changes)
        return [dataclasses.replace(next(chosen), **changes)] if changes else chosen

    with _rules, mock.patch.object(tuning, name, partial(changed_rule, getattr(tuning, name))):
        yield


def build(step: spec.Step, call: plans.Call, variant: Variant) -> tuple[plans.Variants, str]:
    """The kernels, and a note of their programs, registers, spills and shared KiB."""

    def planner(plan: plans.Plan) -> None:
        with changed(variant):
            target.planner(step)(plan)

    kernels = plans.Variants(planner, hardware_of(GPU), GPU)
    notes = (
        f"{programs}x r{binary.compiled.n_regs}+{binary.compiled.n_spills} {binary.shared >> 10}K"
        for binary, programs, _ in kernels.plan(call).launches
    )
    return kernels, ", ".join(notes)


def op_by_op(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Our backend without Inductor, which would take most of a sweep's time."""
    return building.build(graph, inputs, options.Options(target="triton"), optimise=False)[0]


def forget_kernels() -> None:
    ops._kernel.cache_clear()
    ops._kernels.cache_clear()


class Swappable:
    """A compiled workload whose kernels can be built again, under other rules."""

    def __init__(self, name: str, dynamic: bool) -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device(GPU):
            self.work = work = (run.ROWS | NEIGHBOURS)[name](1)
        self.fresh = [tensor.clone() for tensor in work.written]
        self.expected = run.outcome(work.oracle or partial(work.fn, *work.args), work, self.fresh)
        torch.cuda.empty_cache()
        compiled = torch.compile(work.fn, backend=op_by_op, dynamic=dynamic)
        self.step = partial(compiled, *work.args)
        self.calls: dict[spec.Step, plans.Call] = {}
        forget_kernels()
        with mock.patch.object(target, "build", self._recorder):
            self.step()

    def _recorder(self, step: spec.Step, device: torch.device, workspace: int) -> Any:
        def record(buffers: list[torch.Tensor], sizes: tuple[int, ...]) -> None:
            self.calls[step] = plans.Call(sizes, workspace)
            for output in getattr(step, "outputs", ()):  # which may be another step's indices
                buffers[output.buffer.attr].zero_()

        return record

    def measure(self, kernels: dict[spec.Step, plans.Variants]) -> str:
        def built(step: spec.Step, device: torch.device, workspace: int) -> Any:
            return launch.kernel(kernels[step], workspace, float32=False)

        forget_kernels()
        with mock.patch.object(target, "build", built):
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
    parser.add_argument("names", nargs="*", default=list(run.ROWS))
    parser.add_argument("--try", dest="trials", action="append", default=[])
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time")
    cli = parser.parse_args()
    jobs = []
    for name in cli.names:
        loaded = Swappable(name, cli.dynamic)
        jobs += [(name, loaded, variant) for variant in variants(name, cli.trials)]
    with ThreadPoolExecutor() as pool:
        builds = [
            {step: pool.submit(build, step, call, variant) for step, call in loaded.calls.items()}
            for _, loaded, variant in jobs
        ]
    for (name, loaded, variant), futures in zip(jobs, builds, strict=True):
        label = " ".join(f"{k}={v}" for k, v in variant[1].items())
        if failure := next(filter(None, (f.exception() for f in futures.values())), None):
            print(f"{name:16}{label}: {''.join(traceback.format_exception(failure))[-400:]}")
            continue
        result = loaded.measure({step: f.result()[0] for step, f in futures.items()})
        notes = "; ".join(f.result()[1] for f in futures.values())
        print(f"{name:16}{result}  {label}  [{notes}]", flush=True)
        if cli.profile:
            print(f"{'':16}{loaded.profile()}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
