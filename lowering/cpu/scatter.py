"""Indexed stores as jobs for jobs.h: one pass checks every index, and only then one writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, Expr, find, var
from compile_paged.ir.spec import Nest, Scatter, Store, expressions
from compile_paged.lowering.cpu import columns
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cxx.formats import STORED
from compile_paged.lowering.cxx.printer import outermost

_HELD_BYTES = 256 << 10  # read before they are written, by each thread: what stays in L2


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
def _tasks(code: Code, job: Job, variables: Sequence[Expr], body: Sequence[Expr]) -> Iterator[None]:
    with code.function(job.function, "i64 begin, i64 end"):
        code.hoist(*outermost(body, lambda e: e.static))
        with code.count("begin", "end") as task:
            code.unflatten(variables, task)
            yield


def _check(code: Code, nest: Nest) -> list[Job]:
    body = list(expressions(nest))
    if not find("index", *body):
        return []
    rows = scalar.count(nest.rows)
    job = Job(code.name("check"), rows, rows)
    with _tasks(code, job, nest.rows, body), code.when(nest.valid):
        for store in nest.stores:
            with code.when(columns.filled(store.columns)):
                for index in outermost(expressions(store), lambda e: e.op == "index"):
                    inner = sorted(index.free - {*nest.rows}, key=lambda v: v.order)
                    with code.loops(inner, index):
                        code.value(index)
    return [job]


def write(code: Code, nest: Nest) -> list[Job]:
    if nest.coupled:
        return [_coupled(code, nest, store) for store in nest.stores]
    rows = scalar.count(nest.rows)
    width = algebra.add(*(scalar.count(store.columns) for store in nest.stores))
    scanned = [r.args[0].extent for r in find("reduce", *expressions(nest))]
    job = Job(code.name("write"), rows, algebra.mul(rows, algebra.add(width, *scanned)))
    with _tasks(code, job, nest.rows, list(expressions(nest))), code.when(nest.valid):
        for store in nest.stores:
            code.store(store)
    return [job]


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

    @contextmanager
    def points(*body: Expr) -> Iterator[str]:
        """Gives each point's place among those that are held."""
        with code.loops(together, simd=None), code.when(nest.valid):
            code.hoist(*body)
            flat = algebra.flatten(together, [v.extent for v in together])
            row = code.value(algebra.mul(flat, width))
            with code.count(first, end, simd="") as column:
                code.bind(last, column)
                yield f"[{row} + {column} - {first}]"

    with code.function(job.function, "i64 begin, i64 end"), ExitStack() as stack:
        held = f"held.as<{STORED[store.dtype]}>()"
        if nest.reads_first:
            size = code.value(algebra.mul(height, width, store.dtype.itemsize))
            code.line(f"const Memory held(call, {size});")
            code.line("if (failed(call)) return;")
        code.unflatten(free, stack.enter_context(code.count("begin", "end")))
        first = code.value(algebra.mul(block, width))
        end = code.let("i64", f"least({first} + {code.value(width)}, {code.value(last.extent)})")
        stack.enter_context(code.loops([nest.sequence] if nest.sequence else [], simd=None))
        if not nest.reads_first:
            with points(store.buffer, address, value):
                code.assign(store)
            return job
        with code.block(""), points(value) as place:
            code.line(f"{held}{place} = {code.stored(value, store.dtype)};")
        with points(store.buffer, address) as place:
            code.line(f"{code.element(store.buffer, store.dtype, address)} = {held}{place};")
    return job
