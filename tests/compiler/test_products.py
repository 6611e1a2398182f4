"""Indexers, moved weights, expansions, chunks and loops, each beside its near misses."""

import torch
from quick import check, kinds, table
from test_softmaxes import INF, KEYS, Parts, inputs, normalised, soft, top, total


def found(program, **settings):
    q, k, v, pages, lens, w = inputs()
    args = q.nan_to_num(), k.clamp(-3, 3), v, pages, lens, w
    return kinds(lambda *args: program(Parts(*args)), *args, **settings)


def logits(x, scores=None):
    return total((x.s if scores is None else scores).relu() * x.row, 1)


def best(scores, k=3, **options):
    return scores.topk(k, **options).values


def chosen(x, finish):
    """What is made of each result of an unsorted top-k, in an order of its own."""
    return finish(*x.fill(logits(x) + x.key).topk(3, sorted=False)).sort().values


def per_head(x):
    """Scores of heads that each have keys of their own."""
    keys = torch.stack([x.k, x.v], 1)
    return x.q.view(5, 2, 3, 4) @ keys.mT


INDEXERS = {
    "logits": lambda x: x.fill(logits(x)),
    "a finite fill": lambda x: x.fill(logits(x), -1e9),
    "a high fill": lambda x: best(x.fill(logits(x), 1.5)),
    "two fills": lambda x: x.fill(logits(x), -1e9).masked_fill(x.n == 1, -1e5),
    "an added fill": lambda x: logits(x) * 1e3 + ~x.live * -1e4,
    "a scaled fill": lambda x: x.fill(logits(x), -1e5) * 0.5,
    "a fill and a bias": lambda x: x.fill(logits(x), -1e4) + x.key * 100,
    "a tensor of fills": lambda x: logits(x) * 1e3 + x.w[:, :1] * -1e4,
    "masked before the rectifier": lambda x: logits(x, x.m),
    "masked before the sum": lambda x: total(x.fill(x.s.relu()), 1),
    "masked and negated": lambda x: -total(x.fill(x.s.relu()), 1),
    "masked and clamped": lambda x: total(x.fill(x.s.relu()), 1).clamp(min=-1),
    "a finite fill before the sum": lambda x: total(x.fill(x.s.relu(), -1e4), 1),
    "a fill added before the sum": lambda x: total(x.s.relu() + torch.where(x.live, 0, -INF), 1),
    "some heads masked": lambda x: best(top(x.s.masked_fill(x.n[:, None] <= x.n, -INF), 1)),
    "a mean": lambda x: best(x.s.relu().mean(1)),
    "a maximum": lambda x: best(top(x.m, 1)),
    "a maximum of negatives": lambda x: best(top(-x.s.abs() - 1, 1)),
    "a sum of sums": lambda x: best(total(x.s.relu().view(5, 2, 3, -1), 2).mul(-2).sum(1)),
    "a sum of weighted sums": lambda x: best(
        (total(x.s.relu().view(5, 2, 3, -1), 2) * x.w[:, :2, None, :1]).sum(1)
    ),
    "a sum of maxima": lambda x: best(x.s.view(5, 2, 3, -1).amax(2).sum(1)),
    "a maximum of sums": lambda x: best(x.s.relu().view(5, 2, 3, -1).sum(2).amax(1)),
    "a maximum of negated maxima": lambda x: best((x.s.view(5, 2, 3, -1).amax(2) * -2).amax(1)),
    "the least": lambda x: best(logits(x), largest=False),
    "along another axis": lambda x: best(logits(x)[:, 0].T, dim=0),
    "along the requests": lambda x: best(logits(x), dim=0),
    "all of them": lambda x: (logits(x) + x.key).topk(KEYS),
    "ranked twice": lambda x: (best(y := logits(x)), best(y, 2)),
    "ranked and returned": lambda x: (best(y := logits(x)), y),
    "ranked and summed": lambda x: (best(y := logits(x)), total(y)),
    "ranked after a change": lambda x: best(logits(x).index_fill_(-1, x.n[:1], 9).neg_()),
    "squared": lambda x: best((y := logits(x)) * y + y.flip(-1)),
    "dead keys marked": lambda x: chosen(x, lambda s, at: at.masked_fill(s == -INF, -1)),
    "marked and offset": lambda x: chosen(
        x, lambda s, at: torch.where(s > 0, at + x.lens, -1).int()
    ),
    "marked by a neighbour": lambda x: chosen(x, lambda s, at: (s >= s.amax(-1, True)) * 1),
    "marked by a reduction": lambda x: chosen(x, lambda s, at: (s > total(x.key)) * 1),
    "marked and widened": lambda x: chosen(x, lambda s, at: (s > x.w[..., :1]) * 1),
    "marked and kept": lambda x: chosen(
        x, lambda s, at: torch.cat([(s > 2).long(), s.sort()[0]], -1)
    ),
    "offset by a count": lambda x: chosen(x, lambda s, at: at + (x.lens * 2 + 1)),
    "marked by a float": lambda x: chosen(x, lambda s, at: (s > x.key[..., :1].sin()) * 1),
    "scaled": lambda x: chosen(x, lambda s, at: s * 2),
    "marked across a write": lambda x: chosen(x, lambda s, at: (s > 0) * x.lens + x.lens.add_(1)),
    "sorted and marked": lambda x: (lambda s, at: at * (s > 1) + x.n[:3])(
        *(logits(x) + x.key).topk(3)
    ),
    "own keys summed": lambda x: best(x.fill(per_head(x).sum((1, 2))[:, None] * 2, -1e9)),
    "own keys at most": lambda x: best(x.fill(per_head(x).amax((1, 2))[:, None] * 2)),
    "bounds of a page": lambda x: best(
        total((x.q[:, :, None] * x.k[:, None]).maximum(x.q[:, :, None] * x.v[:, None]).sum(-1), 1)
    ),
    "probabilities summed": lambda x: total(soft(x.s), 1),
    "probabilities at most": lambda x: top(soft(x.s), 1),
}


