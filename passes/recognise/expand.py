"""MLA context expansion: gathered rows, projected, and packed into keys and values."""

from __future__ import annotations

import dataclasses
import functools

from torch.fx import Node

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import Expr, depends, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Expand, Product
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Unrelated
from compile_paged.passes.fusion import Fusion, Result, Scene, named
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.lift.lifter import Index, Lifter, refs
from compile_paged.passes.recognise import survivors
from compile_paged.passes.survey import Role

_PACKING = ("clone", "_to_copy", "cat", "stack", "copy")


def _packed(scene: Scene, root: Node) -> tuple[dict[Node, None], list[Node]]:
    """The nodes that only move the product around, and the tensors among them that others read."""
    needed: dict[Node, None] = {}
    region, pending = {root: None}, [root]
    while pending:
        node = pending.pop()
        for user in survivors.followers(scene, node):
            is_view = nodes.name(user) in ("split", "split_with_sizes", "unbind") or (
                memory.parent(user) is not None and not memory.changes_data(user)
            )
            packs = nodes.name(user) in _PACKING and not scene.memory.has_effect(user)
            if not (is_view or packs):
                needed[scene.memory.base[node]] = None
            elif user not in region:
                region[user] = None
                pending.append(user)
    return region, list(needed)


def recognise(scene: Scene, root: Node) -> Fusion:
    region, outputs = _packed(scene, root)
    if not outputs or not any(nodes.name(node) in ("cat", "copy") for node in region):
        raise Unrelated("the product is not packed with anything")
    scene.sizes.require_constant(scene.sizes.shape(root)[-1])
    shapes = (scene.sizes.shape(x) for x in (*region, *nodes.operands(root)) if nodes.is_tensor(x))
    scene.sizes.prefer_constant(*(n for shape in shapes for n in shape[1:][-2:]))
    writes = [w for node in outputs for w in scene.memory.writes(node)]
    for node in outputs:
        last = max(map(scene.memory.when, scene.memory.writes(node)), default=-1)
        users = (
            u for a in scene.memory.aliases[scene.memory.storage[node]] for u in nodes.readers(a)
        )
        if any(memory.parent(u) is None and scene.memory.position[u] < last for u in users):
            raise Unrelated("a packed tensor is read before it is complete")
    horizon = max(scene.memory.position[node] for node in (*outputs, *writes))

    def inline(node: Node, index: Index) -> bool:
        if node in scene.replaced or not nodes.is_tensor(node):
            return False
        if node in region or node in writes or node in outputs:
            return True
        moved = scene.survey[node] & (Role.GATHERED | Role.INPUT) or nodes.name(node) in _PACKING
        return bool(moved) or not nodes.value(node).is_floating_point()

    lifter = Lifter(scene.memory, scene.sizes, horizon + 1, inline)

    def lift(node: Node, index: Index) -> list[Expr]:
        value = lifter.at(node, index, horizon + 1)
        own = [c for c in find(Op.CLOSED, value) if c.attr.node is root]
        return [value, *(lifter.open(c, var("d", lifter.extent(c))) for c in own), *own]

    found: set[tuple[tuple[Expr, ...], Expr]] = set()
    products, copies = [], []
    for node in outputs:
        whole = digits.fresh(scene.sizes.shape(node))
        pieces = {i: lift(node, i) for i in digits.cut(whole, functools.partial(lift, node))}
        terms = (lifter.close(piece[1]) for piece in pieces.values() if piece[1:])
        per_row = {v for term in terms for v in _operands(term)[0].free}
        for index, (value, *opened) in pieces.items():
            axes = digits.variables(*index)
            row, weight = _operands(lifter.close(opened[0])) if opened else (value, None)
            rows = [
                v for v in axes if v in per_row or any(v in e.free for e in find(Op.INDEX, row))
            ]
            columns = [v for v in axes if v not in rows]
            if len(opened) > 2 or (weight and (depends(row, columns) or depends(weight, rows))):
                raise Unrelated("the rows do not share one weight")
            value = lifter.close(
                scalar.substitute(value, dict.fromkeys(opened[1:], spec.dot_slot(0)))
            )
            store = scene.result(Result(node), index, value, *columns)
            scene.sizes.require_constant(*(v.extent for v in columns))
            own, row, weight, store = named((tuple(rows), row, weight, store), rows, columns)
            if weight:
                found.add((own, row))
                products.append(Product(weight, store))
            else:
                copies.append((own, store))
    if len(found) != 1:
        raise Unrelated("the outputs do not come from one projection")
    ((rows_of_all, row),) = found
    loaded = refs(*spec.expressions((*products, *copies, row)))
    if any(own != rows_of_all for own, _ in copies) or any(
        r.base in (*region, *outputs) for r in loaded
    ):
        raise Unrelated("what is packed does not come from the same rows")
    axis = next(iter(row.free - {*rows_of_all}), None)
    caches = [ref.base for ref in refs(row) if scene.memory.may_be_cache(ref.base)]
    if axis is None or not caches or not copies:
        raise Unrelated("the rows are not read from a cache")
    scene.sizes.require_constant(axis.extent)
    dtype = nodes.value(nodes.operands(root)[-1]).dtype
    step = Expand(
        rows_of_all, axis, row, dtype, tuple(products), tuple(store for _, store in copies)
    )
    scene.sizes.fix_divisors(spec.expressions(step), caches)
    return Fusion("mla_expand", (_hoisted(step),), [*outputs, *writes], root, list(lifter.seen))


def _operands(term: Expr) -> tuple[Expr, Expr]:
    """(the gathered row, the weight)."""
    gathered = [x for x in term.args if any(e.free for e in find(Op.INDEX, x))]
    if term.op != Op.MUL or len(gathered) != 1:
        raise Unrelated("the product is not of gathered rows and a weight")
    return gathered[0], term.args[term.args[0] is gathered[0]]


def _hoisted(step: Expand) -> Expand:
    """Apply the rows' scale to the product, not to each of its terms."""
    inner, scales = factors.hoist([step.row], [step.axis])
    scaled = factors.product([spec.dot_slot(0), *scales])
    products = spec.substituted(step.products, {spec.dot_slot(0): scaled})
    return dataclasses.replace(step, row=factors.product(inner), products=products)
