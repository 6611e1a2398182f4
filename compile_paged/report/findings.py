"""The report on one compiled graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch.fx import Node

from compile_paged.ir.spec import Attention, Step, Tiled
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, source_of
from compile_paged.passes.fusion import Fusion
from compile_paged.passes.lift.lifter import refs
from compile_paged.passes.pipeline import Refusal
from compile_paged.passes.survey import Role
from compile_paged.report import breaks
from compile_paged.report.names import Names, bytes_of, is_view
from compile_paged.report.records import Match, Miss, Report, grouped, place
from compile_paged.report.words import Words

if TYPE_CHECKING:
    from compile_paged.compiler import Compilation

_STILL_SCORED = (
    "the scores are still built in full",
    "drop that use of the scores, or keep only a maximum or a sum along the keys",
)
_STILL_GATHERED = (
    "the pages are still gathered in full",
    "drop that use of the pages, or compute it before they are written to the cache",
)


def report(done: Compilation) -> Report:
    return Report(list(_matches(done)), _misses(done.refusals), breaks.ending(done.original), 1)


def _misses(refusals: list[Refusal]) -> list[Miss]:
    """A gather that fails as its attention did is the same miss."""
    graver = [r.why.reason for r in refusals if r.kind != "cache_gather"]
    return [
        Miss(r.kind, r.why.reason, source_of(r.why.node or r.root), r.why.advice)
        for r in refusals
        if r.kind != "cache_gather" or not any(r.why.reason in reason for reason in graver)
    ]


def survivors(done: Compilation) -> Iterator[Refusal]:
    """A fused op saves little while other code still has its scores or its pages built."""
    assert done.plan is not None
    scene = done.plan.scene

    def runs(node: Node) -> bool:
        is_kept = node.op != "output" and id(nodes.value(node)) in done.kept
        return is_kept and node not in scene.replaced

    for part in (part for fusion in done.fusions for part in fusion.parts or [fusion]):
        if not isinstance(step := part.steps[principal(part.steps)], Tiled):
            continue
        operands = [d.k for d in step.dots] + list(filter(None, [getattr(step, "value", None)]))
        caches = {ref.base for ref in refs(*operands) if scene.memory.may_be_cache(ref.base)}
        left = [n for n in part.region if nodes.is_tensor(n) and runs(n)]
        scores = [
            n for n in left if nodes.name(n) in nodes.PRODUCTS and scene.survey[n] & Role.SCORES
        ]
        gathers = [n for n in left if nodes.name(n) in nodes.GATHERS]
        pages = [n for n in gathers if scene.memory.base[nodes.operands(n)[0]] in caches]
        if not (node := next(iter(scores + pages), None)):
            continue
        while (is_own := node in left or is_view(node)) and any(map(runs, nodes.readers(node))):
            node = next(filter(runs, nodes.readers(node)))
        use = "" if is_own else f", for {nodes.label(node)}"
        what, advice = _STILL_SCORED if scores else _STILL_GATHERED
        why = Decline(f"{what} beside the fused op{use}", node, advice)
        yield Refusal(part.kind, part.anchor, why)


def absorbed(done: Compilation) -> dict[Node, Fusion]:
    """The traced nodes that no longer run. Of several matches that share one, the first has it."""
    found: dict[Node, Fusion] = {}
    for fusion in done.fusions:
        for part in fusion.parts or [fusion]:
            gone = (n for n in part.region if id(nodes.value(n)) not in done.kept)
            for node in (*gone, *part.replaces):
                found.setdefault(node, part)
    for node in done.traced.graph.nodes if done.traced else ():
        if is_view(node) and node.args[0] in found and id(nodes.value(node)) not in done.kept:
            found.setdefault(node, found[node.args[0]])  # type: ignore[index]
    return found


def principal(steps: Sequence[Step]) -> int:
    """Which step stands for an op. Attention may have small products before and after it."""
    return next((i for i, step in enumerate(steps) if isinstance(step, Attention)), 0)


def _matches(done: Compilation) -> Iterator[Match]:
    if not done.fusions:
        return
    assert done.plan is not None and done.traced is not None
    scene, owners = done.plan.scene, absorbed(done)
    words = Words(scene, Names(done.original, done.traced))
    owned = {owners[group[0]]: group for group in grouped(owners, owners.get)}
    for fusion in done.fusions:
        call, parts = done.plan.calls[fusion], fusion.parts or [fusion]
        main = principal(call.program.steps)
        # One launch of writes is one match of each kind in it.
        for members in grouped(parts, lambda part, call=call: part.kind if call.written else part):  # type: ignore[misc]
            first, steps = members[0], [part.steps[main] for part in members]
            made = [n for part in members for n in owned.get(part, []) if n not in part.replaces]
            sizes = [bytes_of(n) for n in made if scene.memory.storage.get(n) is n]
            lines = {source_of(n) for part in members for n in owned.get(part, [])}
            yield Match(
                kind=first.kind,
                target=call.program.targets[main],
                source=source_of(first.anchor),
                lines=tuple(sorted(lines, key=place)),
                description=words.describe(steps, batched=len(parts) > 1),
                bytes_avoided=None if None in sizes else sum(filter(None, sizes)),
                declined=done.declined[fusion],
                unbounded=words.unbounded(steps[0]),
                spec=call.program.steps[main],
                program=call.program,
            )