def bound(x, combine):
    q, k, v = x.q[:, :, None], x.k[:, None], x.v[:, None]
    return best(total(combine(q, k, v).sum(-1), 1))


NEAR_INDEXERS = {
    "a minimum": lambda x: best(x.s.amin(1)),
    "summed along the keys": lambda x: best(x.s.relu().sum(-1)),
    "summed whole": lambda x: x.s.relu().sum(),
    "constant": lambda x: best(logits(x).masked_fill(x.n >= 0, -INF)),
    "scores returned": lambda x: (best(logits(x)), x.s),
    "scores reduced twice": lambda x: (best(logits(x)), top(x.s)),
    "rectified with keys of their own": lambda x: best(per_head(x).relu().sum((1, 2))),
    "the same for every key": lambda x: best(logits(x, x.s[..., :1]) + x.key),
    "sorted": lambda x: logits(x).sort().values,
    "changed in place": lambda x: x.fill(logits(x)).neg_().cumsum(-1),
    "compared": lambda x: x.fill(logits(x)) > 1,
    "lower bounds": lambda x: bound(x, lambda q, k, v: (q * k).minimum(q * v)),
    "bounds of two queries": lambda x: bound(x, lambda q, k, v: (q * k).maximum(q.flip(1) * v)),
    "a bound and a floor": lambda x: bound(x, lambda q, k, v: (q * k).maximum(q)),
    "bounds by sign": lambda x: bound(x, lambda q, k, v: torch.where(q > 0, q * k, q * v)),
    "bounds by the key": lambda x: bound(x, lambda q, k, v: torch.where(k > 0, q * k, q * v)),
    "two products": lambda x: bound(x, lambda q, k, v: q * k - q.flip(1) * v),
    "a distance": lambda x: bound(x, lambda q, k, v: (q - k).abs() * q),
}


