#!/usr/bin/env python3
"""Serve a Llama-family model from a paged cache, in ordinary PyTorch.

Nothing here imports compile_paged: `torch.compile(model, backend="paged")` is the whole change.
"""

from __future__ import annotations

import argparse
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

PAGE = 16
BACKENDS = ["eager", "inductor", "paged"]
PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about a library at night.",
    "Explain in two sentences why an operating system divides memory into pages.",
    "I have three eggs, some flour, a little milk and half an hour. What can I cook for dinner?",
]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, pool: int) -> None:
        super().__init__()
        hidden, kv_heads, bias = (
            config.hidden_size,
            config.num_key_value_heads,
            config.attention_bias,
        )
        self.dim = config.head_dim
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * self.dim, bias)
        self.k_proj = nn.Linear(hidden, kv_heads * self.dim, bias)
        self.v_proj = nn.Linear(hidden, kv_heads * self.dim, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.dim, hidden, bias)
        # CUDA graphs may only update tensors whose address is fixed, as a buffer's is.
        for name in ("k_cache", "v_cache"):
            cache = torch.zeros(pool, PAGE, kv_heads, self.dim, dtype=config.dtype)
            self.register_buffer(name, cache, persistent=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, block_table: Tensor
    ) -> Tensor:
        q = rotate(self.q_proj(x).unflatten(-1, (-1, self.dim)), cos, sin)
        k = rotate(self.k_proj(x).unflatten(-1, (-1, self.dim)), cos, sin)
        v = self.v_proj(x).unflatten(-1, (-1, self.dim))

        blocks = block_table.gather(1, positions // PAGE)
        self.k_cache[blocks, positions % PAGE] = k
        self.v_cache[blocks, positions % PAGE] = v

        k = self.k_cache[block_table].flatten(1, 2)  # [batch, context, kv_heads, dim]
        v = self.v_cache[block_table].flatten(1, 2)
        visible = torch.arange(k.shape[1], device=x.device) <= positions[:, None, :, None]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: LlamaConfig, pool: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, pool)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """Shares the weights of `source`, a transformers model, and owns `pool` pages a layer."""

    def __init__(self, source: nn.Module, pool: int, context: int) -> None:
        super().__init__()
        config = source.config
        self.embed_tokens, self.lm_head = source.model.embed_tokens, source.lm_head
        self.layers = nn.ModuleList(Layer(config, pool) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers.load_state_dict(source.model.layers.state_dict(), assign=True)
        self.norm.load_state_dict(source.model.norm.state_dict(), assign=True)
        # Taking the table from transformers covers every kind of RoPE scaling.
        tables = source.model.rotary_emb(self.norm.weight, torch.arange(context)[None])
        for name, table in zip(("cos", "sin"), tables, strict=True):
            self.register_buffer(name, table[0, :, None, : config.head_dim // 2].contiguous())

    def forward(
        self, tokens: Tensor, positions: Tensor, block_table: Tensor, last: Tensor
    ) -> Tensor:
        """Cache `tokens` [batch, new], and return the greedy successor of column `last` [batch]."""
        x, cos, sin = self.embed_tokens(tokens), self.cos[positions], self.sin[positions]
        for layer in self.layers:
            x = layer(x, cos, sin, positions, block_table)
        x = x[torch.arange(x.shape[0], device=x.device), last]
        return self.lm_head(self.norm(x)).argmax(-1, keepdim=True)


def generate(
    prefill: Callable[..., Tensor],
    decode: Callable[..., Tensor],
    prompts: list[list[int]],
    block_table: Tensor,
    count: int,
) -> tuple[list[list[int]], float]:
    """`count` greedy tokens for each prompt, and the decode steps' tokens per second."""
    device = block_table.device
    lens = torch.tensor([len(prompt) for prompt in prompts], device=device)
    # Padding is cached past a prompt's end, where decoding overwrites it before it is visible.
    padded = nn.utils.rnn.pad_sequence([torch.tensor(p) for p in prompts], batch_first=True)
    positions = torch.arange(padded.shape[1], device=device).repeat(len(prompts), 1)
    # A CUDA graph reuses its output's memory, hence the clones.
    tokens = [prefill(padded.to(device), positions, block_table, lens - 1).clone()]
    only_column = torch.zeros_like(lens)
    tokens[0].cpu()  # wait for the device
    start = time.perf_counter()
    for step in range(count - 1):
        tokens.append(decode(tokens[-1], lens[:, None] + step, block_table, only_column).clone())
    answers = torch.cat(tokens, dim=1).tolist()
    return answers, len(prompts) * (count - 1) / (time.perf_counter() - start)


@contextmanager
def progress(label: str) -> Iterator[None]:
    """Show a running clock, as a first compile can take minutes."""
    done = threading.Event()
    with tqdm(desc=label, bar_format="{desc} {elapsed}", mininterval=0) as bar:

        def tick() -> None:
            while not done.wait(1 if sys.stderr.isatty() else 30):
                bar.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()


@contextmanager
def backend_log() -> Iterator[list[str]]:
    """Collect what the backend says: one line for each graph that it compiles."""
    lines: list[str] = []
    handler, logger = logging.Handler(), logging.getLogger("compile_paged")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def load(cli: argparse.Namespace) -> tuple[nn.Module, list[list[int]], Callable[..., str]]:
    """The transformers model, the prompts' tokens, and a function from tokens to text."""
    texts, dtype = cli.prompt or PROMPTS, getattr(torch, cli.dtype)
    depth = {"num_hidden_layers": cli.layers} if cli.layers else {}
    if cli.random_weights:
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=cli.layers or 30,
            num_attention_heads=9,
            num_key_value_heads=3,
            initializer_range=0.04,
            eos_token_id=None,
        )
        source = AutoModelForCausalLM.from_config(config, dtype=dtype)
        return source.eval(), [list(text.encode()) for text in texts], str

    config = AutoConfig.from_pretrained(cli.model, **depth)
    if config.model_type != "llama":
        sys.exit(f"--model must be a Llama, but {cli.model} is a {config.model_type}")
    source = AutoModelForCausalLM.from_pretrained(cli.model, config=config, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(cli.model)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    else:
        prompts = tokenizer(texts)["input_ids"]

    def to_text(tokens: list[int]) -> str:
        return tokenizer.decode(
            tokens[: [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)]
        )

    return source, prompts, to_text


def agrees(source: nn.Module, prompt: list[int], answer: list[int]) -> bool:
    """Whether transformers' own forward pass picks every token of `answer` greedily."""
    logits = source(torch.tensor([prompt + answer[:-1]], device=source.device)).logits
    return logits[0, len(prompt) - 1 :].argmax(-1).tolist() == answer


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--random-weights", action="store_true", help="a model of that size, with no download")
    add("--layers", type=int, help="keep only this many layers")
    add("--prompt", action="append", help="may be repeated")
    add("--tokens", type=int, default=48, help="tokens to generate for each prompt")
    add("--context", type=int, default=2048, help="tokens that each block table has room for")
    add("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    add("--compile-prefill", action="store_true", help="by default the one prefill runs eagerly")
    add("--check", action="store_true", help="compare float32 tokens with transformers' model")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    cli = parser.parse_args(argv)
    cli.dtype = cli.dtype or ("float32" if cli.check or cli.device == "cpu" else "bfloat16")
    if cli.check and cli.dtype != "float32":
        parser.error("--check needs --dtype float32: in 16 bits, rounding changes greedy tokens")
    if cli.tokens < 2:
        parser.error("--tokens must be at least 2")
    if cli.layers is not None and cli.layers < 1:
        parser.error("--layers must be at least 1")
    if cli.prompt and not all(cli.prompt):
        parser.error("--prompt must not be empty")
    return cli


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    cli = parse(argv)
    torch.manual_seed(0)
    source, prompts, to_text = load(cli)
    if (needed := max(map(len, prompts)) + cli.tokens) > cli.context:
        sys.exit(f"--context is {cli.context}, but the longest prompt and its answer take {needed}")
    width = -(-cli.context // PAGE)
    block_table = torch.randperm(len(prompts) * width).view(-1, width).to(cli.device)
    model = Llama(source, block_table.numel(), cli.context).to(cli.device)
    mode = "reduce-overhead" if block_table.is_cuda else None

    answers, speeds = {}, {}
    with backend_log() as fused:
        for backend in cli.backends:
            decode = model
            if backend != "eager":
                decode = torch.compile(model, backend=backend, mode=mode, dynamic=False)
            job = decode if cli.compile_prefill else model, decode, prompts, block_table
            for layer in model.layers:  # or a lost write would be hidden by the last backend's
                layer.self_attn.k_cache.zero_()
                layer.self_attn.v_cache.zero_()
            with progress(f"{backend}: {'warming up' if decode is model else 'compiling'}"):
                generate(*job, min(cli.tokens, 4))
            answers[backend], speeds[backend] = generate(*job, cli.tokens)

    for text, answer in zip(cli.prompt or PROMPTS, answers[cli.backends[-1]], strict=True):
        print(f"\n> {text}\n{to_text(answer)}")
    print("", *fused, sep="\n")
    print(f"\nDecoding {len(prompts)} prompts on {cli.device} in {cli.dtype}:")
    for backend, speed in speeds.items():
        print(f"  {backend:10}{speed:9.1f} tokens/s")
    if not cli.check:
        return 0
    source.to(cli.device)
    same = {b: all(map(agrees, [source] * len(prompts), prompts, answers[b])) for b in answers}
    for backend, equal in same.items():
        print(f"{backend}: tokens {'equal' if equal else 'DIFFER from'} transformers' own")
    return int(not all(same.values()))


if __name__ == "__main__":
    sys.exit(main())
