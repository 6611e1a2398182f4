"""An indexer's ranks and outputs as the `Ranking` of topk.cuh."""

from __future__ import annotations

from compile_paged.ir.expr import Expr, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import COLUMN, LOGIT, RUN_VALUE, Indexer, expressions
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cxx.formats import STORED

_CALL = "const Call& call"
_DEPTH = 32  # logits that a thread holds


def define(code: Code, step: Indexer, axes: list[Expr], window: tuple[Expr, Expr, Expr]) -> None:
    """Rows are counted over `axes`. `window` is the workspace, its first row and its pitch."""
    assert step.rank
    logits, first, pitch = window

    def bind_row() -> None:
        code.unflatten(axes, f"{code.value(first)} + blockIdx.x")
        if step.runs:
            code.bind(RUN_VALUE, code.value(step.runs.value))

    with code.struct("Ranking"):
        code.constants("static constexpr", CHECKS=bool(find(Op.INDEX, *expressions(step.outputs))))
        for name, axis in (("ranks", step.rank), ("width", step.key)):
            with code.function(f"i32 {name}({_CALL})"):
                code.line(f"return {code.value(axis.extent)};")
        with code.function(f"u32* row({_CALL})"):
            code.line(f"return (u32*){code.value(logits)} + i64(blockIdx.x) * {code.value(pitch)};")
        with code.function(f"Range range({_CALL})", checks="false"):
            bind_row()
            code.give(["true", *(f"i32({code.value(e)})" for e in (step.lo, step.hi))])
        with code.function(f"void store({_CALL}, i32 rank, i32 column, float logit)"):
            bind_row()
            for e, name in ((step.rank, "rank"), (COLUMN, "column"), (LOGIT, "logit")):
                code.bind(e, name)
            for output in step.outputs:
                value = code.stored(output.value, output.dtype)
                start = f"({STORED[output.dtype]}*){code.value(output.buffer)}"
                code.line(f"({start})[{code.value(output.address)}] = {value};")


def threads(rows: int, width: int, processors: int) -> int:
    """Two programs on a multiprocessor hide each other's waits, but one holds twice the row."""
    return 1024 if rows <= processors or width > 512 * _DEPTH else 512
