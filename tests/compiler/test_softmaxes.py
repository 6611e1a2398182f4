"""Each condition of the softmax's identities, beside a program that would be wrong without it."""

import functools
import math

import harness
import pytest
import torch
from quick import check, kinds, table

from compile_paged.ir.expr import find

INF, LOG2E, LEAST = math.inf, math.log2(math.e), torch.finfo(torch.float32).min
KEYS = 6


class Parts:
    """Scores `s`, masked scores `m`, values `v`, and as many heads as keys, to confuse the axes."""

    def __init__(self, q, k, v, pages, lens, w):
        self.q, self.w, self.k, self.v = q, w, k[pages].flatten(1, 2), v[pages].flatten(1, 2)
        self.n, self.lens = torch.arange(KEYS), lens[:, None, None]
        self.live = self.n < self.lens
        self.s = q @ self.k.mT
        self.m = self.fill(self.s)
        self.row, self.key = w[..., :1], w[:, :1]

    def fill(self, scores, fill=-INF):
        return scores.masked_fill(~self.live, fill)


def inputs(dtype=torch.float32):
    """Of the requests, one is empty, one has a huge dead key, and one a query of NaN."""
    q, (k, v) = torch.randn(5, KEYS, 4), torch.randn(2, 10, 3, 4)
    k[5, 2], q[3, 1] = 300 * q[2, 0], math.nan
    q, k, v, w = (x.to(dtype) for x in (q, k, v, torch.rand(5, KEYS, KEYS) + 0.5))
    return q, k, v, torch.arange(10).view(5, 2), torch.tensor([6, 0, 4, 5, 1]), w


def found(program, dtype=torch.float32, **settings):
    return kinds(lambda *args: program(Parts(*args)), *inputs(dtype), **settings)


def top(x, dim=-1):
    return x.amax(dim, keepdim=True)


def total(x, dim=-1):
    return x.sum(dim, keepdim=True)


def shifted(x):
    return x - top(x)


def normalised(x):
    return x / total(x)


def soft(x):
    return x.softmax(-1)


def with_sinks(x, before, after):
    scores = torch.cat([x.w[..., :before], x.m, x.w[..., KEYS - after :] * 2], -1)
    return soft(scores)[..., before : before + KEYS] @ x.v


def table_of(x):
    """It keeps no key for the query of NaN."""
    return (x.w > 0.8) & (x.lens != 5)


def weighted(x, mix):
    """By a weight that is zero for some keys, and never for all."""
    return mix(shifted(x.s.tanh() * 3).exp(), x.key * (x.n % 2 + 0.5).floor())


def beside(statistic):
    return lambda x: (soft(x.m) @ x.v, statistic(x))


