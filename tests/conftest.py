import os

import pytest
import torch
from torch._logging._internal import trace_log

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # there is a worker for every core already
trace_log.propagate = True  # or else pytest gives it a handler, and torch renders every trace


@pytest.fixture
def no_inductor(monkeypatch):
    """What is not fused runs op by op, which spares a test most of its time."""
    monkeypatch.setattr("compile_paged.handover._compiled", lambda *args: None)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def loads_stay_inside(monkeypatch):
    """`reference` clamps an address at which a kernel would read other memory."""
    from compile_paged.lowering.reference.grid import Grid, memory

    def checked(grid, e, dtype, load=Grid._load):
        source, offset = e.args[0], grid(e.args[1])
        for tensor, chosen in grid._options(source):
            outside = (offset < 0) | (offset >= len(memory(tensor, dtype)))
            used = grid.used if chosen is None else grid.used & chosen
            assert not outside.any() or not (outside & used).any(), f"a load outside {source}"
        return load(grid, e, dtype)

    monkeypatch.setattr(Grid, "_load", checked)


@pytest.fixture
def must_fuse(monkeypatch):
    """Fails a test in which no fused op ran, since Inductor alone gives right results too."""
    from compile_paged import ops

    run, calls = ops._run, []
    monkeypatch.setattr(ops, "_run", lambda *args: calls.append(None) or run(*args))
    yield
    assert calls, "no fused op ran"
