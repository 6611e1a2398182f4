"""Each rewrite of the traced graph, and its near misses. All must still compute what they did."""

import pytest
import torch
from torch import inf
from torch.fx.experimental.proxy_tensor import make_fx

from compile_paged import torch_compat
from compile_paged.passes import nodes
from compile_paged.passes.normalise import normalise

aten = torch.ops.aten


def normalised(fn, *args):
    module = make_fx(fn, tracing_mode="fake")(*args)
    with torch_compat.detect_fake_mode([nodes.value(x) for x in module.graph.nodes]):
        normalise(module.graph)
    module.graph.lint()
    module.recompile()
    return module


def rewritten(fn):
    """The names in the graph, once its results and mutations were compared with eager's."""

    def inputs():
        torch.manual_seed(0)
        a, b = torch.randn(2, 6, 6) * 3
        a[1], a[2, 0], b[2, :4] = -inf, torch.nan, -inf
        return a.clone(), b.clone(), torch.randn(6, 6), torch.tensor([4, 1])

    module = normalised(fn, *inputs())
    ours, theirs = inputs(), inputs()
    got, want = (module(*ours), ours), (fn(*theirs), theirs)
    torch.testing.assert_close(got, want, equal_nan=True, check_stride=True)
    return [node.target.__name__.split(".")[0] for node in module.graph.nodes if nodes.schema(node)]


def halves(p, c, cut=4):
    return p[:, :cut] @ c[:cut], p[:, cut:] @ c[cut : p.shape[1]]


def joint(a, b):
    return torch.cat([a[:, :4], b[:, :2]], -1)


def after(x, change):
    change()
    return x


IN_PARTS = [
    lambda a, b, c, i: halves(a.softmax(-1), c),
    lambda a, b, c, i: halves(b.softmax(-1).half().float(), c),
    lambda a, b, c, i: halves(joint(b, a).softmax(-1), c),
    lambda a, b, c, i: halves(joint(b, a).softmax(-1), c, cut=3),
    lambda a, b, c, i: halves((joint(b, a) * c[0] + c[:, :1] - c).softmax(-1), c),
    lambda a, b, c, i: halves(joint(b, (c * 9).int()).softmax(-1), c),
    lambda a, b, c, i: halves((joint(b, c) * 2).int().float().softmax(-1), c),
    lambda a, b, c, i: halves(c.softmax(-1).int().float(), c),
    lambda a, b, c, i: halves(after(joint(b, c), b.zero_).softmax(-1), c),
    lambda a, b, c, i: halves(joint(b, c).mul_(2).softmax(-1), c),
    lambda a, b, c, i: halves(after(x := joint(b, c), x[0].zero_).softmax(-1), c),
    lambda a, b, c, i: ((p := b.softmax(-1))[:, :2] * 1, p[:, 2:5] * 1),
    lambda a, b, c, i: [x * 1 for x in c.softmax(0).split([1, 3, 2])],
]
WHOLE = [
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2] * 1, p[:, 3:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :4] * 1, p[:, 2:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, 1:3] * 1, p[:, 3:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :4:2] * 1, p[:, 2:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:1] * 1, p[:, 6:] * 1),
    lambda a, b, c, i: ((p := c.softmax(0))[:, :3] * 1, p[:, 3:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2] * 1, p[:, 2:] * 1, p[:, :2] * 2),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2] * 1, p[:, 2:] * 1, p * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2] * 1, p[:, 2:]),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2].as_strided((9,), (1,)) * 1, p[:, 2:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :0] * 1, p[:, :2] * 1, p[:, 2:] * 1),
    lambda a, b, c, i: ((p := c.softmax(-1))[:, :2].mul_(2) * 1, p[:, 2:] * 1),
    lambda a, b, c, i: ((p := c.view(2, 18).softmax(-1))[:, :4] * 1, p[:, 4:9] * 1),
    lambda a, b, c, i: halves(c.double().softmax(-1).float(), c),
]


@pytest.mark.parametrize("fn", IN_PARTS + WHOLE)
def test_a_softmax_that_is_read_in_stretches(fn):
    assert ("_softmax" in rewritten(fn)) == (fn in WHOLE)


@pytest.mark.parametrize("dim", [0, -1])
def test_a_pooled_softmax(dim):
    assert "_softmax" not in rewritten(lambda a, b, c, i: (b.softmax(dim).t() * c).sum(1))
    assert "_softmax" not in rewritten(lambda a, b, c, i: c.bfloat16().softmax(dim).amax(0))


def pair(b, c):
    return b.softmax(-1), c.softmax(-1) * 0.3


DISTRIBUTED = [
    lambda a, b, c, i: torch.sub(*pair(b, c)) @ c,
    lambda a, b, c, i: torch.add(*pair(b, c)).t().clone()[1:] @ c,
]
SINGLE = [
    lambda a, b, c, i: torch.sub(*pair(b, c), alpha=2) @ c,
    lambda a, b, c, i: torch.mul(*pair(b, c)) @ c,
    lambda a, b, c, i: torch.sub(*pair(b, c[:1])) @ c,
    lambda a, b, c, i: torch.sub(*pair(b, c.half())) @ c,
    lambda a, b, c, i: torch.sub(*pair(c * 2, c)).half().float() @ c,
    lambda a, b, c, i: torch.sub(*(x.t() for x in pair(b, c))).t().view(9, 4) @ c[:4],
    lambda a, b, c, i: (b.softmax(-1) - c) @ c,
    lambda a, b, c, i: ((x := torch.sub(*pair(b, c))).t() @ c, x),
    lambda a, b, c, i: after(torch.sub(*(p := pair(b, c))), p[0].zero_) @ c,
]


