"""Unmodified transformers models, tiny and with random weights, over a static cache."""

import inspect
from collections import Counter

import harness
import pytest
import torch

transformers = pytest.importorskip("transformers")

IS_RENAMED = "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
KEYWORD = "cache" if IS_RENAMED else "past_key_values"
LAYERS, PROMPT, CAPACITY = 2, 9, 40
COMMON = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "eos_token_id": None,
    "bos_token_id": None,
    "initializer_range": 0.2,  # at the default, attention is so flat that a wrong key would pass
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": 12,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 3.0,
    },
    "gpt_oss": {**GROUPED, "sliding_window": 12, "num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v32": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": LAYERS,
        "kv_lora_rank": 24,
        "q_lora_rank": 20,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "head_dim": 8,
        "index_topk": 5,
        "index_head_dim": 16,
        "index_n_heads": 32,  # with few heads, ReLU leaves ties at zero
    },
}
# transformers has no SDPA path for Gemma-2's soft cap or for GPT-OSS's sinks.
VARIANTS = [(m, "eager") for m in MODELS]
VARIANTS += [(m, "sdpa") for m in ("llama", "qwen3", "deepseek_v32")]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def build(name, attention):
    config = transformers.AutoConfig.for_model(name, **COMMON, **MODELS[name])
    experts = {"experts_implementation": "batched_mm"} if name == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, **experts
    )
    return model.eval()


def left_padded():
    """Tokens for three prompts, and a mask as long as the cache."""
    starts = torch.tensor([[0], [4], [7]])
    mask = (torch.arange(CAPACITY) >= starts).long()
    return torch.randint(1, COMMON["vocab_size"], (3, CAPACITY)) * mask, mask


def step(model, cache, tokens, mask, span):
    """Logits for the tokens in `span` that are not padding."""
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, span]
    filled = mask * (torch.arange(CAPACITY) < span.stop)
    out = model(
        tokens[:, span].clone(),
        attention_mask=filled,
        position_ids=positions.clone(),
        **{KEYWORD: cache},
    )
    return out.logits[mask[:, span].bool()]


def assert_every_layer_fused(report, name):
    wanted = Counter(
        attention=LAYERS, cache_write=LAYERS, indexer=LAYERS * (name == "deepseek_v32")
    )
    short = wanted - Counter(match.kind for match in report.matches)
    assert not short, f"missing {dict(short)}: {[miss.reason for miss in report.misses]}"


def run_steps(name, attention, spans):
    """Runs the first span eagerly, which allocates the cache, and compares the others."""
    model, (tokens, mask) = build(name, attention), left_padded()
    caches = [transformers.StaticCache(model.config, max_cache_len=CAPACITY) for _ in range(2)]
    for cache in caches:
        step(model, cache, tokens, mask, spans[0])
    reports = []
    for span in spans[1:]:
        torch.compiler.reset()
        compiled, report = harness.fused(model, fullgraph=True)
        got = step(compiled, caches[0], tokens, mask, span)
        want = step(model, caches[1], tokens, mask, span)
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)
        reports.append(report)
    return reports


@pytest.mark.parametrize(("name", "attention"), VARIANTS)
def test_prefill_and_decode(name, attention):
    spans = slice(0, 2), slice(2, PROMPT), slice(PROMPT, PROMPT + 1)
    for report in run_steps(name, attention, spans):
        assert_every_layer_fused(report, name)


@pytest.mark.parametrize(("name", "attention"), [("gemma2", "eager"), ("gpt_oss", "eager")])
def test_decode_past_the_window(name, attention):
    """A full sliding layer rolls its whole cache, so there the write is no indexed store."""
    (report,) = run_steps(name, attention, [slice(0, 14), slice(14, 15)])
    assert sum(match.kind == "attention" for match in report.matches) == LAYERS
