"""Keys and values that are a cache's rows times a weight, as in MLA written without absorption.

q . (W x) is (q W) . x, and sum p (W x) is W (sum p x). So the weight moves to the queries and to
the result, each in a small step of its own, and the attention reads the cache itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import ZERO, Expr, depends, find, load, var, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Dot, Matmul, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.fusion import Scene, scratch
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.lift.lifter import Lifter
from compile_paged.passes.recognise import tiles


def _projection(products: tiles.Products, e: Expr, name: str) -> tuple[Expr, Expr, Expr] | None:
    """(axis, row, weight), if `e` is the sum over the axis of a cache's row times a weight."""
    scene, lifter, key = products.scene, products.lifter, products.key
    e = factors.unrounded(e)
    if not tiles.is_product(e, key):
        return None
    axis = var(name, lifter.extent(e))
    term = lifter.close(lifter.open(e, axis))
    if term.op != Op.MUL or sum(key in x.free for x in term.args) != 1:
        return None
    row, weight = sorted(term.args, key=lambda x: key not in x.free)
    if not tiles.caches(scene, key, row):
        return None
    scene.sizes.require_constant(axis.extent)
    return (axis, row, weight) if axis.extent.attr <= tiles.MAX_DEPTH else None


def _product(dot: Dot, column: Expr, store: Store) -> Matmul:
    """`store` of a product for each `column`."""
    key = var(tiles.KEY, column.extent)
    step = Matmul(
        key=column,
        dots=(dot,),
        operands=factors.operand_type([dot.q, dot.k]),
        lo=ZERO,
        hi=column.extent,
        outputs=(dataclasses.replace(store, value=spec.dot_slot(0), columns=(column,)),),
    )
    axes = [v for v in digits.variables(store.address) if v is not column]
    names = {column: key, dot.axis: var("d0", dot.axis.extent)}
    return tiles.arrange(spec.substituted(step, names), axes)


class Products(tiles.Products):
    """Query-key products, with the steps that move the keys' weights to the queries."""

    def __init__(self, scene: Scene, lifter: Lifter, key: Expr) -> None:
        super().__init__(scene, lifter, key)
        self.before: list[Matmul] = []

    def piece(self, axis: Expr, term: Expr) -> Expr:
        parts = self.factors(term, axis)
        keys = [f for f in parts if self.key in f.free and axis in f.free]
        name = f"{axis.attr}c"
        found = len(keys) == 1 and _projection(self, keys[0], name)
        if not found or axis in found[1].free:
            return super().piece(axis, term)
        inner, row, weight = found
        others = [self.lifter.close(f) for f in parts if f is not keys[0]]
        queries, scales = factors.hoist(others, [axis])
        dot = Dot(axis, factors.product(queries), weight)
        axes = [v for v in digits.variables(dot.q, weight) if v not in (axis, inner)] + [inner]
        node = factors.unrounded(keys[0]).attr.node
        dtype = nodes.value(node).dtype
        moved, address = scratch(f"queries{len(self.before)}", self, axes, dtype)
        self.before.append(_product(dot, inner, Store(moved, dtype, address, ZERO)))
        product = self.add(inner, scalar.floating(Op.MUL, load(moved, address, dtype), row))
        return factors.product([product, *scales])


@dataclass
class Values:
    """The weight that was taken off the values, which now have `axis` as their feature."""

    axis: Expr
    weight: Expr
    node: torch.fx.Node

    def apply(
        self, result: Store, axes: Sequence[Expr], features: Sequence[Expr]
    ) -> tuple[Store, Matmul]:
        """(the attention's store, the step that makes `result` of it)."""
        if len(features) != 1 or depends(result.value, features):
            raise Decline("the values' weight cannot be moved", self.node, "absorb it by hand")
        (column,), dtype = result.columns, nodes.value(self.node).dtype
        mixed, address = scratch("mixed", result.buffer.attr, [*axes, column], dtype)
        weight = scalar.substitute(self.weight, {self.axis: column})
        dot = Dot(column, load(mixed, address, dtype), weight)
        store = Store(mixed, dtype, address, result.value, (column,))
        return store, _product(dot, features[0], result)


def values(products: tiles.Products, term: Expr) -> tuple[Expr, Values | None]:
    """A term of the sum over keys, with the cache's row in the place of its projection."""
    parts = factors.flatten(term, lambda e: any(find(op, e) for op in ("exp", "exp2", "closed")))
    for factor in parts:
        is_linear = sum(factor in walk(part) for part in parts) == 1
        if is_linear and (found := _projection(products, factor, "latent")):
            axis, row, weight = found
            node = factors.unrounded(factor).attr.node
            return scalar.substitute(term, {factor: row}), Values(axis, weight, node)
    return term, None
