"""Every Triton skeleton compiles for NVIDIA and AMD GPUs, and fits their shared memory.

No GPU is needed. Each runs this file in a process of its own, where Triton is not interpreted.
`python tests/targets/test_triton_build.py H100 --all` compiles every case of test_triton.py.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import test_triton
from triton.runtime.build import compile_module_from_src

from compile_paged.ir import scalar as S
from compile_paged.ir import spec
from compile_paged.ir.expr import const
from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import disk, hardware, plans

CASES = test_triton.CASES | test_triton.GPU_CASES
CASES["top-k"] = lambda: test_triton.indexer(20, 50, keys=700, rows=4)
CHOSEN = ("bfloat16", "fnuz", "tall, by request", "packed latent", "top-k", "deep expansion")
CHOSEN += ("fp8 write", "fnuz write", "staged copies", "nibbles")
SKELETONS = {"attention", "merge", "indexer", "topk", "expand", "scatter", "check"}
ADA = hardware.Hardware("cuda", 89, 32, processors=128, shared=99 << 10)


def fixed(e, sizes):
    return const(sizes[e.attr[0]]) if e.op == "size" else None


def binaries(gpu, name):
    call, step, *_ = CASES[name]()
    step = spec.map_expressions(step, S.transform(lambda e: fixed(e, call.sizes)))  # one variant
    plan = plans.Variants(target.planner(step), gpu, None).plan(plans.Call(call.sizes, 1 << 28))
    return [binary for binary, *_ in plan.launches]


def kernels(gpu, name):
    for binary in binaries(gpu, name):
        code = binary.compiled.asm["ptx" if gpu.backend == "cuda" else "amdgcn"]
        yield {
            "case": name,
            "skeleton": binary.source.name.removeprefix("paged_"),
            "shared": binary.shared,
            "tensor cores": any(word in code for word in ("mma.sync", "wgmma", "v_mfma")),
        }


def damaged_cache():
    """Builds a write for sm_89, and again after each way of cutting its stored files short."""
    (first,) = binaries(ADA, "fp8 write")
    assert "e4m3x2.f32" in first.compiled.asm["ptx"], "FP8 is rounded once, from float32"
    assert "e4m3x2.f16x2" not in first.compiled.asm["ptx"]
    for pattern, part in (("*.cubin", 0), ("*.cubin", 0.9), ("paged*.json", 0.5), ("__grp*", 0)):
        files = list(Path(os.environ["TRITON_CACHE_DIR"]).rglob(pattern))
        assert files
        for file in files:
            os.truncate(file, int(file.stat().st_size * part))
        (again,) = binaries(ADA, "fp8 write")
        assert len(again.compiled.kernel) == len(first.compiled.kernel)


def damaged_launcher():
    code = """#include <Python.h>
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
    PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }"""
    disk.check_launchers()
    file = Path(compile_module_from_src(code, "launcher").__file__)
    whole = file.read_bytes()
    file.unlink()  # it is mapped
    file.write_bytes(whole[: len(whole) // 2])
    compile_module_from_src(code, "launcher")
    assert file.stat().st_size == len(whole)


def compiling(*arguments, **variables):
    root = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": root} | variables
    done = subprocess.run(
        [sys.executable, __file__, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_ada_rounds_fp8_once_and_stored_kernels_that_are_cut_short_are_rebuilt(tmp_path):
    compiling("--damage", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("gpu", ["H100", "MI300", "MI355"], ids=["sm_90", "gfx942", "gfx950"])
def test_every_skeleton_compiles(gpu):
    built = [json.loads(line) for line in compiling(gpu).splitlines()]
    assert {kernel["skeleton"] for kernel in built} == SKELETONS
    for kernel in built:
        assert kernel["shared"] <= getattr(hardware, gpu).shared, kernel
        multiplies = kernel["skeleton"] in ("attention", "indexer", "expand")
        assert kernel["tensor cores"] == multiplies, kernel


if __name__ == "__main__" and "--damage" in sys.argv:
    damaged_cache()
    damaged_launcher()
elif __name__ == "__main__":
    for name in CASES if "--all" in sys.argv else sys.argv[2:] or CHOSEN:
        for kernel in kernels(getattr(hardware, sys.argv[1]), name):
            print(json.dumps(kernel), flush=True)
