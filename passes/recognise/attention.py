"""Attention: a sum over keys of exp(score) times values, with the scores' other statistics."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import ONE, ZERO, Expr, depends, find, var, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import MIXED, Matmul, Store
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Fusion, Result, Scene
from compile_paged.passes.lift import digits, factors
from compile_paged.passes.lift.lifter import Index, refs
from compile_paged.passes.recognise import absorb, causes, survivors, tiles
from compile_paged.passes.recognise.attention_steps import Draft, steps
from compile_paged.passes.recognise.softmax import Mismatch, Softmax, Term
from compile_paged.passes.survey import Role

MAX_KEY_AXES = 3


def recognise(scene: Scene, root: Node) -> list[Fusion]:
    """The op for a candidate, last. It also returns the statistics that other code needs, except
    those that feed it or are of other scores: those have ops before it."""
    chain = tiles.follow(scene, root, lambda node, user: _continues(scene, node, user))
    main = _match(scene, chain)
    products = [closed.attr.node for closed in main.products.closed if closed.op == Op.CLOSED]
    products = products or [n for n in main.lifter.seen if scene.survey[n] & Role.SOFT][:1]
    region, reductions = survivors.frontier(
        scene, [p for p in products if p is not root], [root], scene.survey.attention, "scores"
    )
    absorbed = {*region, *chain, *reductions}
    loaded = {ref.base for ref in refs(*main.expressions())}
    if kept := next((node for node in region if node in loaded), None):
        if ref := next((ref for ref in main.lifter.opaque if ref.base is kept), None):
            raise causes.hidden(scene, main.lifter, ref, "scores")
        raise survivors.needed("scores", survivors.summary(kept, region) or kept)
    # Another product with the same probabilities is a candidate of its own.
    others = [x for x in reductions if x in scene.survey.attention and x not in main.lifter.seen]
    start = min(map(scene.memory.when, absorbed))
    statistics = list(_values([x for x in reductions if x not in others]))
    used = loaded | scene.loaded
    needed = [x for x in statistics if x in used or survivors.outlives(scene, x, absorbed)]
    wanted = survivors.ancestors(scene, others, start).difference(needed)
    main.take([x for x in statistics if x in wanted])
    matches = [main]
    while needed := matches[0].take(needed):
        statistic = max(needed, key=scene.memory.when)
        needed.remove(statistic)
        try:
            matches.insert(0, _Match(scene, [statistic]))
        except Decline:
            raise Decline(
                f"{nodes.label(statistic)} also reads the scores, and is not a maximum or a sum of "
                "their exponentials along the keys",
                statistic,
                "drop this use of the scores, or compute it from a product of its own",
            ) from None
    # A statistic in a key's term can undo its mask, and must then be taken over all keys too.
    may_skip = not any(match.holds_statistic() for match in matches)
    return [match.fusion(may_skip) for match in matches]


def _match(scene: Scene, chain: list[Node]) -> _Match:
    """A log-sum-exp that proves to be of other scores is taken as an input."""
    given: set[Node] = set()
    while True:
        try:
            return _Match(scene, chain, given)
        except Mismatch as why:
            is_statistic = why.node and scene.survey[why.node] & Role.STATISTIC
            if not why.node or not is_statistic or why.node in (*chain, *given):
                is_miss = causes.reads_pages(scene, chain[0])
                raise why if is_miss else Unrelated(why.reason) from None
            given.add(why.node)


def _continues(scene: Scene, node: Node, user: Node) -> bool:
    if scene.memory.writes(node) or user in scene.replaced:
        return False
    if nodes.name(user) == "div" and user.args[0] is node and not user.kwargs:
        divisor, same = user.args[1], scene.sizes.shape(user) == scene.sizes.shape(node)
        return same and nodes.is_tensor(divisor) and bool(scene.survey[divisor] & Role.STATISTIC)  # type: ignore[index]
    return tiles.rearranges(node, user)


def _values(reductions: Sequence[Node]) -> Iterator[Node]:
    for node in reductions:
        if nodes.is_tensor(node):
            yield node
        else:
            yield from (u for u in node.users if u.target is operator.getitem and u.users)


class _Match:
    """`chain` runs from the reduction to the node that the op replaces."""

    def __init__(self, scene: Scene, chain: list[Node], given: Collection[Node] = ()) -> None:
        self.scene, self.root, self.top = scene, chain[0], chain[-1]
        self.forced = set(chain)
        policy = tiles.inlining(scene, chain)

        def inline(node: Node, at: Index) -> bool:
            return node in self.forced or (node not in given and policy(node, at))

        self.lifter = scene.lifter(self.top, inline)
        index = digits.refine(digits.fresh(scene.sizes.shape(self.top)), self._probe)
        result, closed, self.key = self._lift(self.top, index)
        position = self._position(closed, self.key)
        self.products = absorb.Products(scene, self.lifter, self.key)
        self.softmax = Softmax(self.products, self.root in scene.survey.after_narrow_peak)
        self.axes = digits.variables(*index)
        self.feature: Expr | None = None
        self.values: list[Expr] = []
        self.rounded = nodes.value(self.top).dtype in factors.HALVES
        self.joined: dict[Expr, Expr] = {}
        self.projection: absorb.Values | None = None
        body = self.lifter.open(closed, position)
        if self.root in scene.survey.attention and closed.attr.part != "product":
            body, self.projection = absorb.values(self.products, body)
        body = self.products.extract(body)
        self.axes += [self.projection.axis] if self.projection else []
        if not self.products.dots:
            tiles.require_visible(scene, self.lifter, self.key, Role.SOFT, "scores", body)
            body = self.products.of_one_element(body)
            self.softmax.keeps_roundings = True  # eager's own maximum is then the shift
        if not self.products.dots:
            exponentials = find(Op.EXP, body)
            tiles.require_visible(scene, self.lifter, self.key, Role.PAGED, "scores", *exponentials)
            raise Unrelated("the scores are no product of queries and keys")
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
        self.after: tuple[Matmul, ...] = ()
        if self.projection:
            self.outputs[0], step = self.projection.apply(self.outputs[0], self.axes, self.spare)
            self.after = (step,)
        self.replaces = [self.top]
        scene.sizes.fix_divisors(self.expressions(), self.caches)

    def _lift(self, node: Node, index: Index) -> tuple[Expr, Expr, Expr]:
        """(the node's value, the reduction in it, the key)."""
        result = self.lifter.at(node, index, self.scene.memory.position[node] + 1)
        root = self.root if node is self.top else node
        own = [c for c in find(Op.CLOSED, result) if c.attr.node is root]
        if not own:
            why = self.lifter.opaque.get(self.scene.memory.ref(root, 0))
            raise why or Unrelated("nothing is summed")
        closed = next((c for c in own if c.attr.kind == "sum"), own[0])
        key = var(tiles.KEY, self.lifter.extent(closed))
        if key.extent is ZERO:
            raise Unrelated("there are no keys")
        return result, closed, key

    def _position(self, closed: Expr, key: Expr) -> Expr:
        """Where the sum has each key. Over several axes, such as pages and offsets, it may count
        them in another order than the softmax does."""

        def products(reduction: Expr, at: Expr) -> set[Expr]:
            term = self.lifter.open(reduction, at)
            return {c for c in find(Op.CLOSED, term) if tiles.is_product(c, key)}

        # This comes first, since the lifter looks inside only what it has met along the key.
        inside = find(Op.CLOSED, self.lifter.open(closed, key))
        (place,) = digits.refine(
            (var("place", key.extent),), lambda at: find(Op.CLOSED, self.lifter.open(closed, *at))
        )
        parts = digits.variables(place)
        if not 1 < len(parts) <= MAX_KEY_AXES:
            return key
        alike = [c for c in inside if key not in c.free and self.lifter.extent(c) is key.extent]
        theirs = {p for statistic in alike for p in products(statistic, key)}
        for order in itertools.permutations(parts) if theirs else ():
            values = algebra.unflatten(key, [v.extent for v in order])
            at = scalar.substitute(place, dict(zip(order, values, strict=True)))
            if products(closed, at) & theirs:
                return at
        return key

    def _probe(self, index: Index) -> list[Expr]:
        result, closed, key = self._lift(self.top, index)
        term = self.lifter.open(closed, self._position(closed, key))
        found = [result, *tiles.opened(self.lifter, term, key)]
        if not digits.splits(found, digits.variables(*index)):
            divisions = [e for e in walk(*found) if e.op in (Op.DIV, Op.MOD) and key not in e.free]
            self.scene.sizes.fix_divisors(divisions)
        return found

    def _mix(self, term: Term, closed: Expr) -> Expr:
        """Features are the axes of the result that only the values depend on."""
        scored = [term.exponent.core, *spec.expressions(tuple(self.products.dots))]
        features = [v for v in self.axes if not any(v in e.free for e in scored)]
        cached = [f for f, _ in term.factors if self.key in f.free]
        self.spare = [v for v in features if not any(v in f.free for f in cached)]
        features = [v for v in features if v not in self.spare]
        if self.projection:  # the features that are left belong to the weight
            self.spare = [v for v in self.spare if v in self.projection.weight.free]
            self.axes = [v for v in self.axes if v not in self.spare]
            if features != [self.projection.axis]:
                reason = "the values are scaled after they are projected"
                raise Decline(reason, self.root, "scale the weight instead")
        is_statistic = not features and not tiles.caches(self.scene, self.key, *cached)
        if is_statistic and self.scene.survey.does(self.root, Effect.REDUCES):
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
        self.rounded |= term.rounded

        def accumulate(varying: list[Expr]) -> Expr:
            self.values = list(map(join, varying))
            return MIXED

        # Scales of the values that are the same for every key apply once, to the result.
        whole = [(self.lifter.close(f) if self.key in f.free else f, at) for f, at in term.factors]
        term.factors = [
            (part, at)
            for f, at in whole
            for side in factors.hoist([f], [self.key])
            for part in side
        ]
        result = self.softmax.total(term, closed, accumulate)
        self.caches += tiles.require_cache(
            self.scene, self.lifter, self.key, "values", *self.values
        )
        return result

    def _output(self, node: Node, index: Index, value: Expr, *columns: Expr) -> Store:
        join = scalar.transform(self.joined.get)
        value = join(self.softmax.express(value))
        return self.scene.result(Result(node), tuple(map(join, index)), value, *columns)

    def take(self, statistics: list[Node]) -> list[Node]:
        """Return these too. What is left feeds this op, or is of other scores."""
        start = min(map(self.scene.memory.when, statistics), default=math.inf)
        inputs = {node for ref in refs(*self.expressions()) for node in ref if node}
        inputs |= self.scene.loaded if inputs & self.scene.replaced else set()
        feeds = survivors.ancestors(self.scene, inputs, start)
        return [node for node in statistics if node in feeds or not self._add(node)]

    def _add(self, node: Node) -> bool:
        self.forced.add(node)
        found = len(self.products.dots), len(self.products.closed)
        try:
            index = self._aligned(node)
            value, closed, _ = self._lift(node, index)
            self.softmax.known[closed] = self.softmax.resolve(closed)
        except (Mismatch, Unrelated):
            # Index spaces may still line up once the head counts are numbers.
            self.scene.sizes.prefer_constant(*(v.extent for v in self.axes))
            self.products.forget(*found)
            self.forced.remove(node)
            return False
        self.outputs.append(self._output(node, index, value))
        self.replaces.append(node)
        return True

    def _aligned(self, node: Node) -> Index:
        """The element of a statistic that each of our rows gives, found through the product."""

        def place(closed: Expr) -> Expr:
            flat = algebra.flatten(closed.args, self.scene.sizes.shape(closed.attr.node))
            return algebra.partition(flat, [self.key])[1]

        ours = next(iter(self.products.closed))

        def theirs(index: Index) -> list[Expr]:
            closed = self._lift(node, index)[1]
            products = find(Op.CLOSED, self.lifter.open(closed, self.key))
            return [place(c) for c in products if c.attr == ours.attr][:1]

        mismatch = Mismatch("the statistic is not one for each row")
        index = digits.refine(digits.fresh(self.scene.sizes.shape(node), "j"), theirs)
        self.scene.sizes.fix_divisors(theirs(index))
        own, target = digits.variables(*index), place(ours) if ours.op == Op.CLOSED else ONE
        mapping = {}
        for v in own:
            stride = next((algebra.coefficient(flat, v)[0] for flat in theirs(index)), None)
            if stride is None or not stride.static or not algebra.at_most(1, stride):
                raise mismatch
            mapping[v] = algebra.mod(algebra.div(target, stride), v.extent)
        index = tuple(scalar.substitute(i, mapping) for i in index)
        covers = all(any(v in i.free for i in index) for v in self.axes)
        if not covers or scalar.count(own) is not scalar.count(self.axes):
            raise mismatch
        return index

    def expressions(self) -> list[Expr]:
        assert self.softmax.main is not None
        parts = (tuple(self.products.dots), tuple(self.outputs), *self.values, *self.softmax.sums)
        return [self.lifter.close(self.softmax.main.core), *spec.expressions(parts)]

    def holds_statistic(self) -> bool:
        assert self.softmax.main is not None
        terms = self.softmax.main.core, *self.values, *self.softmax.sums
        return any(map(self.softmax.has_statistic, terms))

    def fusion(self, may_skip: bool) -> Fusion:
        main = self.softmax.main
        assert main is not None
        if any(depends(x, self.products.slots) for x in spec.expressions(tuple(self.outputs))):
            raise Decline("one of the scores is used on its own", self.root, "drop that use")
        if any(depends(x, self.joined) for x in self.softmax.sums):
            reason = "rows that share their scores are normalised by different sums"
            raise Decline(reason, self.root, "give each row scores of its own")
        draft = Draft(
            axes=self.axes,
            key=self.key,
            dots=self.products.dots,
            core=self.lifter.close(main.rounded),
            slope=main.slope,
            peak_type=self.softmax.peak_type,
            keeps_roundings=self.softmax.keeps_roundings,
            may_skip=may_skip,
            sums=self.softmax.sums,
            gates={scalar.substitute(g, self.joined): x for g, x in self.softmax.gates.items()},
            feature=self.feature,
            values=self.values,
            rounded=self.rounded,
            outputs=tuple(self.outputs),
            root=self.root,
        )
        found: tuple[spec.Step, ...] = (*self.products.before, *steps(draft), *self.after)
        fusion = Fusion("attention", found, self.replaces, self.root, list(self.lifter.seen))
        for what, operands in (("values", self.values), ("keys", [d.k for d in draft.dots])):
            for ref in refs(*operands):
                if ref in self.lifter.opaque and self.scene.survey[ref.base] & Role.PAGED:
                    fusion.shortfall = causes.hidden(self.scene, self.lifter, ref, what)
        return fusion