FUSED = {
    "a NaN scale outside nan_to_num": lambda x: soft(x.m).nan_to_num() @ (x.v * x.q[:, 1:2, :1]),
    "a NaN scale outside a row's gate": lambda x: (
        soft(x.m).masked_fill(x.lens == 5, 0) @ (x.v * x.q[:, 1:2, :1])
    ),
    "a fill that a product undoes": lambda x: soft(x.m + x.m * (x.n - 5)) @ x.v,
    "scaled after the mask": lambda x: soft(x.m * 0.3) @ x.v,
    "divided after the mask": lambda x: soft(x.m / 3) @ x.v,
    "negated": lambda x: soft(x.fill(x.s, INF) * -0.5) @ x.v,
    "times zero": lambda x: soft(x.s * 0) @ x.v,
    "a number over the scores": lambda x: soft(2 / (x.s.abs() + 1)) @ x.v,
    "scaled by row": lambda x: soft(x.m * x.row) @ x.v,
    "scaled after the shift": lambda x: normalised((shifted(x.m) * 0.3).exp()) @ x.v,
    "divided after the shift": lambda x: (shifted(x.m) / 3).exp() @ x.v,
    "scaled on both sides": lambda x: (shifted(x.m * 2) * 0.7).exp() @ x.v,
    "base two": lambda x: normalised(shifted(x.m).exp2()) @ x.v,
    "base two undone": lambda x: (shifted(x.m) * LOG2E).exp2() @ x.v,
    "shift on the left": lambda x: (-top(x.m) + x.m).exp() @ x.v,
    "shifted further": lambda x: (x.m - (top(x.m) + x.row)).exp() @ x.v,
    "shifted by a clamp": lambda x: (x.m - top(x.m).clamp(min=0.5)).exp() @ x.v,
    "not shifted": lambda x: x.m.exp() @ x.v,
    "weighted by key": lambda x: (soft(x.m) * x.key) @ x.v,
    "weighted by pair": lambda x: normalised(shifted(x.m).exp() * x.w) @ x.v,
    "divided by pair": lambda x: (soft(x.m) / x.w) @ x.v,
    "two weighted sums": lambda x: (e := shifted(x.m).exp()) @ x.v / total(e * x.w) * total(e),
    "values scaled by row": lambda x: soft(x.m) @ (x.v * x.w[:, :1, :4]),
    "values scaled by key": lambda x: soft(x.m) @ (x.v * x.key.mT),
    "one value": lambda x: soft(x.m) @ (x.v[..., :1] * x.key.mT),
    "zeroed where dead": lambda x: x.fill(soft(x.m), 0) @ x.v,
    "kept where live": lambda x: torch.where(x.live, soft(x.m), 0) @ x.v,
    "zeroed where live": lambda x: torch.where(x.live, 0, soft(x.s)) @ x.v,
    "zeroed unmasked": lambda x: x.fill(soft(x.s), 0) @ x.v,
    "zeroed by a factor": lambda x: (soft(x.m) * x.live) @ x.v,
    "zeroed by its complement": lambda x: (x.s.tanh().exp() * torch.where(x.live, 0, 1.0)) @ x.v,
    "halved by a choice": lambda x: (x.s.tanh().exp() * torch.where(x.live, 1, 0.5)) @ x.v,
    "zeroed and normalised": lambda x: normalised(x.fill(x.s.exp(), 0)) @ x.v,
    "zeroed after the shift": lambda x: normalised(x.fill(shifted(x.s.tanh()).exp(), 0)) @ x.v,
    "zeroed by the live maximum": lambda x: x.fill((x.s - top(x.m)).exp(), 0) @ x.v,
    "zeroed in the sum alone": lambda x: (e := soft(x.s.tanh())) @ x.v / total(x.fill(e, 0)),
    "zeroed and scaled": lambda x: normalised(shifted(x.s.tanh()).exp() * x.live) @ x.v * 2,
    "zeroed with a spare": lambda x: (
        (e := shifted(x.s.tanh()).exp() * x.live) @ x.v / (total(e) + 1)
    ),
    "others zeroed": lambda x: soft(x.m).masked_fill(x.n == 2, 0) @ x.v,
    "more zeroed": lambda x: soft(x.m).masked_fill(x.n >= x.lens - 1, 0) @ x.v,
    "fewer zeroed": lambda x: soft(x.m).masked_fill(x.n > x.lens, 0) @ x.v,
    "all zeroed in one row": lambda x: soft(x.m).masked_fill(x.n >= x.lens % 4 * 9, 0) @ x.v,
    "zeroed twice": lambda x: x.fill(soft(x.m).masked_fill(x.n == 0, 0), 0) @ x.v,
    "a row of NaN zeroed": lambda x: soft(x.m).masked_fill(x.lens == 5, 0) @ x.v,
    "a row of NaN zeroed by a range": lambda x: soft(x.s).masked_fill(x.n >= 5 - x.lens, 0) @ x.v,
    "a row of NaN zeroed by a table": lambda x: torch.where(table_of(x), soft(x.s), 0) @ x.v,
    "a masked row zeroed by a table": lambda x: torch.where(table_of(x), soft(x.m), 0) @ x.v,
    "a row of NaN zeroed in two steps": lambda x: (
        soft(x.s).masked_fill(x.n < x.lens - 2, 0).masked_fill(x.n >= 3, 0) @ x.v
    ),
    "a row of NaN under an added fill": lambda x: (
        torch.where(table_of(x), soft(x.s + ~table_of(x) * -1e9), 0) @ x.v
    ),
    "an infinite scale zeroed": lambda x: x.fill(soft(x.s) / x.lens, 0) @ x.v,
    "zeroed feature by feature": lambda x: total(
        torch.where(table_of(x)[:, None, :4].mT, soft(x.s)[..., None], 0) * x.v[:, None], 2
    ),
    "zeroed under two fills": lambda x: (
        soft(x.m.masked_fill(x.n == 1, -1e9)).masked_fill(x.n > x.lens, 0) @ x.v
    ),
    "sums zeroed under two masks": lambda x: (
        (p := soft(x.m)).masked_fill(x.n > x.lens * 9 - 1, 0) @ x.v,
        total(p.masked_fill(x.n == 2, 0)),
    ),
    "rows zeroed": lambda x: soft(x.m).masked_fill(x.lens < 2, 0) @ x.v,
    "scaled under a zero": lambda x: (soft(x.m) / x.lens).masked_fill(x.lens < 1, 0) @ x.v,
    "scaled over a zero": lambda x: (soft(x.m).masked_fill(x.lens < 1, 0) / x.lens) @ x.v,
    "zeroed under a finite fill": lambda x: x.fill(soft(x.fill(x.s, LEAST)), 0) @ x.v,
    "NaN replaced": lambda x: soft(x.m).nan_to_num() @ x.v,
    "NaN chosen away": lambda x: torch.where((p := soft(x.m)).isnan(), 0, p) @ x.v,
    "numbers chosen": lambda x: torch.where((p := soft(x.m)) == p, p, 0) @ x.v,
    "NaN replaced and weighted": lambda x: (soft(x.m).nan_to_num() * x.key) @ x.v,
    "empty rows by their maximum": lambda x: torch.where(top(x.m) == -INF, 7, soft(x.m) @ x.v),
    "other rows by their maximum": lambda x: torch.where(top(x.m) != -INF, soft(x.m) @ x.v, 7),
    "rows above a maximum": lambda x: torch.where(top(x.m) < 1, 7, soft(x.m) @ x.v),
    "rows at a maximum": lambda x: torch.where(top(x.m).clamp(max=1) == 1, 7, soft(x.m) @ x.v),
    "rows with no maximum": lambda x: torch.where(top(x.m) > -INF, soft(x.m) @ x.v, 7),
    "rows whose maximum is a number": lambda x: torch.where(top(x.m) != 0, 7, soft(x.m) @ x.v),
    "weighted in the sum alone": lambda x: weighted(x, lambda e, g: e @ x.v / total(e * g)),
    "weighted in both": lambda x: weighted(x, lambda e, g: (e * g) @ x.v / total(e * g)),
    "weighted with a spare": lambda x: weighted(x, lambda e, g: (e * g) @ x.v / (total(e * g) + 1)),
    "changed in place": lambda x: (soft(x.m) @ x.v).mul_(2).transpose(0, 1).contiguous(),
    "keys by offset and then page": lambda x: torch.einsum(
        "bhpo,bopd->bhd", soft(x.m).view(5, KEYS, 2, 3), x.v.view(5, 2, 3, 4).transpose(1, 2)
    ),
    "values by offset and then page": lambda x: (
        soft(x.m).view(5, KEYS, 2, 3).mT.flatten(2)
        @ x.v.view(5, 2, 3, 4).transpose(1, 2).flatten(1, 2)
    ),
    "seven masks": lambda x: (
        soft(
            functools.reduce(lambda s, i: s.masked_fill(x.w.roll(i, 1) > 1.4, -INF), range(6), x.m)
        )
        @ x.v
    ),
    "a sink before": lambda x: with_sinks(x, 1, 0),
    "sinks before": lambda x: with_sinks(x, 3, 0),
    "sinks after": lambda x: with_sinks(x, 0, 2),
    "keys zeroed": lambda x: soft(x.fill(x.q @ (x.k * x.key.mT * x.live.mT).mT)) @ x.v,
    "keys zeroed by a choice": lambda x: (
        soft(x.fill(x.q @ torch.where(x.live.mT, x.k * x.key.mT, 0).mT)) @ x.v
    ),
    "other keys zeroed": lambda x: soft(x.fill(x.q @ (x.k * (x.n != 1)[:, None]).mT)) @ x.v,
    "values zeroed": lambda x: soft(x.m) @ torch.where(x.live.mT, x.v, 0),
    "other values zeroed": lambda x: soft(x.m) @ torch.where((x.n != 1)[:, None], x.v, 0),
    "values are the keys": lambda x: soft(x.m) @ x.k,
    "values begin the keys": lambda x: soft(x.m) @ x.k[..., :3],
    "values end the keys": lambda x: soft(x.m) @ x.k[..., 1:],
    "values inside the keys": lambda x: soft(x.m) @ x.k[..., 1:3],
    "values wider than the keys": lambda x: soft(x.q[..., :2] @ x.k[..., :2].mT) @ x.k,
    "values in a second product": lambda x: soft(x.m * 0.1 + x.q @ x.v.mT) @ x.v[..., 1:],
    "values in a third product": lambda x: (
        soft(x.m * 0.1 + x.q.flip(1) @ x.k.mT * 0.01 + x.q @ x.v.mT) @ x.v[..., :2]
    ),
    "maximum": beside(lambda x: top(x.m)),
    "scaled maximum": beside(lambda x: top(x.m * 3)),
    "log-sum-exp": beside(lambda x: x.m.logsumexp(-1)),
    "transposed log-sum-exp": beside(lambda x: x.m.transpose(0, 1).logsumexp(-1)),
    "regrouped log-sum-exp": beside(lambda x: x.m.view(5, 2, 3, -1).transpose(1, 2).logsumexp(-1)),
    "expected position": beside(lambda x: total(soft(x.m) * x.n)),
    "result over a statistic": lambda x: soft(x.m) @ x.v / top(x.m),
    "statistic over the result": lambda x: top(x.m) / (x.m.exp() @ x.v.abs()),
    "shifted by some keys": lambda x: ((s := x.s.tanh()) - top(s[..., :4])).exp() @ x.v,
    "times infinity": lambda x: (x.s.abs() * INF * -1).exp() @ x.v,
    "rounded quotient": lambda x: (soft(x.m) @ x.v).div(top(x.m), rounding_mode="floor"),
    "fill overflows": lambda x: soft(x.fill(x.s, LEAST) * 2) @ x.v,
    "fill overflows by division": lambda x: soft(x.fill(x.s, LEAST) / 0.5) @ x.v,
}
IN_TWO_OPS = {
    "a shift that undoes a finite fill": lambda x: (
        normalised((shifted(x.s * 30 + ~x.live * -1e4) - x.n / 8).exp()) @ x.v
    ),
    "negated after the shift": lambda x: soft(shifted(x.s.tanh()) * -2) @ x.v,
    "shifted by key": lambda x: soft(shifted(x.m) + x.key) @ x.v,
    "shifted by other scores": lambda x: (x.m - (x.q @ x.v.mT).logsumexp(-1, True)).exp() @ x.v,
    "maximum of another mask": beside(lambda x: top(x.s)),
    "maximum of the negated": beside(lambda x: top(-x.s)),
    "reversed log-sum-exp": beside(lambda x: x.m.flip(1).logsumexp(-1)),
    "log-sum-exp of some heads": beside(lambda x: x.m[:, :3].logsumexp(-1)),
    "log-sum-exp of later heads": beside(lambda x: x.m[:, 1::2].logsumexp(-1)),
    "log-sum-exp of some keys": beside(lambda x: x.m[..., :4].logsumexp(-1)),
    "log-sum-exp repeated": beside(lambda x: x.m[:, :1].expand(5, 6, 6).logsumexp(-1)),
    "log-sum-exp twice over": beside(lambda x: x.m.expand(2, 5, 6, 6).logsumexp(-1)),
    "log-sum-exp of a sharper row": beside(lambda x: (x.m * 2).logsumexp(-1)),
    "queries scaled by a maximum": lambda x: soft(x.fill(x.s / (1 + top(x.m).abs()))) @ x.v,
    "two sets of values": lambda x: ((p := soft(x.m)) @ x.v, p @ x.k),
    "shifted over heads": lambda x: normalised((x.s.tanh() - top(x.s.tanh(), 1)).exp()) @ x.v,
    "normalised over heads": lambda x: (e := x.s.tanh().exp()) / total(e, 1) @ x.v,
    "weighted by a statistic": lambda x: (soft(x.m) * (x.key + top(x.m))) @ x.v,
    "maximum over heads": beside(lambda x: top(x.m, 1)),
}
MISSED = {
    "softmax over heads": lambda x: x.s.softmax(1) @ x.v,
    "transposed weights": lambda x: soft(x.s).mT @ x.v,
    "reversed weights": lambda x: soft(x.m).flip(-1) @ x.v,
    "shifted by the minimum": lambda x: ((s := x.s.tanh()) - s.amin(-1, True)).exp() @ x.v,
    "shifted by the mean": lambda x: ((s := x.s.tanh()) - s.mean(-1, True)).exp() @ x.v,
    "squared": lambda x: ((p := soft(x.m)) * p) @ x.v,
    "two exponentials": lambda x: (soft(x.m) * x.s.tanh().exp()) @ x.v,
    "times the scores": lambda x: (soft(x.m) * x.s) @ x.v,
    "over an exponential": lambda x: (1 / x.s.tanh().exp()) @ x.v,
    "raised": lambda x: (soft(x.m) + 0.1) @ x.v,
    "dead keys weigh one": lambda x: x.fill(soft(x.m), 1) @ x.v,
    "small ones zeroed": lambda x: torch.where((p := soft(x.m)) > 0.2, p, 0) @ x.v,
    "zeroed by the score": lambda x: torch.where(x.s > 0, soft(x.m), 0) @ x.v,
    "zeroed by a statistic": lambda x: torch.where(x.key < top(x.m), soft(x.m), 0) @ x.v,
    "NaN replaced by one": lambda x: soft(x.m).nan_to_num(1.0) @ x.v,
    "NaN replaced too early": lambda x: normalised(shifted(x.m).exp().nan_to_num()) @ x.v,
    "NaN of a weight replaced": lambda x: (soft(x.m) * (x.key - 1).sqrt()).nan_to_num() @ x.v,
    "NaN of another replaced": lambda x: torch.where(x.s.isnan(), 0, soft(x.m)) @ x.v,
    "NaN kept": lambda x: torch.where((p := soft(x.m)).isnan(), p, 0) @ x.v,
    "unequal ones zeroed": lambda x: torch.where((p := soft(x.m)) != x.w, 0, p) @ x.v,
    "ones replaced": lambda x: (
        torch.where((p := soft(x.m)).isnan(), 0, torch.where(p == 1, 3, p)) @ x.v
    ),
    "those at a weight replaced": lambda x: (
        torch.where((p := soft(x.m)).isnan(), 0, torch.where(p == x.w.round(), 3, p)) @ x.v
    ),
    "small ones replaced": lambda x: (
        torch.where((p := soft(x.m)).isnan(), 0, torch.where(p < INF, 3, p)) @ x.v
    ),
    "those of dead keys replaced": lambda x: (
        torch.where((p := soft(x.m)).isnan(), 0, torch.where(x.m == -INF, 3, p)) @ x.v
    ),
    "sinks on both sides": lambda x: with_sinks(x, 1, 1),
    "a score in the result": lambda x: soft(x.m) @ x.v / (top(x.m) + x.s[..., :1]),
    "minimum": beside(lambda x: x.s.amin(-1)),
    "sum of the scores": beside(lambda x: total(x.s)),
    "place of the maximum": beside(lambda x: x.s[:3].max(-1)),
    "entropy": beside(lambda x: total(soft(x.s) * x.s)),
    "fill would overflow": lambda x: normalised((shifted(x.fill(x.s, LEAST)) * 2).exp()) @ x.v,
    "fill would overflow later": lambda x: (shifted(x.fill(x.s, LEAST) * 0.5) * 4).exp() @ x.v,
}


