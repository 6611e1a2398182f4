#!/usr/bin/env python3
"""Time a decode step of a Llama-3-8B-shaped model with random weights.

    ragged        64 requests of 512 to 4096 tokens in a paged cache
    long          1 request of 32768 tokens in a paged cache
    static_cache  transformers' own layers; 8 requests fill 512 of a StaticCache's 8192 tokens
    host          host time that one more fused attention adds to a call, with no CUDA graph

One layer is compiled and serves them all. It is checked against eager, and then the whole step is
captured as one CUDA graph and timed as in run.py. FlashInfer's planning is left out. A run with
`--layers 1` needs little memory and fills the compile caches, so several can prepare at once.
"""

from __future__ import annotations

import argparse
import gc
import inspect
import json
import logging
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import peers
import torch
import torch.nn.functional as F
from run import MAX_ERROR, cpu_seconds, error, gpu_seconds, scratch_mib
from torch import Tensor
from workloads import BF16, paged_batch

import compile_paged  # noqa: F401  (registers the backend when run from a checkout)

PAGE = 16
ENTRANTS = ["paged", "flashinfer", "inductor"]


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    feed_forward: int = 14336
    vocabulary: int = 128256
    shrink: int = 1  # divides context lengths


TINY = Shape(3, 128, 4, 2, 32, 256, 512, shrink=32)


@dataclass
class Stack:
    """A model's layers: `x = layer(x, *arguments[i])`. `reference` is `layer` in plain PyTorch."""

    batch: int
    layer: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    arguments: list[tuple[Any, ...]]


def matrix(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=BF16).normal_(std=columns**-0.5)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps=1e-5)


def plain_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor
) -> Tensor:
    k, v = k_cache[table].flatten(1, 2), v_cache[table].flatten(1, 2)
    scores = torch.einsum("bhgd,bnhd->bhgn", q.unflatten(1, (k.shape[2], -1)), k).float()
    dead = torch.arange(k.shape[1], device=q.device) >= lens[:, None, None, None]
    probs = (scores * q.shape[-1] ** -0.5).masked_fill(dead, -torch.inf).softmax(-1)
    return torch.einsum("bhgn,bnhd->bhgd", probs.to(q.dtype), v).flatten(1, 2)