@table("program", INDEXERS)
def test_an_indexer(program):
    assert "indexer" in found(program)


@table("program", NEAR_INDEXERS)
def test_nearly_an_indexer(program):
    found(program)


POOLS = {
    "sum": lambda p, w: p.sum(1),
    "weighted": lambda p, w: best((p * w).sum(1)),
    "squared": lambda p, w: (p * p).sum(1),
    "maximum": lambda p, w: p.amax(1),
    "ranked": lambda p, w: best(p.mean(1)),
    "scaled afterwards": lambda p, w: (p.sum(1) * 3).masked_fill(w[:, 0] > 1, -INF),
}


@table("pool", POOLS)
def test_probabilities_pooled_over_more_rows_than_a_tile_has(pool):
    def fn(q, k, pages, w):
        return pool(soft(q @ k[pages].flatten(1, 2).mT), w)

    _, _, k, pages, *_ = inputs()
    assert kinds(fn, torch.randn(5, 129, 4), k, pages, torch.randn(5, 129, KEYS))


def projected(x, rows, width=4):
    return rows @ x.w[0, :4, :width]


MOVED = {
    "keys": lambda x: soft(x.fill(x.q @ projected(x, x.k).mT)) @ x.v,
    "scaled keys": lambda x: soft(x.q @ (projected(x, x.k) * x.key.mT * x.w[:, :1, :4]).mT) @ x.v,
    "keys times keys": lambda x: soft(x.q @ (projected(x, x.k) * x.v).mT) @ x.v,
    "keys with a bias": lambda x: soft(x.q @ (projected(x, x.k) + x.w[0, 0, :4]).mT) @ x.v,
    "keys times a projection": lambda x: (
        soft(x.q @ (projected(x, x.k) * projected(x, x.v)).mT) @ x.v
    ),
    "keys summed": lambda x: soft(x.q @ (x.k[..., None] + x.w[0, :4, :4]).sum(-2).mT) @ x.v,
    "keys by keys": lambda x: soft(x.q @ (x.k @ x.v[:, :4]).mT) @ x.v,
    "keys feature by feature": lambda x: (
        soft(x.q @ (x.k[..., None] * x.v[:, :, None] * x.w[0, :4, :4]).sum(-1).mT) @ x.v
    ),
    "values": lambda x: soft(x.m) @ projected(x, x.v, 3),
    "keys that are the values": lambda x: soft(x.q @ (y := projected(x, x.k)).mT) @ y,
    "values squared": lambda x: soft(x.m) @ ((y := projected(x, x.v)) * y.tanh()),
    "values scaled by key": lambda x: soft(x.m) @ (projected(x, x.v, 3) * x.key.mT),
    "values scaled by feature": lambda x: soft(x.m) @ (projected(x, x.v) * x.w[:, :1, :4]),
    "values times values": lambda x: soft(x.m) @ (projected(x, x.v) * x.k),
    "values with a bias": lambda x: soft(x.m) @ (projected(x, x.v) + 1),
    "values and a constant": lambda x: torch.where(top(x.m) > 0, soft(x.m) @ projected(x, x.v), 1),
    "values over a sum": lambda x: (e := x.m.exp()) @ projected(x, x.v) / total(e),
    "values over a tensor": lambda x: x.m.exp() @ projected(x, x.v) / (top(x.m) + x.w[..., :4]),
    "one value": lambda x: soft(x.m) @ projected(x, x.v, 1),
    "values in two groups": lambda x: (
        soft(x.m)[:, None] @ projected(x, x.v, 6).view(5, KEYS, 2, 3).transpose(1, 2)
    ),
}


@table("program", MOVED)
def test_a_weight_moves_only_across_what_is_linear(program):
    found(program, tolerance=1e-3)


def packed(cache, at, weight, finish):
    rows = cache[at]
    return finish(rows[:, :4] @ weight, rows[:, 4:], cache, at)