def outcome(program):
    report = check(lambda *args: program(Parts(*args)), *inputs(), tolerance=1e-3)
    return harness.kinds(report), bool(report.misses)


@table("program", FUSED)
def test_one_op(program):
    assert outcome(program) == (["attention"], False)


@table("program", IN_TWO_OPS)
def test_a_statistic_of_other_scores_is_an_op_of_its_own(program):
    assert outcome(program) == (["attention"] * 2, False)


def test_a_sum_over_heads_makes_nan_of_the_keys_that_all_of_them_mask():
    assert "attention" in found(lambda x: (e := shifted(x.m).exp()) / total(e, 1) @ x.v)


def test_a_zeroed_key_with_a_huge_score_under_a_shift_that_is_not_the_maximum():
    def program(x):
        scores = x.s + ~x.live * 1e4
        return normalised((scores - top(scores).sign()).exp().masked_fill(~x.live, 0)) @ x.v

    assert "attention" in found(program)


def test_rows_that_share_scores_but_not_their_zeroed_keys():
    found(lambda x: normalised(x.s.exp()[:1].expand_as(x.s).masked_fill(~x.live, 0)) @ x.v)


@table("program", MISSED)
def test_a_near_miss_is_left_alone(program):
    assert outcome(program) == ([], True)


@pytest.mark.parametrize(
    ("dtype", "rounded"), [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16)]
)
def test_probabilities_are_rounded_only_if_eager_rounds_them_or_the_result(dtype, rounded):
    def fn(q, k, v, pages):
        k, v = (c[pages].flatten(1, 2).float() for c in (k, v))
        return (soft(q.float() @ k.mT).to(dtype).float() @ v).float()

    (match,) = check(fn, *inputs(torch.bfloat16)[:4], tolerance=2e-2).matches
    assert (match.spec.operands, match.spec.probabilities) == (torch.bfloat16, rounded)


