"""Hopper's asynchronous copies and products, in Gluon. Operands are 16 bits wide."""

from __future__ import annotations

import torch
import triton

from compile_paged.ir import algebra
from compile_paged.ir.expr import Expr
from compile_paged.lowering.triton import formats, printer, products
from compile_paged.lowering.triton.launch import Plan
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.source import Axis, Source

PUBLISH = "hopper.fence_async_shared()\ntl.debug_barrier()"  # shared memory, to the tensor cores
COMMIT = "hopper.async_copy.commit_group()"

# Gluon is experimental. With any other release the portable kernels run.
_RELEASES = ("3.6.", "3.9.")


def copyable(plan: Plan, dtype: torch.dtype, e: Expr, column: Expr) -> bool:
    """Whether `e` is runs of memory that can go straight to a product, 16 bytes at a time."""
    if plan.hardware.arch != 90 or plan.odd or not triton.__version__.startswith(_RELEASES):
        return False
    if e.op != "load" or e.dtype != dtype or dtype.itemsize != 2 or column.extent.attr % 16:
        return False
    rest = algebra.sub(e.args[1], column)
    return column not in rest.free and not any(c % 8 for c in algebra.terms(rest).values())


def copy_layout(warps: int) -> str:
    """Eight threads to a row, so that each has few addresses to work out."""
    return f"gl.BlockedLayout([1, 8], [4, 8], [{warps}, 1], [1, 0])"


def sum_layout(rows: int, columns: int, warps: int) -> str:
    """Warp groups that the rows have no use for share out the columns."""
    across = warps * 16 // rows
    instruction = [16, columns // across, 16]
    return f"gl.NVMMADistributedLayout([3, 0], {[warps // across, across]}, {instruction})"


def allocate(
    source: Source, dtype: torch.dtype, shape: list[int], initial: Value | None = None
) -> str:
    name, layout = source.fresh("held"), f"gl.NVMMASharedLayout({min(2 * shape[-1], 128)}, 16, 2)"
    arguments = f"{formats.type_name(dtype, source.hardware)}, {shape}, {layout}"
    source.emit(f"{name} = gl.allocate_shared_memory({arguments}{f', {initial}' * bool(initial)})")
    return name


def copy(outer: Scope, e: Expr, first: Axis, column: Expr, target: str) -> None:
    """Start to fill `target` with a tile of a load, and with zeros wherever a guard fails."""
    scope, axis = products.across(outer, e, first, column, products.depth(column, e.dtype))
    pointer = printer.address(scope, e.args[0], e.args[1], e.dtype)
    pointer = printer.whole(scope, pointer, first, axis)
    scope.report([pointer], first)
    mask = scope.mask(pointer.axes, pointer.checks)
    scope.source.emit(f"hopper.async_copy.async_copy_global_to_shared({target}, {pointer}, {mask})")


def await_copies(source: Source, outstanding: int) -> None:
    source.emit(f"hopper.async_copy.wait_group({outstanding})\ntl.debug_barrier()")


def release(source: Source, *rings: str) -> None:
    """No copy may land once a ring's memory has another use."""
    await_copies(source, 0)
    for ring in rings:
        source.emit(f"{ring}._keep_alive()")
