"""Indexed stores as jobs for jobs.h: one pass checks every index, and only then one writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, TRUE, Expr, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Nest, Scatter, Store, expressions
from compile_paged.lowering.cpu import columns, fetching
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx.formats import STORED
from compile_paged.lowering.cxx.printer import outermost

_HELD_BYTES = 256 << 10  # read before they are written, by each thread: what stays in L2
_HELD_ROWS = 8


class Job(NamedTuple):
    function: str
    tasks: Expr
    elements: Expr


def generate(step: Scatter) -> Code:
    code = Code("jobs.h", exact=True)
    checks = [job for nest in step.nests for job in _check(code, nest)]
    writes = [job for nest in step.nests for job in write(code, nest)]
    with code.entry():
        run(code, checks)
        run(code, writes)
    return code


def run(code: Code, jobs: Sequence[Job]) -> None:
    if jobs:
        entries = [f"{{{f}, {code.value(n)}, {code.value(m)}}}" for f, n, m in jobs]
        code.line(f"run_jobs(call, {code.array('Job', entries)}, {len(jobs)});")


@contextmanager
def _function(code: Code, job: Job, nest: Nest) -> Iterator[None]:
    with code.function(job.function, "i64 begin, i64 end"):
        code.hoist(*outermost(expressions(nest), lambda e: e.static))
        yield


def _check(code: Code, nest: Nest) -> list[Job]:
    """Visits only the rows that can differ in an index."""
    if not (indices := find(Op.INDEX, *expressions(nest))):
        return []
    telling = [v for v in nest.rows if any(v in e.free for e in (nest.valid, *indices))]
    others = columns.filled([v for v in nest.rows if v not in telling])
    job = Job(code.name("check"), scalar.count(telling), scalar.count(telling))
    with _function(code, job, nest), code.when(others), code.count("begin", "end") as row:
        code.unflatten(telling, row)
        for store in nest.stores:
            with code.when(nest.valid), code.when(columns.filled(store.columns)):
                for index in outermost(expressions(store), lambda e: e.op == Op.INDEX):
                    inner = sorted(index.free - {*nest.rows}, key=lambda v: v.order)
                    with code.loops(inner, index):
                        code.value(index)
    return [job]


def write(code: Code, nest: Nest) -> list[Job]:
    if nest.coupled:
        return [_coupled(code, nest, store) for store in nest.stores]
    rows = scalar.count(nest.rows)
    width = algebra.add(*(scalar.count(store.columns) for store in nest.stores))
    scanned = [r.args[0].extent for r in find(Op.REDUCE, *expressions(nest))]
    job = Job(code.name("write"), rows, algebra.mul(rows, algebra.add(width, *scanned)))
    touched = [part for store in nest.stores for part in (*fetching.reads(store), store)]
    wide = [s.value for s in nest.stores if s.columns and columns.filled(s.columns) is TRUE]
    by_row = outermost(wide, lambda e: e.free <= {*nest.rows})
    held = {e: code.name("held") for e in by_row if find(Op.REDUCE, e)}
    with _function(code, job, nest):
        for e, name in held.items():
            code.line(f"{code.kind(e)} {name}[{_HELD_ROWS}];")
        with code.count("begin", "end") as row:
            fetching.ahead(code, nest.rows, row, "end", nest.valid, touched)
            if held:
                _reduce_ahead(code, nest, row, held)
            code.unflatten(nest.rows, row)
            with code.when(nest.valid):
                for store in nest.stores:
                    code.store(store)
    return [job]


def _reduce_ahead(code: Code, nest: Nest, row: str, held: dict[Expr, str]) -> None:
    """Finds scales for several rows at once: alone, each is a chain that stalls its row."""
    place = code.let("i64", f"u64({row} - begin) % {_HELD_ROWS}")
    with code.block(f"if (!{place})"), code.count("0", f"least({_HELD_ROWS}, end - {row})") as i:
        code.unflatten(nest.rows, f"{row} + {i}")
        with code.when(nest.valid):
            for e, name in held.items():
                code.line(f"{name}[{i}] = {code.value(e)};")
    for e, name in held.items():
        code.bind(e, f"{name}[{place}]")


def _coupled(code: Code, nest: Nest, store: Store) -> Job:
    """Rows meet only within a column, so a task takes all coupled rows of a block of columns."""
    body = (store.buffer, store.address, store.value)
    variables, (buffer, address, value) = columns.merged(store.columns, body)
    store = Store(buffer, store.dtype, address, value, variables)
    *outer, last = variables or (var(code.name("column"), ONE),)
    together = [v for v in nest.coupled if v is not nest.sequence]
    height = scalar.count(together)
    most = algebra.div(_HELD_BYTES // store.dtype.itemsize, algebra.maximum(height, 32))
    width = algebra.maximum(algebra.minimum(algebra.maximum(most, 16), last.extent), 1)
    block = var(code.name("block"), algebra.div(algebra.add(last.extent, width, -1), width))
    free = [*(v for v in nest.rows if v not in nest.coupled), *outer, block]
    job = Job(code.name("write"), scalar.count(free), scalar.count((*nest.rows, *variables)))

    # The last block may be short. To fetch for it, it is taken to end where the others would.
    lane = var(code.name("lane"), width)
    start = algebra.minimum(algebra.mul(block, width), algebra.sub(last.extent, width))
    moved = columns.replace((buffer, address, value), {last: algebra.add(start, lane)})
    written = Store(moved[0], store.dtype, moved[1], moved[2], (lane,))
    read = fetching.reads(written)

    @contextmanager
    def points(rows: Sequence[Expr], touched: Sequence[Store], *body: Expr) -> Iterator[str]:
        """Gives each point's place among those that are held."""
        count = code.value(scalar.count(rows))
        with code.count("0", count) as row:
            fetching.ahead(code, rows, row, count, nest.valid, touched)
            code.unflatten(rows, row)
            with code.when(nest.valid):
                code.hoist(*body)
                place = code.let("i64", f"{row} * {code.value(width)} - {first}")
                with code.count(first, end, simd=True) as column:
                    code.bind(last, column)
                    yield f"[{place} + {column}]"

    with code.function(job.function, "i64 begin, i64 end"), ExitStack() as stack:
        held = f"held.as<{STORED[store.dtype]}>()"
        if nest.reads_first:
            size = code.value(algebra.mul(height, width, store.dtype.itemsize))
            code.line(f"const Memory held(call, {size});")
            code.line("if (failed(call)) return;")
        code.unflatten(free, stack.enter_context(code.count("begin", "end")))
        first = code.value(algebra.mul(block, width))
        end = code.let("i64", f"least({first} + {code.value(width)}, {code.value(last.extent)})")
        sequence = [nest.sequence] if nest.sequence else []
        if not nest.reads_first:
            with points([*sequence, *together], [*read, written], buffer, address, value):
                code.assign(store)
            return job
        stack.enter_context(code.loops(sequence, simd=False))
        with points(together, read, value) as place:
            code.line(f"{held}{place} = {code.stored(value, store.dtype)};")
        if last not in buffer.free | algebra.sub(address, last).free:
            with code.count("0", code.value(height)) as row:
                code.unflatten(together, row)
                with code.when(nest.valid):
                    code.bind(last, first)
                    to = code.element(buffer, store.dtype, address)
                    counts = f"{end} - {first}", code.value(job.elements)
                    sizes = ", ".join(f"({n}) * {store.dtype.itemsize}" for n in counts)
                    code.line(f"copy_out(&{to}, {held} + {row} * {code.value(width)}, {sizes});")
            return job
        with points(together, [written], buffer, address) as place:
            code.line(f"{code.element(buffer, store.dtype, address)} = {held}{place};")
    return job
