"""In-place writes to an input: cache writes, block copies and gathers into a workspace."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import BITS, ONE, TRUE, ZERO, Expr, find, var, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Nest, Scatter, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.fusion import Fusion, Result, Scene, named
from compile_paged.passes.lift import digits, gathers
from compile_paged.passes.lift.lifter import Call, Index, Lifter, refs
from compile_paged.passes.lift.views import replaced
from compile_paged.passes.memory import Ref
from compile_paged.passes.nodes import INDEXED
from compile_paged.passes.recognise import exact, overlap, padding
from compile_paged.passes.survey import Role

MAX_REDUCTION = 1024
MAX_PIECES = 128  # each has sizes among the arguments of a kernel, of which a GPU takes 4 KiB


def recognise(scene: Scene, write: Node) -> Fusion:
    try:
        return _recognise(scene, write, exact.inlining(scene))
    except Unrelated:
        raise
    except Decline:  # let the next compiler build the values, and store those
        return _recognise(scene, write, lambda node, index: False)


def _recognise(scene: Scene, write: Node, inline: Callable[[Node, Index], bool]) -> Fusion:
    time = scene.memory.position[write]
    lifter = Lifter(scene.memory, scene.sizes, time, inline)
    lifter.filters = []
    call = Call(lifter, write, time)
    if call.args.get("accumulate") or call.args.get("reduce") or len(nodes.written(write)) > 1:
        raise Unrelated("this adds to what is there")
    target = nodes.value(call.source)
    layout = zip(scene.sizes.strides(call.source), call.shape(call.source), strict=True)
    if any(stride is ZERO and extent is not ONE for stride, extent in layout):
        raise Unrelated("the target overlaps itself")

    def lift(index: Index) -> tuple[Expr, Expr]:
        place, value = _assignment(call, index)
        return call.read(call.source, place), _reductions(lifter, scalar.cast(value, target.dtype))

    # torch traces `index_put` without checking that its operands broadcast.
    nests, domain = [], _domain(call)
    stretched = gathers.stretched(call) if call.name in INDEXED[:2] else []
    unchecked = [axis for axis, n in stretched if not scene.sizes.guard_equal(n, domain[axis])]
    for index in digits.cut(digits.fresh(domain), lift):
        element, value = lift(index)
        if element.op != Op.LOAD:
            raise Decline("the target is not a plain view of a tensor", write)
        lifter.require_current(element)
        store = Store(element.args[0], element.dtype, element.args[1], value)
        filtered = _unfiltered(digits.variables(*index), store, lifter.filters)
        if any(index[axis].free & {*filtered[0]} for axis in unchecked):
            raise Decline(
                "the slots and the values may differ in number",
                advice="give them one length, and filter them by one mask tensor",
            )
        nests.append(_nest(scene, *padding.as_mask(*filtered)))
    base = scene.memory.base[call.source]
    scene.sizes.fix_divisors(spec.expressions(tuple(nests)), [base])
    if call.name in INDEXED:
        scene.sizes.prefer_constant(*(v.extent for n in nests for v in n.stores[0].columns))
    nests = [_ordered(scene, nest, alone=len(nests) == 1) for nest in nests]
    kind = _label(scene, base, nests[0], list(lifter.opaque))
    return Fusion(
        kind, (Scatter(tuple(map(_as_bits, nests))),), [write], write, [*lifter.seen, write]
    )


def gather(scene: Scene, node: Node) -> Fusion:
    """A ragged gather of pages whose rows are a new tensor."""
    lifter = scene.lifter(node, exact.inlining(scene))

    def lift(index: Index) -> list[Expr]:
        return [_reductions(lifter, lifter.at(node, index))]

    nests = []
    for index in digits.cut(digits.fresh(scene.sizes.shape(node)), lift):
        store = scene.result(Result(node), index, *lift(index))
        nests.append(_nest(scene, digits.variables(*index), store, TRUE))
    values = [store.value for nest in nests for store in nest.stores]
    tables = [
        x for i in find(Op.INDEX, *values) for x in find(Op.LOAD, i) if find(Op.LOAD, x.args[1])
    ]
    if not any(find(Op.DIV, x) for x in tables):
        raise Unrelated("no page is looked up for each row")
    scene.sizes.fix_divisors(values, [ref.base for ref in refs(*values)])
    step = Scatter(tuple(map(_as_bits, nests)))
    return Fusion("cache_gather", (step,), [node], node, list(lifter.seen))


def is_ragged(scene: Scene, node: Node) -> bool:
    """Whether it is a `cat` of stretches of a cache that differ in where they lie and in length."""
    if nodes.name(node) != "cat" or not nodes.is_tensor(node) or scene.memory.writes(node):
        return False
    given, rank = nodes.arguments(node), nodes.value(node).ndim

    def is_stretch(piece: Node) -> bool:
        role, base = scene.survey[piece], scene.memory.base[piece]
        is_row = nodes.value(piece).ndim < scene.memory.rank(base)
        is_cut = math.isnan(scene.sizes.traced(scene.sizes.shape(piece)[given["dim"]]))
        is_cached = role & Role.GATHERED or (role & Role.DENSE and (is_row or is_cut))
        return bool(is_cached) and not role & (Role.RANKABLE | Role.LATENT)

    stretches = [x for x in given["tensors"] if nodes.value(x).ndim == rank and is_stretch(x)]
    return given["dim"] % rank < rank - 1 and len(set(map(scene.sizes.shape, stretches))) > 1


def ragged(scene: Scene, node: Node) -> Fusion:
    """Each piece of a `cat` is a nest. Those that are alike are rolled into one later."""
    time = scene.memory.position[node]
    lifter = Lifter(scene.memory, scene.sizes, time, exact.inlining(scene))
    call = Call(lifter, node, time)
    dim, start, nests = call.dim(rank=len(call.shape())), ZERO, []
    pieces = [x for x in call.args["tensors"] if ZERO not in call.shape(x)]
    if len(pieces) > MAX_PIECES:
        raise Decline(f"a `cat` may have up to {MAX_PIECES} pieces", node, "gather by one index")

    def lift(piece: Node, index: Index) -> list[Expr]:
        return [_reductions(lifter, scalar.cast(call.read(piece, index), call.dtype))]

    for piece in pieces:
        whole = digits.fresh(call.shape(piece))
        for index in digits.cut(whole, functools.partial(lift, piece)):
            place = replaced(index, dim, algebra.add(index[dim], start))
            store = scene.result(Result(node), place, *lift(piece, index))
            nests.append(_nest(scene, digits.variables(*index), store, TRUE, index[dim].free))
        start = algebra.add(start, call.shape(piece)[dim])
    values = [store.value for nest in nests for store in nest.stores]
    scene.sizes.fix_divisors(values, [ref.base for ref in refs(*values)])
    scene.sizes.prefer_constant(*(v.extent for n in nests for v in n.stores[0].columns))
    step = Scatter(tuple(map(_as_bits, nests)))
    return Fusion("cache_gather", (step,), [node], node, [*lifter.seen, node])


def _domain(call: Call) -> Index:
    if call.name in INDEXED[:2]:
        return gathers.subscripted_shape(call)
    shape = call.shape(call.source)
    if call.name == "scatter":
        return call.shape(call.args["index"])
    if call.name in INDEXED:
        count = algebra.mul(*call.shape(call.args["index"]))
        return (*shape[: call.dim()], count, *shape[call.dim() + 1 :])
    return shape


def _assignment(call: Call, index: Index) -> tuple[Index, Expr]:
    """The element of the target that a point of the domain writes, and its new value."""
    if call.name in INDEXED[:2]:
        values = call.args["values"]
        spare = max(nodes.value(values).ndim - len(index), 0)
        return gathers.subscripted(call, index), call.read(values, (ZERO,) * spare + index)
    if call.name not in INDEXED:
        if call.name not in exact.OPERATIONS or not exact.is_exact(call.node):
            raise Unrelated(f"`{call.name}` is left to the next compiler")
        source = call.args.get("src")
        return index, call.read(source, index) if source else call.lifter.apply(call.node, index)
    value = next(call.args[k] for k in ("source", "src", "value") if k in call.args)
    position = index if call.name == "scatter" else index[call.dim() :][:1]
    return gathers.along(call, index, position, wraps=call.name == "index_fill"), call.read(
        value, index
    )


def _reductions(lifter: Lifter, e: Expr, depth: int = 0) -> Expr:
    """A short maximum, as for a scale, is taken in the kernel. Other reductions are inputs."""

    def rule(x: Expr) -> Expr | None:
        if x.op != Op.CLOSED or isinstance(x.attr, gathers.Filter):
            return None
        extent = lifter.extent(x)
        if (
            x.attr.kind == "sum"
            or depth
            or not lifter.sizes.traced(extent) <= MAX_REDUCTION
            or not x.free
        ):
            return lifter.materialise(x)
        lifter.sizes.require_constant(extent)
        axis = var("k", extent)
        return scalar.reduce(
            x.attr.kind, axis, _reductions(lifter, lifter.open(x, axis), depth + 1)
        )

    return scalar.transform(rule)(e)


def _unfiltered(
    axes: list[Expr], store: Store, filters: list[Expr]
) -> tuple[list[Expr], Store, Expr]:
    """A write over the true points of a mask is one over all points, guarded by the mask."""
    picks = find(Op.CLOSED, store.address, store.value) + [f for f in filters if f.args[0] in axes]
    if not picks:
        return axes, store, TRUE
    (j,), chosen = picks[0].args, picks[0].attr
    if j not in axes or any(p.args != (j,) or p.attr[:2] != chosen[:2] for p in picks):
        raise Decline(
            "the slots and the values are filtered by different masks", advice="use one mask"
        )
    points = {p: chosen.points[p.attr.dim] for p in picks}
    store = spec.substituted(store, points)
    if j in store.address.free | store.value.free or find(Op.CLOSED, chosen.mask):
        raise Decline(
            "only one of the slots and the values is filtered by the mask",
            advice="index both by the mask, as in `cache[slots[real]] = k[real]`",
        )
    return (
        [*(v for v in chosen.points if v.extent is not ONE), *(v for v in axes if v is not j)],
        store,
        chosen.mask,
    )


def _nest(
    scene: Scene, axes: list[Expr], store: Store, valid: Expr, tokens: Iterable[Expr] = ()
) -> Nest:
    """Rows are the axes that choose a slot or a scale; columns span an axis of the target."""
    chosen = [e for e in walk(store.address, store.value) if e.op in (Op.INDEX, Op.REDUCE)]
    per_row = valid.free.union(tokens, *(e.free for e in chosen))
    columns = [v for v in axes if v not in per_row and v in store.address.free]
    if isinstance(store.buffer.attr, Ref) and not any(
        e.free for e in find(Op.INDEX, store.address)
    ):
        whole = set(scene.sizes.shape(store.buffer.attr.base)[1:])
        while len(columns) > 1 and (
            columns[0].extent not in whole or columns[0].extent.op != Op.CONST
        ):
            del columns[0]
    rows = [v for v in axes if v not in columns]
    nest = Nest(tuple(rows), (dataclasses.replace(store, columns=tuple(columns)),), valid)
    return named(nest, rows, columns)


def _ordered(scene: Scene, nest: Nest, alone: bool) -> Nest:
    """Eager reads all of the value before it writes any."""
    (written,) = overlap.writes(scene, nest)
    same = [a for a in overlap.reads(scene, nest) if a.storage is written.storage]
    clashes = [a for a in same if not (alone and overlap.disjoint(a, written))]
    if (
        alone and all(a == written for a in clashes) and not find(Op.INDEX, written.address)
    ) or not clashes:
        return nest
    if not alone or not overlap.private_columns([written, *clashes], nest.stores[0].columns):
        raise Decline("the write overlaps what it reads", advice="clone the value first")
    return dataclasses.replace(nest, coupled=nest.rows, reads_first=True)


def _as_bits(nest: Nest) -> Nest:
    """A plain copy moves integers, so that every dtype and every NaN arrives unchanged."""
    (store,) = nest.stores
    value, bits = store.value, BITS.get(store.dtype.itemsize)
    is_moved = value.op == Op.LOAD or (value.op == Op.WHERE and store.dtype.itemsize == 1)
    if not (bits and is_moved and value.is_float and value.dtype == store.dtype):
        return nest
    store = dataclasses.replace(store, dtype=bits, value=scalar.bitcast(value, store.dtype, bits))
    return dataclasses.replace(nest, stores=(store,))


def _label(scene: Scene, target: Node, nest: Nest, opaque: list[Ref]) -> str:
    """Rows that come out of a cache make a copy or a gather. New tokens make a write."""
    (store,) = nest.stores
    indexed = any(e.free for e in find(Op.INDEX, store.address))
    for x in find(Op.LOAD, store.value):
        source = x.args[0].attr.base
        if x.args[0].attr in opaque and nodes.name(source) == "_to_copy":  # from another device
            moved = nodes.operands(source)[0]
            if indexed and nodes.name(scene.memory.base[moved]) in nodes.GATHERS:
                return "block_copy"
        if not scene.memory.may_be_cache(source):
            continue
        shape, own = scene.sizes.shape(source), scene.sizes.shape(target)
        same = source is target
        looked_up = any(e.free for e in find(Op.INDEX, x.args[1]))
        if x is store.value and (same or len(shape) == len(own)) and indexed == looked_up:
            is_new = shape[0] in [v.extent for v in nest.rows] if indexed else len(shape) < 4
            if same or (shape[1:] == own[1:] and not is_new and (indexed or len(nest.rows) == 0)):
                return "block_copy"
        if not indexed and looked_up and not same:
            return "cache_gather"
    return "cache_write"
