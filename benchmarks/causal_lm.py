#!/usr/bin/env python3
"""An unmodified transformers model of Llama-3.2-1B's shapes, with random weights.

    default   a decode step over the cache that `generate` makes unless told otherwise
    static    one over a StaticCache, with CUDA graphs on a GPU, as `generate` compiles it
    serve     `generate_batch` over requests of many lengths. `paged+compile` compiles whole steps,
              and `flash` stands in for the flash-attn package, but for its decode-only kernel

Each entrant has processes of its own. The first starts with empty compile caches, and the others
with what the first left. A start is the time of the first compiled step.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import inspect
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

ENTRANTS = {
    "default": ["inductor", "paged"],
    "static": ["inductor", "paged"],
    "serve": ["sdpa", "flash", "paged", "paged+compile"],
}
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = LLAMA_1B | {"hidden_size": 512, "intermediate_size": 64, "vocab_size": 512}
ROUNDS = 4


def llama(cli: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    sizes = (TINY if cli.tiny else LLAMA_1B) | {"num_hidden_layers": cli.layers}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
    with torch.device(cli.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=cli.dtype)
    return model.eval().requires_grad_(False)


def fused_ops(job: Any) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job()
    return sum(event.name == "paged::attention" for event in profile.events())


def decode(cli: argparse.Namespace, scenario: str, backend: str) -> dict[str, float]:
    model, is_static = llama(cli), scenario == "static"
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    at, room = cli.context, cli.context + cli.steps * ROUNDS + 8
    tokens = torch.randint(512, (cli.batch, room), device=cli.device)
    kind = transformers.StaticCache if is_static else transformers.DynamicCache
    cache = kind(config=model.config, **{"max_cache_len": room} if is_static else {})
    shape = 2, cli.batch, model.config.num_key_value_heads, at, model.config.head_dim
    for i in range(cli.layers):
        for x in cache.update(*torch.randn(shape, dtype=model.dtype, device=cli.device), i):
            if not is_static:  # which spares a first graph of fixed sizes
                torch._dynamo.maybe_mark_dynamic(x, 2)

    def step(forward: Any, at: int, cache: Any = cache) -> tuple[float, Tensor]:
        if is_static:  # `generate` makes this mask before it calls the compiled model
            mask = (torch.arange(room, device=cli.device) <= at).repeat(cli.batch, 1, 1, 1)
        else:
            mask = tokens.new_ones(cli.batch, at + 1)
            torch._dynamo.maybe_mark_dynamic(mask, 1)
        new = tokens[:, at : at + 1].clone(memory_format=torch.contiguous_format)
        given = {"attention_mask": mask, "position_ids": torch.full_like(new, at)}
        given["cache" if is_renamed else "past_key_values"] = cache
        torch.get_device_module(cli.device).synchronize()
        began = time.perf_counter()
        logits = forward(new, **given).logits
        torch.get_device_module(cli.device).synchronize()
        return time.perf_counter() - began, logits.float().clone()

    want = step(model.forward, at, copy.deepcopy(cache))[1]
    began = time.perf_counter()
    if backend == "paged":
        import compile_paged  # noqa: F401  (registers the backend when run from a checkout)
    mode = "reduce-overhead" if is_static and cli.device == "cuda" else None
    compiled = torch.compile(model.forward, backend=backend, mode=mode)
    got = step(compiled, at)[1]
    result = {"start_s": time.perf_counter() - began}
    result["error"] = float((got - want).norm() / want.norm())
    result["fused"] = fused_ops(lambda: step(compiled, at + 1))  # before a CUDA graph hides them
    for i in range(2, 5):
        step(compiled, at + i)
    medians, at = [], at + 5
    for _ in range(ROUNDS):
        own = cache if is_static else copy.deepcopy(cache)  # so that its lengths come again
        with filelock.FileLock(cli.lock):
            times = [step(compiled, at + i, own)[0] for i in range(cli.steps)]
        medians.append(statistics.median(times) * 1e3)
        at += cli.steps * is_static
    return result | {"first_round_ms": medians[0], "step_ms": min(medians[1:])}


def flash_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **given: Any) -> Any:
    """transformers' way with FlashAttention on packed batches, with the copy of it in torch."""
    if cache := given.get("cache"):  # older versions leave the update to the attention
        k, v = cache.update(k, v, module.layer_idx, given["read_index"], given["write_index"])
    else:
        k, v = (x[0].transpose(0, 1) for x in (k, v))
    names = "cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k"
    sizes = [x["full_attention"] if isinstance(x := given[name], dict) else x for name in names]
    attend = torch.ops.aten._flash_attention_forward
    return attend(q[0].transpose(0, 1).contiguous(), k, v, *sizes, 0.0, True, False)[0][None], None


