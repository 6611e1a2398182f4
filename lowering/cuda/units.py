"""The part of a `Spec` that says what the units of work are, and which keys each row sees."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, const, depends, find
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import RUN_VALUE, Tiled
from compile_paged.lowering.cuda.operands import Lines
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cxx.printer import outermost

UNIT = "const Call& call, const Unit& unit"
_KEY = "i32 key, const Lookups& lookups, bool on"


def are_copied(noted: list[Expr]) -> bool:
    """Whether a key's notes are words of memory as they lie, for which nothing need wait."""
    return all(e.op == Op.LOAD and e.dtype in (torch.float32, torch.int32) for e in noted)


class Units:
    """Numbers the rows and the batch as schedule.cuh expects them."""

    def __init__(self, step: Tiled, code: Code, keys: list[Expr]) -> None:
        """`keys` are what is loaded for each key."""
        self.step, self.code = step, code
        token = step.runs.token if step.runs else None
        others = tuple(v for v in step.rows if v is not token)
        self.rows = (token, *others) if token else others
        self.group, self.tokens = scalar.count(others), token.extent if token else ONE
        bounds = step.lo.free | step.hi.free | step.valid.free
        self._apart, self.shares = bounds, False
        self.by_row = bool(token) or not bounds.isdisjoint(others)
        self.row_mask = depends(step.live, self.rows)
        ignored = itertools.takewhile(
            lambda v: v.extent.op == Op.CONST and v not in bounds | step.live.free, others[::-1]
        )
        self.stride = max(math.prod(v.extent.attr for v in ignored), 1)
        self._surely_live = self._for_all_rows(step.live)
        self._lookups = outermost([self._surely_live, *keys], self._is_lookup)

    @property
    def alike(self) -> tuple[Expr, ...]:
        """The part of the batch, such as heads, that the plan need not tell apart."""
        return tuple(v for v in self.step.batch if v not in self._apart)

    @property
    def unlike(self) -> tuple[Expr, ...]:
        return tuple(v for v in self.step.batch if v in self._apart)

    @property
    def is_one_request(self) -> bool:
        """Whether the batch is one request with a table and a length, whose plan is quick."""
        return bool(self._lookups) and not self.unlike and not self.step.hi.static

    def share(self, keys: Iterable[Expr], height: int) -> None:
        """Lets requests share a prefix, if only their lookups tell their `keys` apart."""
        apart = self._apart.union(*(e.free for e in self._lookups), [RUN_VALUE])
        apart &= {RUN_VALUE, *self.step.batch}
        rest = outermost(keys, lambda e: e in self._lookups or e in apart)
        is_few = 2 * algebra.interval(self.group)[0] <= height
        is_table = any(not apart.isdisjoint(e.free) for e in self._lookups)
        is_plain = self.step.live is TRUE and self.step.lo is ZERO
        if is_few and is_table and is_plain and apart.isdisjoint(rest):
            self._apart, self.shares = apart, True

    def _for_all_rows(self, c: Expr) -> Expr:
        """A condition on the key alone that implies `c`."""
        if c.op in (Op.AND, Op.OR):
            return scalar.rebuild(c, list(map(self._for_all_rows, c.args)))
        return FALSE if depends(c, self.rows) else c

    def _is_lookup(self, e: Expr) -> bool:
        """An integer that is read by the key or its page, which is safe for any key in range."""
        if (
            e.op != Op.LOAD
            or not e.is_int
            or not e.free <= {self.step.key, RUN_VALUE, *self.step.batch}
        ):
            return False
        key, terms = self.step.key, self._terms(e)
        is_direct = all(t is key or (t.op == Op.DIV and t.args[0] is key) for t in terms)
        return bool(terms) and is_direct and not find(Op.INDEX, e)

    def _terms(self, load: Expr) -> list[Expr]:
        return list(algebra.strides(algebra.partition(load.args[1], [self.step.key])[0]))

    def _page(self) -> Expr:
        """How many keys in a row have the same lookups."""
        terms = {t for e in self._lookups for t in self._terms(e)} or {self.step.key}
        return terms.pop().args[1] if len(terms) == 1 and self.step.key not in terms else ONE

    def bind(
        self,
        row: str | None = None,
        key: str | None = None,
        lookups: bool = False,
        joint: bool = True,
    ) -> str:
        """Gives the name of the unit, or of the row's `Owner` if the unit may be a `joint` one."""
        owner = "unit"
        if row and joint and self.shares:
            group = self.code.value(self.group)
            owner = self.code.let("Owner", f"owner_of(call, unit, {row}, {group})")
            row = f"{owner}.row"
        self.code.unflatten((*self.unlike, *self.alike), f"{owner}.batch")
        if self.step.runs:
            self.code.bind(RUN_VALUE, f"{owner}.request")
        if row:
            self.code.unflatten(self.rows, row)
        if key:
            self.code.unflatten([self.step.key], key)
        if lookups:
            self.code.receive("lookups", self._lookups)
        return owner

    def key_lines(self) -> Lines:
        parameters = "const Lookups& lookups, bool on"
        return Lines(parameters, lambda found: self.bind(key="line", lookups=found))

    def declare(self) -> None:
        """What operands need, ahead of the `Spec`."""
        self.code.record(
            "Lookups", self._lookups, "bool operator==(const Lookups&) const = default;"
        )

    def split(self, *roots: Expr, inner: tuple[Expr, ...]) -> tuple[list[Expr], list[Expr], bool]:
        """What is loaded for a key alone, what a row fixes, and whether any other load is left.

        Both lists are free of `inner`.
        """
        key = self.step.key

        def is_noted(e: Expr) -> bool:
            is_loaded = any(key in load.free for load in find(Op.LOAD, e))
            return is_loaded and not depends(e, (*inner, *self.rows))

        parts = outermost(roots, lambda e: is_noted(e) or not depends(e, (*inner, key)))
        left = outermost(roots, lambda e: e in parts or e.op in (Op.LOAD, Op.INDEX))
        of_row = [e for e in parts if key not in e.free and e.op != Op.CONST]
        return [e for e in parts if key in e.free], of_row, any(e not in parts for e in left)

    def define_records(self, noted: list[Expr], of_row: list[Expr]) -> None:
        """The loading warps make a `Note` for each tile of keys. A `Row` is made once for a job."""
        code = self.code
        code.constants("static constexpr", NOTED=bool(noted), NOTES_COPIED=are_copied(noted))
        code.record("Row", of_row, "i32 lo, hi;")
        with code.function(f"Row row({UNIT}, i32 row, bool on)"):
            code.line("const Range r = range(call, unit, row, on);")
            code.guard = code.let("bool", "r.valid & r.lo < r.hi")
            owner = self.bind("row")
            hi = f"least(r.hi, {owner}.limit)" if self.shares else "r.hi"
            code.give(["r.lo", f"{code.guard} ? {hi} : 0", *of_row])
        code.record("Note", noted, each="[KEYS]")
        with code.function(f"void note(Note& note, i32 line, {UNIT}, {_KEY})", "on"):
            self.bind(key="key", lookups=True)
            for i, e in enumerate(noted):
                if are_copied(noted):
                    code.line(f"copy<4>(shared_address(&note.x{i}[line]), {code.place(e)}, on);")
                else:
                    code.line(f"note.x{i}[line] = on ? {code.value(e)} : 0;")
        with code.function(f"void warm_note({UNIT}, {_KEY})", "on", "false"):
            self.bind(key="key", lookups=True)
            for e in outermost(noted, lambda e: e.op == Op.LOAD and self.step.key in e.free):
                code.line(f"if (on) prefetch({code.place(e)});")

    def define(self) -> None:
        code, step = self.code, self.step
        code.constants(
            "static constexpr",
            PACKED=bool(step.runs),
            SHARES=self.shares,
            BY_ROW=self.by_row,
            STEP=self.stride,
            GAPS=depends(step.lo, self.rows) and depends(step.hi, self.rows),
            MASKED=step.live is not TRUE,
            ROW_MASK=self.row_mask,
        )
        counts = {"group": self.group, "tokens": self.tokens, "page": self._page()}
        for name, count in counts.items():
            with code.function(f"i32 {name}(const Call& call)"):
                code.line(f"return {code.value(count)};")
        with code.function("i64 request(const Call& call, i32 token)", checks="false"):
            if step.runs:
                code.bind(step.runs.token, "token")
            code.line(f"return {code.value(step.runs.value if step.runs else const(0))};")
        with code.function(f"Range range({UNIT}, i32 row, bool on)", "on"):
            self.bind("row")
            code.narrow(step.valid)
            if step.runs:
                code.value(step.runs.value)  # for its faults
            code.give([code.guard, *(f"i32({code.value(e)})" for e in (step.lo, step.hi))])
        with code.function(f"Lookups look_up({UNIT}, i32 key, bool on)", "on"):
            self.bind(key="key")
            code.give(self._lookups)
        with code.function(f"void warm_lookups({UNIT}, i32 key)"):
            self.bind(key="key")
            for e in self._lookups * self.shares:
                code.line(f"prefetch({code.place(e)});")
        with code.function("u32 mark(const Lookups& lookups)"):
            code.receive("lookups", self._lookups)
            code.line(f"return {' + '.join(['0u', *map(code.value, self._lookups)])};")
        with code.function(f"bool surely_live({UNIT}, {_KEY}, bool checks)", "on", "checks"):
            self.bind(key="key", lookups=True)
            code.narrow(self._surely_live)
            code.line(f"return {code.guard};")
        with code.function(f"bool sees({UNIT}, i32 row, {_KEY})"):
            code.line("const Range r = range(call, unit, row, on);")
            code.guard = code.let("bool", "r.valid & r.lo <= key & key < r.hi")
            self.bind("row", "key", lookups=True)
            code.narrow(step.live)
            code.line(f"return {code.guard};")
