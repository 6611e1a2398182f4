"""What attention and the indexer share: query-key products, and which axes make a tile's rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch.fx import Node

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import ONE, Axis, Expr, depends, find, var, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Dot, Runs
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Scene
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.lift.lifter import Index, Lifter, refs
from compile_paged.passes.lift.views import PERMUTES, RESHAPES
from compile_paged.passes.memory import parent
from compile_paged.passes.recognise import causes
from compile_paged.passes.survey import Role

T = TypeVar("T", bound=spec.Tiled)
KEY = Axis.KEY
MAX_DOTS, MAX_DEPTH = 8, 1024


def inlining(scene: Scene, forced: Iterable[Node]) -> Callable[[Node, Index], bool]:
    """Look inside what would be context-sized, and what costs nothing; leave the rest."""
    always = set(forced)

    def inline(node: Node, index: Index) -> bool:
        if node in always:
            return True
        if node in scene.replaced or not nodes.is_tensor(node) or scene.memory.may_be_cache(node):
            return False
        is_summary = scene.survey[node] & Role.SUMMARY and (
            scene.survey.does(node, Effect.REDUCES) or nodes.name(node) in ("cat", "stack")
        )
        if causes.truncates(node) or (is_summary and not scene.survey[node] & Role.SOFT):
            return False
        if not nodes.value(node).is_floating_point():
            return True
        if any(v.role is KEY for i in index for v in i.free):
            if _returned(scene, node) or _is_looked_up(scene, node, index):
                return False
            if scene.survey[node] & Role.SOFT:
                always.add(node)  # a sink column of it is read without the key
            return True
        name, inputs = nodes.name(node), nodes.operands(node)
        if name in ("mul", "div") and sum(nodes.value(x).ndim > 0 for x in inputs) < 2:
            return True
        is_free = not (inputs and nodes.reads_data(node)) or name in ("copy", "lift_fresh_copy")
        return is_free or _is_copy(scene, node) or bool(scene.survey[node] & Role.STATISTIC)

    return inline


def _is_looked_up(scene: Scene, node: Node, index: Index) -> bool:
    """A step's own rows, which a key picks by a table: they are few, so they are made first."""
    by_table = any(v.role is KEY for e in find(Op.LOAD, *index) for v in e.free)
    stored = Role.INPUT | Role.DENSE | Role.PAGED | Role.LATENT | Role.SOFT
    return by_table and not _is_copy(scene, node) and not scene.survey[node] & stored


def _is_copy(scene: Scene, node: Node) -> bool:
    return nodes.name(node) in ("clone", "_to_copy") or scene.survey.does(node, Effect.GATHERS)


def _returned(scene: Scene, node: Node) -> bool:
    """Concatenated keys that the graph returns must be built anyway, so they are no miss."""
    aliases = scene.memory.aliases[scene.memory.storage[node]]
    return nodes.name(node) == "cat" and any(u.op == "output" for a in aliases for u in a.users)


def follow(scene: Scene, start: Node, accept: Callable[[Node, Node], bool]) -> list[Node]:
    """`start` and its line of sole users that `accept(node, user)` allows."""
    chain = [start]
    while len(users := nodes.readers(chain[-1])) == 1 and accept(chain[-1], users[0]):
        chain.append(users[0])
    while parent(chain[-1]) is not None:
        chain.pop()
    return chain


def rearranges(node: Node, user: Node) -> bool:
    """Whether `user` holds the same numbers as `node`, perhaps in another order or float type."""
    name = nodes.name(user)
    if name not in (*RESHAPES, *PERMUTES, "clone", "_to_copy", "expand"):
        return False
    before, after = nodes.value(node), nodes.value(user)
    if name == "expand":
        return [str(n) for n in before.shape] == [str(n) for n in after.shape]
    if name == "_to_copy":
        return after.dtype in (*factors.HALVES, scalar.FLOAT) and after.device == before.device
    return bool(after.dtype == before.dtype)


def is_product(e: Expr, key: Expr) -> bool:
    return e.op == Op.CLOSED and key in e.free and e.attr.kind == "sum"


def opened(lifter: Lifter, e: Expr, key: Expr) -> list[Expr]:
    """`e` and a term of each product in it: all that decides how to split the digits."""
    products = [c for c in walk(e) if is_product(c, key)]
    return [e, *(lifter.open(c, var("d", lifter.extent(c))) for c in products)]


