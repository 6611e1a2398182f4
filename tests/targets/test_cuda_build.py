"""Every kind of `cuda` kernel builds, and its main loops are as the headers mean them. No GPU."""

import contextlib
import functools
import re
import subprocess

import pytest
import torch
from cuda_cases import CASES

from compile_paged import compiler, lowering
from compile_paged.lowering import cuda
from compile_paged.lowering.cuda import toolchain
from compile_paged.options import parse

pytest.importorskip("cuda.bindings")
triton = pytest.importorskip("triton")


def only_step(name):
    """The case is traced, and not run."""
    fn, args = CASES[name]()
    matches = []

    def backend(gm, inputs):
        matches.extend(compiler.rewrite(gm, inputs, parse(None, {})).report.matches)
        raise NotImplementedError

    with torch.no_grad(), contextlib.suppress(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(fn, backend=backend)(*args)
    ((step,),) = (match.program.steps for match in matches)
    return step


def main_loops(cubin, kernel):
    """The instructions of each innermost loop that multiplies."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-fun", kernel, cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?);", listing)
    jumps = ((re.search(r"BRA .*?0x(\w+)", text), end) for end, text in enumerate(code))
    spans = [range(int(jump[1], 16) // 16, end) for jump, end in jumps if jump]
    bodies = {span: " ".join(code[i] for i in span) for span in spans}
    loops = [s for s, body in bodies.items() if "GMMA" in body and "USETMAXREG" not in body]
    loops = [s for s in loops if "EXIT" not in bodies[s]]
    return [bodies[s] for s in loops if not any(t != s and {*t} <= {*s} for t in loops)]


@pytest.mark.parametrize("name", CASES)
def test_main_loops_neither_spill_nor_wait(name, tmp_path):
    source = cuda.generate(only_step(name))
    binary, log = toolchain.compile(source.text)
    assert "warning" not in log and "Potential Performance Loss" not in log, log
    (cubin := tmp_path / "kernels.cubin").write_bytes(binary)
    loops = main_loops(cubin, source.kernel)
    assert len(loops) >= 1 + (source.kernel == "paged_latent")
    for body in loops:
        assert not re.search(r"\b(LDL|STL)", body)
        assert body.count("R2UR") < body.count("GMMA")  # descriptors stay in uniform registers


def test_without_nvrtc_it_warns_once_and_gives_way(monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so: no such file")

    monkeypatch.setattr(toolchain, "version", missing)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, "_without_nvrtc", functools.cache(cuda._without_nvrtc.__wrapped__))
    with pytest.warns(UserWarning, match="NVRTC did not load") as warned:
        assert [lowering.resolve("auto", torch.device("cuda")) for _ in "12"] == ["triton"] * 2
    assert len(warned) == 1
