"""Find the fusions in a traced graph, and say why each other candidate is not one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node

from compile_paged.ir import spec
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.fusion import Fusion, Scene, Scratch
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.recognise import attention, expand, indexer, stores, tiles
from compile_paged.passes.rewrite import batching, calls, scan
from compile_paged.passes.rewrite.schedule import Item, Schedule
from compile_paged.passes.survey import Role


@dataclass
class Refusal:
    kind: str
    root: Node
    why: Decline


@dataclass
class Plan:
    """Making one changes nothing: neither the graph nor its guards."""

    scene: Scene
    order: list[Item]
    calls: dict[Fusion | Scratch, calls.OpCall]
    refusals: list[Refusal]

    @property
    def fusions(self) -> list[Fusion]:
        return [item for item in self.order if isinstance(item, Fusion)]


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.scene = Scene(graph)
        self.schedule = Schedule(self.scene)
        self.fusions: list[Fusion] = []
        self.refusals: list[Refusal] = []
        self.absorbed: set[Node] = set()

    def attempt(self, kind: str, root: Node, *ways: Callable[[], Iterable[Fusion]]) -> None:
        """Try each way of recognising a candidate, until one can be put in order."""

        def placed(way: Callable[[], Iterable[Fusion]]) -> None:
            for fusion in way():
                if self.scene.replaced.issuperset(fusion.replaces):
                    continue
                if self.scene.replaced.intersection(fusion.replaces) or not self.schedule.place(
                    fusion
                ):
                    raise Decline(
                        "its inputs depend on its own results", advice="compute them apart"
                    )
                self.fusions.append(fusion)
                self.scene.replaced.update(fusion.replaces)
                self.absorbed.update(fusion.region)

        for way in ways:
            try:
                return self.scene.sizes.attempt(functools.partial(placed, way))
            except Decline as declined:
                why = declined
        if not isinstance(why, Unrelated):
            self.refusals.append(Refusal(kind, root, why))

    def reads(self) -> None:
        scene, survey = self.scene, self.scene.survey
        kinds = dict.fromkeys(survey.indexer, "indexer") | dict.fromkeys(
            survey.attention, "attention"
        )
        for root in sorted(kinds, key=scene.memory.position.__getitem__):
            if root in self.absorbed:
                continue
            if kinds[root] == "indexer":
                self.attempt("indexer", root, lambda root=root: [indexer.recognise(scene, root)])  # type: ignore[misc]
            else:
                ways = (
                    functools.partial(attention.recognise, scene, root, x) for x in (True, False)
                )
                self.attempt("attention", root, *ways)
        for root in survey.projections:
            if root not in self.absorbed:
                self.attempt("mla_expand", root, lambda root=root: [expand.recognise(scene, root)])  # type: ignore[misc]

    def writes(self) -> None:
        """Every write to a cache is replaced: one left to Inductor would bring back a full copy."""
        scene, storage = self.scene, self.scene.memory.storage
        candidates = [
            n for n in scene.graph.nodes if memory.changes_data(n) and scene.memory.has_effect(n)
        ]
        candidates = [n for n in candidates if nodes.is_tensor(n) and scene.memory.may_be_cache(n)]
        tiled = [s for f in self.fusions for s in f.steps if isinstance(s, spec.Tiled)]
        keys = [x for s in tiled for x in (*(d.k for d in s.dots), getattr(s, "value", None)) if x]
        caches = {storage[ref.base] for ref in refs(*keys)}
        caches |= {storage[n] for n in candidates if self._fills_a_cache(n)}
        for write in candidates:
            if storage[write] in caches:
                self.attempt(
                    "cache_write", write, lambda write=write: [stores.recognise(scene, write)]
                )  # type: ignore[misc]

    def _fills_a_cache(self, write: Node) -> bool:
        if nodes.name(write) in stores.INDEXED:
            return True
        scene, source = self.scene, nodes.arguments(write).get("src")
        if not nodes.is_tensor(source) or scene.memory.base[source] in scene.replaced:
            return False
        base = scene.memory.base[write]
        is_part = scene.sizes.shape(write) != scene.sizes.shape(base) and nodes.value(base).ndim > 2
        role = scene.survey[source]
        return is_part or bool(role & Role.GATHERED and not role & (Role.SOFT | Role.LOGITS))

    def gathers(self) -> None:
        scene = self.scene
        for node in scene.graph.nodes:
            is_gather = nodes.is_tensor(node) and nodes.name(node) in nodes.GATHERS
            if is_gather and scene.survey[node] is Role.GATHERED and node not in self.absorbed:
                top = tiles.follow(scene, node, functools.partial(_dequantises, scene))[-1]
                if not any(nodes.name(user) in nodes.PRODUCTS for user in top.users):
                    self.attempt("cache_gather", node, lambda top=top: [stores.gather(scene, top)])  # type: ignore[misc]


def _dequantises(scene: Scene, node: Node, user: Node) -> bool:
    if not nodes.is_tensor(user) or scene.memory.writes(node) or user in scene.replaced:
        return False
    same = scene.sizes.shape(user) == scene.sizes.shape(node)
    return (
        tiles.rearranges(node, user)
        or nodes.name(user) == "view"
        or (same and nodes.name(user) == "mul")
    )


def plan(graph: Graph) -> Plan:
    search = _Search(graph)
    search.reads()
    search.writes()
    search.gathers()
    scene, schedule = search.scene, search.schedule
    in_order = [item for item in schedule.order() if isinstance(item, Fusion)]
    batching.batch_requests(schedule, in_order)
    batching.batch_writes(scene, schedule, in_order)
    order = schedule.order()
    fusions = [item for item in order if isinstance(item, Fusion)]
    for fusion in fusions:
        if not fusion.parts:
            fusion.steps = tuple(map(scan.bounded, fusion.steps))
    return Plan(scene, order, calls.plan(scene, fusions), search.refusals)
