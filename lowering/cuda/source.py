"""A step's whole source file, and what its launches need to know."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from compile_paged.ir.expr import Expr
from compile_paged.lowering.cuda import pairs
from compile_paged.lowering.cuda.operands import Operand
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.tuning import Config

_PRODUCTS = {
    torch.bfloat16: "k16.f32.bf16.bf16",
    torch.float16: "k16.f32.f16.f16",
    torch.float8_e4m3fn: "k32.f32.e4m3.e4m3",
}


@dataclass(frozen=True)
class Planned:
    """Work that schedule.cuh deals out. With `features`, split units are merged."""

    counts: tuple[Expr, ...]  # of `Units`: unlike and alike points of the batch, tokens, group
    by_row: bool
    shares: bool  # requests may share a prefix
    features: int
    partial: int  # floats in a row of a partial result


@dataclass(frozen=True)
class Even:
    """Work whose parts all cost the same, and need no plan."""

    counts: tuple[Expr, ...]  # their product must fit in 32 bits


@dataclass(frozen=True)
class Source:
    text: str
    kernel: str
    config: Config
    schedule: Planned | Even
    arguments: tuple[Expr, ...]
    multiples: dict[Expr, int]  # buffers and static integers, and what must divide them
    narrow: bool  # the cache is loaded an element or two at a time
    slower: str | None = None  # why Triton is the better choice, if it is


def assemble(
    code: Code,
    config: Config,
    operands: torch.dtype,
    header: str,
    schedule: Planned | Even,
    cached: Sequence[Operand],
    **constants: int,
) -> Source:
    """`code` holds the `Spec` that `header` runs."""
    top = Code()
    constants |= {name.upper(): value for name, value in dataclasses.asdict(config).items()}
    top.constants("constexpr", **constants, SHARED=config.shared, ARGUMENTS=len(code.arguments))
    top.line(f'#define PRODUCT "{_PRODUCTS[operands]}"')
    top.line("#define TRANSPOSED(flags)" + ' ", " flags' * (operands in pairs.NAMES))
    top.line('#include "loader.cuh"')
    top.line(f"using Pair = {pairs.NAMES.get(operands, 'void')};")
    text = f'{top.text()}\n{code.text()}\n#include "{header}.cuh"\n'
    narrow = any(operand.is_narrow for operand in cached)
    arguments = tuple(code.arguments)
    return Source(text, f"paged_{header}", config, schedule, arguments, code.multiples, narrow)
