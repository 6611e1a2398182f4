"""The `cuda` target against eager, on a Hopper GPU."""

import pytest
import torch
from cuda_cases import CASES
from harness import fused
from torch.utils._pytree import tree_leaves

from compile_paged.lowering import cuda

REASON = cuda.unavailable(torch.device("cuda")) if torch.cuda.is_available() else "needs a GPU"
pytestmark = pytest.mark.skipif(bool(REASON), reason=str(REASON))


@pytest.fixture(autouse=True)
def only_cuda_kernels(monkeypatch):
    monkeypatch.delattr(cuda.triton, "build")
    with torch.no_grad():
        yield


def drawn(name):
    with torch.device("cuda"):
        return CASES[name]()


def assert_rows_close(got, want):
    """Eager rounds its scores to 16 bits, which leaves about 1% between the two."""
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert torch.equal(a.isnan(), b.isnan())
        a, b = a.float().nan_to_num(0, 9, -9), b.float().nan_to_num(0, 9, -9)
        scale = b.norm(dim=-1) + b.norm(dim=-1).median() / 4
        assert float(((a - b).norm(dim=-1) / scale).max()) < 0.025


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager_and_repeats(name, dynamic):
    fn, _ = drawn(name)
    compiled, report = fused(fn, target="cuda", dynamic=dynamic)
    for _ in range(4):
        _, args = drawn(name)
        got = compiled(*args)
        assert_rows_close(got, fn(*args))
        torch.testing.assert_close(compiled(*args), got, atol=0, rtol=0)
    assert [(match.target, match.declined) for match in report.matches] == [("cuda", {})]


@pytest.mark.parametrize("name", ["decode", "prefill", "prefixes"])
def test_what_no_row_sees_is_not_read(name):
    fn, args = drawn(name)
    _, (k,), (v,), table, lens, *_ = args
    lens[1] = 0
    want = fn(*args)
    slots = (table[..., None] * 16 + torch.arange(16, device="cuda")).flatten(1)
    live = torch.arange(slots.shape[1], device="cuda") < lens[:, None]
    dead = torch.ones(len(k) * 16, dtype=torch.bool, device="cuda")
    dead[slots[live]] = False
    k.flatten(0, 1)[dead] = v.flatten(0, 1)[dead] = torch.nan
    table[~live[:, ::16]] = 1 << 30
    assert_rows_close(fused(fn, target="cuda")[0](*args), want)


@pytest.mark.parametrize("name", ["decode", "prefill"])
@pytest.mark.parametrize("factor", [2.0**8, 2.0**40])
def test_huge_scores(name, factor):
    fn, (q, (k,), *rest) = drawn(name)
    q.zero_()[..., 0] = factor  # scores that no rounding changes
    k[..., 0] = k[..., 0].round()
    assert_rows_close(fused(fn, target="cuda")[0](q, (k,), *rest), fn(q, (k,), *rest))


def test_a_misaligned_cache_goes_to_triton(monkeypatch):
    monkeypatch.undo()
    fn, (q, (k,), *rest) = drawn("prefill")
    moved = k.new_empty(k.numel() + 1)[1:].view_as(k).copy_(k)
    with pytest.warns(UserWarning, match="runs a call on 'triton'"):
        got = fused(fn, target="cuda")[0](q, (moved,), *rest)
    assert_rows_close(got, fn(q, (k,), *rest))
