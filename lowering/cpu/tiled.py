"""Attention and the indexer, as the functions that their skeletons call (see specs.h)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import BOOL, INT, TRUE, Expr, find, slot
from compile_paged.ir.operations import Op
from compile_paged.lowering.cpu import masks, operands
from compile_paged.lowering.cpu.printer import Code
from compile_paged.lowering.cpu.sources import Read, Sources
from compile_paged.lowering.cxx import formats
from compile_paged.lowering.cxx.printer import outermost

_SCORE = "const Keys& keys, const float* dots, float* out, i64 plane"
_POWER = "a power is taken for one score at a time; spell it with exp and log, or as a product"


class _Tiles:
    """Prints what both kinds have in common: bounds, the mask and the operands of the dots."""

    def __init__(
        self, step: spec.Tiled, head: Expr | None, reads: Sequence[Read], shared: int = -1
    ) -> None:
        """`reads` are the `Sources` other than the keys. Dot `shared` gives the values too."""
        self.step, self.head, self.code = step, head, Code("unpacking.h", exact=False)
        keys = [(dot.k, dot.axis, False) for dot in step.dots]
        self.sources = Sources([step.key], (*step.batch, spec.RUN_VALUE), [*keys, *reads])
        token = step.runs.token if step.runs else None
        bounds = (step.valid, step.lo, step.hi, step.live, *spec.expressions(step.runs))
        telling = frozenset().union(*(e.free for e in (*bounds, *self.sources.shifts)))
        self.siblings = [v for v in step.batch if v not in telling]
        self.batch = [*(v for v in step.batch if v in telling), *self.siblings]
        self.rows = sorted(step.rows, key=lambda v: (v is not token, v not in telling))
        self.alike = [v for v in self.rows if v not in telling and v is not token]
        self.sources.write(self.code, self.bind_tile)
        self._bounds()
        if step.live is not TRUE:
            self._live()
        heads = [head] if head else []
        self.lines = operands.Lines.of([*self.rows, *heads], [*self.alike, *heads])
        mixing = {"mix": step.probabilities} if isinstance(step, spec.Attention) else {}
        self.dots = [
            (
                operands.queries(self.code, self.bind_tile, self.rows, head, dot.axis, dot.q),
                self.keyed(
                    dot.axis, dot.k, {"dot": step.operands} | (mixing if i == shared else {})
                ),
            )
            for i, dot in enumerate(step.dots)
        ]

    def keyed(self, axis: Expr, e: Expr, products: Mapping[str, torch.dtype]) -> Callable[[], str]:
        return operands.keyed(
            self.code, self.bind_tile, self.sources, axis, e, self.lines, products
        )

    def bind_tile(self) -> None:
        self.code.unflatten(self.batch, "tile.point")
        if self.step.runs:
            self.code.bind(spec.RUN_VALUE, "tile.run")

    @contextmanager
    def function(self, name: str, parameters: str) -> Iterator[None]:
        with self.code.function(name, f"const Tile& tile, {parameters}"):
            self.bind_tile()
            yield

    def _bounds(self) -> None:
        code, step = self.code, self.step
        with code.function("bounds", "i64 point, i64 row, Bounds& out"):
            code.unflatten(self.batch, "point")
            code.unflatten(self.rows, "row")
            with code.when(step.valid):
                run = code.value(step.runs.value) if step.runs else "0"
                code.bind(spec.RUN_VALUE, run)
                code.line(f"out = {{true, {run}, {code.value(step.lo)}, {code.value(step.hi)}}};")

    def _live(self) -> None:
        """Most stretches of keys are all live or all dead, and need no key to be tested."""
        code, live, key = self.code, self.step.live, self.step.key
        ends = slot("first", INT), slot("last", INT)
        with self.function("live", "i64 row, i64 start, i64 lo, i64 hi, i32* out"):
            code.unflatten(self.rows, "row")
            code.bind(ends[0], "lo")
            code.bind(ends[1], "hi - 1")
            code.line(f"if ({code.value(masks.throughout(live, key, *ends))}) return;")
            code.line("__builtin_memset(out, 0, 4 * KEYS);")
            dead = masks.throughout(scalar.negate(live), key, *ends)
            code.line(f"if ({code.value(dead)}) return;")
            plain = scalar.all_of(*(c for c in scalar.conjuncts(live) if not find(Op.INDEX, c)))
            code.hoist(plain)
            with code.count("lo", "hi", simd=True) as j:
                code.bind(key, j)
                with code.when(TRUE if plain is live else live):
                    code.line(f"out[{j} - start] = {code.value(plain)};")

    @contextmanager
    def scoring(self, *results: Expr) -> Iterator[str]:
        """The loop over a tile's rows, after what the keys alone decide has been put in arrays."""
        code, key = self.code, self.step.key
        with self.function("score", _SCORE):
            code.hoist(*results)
            by_key = outermost(results, lambda e: code.bound(e.free - {key}))
            self.staged = {e: code.name("staged") for e in by_key if key in e.free}
            for e, name in self.staged.items():
                # GCC vectorises no loop that loads a bool.
                kind = "i32" if e.dtype == BOOL else formats.computed(e.dtype)
                code.line(f"{kind} {name}[KEYS] = {{}};")
            if self.staged:
                with code.count("0", "keys.count") as j:
                    self.sources.bind(code, j)
                    for e, name in self.staged.items():
                        code.line(f"{name}[{j}] = {code.value(self.sources.located(e))};")
            with code.count("0", "tile.rows") as r:
                code.unflatten(self.rows, f"tile.first + {r}")
                code.line(f"const i32* alive = keys.live + {r} * keys.pitch;")
                yield r

    def each_key(self, line: str, e: Expr, statement: str) -> None:
        """Prints `statement` for each key `{j}`, with the value of `e` as `{x}`.

        All KEYS lanes run, dead ones too, unless something is read for a row and a key. Such reads
        are vectors only if the keys are known to follow each other.
        """
        code, key = self.code, self.step.key
        code.hoist(e)

        def for_each_score(*ops: str) -> bool:
            found = outermost([e], lambda x: x in self.staged or code.bound([x]) or x.op in ops)
            return any(x not in self.staged and not code.bound([x]) for x in found)

        if for_each_score("pow"):
            code.cautions.add(_POWER)
        guarded = for_each_score("load", "index")

        def loop(following: bool) -> None:
            first = code.let("i64", "keys.key[0]") if following else ""
            with code.count("0", "KEYS", simd=True) as j, ExitStack() as stack:
                for x, name in self.staged.items():
                    code.bind(x, f"{first} + {j}" if following and x is key else f"{name}[{j}]")
                for i in range(len(self.dots)):
                    if spec.dot_slot(i) in e.free:
                        code.bind(spec.dot_slot(i), f"dots[{i} * plane + ({line}) * KEYS + {j}]")
                if spec.HEAD_SUM in e.free:
                    code.bind(spec.HEAD_SUM, f"total[{j}]")
                if guarded:
                    stack.enter_context(code.block(f"if (alive[{j}])"))
                code.line(statement.format(j=j, x=code.value(e)))

        if not guarded or key not in self.staged:
            return loop(following=False)
        with code.block("if (keys.key[keys.count - 1] - keys.key[0] < keys.count)"):
            loop(following=True)
        with code.block("else"):
            loop(following=False)

    def struct(self) -> str:
        code, step = self.code, self.step
        extents = (
            self.batch,
            self.siblings,
            self.rows,
            self.alike,
            [self.head] if self.head else [],
            [step.key],
        )
        narrow = operands.narrow(step.operands)
        dots = code.array("Dot", [f"{{{query}, {key()}, {narrow}}}" for query, key in self.dots])
        fields = [*(code.value(scalar.count(vs)) for vs in extents), str(len(self.dots)), dots]
        fields += [self.sources.struct(code), "bounds", "nullptr" if step.live is TRUE else "live"]
        return f"{{{', '.join(fields)}, score}}"


