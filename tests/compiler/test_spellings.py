"""Short spellings, one for each kind of miss that the lifter once had or could have."""

import math

import harness
import pytest
import torch
import torch.nn.functional as F

PAGE, HEADS, KV, DIM, LENS = 4, 4, 2, 8, [9, 16, 3]
SPELLINGS = []


def spelling(*kinds, fullgraph=False):
    def add(fn):
        SPELLINGS.append(pytest.param(fn, kinds or ("attention",), fullgraph, id=fn.__name__))
        return fn

    return add


def inputs():
    k = torch.randn(23, PAGE, KV, DIM)
    table = torch.randperm(23)[:15].view(3, 5).int()
    return torch.randn(3, HEADS, DIM), k, torch.randn_like(k), table, torch.tensor(LENS).int()


def pages(cache, table):
    return cache[table].flatten(1, 2).repeat_interleave(HEADS // KV, 2)


def live(table, lens):
    return torch.arange(table.shape[1] * PAGE) < lens[:, None]


def dense(q, k, v, mask):
    scores = torch.einsum("bhd,bnhd->bhn", q, k) / math.sqrt(DIM)
    weights = scores.masked_fill(~mask[:, None], -math.inf).softmax(-1)
    return torch.einsum("bhn,bnhd->bhd", weights, v)


def single(q, k, v):
    k, v = (x.repeat_interleave(HEADS // KV, 1) for x in (k, v))
    return torch.einsum("hn,nhd->hd", torch.einsum("hd,nhd->hn", q, k).softmax(-1), v)


def scored(q, k, table):
    return torch.einsum("bhd,bnhd->bhn", q, pages(k, table))


def mixed(weights, v, table):
    return torch.einsum("bhn,bnhd->bhd", weights, pages(v, table))


def padded(q, k, v, table, lens, lengths):
    parts = []
    for cache in (k, v):
        parts.append(q.new_zeros(3, 20, KV, DIM))
        for i, n in enumerate(lengths):
            torch._check(n >= 0)
            torch._check(n <= 20)
            parts[-1][i, :n] = cache[table[i]].flatten(0, 1)[:n]
    return dense(q, *(x.repeat_interleave(2, 2) for x in parts), live(table, lens))


@spelling()
def operations_without_a_rule(q, k, v, table, lens):
    scores = scored(q, k, table)
    scores = torch.lerp(F.gelu(scores), scores, 0.25).addcmul_(scores.erf(), q[..., :1])
    return mixed(scores.masked_fill(~live(table, lens)[:, None], -math.inf).softmax(-1), v, table)


@spelling()
def padded_by_a_loop(q, k, v, table, lens):
    return padded(q, k, v, table, lens, LENS)


@spelling(fullgraph=True)
def padded_by_a_loop_over_items(q, k, v, table, lens):
    return padded(q, k, v, table, lens, lens.tolist())


@spelling()
def padded_by_pad_sequence(q, k, v, table, lens):
    k, v = (
        torch.nn.utils.rnn.pad_sequence(
            [c[table[i]].flatten(0, 1)[:n] for i, n in enumerate(LENS)], batch_first=True
        ).repeat_interleave(2, 2)
        for c in (k, v)
    )
    return dense(q, k, v, torch.arange(16) < lens[:, None])


@spelling()
def stacked_requests(q, k, v, table, lens):
    k, v = (torch.stack([c[row].flatten(0, 1) for row in table]) for c in (k, v))
    return dense(q, *(x.repeat_interleave(2, 2) for x in (k, v)), live(table, lens))


@spelling()
def pages_joined_column_by_column(q, k, v, table, lens):
    k, v = (torch.cat([c[table[:, j]] for j in range(5)], 1) for c in (k, v))
    return dense(q, *(x.repeat_interleave(2, 2) for x in (k, v)), live(table, lens))


@spelling(fullgraph=True)
def pages_joined_by_items(q, k, v, table, lens):
    out = []
    for i, n in enumerate(LENS):
        blocks = table[i, : -(-n // PAGE)].tolist()
        out.append(single(q[i], *(torch.cat([c[b] for b in blocks])[:n] for c in (k, v))))
    return torch.stack(out)


@spelling(fullgraph=True)
def tokens_copied_one_by_one(q, k, v, table, lens):
    out = []
    for i, n in enumerate(LENS):
        keys, values = q.new_empty(n, KV, DIM), q.new_empty(n, KV, DIM)
        for j in range(n):
            block = table[i, j // PAGE].item()
            keys[j], values[j] = k[block][j % PAGE], v[block][j % PAGE]
        out.append(single(q[i], keys, values))
    return torch.stack(out)


@spelling()
def new_token_beside_the_cache(q, k, v, table, lens):
    old = scored(q, k, table).masked_fill(~live(table, lens)[:, None], -math.inf)
    weights = torch.cat([old, (q * q.flip(1)).sum(-1, keepdim=True)], -1).softmax(-1)
    return mixed(weights[..., :-1], v, table) + weights[..., -1:] * q


@spelling("attention", "attention")
def two_caches_under_one_softmax(q, k, v, table, lens):
    other = table.flip(0)[:, :3]
    old = scored(q, k, table).masked_fill(~live(table, lens)[:, None], -math.inf)
    first, second = torch.cat([old, scored(q, v, other)], -1).softmax(-1).split([20, 12], -1)
    return mixed(first, v, table) + mixed(second, k, other)


@spelling()
def new_token_joined_to_the_keys(q, k, v, table, lens):
    k, v = (torch.cat([pages(c, table), q[:, None] + 1], 1) for c in (k, v))
    return dense(q, k, v, F.pad(live(table, lens), (0, 1), value=True))


@spelling()
def mask_after_the_shift(q, k, v, table, lens):
    scores = scored(q, k, table)
    scores = (scores - scores.amax(-1, keepdim=True)).masked_fill(
        ~live(table, lens)[:, None], -math.inf
    )
    return mixed(scores.softmax(-1), v, table)


@spelling()
def weights_zeroed_and_renormalised(q, k, v, table, lens):
    weights = scored(q, k, table).softmax(-1) * live(table, lens)[:, None]
    return mixed(weights / weights.sum(-1, keepdim=True).clamp(min=1e-9), v, table)


@spelling()
def exp_of_log_softmax(q, k, v, table, lens):
    bias = live(table, lens).float().log()
    return mixed((scored(q, k, table) + bias[:, None]).log_softmax(-1).exp(), v, table)


@spelling()
def results_given_by_out(q, k, v, table, lens):
    k, v = (pages(c, table).transpose(1, 2).flatten(0, 1) for c in (k, v))
    scores, out = q.new_empty(12, 1, 20), q.new_empty(12, 1, DIM)
    torch.bmm(q.view(12, 1, DIM), k.mT, out=scores)
    scores.view(3, HEADS, 20).masked_fill_(~live(table, lens)[:, None], -math.inf)
    return torch.bmm(scores.softmax(-1), v, out=out)


@spelling()
def everything_in_place(q, k, v, table, lens):
    scores = scored(q, k, table).clone().mul_(0.3)
    scores += torch.where(live(table, lens), 0.0, -math.inf)[:, None]
    scores -= scores.max(-1, keepdim=True).values
    scores.exp_()
    scores /= scores.sum(-1, keepdim=True)
    return mixed(scores, v, table)


@spelling()
def positions_by_cumsum(q, k, v, table, lens):
    positions = torch.ones(3, 20, dtype=torch.long).cumsum(-1) - 1
    slots = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
    k, v = (c.flatten(0, 1)[slots].repeat_interleave(2, 2) for c in (k, v))
    return dense(q, k, v, positions < lens[:, None])


@spelling()
def heads_repeated_by_a_tensor(q, k, v, table, lens):
    repeats = torch.full((KV,), 2)
    k, v = (c[table].flatten(1, 2).repeat_interleave(repeats, 2, output_size=4) for c in (k, v))
    return dense(q, k, v, live(table, lens))


@spelling()
def pages_by_take_along_dim(q, k, v, table, lens):
    at = table.long().view(-1, 1, 1, 1)
    k, v = (c.take_along_dim(at, 0).view(3, 20, KV, DIM).tile(1, 1, 2, 1) for c in (k, v))
    return dense(q, k, v, live(table, lens))


@spelling()
def ring_buffer_by_roll(q, k, v, table, lens):
    k, v = (pages(c, table).roll(3, 1) for c in (k, v))
    return dense(q, k, v, live(table, lens))


@spelling()
def rotary_keys_after_the_gather(q, k, v, table, lens):
    angles = (torch.arange(20)[:, None] * 0.1 ** torch.arange(DIM // 2)).repeat(1, 2)[:, None]
    k = pages(k, table)
    first, second = k.chunk(2, -1)
    k = k * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return dense(q, k, pages(v, table), live(table, lens))


@spelling()
def scores_by_mean_and_vecdot(q, k, v, table, lens):
    scores = (q[:, None] * pages(k, table)).mean(-1)
    weights = scores.masked_fill(~live(table, lens)[..., None], -math.inf).softmax(1)
    return torch.linalg.vecdot(weights[..., None], pages(v, table), dim=1)


@spelling()
def relative_bias_by_buckets(q, k, v, table, lens):
    distance = (lens[:, None] - 1 - torch.arange(20)).clamp(min=0)
    bias = F.embedding(distance.float().log1p().long(), q[0].T[:4]).transpose(1, 2)
    scores = F.softsign(scored(q, k, table)) + F.softplus(bias)
    return mixed(scores.masked_fill(~live(table, lens)[:, None], -1e9).softmax(-1), v, table)


@spelling()
def mask_built_row_by_row(q, k, v, table, lens):
    bias = torch.full((3, 1, 1, 20), -math.inf)
    for i, n in enumerate(LENS):
        bias[i, ..., :n] = 0
    k, v = (c[table].flatten(1, 2).transpose(1, 2) for c in (k, v))
    return F.scaled_dot_product_attention(q[:, :, None], k, v, bias, enable_gqa=True)


@spelling()
def chunks_merged_by_log_sum_exp(q, k, v, table, lens):
    scores = scored(q, k, table[:, :4]).masked_fill(~live(table, lens)[:, None, :16], -1e30)
    scores, v = scores.unflatten(-1, (2, 8)), pages(v, table[:, :4]).unflatten(1, (2, 8))
    parts = torch.einsum("bhcn,bcnhd->bhcd", scores.softmax(-1), v)
    return (parts * scores.logsumexp(-1).softmax(-1)[..., None]).sum(2)


@spelling()
def whole_pool_under_an_ownership_mask(q, k, v, table, lens):
    owned = torch.zeros(3, 23, dtype=torch.bool).scatter_(1, table.long(), True)
    k, v = (c.flatten(0, 1).repeat_interleave(2, 1).expand(3, -1, -1, -1) for c in (k, v))
    return dense(q, k, v, owned.repeat_interleave(PAGE, 1))


@spelling()
def latent_projected_after_the_gather(q, k, v, table, lens):
    up = v.view(-1, KV * DIM)[: 2 * HEADS * DIM]
    both = F.linear(k[table].flatten(1, 2).flatten(2), up).unflatten(-1, (HEADS, 2 * DIM))
    return dense(q, *both.split(DIM, -1), live(table, lens))


@spelling()
def pages_zeroed_in_place(q, k, v, table, lens):
    k, v, mask = pages(k, table), pages(v, table), live(table, lens)
    k[~mask], v[~mask] = 0, 0
    return dense(q, k, torch.nan_to_num(v), mask)


@spelling()
def zero_points(q, k, v, table, lens):
    k, v = ((pages(c, table) + lens[:, None, None, None]) * 0.1 for c in (k, v))
    return dense(q, k, v, live(table, lens))


@spelling()
def four_bit_pairs(q, k, v, table, lens):
    k, v = (pages(c.view(torch.uint8)[..., : DIM // 2], table) for c in (k, v))
    k, v = ((torch.stack([x & 15, x >> 4], -1).flatten(-2).float() - 8) / 8 for x in (k, v))
    return dense(q, k, v, live(table, lens))


@spelling("attention", "cache_write")
def functional_write_copied_back(q, k, v, table, lens):
    updated = k.view(-1, KV, DIM).index_copy(0, table[:, 0].long() * PAGE, q[:, :KV]).view_as(k)
    k.copy_(updated)
    return dense(q, pages(updated, table), pages(v, table), live(table, lens))


@spelling("cache_write")
def write_by_a_one_hot_choice(q, k, v, table, lens):
    slots = table[:, 0].long() * PAGE
    k.view(-1, KV, DIM)[slots] = torch.where(lens[:, None, None] > 3, q[:, :KV], k[table[:, 0], 0])


@spelling("cache_write", fullgraph=True)
def write_by_slices_of_items(q, k, v, table, lens):
    for i, block in enumerate(table[:, 0].tolist()):
        k[block][1:3].copy_(q[i].view(2, KV, DIM))


@spelling("block_copy", fullgraph=True)
def copy_by_a_loop_over_items(q, k, v, table, lens):
    for source, target in table[:, :2].tolist():
        for cache in (k, v):
            cache[target].copy_(cache[source])


@spelling("block_copy")
def copy_by_index_select(q, k, v, table, lens):
    for cache in (k, v):
        cache.index_copy_(0, table[:, 0].long(), cache.index_select(0, table[:, 1]))


def logits(q, k, table, lens, rectify=torch.relu):
    heads = rectify(q @ k[table][:, :, :, 0].flatten(1, 2).mT)
    return (heads * q[..., :1]).sum(1).masked_fill(~live(table, lens), -math.inf)


@spelling("indexer")
def indexer_by_argsort(q, k, v, table, lens):
    return logits(q, k, table, lens, torch.abs).sort(descending=True).values[:, :3]


@spelling("indexer")
def indexer_by_a_product_with_its_sign(q, k, v, table, lens):
    return logits(q, k, table, lens, lambda s: s * (s > 0)).topk(3).values


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("fn", "kinds", "fullgraph"), SPELLINGS)
def test_fuses_and_matches_eager(fn, kinds, fullgraph, dynamic):
    report = harness.check(fn, *inputs(), target="reference", dynamic=dynamic, fullgraph=fullgraph)
    found = harness.kinds(report)
    assert all(found.count(kind) >= kinds.count(kind) for kind in kinds), report.misses
    assert not report.misses


@pytest.mark.parametrize("target", ["cpu", "triton", "hpu"])
def test_a_weight_that_moves_is_a_product_of_its_own(target):
    if target == "triton":
        pytest.importorskip("triton")
    device = "cuda" if target == "triton" and torch.cuda.is_available() else "cpu"
    args = (x.to(device) for x in inputs())
    (match,) = harness.check(latent_projected_after_the_gather, *args, target=target).matches
    assert [type(step).__name__ for step in match.program.steps] == [
        "Matmul",
        "Attention",
        "Matmul",
    ]
    assert set(match.program.targets) == {target}