class Products:
    """The query-key products of one candidate. Each becomes a slot, with its scales outside."""

    def __init__(self, scene: Scene, lifter: Lifter, key: Expr) -> None:
        self.scene, self.lifter, self.key = scene, lifter, key
        self.dots: list[Dot] = []
        self.closed: dict[Expr, Expr] = {}  # each product, in terms of slots
        self.extract = scalar.transform(self._rule)

    @property
    def slots(self) -> frozenset[Expr]:
        return frozenset(map(spec.dot_slot, range(len(self.dots))))

    def forget(self, dots: int, closed: int) -> None:
        """Drop the products found since there were this many."""
        del self.dots[dots:]
        self.closed = dict(list(self.closed.items())[:closed])
        self.extract = scalar.transform(self._rule)

    def varies(self, e: Expr) -> bool:
        return self.key in e.free or depends(e, self.slots)

    def _rule(self, e: Expr) -> Expr | None:
        if self.key not in e.free:
            return e
        if e in self.closed or e.op != Op.CLOSED:
            return self.closed.get(e)
        if is_product(e, self.key):
            axis = var(f"d{len(self.dots)}", self.lifter.extent(e))
            terms = self._summands(self.lifter.open(e, axis), axis)
            closed = [self.lifter.close(term) for term in terms]
            if all(any(self._is_query(f, axis) for f in self.factors(x, axis)) for x in closed):
                self.lifter.sizes.require_constant(axis.extent)
                if axis.extent.attr > MAX_DEPTH:
                    reason = f"a head may have up to {MAX_DEPTH} elements"
                    raise Decline(reason, e.attr.node, "split the heads")
                parts = digits.pieces(axis, digits.seams(closed, axis))
                sums = [
                    self.piece(v, scalar.substitute(term, {axis: at}))
                    for term in terms
                    for v, at in parts
                ]
                self.closed[e] = functools.reduce(functools.partial(scalar.floating, "add"), sums)
                return self.closed[e]
        return self.lifter.materialise(e)

    def _summands(self, term: Expr, axis: Expr) -> list[Expr]:
        """max(q a, q b) is max(q, 0) max(a, b) + min(q, 0) min(a, b), as for a page's bounds.

        And where(c, q a, q b) is q where(c, a, b).
        """
        e = factors.unrounded(term)
        if e.op not in (Op.ADD, Op.MAX, Op.WHERE) or not all(
            self.key in x.free for x in e.args[-2:]
        ):
            return [term]
        if e.op == Op.ADD:
            return [x for side in e.args for x in self._summands(side, axis)]
        sides = [self.factors(side, axis) for side in e.args[-2:]]
        queries = {factors.product(f for f in side if self.key not in f.free) for side in sides}
        if len(queries) > 1:
            return [term]
        bounds = [factors.product(f for f in side if self.key in f.free) for side in sides]
        if e.op == Op.WHERE:
            return [factors.product([*queries, scalar.where(e.args[0], *bounds)])]
        pairs = (
            (scalar.floating(op, *queries, scalar.F0), scalar.floating(op, *bounds))
            for op in ("max", "min")
        )
        return list(map(factors.product, pairs))

    def of_one_element(self, body: Expr) -> Expr:
        """`body`, which holds no sum. Over a head of one element, a product needs none."""
        for e in walk(*find(Op.EXP, body)):
            is_pair = e.op == Op.MUL and sum(self.key in a.free for a in e.args) == 1
            is_data = is_pair and all(find(Op.LOAD, a) and not find(Op.CLOSED, a) for a in e.args)
            if is_data and caches(self.scene, self.key, e):
                self.closed[e] = self.add(var("d0", ONE), e)
                self.extract = scalar.transform(self._rule)
                return self.extract(body)
        return body

    def _is_query(self, factor: Expr, axis: Expr) -> bool:
        return self.key not in factor.free and (axis in factor.free or axis.extent is ONE)

    def factors(self, term: Expr, axis: Expr) -> list[Expr]:
        """Enter a rounding only where it holds both the query and the key."""

        def mixes(e: Expr) -> bool:
            parts = factors.flatten(e, lambda _: True)
            queries = [f for f in parts if self._is_query(f, axis) and not f.static]
            return self.key in e.free and any(
                f.dtype == e.dtype or e.op != Op.CAST for f in queries
            )

        return factors.flatten(term, mixes)

    def piece(self, axis: Expr, term: Expr) -> Expr:
        return self.add(axis, self.lifter.close(term))

    def add(self, axis: Expr, term: Expr) -> Expr:
        """The sum of `term` over `axis`, in terms of a new slot."""
        if len(self.dots) == MAX_DOTS:
            raise Decline(
                f"a score may have up to {MAX_DOTS} products",
                advice="gather all pages by one index, then take one product",
            )
        parts = self.factors(term, axis)
        inner, scales = (parts, []) if axis.extent is ONE else factors.hoist(parts, [axis])
        q = factors.product(f for f in inner if self.key not in f.free)
        k = factors.product(f for f in inner if self.key in f.free)
        self.dots.append(Dot(axis, q, k))
        return factors.product([spec.dot_slot(len(self.dots) - 1), *scales])


