"""Inputs that lie elsewhere, or overlap otherwise, than when their graph was compiled."""

import warnings

import harness
import pytest
import torch
from torch._dynamo.utils import counters

SLOTS = torch.tensor([3, 0, 5])


def write(k, v, new):
    k[SLOTS], v[SLOTS] = new, new * 2
    return k[:4] - v[2:6]


def scale(k, v, new):
    """Nothing here fuses."""
    k.mul_(2)
    v.add_(new[0])
    return k[:4] - v[2:6]


VIEWS = {
    "interleaved": lambda pool: (pool[:, 0], pool[:, 1]),
    "halves": lambda pool: pool.flatten(0, 1).chunk(2),
    "shifted": lambda pool: (pool.flatten(0, 1)[:8], pool.flatten(0, 1)[2:10]),
    "shifted more": lambda pool: (pool.flatten(0, 1)[:8], pool.flatten(0, 1)[3:11]),
    "separate": lambda pool: (pool.flatten(0, 1)[:8], pool.flatten(0, 1)[8:].clone()),
}


def assert_layers_equal_eager(fn, run, layouts):
    got = torch.randn(len(layouts), 8, 2, 2, 4)
    want = got.clone()
    for layer, layout in enumerate(layouts):
        new = torch.randn(3, 2, 4)
        results = run(*VIEWS[layout](got[layer]), new), fn(*VIEWS[layout](want[layer]), new)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("fn", [write, scale])
@pytest.mark.parametrize("layout", ["interleaved", "shifted"])
def test_one_graph_serves_every_layer(fn, layout, request):
    if fn is write:
        request.getfixturevalue("must_fuse")
    before = counters["stats"]["unique_graphs"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs this call eagerly")
        assert_layers_equal_eager(fn, torch.compile(fn, backend="paged"), [layout] * 3)
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize("first", ["separate", "halves", "shifted"])
def test_an_overlap_that_was_not_traced_is_noticed(first):
    run, report = harness.fused(write, target="reference")
    with pytest.warns(UserWarning, match="runs this call eagerly"):
        assert_layers_equal_eager(write, run, [first, "shifted more", first])
    assert "cache_write" in harness.kinds(report)


def test_a_cached_graph_is_not_taken_for_another_overlap():
    for layout in ("shifted", "shifted more"):
        torch.compiler.reset()
        assert_layers_equal_eager(scale, torch.compile(scale, backend="paged"), [layout])


def test_an_offset_into_the_storage_follows_the_input():
    def fn(cache, new):
        cache.as_strided((6, 4), (4, 1), 4)[SLOTS] = new

    run, report = harness.fused(fn, target="reference")
    got, new = torch.zeros(3, 8, 4), torch.randn(3, 4)
    want = got.clone()
    with pytest.warns(UserWarning, match="runs this call eagerly"):
        for layer in range(2):
            run(got[layer], new + layer), fn(want[layer], new + layer)
    torch.testing.assert_close(got, want)
    assert harness.kinds(report) == ["cache_write"]


def test_an_unfused_read_through_a_dtype_view_comes_before_the_write():
    def fn(cache):
        old = cache.view(torch.int16) + 1
        cache.add_(3)
        return old.view(torch.int32) + 1

    got = torch.randint(50, (20, 8), dtype=torch.uint8)
    want = got.clone()
    torch.testing.assert_close((torch.compile(fn, backend="paged")(got), got), (fn(want), want))
