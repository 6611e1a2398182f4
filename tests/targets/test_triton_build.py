"""Every Triton skeleton compiles for NVIDIA and AMD GPUs, and fits their shared memory.

No GPU is needed. Each runs this file in a process of its own, where Triton is not interpreted.
`python tests/test_triton_build.py H100 --all` compiles every case of test_triton.py.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import test_triton

from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import const
from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import hardware, plans

CASES = test_triton.CASES | test_triton.GPU_CASES
CASES["top-k"] = lambda: test_triton.indexer(20, 50, keys=700, rows=4)
CHOSEN = ("bfloat16", "fnuz", "tall, by request", "packed latent", "top-k", "deep expansion")
CHOSEN += ("fp8 write", "fnuz write", "staged copies")
SKELETONS = {"attention", "merge", "indexer", "topk", "expand", "scatter", "check"}


def fixed(e, sizes):
    return const(sizes[e.attr[0]]) if e.op == "size" else None


def kernels(gpu, name):
    call, step, *_ = CASES[name]()
    step = spec.map_expressions(step, S.transform(lambda e: fixed(e, call.sizes)))  # one variant
    plan = plans.Variants(target.planner(step), gpu, None).plan(plans.Call(call.sizes, 1 << 28))
    for binary, *_ in plan.launches:
        code = binary.compiled.asm["ptx" if gpu.backend == "cuda" else "amdgcn"]
        yield {
            "case": name,
            "skeleton": binary.source.name.removeprefix("paged_"),
            "shared": binary.shared,
            "tensor cores": any(word in code for word in ("mma.sync", "wgmma", "v_mfma")),
        }


@pytest.mark.parametrize("gpu", ["H100", "MI300", "MI355"], ids=["sm_90", "gfx942", "gfx950"])
def test_every_skeleton_compiles(gpu):
    root = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": root}
    done = subprocess.run(
        [sys.executable, __file__, gpu], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["skeleton"] for kernel in built} == SKELETONS
    for kernel in built:
        assert kernel["shared"] <= getattr(hardware, gpu).shared, kernel
        multiplies = kernel["skeleton"] in ("attention", "indexer", "expand")
        assert kernel["tensor cores"] == multiplies, kernel


if __name__ == "__main__":
    for name in CASES if "--all" in sys.argv else sys.argv[2:] or CHOSEN:
        for kernel in kernels(getattr(hardware, sys.argv[1]), name):
            print(json.dumps(kernel), flush=True)
