"""Programs just outside what a rule allows. Whether or not they fuse, they must match eager."""

import contextlib
import copy

import harness
import pytest
import quick
import torch
import torch.nn.functional as F
from fuzz.routes import recorded
from quick import table

INF = torch.inf


def put(target, index, value):
    target[index] = value


def write_arguments():
    cache, new = torch.randn(12, 2, 8), torch.randn(5, 2, 8)
    return cache, torch.tensor([7, 2, 11, 0, 4]), new, torch.tensor([1, 0, 1, 1, 0]).bool()


WRITES = {
    "a mean": lambda c, s, k, m: put(c, s, k - k.sum(-1, True)),
    "a maximum of maxima": lambda c, s, k, m: put(c, s, k / (k - k.amin(1, True)).amax(-1, True)),
    "one maximum for all": lambda c, s, k, m: put(c, s, k / k.amax()),
    "a mask and a subscript": lambda c, s, k, m: put(c[:5], (m, s[:3] % 2), k[:3, 0]),
    "two masks": lambda c, s, k, m: put(c[:5], (m, m[:2]), k[:3, 0]),
    "a mask and one number": lambda c, s, k, m: put(c[:5], (m, s[0] % 2), k[m][:, 0]),
    "nonzero": lambda c, s, k, m: put(c, s[m.nonzero()[:, 0]], k[m.nonzero()[:, 0]]),
    "nonzero of two axes": lambda c, s, k, m: put(c, (k[..., 0] > 0).nonzero().unbind(1), 3.0),
    "nonzero as a whole": lambda c, s, k, m: put(c, (k[..., 0] > 0).nonzero(), 3.0),
    "a mask that broadcasts": lambda c, s, k, m: put(c, s.masked_select(m[:2, None]), k),
    "a mask of a mask": lambda c, s, k, m: put(c, s[m][m[:3]], k[m][m[:3]]),
    "spare axes": lambda c, s, k, m: put(c, s, k[None, None]),
    "too many axes": lambda c, s, k, m: c.index_put_((s,), k.expand(2, -1, -1, -1)),
    "a mask that is too short": lambda c, s, k, m: c.index_put_((m,), k[0]),
    "a target with no stride": lambda c, s, k, m: put(c[:, :1].expand(-1, 2, -1), s, k[:, :1]),
    "a diagonal": lambda c, s, k, m: put(c.view(12, 4, 4).diagonal(0, 1, 2), s, k[:, 0, :4]),
    "no axes": lambda c, s, k, m: c[3, 1, 2].index_copy_(0, s[3:4], k[0, 0, 0]),
    "no columns": lambda c, s, k, m: put(c[..., :0], s, k[..., :0]),
    "no rows": lambda c, s, k, m: put(c, s[:0], k[:0]),
    "columns from a table": lambda c, s, k, m: put(c, s, c[s.flip(0)][..., s.repeat(2)[:8] % 8]),
    "columns turned round": lambda c, s, k, m: put(c, s, c[s.roll(1)].flip(-1)),
    "columns that move": lambda c, s, k, m: put(c[..., 1:], s, c[s.roll(1), :, :-1]),
    "a converted copy": lambda c, s, k, m: put(c, s, c[s.roll(1)].double().float()),
    "bytes": lambda c, s, k, m: put(c.view(torch.uint8), s, k.view(torch.uint8).flip(-1)),
    "halves": lambda c, s, k, m: put(c.view(torch.int16)[..., 1::2], s, k.short()),
    "words": lambda c, s, k, m: put(c.view(torch.int64), s, k.view(torch.int64) + 1),
    "several targets": lambda c, s, k, m: (torch._foreach_mul_([c, k], 2), put(c, s, k)),
    "a number that is read": lambda c, s, k, m: put(c, s, k * k[0, 0, 0].item()),
    "a result of another type": lambda c, s, k, m: (
        put(c, s, torch.add(s, 1, out=k[:, 0, 0]).view(5, 1, 1))
    ),
    "a new shape": lambda c, s, k, m: put(c, s, k.clone().resize_(5, 1, 8)),
    "another storage": lambda c, s, k, m: put(c, s, k.clone().set_(c[:5].clone())),
    "a copy back in another shape": lambda c, s, k, m: c[None].copy_(c.index_put((s,), k)),
    "an alias of a scratch tensor": lambda c, s, k, m: (
        x := k * 2, torch.ops.aten._unsafe_view(x, (5, 16)).add_(1), put(c, s, x)
    ),
}  # fmt: skip


def same(fn, args, target="reference", route=recorded):
    """What eager refuses must raise, with nothing written."""
    try:
        fn(*copy.deepcopy(args))
    except (RuntimeError, IndexError):
        before = copy.deepcopy(args)
        with pytest.raises((RuntimeError, IndexError)):
            route(fn, target=target)[0](*args)
        torch.testing.assert_close(args, before)
    else:
        harness.check(fn, *args, target=target, route=route)