def _unrounded(step: spec.Attention) -> spec.Attention:
    """Dequantising need not round to the 16-bit type that the result is rounded to anyway."""
    results = {store.dtype for store in step.outputs if store.columns}
    if step.value is None or len(results) != 1 or (dtype := results.pop()).itemsize != 2:
        return step
    dots = tuple(dataclasses.replace(d, k=operands.unrounded(d.k, dtype)) for d in step.dots)
    return dataclasses.replace(step, dots=dots, value=operands.unrounded(step.value, dtype))


def attention(step: spec.Attention) -> Code:
    step = _unrounded(step)
    reads: list[Read] = [(e, None, False) for e in (step.score, step.weight, *step.sums)]
    same = (i for i, d in enumerate(step.dots) if d.k is step.value and d.axis is step.feature)
    shared = next(same, -1)
    if step.value is not None:
        reads.append((step.value, step.feature, True))
    tiles = _Tiles(step, None, reads, shared)
    code, value = tiles.code, lambda: "{}"
    if step.feature is not None and step.value is not None:
        own, mixing = shared < 0, {"mix": step.probabilities}
        value = tiles.keyed(step.feature, step.value, mixing) if own else tiles.dots[shared][1]

    factors = list(dict.fromkeys(e for e in (step.weight, *step.sums) if e is not scalar.F1))
    weight, *sums = (factors.index(e) + 1 if e in factors else 0 for e in (step.weight, *step.sums))
    with tiles.scoring(step.score, *factors) as r:
        for i, e in enumerate((step.score, *factors)):
            result = f"out[{i} * plane + {r} * KEYS + {{j}}]"
            tiles.each_key(r, e, f"{result} = {{x}};")
            _mask(code, result, "0" if i else "-INF")

    with tiles.function("store", "i64 row, const float* mixed, const float* peak_and_sums"):
        code.unflatten(tiles.rows, "row")
        for i, statistic in enumerate((spec.PEAK, *map(spec.sum_slot, range(len(sums))))):
            code.bind(statistic, f"peak_and_sums[{i}]")
        for store in step.outputs:
            with code.loops(store.columns, store.buffer, store.address, store.value):
                if step.feature in store.columns:
                    code.bind(spec.MIXED, f"mixed[{code.value(step.feature)}]")
                code.assign(store)

    with code.entry():
        planes = f"{1 + len(factors)}, {weight}, {len(sums)}, {code.array('i64', map(str, sums))}"
        flags = f"{shared}, {operands.narrow(step.probabilities)}"
        code.run_skeleton("Attention", tiles.struct(), value(), flags, planes, "store")
    return code


