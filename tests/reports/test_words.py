"""Matches are described in the field's words."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from corpus.run import load
from harness import fused
from samples import DIM, HEADS, batch, masked, pages

DESCRIPTIONS = {
    "attention/alibi": "GQA 8/4, head 32, page 16, ALiBi; reads keys [0, seq_lens)",
    "attention/embedding_mqa_head_80": "MQA 6/1, head 80, page 8;",
    "attention/fp8_per_tensor_scale": "GQA 8/2, head 64, page 16, FP8 per tensor;",
    "attention/int8_per_token_scale": "int8 per token;",
    "attention/packed_varlen": "GQA 8/2, head 32, page 16, packed batch, causal;",
    "attention/sinks": "page 16, sinks;",
    "attention/sliding_window_all_layers": "window 20; reads keys [seq_lens - 20, seq_lens)",
    "attention/soft_cap_kv_in_block": "soft cap 2.5;",
    "attention/speculative_causal": "GQA 6/2, head 32, page 16, 4 queries a request, causal, log-",
    "attention/static_cache_dense_mask": "GQA 8/2, head 32, dense cache;",
    "attention/token_table": "token table",
    "attention/torch_gather_narrow_values": "MHA 4/4, head 48 (values 32)",
    "indexer/paged_decode": "8 heads, head 64, page 16, FP8 per token, top-24;",
    "mla/expand_context": "FP8 rows",
    "mla/sparse_topk_indices": "MLA 8 heads, latent 64+16, sparse over 24 listed keys, page 16;",
    "serving/flat_block_list": "flat block list, page 16;",
    "serving/loop_item_lengths": "a loop's requests share one launch",
    "writes/fp8_per_token_scale": "v_scales, quantises to FP8 with scales of its own; 4 writes",
}


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_description(name):
    case = load(Path(__file__).parents[1] / "corpus" / f"{name}.py")
    compiled, report = fused(case.fn, target="reference", fullgraph=True)
    with torch.no_grad():
        compiled(*case.inputs(1, torch.device("cpu"), torch.float32))
    assert DESCRIPTIONS[name] in report.matches[0].description


def described(fn, *args):
    compiled, report = fused(fn, target="reference", fullgraph=True)
    with torch.no_grad():
        compiled(*args)
    (match,) = report.matches
    return match.description


LOOKALIKES = {  # a change to the scores, what is true of it, and what is not
    "parity": (lambda s, n, last: s + n % 2, "depend on position", "ALiBi"),
    "by_position": (lambda s, n, last: s * n, "depend on position", "ALiBi"),
    "gelu": (lambda s, n, last: F.gelu(s, approximate="tanh"), "page 16;", "soft cap"),
    "first_32": (lambda s, n, last: s.masked_fill(n >= 32, -torch.inf), "a bound", "[0, lens)"),
    "chunk": (
        lambda s, n, last: s.masked_fill(n // 16 != last // 16, -torch.inf),
        "reads keys between bounds set by lens",
        "//",
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_nothing_is_called_what_it_only_resembles(name):
    change, true, false = LOOKALIKES[name]

    def fn(q, k_cache, v_cache, table, lens):
        scores = change(
            q @ pages(k_cache, table).mT, torch.arange(80), lens[:, None, None, None] - 1
        )
        return masked(scores, lens).softmax(-1) @ pages(v_cache, table)

    description = described(fn, *batch())
    assert true in description and false not in description


def test_folded_groups_under_a_two_way_mask():
    def fn(q, k, v, start):
        near = (torch.arange(48) - start - torch.arange(3)[:, None]).abs() < 5
        k, v = (x.repeat_interleave(2, 1).flatten(0, 1) for x in (k, v))
        return torch.bmm(q.flatten(0, 1), k.mT).where(near, -torch.inf).softmax(-1) @ v

    k, v = (torch.randn(4, 2, 48, DIM) for _ in range(2))
    description = described(fn, torch.randn(4, 4, 3, DIM), k, v, torch.tensor(20))
    assert "GQA 4/2" in description and "3 queries" in description
    assert "causal" not in description and "where" not in description


def test_rows_are_not_called_heads_or_queries_on_a_guess():
    def by_head(q, k, v, ends):
        dead = torch.arange(48) >= ends[:, :, None, None]
        return (q @ k.mT).masked_fill(dead, -torch.inf).softmax(-1) @ v

    def projected(x, k, v):
        q = (x @ torch.ones(DIM, 4 * DIM)).unflatten(-1, (4, DIM)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    k, v = (torch.randn(2, 1, 48, DIM) for _ in range(2))
    ends = torch.randint(1, 48, (2, 4))
    assert "1 KV head for 4 rows" in described(by_head, torch.randn(2, 4, 1, DIM), k, v, ends)
    description = described(projected, torch.randn(2, 5, DIM), k, v)
    assert "MQA 4/1" in description and "5 queries" in description


def test_packed_keys():
    def fn(q, words, v):
        codes = (words[..., None] >> torch.arange(0, 32, 4)) & 15
        return (q @ codes.flatten(-2).float().mT).softmax(-1) @ v

    words = torch.randint(2**30, (2, HEADS, 24, DIM // 8), dtype=torch.int32)
    q, v = torch.randn(2, HEADS, 1, DIM), torch.randn(2, HEADS, 24, DIM)
    assert "packed in int32" in described(fn, q, words, v)
