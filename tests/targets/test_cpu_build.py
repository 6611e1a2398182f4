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
from compile_paged.lowering import cpu, store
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


def test_a_failed_build_shows_the_start_of_the_compilers_message():
    with pytest.raises(RuntimeError, match="out of cheese") as failure:
        toolchain.library("#error out of cheese\n" * 500)
    assert len(str(failure.value)) < 1000


def test_a_failed_link_or_load_names_the_symbol():
    user = 'extern "C" __attribute__((visibility("default"))) int f() { return absent(); }'
    for visibility in ("hidden", "default"):
        with pytest.raises((RuntimeError, OSError), match="absent"):
            toolchain.library(f'__attribute__((visibility("{visibility}"))) int absent();{user}')


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(b"ker"),
    "altered": lambda path: path.write_bytes(b"kennel"),
    "deleted": lambda path: path.unlink(),
    "no digest": lambda path: path.with_suffix(".sha256").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    builds = []

    def get():
        return store.built("key", ".bin", lambda path: builds.append(path.write_bytes(b"kernel")))

    damage(get())
    assert get().read_bytes() == get().read_bytes() == b"kernel"
    assert len(builds) == 2


def test_an_interrupted_build_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def interrupted(path):
        path.write_bytes(b"ker")
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        store.built("key", ".bin", interrupted)
    assert store.built("key", ".bin", lambda p: p.write_bytes(b"kernel")).read_bytes() == b"kernel"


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
