"""Building C++ kernels: the cache, a missing compiler, and other vector widths."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_cpu import ATTENTION, CPU, Call, attention, fixed, quantised_write, raw
from torch._inductor import config

from compile_paged import lowering
from compile_paged.ir import spec
from compile_paged.lowering import cpu
from compile_paged.lowering.cpu import toolchain

RACER = """
from concurrent.futures import ThreadPoolExecutor
from compile_paged.lowering.cpu import toolchain
source = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
print("ready", flush=True)
input()
with ThreadPoolExecutor(3) as pool:
    print(*pool.map(lambda _: toolchain.library(source).answer(), range(3)))
"""


def test_processes_and_threads_on_a_cold_cache_build_once(tmp_path):
    log, compiler = tmp_path / "builds", tmp_path / "logging-c++"
    real = toolchain.get_cpp_compiler()
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec "{real}" "$@"\n')
    compiler.chmod(0o755)
    env = {"CXX": str(compiler), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "a cold cache")}
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER], env=env, **pipes) for _ in range(2)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 2
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda racer: racer.communicate("\n")[0], racers))
    assert answers == ["42 42 42\n"] * 2
    assert log.read_text().count(" -o ") == 1


def test_without_a_compiler_the_reference_runs():
    with config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert "CXX" in cpu.unavailable(CPU)
        assert lowering.resolve("auto", CPU) == "reference"
    assert lowering.resolve("auto", CPU) == "cpu"


def test_a_failed_build_shows_the_compilers_message():
    with pytest.raises(RuntimeError, match="out of cheese"):
        toolchain.library("#error out of cheese\n")


def test_one_kernel_serves_several_threads():
    call, step, _ = attention([900, 5, 300])
    kernel = cpu.build(step, CPU, 0)

    def run(_):
        tensors = [t.clone() for t in call.tensors]
        kernel(tensors, tuple(call.sizes))
        return raw(tensors[step.outputs[0].buffer.attr])

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, range(12))
    assert all(torch.equal(first, other) for other in others)


def test_tensor_on_another_device_is_refused():
    call, step = quantised_write([1])
    with pytest.raises(RuntimeError, match="on meta"):
        call.run(step, tensors=[t.to("meta") for t in call.tensors])


def test_names_stay_out_of_the_source_and_unknown_dtypes_are_declined():
    def copy(dtype):
        call, i = Call(), fixed("*/ name", 4)
        source, target = torch.zeros(4, dtype=dtype), torch.zeros(4, dtype=dtype)
        return spec.Scatter((spec.Nest((i,), (call.store(target, [i], call.load(source, i)),)),))

    assert "name" not in cpu.source(copy(torch.float32), CPU)
    assert "complex64" in cpu.declines(copy(torch.complex64), CPU)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_without_avx(monkeypatch):
    """Four lanes and no fused multiply-add; aarch64 has the same lanes."""
    monkeypatch.setattr(toolchain, "NATIVE", ("-march=x86-64",))
    for name in ("bfloat16", "masked prefill"):
        call, step, _ = attention([0, 33, 200], **ATTENTION[name])
        call.check(step, 2e-5)