@table("write", WRITES)
@pytest.mark.parametrize("target", ["reference", "hpu"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_write(write, target):
    same(lambda *args: (write(*args), None)[1], write_arguments(), target, harness.fused)


CLAMPS = {
    "from below": lambda x: x.clamp(min=0) % 12,
    "from above": lambda x: x.clamp(max=11) % 12,
    "both ways": lambda x: x.clamp(0, 11),
    "by a maximum": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "by a minimum": lambda x: -torch.minimum(-x, torch.zeros_like(x)),
}


@table("clamp", CLAMPS)
def test_a_clamp_sees_that_a_slot_overflowed(clamp):
    cache, _, new, _ = write_arguments()
    blocks, offsets = torch.tensor([[2**27, 0], [5, 3]], dtype=torch.int32)

    def fn(cache, blocks, offsets, new):
        cache[clamp(16 * blocks + offsets)] = new

    assert quick.kinds(fn, cache, blocks, offsets, new[:2]) == ["cache_write"]


@pytest.mark.parametrize("target", ["reference", "cpu", "triton", "hpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int32])
def test_every_extreme_of_a_row(target, dtype):
    device = "cuda" if target == "triton" and torch.cuda.is_available() else "cpu"

    def fn(caches, slots, new):
        new = new.float() if dtype.itemsize == 1 else new
        terms = (new, new.abs(), -new, -new.abs())
        extremes = (x for y in terms for x in (y.amax(-1, True), y.amin(-1, True)))
        for i, extreme in enumerate(extremes):
            caches[i, slots] = extreme

    _, slots, new, _ = (x.to(device) for x in write_arguments())
    caches = torch.zeros(8, 12, 2, 1, dtype=None if dtype.itemsize == 1 else dtype, device=device)
    new = (new * 50).to(dtype)
    report = harness.check(fn, caches, slots, new, target=target, route=recorded, tolerance=0)
    assert set(harness.kinds(report)) == {"cache_write"}


def attend(weigh):
    def fn(q, cache, table, lens):
        keys = cache[table].flatten(1, 2).transpose(1, 2)
        dead = torch.arange(keys.shape[2]) >= lens[:, None, None, None]
        return weigh(q @ keys.mT, dead, keys)

    return fn


def masked(scores, dead, fill=-INF):
    return scores.masked_fill(dead, fill)


def shifted(shift, scale=1.0):
    def weigh(s, d, v):
        terms = ((masked(s, d) - shift(masked(s, d), s)) * scale).exp()
        return terms @ v / terms.sum(-1, True)

    return weigh


def by_peak(choose):
    def weigh(s, d, v):
        peak = masked(s, d).amax(-1, True)
        terms = (masked(s, d) - peak).exp()
        return torch.where(choose(peak), 7.0, terms @ v) / terms.sum(-1, True)

    return weigh


def zeroed(reduce):
    def weigh(s, d, v):
        terms = (s - reduce(s, d)).exp() * ~d
        return terms @ v / terms.sum(-1, True)

    return weigh


ATTENTIONS = {
    "a least score as the shift": shifted(lambda m, s: s.amin(-1, True)),
    "an unmasked shift": shifted(lambda m, s: s.amax(-1, True)),
    "a shift for all heads": shifted(lambda m, s: m.amax((1, 3), True)),
    "scaled after the shift": shifted(lambda m, s: m.amax(-1, True), 3.0),
    "zeroed under a minimum": zeroed(lambda s, d: masked(s, d, INF).amin(-1, True)),
    "zeroed under another maximum": zeroed(lambda s, d: masked(s * 2, d).amax(-1, True)),
    "zeroed under another mask": zeroed(lambda s, d: masked(s, d.roll(1, -1)).amax(-1, True)),
    "a positive peak": by_peak(lambda x: x > 2),
    "a peak of one": by_peak(lambda x: x == 1),
    "a peak above no key": by_peak(lambda x: x > -INF),
    "a peak that is not infinite": by_peak(lambda x: x != INF),
    "one score beside": lambda s, d, v: masked(s, d).softmax(-1) @ v + s[..., :1],
    "one score as a divisor": lambda s, d, v: masked(s, d).softmax(-1) @ v / s[..., 1:2],
    "a divisor that adds an axis": lambda s, d, v: (
        (e := masked(s, d).exp()) @ v / torch.stack([e.sum(-1, True), e.amax(-1, True)])
    ),
    "a fill that is squared": lambda s, d, v: (
        (x := s + d * -1e4) / 8 + (x / 1e3) * (x / 1e3) * 12.5
    ).softmax(-1) @ v,
    "a fill times a score": lambda s, d, v: ((x := masked(s, d, -1e4)) + x * s).softmax(-1) @ v,
    "a fill over a score": lambda s, d, v: ((x := masked(s, d, -1e4)) - x / s).softmax(-1) @ v,
    "a fill that is negated": lambda s, d, v: (-(s + d * -1e4) / 1e4).softmax(-1) @ v,
    "a fill that is scaled to nothing": lambda s, d, v: (masked(s, d, -1e4) * 1e-4).softmax(-1) @ v,
    "sums for each feature": lambda s, d, v: (
        (e := masked(s, d).exp()) @ v / (e[..., None] * v.abs()[:, :, None]).sum(-2)
    ),
    "the peak's place": lambda s, d, v: (x := masked(s, d)).softmax(-1) @ v + x.max(-1, True)[1],
    "keys that are sorted": lambda s, d, v: masked(s, d).softmax(-1) @ v.sort(-1).values,
    "no values": lambda s, d, v: masked(s, d).softmax(-1) @ v[..., :0],
    "no keys": lambda s, d, v: masked(s, d)[..., :0].softmax(-1) @ v[:, :, :0],
    "a softmax of one number": lambda s, d, v: masked(s, d).softmax(-1) @ v * s.sum().softmax(0),
    "scores as truth": lambda s, d, v: masked((s > 0).bool().float(), d).softmax(-1) @ v,
}  # fmt: skip


def attention_arguments():
    q, cache = torch.randn(3, 2, 4, 16) / 2, torch.randn(20, 4, 2, 16)
    return q, cache, torch.randperm(20)[:15].view(3, 5).clone(), torch.tensor([20, 2, 9])


@table("weigh", ATTENTIONS)
@pytest.mark.parametrize("target", ["reference", "hpu"])
def test_an_attention(weigh, target):
    same(attend(weigh), attention_arguments(), target)


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sdpa_follows_an_autocast_in_the_graph(is_on, dtype):
    def fn(q, cache, table, lens):
        keys = cache[table].flatten(1, 2).transpose(1, 2)
        live = torch.arange(keys.shape[2]) < lens[:, None, None, None]
        with torch.autocast("cpu", torch.bfloat16) if is_on else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, keys, keys, live)

    q, cache, *rest = attention_arguments()
    report = harness.check(
        fn, q.to(dtype), cache.to(dtype), *rest, target="reference", tolerance=0.03
    )
    assert harness.kinds(report) == ["attention"] * (dtype == torch.float32)


def ranks(finish):
    def fn(q, cache, table, lens):
        keys = cache[table].flatten(1, 2)[:, :, 0]
        logits = (q[:, 0] @ keys.mT).relu().mul(q[:, 1, :, :1]).sum(1) + keys[..., 0] * 1e-3
        logits = masked(logits, torch.arange(20) >= lens[:, None] + 4)
        return finish(*logits.topk(4, sorted=False)).sort().values

    return fn


RANKINGS = {
    "less the least": lambda x, i: i - i.amin(-1, True),
    "against the mean": lambda x, i: torch.where(x > x.mean(-1, True), i, -1),
    "against a neighbour": lambda x, i: torch.where(x == x.sort().values[:, :1], i, -1),
    "with more axes": lambda x, i: i + torch.arange(2)[:, None, None],
}


@table("finish", RANKINGS)
def test_what_follows_a_top_k(finish):
    same(ranks(finish), attention_arguments())


@pytest.mark.parametrize("target", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("wraps", [False, True])
def test_the_indices_at_each_end(target, wraps):
    if target == "triton" and torch.cuda.is_available():
        pytest.skip("a device assert ends the process")

    def fn(cache, slots, new):
        cache.index_put_((slots,), new) if wraps else cache.index_copy_(0, slots, new)

    cache, _, new, _ = write_arguments()
    run, report = recorded(fn, target=target)
    for inside, outside in ((11, 12), (-12, -13) if wraps else (0, -1)):
        run(cache, torch.tensor([5, 6, 7, 8, inside]), new)
        assert torch.equal(cache[inside], new[-1])
        before = cache.clone()
        with pytest.raises(IndexError):
            run(cache, torch.tensor([outside, 1, 2, 3, 4]), new)
        assert target == "triton" or torch.equal(cache, before)
    assert harness.kinds(report) == ["cache_write"]


@pytest.mark.parametrize("place", range(7))
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_scale_anywhere_among_weights_that_move(place, is_tensor):
    def fn(q, cache, table, lens, up, scale):
        def at(here, x):
            return x * (scale if is_tensor else 0.3) if here == place else x

        latent = at(0, cache[table].flatten(1, 2)[:, None, :, 0])
        keys, values = at(1, latent @ at(2, up[0])), at(3, latent @ at(4, up[1]))
        scores = at(5, at(6, q) @ keys.mT)
        return masked(scores, torch.arange(20) >= lens[:, None, None, None]).softmax(-1) @ values

    up, scale = torch.randn(2, 2, 16, 16) / 4, torch.tensor(0.3)
    same(fn, (*attention_arguments(), up, scale))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("largest", [True, False])
def test_a_sorted_top_k_along_each_axis(axis, largest):
    def fn(q, cache, table, lens):
        keys = cache[table].flatten(1, 2)[:, None, :, 0]
        logits = (F.softplus(q @ keys.mT) * q[..., :1]).sum(2)
        return tuple(logits.movedim(2, axis).contiguous().topk(4, axis, largest))

    report = quick.check(fn, *attention_arguments())
    assert harness.kinds(report) == ["indexer"] or (report.misses and not largest)
