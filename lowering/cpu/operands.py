"""Functions that read the operands of products, for the structs of specs.h."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from compile_paged.ir import algebra
from compile_paged.ir.expr import Expr, depends, find, holds
from compile_paged.lowering.cpu import columns
from compile_paged.lowering.cpu.printer import Code

_IN_PLACE = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16"}


@contextmanager
def _reader(
    code: Code, name: str, parameters: str, bind_tile: Callable[[], None]
) -> Iterator[None]:
    with code.function(name, f"const Tile& tile, {parameters}"):
        bind_tile()
        yield


def narrow(dtype: torch.dtype) -> int:
    """1 if operands that may be converted to `dtype` may be multiplied as bfloat16, else 0."""
    return int(holds(torch.bfloat16, dtype))


def _fill(code: Code, row: str, axis: Expr, e: Expr) -> None:
    target = code.name("row")
    code.line(f"float* {target} = out + ({row}) * pitch;")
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
    with _reader(code, name, "float* out, i64 pitch", bind_tile), code.count("0", "tile.rows") as r:
        code.unflatten(rows, f"tile.first + {r}")
        with code.loops([head] if head else [], e, simd=None):
            line = f"{r} * {code.value(head.extent)} + {code.value(head)}" if head else r
            _fill(code, line, axis, e)
    return name


def keyed(
    code: Code, bind_tile: Callable[[], None], key: Sequence[Expr], axis: Expr, e: Expr
) -> Callable[[], str]:
    """Prints the readers. The result prints their `Operand`, once the entry point is open."""

    @contextmanager
    def each_key(name: str, out: str, *body: Expr) -> Iterator[str]:
        with _reader(code, name, f"const Keys& keys, {out}", bind_tile):
            code.hoist(*body)
            with code.count("0", "keys.count") as j:
                code.unflatten(key, f"keys.key[{j}]")
                yield j

    row = next((x for x in find("load", e) if _is_row(x, axis) and depends(x, key)), None)
    storage = _IN_PLACE.get(e.dtype, "COMPUTED") if row is e else "COMPUTED"
    locate = compute = "nullptr"
    if row:
        locate, start = code.name("locate"), algebra.sub(row.args[1], axis)
        with each_key(locate, "const void** out", row.args[0], start) as j:
            code.line(f"out[{j}] = &{code.element(row.args[0], row.dtype, start)};")
    if storage == "COMPUTED":
        compute = code.name("compute")
        with each_key(compute, "float* out, i64 pitch", e) as j:
            _fill(code, j, axis, e)
    size = algebra.mul(axis.extent, row.dtype.itemsize if row else 0)
    return lambda: (
        f"{{{code.value(axis.extent)}, {storage}, {code.value(size)}, {locate}, {compute}}}"
    )


def _is_row(load: Expr, axis: Expr) -> bool:
    """Whether the load runs along memory with `axis`."""
    buffer, address = load.args
    return axis not in buffer.free | algebra.sub(address, axis).free
