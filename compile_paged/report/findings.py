"""The report on one compiled graph."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from compile_paged import lowering
from compile_paged.ir.spec import Attention, Step
from compile_paged.lowering import fallible
from compile_paged.passes import nodes
from compile_paged.passes.decline import source_of
from compile_paged.passes.fusion import Fusion
from compile_paged.report import breaks, misses, notices
from compile_paged.report.names import Names, bytes_of, is_view
from compile_paged.report.outcome import Outcome
from compile_paged.report.records import Match, Report, grouped, place, short
from compile_paged.report.words import Words
from compile_paged.torch_compat import tree_leaves

_OWN_DEVICES = ("cpu", "meta")  # `reference` is at home on these


def report(done: Outcome) -> Report:
    stops = [stop.record()] if (stop := breaks.ending(done.original)) else []
    return Report(list(_matches(done)), misses.worded(done.refusals), stops, 1)


def device_of(fusion: Fusion) -> torch.device:
    return tree_leaves(nodes.value(fusion.replaces[0]))[0].device  # type: ignore[no-any-return]


def _steps(done: Outcome, fusion: Fusion) -> Iterator[tuple[Step, str]]:
    """Each step that runs for an op, such as the scan of its mask, and the step's target."""
    for call in reversed(done.calls(fusion)):
        yield from zip(call.program.steps, call.program.targets, strict=True)


def on_reference(done: Outcome, fusion: Fusion) -> str:
    """Why some step of an op runs op by op on an accelerator, if one does unasked."""
    device = device_of(fusion)
    steps = [step for step, target in _steps(done, fusion) if target == "reference"]
    if not steps or done.target == "reference" or device.type in _OWN_DEVICES:
        return ""
    declined = lowering.choose(steps[0], done.target, device)[1]
    reasons = (_unavailable(done, device) | declined).items()
    return "; ".join(f"{name}: {why}" for name, why in reasons) or f"no target is for {device.type}"


def warnings_of(done: Outcome) -> list[str]:
    """These name no size or count, so that a function's recompiles give the same lines."""
    missed = [m for m in misses.worded(done.refusals) if "the backend failed" not in m.reason]
    lines = [notices.of_misses(missed)] if missed else []
    for fusion in done.fusions:
        if why := on_reference(done, fusion):
            lines.append(
                f"backend 'paged' runs {fusion.kind} at {short(source_of(fusion.anchor))} op by op "
                f"on its slow 'reference' target ({why}); compile_paged.explain lists every such op"
            )
            break
    return lines


def _unavailable(done: Outcome, device: torch.device) -> dict[str, str]:
    """The targets that `auto` would rather have asked."""
    asked = lowering.preferred(device) if done.target == "auto" else ()
    return {name: why or "" for name, why in itertools.takewhile(lambda x: x[1], asked)}


def as_it_ran(match: Match) -> Match:
    """A kernel that fails to build or launch gives way to the next target's."""
    while found := fallible.failed.get((match.spec, match.target)):
        declined = match.declined | {match.target: f"its kernel failed ({found[1]})"}
        match = dataclasses.replace(match, target=found[0], declined=declined)
    return match


def _cautions(done: Outcome, fusion: Fusion) -> tuple[str, ...]:
    device = device_of(fusion)
    found = [
        c for step, name in _steps(done, fusion) for c in lowering.cautions(name, step, device)
    ]
    if why := on_reference(done, fusion):
        found.append(f"It runs op by op on `reference`, wholly or in part ({why}).")
    return tuple(dict.fromkeys(found))


def absorbed(done: Outcome) -> dict[Node, Fusion]:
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


def _matches(done: Outcome) -> Iterator[Match]:
    if not done.fusions:
        return
    assert done.plan is not None and done.traced is not None
    scene, owners = done.plan.scene, absorbed(done)
    words = Words(scene, Names(done.original, done.traced))
    owned = {owners[group[0]]: group for group in grouped(owners, owners.get)}
    for fusion in done.fusions:
        call, parts = done.plan.calls[fusion], fusion.parts or [fusion]
        main, cautions = principal(call.program.steps), _cautions(done, fusion)
        # One launch of writes is one match of each kind in it.
        matches = grouped(parts, lambda x: x.kind if call.written else x.first_chunk or x)  # noqa: B023
        for members in matches:
            first, steps = members[0], [part.steps[main] for part in members]
            made = [n for part in members for n in owned.get(part, []) if n not in part.replaces]
            sizes = [bytes_of(n) for n in made if scene.memory.storage.get(n) is n]
            lines = {source_of(n) for part in members for n in owned.get(part, [])}
            chunks = (
                f"; {len(members)} chunks side by side" if members[1:] and first.first_chunk else ""
            )
            yield Match(
                kind=first.kind,
                target=call.program.targets[main],
                source=source_of(first.anchor),
                lines=tuple(sorted(lines, key=place)),
                description=words.describe(steps, batched=len(matches) > 1) + chunks,
                bytes_avoided=None if None in sizes else sum(filter(None, sizes)),
                declined=_unavailable(done, device_of(fusion)) | done.declined[fusion],
                unbounded=words.unbounded(steps[0]),
                cautions=cautions,
                spec=call.program.steps[main],
                program=call.program,
            )
