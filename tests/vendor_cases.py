"""Functions and inputs that the tests of the vendor targets and of the MLIR export share."""

import copy
from pathlib import Path

import torch
from corpus import run

PAGE = 16


def case(name, size=1, dtype=torch.float32):
    """A corpus module, and its inputs."""
    module = run.load(Path(run.__file__).parent / f"{name}.py")
    return module, module.inputs(size, torch.device("cpu"), dtype)


def assert_like_eager(module, compiled, args, tolerance=2e-4):
    copies = copy.deepcopy(args)
    with torch.no_grad():
        want, got = module.fn(*copies), compiled(*args)
    if hasattr(module, "compare"):
        module.compare(want, got, copies, args, tolerance)
    else:
        run.assert_same((want, copies), (got, args), tolerance)


def attend(q, k_cache, v_cache, table, ends):
    """`q` is [batch, tokens, heads, features]. Each token sees the keys before its end."""
    k, v = (x[table].flatten(1, 2) for x in (k_cache, v_cache))
    q = q.unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("btkgd,bnkd->bkgtn", q, k) * q.shape[-1] ** -0.5
    is_dead = torch.arange(k.shape[1]) >= ends[:, None, None, :, None]
    weights = scores.masked_fill(is_dead, -torch.inf).softmax(-1)
    return torch.einsum("bkgtn,bnkd->btkgd", weights, v).flatten(2, 3)


def step(q, k_cache, v_cache, table, ends, k, v, slots):
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache.view(-1, *cache.shape[2:])[slots] = new
    return attend(q, k_cache, v_cache, table, ends)


def attention_inputs(lengths, width=4, tokens=1, dtype=torch.float32):
    batch, pool = len(lengths), 60
    q = torch.randn(batch, tokens, 4, 32, dtype=dtype)
    k_cache, v_cache = (torch.randn(pool, PAGE, 2, 32, dtype=dtype) for _ in range(2))
    table = torch.randperm(pool)[: batch * width].view(batch, width).int()
    ends = torch.tensor(lengths)[:, None] + torch.arange(1 - tokens, 1)
    return q, k_cache, v_cache, table, ends


def step_inputs(lengths, width=4, dtype=torch.float32):
    *_, table, ends = inputs = attention_inputs(lengths, width, dtype=dtype)
    last = (ends - 1) % (width * PAGE)
    slots = (table.gather(1, last // PAGE) * PAGE + last % PAGE)[:, 0]
    return *inputs, *(torch.randn(len(lengths), 2, 32, dtype=dtype) for _ in range(2)), slots


def restrided_queries():
    """A function whose update in place changes strides when made functional, and its inputs."""

    def fn(q, cache, pages):
        q = q.transpose(0, 1).sin()
        q.masked_fill_(q > 0.5, 0).mul_(q.cos())
        rows = cache[pages].flatten(1, 2)
        return (q.transpose(0, 1) @ rows.mT).softmax(-1) @ rows

    args = torch.randn(2, 4, 8), torch.randn(5, 4, 8), torch.tensor([[3, 1], [0, 4]])
    return fn, args


def with_garbage(cache, table, lengths):
    """A copy of the cache with NaN in every slot that no request has filled."""
    result = torch.full_like(cache, torch.nan)
    for pages, length in zip(table, lengths, strict=True):
        slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
        result.flatten(0, 1)[slots] = cache.flatten(0, 1)[slots]
    return result
