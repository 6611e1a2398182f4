"""Attention: a sum over keys of exp(score) times values, with the scores' other statistics."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import ONE, ZERO, Expr, depends, find, var, walk
from compile_paged.ir.spec import MIXED, Indexer, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.fusion import Fusion, Result, Scene
from compile_paged.passes.lift.lifter import Index, Lifter, refs
from compile_paged.passes.recognise import absorb, causes, digits, factors, survivors, tiles
from compile_paged.passes.recognise.attention_steps import Draft, steps
from compile_paged.passes.recognise.softmax import Mismatch, Softmax, Term
from compile_paged.passes.survey import Role


def recognise(scene: Scene, root: Node, together: bool) -> list[Fusion]:
    """The op for a candidate, last. With `together` it also returns the statistics that other
    code needs; without, for when that code feeds the op itself, each has an op of its own."""
    chain = tiles.follow(scene, root, lambda node, user: _continues(scene, node, user, together))
    try:
        main = _matched(scene, chain)
    except Mismatch as why:
        raise why if causes.reads_pages(scene, root) else Unrelated(why.reason) from None
    products = [closed.attr.node for closed in main.products.closed if closed.op == "closed"]
    products = products or [n for n in main.lifter.seen if scene.survey[n] & Role.SOFT][:1]
    region, reductions = survivors.frontier(
        scene, [p for p in products if p is not root], [root], scene.survey.attention, "scores"
    )
    absorbed = {*region, *chain, *reductions}
    loaded = {ref.base for ref in refs(*main.expressions())}
    if kept := next((node for node in region if node in loaded), None):
        raise survivors.needed("scores", survivors.summary(kept, region) or kept)
    separate = []
    for statistic in _values(reductions):
        if statistic in scene.survey.attention and statistic not in main.lifter.seen:
            continue  # another product with the same probabilities: a candidate of its own
        if statistic in loaded or survivors.outlives(scene, statistic, absorbed):
            if together and statistic not in loaded:
                main.add(statistic)
            else:
                separate.append(_matched(scene, [statistic]).fusion())
    return [*separate, main.fusion()]


def _continues(scene: Scene, node: Node, user: Node, normalise: bool) -> bool:
    if scene.memory.writes(node):
        return False
    if normalise and nodes.name(user) == "div" and user.args[0] is node and not user.kwargs:
        divisor, same = user.args[1], scene.sizes.shape(user) == scene.sizes.shape(node)
        return same and nodes.is_tensor(divisor) and bool(scene.survey[divisor] & Role.STATISTIC)  # type: ignore[index]
    return tiles.rearranges(node, user)


def _values(reductions: Sequence[Node]) -> Iterator[Node]:
    for node in reductions:
        if nodes.is_tensor(node):
            yield node
        else:
            yield from (u for u in node.users if u.target is operator.getitem and u.users)


def _matched(scene: Scene, chain: list[Node]) -> _Match:
    try:
        return _Match(scene, chain, swapped=False)
    except Mismatch as first:
        try:
            return _Match(scene, chain, swapped=True)
        except Decline:
            raise first from None


class _Match:
    """`chain` runs from the reduction to the node that the op replaces."""

    def __init__(self, scene: Scene, chain: list[Node], swapped: bool) -> None:
        self.scene, self.root, self.top, self.swapped = scene, chain[0], chain[-1], swapped
        self.forced = set(chain)
        horizon = scene.memory.position[self.top]
        policy = tiles.inlining(scene, chain)
        self.lifter = Lifter(
            scene.memory, scene.sizes, horizon, lambda n, at: n in self.forced or policy(n, at)
        )
        index = digits.refine(digits.fresh(scene.sizes.shape(self.top)), self._probe)
        result, closed, self.key, position = self._lift(self.top, index)
        self.products = absorb.Products(scene, self.lifter, self.key)
        self.softmax = Softmax(self.products)
        self.axes = digits.variables(*index)
        self.feature: Expr | None = None
        self.values: list[Expr] = []
        self.rounded = nodes.value(self.top).dtype in factors.HALVES
        self.joined: dict[Expr, Expr] = {}
        self.projection: absorb.Values | None = None
        body = self.lifter.open(closed, position)
        if scene.projects and self.root in scene.survey.projected and closed.attr.part != "product":
            body, self.projection = absorb.values(self.products, body)
        body = self.products.extract(body)
        self.axes += [self.projection.axis] if self.projection else []
        tiles.require_visible(scene, self.lifter, self.key, Role.SOFT, "scores", body)
        body = body if self.products.dots else self._unit_head(body)
        keys = [d.k for d in self.products.dots]
        self.caches = tiles.require_cache(scene, self.lifter, self.key, "keys", *keys)
        if closed.attr.kind == "sum" and self.root in scene.survey.attention:
            try:
                term = self.softmax.term(body, closed)
            except Mismatch as why:
                raise causes.after_softmax(scene, self.lifter, why) from None
            self.softmax.known[closed] = self._mix(term, closed)
        elif closed.attr.kind != "min":
            self.softmax.known[closed] = self.softmax.along(closed, position)
        else:
            raise Mismatch("the minimum of the scores is needed", self.root, "drop this use")
        columns: list[Expr] = [self.feature] if self.feature else []
        self.outputs = [self._output(self.top, index, result, *columns)]
        self.after: tuple[Indexer, ...] = ()
        if self.projection:
            self.outputs[0], step = self.projection.apply(self.outputs[0], self.axes, self.spare)
            self.after = (step,)
        self.replaces = [self.top]
        scene.sizes.fix_divisors(self.expressions(), self.caches)

    def _lift(self, node: Node, index: Index) -> tuple[Expr, Expr, Expr, Expr]:
        """(the node's value, the reduction in it, the key, the key's place in that reduction)."""
        result = self.lifter.at(node, index, self.scene.memory.position[node] + 1)
        root = self.root if node is self.top else node
        own = [c for c in find("closed", result) if c.attr.node is root]
        if not own:
            why = self.lifter.opaque.get(self.scene.memory.ref(root, 0))
            raise why or Unrelated("nothing is summed")
        closed = next((c for c in own if c.attr.kind == "sum"), own[0])
        key = var(tiles.KEY, self.lifter.extent(closed))
        if key.extent is ZERO:
            raise Unrelated("there are no keys")
        if not self.swapped:
            return result, closed, key, key
        # A product over a page axis and an offset axis may order the two either way.
        for division in find("div", self.lifter.open(closed, key)):
            minor = division.args[1]
            if division.args[0] is key and (major := algebra.quotient(key.extent, minor)):
                high, low = algebra.divide(key, major)
                return result, closed, key, algebra.add(algebra.mul(low, minor), high)
        raise Mismatch("the keys lie along one axis")

    def _probe(self, index: Index) -> list[Expr]:
        result, closed, key, position = self._lift(self.top, index)
        found = [result, *tiles.opened(self.lifter, self.lifter.open(closed, position), key)]
        if not digits.splits(found, digits.variables(*index)):
            divisions = [e for e in walk(*found) if e.op in ("div", "mod") and key not in e.free]
            self.scene.sizes.fix_divisors(divisions)
        return found

    def _unit_head(self, body: Expr) -> Expr:
        """With a head size of one, a product may be written with no sum."""
        for e in walk(*find("exp", body)):
            if e.op == "mul" and sum(self.key in a.free for a in e.args) == 1:
                cached = tiles.caches(self.scene, self.key, e)
                if cached and all(find("load", a) and not find("closed", a) for a in e.args):
                    self.products.closed[e] = self.products.add(var("d0", ONE), e)
                    self.products.refresh()
                    return scalar.substitute(body, {e: self.products.closed[e]})
        tiles.require_visible(
            self.scene, self.lifter, self.key, Role.PAGED, "scores", *find("exp", body)
        )
        raise Unrelated("the scores are no product of queries and keys")

    def _mix(self, term: Term, closed: Expr) -> Expr:
        """Features are the axes of the result that only the values depend on."""
        scored = [term.exponent.core, *spec.expressions(tuple(self.products.dots))]
        features = [v for v in self.axes if not any(v in e.free for e in scored)]
        cached = [f for f in term.factors if self.key in f.free]
        self.spare = [v for v in features if not any(v in f.free for f in cached)]
        features = [v for v in features if v not in self.spare]
        if self.projection:  # the features that are left belong to the weight
            self.spare = [v for v in self.spare if v in self.projection.weight.free]
            self.axes = [v for v in self.axes if v not in self.spare]
            if features != [self.projection.axis]:
                reason = "the values are scaled after they are projected"
                raise Decline(reason, self.root, "scale the weight instead")
        is_statistic = not features and not tiles.caches(self.scene, self.key, *cached)
        if is_statistic and nodes.name(self.root) in nodes.REDUCTIONS:
            raise Unrelated("no values are summed")
        self.scene.sizes.require_constant(*(v.extent for v in features))
        self.feature = var("e", scalar.count(features))
        if self.feature.extent.attr > tiles.MAX_DEPTH:
            raise Decline(
                f"values may be up to {tiles.MAX_DEPTH} wide", self.root, "split the heads"
            )
        places = algebra.unflatten(self.feature, [v.extent for v in features])
        self.joined = dict(zip(features, places, strict=True))
        self.axes = [v for v in self.axes if v not in features]
        join = scalar.transform(self.joined.get)
        term.factors = [self.lifter.close(f) if self.key in f.free else f for f in term.factors]
        self.rounded |= term.rounded

        def accumulate(varying: list[Expr]) -> Expr:
            self.values = list(map(join, varying))
            return MIXED

        # Scales of the values that are the same for every key apply once, to the result.
        inner, outer = factors.hoist(term.factors, [self.key])
        term.factors = inner + outer
        result = self.softmax.total(term, closed, accumulate)
        self.caches += tiles.require_cache(
            self.scene, self.lifter, self.key, "values", *self.values
        )
        return result

    def _output(self, node: Node, index: Index, value: Expr, *columns: Expr) -> Store:
        join = scalar.transform(self.joined.get)
        value = join(self.softmax.express(value))
        return self.scene.result(Result(node), tuple(map(join, index)), value, *columns)

    def add(self, node: Node) -> None:
        """Return a statistic too. Its index space is matched to ours through the product's."""
        self.forced.add(node)

        def place(closed: Expr) -> Expr:
            flat = algebra.flatten(closed.args, self.scene.sizes.shape(closed.attr.node))
            return algebra.partition(flat, [self.key])[1]

        ours = next(iter(self.products.closed))

        def theirs(index: Index) -> list[Expr]:
            closed = self._lift(node, index)[1]
            products = find("closed", self.lifter.open(closed, self.key))
            return [place(c) for c in products if c.attr == ours.attr][:1]

        swapped, self.swapped = self.swapped, False
        mismatch = Decline(
            f"{nodes.label(node)} also reads the scores, and is not a maximum or a sum of their "
            "exponentials along the keys",
            node,
            "drop this use of the scores, or compute it from a product of its own",
        )
        index = digits.refine(digits.fresh(self.scene.sizes.shape(node), "j"), theirs)
        self.scene.sizes.fix_divisors(theirs(index))
        own, target = digits.variables(*index), place(ours) if ours.op == "closed" else ONE
        mapping = {}
        for v in own:
            stride = next((algebra.coefficient(flat, v)[0] for flat in theirs(index)), None)
            if stride is None or not stride.static or not algebra.at_most(1, stride):
                raise self._unaligned(mismatch)
            mapping[v] = algebra.mod(algebra.div(target, stride), v.extent)
        index = tuple(scalar.substitute(i, mapping) for i in index)
        covers = all(any(v in i.free for i in index) for v in self.axes)
        if not covers or scalar.count(own) is not scalar.count(self.axes):
            raise self._unaligned(mismatch)
        value, closed, _, _ = self._lift(node, index)
        self.swapped = swapped
        try:
            self.softmax.known[closed] = self.softmax.resolve(closed)
        except Mismatch:
            raise self._unaligned(mismatch) from None
        self.outputs.append(self._output(node, index, value))
        self.replaces.append(node)

    def _unaligned(self, why: Decline) -> Decline:
        """Index spaces may still line up once the head counts are numbers."""
        self.scene.sizes.prefer_constant(*(v.extent for v in self.axes))
        return why

    def expressions(self) -> list[Expr]:
        assert self.softmax.main is not None
        parts = (tuple(self.products.dots), tuple(self.outputs), *self.values, *self.softmax.sums)
        return [self.lifter.close(self.softmax.main.core), *spec.expressions(parts)]

    def fusion(self) -> Fusion:
        main = self.softmax.main
        assert main is not None
        if any(depends(x, self.products.slots) for x in spec.expressions(tuple(self.outputs))):
            raise Decline("one of the scores is used on its own", self.root, "drop that use")
        draft = Draft(
            axes=self.axes,
            key=self.key,
            dots=self.products.dots,
            core=self.lifter.close(main.rounded),
            slope=main.slope,
            peak_type=self.softmax.peak_type,
            sums=self.softmax.sums,
            gates=self.softmax.gates,
            feature=self.feature,
            values=self.values,
            rounded=self.rounded,
            outputs=self.outputs,
            root=self.root,
        )
        found: tuple[spec.Step, ...] = (*self.products.before, *steps(draft), *self.after)
        fusion = Fusion("attention", found, self.replaces, self.root, list(self.lifter.seen))
        for what, operands in (("values", self.values), ("keys", [d.k for d in draft.dots])):
            for ref in refs(*operands):
                if ref in self.lifter.opaque and self.scene.survey[ref.base] & Role.PAGED:
                    fusion.shortfall = causes.hidden(self.scene, self.lifter, ref, what)
        return fusion
