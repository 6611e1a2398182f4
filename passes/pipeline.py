"""Find the fusions in a traced graph, and say why each other candidate is not one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Graph, Node

from compile_paged.ir import spec
from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline, Unrelated
from compile_paged.passes.effects import Effect
from compile_paged.passes.fusion import Fusion, Scene, Scratch
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.recognise import attention, expand, indexer, stores, tiles
from compile_paged.passes.rewrite import batching, calls, chunks, scan
from compile_paged.passes.rewrite.schedule import Item, Schedule
from compile_paged.passes.survey import Role

Recogniser = Callable[[Scene, Node], Fusion | list[Fusion]]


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
    unrelated: list[Refusal]  # candidates that proved to be ordinary code

    @property
    def fusions(self) -> list[Fusion]:
        return [item for item in self.order if isinstance(item, Fusion)]


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.scene = Scene(graph)
        self.schedule = Schedule(self.scene)
        self.fusions: list[Fusion] = []
        self.refusals: dict[Node, Refusal] = {}
        self.unrelated: list[Refusal] = []
        self.absorbed: set[Node] = set()

    def attempt(self, kind: str, root: Node, recognise: Recogniser) -> None:
        """Put a candidate's ops in order, or note why it has none."""
        if root in self.absorbed:
            return
        try:
            self.scene.sizes.attempt(lambda: self._place(recognise(self.scene, root)))
        except Unrelated as why:
            self.unrelated.append(Refusal(kind, root, why))
        except Decline as why:
            self.refusals.setdefault(root, Refusal(kind, root, why))

    def _place(self, found: Fusion | list[Fusion]) -> None:
        scene = self.scene
        for fusion in found if isinstance(found, list) else [found]:
            if scene.replaced.issuperset(fusion.replaces):
                continue
            if any(node.meta.get("needs_grad") for node in fusion.replaces):
                raise Decline(
                    "the result needs gradients, and fused ops have none",
                    advice="call it under `torch.no_grad()` or `torch.inference_mode()`",
                )
            if scene.replaced.intersection(fusion.replaces) or not self.schedule.place(fusion):
                raise Decline("its inputs depend on its own results", advice="compute them apart")
            self.fusions.append(fusion)
            scene.replaced.update(fusion.replaces)
            scene.loaded.update(ref.base for ref in refs(*spec.expressions(fusion.steps)))
            self.absorbed.update(fusion.region)

    def reads(self) -> None:
        scene, survey = self.scene, self.scene.survey
        for root in survey.projections:
            self.attempt("mla_expand", root, expand.recognise)
        scene.expanded = set(scene.replaced)
        # Of several sums in a row, the last one stands for all.
        for root in sorted(survey.indexer | survey.pooled, key=scene.memory.when, reverse=True):
            self.attempt("indexer", root, indexer.recognise)
        self.absorbed -= {node for node in self.absorbed if survey[node] & Role.STATISTIC}
        for root in survey.attention:
            self.attempt("attention", root, attention.recognise)
        for root in sorted(scene.loaded - scene.replaced, key=scene.memory.when, reverse=True):
            if survey[root] & Role.STATISTIC and survey.does(root, Effect.REDUCES):
                self.attempt("attention", root, attention.recognise)

    def writes(self) -> None:
        """Every write to a cache is replaced: one left to Inductor would bring back a full copy."""
        scene, known = self.scene, self.scene.memory
        changes = (n for n in scene.graph.nodes if memory.changes_data(n) and nodes.is_tensor(n))
        candidates = [n for n in changes if known.is_input(n) and known.may_be_cache(n)]
        tiled = [s for f in self.fusions for s in f.steps if isinstance(s, spec.Tiled)]
        keys = [x for s in tiled for x in (*(d.k for d in s.dots), getattr(s, "value", None)) if x]
        caches = {known.storage[ref.base] for ref in refs(*keys)}
        caches |= {known.storage[n] for n in candidates if self._fills_a_cache(n)}
        for write in candidates:
            if known.storage[write] in caches:
                self.absorbed.discard(write)
                self.attempt("cache_write", write, stores.recognise)

    def _fills_a_cache(self, write: Node) -> bool:
        if nodes.name(write) in nodes.INDEXED:
            return True
        scene, source = self.scene, nodes.arguments(write).get("src")
        if not isinstance(source, Node) or not nodes.is_tensor(source):
            return False
        if scene.memory.base[source] in scene.replaced:
            return False
        base = scene.memory.base[write]
        is_part = scene.sizes.shape(write) != scene.sizes.shape(base) and nodes.value(base).ndim > 2
        role = scene.survey[source]
        return is_part or bool(role & Role.GATHERED and not role & (Role.SOFT | Role.LOGITS))

    def gathers(self) -> None:
        scene = self.scene
        for node in filter(functools.partial(stores.is_ragged, scene), scene.graph.nodes):
            self.attempt("cache_gather", node, stores.ragged)
        for node in scene.survey.gathers:
            if node not in self.absorbed and nodes.value(node).itemsize < 8:
                top = tiles.follow(scene, node, functools.partial(_dequantises, scene))[-1]
                if not any(scene.survey.does(user, Effect.CONTRACTS) for user in top.users):
                    self.attempt("cache_gather", top, stores.gather)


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
    chunks.join(scene, schedule, schedule.fusions())
    batching.batch_requests(schedule, schedule.fusions())
    batching.batch_writes(scene, schedule, schedule.fusions())
    order, fusions = schedule.order(), schedule.fusions()
    for fusion in fusions:
        if not fusion.parts:
            fusion.steps = tuple(map(scan.bounded, fusion.steps))
    refusals = [Refusal(f.kind, f.anchor, f.shortfall) for f in search.fusions if f.shortfall]
    refusals = [*search.refusals.values(), *refusals]
    return Plan(scene, order, calls.plan(scene, fusions), refusals, search.unrelated)
