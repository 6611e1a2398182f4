"""Symbolic sizes as expressions, and the choice of which to fix by a guard."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar, statically_known_true

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import Expr, const, find, size, walk
from compile_paged.ir.operations import Op
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.torch_compat import FloorDiv

T = TypeVar("T")

_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{"Add": algebra.add, "Mul": algebra.mul, "Identity": lambda x: x},
    **{"Min": lambda *xs: functools.reduce(algebra.minimum, xs)},
    **{"Max": lambda *xs: functools.reduce(algebra.maximum, xs)},
}
_DIVISIONS = {"FloorDiv": 0, "CleanDiv": 0, "Mod": 1, "PythonMod": 1}


class _Again(Exception):
    """More symbols were fixed, so whatever was lifted is out of date."""


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self.fixed: dict[sympy.Symbol, Any] = {}
        self.definition: dict[sympy.Symbol, Node] = {}
        self._env: Any = None
        self._same: dict[sympy.Symbol, sympy.Symbol] = {}
        self._varying: set[sympy.Symbol] = set()  # likely batch sizes, widths and pools
        # Equal sizes share a symbol. With a head count's, a new batch size recompiles anyway.
        self._shared: set[sympy.Symbol] = set()
        self._known: dict[sympy.Expr, Expr] = {}
        self._shapes: dict[Node, tuple[Expr, ...]] = {}
        self._pinned: dict[sympy.Expr, int | None] = {}
        self._required: list[sympy.Expr] = []
        self._layouts: set[sympy.Symbol] = set()  # those in a shape, a stride or an offset
        for node in graph.nodes:
            self._note(node)
            self._pin(nodes.value(node))
        self._equal: dict[sympy.Symbol, sympy.Expr] = {}
        for guard in getattr(self._env, "guards", []):
            self._equate(guard.expr)

    def _equate(self, fact: sympy.Expr) -> None:
        """torch guards that a mask is `16 * width` wide, but may keep a symbol for it."""
        pairs = (fact.args, fact.args[::-1]) if isinstance(fact, sympy.Eq) else ()
        for symbol, product in pairs:
            is_product = symbol.is_Symbol and symbol.is_integer and product.is_Mul
            if is_product and not product.free_symbols & {symbol, *self._equal}:
                self._equal.setdefault(symbol, product)

    def _pin(self, example: Any) -> None:
        """Some extents stay symbolic though a guard on the whole of them costs nothing.

        One such as `(a - b) // 4` broadcasts when it is 1. And a pool of `s` slots that is viewed
        as pages of 16 gets a page size of `s // (s // 16)`.
        """
        for n in example.shape if isinstance(example, torch.Tensor) else ():
            if not isinstance(n, torch.SymInt) or (x := n.node.expr) in self._pinned:
                continue
            self._env = n.node.shape_env
            hint = x.xreplace(self._env.backed_var_to_val)
            cancels = isinstance(x, FloorDiv) and x.base.free_symbols <= x.divisor.free_symbols
            if hint.is_number:
                self._pinned[x] = int(hint) if hint == 1 or cancels else None
            else:
                self._pinned[x] = 1 if statically_known_true(n == 1) else None

    def _note(self, node: Node) -> None:
        example = nodes.value(node)
        if nodes.is_tensor(node) and example.layout == torch.strided:
            self._layouts.update(free_symbols(example))
        if isinstance(example, nodes.SYMBOLIC):
            self._env, expr = example.node.shape_env, example.node.expr
            if expr.is_Symbol:
                self.definition.setdefault(expr, node)
        elif nodes.name(node) == "_assert_scalar" and isinstance(node.args[0], Node):
            fact = getattr(getattr(nodes.value(node.args[0]), "node", None), "expr", None)
            if isinstance(fact, sympy.Eq) and all(x in self.definition for x in fact.args):
                order = list(self.definition)
                first, second = sorted(map(self._representative, fact.args), key=order.index)
                if first != second:
                    self._same[second] = first
        elif node.op == "placeholder" and nodes.is_tensor(node):
            is_data = example.is_floating_point() or example.dtype in (torch.uint8, torch.int8)
            symbols: list[set[sympy.Symbol]] = [
                n.node.expr.free_symbols if isinstance(n, torch.SymInt) else set()
                for n in example.shape
            ]
            self._varying.update(*symbols[: 1 if is_data else None])
            if is_data and example.ndim > 2:
                self._shared |= symbols[0] & set().union(*symbols[1:])

    def _representative(self, symbol: sympy.Symbol) -> sympy.Symbol:
        while symbol in self._same:
            symbol = self._same[symbol]
        return symbol

    def hint(self, symbol: sympy.Symbol) -> Any:
        """The value in the traced call; None for one that depends on tensor contents."""
        return self._env and self._env.backed_var_to_val.get(symbol)

    def of(self, x: Any) -> Expr:
        """An int, a SymInt or a node that holds one."""
        x = nodes.value(x) if isinstance(x, Node) else x
        if not isinstance(x, torch.SymInt):
            return algebra.lift(int(x))
        self._env = x.node.shape_env
        return self._convert(x.node.expr)

    def shape(self, node: Node) -> tuple[Expr, ...]:
        if node not in self._shapes:
            self._shapes[node] = tuple(map(self.of, nodes.value(node).shape))
        return self._shapes[node]

    def strides(self, node: Node) -> tuple[Expr, ...]:
        return tuple(map(self.of, nodes.value(node).stride()))

    def _convert(self, x: sympy.Expr) -> Expr:
        if x not in self._known:
            self._known[x] = self._translate(x)
        return self._known[x]

    def _translate(self, x: sympy.Expr) -> Expr:
        kind = type(x).__name__
        if x.is_Integer or self._pinned.get(x):
            return const(self._pinned.get(x) or int(x))
        if x.is_Symbol:
            x = self._representative(x)
            if x in self.fixed:
                return const(int(self.fixed[x]))
            if x in self._equal:
                return self._convert(self._equal[x])
            return size(x, *self._range(x))
        args = [self._convert(a) for a in x.args]
        if kind in _OPERATIONS:
            return _OPERATIONS[kind](*args)
        if kind in _DIVISIONS and algebra.nonnegative(args[1]):
            return algebra.divide(*args)[_DIVISIONS[kind]]
        if kind in ("Pow", "PowByNatural") and args[1].op == Op.CONST and args[1].attr >= 0:
            return algebra.mul(*[args[0]] * args[1].attr)
        if any(self.hint(s) is None for s in x.free_symbols):
            raise Decline(f"the size {x} is not a polynomial")
        return const(int(self.number(x)))

    def _range(self, symbol: sympy.Symbol) -> tuple[int | None, int | None]:
        """An argument that sizes no tensor may be any int64, such as the largest for "no limit"."""
        span, widest = self._env.var_to_range[symbol], torch.iinfo(torch.int64)
        unknown = (None, None) if symbol in self._layouts else (widest.min, widest.max)
        least, most = (
            int(end) if isinstance(end, sympy.Integer) and abs(end) <= 2**62 else default
            for end, default in zip((span.lower, span.upper), unknown, strict=True)
        )
        return least, most

    def number(self, x: sympy.Expr) -> Any:
        """The traced value of a scalar such as a scale, which a guard will hold."""
        if any(self.hint(s) is None for s in x.free_symbols):
            raise Decline("a Python number here depends on the contents of a tensor")
        self._fix(x.free_symbols)
        return x.xreplace(self.fixed)

    def _fix(self, symbols: Iterable[sympy.Symbol]) -> None:
        if new := {s: self.hint(s) for s in symbols if s not in self.fixed}:
            self.fixed |= new
            self._known, self._shapes = {}, {}
            raise _Again

    def _backed(self, expressions: Iterable[Expr]) -> set[sympy.Symbol]:
        symbols = (e.attr[0] for e in find(Op.SIZE, *expressions))
        return {s for s in symbols if self.hint(s) is not None}

    def require_constant(self, *extents: Expr) -> None:
        self._fix(self._backed(extents))
        if any(e.op != Op.CONST for e in extents):
            raise Decline("a head size depends on the contents of a tensor")

    def guard_equal(self, a: Expr, b: Expr) -> bool:
        """Whether a guard will hold two extents equal. None can, if they depend on tensor data."""
        if a is b or math.isnan(self.traced(a) + self.traced(b)):
            return a is b
        if self.traced(a) != self.traced(b):
            raise Decline(f"lengths of {self.traced(a)} and {self.traced(b)} should be equal")
        given = {e: x for x, e in self._known.items()}
        self._required.append(sympy.Eq(given.get(a, a.attr), given.get(b, b.attr)))
        return True

    def prefer_constant(self, *extents: Expr) -> None:
        """Fix these, except for what looks like a batch size, a table width or a pool."""
        self._fix(self._backed(extents) - (self._varying - self._shared))

    def fix_divisors(self, expressions: Iterable[Expr], caches: Iterable[Node] = ()) -> None:
        """Fix the page sizes and head counts that still divide an index, and the size of a page.

        A symbol that looks like a batch size is fixed only if it also sizes one of the `caches`:
        equal sizes share a symbol.
        """
        parts = list(walk(*expressions))
        free = self._varying | self._backed(e.extent for e in parts if e.op == Op.VAR)
        for e in parts:
            if e.op == Op.LOAD and not e.is_int:  # a stride that is known lets loads be wide
                strides = algebra.strides(e.args[1]).items()
                pages = (stride for term, stride in strides if term.op == Op.INDEX)
                self._fix(self._backed(pages) - free)
        divisions = [e for e in parts if e.op in (Op.DIV, Op.MOD)]
        symbols = self._backed(
            e if e.static and e.args[1].op != Op.CONST else e.args[1] for e in divisions
        )
        self._fix(symbols - (self._varying - self._shared))
        self._fix(symbols & self._backed(e for cache in caches for e in self.shape(cache)[1:]))

    def attempt(self, recognise: Callable[[], T]) -> T:
        """Run a recogniser until it fixes no more symbols. If it declines, none stays fixed."""
        before = dict(self.fixed)
        while True:
            try:
                return recognise()
            except _Again:
                continue
            except Decline:
                if self.fixed != before:
                    self.fixed, self._known, self._shapes = before, {}, {}
                raise

    def settled(self, e: Expr) -> Expr | None:
        """A rule for `scalar.transform` that applies what was fixed after `e` was lifted."""
        return (
            const(int(self.fixed[e.attr[0]]))
            if e.op == Op.SIZE and e.attr[0] in self.fixed
            else None
        )

    def traced(self, e: Expr) -> float:
        """The value of a static expression in the traced call; NaN if it depends on tensor data."""
        hints = {x.attr[0]: self.hint(x.attr[0]) for x in find(Op.SIZE, e)}
        if None in hints.values():
            return math.nan
        return scalar.evaluate(e, {s: int(v) for s, v in hints.items()})

    def install_guards(self) -> None:
        for fact in self._required:
            self._env.evaluate_expr(fact)
        for x, value in self._pinned.items():
            if value and all(self.hint(symbol) is not None for symbol in x.free_symbols):
                self._env.evaluate_expr(sympy.Eq(x, value))
        for symbol, hint in self.fixed.items():
            if symbol.is_integer:
                self._env.evaluate_expr(sympy.Eq(symbol, hint))
            else:
                guard_scalar(nodes.value(self.definition[symbol]))
