"""One graph, from Dynamo's form to the rewritten one, with each step given to a target."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import lowering
from compile_paged.options import Options
from compile_paged.passes import nodes, pipeline, trace
from compile_paged.passes.decline import Decline, source_of
from compile_paged.passes.fusion import Fusion, Scratch
from compile_paged.passes.rewrite import emit, prune
from compile_paged.passes.rewrite.calls import OpCall
from compile_paged.report import Match, Miss, Report


@dataclass
class Compilation:
    original: GraphModule
    traced: GraphModule | None = None
    plan: pipeline.Plan | None = None
    rewritten: GraphModule | None = None  # None when the original graph is the one to run
    report: Report = field(default_factory=Report)


@functools.cache
def source_hash() -> str:
    root = Path(__file__).parent
    folders = (root, root / "passes", root / "lowering")
    files = sorted({f for folder in folders for f in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(f.read_bytes() for f in files)).hexdigest()


def _device(fusion: Fusion) -> torch.device:
    return torch.utils._pytree.tree_leaves(nodes.value(fusion.replaces[0]))[0].device  # type: ignore[no-any-return]


def _assign(call: OpCall, device: torch.device, options: Options) -> dict[str, str]:
    """Give each step a target. The result says why any declined."""
    first = lowering.resolve(options.target, device)
    chosen = [lowering.choose(step, first, device) for step in call.program.steps]
    targets = tuple(name for name, _ in chosen)
    call.program = dataclasses.replace(
        call.program, targets=targets, workspace=options.workspace_mib << 20
    )
    return chosen[0][1]


def _miss(kind: str, root: torch.fx.Node, why: Decline) -> Miss:
    return Miss(kind, why.reason, source_of(why.node or root), why.advice)


def rewrite(gm: GraphModule, inputs: Sequence[Any], options: Options) -> Compilation:
    result = Compilation(gm)
    try:
        result.traced = trace.trace(gm, inputs)
    except Decline as why:
        first = next((n for n in gm.graph.nodes if n.op.startswith("call")), gm.graph.output_node())
        result.report.misses.append(_miss("graph", first, why))
        return result
    plan = result.plan = pipeline.plan(result.traced.graph)
    result.report.misses += [_miss(r.kind, r.root, r.why) for r in plan.refusals]
    if trace.needs_gradients(gm, plan.scene.memory):
        why = Decline(
            "the graph needs gradients, and fused ops have none",
            advice="call it under `torch.no_grad()` or `torch.inference_mode()`",
        )
        result.report.misses += [_miss(f.kind, f.anchor, why) for f in plan.fusions]
        return result
    if not plan.fusions:
        return result
    declined = {}
    for fusion in plan.fusions:
        call = plan.calls[fusion]
        declined[fusion] = _assign(call, _device(fusion), options)
        for name in call.inputs:
            if isinstance(name, Scratch):
                _assign(plan.calls[name], _device(fusion), options)
    graph = emit.emit(plan.scene, plan.order, plan.calls)
    prune.prune(graph)
    plan.scene.sizes.install_guards()
    result.rewritten = trace.module(gm, result.traced, graph, source_hash())
    for fusion in dict.fromkeys(n.meta["fusion"] for n in graph.nodes if "fusion" in n.meta):
        program, parts = plan.calls[fusion].program, fusion.parts or [fusion]
        if plan.calls[fusion].written:  # one launch is one match of each kind in it
            parts = list({part.kind: part for part in reversed(parts)}.values())
        for part in parts:
            where = source_of(part.anchor)
            match = Match(
                part.kind, program.targets[0], where, program.steps[0], program, declined[fusion]
            )
            result.report.matches.append(match)
    return result
