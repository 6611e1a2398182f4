#!/usr/bin/env python3
"""Serve many requests with transformers' continuous batching, fused behind one line."""

from __future__ import annotations

import argparse
import itertools
import sys
import time

import torch
from generate import PROMPTS, backend_log, load, progress
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import compile_paged


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--random-weights", action="store_true", help="a model of that size, with no download")
    add("--layers", type=int, help="keep only this many layers")
    add("--prompt", action="append", help="may be repeated")
    add("--requests", type=int, default=32, help="the prompts are repeated to make this many")
    add("--tokens", type=int, default=32, help="tokens to generate for each request")
    add("--compile", action="store_true", help="compile whole steps, which takes minutes")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(dtype="float32")  # in 16 bits, rounding alone changes greedy tokens
    cli = parser.parse_args(argv)
    if min(cli.requests, cli.tokens) < 1:
        parser.error("--requests and --tokens must be at least 1")

    torch.manual_seed(0)
    model, prompts, to_text = load(cli)
    model.to(cli.device)
    requests = list(itertools.islice(itertools.cycle(prompts), cli.requests))
    greedy = GenerationConfig(max_new_tokens=cli.tokens, do_sample=False, eos_token_id=-1)
    pages = sum((len(request) + cli.tokens) // 256 + 2 for request in requests)

    def serve(config: CompileConfig | None) -> tuple[list[list[int]], float]:
        batching = ContinuousBatchingConfig(
            num_blocks=pages, max_batch_tokens=256, varlen_compile_config=config
        )
        start = time.perf_counter()
        results = model.generate_batch(requests, greedy, batching, warmup=False)
        answers = [result.generated_tokens for result in results.values()]
        return answers, sum(map(len, answers)) / (time.perf_counter() - start)

    with progress("transformers alone: serving"):
        expected, own_speed = serve(None)
    config = CompileConfig(backend="paged", mode="default", dynamic=True) if cli.compile else None
    with compile_paged.continuous_batching(model):
        with backend_log() as fused, progress("paged: compiling"):
            serve(config)
        answers, speed = serve(config)

    for text, answer in zip(cli.prompt or PROMPTS, answers, strict=False):
        print(f"\n> {text}\n{to_text(answer)}")
    print("", *fused, sep="\n")
    print(f"\n{cli.requests} requests: alone {own_speed:.0f} tokens/s, paged {speed:.0f} tokens/s")
    is_right = answers == expected and sum(map(len, answers)) == cli.requests * cli.tokens
    print(f"paged: tokens {'equal' if is_right else 'DIFFER from'} transformers' own")
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