@pytest.mark.parametrize(("depth", "width", "fuses"), [(1024, 1024, 1), (1025, 4, 0), (4, 1025, 0)])
def test_the_widest_head(depth, width, fuses):
    args = torch.randn(2, 3, depth) / 30, torch.randn(2, 5, depth), torch.randn(2, 5, width)
    assert kinds(lambda q, k, v: soft(q @ k.mT) @ v, *args) == ["attention"] * fuses


@pytest.mark.parametrize(("count", "fuses"), [(8, True), (9, False)])
def test_the_most_products(count, fuses):
    def program(x):
        return soft(sum(x.w[..., i % 3 :][..., :4].roll(i, 0) @ x.v.mT for i in range(count))) @ x.v

    assert found(program) == ["attention"] * fuses


def test_a_head_of_one_element_is_shifted_by_the_maximum_of_its_own_rounded_scores():
    def fn(q, k, v):
        return normalised(shifted(q * k.mT * 0.3).exp()) @ v

    args = torch.randn(2, 3, 1) * 1e3, torch.randn(2, 5, 1) * 1e3, torch.randn(2, 5, 4)
    assert kinds(fn, *(x.bfloat16() for x in args), tolerance=2e-2) == ["attention"]


HALVES = {
    "maximum": beside(lambda x: top(x.m)),
    "by hand": lambda x: normalised(shifted(x.m * 0.3).exp()) @ x.v,
    "scaled after the shift": lambda x: (shifted(x.m * 30) * 0.5).exp() @ x.v,
    "the lowest fill": lambda x: soft(x.fill(x.s, -65504) * 0.5) @ x.v,
    "a fill that overflows": lambda x: soft(x.fill(x.s, -4e4) * 2) @ x.v,
    "a fill that overflows as it is narrowed": lambda x: (
        soft((x.fill(x.s.float(), -4e4) * 2).half()) @ x.v
    ),
}


