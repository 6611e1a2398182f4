#!/usr/bin/env python3
"""Time each spelling of the corpus, fused and under Inductor, at a server's batch and context.

    python sweep.py [FOLDER_OR_FILE ...] [--device cpu] [--part 0/4 --lock FILE]

A case keeps its own heads and formats. Its `inputs` are enlarged by the names that the corpus
gives to sizes, and a case that names them otherwise is skipped. The exit status is 1 if any fused
case is wrong or slower.
"""

from __future__ import annotations

import argparse
import ast
import copy
import fcntl
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import run
import torch

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
checks = runpy.run_path(str(CORPUS / "run.py"))
NOISE = 1.05  # Inductor must be this much faster for a case to count as a loss

# The powers of the two factors, for requests and for context, by which each size grows. The numbers
# are those that the corpus uses for the size of a cache, and for nothing else.
GROWTH: dict[object, tuple[int, int]] = {
    **dict.fromkeys(["batch", "requests"], (1, 0)),
    **dict.fromkeys(["pages", "width", "capacity", "length", "keys", "start", "end", 72], (0, 1)),
    **dict.fromkeys(["pool", "POOL", "blocks", 41, 176, 700], (1, 1)),
}
LENGTHS = ("lens", "seq_lens", "positions")


class Enlarge(ast.NodeTransformer):
    def __init__(self, requests: int, context: int, writes: bool) -> None:
        self.requests, self.context = requests, context
        self.growth = GROWTH | {"tokens": (1, 1), "chunk": (0, 1)} if writes else GROWTH

    def _factor(self, size: object) -> int:
        more, longer = self.growth.get(size, (0, 0))
        return self.requests**more * self.context**longer

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node if ast.unparse(node.slice) == "size" else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        is_size = type(node.value) is int
        return ast.Constant(node.value * self._factor(node.value)) if is_size else node

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        target, value = node.targets[0], node.value
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        values = value.elts if isinstance(value, ast.Tuple) else [value] * len(names)
        lines = []
        for name, given in zip(map(ast.unparse, names), values, strict=False):
            reads = {n.id for n in ast.walk(given) if isinstance(n, ast.Name)}
            if reads - {"size"} or getattr(given, "value", None) in GROWTH:
                continue
            if name in LENGTHS:
                lines += [f"{name} = [n * {self.context} for n in {name}] * {self.requests}"]
            elif name in self.growth:
                lines += [f"{name} *= {self._factor(name)}"]
        return [self.generic_visit(node), *ast.parse("\n".join(lines)).body]


def enlarged(
    path: Path, requests: int, context: int, device: str, dtype: torch.dtype
) -> tuple[Any, ...]:
    tree = ast.parse(path.read_text())
    enlarge = Enlarge(requests, context, writes="write" in str(path.relative_to(path.parents[1])))
    namespace: dict[str, Any] = {"__name__": f"case_{path.stem}"}
    exec(compile(ast.fix_missing_locations(enlarge.visit(tree)), path, "exec"), namespace)
    torch.manual_seed(0)
    return namespace["inputs"](2, torch.device(device), dtype)


def factors(path: Path, case: Any, requests: int, context: int) -> tuple[int, int] | None:
    """Tried in miniature on the CPU, where a bad index ends nothing."""

    def elements(more: int, longer: int) -> int:
        args = enlarged(path, more, longer, "cpu", torch.float32)
        case.fn(*args)
        return sum(x.numel() for x in checks["tensors"](args))

    is_loop = "loop" in path.stem  # which is unrolled, so more requests only take longer to build
    for more in (1,) if is_loop else (requests, 1):
        try:
            if elements(min(more, 3), 8) > 3 * elements(1, 1):
                return more, context
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
    return None


def seconds(step: Callable[[], Any], device: str) -> float:
    """A CUDA graph's time, unless the step waits for the GPU and so cannot be captured."""
    if device == "cpu":
        return run.cpu_seconds(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
        waits = False
    except RuntimeError:
        waits = True
    torch.cuda.set_sync_debug_mode("default")
    if waits:
        return run.cpu_seconds(lambda: (step(), torch.cuda.synchronize()))
    return run.gpu_seconds(step)


def race(path: Path, cli: argparse.Namespace) -> tuple[str, str]:
    case = checks["load"](path)
    scale = case.EXPECT and factors(path, case, cli.requests, cli.context)
    if not scale:
        return "skipped", "its sizes cannot be enlarged" if case.EXPECT else "it need not fuse"
    torch.compiler.reset()
    dtype = getattr(torch, cli.dtype)
    args = enlarged(path, *scale, cli.device, dtype)
    build = partial(torch.compile, case.fn, fullgraph=getattr(case, "FULLGRAPH", False))
    ours = partial(build(backend="paged", options={"target": cli.target}), *args)
    copies = copy.deepcopy(args)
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
    with open(cli.lock, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fused, plain = (seconds(step, cli.device) * 1e6 for step in (ours, theirs))
    label = "SLOWER" if fused > NOISE * plain else "ok"
    return label, f"{fused:8.0f} us, Inductor {plain:8.0f} us, {plain / fused:6.2f}x"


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
    parser.add_argument("--lock", default=os.devnull, help="a file that parts hold while timing")
    cli = parser.parse_args()
    cli.requests = cli.requests or (2 if cli.device == "cpu" else 12)
    files = [f for p in cli.paths for f in ([p] if p.is_file() else sorted(p.rglob("*.py")))]
    first, stride = map(int, cli.part.split("/"))
    passed = True
    for path in [f.resolve() for f in files if f.name != "run.py"][first::stride]:
        try:
            label, detail = race(path, cli)
        except Exception as error:
            label = "WRONG" if isinstance(error, AssertionError) else "CRASH"
            detail = " ".join(str(error).split())
        passed &= not label.isupper()
        print(f"{label:8}{f'{path.parent.name}/{path.stem}':52}{detail[:120]}", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
