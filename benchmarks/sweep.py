#!/usr/bin/env python3
"""Time each spelling of the corpus, fused and under Inductor, at a server's batch and context.

    python sweep.py [FOLDER_OR_FILE ...] [--device cpu] [--part 0/4 --lock FILE]

A case keeps its own heads and formats; enlarge.py says what grows. The exit status is 1 if any
fused case is wrong or slower.
"""

from __future__ import annotations

import argparse
import copy
import fcntl
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import run
import torch
from enlarge import Case, Scale
from torch.nn.attention import SDPBackend, sdpa_kernel

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
checks = runpy.run_path(str(CORPUS / "run.py"))
NOISE = 1.05  # Inductor must be this much faster for a case to count as a loss

T = TypeVar("T")
Step = Callable[[], Any]
Outcome = tuple[str, str]


def waits(step: Step) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def race(steps: tuple[Step, Step], device: str, scale: Scale) -> Outcome:
    """CUDA graphs' times, unless either step waits for the GPU and so cannot be captured."""

    def synchronised(step: Step) -> float:
        return run.cpu_seconds(lambda: (step(), torch.cuda.synchronize()))

    on_gpu = device != "cpu" and (synchronised if any(map(waits, steps)) else run.gpu_seconds)
    fused, plain = ((on_gpu or run.cpu_seconds)(step) * 1e6 for step in steps)
    times = f"{fused:8.1f} us, Inductor {plain:8.1f} us, {plain / fused:6.2f}x"
    label = "SLOWER" if fused > NOISE * plain else "ok"
    return label, f"{times} at {scale.requests} x requests, {scale.context} x context"


def prepare(path: Path, cli: argparse.Namespace) -> Outcome | Callable[[], Outcome]:
    """A race that is ready to run, with our result checked."""
    case = checks["load"](path)
    source = Case(path, attends=bool({"attention", "indexer"} & case.EXPECT.keys()))
    if not (fit := source.fit(Scale(cli.requests, cli.context))):
        return "skipped", "its sizes cannot be enlarged"
    vars(case).update(source.load(*fit))
    torch.manual_seed(0)
    dtype = getattr(torch, cli.dtype)
    args = case.inputs(2, torch.device(cli.device), dtype)
    build = partial(torch.compile, case.fn, fullgraph=getattr(case, "FULLGRAPH", False))
    ours = partial(build(backend="paged", options={"target": cli.target}), *args)
    copies = copy.deepcopy(args)
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN leaves a row with no key unspecified
        tolerance, expected = checks["TOLERANCE"][dtype], case.fn(*copies)
    if hasattr(case, "compare"):
        case.compare(expected, ours(), copies, args, tolerance)
    else:
        checks["assert_same"]((expected, copies), (ours(), args), tolerance)
    theirs = partial(build(backend="inductor"), *copies)
    try:
        theirs()
    except Exception as error:
        return "skipped", f"Inductor fails: {' '.join(str(error).split())}"
    for step in (ours, theirs) * 2:  # a case that advances its own lengths is compiled again
        step()
    return partial(race, (ours, theirs), cli.device, fit[0])


def attempt(work: Callable[..., T], *args: Any) -> T | Outcome:
    try:
        return work(*args)
    except Exception as error:
        label = "WRONG" if isinstance(error, AssertionError) else "CRASH"
        return label, " ".join(str(error).split())


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[CORPUS])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--target", default="auto", help="the backend's option")
    parser.add_argument("--requests", type=int, help="factor; 12 on a GPU and 2 on a CPU")
    parser.add_argument("--context", type=int, default=36, help="factor; 36 gives 4,032 tokens")
    parser.add_argument("--part", default="0/1", help="I/N takes every Nth case from the Ith")
    parser.add_argument("--lock", help="a file by which parts take turns to time")
    cli = parser.parse_args()
    cli.requests = cli.requests or (2 if cli.device == "cpu" else 12)
    files = [f for p in cli.paths for f in ([p] if p.is_file() else sorted(p.rglob("*.py")))]
    first, stride = map(int, cli.part.split("/"))
    fusing = [f.resolve() for f in files if f.name != "run.py" and checks["load"](f).EXPECT]
    tally: Counter[str] = Counter()
    races: Iterable[Any] = ((path, attempt(prepare, path, cli)) for path in fusing[first::stride])
    if cli.lock:  # no part is timed while another works
        lock = os.open(cli.lock, os.O_CREAT)
        fcntl.flock(lock, fcntl.LOCK_SH)
        races = list(races)
        fcntl.flock(lock, fcntl.LOCK_EX)
    for path, ready in races:
        label, detail = attempt(ready) if callable(ready) else ready
        tally[label] += 1
        print(f"{label:8}{f'{path.parent.name}/{path.stem}':52}{detail[:120]}", flush=True)
    print(f"{tally.total()} cases:", ", ".join(f"{n} {label}" for label, n in tally.most_common()))
    return int(any(label.isupper() for label in tally))


if __name__ == "__main__":
    sys.exit(main())
