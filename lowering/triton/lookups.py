"""Table entries that are fetched a key tile early.

Triton shares its pipeline stages between a load and the load of its address. With the entries
already in registers, every stage goes to the keys and the values.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from compile_paged.ir.expr import Expr, find
from compile_paged.ir.operations import Op
from compile_paged.lowering.triton.printer import value
from compile_paged.lowering.triton.scope import Scope, Value
from compile_paged.lowering.triton.tiles import Keys
from compile_paged.lowering.triton.writer import Axis


class Lookups:
    """The entries in the addresses of `roots`, with the keys along one axis."""

    def __init__(self, keys: Keys, batch: Scope, axis: Axis, roots: Iterable[Expr]) -> None:
        self._keys, self._batch, self._axis = keys, batch, axis
        bound = {*batch.known, keys.tile, keys.lane}
        addresses = [e.args[1] for e in find(Op.LOAD, *map(keys.rewrite, roots))]
        self._names = {
            e: batch.source.fresh("next_entry")
            for e in find(Op.LOAD, *addresses)
            if e.is_int and keys.tile in e.free and e.free <= bound and not _indirect(e, keys)
        }
        self._values: dict[Expr, Value] = {}

    def fetch(self, tile: str) -> None:
        if self._names:
            scope = self._keys.along(self._batch, tile, self._axis)
            for e, name in self._names.items():
                entry = value(scope, e)
                scope.source.emit(f"{name} = {entry}")
                self._values.setdefault(e, replace(entry, text=name))

    def bind(self, scope: Scope) -> None:
        """Give a scope this tile's entries, under names that the next fetch leaves alone."""
        for e, entry in self._values.items():
            scope.known[e] = scope.call(replace(entry, text=scope.source.fresh()), "entry")
            scope.source.emit(f"{scope.known[e]} = {entry}")


def _indirect(e: Expr, keys: Keys) -> bool:
    """Whether the entry's own address is checked key by key: such checks cannot be carried."""
    return any(keys.tile in x.free for x in find(Op.INDEX, e))
