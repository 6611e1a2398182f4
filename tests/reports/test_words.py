"""Matches are described in the field's words."""

from pathlib import Path

import pytest
import torch
from corpus.run import load
from harness import fused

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
