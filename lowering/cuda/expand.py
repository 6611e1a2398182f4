"""MLA's context expansion as the `Spec` of expand.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import Expr, const, slot, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Expand, Store, dot_slot
from compile_paged.lowering.cuda import pairs, tuning
from compile_paged.lowering.cuda.operands import Lines, Operand
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.source import Even, Source, assemble
from compile_paged.lowering.cuda.tuning import Unfit


def generate(step: Expand) -> Source:
    depth = step.axis.extent
    if step.operands not in pairs.NAMES or depth.op != Op.CONST or depth.attr % 16:
        raise Unfit("it multiplies only 16-bit rows whose length is a multiple of 16")
    if not 0 < depth.attr <= 512 or not step.products:
        raise Unfit("it holds rows of up to 512 elements")
    code = Code()

    def lines(variables: Sequence[Expr]) -> Lines:
        return Lines("bool on", lambda _: code.unflatten(variables, "line"))

    rows = Operand(code, step.row, step.axis, step.operands)
    rows.define("Rows", lines(step.rows))
    for i, product in enumerate(step.products):
        store = product.store
        start = _start(code, store, 64)
        Operand(code, product.weight, step.axis, step.operands).define(
            f"Weights{i}", lines(store.columns)
        )
        with code.struct(f"Product{i}"):
            code.line(f"using Weights = Weights{i};")
            code.constants("static constexpr", BLOCKS=scalar.count(store.columns).attr // 64)
            _store(code, step, store, start)
    for i, copy in enumerate(step.copies):
        start, outer = _start(code, copy, 8), (*step.rows, *copy.columns[:-1])
        Operand(code, copy.value, copy.columns[-1], copy.dtype).define(f"Source{i}", lines(outer))
        with code.struct(f"Copy{i}"):
            code.line(f"using Source = Source{i};")
            code.constants("static constexpr", LINES=scalar.count(copy.columns[:-1]).attr)
            with code.function("u16* target(const Call& call, i32 line, bool on)", "on"):
                code.unflatten(outer, "line")
                code.line(f"return (u16*){code.value(copy.buffer)} + {code.value(start)};")
    with code.struct("Spec"):
        code.constants("static constexpr", STEPS=depth.attr // 16)
        with code.function("i32 rows(const Call& call)"):
            code.line(f"return {code.value(scalar.count(step.rows))};")
        for kind, parts in (("Product", step.products), ("Copy", step.copies)):
            with code.function(f"void each_{kind.lower()}(auto visit)"):
                for i in range(len(parts)):
                    code.line(f"visit({kind}{i}{{}});")
        blocks = sum(scalar.count(p.store.columns).attr for p in step.products) // 64
        code.constants("static constexpr", BLOCKS=blocks)
    most = max([blocks, *(scalar.count(copy.columns[:-1]).attr for copy in step.copies)])
    schedule = Even((scalar.count(step.rows), const(most)))
    return assemble(code, tuning.expand(rows.panels), step.operands, "expand", schedule, [rows])


def _start(code: Code, store: Store, multiple: int) -> Expr:
    """The address of a store's first column. The others must follow it, for 16-byte stores."""
    is_fixed = store.columns and scalar.count(store.columns).op == Op.CONST
    if is_fixed and store.dtype in pairs.NAMES and store.columns[-1].extent.attr % multiple == 0:
        along, start = algebra.partition(store.address, store.columns[-1:])
        if along is store.columns[-1] and code.widest(store.buffer, start, 2, 16) == 16:
            return start
    raise Unfit(f"it stores 16-bit heads whose features are side by side, by {multiple}s")


def _store(code: Code, step: Expand, store: Store, start: Expr) -> None:
    """Eight columns, from column `8 * eighth` of them all."""
    *outer, last = store.columns
    eighth = var("eighth", const(last.extent.attr // 8))
    first = algebra.mul(eighth, 8)
    with code.function(
        "void store(const Call& call, i32 row, i32 eighth, const float* x, bool on)"
    ):
        code.unflatten(step.rows, "row")
        code.unflatten([*outer, eighth], "eighth")
        values = []
        for i in range(8):
            code.bind(product := slot(f"product{i}"), f"x[{i}]")
            point = {last: algebra.add(first, i), dot_slot(0): product}
            values.append(scalar.substitute(store.value, point))
        printer = pairs.Pairs(code, {}, store.dtype)
        packed = ", ".join(printer.pair(*values[i : i + 2]) for i in range(0, 8, 2))
        at = f"(u16*){code.value(store.buffer)} + {code.value(algebra.add(start, first))}"
        code.line(f"store_if(on, {at}, {{{packed}}});")