def filled(both, rest, early=False):
    keys = both.new_empty(3, 5)
    keys[:, :3] = both[:, :3]
    seen = keys[:, :3].sin() if early else None
    keys[:, 3:] = rest
    return keys, both[:, 3:].contiguous(), seen


EXPANSIONS = {
    "joined": (lambda y, rest, *_: (torch.cat([y[:, :3], rest], 1), y[:, 3:].clone()), True),
    "joined for nothing": (lambda y, rest, *_: (torch.cat([y, rest], 1), rest + 1)[1], False),
    "joined in front": (lambda y, rest, *_: torch.cat([rest, y], 1), True),
    "filled": (lambda y, rest, *_: filled(y, rest), True),
    "read when half filled": (lambda y, rest, *_: filled(y, rest, early=True), False),
    "rows reversed": (lambda y, rest, *_: torch.cat([y, rest.flip(0)], 1), None),
    "fewer rows": (lambda y, rest, c, at: (torch.cat([y, rest], 1), y[:2].clone()), None),
    "later rows": (lambda y, rest, c, at: (torch.cat([y[1:], rest[1:]], 1), y[:2].clone()), None),
    "more rows below": (lambda y, rest, c, at: torch.cat([y, c[at[:2]]]), None),
    "transposed": (lambda y, rest, *_: torch.cat([y[:, :3].T, rest], 1), None),
    "with its own sine": (lambda y, rest, *_: torch.cat([y, rest, y.sin()], 1), None),
    "with its own double": (lambda y, rest, *_: torch.cat([y, rest, y * y.flip(1)], 1), None),
    "interleaved": (
        lambda y, rest, *_: torch.cat([torch.stack([y, y.roll(1, 1)], -1).flatten(1), rest], 1),
        None,
    ),
}


@table(("finish", "fuses"), EXPANSIONS)
def test_an_expansion(finish, fuses):
    args = torch.randn(7, 6), torch.tensor([5, 0, 3]), torch.randn(4, 6)
    is_fused = "mla_expand" in kinds(lambda *args: packed(*args, finish), *args)
    assert fuses in (None, is_fused)


PROJECTIONS = {
    "a weight for each row": lambda c, at, w: (c[at][:, None, :4] @ w.expand(3, 4, 6).cumsum(0))[
        :, 0
    ],
    "rows for each column": lambda c, at, w: (
        (c[at].view(3, 2, 3).transpose(0, 1) @ w.view(2, 3, 4)).transpose(0, 1).flatten(1)
    ),
    "a gathered weight": lambda c, at, w: c[at][:, :3] @ c[at.flip(0)],
    "a bias": lambda c, at, w: torch.addmm(w[0], c[at][:, :4], w),
}


@table("project", PROJECTIONS)
def test_other_projections_of_gathered_rows(project):
    args = torch.randn(7, 6), torch.tensor([5, 0, 3]), torch.randn(4, 6)
    check(lambda c, at, w: torch.cat([project(c, at, w), c[at][:, 4:]], 1), *args)


def test_the_scale_of_an_expansions_rows_reaches_each_product():
    def fn(cache, at, weight, scales):
        rows = cache[at] * scales[at]
        return torch.cat([rows[:, :4] @ weight, rows[:, 4:]], 1)

    args = torch.randn(7, 6), torch.tensor([5, 0, 3]), torch.randn(4, 6), torch.randn(7, 1)
    assert kinds(fn, *args) == ["mla_expand"]


def running(x, fill=-1e9, score=lambda s, peak: s, state=lambda peak: peak, edges=(0, 2, 4, 6)):
    peak, mass, out = torch.full_like(x.row, -1e30), 0, 0
    for part in map(slice, edges, edges[1:]):
        scores = score(x.q @ x.k[:, part].mT, peak).masked_fill(~x.live[..., part], fill)
        higher = state(peak.maximum(top(scores)))
        decay, terms = (peak - higher).exp(), (scores - higher).exp()
        out, mass, peak = out * decay + terms @ x.v[:, part], mass * decay + total(terms), higher
    return out / mass, peak


