"""Programs as JSON text, which is how a fused op carries its spec through the compile caches."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import torch

from compile_paged.ir import spec
from compile_paged.ir.expr import Axis, Expr, make, walk


def encode(program: spec.Program) -> str:
    numbers = {e: i for i, e in enumerate(walk(*spec.expressions(program)))}

    def plain(x: Any) -> Any:
        if isinstance(x, Expr):
            return {"e": numbers[x]}
        if isinstance(x, torch.dtype):
            return {"t": str(x).removeprefix("torch.")}
        if isinstance(x, tuple):
            return list(map(plain, x))
        if dataclasses.is_dataclass(x):
            return {type(x).__name__: {k: plain(v) for k, v in vars(x).items()}}
        return x

    nodes = [
        [e.op, plain(e.dtype), [numbers[a] for a in e.args], plain(e.attr), e.role] for e in numbers
    ]
    return json.dumps([nodes, plain(program)], separators=(",", ":"))


def decode(text: str) -> spec.Program:
    rows, program = json.loads(text)
    nodes: list[Expr] = []

    def typed(x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(typed, x))
        if not isinstance(x, dict):
            return x
        ((tag, body),) = x.items()
        if tag in ("e", "t"):
            return nodes[body] if tag == "e" else getattr(torch, body)
        return getattr(spec, tag)(**{k: typed(v) for k, v in body.items()})

    for op, dtype, args, attr, role in rows:
        nodes.append(make(op, typed(dtype), tuple(nodes[i] for i in args), typed(attr), Axis(role)))
    return typed(program)  # type: ignore[no-any-return]