@pytest.mark.parametrize("fn", DISTRIBUTED + SINGLE)
def test_a_difference_of_softmaxes(fn):
    assert rewritten(fn).count("mm") == 1 + (fn in DISTRIBUTED)


BY_MAXIMUM = [
    lambda a, b, c, i: (a == -inf).all(-1, keepdim=True),
    lambda a, b, c, i: (a != -inf).any(-1),
    lambda a, b, c, i: a.t().isneginf().all(0),
    lambda a, b, c, i: after(a == -inf, a.zero_).all(1),
]
BY_ELEMENT = [
    lambda a, b, c, i: (b == -inf).any(-1),
    lambda a, b, c, i: (b != -inf).all(-1),
    lambda a, b, c, i: b.isneginf().any(-1),
    lambda a, b, c, i: (-b == inf).all(-1),
    lambda a, b, c, i: (a == -inf).all(),
    lambda a, b, c, i: ((x := a == -inf).all(-1), x),
    lambda a, b, c, i: (a[:, :0] == -inf).all(-1),
    lambda a, b, c, i: (i == -inf).all(-1),
    lambda a, b, c, i: a.eq_(-inf).all(-1),
    lambda a, b, c, i: after(x := a == -inf, x.logical_not_).all(-1),
]


@pytest.mark.parametrize("fn", BY_MAXIMUM + BY_ELEMENT)
def test_a_test_for_an_empty_row(fn):
    assert ("amax" in rewritten(fn)) == (fn in BY_MAXIMUM)


def put(x, i, rows):
    return x.index_put((i,), rows[:2].view(2, *x.shape[1:]))


IN_PLACE = [
    lambda a, b, c, i: c.copy_(put(c, i, b)) * 1,
    lambda a, b, c, i: (c.copy_(x := put(c.view(6, 2, 3), i, b).view(6, 6)) * 1, x.unbind()[1] * 1),
    lambda a, b, c, i: (c * 1, c.copy_(c.index_copy(0, i, b[:2])).mul_(2) * 1),
]
COPIED = [
    lambda a, b, c, i: c.copy_(put(a, i, b)) * 1,
    lambda a, b, c, i: c.copy_(put(c, i, c[3:])) * 1,
    lambda a, b, c, i: c.copy_(put(c, i, b).t()) * 1,
    lambda a, b, c, i: c.t().copy_(put(c, i, b)) * 1,
    lambda a, b, c, i: c.copy_(put(c.t(), i, b)) * 1,
    lambda a, b, c, i: c.copy_(put(c, i, b)[0]) * 1,
    lambda a, b, c, i: c[1:].copy_(put(c[:-1], i, b)) * 1,
    lambda a, b, c, i: c[:5].copy_(put(c, i, b)[1:]) * 1,
    lambda a, b, c, i: c.copy_(put(c, i, b).view(torch.int32)) * 1,
    lambda a, b, c, i: c.copy_(put(c, i, b).mul_(2)) * 1,
    lambda a, b, c, i: ((x := put(c, i, b)) * 1, c * 1, c.copy_(x) * 1),
    lambda a, b, c, i: (x := put(c, i, b), c * 1, c.copy_(x) * 1)[1:],
    lambda a, b, c, i: (c.copy_(x := put(c, i, b)).zero_() * 1, x * 1),
    lambda a, b, c, i: (c.copy_(x := put(c, i, b)).add_(x) * 1, c.add_(x) * 1),
    lambda a, b, c, i: (c.copy_(x := put(c, i, b)) * 1, x),
    lambda a, b, c, i: (x := c.clone()).copy_(put(x, i, b)) * 1,
]


@pytest.mark.parametrize("fn", IN_PLACE + COPIED)
def test_an_update_that_is_copied_back(fn):
    assert ("copy_" in rewritten(fn)) == (fn in COPIED)


def test_an_out_argument_is_a_copy_only_if_it_keeps_its_shape_and_type():
    assert "copy_" in rewritten(lambda a, b, c, i: torch.add(b, c, alpha=2, out=a.t()) * 1)
    assert "copy_" not in rewritten(lambda a, b, c, i: torch.add(b, c, out=a.new_empty(0)) * 1)
    assert "copy_" not in rewritten(lambda a, b, c, i: torch.sum(c.half(), 0, out=a[0]) * 1)


@pytest.mark.parametrize(
    ("settings", "result", "is_portable"),
    [({"is_causal": True}, 0, True), ({"scale": 0.3}, 0, True), ({}, 1, False), ({}, None, False)],
)
def test_one_devices_form_of_attention(settings, result, is_portable):
    def fn(a, b, c, i):
        q, k = c.view(1, 2, 3, 6), c[:4].flip(0).view(1, 2, 2, 6)
        mask = None if settings.get("is_causal") else c[:3, :2]
        both = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, k * 2, attn_mask=mask, **settings
        )
        return both if result is None else both[result]

    assert ("sdpa" in rewritten(fn)) == is_portable


@pytest.mark.parametrize(("keys", "dropout"), [(3, 0.0), (5, 0.0), (3, 0.5)])
def test_a_gpus_flash_attention_aligns_a_causal_mask_otherwise(keys, dropout):
    def fn(q, k):
        return aten._scaled_dot_product_flash_attention(q, k, k, dropout, True)[0]

    args = (torch.zeros(1, 1, n, 8, device="meta") for n in (3, keys))
    names = map(nodes.name, normalised(fn, *args).graph.nodes)
    assert ("sdpa" in names) == (keys == 3 and not dropout)
