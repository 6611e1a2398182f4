#!/usr/bin/env python3
"""Fuse an unmodified transformers model: compile its `forward`, and call `generate`."""

from __future__ import annotations

import argparse
import sys
import time

import torch
from generate import PROMPTS, backend_log, load, progress


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--random-weights", action="store_true", help="a model of that size, with no download")
    add("--layers", type=int, help="keep only this many layers")
    add("--prompt", action="append", help="may be repeated")
    add("--tokens", type=int, default=48, help="most tokens to generate for each prompt")
    add("--cache", choices=["default", "static"], default="static")
    add("--context", type=int, default=2048, help="length of the static cache")
    add("--attention", choices=["sdpa", "eager"], default="sdpa")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(dtype="float32")  # in 16 bits, rounding alone changes greedy tokens
    cli = parser.parse_args(argv)

    torch.manual_seed(0)
    model, prompts, to_text = load(cli)
    model.to(cli.device).set_attn_implementation(cli.attention)
    rows = [torch.tensor(prompt, device=cli.device) for prompt in prompts]
    tokens, mask = (
        torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side="left")
        for x in (rows, [torch.ones_like(row) for row in rows])
    )

    static = {"cache_implementation": "static", "max_cache_len": cli.context}

    def generate() -> tuple[list[list[int]], float]:
        start = time.perf_counter()
        answers = model.generate(
            tokens,
            attention_mask=mask,
            do_sample=False,
            max_new_tokens=cli.tokens,
            disable_compile=True,  # on a GPU, `generate` would compile the model once more
            **static if cli.cache == "static" else {},
        )[:, tokens.shape[1] :]
        return answers.tolist(), answers.numel() / (time.perf_counter() - start)

    with progress("eager: generating"):
        expected, eager_speed = generate()
    model.forward = torch.compile(model.forward, backend="paged")
    with backend_log() as fused, progress("paged: compiling"):
        generate()
    answers, speed = generate()

    for text, answer in zip(cli.prompt or PROMPTS, answers, strict=True):
        print(f"\n> {text}\n{to_text(answer)}")
    print("", *fused, sep="\n")
    print(f"\nWith prefill: eager {eager_speed:.1f} tokens/s, paged {speed:.1f} tokens/s")
    print(f"paged: tokens {'equal' if answers == expected else 'DIFFER from'} eager's")
    return int(answers != expected)


if __name__ == "__main__":
    sys.exit(main())
