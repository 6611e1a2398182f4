"""An expansion, as the functions that expand.h calls; its copies are a scatter's jobs."""

from __future__ import annotations

from collections.abc import Callable

from compile_paged.ir import scalar, spec
from compile_paged.lowering.cpu import operands, scatter
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cpu.sources import Sources


def generate(step: spec.Expand) -> Code:
    code = Code("unpacking.h", "jobs.h", exact=True)
    sources = Sources(step.rows, (), [(step.row, step.axis, False)])
    sources.write(code, lambda: None)
    many = operands.Lines(0, False)
    rows = operands.keyed(code, lambda: None, sources, step.axis, step.row, many, {})
    products = [_product(code, step, product, rows) for product in step.products]
    copies = scatter.write(code, spec.Nest(step.rows, step.copies)) if step.copies else []
    with code.entry():
        entries = code.array("Product", [product() for product in products])
        count = code.value(scalar.count(step.rows))
        code.run_skeleton("Expand", count, str(len(products)), entries, sources.struct(code))
        scatter.run(code, copies)
    return code


def _product(
    code: Code, step: spec.Expand, product: spec.Product, rows: Callable[[], str]
) -> Callable[[], str]:
    store, name = product.store, code.name("store")
    weights = operands.queries(code, lambda: None, store.columns, None, step.axis, product.weight)
    outer, inner = store.columns[:-1], scalar.count(store.columns[-1:])
    with code.function(name, "i64 row, i64 first, i64 count, const float* values"):
        code.unflatten(step.rows, "row")
        code.unflatten(outer, f"first / {code.value(inner)}")
        start = code.let("i64", f"first % {code.value(inner)}")
        code.hoist(store.buffer, store.address, store.value)
        with code.count("0", "count", simd=True) as i:
            code.unflatten(store.columns[-1:], f"{start} + {i}")
            code.bind(spec.dot_slot(0), f"values[{i}]")
            code.assign(store)

    with code.function(f"{name}_place", "i64 row, i64 column, u64& address"):
        code.unflatten(step.rows, "row")
        code.unflatten(store.columns, "column")
        code.line(f"address = (u64)&{code.element(store.buffer, store.dtype, store.address)};")

    def struct() -> str:
        extents = f"{code.value(scalar.count(store.columns))}, {code.value(inner)}"
        dot = f"{{{weights}, {rows()}, {operands.narrow(step.operands)}}}"
        return f"{{{dot}, {extents}, {name}, {name}_place}}"

    return struct