CHUNKS = {
    "a finite fill": {},
    "minus infinity": {"fill": -INF},
    "uneven": {"edges": (0, 4, 6)},
    "scores that read the maximum": {"score": lambda s, peak: s * (2 + peak.clamp(min=-1))},
    "a maximum for all heads": {"state": lambda peak: top(peak, 1).expand(5, KEYS, 1)},
    "a maximum of other heads": {"state": lambda peak: peak.maximum(peak.flip(1))},
    "a maximum through unfused code": {"state": lambda peak: peak + peak.clamp(-1, 1).sin().abs()},
}


@table("changes", CHUNKS)
def test_a_running_softmax(changes):
    assert "attention" in found(lambda x: running(x, **changes), tolerance=1e-3)


def by_request(each, lengths=(6, 2, 5, 3), queries=(2, 3, 4, 2)):
    def fn(q, cache, pages, limits):
        rows = (cache[pages[i]].flatten(0, 1)[:n] for i, n in enumerate(lengths))
        live = (torch.arange(n) < limits[i] for i, n in enumerate(lengths))
        parts = zip(q, queries, rows, live, strict=False)
        return [each(q[:count], k, live) for q, count, k, live in parts]

    return fn


def ranked(k, fill=None, whole=False):
    def each(q, keys, live):
        scores = ((q[:2] @ keys.T).relu() * -q[:2, :1].abs() - 1 + keys[:, 0]).sum(0)
        scores = scores if fill is None else scores.masked_fill(~live, fill)
        if not k:
            return scores
        values, places = scores.topk(min(k, len(keys)))
        return values, places.sort().values if fill is None or k > KEYS else None

    return each


LOOPS = {
    "attention": lambda q, k, live: soft(q @ k.T) @ k,
    "a finite fill": lambda q, k, live: soft((q @ k.T).masked_fill(~live, -1e9)) @ k,
    "causal": lambda q, k, live: (
        normalised((q @ k.T).exp().tril(len(k) - len(q))) @ k,
        (q @ k.T).logsumexp(-1),
    ),
    "a window": lambda q, k, live: (
        soft((q @ k.T).masked_fill(torch.arange(len(k)) < len(k) - 4, -INF)) @ k
    ),
    "a bias from a negative offset": lambda q, k, live: (
        soft(q @ k.T + (torch.arange(len(k)) - len(k) // 2).clamp(min=0)) @ k
    ),
    "a moved weight": lambda q, k, live: soft(q @ k.T) @ (k @ k.new_ones(4, len(q)).cumsum(0)),
    "logits": ranked(0),
    "masked logits": ranked(0, -1e9),
    "the best two": ranked(2),
    "the best three": ranked(3),
    "the best four, masked": ranked(4, -INF),
    "the best four, filled": ranked(4, -1e9),
    "all, masked": ranked(9, -INF),
}


@table("each", LOOPS)
def test_requests_of_unequal_sizes_share_a_launch(each):
    q, _, cache, pages, *_ = inputs()
    args = q.nan_to_num(), cache, pages, torch.tensor([3, 1, 0, 9])
    assert len(check(by_request(each), *args).matches) >= 4


def test_layers_that_differ_in_their_offsets_and_lengths_keep_their_own():
    def fn(q, pool, pages):
        for layer, (start, keys) in enumerate([(0, 6), (3, 4), (-2, 5)]):
            rows = pool[layer][pages].flatten(1, 2)[:, :keys]
            n = torch.arange(keys)
            q = soft((q @ rows.mT + (n - 1 - layer).abs()).masked_fill(n < start, -INF)) @ rows
        return q

    q, _, _, pages, *_ = inputs()
    assert kinds(fn, q, torch.randn(3, 10, 3, 4), pages) == ["attention"] * 3
