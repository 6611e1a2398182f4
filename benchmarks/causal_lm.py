#!/usr/bin/env python3
"""An unmodified transformers model of Llama-3.2-1B's shapes, with random weights.

    default   a decode step over the cache that `generate` makes unless told otherwise
    static    one over a StaticCache, with CUDA graphs on a GPU, as `generate` compiles it
    serve     `generate_batch` over requests of many lengths

Each entrant has processes of its own. The first starts with empty compile caches, and the second
with what the first left. A start is the time of the first compiled step.
"""

from __future__ import annotations

import argparse
import contextlib
import inspect
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock

ENTRANTS = {
    "default": ["inductor", "paged"],
    "static": ["inductor", "paged"],
    "serve": ["sdpa", "sdpa+inductor", "paged"],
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
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = (TINY if cli.tiny else LLAMA_1B) | {"num_hidden_layers": cli.layers}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
    with torch.device(cli.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=cli.dtype)
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def alone(cli: argparse.Namespace) -> Iterator[None]:
    with filelock.FileLock(cli.lock):
        yield


def fused_ops(job: Any) -> int:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        job()
    return sum(event.name == "paged::attention" for event in profile.events())


def decode(cli: argparse.Namespace, scenario: str, backend: str) -> dict[str, float]:
    import torch
    import transformers

    model, is_static = llama(cli), scenario == "static"
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else None
    room = cli.context + cli.steps * ROUNDS + 8
    tokens = torch.randint(512, (cli.batch, room), device=cli.device)
    mask = torch.ones_like(tokens)
    kind = transformers.StaticCache if is_static else transformers.DynamicCache
    cache = kind(config=model.config, **{"max_cache_len": room} if is_static else {})

    def step(forward: Any, start: int, stop: int) -> tuple[float, torch.Tensor]:
        positions = torch.arange(start, stop, device=cli.device).repeat(cli.batch, 1)
        given = {keyword or "past_key_values": cache, "position_ids": positions}
        if is_static:  # `generate` makes this mask before it calls the compiled model
            live = torch.arange(room, device=cli.device) <= positions[..., None]
            given["attention_mask"] = live[:, None]
        else:
            given["attention_mask"] = mask[:, :stop].clone()
            torch._dynamo.maybe_mark_dynamic(given["attention_mask"], 1)
        new = tokens[:, start:stop].clone(memory_format=torch.contiguous_format)
        torch.get_device_module(cli.device).synchronize()
        began = time.perf_counter()
        logits = forward(new, **given, logits_to_keep=1).logits
        torch.get_device_module(cli.device).synchronize()
        return time.perf_counter() - began, logits.float().clone()

    at = cli.context
    step(model.forward, 0, at)
    for layer in [] if is_static else cache.layers:  # which spares a first graph of fixed sizes
        for tensor in (layer.keys, layer.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
    want = model(tokens[:, : at + 1], use_cache=False, logits_to_keep=1).logits.float()
    began = time.perf_counter()
    if backend == "paged":
        import compile_paged  # noqa: F401  (registers the backend when run from a checkout)
    mode = "reduce-overhead" if is_static and cli.device == "cuda" else None
    compiled = torch.compile(model.forward, backend=backend, mode=mode)
    got = step(compiled, at, at + 1)[1]
    result = {"start_s": time.perf_counter() - began}
    result["error"] = float((got - want).norm() / want.norm())
    steps = (step(compiled, i, i + 1)[0] for i in range(at + 1, room))
    if backend == "paged":  # before a CUDA graph hides the ops
        result["fused"] = fused_ops(lambda: next(steps))
    for _ in range(3):
        next(steps)
    medians = []
    for _ in range(ROUNDS):
        with alone(cli):
            medians.append(statistics.median(next(steps) for _ in range(cli.steps)))
    return result | {"step_ms": min(medians) * 1e3}


def serve(cli: argparse.Namespace, entrant: str) -> dict[str, float]:
    import transformers

    import compile_paged

    model, draw = llama(cli), random.Random(0)
    longest, new = 8 * cli.context, 4 * cli.steps
    lengths = [draw.randint(longest // 16, longest) for _ in range(cli.requests)]
    backend = {"paged": "paged", "sdpa+inductor": "inductor"}.get(entrant)
    how = backend and transformers.CompileConfig(backend=backend, mode=None, dynamic=True)
    batching = transformers.ContinuousBatchingConfig(
        varlen_compile_config=how,
        num_blocks=sum(n + new + 256 for n in lengths) // 256 + 8,
        max_batch_tokens=2 * longest,
    )
    greedy = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)

    def run() -> tuple[float, int]:
        prompts = [draw.choices(range(512), k=n) for n in lengths]  # which share no prefix
        began = time.perf_counter()
        results = model.generate_batch(prompts, greedy, batching, persistent_manager=True)
        return time.perf_counter() - began, sum(len(r.generated_tokens) for r in results.values())

    is_ours = entrant == "paged"
    with compile_paged.continuous_batching(model) if is_ours else contextlib.nullcontext():
        first, _ = run()
        with alone(cli):
            seconds, count = run()
    assert count == new * cli.requests, "some requests failed"
    return {"first_pass_s": first, "tokens_per_s": count / seconds}


def in_new_processes(cli: argparse.Namespace, scenario: str, entrant: str) -> bool:
    command = [sys.executable, __file__, *sys.argv[1:], "--only", scenario, entrant]
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
        for start in ["cold"] if scenario == "serve" else ["cold", "warm"]:
            done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
            shown = done.stderr[-2000:] if done.returncode else done.stdout.splitlines()[-1]
            print(f"{scenario:8}{entrant:15}{start:6}{shown}", flush=True)
            if done.returncode:
                return False
    return True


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
    add("--jobs", type=int, default=1, help="entrants that start side by side")
    add("--lock", default=Path(tempfile.gettempdir(), "gpu.lock"), help="held while timing steps")
    add("--only", nargs=2, metavar=("SCENARIO", "ENTRANT"), help="in this process")
    cli = parser.parse_args()
    if unknown := {*cli.scenarios} - {*ENTRANTS}:
        parser.error(f"unknown scenario {min(unknown)!r}")
    if cli.only:
        import torch

        sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
        with torch.no_grad():
            result = serve(cli, cli.only[1]) if cli.only[0] == "serve" else decode(cli, *cli.only)
        print(json.dumps({name: round(x, 3) for name, x in result.items()}))
        return 0
    pairs = [(scenario, entrant) for scenario in cli.scenarios for entrant in ENTRANTS[scenario]]
    with ThreadPoolExecutor(cli.jobs) as pool:
        return int(not all(list(pool.map(lambda pair: in_new_processes(cli, *pair), pairs))))


if __name__ == "__main__":
    sys.exit(main())
