"""The report on one compiled graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch.fx import Node

from compile_paged.debug import breaks
from compile_paged.debug.names import Names, bytes_of, is_view
from compile_paged.debug.words import Words
from compile_paged.ir.spec import Attention, Step
from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline, source_of
from compile_paged.passes.fusion import Fusion
from compile_paged.passes.pipeline import Refusal
from compile_paged.passes.survey import Role
from compile_paged.report import Match, Miss, Report, grouped, place

if TYPE_CHECKING:
    from compile_paged.compiler import Compilation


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
    """A fused op saves little while other code still has its scores built."""
    assert done.plan is not None
    survey = done.plan.scene.survey

    def runs(node: Node) -> bool:
        return id(nodes.value(node)) in done.kept and node not in survey.attention

    for part in (part for fusion in done.fusions for part in fusion.parts or [fusion]):
        products = (n for n in part.region if nodes.name(n) in nodes.PRODUCTS and runs(n))
        if user := next((n for n in products if survey[n] & Role.SCORES), None):
            while (user in part.region or is_view(user)) and (
                later := list(filter(runs, user.users))
            ):
                user = later[0]
            why = Decline(
                f"the scores are still built in full beside the fused op, for `{nodes.name(user)}`",
                user,
                "drop that use of the scores, or keep only a maximum or a sum along the keys",
            )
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
