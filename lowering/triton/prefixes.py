"""Requests that begin with the same pages read them once.

The attention kernel starts with `search`. If bundles of such requests will pay, it only makes them,
and leaves all the work to a kernel with taller tiles, which otherwise ends at once.

A bundle is one unit of work, whose keys come in segments: 0 is the prefix, for the rows of all its
members, and `i` is the rest of member `i - 1`, for its rows alone. No request meets another's keys.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import BOOL, ONE, TRUE, ZERO, Expr, buffer, const, find, load, var
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import without_overflow
from compile_paged.ir.spec import Attention, substituted
from compile_paged.lowering.triton import printer
from compile_paged.lowering.triton.device import prefixes as device
from compile_paged.lowering.triton.printer import integer, value
from compile_paged.lowering.triton.scope import I32, Scope, Value
from compile_paged.lowering.triton.tiles import Tile
from compile_paged.lowering.triton.writer import WORK, Axis, Source

_HEIGHT = device.HEIGHT.value
_READER = var("reader", const(device.SEATS.value))  # the seat whose table a segment follows


@dataclass(frozen=True)
class Sharing:
    requests: tuple[Expr, ...]  # the part of the batch that chooses a table and a length
    entry: Expr  # of the table, which alone tells two requests' keys apart
    group: Expr  # the rows of a request

    def bundled(self, step: Attention) -> Attention:
        """The step for one segment of a bundle, which stands where its first member did."""
        row = var("bundle row", const(_HEIGHT))
        seat, own = algebra.divide(row, algebra.maximum(self.group, 1))
        rows = _digits(own, step.rows)
        read = scalar.transform((self._seated(_READER) | rows).get)
        mapping = self._seated(seat) | rows | {self.entry: read(self.entry)}
        moved = substituted(step, mapping)
        return replace(moved, batch=step.batch, rows=(row,), lo=read(step.lo), hi=read(step.hi))

    def record(self, scope: Scope) -> Value:
        """A pointer to that of the request that is bound in `scope`."""
        return printer.address(scope, buffer(WORK, I32), self._record_at, I32)

    def narrow(self, tile: Tile) -> None:
        """Keep the rows of the `segment`."""
        scope, group = tile.scope, integer(tile.scope, self.group)
        reader = scope.bind(_READER, "tl.maximum(segment - 1, 0)")
        tile.first = scope.let(f"{reader} * {group}", I32, name="first_row")
        tile.count = scope.let(f"tl.where(segment == 0, members, 1) * {group}", I32, name="rows")

    @property
    def _record_at(self) -> Expr:
        """The records come first in the scratch memory."""
        request = algebra.flatten(self.requests, [v.extent for v in self.requests])
        return algebra.mul(request, device.PITCH.value)

    def _seated(self, seat: Expr) -> dict[Expr, Expr]:
        request = load(buffer(WORK, I32), algebra.add(self._record_at, seat), I32)
        last = algebra.sub(scalar.count(self.requests), 1)  # so that its range is known
        return _digits(algebra.minimum(algebra.maximum(request, 0), last), self.requests)


def _digits(flat: Expr, variables: tuple[Expr, ...]) -> dict[Expr, Expr]:
    return dict(zip(variables, algebra.unflatten(flat, [v.extent for v in variables]), strict=True))


@functools.lru_cache(maxsize=256)
def sharing(step: Attention) -> Sharing | None:
    """None unless requests that agree in one table have the same keys."""
    is_causal = without_overflow(step.lo) is ZERO and step.live is TRUE
    if step.runs or not is_causal or step.valid is not TRUE:
        return None
    key, cached = step.key, [*(dot.k for dot in step.dots), step.value or ZERO]
    reads = [
        e for e in find(Op.LOAD, *cached, step.score, step.weight, *step.sums) if key in e.free
    ]
    if not reads or not reads[0].is_int or not {key} < reads[0].free <= {key, *step.batch}:
        return None
    entry = reads[0]  # loads are listed after those in their addresses
    requests = tuple(v for v in step.batch if v in entry.free | step.lo.free | step.hi.free)
    rests = map(scalar.transform({entry: var("entry", key.extent)}.get), (*cached, *reads))
    if any(e.free.intersection(requests) for e in rests):
        return None
    return Sharing(requests, entry, scalar.count(step.rows))


def search(source: Source, step: Attention, shared: Sharing, rate: float) -> None:
    """Leaves the kernel no `units` if they are bundled, and notes whether they are."""
    axis = Axis("request", 0, rank=1)  # the caller sets its length

    def at(name: str, variables: tuple[Expr, ...]) -> Scope:
        scope = Scope(source)
        scope.guard(scope.let("on", BOOL, axis))
        printer.unflatten(scope, scope.let("request", I32, axis), shared.requests)
        printer.unflatten(scope, scope.let(name, I32, axis), variables)
        return scope

    with source.function("length", "request", "row", "on"):
        seen = scalar.where(scalar.compare(Op.EQ, step.lo, ZERO), step.hi, ZERO)
        source.emit(f"return tl.where(on, {integer(at('row', step.rows), seen)}, 0)")
    with source.function("entry", "request", "key", "on"):
        scope = at("key", (step.key,))
        entry = value(scope, shared.entry)
        good = scope.both(entry.checks)  # else it is like no other, and its request raises
        unique = "request.to(tl.int64) - (1 << 62)"
        source.emit(f"return tl.where({good}, {entry}, {unique})" if good else f"return {entry}")
    source.declare("searches")
    source.emit("bundled = searches != 0")
    with source.block("if bundled"):
        scope = Scope(source)
        counts = scalar.count(shared.requests), shared.group, _page(shared.entry, step.key)
        parts = [source.closure("length"), source.closure("entry"), source.pointer(WORK, I32)]
        parts += [integer(scope, n).text for n in counts]
        source.emit(f"bundled = search({', '.join(parts)}, RATE={rate})")
    source.emit(f"""
        tl.store({source.region("bundled", I32)}, bundled.to(tl.int32), tl.program_id(0) == 0)
        units = tl.where(bundled, 0, units)
    """)


def is_bundled(source: Source) -> str:
    return f"tl.load({source.region('bundled', I32)}) != 0"


def _page(entry: Expr, key: Expr) -> Expr:
    """How many keys in a row have the same entry."""
    for page in find(Op.DIV, entry):
        rest = scalar.substitute(entry, {page: ZERO})
        if page.args[0] is key and page.args[1].static and key not in rest.free:
            return page.args[1]
    return ONE
