"""Functions that read the operands of products, for the structs of specs.h."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import Expr
from compile_paged.lowering.cpu import columns
from compile_paged.lowering.cpu.printer import Code

_IN_PLACE = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16"}


@contextmanager
def _reader(
    code: Code, name: str, parameters: str, bind_tile: Callable[[], None]
) -> Iterator[None]:
    with code.function(name, f"const Tile& tile, {parameters}, i64 pitch"):
        bind_tile()
        yield


def _fill(code: Code, row: str, axis: Expr, e: Expr) -> None:
    target = code.name("row")
    code.line(f"float* {target} = (float*)out + ({row}) * pitch;")
    for variables, (place, value) in columns.pieces([axis], [axis, e]):
        with code.loops(variables, value):
            code.line(f"{target}[{code.value(place)}] = {code.value(value)};")


def queries(
    code: Code,
    bind_tile: Callable[[], None],
    rows: Sequence[Expr],
    head: Expr | None,
    axis: Expr,
    e: Expr,
) -> str:
    name = code.name("query")
    with _reader(code, name, "float* out", bind_tile), code.count("0", "tile.rows") as r:
        code.unflatten(rows, f"tile.first + {r}")
        with code.loops([head] if head else [], e, simd=None):
            line = f"{r} * {code.value(head.extent)} + {code.value(head)}" if head else r
            _fill(code, line, axis, e)
    return name


def keyed(
    code: Code, bind_tile: Callable[[], None], key: Sequence[Expr], axis: Expr, e: Expr
) -> Callable[[], str]:
    """Prints the reader. The result prints its `Operand`, once the entry point is open."""
    name, start = code.name("read"), None
    if (
        e.op == "load"
        and e.dtype in _IN_PLACE
        and algebra.nonnegative(algebra.add(axis.extent, -1))
    ):
        rest = algebra.sub(e.args[1], axis)
        start = None if axis in rest.free | e.args[0].free else rest
    with _reader(code, name, "const Keys& keys, void* out", bind_tile):
        code.hoist(e)
        with code.count("0", "keys.count") as j:
            code.unflatten(key, f"keys.key[{j}]")
            if start is None:
                _fill(code, j, axis, e)
            else:
                code.line(f"((void**)out)[{j}] = &{code.element(e.args[0], e.dtype, start)};")
    storage = "COMPUTED" if start is None else _IN_PLACE[e.dtype]
    return lambda: f"{{{code.value(axis.extent)}, {storage}, {name}}}"