def flashinfer_attention(shape: Shape, table: Tensor, lens: Tensor) -> Callable[..., Tensor]:
    """`plain_attention` as a custom op over one plan, which all layers share."""
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        peers.workspace(), use_tensor_cores=True
    )
    sizes = shape.heads, shape.kv_heads, shape.dim, PAGE
    wrapper.plan(*peers.page_lists(table, lens, PAGE), *sizes, q_data_type=BF16, kv_data_type=BF16)

    @torch.library.custom_op(f"benchmark::flashinfer_batch_{len(lens)}", mutates_args=())
    def decode(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        return wrapper.run(q, (k_cache, v_cache))

    decode.register_fake(lambda q, k_cache, v_cache: q.new_empty(q.shape))
    return lambda q, k_cache, v_cache, table, lens: decode(q.contiguous(), k_cache, v_cache)


def paged_layer(
    attention: Callable[..., Tensor], x: Tensor, own: dict[str, Tensor], step: dict[str, Tensor]
) -> Tensor:
    kv_heads, dim = own["k_cache"].shape[2:]
    qkv = F.linear(norm(x, own["attention_norm"]), own["qkv"]).unflatten(1, (-1, dim))
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    cos, sin = step["cos"], step["sin"]
    qk = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    own["k_cache"][step["blocks"], step["offsets"]] = qk[:, -kv_heads:]
    own["v_cache"][step["blocks"], step["offsets"]] = qkv[:, -kv_heads:]
    mixed = attention(
        qk[:, :-kv_heads], own["k_cache"], own["v_cache"], step["table"], step["lens"]
    )
    x = x + F.linear(mixed.flatten(1), own["out"])
    gate, up = F.linear(norm(x, own["mlp_norm"]), own["gate_up"]).chunk(2, dim=-1)
    return x + F.linear(F.silu(gate) * up, own["down"])


def fill(keys: Tensor, values: Tensor) -> None:
    """Large keys make attention sharp, so that a wrong one shows in the layer's output."""
    keys.normal_(std=3)
    values.normal_()


def paged_stack(shape: Shape, entrant: str, *, batch: int, shortest: int, longest: int) -> Stack:
    table, lens, pool = paged_batch(batch, shortest // shape.shrink, longest // shape.shrink, PAGE)
    last = lens.long()[:, None] - 1
    angle = (last * 5e5 ** (-torch.arange(0, shape.dim, 2) / shape.dim))[:, None]
    step = {
        "table": table,
        "lens": lens,
        "blocks": table.gather(1, last // PAGE).flatten(),
        "offsets": last.flatten() % PAGE,
        "cos": angle.cos().to(BF16),
        "sin": angle.sin().to(BF16),
    }

    def own() -> dict[str, Tensor]:
        k, v = (torch.empty(pool, PAGE, shape.kv_heads, shape.dim, dtype=BF16) for _ in range(2))
        fill(k, v)
        return {
            "k_cache": k,
            "v_cache": v,
            "attention_norm": torch.ones(shape.hidden, dtype=BF16),
            "mlp_norm": torch.ones(shape.hidden, dtype=BF16),
            "qkv": matrix((shape.heads + 2 * shape.kv_heads) * shape.dim, shape.hidden),
            "out": matrix(shape.hidden, shape.heads * shape.dim),
            "gate_up": matrix(2 * shape.feed_forward, shape.hidden),
            "down": matrix(shape.hidden, shape.feed_forward),
        }

    by_hand = entrant == "flashinfer"
    attention = flashinfer_attention(shape, table, lens) if by_hand else plain_attention

    def layer(x: Tensor, own: dict[str, Tensor], step: dict[str, Tensor]) -> Tensor:
        return paged_layer(attention, x, own, step)

    arguments = [(own(), step) for _ in range(shape.layers)]
    return Stack(batch, layer, partial(paged_layer, plain_attention), arguments)


def transformers_stack(shape: Shape, entrant: str, *, batch: int, filled: int, room: int) -> Stack:
    from transformers import LlamaConfig, StaticCache
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

    filled, room = filled // shape.shrink, room // shape.shrink
    config = LlamaConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.feed_forward,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_hidden_layers=1,
        attn_implementation="sdpa",
    )
    rotary = LlamaRotaryEmbedding(config)(matrix(1, 1), torch.full((batch, 1), filled))
    # An input of the compiled graph, as it is under `generate`.
    mask = (torch.arange(room) <= filled).repeat(batch, 1, 1, 1)
    renamed = "cache" in inspect.signature(LlamaDecoderLayer.forward).parameters
    keyword = "cache" if renamed else "past_key_values"

    def own() -> tuple[torch.nn.Module, StaticCache]:
        """Each is layer 0 of a cache of its own, since a graph is specialised on that index."""
        cache = StaticCache(config=config, max_cache_len=room)
        k, v = (torch.empty(batch, shape.kv_heads, filled, shape.dim, dtype=BF16) for _ in range(2))
        fill(k, v)
        cache.update(k, v, 0)
        return LlamaDecoderLayer(config, 0).to(BF16).eval(), cache

    def layer(x: Tensor, module: torch.nn.Module, cache: StaticCache) -> Tensor:
        return module(x[:, None], mask, position_embeddings=rotary, **{keyword: cache})[:, 0]

    return Stack(batch, layer, layer, [own() for _ in range(shape.layers)])


STACKS = {
    "ragged": partial(paged_stack, batch=64, shortest=512, longest=4096),
    "long": partial(paged_stack, batch=1, shortest=32768, longest=32768),
    "static_cache": partial(transformers_stack, batch=8, filled=512, room=8192),
}


def time_step(scenario: str, shape: Shape, entrant: str, device: str) -> dict[str, Any]:
    with torch.device(device):
        stack = STACKS[scenario](shape, entrant)
        embedding = torch.randn(shape.vocabulary, shape.hidden, dtype=BF16)
        head, final = matrix(shape.vocabulary, shape.hidden), torch.ones(shape.hidden, dtype=BF16)
        tokens = torch.randint(shape.vocabulary, (stack.batch,))
    backend = "paged" if entrant == "paged" else "inductor"
    layer = torch.compile(stack.layer, backend=backend, dynamic=False, fullgraph=True)

    start, x = time.perf_counter(), embedding[tokens]
    got = layer(x, *stack.arguments[0])  # first, so that eager's cache write cannot help it
    result = {"first_call_s": time.perf_counter() - start}
    result["error"] = error(stack.reference(x, *stack.arguments[0]) - x, got - x)
    if not result["error"] <= MAX_ERROR:
        raise ArithmeticError(f"a layer differs from eager by {result['error']:.3f}")

    def step() -> Tensor:
        x = embedding[tokens]
        for arguments in stack.arguments:
            x = layer(x, *arguments)
        return F.linear(norm(x, final), head).argmax(-1)

    if device == "cuda":
        result["peak_mib"] = scratch_mib(step)
    seconds = (gpu_seconds if device == "cuda" else cpu_seconds)(step)
    return result | {"us": seconds * 1e6, "tokens_per_s": stack.batch / seconds}


def time_host(shape: Shape, device: str) -> dict[str, Any]:
    """Chains of two lengths differ only by fused ops. On a CPU this counts the kernels too."""
    with torch.device(device):
        table, lens, pool = paged_batch(4, 512 // shape.shrink, 4096 // shape.shrink, PAGE)
        q = torch.randn(4, shape.heads, shape.dim, dtype=BF16)
        k, v = (torch.randn(pool, PAGE, shape.kv_heads, shape.dim, dtype=BF16) for _ in range(2))

    def chain(q: Tensor, count: int) -> Tensor:
        for _ in range(count):
            q = plain_attention(q, k, v, table, lens)
        return q

    compiled = torch.compile(chain, backend="paged", dynamic=False, fullgraph=True)

    def microseconds(count: int) -> float:
        times = []
        for _ in range(200):
            torch.get_device_module(device).synchronize()  # an idle queue never blocks a launch
            start = time.perf_counter()
            compiled(q, count)
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    short, long = microseconds(1), microseconds(9)
    return {"us": (long - short) / 8, "call_with_one_op_us": short}


def measure(scenario: str, entrant: str, shape: Shape, device: str) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    logger, log = logging.getLogger("compile_paged"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        if scenario == "host":
            result = time_host(shape, device)
        else:
            result = time_step(scenario, shape, entrant, device)
        if entrant == "paged":
            result["graphs"] = said = [record.getMessage() for record in log.buffer]
            if not said or not all("fused" in line and "attention (" in line for line in said):
                raise RuntimeError(f"attention was not fused: {said}")
        return result
    except Exception as failure:  # one entrant's failure must not cost the others' results
        traceback.print_exc()
        return {"failed": f"{type(failure).__name__}: {failure}"[:400]}
    finally:
        logger.removeHandler(log)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", default=[*STACKS, "host"])
    parser.add_argument("--entrants", type=lambda text: text.split(","), default=ENTRANTS)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script itself")
    parser.add_argument("--json", type=Path)
    cli = parser.parse_args(argv)
    if unknown := {*cli.scenarios} - {*STACKS, "host"} or {*cli.entrants} - {*ENTRANTS}:
        parser.error(f"unknown scenario or entrant: {', '.join(sorted(unknown))}")
    if cli.device == "cpu" and not cli.tiny:
        parser.error("the full model is for a GPU: pass --tiny")
    shape = TINY if cli.tiny else Shape()
    shape = replace(shape, layers=cli.layers or shape.layers)

    hardware = torch.cuda.get_device_name() if cli.device == "cuda" else "CPU"
    title = f"{hardware}, torch {torch.__version__}, {shape.layers} layers of width {shape.hidden}"
    print(title)
    rows: dict[str, dict[str, Any]] = {}
    for scenario in cli.scenarios:
        by_hand = ["flashinfer"] if cli.device == "cuda" and scenario != "static_cache" else []
        possible = ["paged"] if scenario == "host" else ["paged", "inductor", *by_hand]
        for entrant in (entrant for entrant in cli.entrants if entrant in possible):
            with torch.no_grad():
                result = measure(scenario, entrant, shape, cli.device)
            rows.setdefault(scenario, {})[entrant] = result
            shown = result.get("failed") or f"{result['us']:10.1f} us"
            print(f"{scenario:14}{entrant:12}{shown}", flush=True)
            if cli.json:
                cli.json.write_text(json.dumps({"machine": title, "rows": rows}, indent=1))
            gc.collect()  # the next entrant needs the memory
    return int(any("failed" in result for row in rows.values() for result in row.values()))


if __name__ == "__main__":
    sys.exit(main())
