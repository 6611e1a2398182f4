"""Near misses as a new user writes them: the right line, the cause, and advice that works.

In each function, `# here` marks the line that the report must name.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, fused, kinds
from samples import DIM, HEADS, PAGE, attend, batch, marked_line, masked, pages, sorted_scores


def returned_weights(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    weights = scores.softmax(-1)  # here
    return weights @ pages(v_cache, table), weights


def logged_mean(q, k_cache, v_cache, table, lens):
    scores = q @ pages(k_cache, table).mT
    spread = scores.std(-1)  # here
    out = masked(scores, lens).softmax(-1) @ pages(v_cache, table)
    return out, spread


def logged_maximum(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    return scores.softmax(-1) @ pages(v_cache, table), scores.amax(-1)


def softmax_over_heads(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    weights = scores.softmax(1)  # here
    return weights @ pages(v_cache, table)


def dropout_left_on(q, k_cache, v_cache, table, lens):
    weights = masked(q @ pages(k_cache, table).mT, lens).softmax(-1)
    weights = F.dropout(weights, 0.1)  # here
    return weights @ pages(v_cache, table)


def dropout_off(q, k_cache, v_cache, table, lens):
    weights = masked(q @ pages(k_cache, table).mT, lens).softmax(-1)
    return F.dropout(weights, 0.1, training=False) @ pages(v_cache, table)


def sdpa_dropout(q, k_cache, v_cache, table, lens):
    k, v = pages(k_cache, table), pages(v_cache, table)
    live = torch.arange(k.shape[2]) < lens[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, live, dropout_p=0.1)  # here


def sdpa(q, k_cache, v_cache, table, lens):
    k, v = pages(k_cache, table), pages(v_cache, table)
    live = torch.arange(k.shape[2]) < lens[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, live, dropout_p=0.0)


def double_softmax(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    weights = scores.double().softmax(-1)  # here
    return weights.float() @ pages(v_cache, table)


def normalised_keys(q, k_cache, v_cache, table, lens):
    k = pages(k_cache, table)
    k = F.layer_norm(k, (DIM,))  # here
    return masked(q @ k.mT, lens).softmax(-1) @ pages(v_cache, table)


def write_after_gather(q, k_cache, v_cache, table, lens, new):
    k, v = pages(k_cache, table), pages(v_cache, table)
    k_cache[table[:, 0], 0] = new  # here
    return masked((q + k_cache[0, 0, :, None]) @ k.mT, lens).softmax(-1) @ v


def write_last(q, k_cache, v_cache, table, lens, new):
    out = attend(q, k_cache, v_cache, table, lens)
    k_cache[table[:, 0], 0] = new
    return out


def pruned_weights(q, k_cache, v_cache, table, lens):
    weights = masked(q @ pages(k_cache, table).mT, lens).softmax(-1)
    weights = weights.clamp(min=1e-4)  # here
    return weights @ pages(v_cache, table)


def cumulative_decay(q, k_cache, v_cache, table, lens):
    scores = q @ pages(k_cache, table).mT
    scores = scores - scores.sigmoid().cumsum(-1)  # here
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def talking_heads(q, k_cache, v_cache, table, lens, mix):
    scores = q @ pages(k_cache, table).mT
    scores = torch.einsum("bhqn,hg->bgqn", scores, mix)  # here
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def top_scores_only(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    least = scores.topk(8).values[..., -1:]  # here
    scores = scores.masked_fill(scores < least, -math.inf)
    return scores.softmax(-1) @ pages(v_cache, table)


def normalised_values(q, k_cache, v_cache, table, lens):
    v = F.rms_norm(pages(v_cache, table), (DIM,))  # here
    return masked(q @ pages(k_cache, table).mT, lens).softmax(-1) @ v


def capped_by_atan(q, k_cache, v_cache, table, lens):
    scores = torch.atan(q @ pages(k_cache, table).mT)  # here
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def capped_by_tanh(q, k_cache, v_cache, table, lens):
    scores = torch.tanh(q @ pages(k_cache, table).mT)
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def keys_logged(q, k_cache, v_cache, table, lens):
    k = pages(k_cache, table)
    typical = k.median()  # here
    return masked(q @ k.mT, lens).softmax(-1) @ pages(v_cache, table), typical


def sigmoid_attention(q, k_cache, v_cache, table, lens):
    scores = masked(q @ pages(k_cache, table).mT, lens)
    weights = scores.sigmoid()  # here
    return weights @ pages(v_cache, table)


def wide_head(q, k_cache, v_cache, table, lens):
    scores = q @ pages(k_cache, table).mT  # here
    return masked(scores, lens).softmax(-1) @ pages(v_cache, table)


def whole_float64(q, k_cache, v_cache, table, lens):
    k, v = k_cache[table].flatten(1, 2), v_cache[table].flatten(1, 2)
    return F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2))  # here


def write_to_a_copy(q, k_cache, v_cache, table, lens, new):
    k_cache = k_cache.index_put((table[:, 0], lens % PAGE), new)  # here
    return attend(q, k_cache, v_cache, table, lens), k_cache


def write_in_place(q, k_cache, v_cache, table, lens, new):
    k_cache.index_put_((table[:, 0], lens % PAGE), new)
    return attend(q, k_cache, v_cache, table, lens)


def index_scores(q, k_cache, table, lens, weights):
    keys = k_cache[table].flatten(1, 2)
    logits = ((q @ keys.mT).relu() * weights[..., None]).sum(1)
    return logits.masked_fill(torch.arange(keys.shape[1]) >= lens[:, None], -math.inf)


def indexer_by_topk(*args):
    return index_scores(*args).topk(8).indices


def indexer_returns_heads(q, k_cache, table, lens, weights):
    keys = k_cache[table].flatten(1, 2)
    scores = (q @ keys.mT).relu()  # here
    return (scores * weights[..., None]).sum(1).topk(8).indices, scores


def with_extra(*shape):
    return lambda: (*batch(), torch.randn(shape) / shape[-1] ** 0.5)


def indexer_inputs():
    q, k_cache, _, table, lens = batch()
    return q[:, :, 0], k_cache[:, :, 0].clone(), table, lens, torch.rand(3, HEADS)


def case(fn, cause, advice, followed, inputs=batch, new_inputs=None, kind="attention"):
    """`followed` is the code once the advice is taken."""
    values = fn, kind, cause, advice, followed, inputs, new_inputs or inputs
    return pytest.param(*values, id=fn.__name__)


CASES = [
    case(sorted_scores, "`sort`", "pointwise", attend),
    case(returned_weights, "returned", "drop", attend),
    case(logged_mean, "`std`", "maximum", logged_maximum),
    case(softmax_over_heads, "softmax", "key axis", attend),
    case(dropout_left_on, "dropout", "eval", dropout_off),
    case(sdpa_dropout, "dropout", "dropout_p", sdpa),
    case(double_softmax, "float64", "float32", attend),
    case(whole_float64, "float64", "float32", whole_float64, lambda: batch(torch.float64), batch),
    case(normalised_keys, "layer_norm", "cache", attend),
    case(write_after_gather, "overwritten", "move", write_last, with_extra(3, HEADS, DIM)),
    case(
        write_to_a_copy,
        "copied",
        "in place",
        write_in_place,
        with_extra(3, HEADS, DIM),
        kind="cache_write",
    ),
    case(pruned_weights, "`clamp`", "softmax", attend),
    case(cumulative_decay, "`cumsum`", "pointwise", attend),
    case(talking_heads, "mixes the scores", "pointwise", attend, with_extra(HEADS, HEADS), batch),
    case(top_scores_only, "`topk`", "drop", attend),
    case(normalised_values, "`mean`", "before the cache write", attend),
    case(capped_by_atan, "`atan`", "`tanh`", capped_by_tanh),
    case(sigmoid_attention, "softmax", "softmax", attend),
    case(wide_head, "1024", "head", wide_head, lambda: batch(dim=1040), batch),
    case(
        indexer_returns_heads, "returned", "drop", indexer_by_topk, indexer_inputs, kind="indexer"
    ),
]


def report_on(fn, args):
    compiled, report = fused(fn, target="reference", fullgraph=True)
    with torch.no_grad():
        compiled(*args)
    return report


@pytest.mark.parametrize("fn, kind, cause, advice, followed, inputs, new_inputs", CASES)
def test_near_miss(fn, kind, cause, advice, followed, inputs, new_inputs):
    report = report_on(fn, inputs())
    assert kind not in kinds(report) or fn is indexer_returns_heads  # whose top-k is still fused
    (miss,) = report.misses
    assert miss.source == marked_line(fn), miss
    assert cause in miss.reason
    assert advice in miss.advice
    report = check(followed, *new_inputs(), target="reference", fullgraph=True)
    assert kind in kinds(report) and not report.misses


def test_pages_that_outlive_their_fused_op_are_a_miss():
    report = report_on(keys_logged, batch())
    (miss,) = report.misses
    assert kinds(report) == ["attention"] and miss.source == marked_line(keys_logged)
    assert "pages are still gathered" in miss.reason and "`median`" in miss.reason


def test_gradients_are_a_miss_that_no_grad_cures():
    q, *rest = batch()
    q.requires_grad_()
    compiled, report = fused(attend, target="reference")
    compiled(q, *rest)
    (miss,) = report.misses
    assert not report.matches and miss.source == marked_line(attend)
    assert "gradients" in miss.reason and "no_grad" in miss.advice
    assert kinds(check(attend, q, *rest, target="reference")) == ["attention"]


def classifier(x, weight):
    return (x @ weight).softmax(-1)


def router(x, gate, experts):
    weights, chosen = (x @ gate).softmax(-1).topk(2)
    outputs = torch.einsum("td,tkde->tke", x, experts[chosen])
    return (outputs * weights[..., None]).sum(1)


def dense_router(x, gate, experts):
    return torch.einsum("tk,td,kde->te", (x @ gate).softmax(-1), x, experts)


def embedding(tokens, table, weight):
    return (F.embedding(tokens, table) @ weight).log_softmax(-1)


def no_cache(x, wq, wk, wv):
    q, k, v = ((x @ w).unflatten(-1, (HEADS, -1)).transpose(1, 2) for w in (wq, wk, wv))
    return (q @ k.mT).softmax(-1) @ v, F.scaled_dot_product_attention(q, k, v, is_causal=True)


def pooling(x, query):
    return ((x @ query).softmax(1) * x).sum(1)


def mlp_top_k(x, up, down):
    return ((x @ up).relu() @ down).topk(3).indices


def sampling(logits, temperature):
    probabilities = (logits / temperature).softmax(-1).sort(-1, descending=True).values
    return probabilities.cumsum(-1) < 0.9


def randoms(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


ORDINARY = {
    classifier: randoms((6, DIM), (DIM, 10)),
    router: randoms((6, DIM), (DIM, 4), (4, DIM, DIM)),
    dense_router: randoms((6, DIM), (DIM, 4), (4, DIM, DIM)),
    embedding: lambda: [torch.randint(50, (2, 7)), torch.randn(50, DIM), torch.randn(DIM, 9)],
    no_cache: randoms((2, 7, DIM), *[(DIM, DIM)] * 3),
    pooling: randoms((2, 7, DIM), (DIM, 1)),
    mlp_top_k: randoms((2, 7, DIM), (DIM, 64), (64, 10)),
    sampling: randoms((2, 50), (2, 1)),
}


@pytest.mark.parametrize("fn", ORDINARY, ids=lambda fn: fn.__name__)
def test_ordinary_code_is_no_miss(fn):
    assert not report_on(fn, ORDINARY[fn]()).misses


def test_a_transformer_without_a_cache_is_no_miss():
    layer = torch.nn.TransformerEncoderLayer(DIM, HEADS, 64, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(50, DIM), layer, torch.nn.Softmax(-1))
    report = report_on(model, [torch.randint(50, (2, 7))])
    assert not report.misses and not report.matches