def caches(scene: Scene, key: Expr, *operands: Expr) -> list[Node]:
    """The inputs that these keys or values are read from."""
    bases = (r.base for x in _data_loads(key, operands) for r in refs(x.args[0]))
    return [
        base
        for base in dict.fromkeys(bases)
        if scene.memory.may_be_cache(base)
        or base in scene.expanded
        or scene.survey[base] & Role.SUMMARY
    ]


def _data_loads(key: Expr, operands: Sequence[Expr]) -> list[Expr]:
    return [x for x in find(Op.LOAD, *operands) if key in x.free]


def require_cache(
    scene: Scene, lifter: Lifter, key: Expr, what: str, *operands: Expr
) -> list[Node]:
    if found := caches(scene, key, *operands):
        return found
    for ref in refs(*_data_loads(key, operands)):
        if scene.survey[ref.base] & (Role.CACHED | Role.PAGED) and not _returned(scene, ref.base):
            raise causes.hidden(scene, lifter, ref, what)
    raise Unrelated(f"the {what} are not read from a cache")


def require_visible(
    scene: Scene, lifter: Lifter, key: Expr, role: Role, what: str, *read: Expr
) -> None:
    """Decline if a tensor is loaded that has this role, and that some operation hid from us."""
    for ref in refs(*(x.args[0] for x in _data_loads(key, read))):
        found = scene.survey[ref.write or ref.base]
        if found & role and not found & Role.STATISTIC and ref.base not in scene.expanded:
            raise causes.hidden(scene, lifter, ref, what)


def _runs(token: Expr, operands: Sequence[Expr], key: Expr) -> Runs | None:
    """A value loaded for each token, through which alone the keys depend on it."""
    for op in ("index", "load"):
        for value in find(op, *operands):
            if value.free == {token} and value.is_int:
                hidden = [scalar.substitute(x, {value: spec.RUN_VALUE}) for x in operands]
                is_table = any(
                    key in x.free and spec.RUN_VALUE in x.free for x in find(Op.INDEX, *hidden)
                )
                if is_table and not any(token in x.free for x in hidden):
                    return Runs(token, value)
    return None


def arrange(step: T, axes: Sequence[Expr], zeroed: Sequence[Expr] = ()) -> T:
    """Fill in `batch`, `rows` and `runs`: rows are the axes that keys and values ignore.

    `zeroed` are the values as they were written. Rows that zero different keys share no tile, or a
    NaN that one of them sees would reach the others.
    """
    value = getattr(step, "value", None)
    operands = [d.k for d in step.dots] + ([value] if value else []) + [*zeroed]
    batch = [v for v in axes if any(v in x.free for x in operands)]
    rows = [v for v in axes if v not in batch]
    runs = None
    if not any(depends(edge, rows) for edge in (step.lo, step.hi)):
        runs = next(filter(None, (_runs(v, operands, step.key) for v in batch)), None)
    if runs:
        hide = scalar.transform({runs.value: spec.RUN_VALUE}.get)
        dots = tuple(dataclasses.replace(d, k=hide(d.k)) for d in step.dots)
        step = dataclasses.replace(step, dots=dots, **({"value": hide(value)} if value else {}))  # type: ignore[arg-type]
        batch.remove(runs.token)
        rows.insert(0, runs.token)
    rows.sort(key=lambda v: v not in step.lo.free | step.hi.free)
    step = dataclasses.replace(step, batch=tuple(batch), rows=tuple(rows), runs=runs)
    return spec.substituted(step, digits.rename(batch, Axis.BATCH) | digits.rename(rows, Axis.ROW))