@table("program", HALVES)
def test_in_float16(program):
    assert "attention" in found(program, torch.float16, tolerance=3e-2)


PACKED = {
    "by request": (lambda rows, q, w: rows, True),
    "with a token's own offset": (lambda rows, q, w: rows + q[:, :1], False),
    "in a token's own order": (
        lambda rows, q, w: rows * w[:, :, None].expand(-1, -1, 4).flip(2),
        None,
    ),
}


@table(("change", "shares"), PACKED)
def test_tokens_of_a_packed_batch_share_keys_that_only_their_request_decides(change, shares):
    def fn(q, cache, pages, request, ends, w):
        rows = change(cache[pages[request]].flatten(1, 2), q, w)
        return soft((q @ rows.mT).masked_fill(torch.arange(KEYS) >= ends, -INF)) @ rows

    q, _, cache, pages, _, w = inputs()
    args = q, cache, pages, torch.tensor([2, 2, 0, 4, 4]), torch.arange(1, 6).view(5, 1, 1), w[:, 0]
    (match,) = check(fn, *args).matches
    assert shares in (None, bool(match.spec.runs))


@pytest.mark.parametrize("whole", [torch.Tensor.long, torch.floor, torch.round])
def test_whole_numbers_from_float_arithmetic_are_eagers_own(whole):
    def program(x):
        return soft(x.m + whole((x.n * x.row).log1p() * 3)) @ x.v

    (match,) = check(lambda *args: program(Parts(*args)), *inputs()).matches
    assert not find("log1p", match.spec.score)