def _mask(code: Code, result: str, dead: str) -> None:
    with code.count("0", "KEYS", simd=True) as j:
        kept = code.let("float", result.format(j=j))
        code.line(f"{result.format(j=j)} = alive[{j}] ? {kept} : {dead};")


def indexer(step: spec.Indexer) -> Code:
    tiles = _Tiles(step, step.head, [(e, None, False) for e in (step.term, step.logit)])
    code, is_max = tiles.code, step.pool == "max"
    with tiles.scoring(step.term, step.logit) as r:
        start, pool = ("-INF", "nan_max(total[{j}], {x})") if is_max else ("0", "total[{j}] + {x}")
        code.line("float total[KEYS];")
        with code.count("0", "KEYS", simd=True) as j:
            code.line(f"total[{j}] = {start};")
        with code.loops([step.head], step.term, simd=False):
            line = f"{r} * {code.value(step.head.extent)} + {code.value(step.head)}"
            tiles.each_key(line, step.term, f"total[{{j}}] = {pool};")
        result = f"out[{r} * KEYS + {{j}}]"
        tiles.each_key(r, step.logit, f"{result} = {{x}};")
        _mask(code, result, code.value(step.fill))

    with tiles.function(
        "store", "i64 row, i64 first, i64 count, const float* logits, const i64* columns"
    ):
        code.unflatten(tiles.rows, "row")
        code.hoist(*spec.expressions(step.outputs))
        with code.count("0", "count") as i:
            code.bind(step.rank or step.key, f"first + {i}")
            code.bind(spec.LOGIT, f"logits[{i}]")
            code.bind(spec.COLUMN, f"columns[{i}]")
            for store in step.outputs:
                code.assign(store)

    with code.entry():
        rank = code.value(step.rank.extent) if step.rank else "-1"
        code.run_skeleton("Indexer", tiles.struct(), code.value(step.fill), rank, "store")
    return code
