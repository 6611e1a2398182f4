"""Gradients, tensor subclasses and `flex_attention`, which the retrace takes apart."""

import copy

import harness
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor

from compile_paged import compiler, options

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENS = torch.tensor([19, 5])


def pages(cache, table):
    return cache[table].flatten(1, 2).transpose(1, 2)


def attend(q, cache, table):
    keys = pages(cache, table)
    dead = torch.arange(keys.shape[2]) >= LENS[:, None, None, None]
    return (q @ keys.mT).masked_fill(dead, -torch.inf).softmax(-1) @ keys


def inputs(heads=2):
    return torch.randn(2, heads, 3, 16), torch.randn(7, 8, 2, 16), torch.randperm(6).view(2, 3)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def gate_first(w, q, *rest):
    gate = w.exp()
    return attend(q, *rest) * gate


def one_of_two(w, q, *rest):
    return attend(attend(q, *rest) * w, *rest)


def under_no_grad(w, q, *rest):
    with torch.no_grad():
        out = attend(q * w, *rest)
    return out * w


def detached(w, q, *rest):
    return attend(q * w, *rest).detach() * w


def updated_under_no_grad(w, q, *rest):
    y = w * 2
    with torch.no_grad():
        y += 1
    return attend(q, *rest) * y


def through_the_cache(w, q, cache, table):
    cache[table[:, 0], 1] = q[:, :, 0] * w
    return attend(q, cache, table)


def own_derivative(w, q, *rest):
    return attend(q, *rest) * Doubled.apply(w)


def hooked(w, q, *rest):
    y = w * 2
    y.register_hook(lambda grad: grad * 3)
    return attend(q, *rest) * y


@pytest.mark.parametrize(
    ("fn", "fused", "missed"),
    [
        (gate_first, 1, False),
        (one_of_two, 1, True),
        (under_no_grad, 1, False),
        (detached, 1, False),
        (updated_under_no_grad, 1, False),
        (through_the_cache, 0, True),
        (own_derivative, 0, True),
        (hooked, 0, True),
    ],
)
def test_gradients_rule_out_only_what_they_flow_through(fn, fused, missed):
    ours = torch.randn(16, requires_grad=True), *inputs()
    theirs = copy.deepcopy(ours)
    run, report = harness.fused(fn, target="reference")
    for _ in range(2):  # by the second call, a cache that was written has a history
        got, want = run(*ours), fn(*theirs)
    for out in (got, want):
        out.square().sum().backward()
    torch.testing.assert_close((got, ours[0].grad), (want, theirs[0].grad), rtol=1e-3, atol=1e-3)
    assert harness.kinds(report).count("attention") == fused
    assert any("no_grad" in miss.advice for miss in report.misses) == missed


@pytest.mark.parametrize("dynamic", [False, True])
def test_subclasses_go_in_and_come_out(dynamic):
    def fn(q, cache, table, both):
        out = attend(q, cache, table)
        both.add_(1)
        return out, both * TwoTensor(out, -out)

    run, report = harness.fused(fn, target="reference", dynamic=dynamic)
    ours = *inputs(), TwoTensor(torch.randn(16), torch.randn(16))
    theirs = copy.deepcopy(ours)
    (got, pair), (want, other) = run(*ours), fn(*theirs)
    assert type(pair) is TwoTensor and harness.kinds(report) == ["attention"]
    got, want = (got, pair.a, pair.b, ours[3].b), (want, other.a, other.b, theirs[3].b)
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


def live(batch, head, query, key):
    return key <= LENS[batch] - 3 + query


def capped(score, batch, head, query, key):
    return (score / 5).tanh() * 5 - (head + 1) * key / 16


@pytest.mark.parametrize(("dynamic", "block"), [(False, 8), (True, 8), (False, (2, 4))])
def test_flex_attention_fuses(dynamic, block):
    def fn(q, cache, table, mask):
        keys = pages(cache, table)
        return flex_attention(q, keys, keys, capped, mask, enable_gqa=True)

    mask = create_block_mask(live, 2, None, 3, 24, device="cpu", BLOCK_SIZE=block)
    report = harness.check(fn, *inputs(heads=4), mask, target="reference", dynamic=dynamic)
    assert harness.kinds(report) == ["attention"] and not report.misses


def test_flex_attention_skips_blocks_that_are_not_listed():
    """As when compiled by Inductor. Eager looks at the mask function alone."""
    counts, blocks = torch.tensor([[[2]]]).int(), torch.tensor([[[[2, 0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, blocks, BLOCK_SIZE=8, seq_lengths=(3, 24))

    def fn(q, cache, table):
        return flex_attention(q, pages(cache, table), pages(cache, table), block_mask=mask)

    (q, cache, table), (run, report) = inputs(), harness.fused(fn, target="reference")
    keys = pages(cache, table[:, ::2])
    want = torch.nn.functional.scaled_dot_product_attention(q, keys, keys)
    torch.testing.assert_close(run(q, cache, table), want, rtol=2e-4, atol=2e-4)
    assert harness.kinds(report) == ["attention"]


def test_flex_attention_that_does_not_fuse_stays_whole():
    def fn(q, cache, table):
        cache[table[:, 0], 1] = q[:, :, 0]
        return flex_attention(q, q.cumsum(2), q.cumsum(3), capped)

    graphs = []

    def backend(gm, inputs):
        graphs.append(compiler.rewrite(gm, inputs, options.parse(None, None)).rewritten)
        return graphs[0].forward

    args = inputs()
    torch.testing.assert_close(torch.compile(fn, backend=backend)(*args), fn(*args))
    assert "higher_order.flex_attention" in graphs[0].code and "paged.store" in graphs[0].code


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_in_a_nested_compile_region_fuses(dynamic):
    region = torch.compiler.nested_compile_region(attend)

    def fn(q, *rest):
        return region(region(q, *rest), *rest)

    report = harness.check(fn, *inputs(), target="reference", dynamic=dynamic, fullgraph=True)
    assert harness.kinds(report) == ["attention"] * 2


def test_pooling_restrides_only_its_own_result():
    def fn(image, q, *rest):
        pooled = torch.nn.functional.adaptive_avg_pool2d(image, 1)
        return pooled, attend(q + pooled.flatten(1)[:, None, None], *rest)

    image = torch.randn(2, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    report = harness.check(fn, image, *inputs(), target="reference")
    assert harness.kinds(report) == ["attention"] and not report.misses
