"""Fewer launches: per-request loops become batches, and neighbouring writes share a kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from torch.fx import Node

from compile_paged.ir import algebra, scalar, spec, unify
from compile_paged.ir.expr import Expr, const, find, size, var
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import Attention, Indexer, Matmul, Nest, Scatter, Step, Tiled
from compile_paged.passes import nodes
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Fusion, Scene
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.recognise import overlap
from compile_paged.passes.rewrite import ragged
from compile_paged.passes.rewrite.schedule import Schedule

MAX_MEMBERS, MAX_NESTS = 64, 256  # both end up as kernel arguments, of which a GPU takes 4 KiB
S = TypeVar("S", Attention, Indexer, Nest)


def parameter(bindings: dict[object, Expr], value: Expr, among: Sequence[Expr]) -> Expr:
    """A size that holds `value`, with a range that does not give its value away."""
    name = ("parameter", len(bindings))
    bindings[name] = value
    return size(name, 0 if all(map(algebra.nonnegative, among)) else None)


def _roll(specs: Sequence[S], member: Expr, bindings: dict[object, Expr]) -> S:
    """One spec in which `member` counts through `specs`. Rows that a member lacks are not valid."""
    uneven: list[tuple[str, Expr]] = []

    def choose(options: Sequence[Expr]) -> Expr:
        chosen = scalar.pick(member, options)
        if chosen.op != Op.PICK or options[0].op == Op.BUFFER:
            return chosen
        return scalar.pick(member, [parameter(bindings, x, options) for x in options])

    def extent(variables: Sequence[Expr]) -> Expr:
        extents = [v.extent for v in variables]
        uneven.append((variables[0].attr, choose(extents)))
        return parameter(bindings, functools.reduce(algebra.maximum, extents), extents)

    rolled = unify.unify(specs, choose, extent)
    limits = [(v, limit) for name, limit in uneven for v in rolled.rows if v.attr == name]
    # Both sides of an `and` are evaluated, so its loads must stay inside a member's own rows.
    own = {v: algebra.maximum(algebra.minimum(v, algebra.sub(n, 1)), 0) for v, n in limits}
    valid = scalar.substitute(rolled.valid, own)
    valid = scalar.all_of(*(scalar.compare(Op.LT, v, limit) for v, limit in limits), valid)
    return dataclasses.replace(rolled, valid=valid)


def combined(members: Sequence[Fusion]) -> Fusion:
    parts = [part for m in members for part in m.parts or [m]]
    replaces = [node for m in members for node in m.replaces]
    region = [node for m in members for node in m.region]
    return Fusion(members[0].kind, (), replaces, members[0].anchor, region, parts)


def key_sources(step: Tiled) -> tuple[Node, ...]:
    keys = [x.args[0] for d in step.dots for x in find(Op.LOAD, d.k) if d.axis in x.free]
    return tuple(ref.base for ref in refs(*keys))


def side_by_side(specs: Sequence[Any], bindings: dict[object, Expr]) -> Any:
    """Specs of one outline as one, with an axis that counts through them."""
    if len(specs) == 1:
        return specs[0]
    member = var("member", const(len(specs)))
    rolled = _roll(specs, member, bindings)
    if isinstance(rolled, Nest):
        return dataclasses.replace(rolled, rows=(member, *rolled.rows))
    return dataclasses.replace(rolled, batch=(member, *rolled.batch))


def batch_requests(schedule: Schedule, fusions: Sequence[Fusion]) -> None:
    """Matches of one outline on one cache differ only in their request."""
    latest: dict[Hashable, Fusion] = {}
    for fusion in fusions:
        step = fusion.steps[0]
        if not isinstance(step, Tiled) or step.runs or any(spec.parts(fusion.steps, Scatter)):
            continue
        key: tuple[Hashable, ...] = (unify.outline(fusion.steps), key_sources(step))
        if isinstance(step, Indexer):
            key += (ragged.cap(step),)
        key += tuple(s.key for s in fusion.steps if isinstance(s, Matmul))
        group = latest.get(key)
        latest[key] = fusion
        if group and len(group.parts) < MAX_MEMBERS and not schedule.needs(fusion, group):
            merged = combined([group, fusion])
            if schedule.merge(merged, [group, fusion]):
                latest[key] = merged
    for batch in schedule.order():
        if isinstance(batch, Fusion) and not batch.steps:
            batch.steps = _batched(batch)


def _batched(batch: Fusion) -> tuple[Step, ...]:
    each: list[tuple[Any, ...]] = [part.steps for part in batch.parts]
    lengths = [steps[0].key.extent for steps in each]
    if batch.kind == "indexer" and len(set(lengths)) > 1:
        width = parameter(batch.bindings, functools.reduce(algebra.maximum, lengths), lengths)
        each = list(ragged.widened([steps[0] for steps in each], width, batch))
    found = (side_by_side(steps, batch.bindings) for steps in zip(*each, strict=True))
    return tuple(Scatter((step,)) if isinstance(step, Nest) else step for step in found)


class _Launch:
    """Writes that one kernel makes. Each chain is in order, and no two chains meet."""

    def __init__(self, scene: Scene, fusion: Fusion) -> None:
        self.scene, self.fusion = scene, fusion
        self.chains = [[nest] for nest in _nests(fusion)]
        self.products = 0

    def extended(self, fusion: Fusion) -> list[list[Nest]] | None:
        chains = list(self.chains)
        for nest in _nests(fusion):
            met = [
                i
                for i, c in enumerate(chains)
                if any(overlap.conflict(self.scene, x, nest) for x in c)
            ]
            if not met:
                chains.append([nest])
                continue
            joined = [x for i in met for x in chains[i]] + [nest]
            if not self._in_sequence(joined):
                return None
            chains = [c for i, c in enumerate(chains) if i not in met] + [joined]
        return chains if sum(map(len, chains)) <= MAX_NESTS else None

    def _in_sequence(self, chain: list[Nest]) -> bool:
        if len(chain) > MAX_MEMBERS or len({unify.outline(nest) for nest in chain}) > 1:
            return False
        written = [a for nest in chain for a in overlap.writes(self.scene, nest)]
        read = [a for nest in chain for a in overlap.reads(self.scene, nest)]
        shared = [a for a in read if a.storage is written[0].storage]
        if shared and chain[0].rows and not chain[0].reads_first:
            return False
        return overlap.private_columns(written + shared, chain[0].stores[0].columns)

    def finish(self) -> None:
        bindings, nests, single = self.fusion.bindings, [], []
        for chain in self.chains:
            if len(chain) == 1:
                single += chain
                continue
            turn = var("turn", const(len(chain)))
            nest = _roll(chain, turn, bindings)
            rows = (turn, *nest.rows)
            nests.append(dataclasses.replace(nest, rows=rows, coupled=rows, sequence=turn))
        alike = defaultdict(list)
        for nest in share_rows(single, by_scale=True):
            alike[unify.outline(nest)].append(nest)
        for group in alike.values():
            for i in range(math.ceil(len(group) / MAX_MEMBERS)):
                chunk = group[i * MAX_MEMBERS : (i + 1) * MAX_MEMBERS]
                nests += [side_by_side(chunk, bindings)] if len(chunk) > 2 else chunk
        self.fusion.steps = (Scatter(tuple(share_rows(nests, by_scale=False))),)


def _nests(fusion: Fusion) -> tuple[Nest, ...]:
    assert isinstance(fusion.steps[0], Scatter)
    return fusion.steps[0].nests


def share_rows(nests: Sequence[Nest], by_scale: bool) -> list[Nest]:
    """Join nests over the same rows; with `by_scale`, only those that share a reduction."""
    joined: dict[Hashable, Nest] = {}
    for i, nest in enumerate(nests):
        scales = frozenset(find(Op.REDUCE, *(store.value for store in nest.stores)))
        alone = nest.coupled or (by_scale and not scales)
        key = i if alone else (nest.rows, nest.valid, scales if by_scale else None)
        if key in joined:
            nest = dataclasses.replace(nest, stores=joined[key].stores + nest.stores)
        joined[key] = nest
    return list(joined.values())


def batch_writes(scene: Scene, schedule: Schedule, fusions: Sequence[Fusion]) -> None:
    """A write joins the launch before it, unless that would hold values across a whole layer."""
    launches: list[_Launch] = []
    for fusion in fusions:
        if not all(isinstance(step, Scatter) for step in fusion.steps):
            continue
        last = launches[-1] if launches else None
        if last and _may_join(scene, last.fusion, fusion):
            between = schedule.between(last.fusion, fusion)
            products = last.products + sum(
                isinstance(x, Node) and scene.survey.does(x, Effect.CONTRACTS) for x in between
            )
            merged = combined([last.fusion, fusion])
            chains = last.extended(fusion) if products < 3 else None
            if chains and schedule.merge(merged, [last.fusion, fusion]):
                last.fusion, last.chains, last.products = merged, chains, products
                continue
        launches.append(_Launch(scene, fusion))
    for launch in launches:
        launch.finish()


def _may_join(scene: Scene, a: Fusion, b: Fusion) -> bool:
    first, second = a.replaces[0], b.replaces[0]
    in_place = scene.memory.has_effect(first) and scene.memory.has_effect(second)
    return in_place and nodes.value(first).device == nodes.value(second).device
