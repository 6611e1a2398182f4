"""The whole backend, for the traps that lie between our graph and Inductor's kernels."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters
from torch.profiler import profile
from torch.utils._pytree import tree_map_only

POOL, PAGE, HEADS, DIM = 2048, 8, 2, 16


def attend(q, k, v, table, lens, scale=0.25):
    k, v = (cache[table].flatten(1, 2) for cache in (k, v))
    scores = torch.einsum("bhd,bnhd->bhn", q, k.to(q.dtype)) * scale
    scores = scores.masked_fill(torch.arange(k.shape[1]) >= lens[:, None, None], -torch.inf)
    return torch.einsum("bhn,bnhd->bhd", scores.softmax(-1), v.to(q.dtype))


def step(q, k, v, table, lens):
    place = table[:, 0], lens % PAGE
    k[place], v[place] = q.to(k.dtype), (q * 2).to(v.dtype)
    return attend(q, k, v, table, lens)


def requests(batch=3, width=5):
    table = torch.randperm(POOL)[: batch * width].view(batch, width).clone()
    return torch.randn(batch, HEADS, DIM), table, torch.randint(1, width * PAGE, (batch,))


def pool(*lead):
    return torch.randn(*lead, POOL, PAGE, HEADS, DIM)


def compiled(fn, **settings):
    return torch.compile(fn, backend="paged", options={"strict": True}, **settings)


def same(fn, *args, run=None, tolerance=2e-4):
    """Assert eager's results and mutations."""
    copies = copy.deepcopy(args)
    got, want = (run or compiled(fn))(*args), fn(*copies)
    got, want = tree_map_only(torch.Tensor, torch.Tensor.float, ((got, args), (want, copies)))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def profiled(run, *args):
    """(how many fused ops a call makes, its largest allocation in bytes)."""
    with profile(profile_memory=True) as trace:
        run(*args)
    events = trace.profiler.kineto_results.events()
    return sum(e.name().startswith("paged::") for e in events), max(e.nbytes() for e in events)


def packed(q, cache, table, lens):
    return step(q, *cache.view(torch.float8_e4m3fn).unbind(1), table, lens)


def layers(q, cache, table, lens):
    for k, v in cache:
        q = step(q, k, v, table, lens)
    return q


def apart(cache):
    return cache[0], cache[1]


LAYOUTS = {
    "layers in one tensor": (layers, lambda: [pool(2, 2)]),
    "bytes": (packed, lambda: [torch.randint(100, (POOL, 2, PAGE, HEADS, DIM)).byte()]),
    "halves of one tensor": (step, lambda: apart(pool(2))),
    "interleaved": (step, lambda: torch.randn(POOL, 2, PAGE, HEADS, DIM).unbind(1)),
    "offset": (step, lambda: [pool(3)[1], pool(2)[1]]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_copies_no_cache(layout, mode):
    (fn, caches), (q, table, lens) = LAYOUTS[layout], requests()
    run, args = compiled(fn), (q, *caches(), table, lens)
    with mode():
        same(fn, *args, run=run)
        calls, largest = profiled(run, *args)
    assert calls >= 2
    assert largest < POOL * PAGE


@pytest.mark.usefixtures("must_fuse")
def test_a_read_before_a_write_sees_the_old_rows():
    def fn(cache, blocks, new):
        old = cache[blocks]
        cache[blocks] = new
        return old + cache[blocks]

    same(fn, pool(), torch.tensor([4, 1]), torch.randn(2, PAGE, HEADS, DIM))


@pytest.mark.parametrize("rows", [torch.randn(9, 4), torch.arange(9)])
def test_an_updated_copy_outlives_its_source(rows):
    def fn(rows, slots, x):
        y = rows.index_put((slots,), x)
        rows.zero_()
        return y

    same(fn, rows.clone(), torch.tensor([4, 1]), rows[:2] + 7)


@pytest.mark.usefixtures("must_fuse")
def test_functions_do_not_share_their_constants():
    def scaled(factors):
        def fn(q, k, v, table, lens):
            return attend(q * torch.tensor(factors)[:, None], k, v, table, torch.tensor([9, 4, 30]))

        return fn

    q, table, lens = requests()
    for factors in ([1.0, 2.0], [3.0, -1.0]):
        torch.compiler.reset()
        same(scaled(factors), q, pool(), pool(), table, lens)


@pytest.mark.usefixtures("must_fuse")
def test_autocast():
    q, table, lens = requests()
    with torch.autocast("cpu", torch.bfloat16):
        same(step, q, pool(), pool(), table, lens, tolerance=5e-2)
        assert compiled(step)(q, pool(), pool(), table, lens).dtype == torch.bfloat16


def test_gradients_are_eagers():
    (q, table, lens), k, v = requests(), pool(), pool()
    q.requires_grad_()
    run = torch.compile(attend, backend="paged")
    got, want = (torch.autograd.grad(f(q, k, v, table, lens).sum(), q) for f in (run, attend))
    torch.testing.assert_close(got, want)


@pytest.mark.usefixtures("must_fuse")
def test_lengths_batch_and_width_change_without_a_recompile():
    run, k, v = compiled(step, dynamic=True), pool(), pool()
    before = counters["stats"]["unique_graphs"]
    for batch, width in ((3, 5), (7, 40), (4, 2), (33, 9)):
        q, table, lens = requests(batch, width)
        same(step, q, k, v, table, lens, run=run)
    assert counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.usefixtures("must_fuse")
def test_a_new_scale_is_not_ignored():
    (q, table, lens), run = requests(), compiled(attend, dynamic=True)
    for scale in (0.125, 0.5):
        same(attend, q, pool(), pool(), table, lens, scale, run=run)


@pytest.mark.usefixtures("must_fuse")
def test_reduce_overhead():
    q, table, lens = requests()
    run = torch.compile(step, backend="paged", mode="reduce-overhead")
    same(step, q, pool(), pool(), table, lens, run=run)


def test_a_refused_write_leaves_the_caches_untouched():
    (q, table, lens), k, v = requests(), pool(), pool()
    table[2, 0], before = POOL, copy.deepcopy((k, v))
    with pytest.raises(IndexError, match=str(POOL)):
        compiled(step)(q, k, v, table, lens)
    torch.testing.assert_close((k, v), before, rtol=0, atol=0)


def scaled_slice(qkv, q, cache, pages):
    q.mul_(0.5)
    rows = cache[pages].flatten(1, 2)
    return (q @ rows.mT).softmax(-1) @ rows


def filled_transpose(qkv, q, cache, pages):
    q = qkv.transpose(0, 1)[..., :8].sin()
    q.masked_fill_(q > 0.5, 0).cumsum_(-1)
    rows = cache[pages].flatten(1, 2)
    return (q.transpose(0, 1) @ rows.mT).softmax(-1) @ rows


def written_after_an_update(qkv, q, cache, pages):
    cache.cumsum_(-1)
    cache[pages[:, 0]] = q


@pytest.mark.parametrize("fn", [scaled_slice, filled_transpose, written_after_an_update])
def test_an_update_in_place_that_inductor_lays_out_anew(fn, must_fuse):
    """Made functional, the update gives a tensor with other strides."""

    def call(fn):
        torch.manual_seed(0)
        qkv, pool = torch.randn(2, 4, 24), torch.randn(5, 4, 16)
        pages = torch.tensor([[3, 1], [0, 4]])
        return fn(qkv.clone(), qkv[..., 8:16], pool[..., :8], pages), qkv, pool

    torch.testing.assert_close(call(torch.compile(fn, backend="paged")), call(fn))
