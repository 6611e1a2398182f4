"""A fault costs the kernel or the op that has it, and one short warning."""

import harness
import pytest
import torch
from torch._inductor import lowering as inductor_lowering

from compile_paged import lowering, ops
from compile_paged.handover import inductor

HUGE = "g++ " + "-Dflag " * 20_000 + "\nld: error: cannot find -lgomp\n" + "source\n" * 20_000


def step(cache, slots, new):
    cache[slots] = new
    return new.cumprod(-1)


def inputs():
    return torch.zeros(8, 2, 4), torch.tensor([5, 1]), torch.randn(2, 2, 4)


def assert_right(run):
    cache, slots, new = inputs()
    torch.testing.assert_close((run(cache, slots, new), cache[slots]), (new.cumprod(-1), new))


def fail(*args, **kwargs):
    raise RuntimeError(HUGE)


@pytest.fixture(autouse=True)
def no_kernels():
    def forget():
        ops._kernel.cache_clear()
        ops._kernels.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("build", [fail, lambda *args: fail], ids=["build", "launch"])
def test_a_kernel_that_fails_gives_way_to_the_next_target(monkeypatch, build):
    monkeypatch.setattr(lowering.target("cpu"), "build", build)
    run, _ = harness.fused(step)
    with pytest.warns(UserWarning, match="'reference'.*'cpu' kernel failed.*-lgomp") as caught:
        assert_right(run)
        assert_right(run)
    assert [len(str(warning.message)) < 400 for warning in caught] == [True]


def test_strict_raises_instead(monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "build", fail)
    with pytest.raises(RuntimeError, match="lgomp"):
        assert_right(torch.compile(step, backend="paged", options={"strict": True}))


@pytest.mark.usefixtures("must_fuse")
def test_an_op_that_inductor_cannot_lower_runs_as_in_eager(monkeypatch):
    refused = []
    monkeypatch.setitem(
        inductor_lowering.lowerings,
        torch.ops.aten.cumprod.default,
        lambda *args: refused.append(args) or fail(),
    )
    options = {"strict": True, "fx_graph_cache": False}
    assert_right(torch.compile(step, backend="paged", options=options))
    assert refused


@pytest.mark.usefixtures("must_fuse")
def test_an_op_that_inductor_lowers_but_cannot_print_runs_as_in_eager():
    def fn(cache, slots, new):
        codes = new.to(torch.float8_e4m3fn), (-new).to(torch.float8_e4m3fn)
        return step(cache, slots, new), torch.where(new > 0, *codes).float()

    run, args = torch.compile(fn, backend="paged", options={"strict": True}), inputs()
    torch.testing.assert_close(run(*args), fn(*args))


def test_fused_ops_outlive_a_failure_of_inductor(monkeypatch):
    monkeypatch.setattr(inductor, "compile_fx", fail)
    run = torch.compile(step, backend="paged")
    with pytest.warns(UserWarning, match="op by op"):
        assert_right(run)
    with torch.profiler.profile() as profile:
        assert_right(run)
    assert "paged::store" in {event.name for event in profile.events()}


@pytest.mark.usefixtures("must_fuse")
def test_a_huge_workspace_is_as_good_as_no_limit():
    run = torch.compile(step, backend="paged", options={"workspace_mib": 10**30, "strict": True})
    assert_right(run)
