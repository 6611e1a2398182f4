"""Find out why an attention is not fused, follow the advice, and keep it fused.

python examples/debug_a_miss.py [--dump-dir FOLDER]
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor

import compile_paged

BATCH, HEADS, KV_HEADS, HEAD_DIM, PAGE, WIDTH = 4, 32, 8, 128, 16, 64


def scores_of(q: Tensor, k_cache: Tensor, table: Tensor, lens: Tensor) -> Tensor:
    k = k_cache[table].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, dim=2)
    scores = torch.einsum("bhd,bnhd->bhn", q, k) * HEAD_DIM**-0.5
    past_the_end = torch.arange(k.shape[1], device=q.device) >= lens[:, None, None]
    return scores.masked_fill(past_the_end, -torch.inf)


def mix(weights: Tensor, v_cache: Tensor, table: Tensor) -> Tensor:
    v = v_cache[table].flatten(1, 2).repeat_interleave(HEADS // KV_HEADS, dim=2)
    return torch.einsum("bhn,bnhd->bhd", weights, v)


def before(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention, and each head's largest score for monitoring."""
    scores = scores_of(q, k_cache, table, lens)
    largest = scores.sort(dim=-1).values[..., -1]
    return mix(scores.softmax(dim=-1), v_cache, table), largest


def after(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor
) -> tuple[Tensor, Tensor]:
    """The same results. The kernel keeps a running maximum anyway, so this one is free."""
    scores = scores_of(q, k_cache, table, lens)
    largest = scores.amax(dim=-1)
    return mix(scores.softmax(dim=-1), v_cache, table), largest


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dump-dir", help="also write each version's stages and HTML page here")
    folder = parser.parse_args(argv).dump_dir
    options = {"dump_dir": folder} if folder else {}

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q = torch.randn(BATCH, HEADS, HEAD_DIM)
        k_cache, v_cache = torch.randn(2, BATCH * WIDTH, PAGE, KV_HEADS, HEAD_DIM)
        table = torch.randperm(BATCH * WIDTH).view(BATCH, WIDTH)
        args = q, k_cache, v_cache, table, torch.tensor([1000, 37, 512, 200])

    print("Before:", compile_paged.explain(before, options=options)(*args), sep="\n")

    # This line belongs in your tests. With `verify` it checks the kernel's numbers too.
    report = compile_paged.assert_fuses(after, options=options | {"verify": True})(*args)
    print("\nAfter:", report, sep="\n")

    torch.testing.assert_close(after(*args), before(*args))
    if folder:
        print(f"\nOpen index.html in each folder of {folder}")


if __name__ == "__main__":
    main()