def serve(cli: argparse.Namespace, entrant: str) -> dict[str, float]:
    import compile_paged

    model, draw = llama(cli), random.Random(0)
    longest, new = 8 * cli.context, 4 * cli.steps
    lengths = [draw.randint(longest // 16, longest) for _ in range(cli.requests)]
    passes = [[draw.choices(range(512), k=n) for n in lengths] for _ in range(3)]
    how = transformers.CompileConfig(backend="paged", mode="default", dynamic=True)
    batching = transformers.ContinuousBatchingConfig(
        varlen_compile_config=how if entrant == "paged+compile" else None,
        num_blocks=sum(n + new + 256 for n in lengths) // 256 + 8,
        max_batch_tokens=2 * longest,
    )
    greedy = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)

    def run(prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
        began = time.perf_counter()
        results = model.generate_batch(prompts, greedy, batching, persistent_manager=True)
        return time.perf_counter() - began, [r.generated_tokens for r in results.values()]

    if entrant == "flash":
        name = "paged|flash_of_torch"
        transformers.AttentionInterface.register(name, flash_attention)
        model.config._attn_implementation = name
    is_ours = entrant.startswith("paged")
    with compile_paged.continuous_batching(model) if is_ours else contextlib.nullcontext():
        first, _ = run(passes[0])
        with filelock.FileLock(cli.lock):
            seconds, answers = min(map(run, passes[1:]))
    assert sum(map(len, answers)) == new * cli.requests, "some requests failed"
    return {"first_pass_s": first, "tokens_per_s": new * cli.requests / seconds}


@torch.no_grad()
def measure(cli: argparse.Namespace, scenario: str, entrant: str, folder: str) -> dict[str, float]:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton")
    return serve(cli, entrant) if scenario == "serve" else decode(cli, scenario, entrant)


def in_new_processes(cli: argparse.Namespace, scenario: str, entrant: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for start in ["cold"] + ["warm"] * cli.warm * (scenario != "serve"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
                result = process.submit(measure, cli, scenario, entrant, folder).result()
            shown = "  ".join(f"{name} {x:.5g}" for name, x in result.items())
            print(f"{scenario:8}{entrant:15}{start:6}{shown}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("scenarios", nargs="*", default=list(ENTRANTS))
    add("--device", choices=["cpu", "cuda"], default="cuda")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--batch", type=int, default=1)
    add("--context", type=int, default=128, help="tokens cached; prompts served have 8 times this")
    add("--steps", type=int, default=30, help="in a round; requests served ask for 4 times this")
    add("--requests", type=int, default=128)
    add("--layers", type=int, default=16)
    add("--tiny", action="store_true", help="a toy model, to try the script itself")
    add("--warm", type=int, default=1, help="how many warm starts follow the cold one")
    add("--jobs", type=int, default=1, help="entrants that start side by side")
    add("--lock", default=Path(tempfile.gettempdir(), "gpu.lock"), help="held while timing steps")
    add("--entrants", type=lambda text: text.split(","))
    cli = parser.parse_args()
    if unknown := {*cli.scenarios} - {*ENTRANTS}:
        parser.error(f"unknown scenario {min(unknown)!r}")
    multiprocessing.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    pairs = [(s, e) for s in cli.scenarios for e in ENTRANTS[s] if e in (cli.entrants or [e])]
    with ThreadPoolExecutor(cli.jobs) as pool:
        runs = [pool.submit(in_new_processes, cli, *pair) for pair in pairs]
        for run in as_completed(runs):
            if failure := run.exception():
                traceback.print_exception(failure)
    return int(any(run.exception() for run in runs))


if __name__ == "__main__":
    sys.exit(main())
