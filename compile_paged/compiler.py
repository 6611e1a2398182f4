"""One graph, from Dynamo's form to the rewritten one, with each step given to a target."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import lowering
from compile_paged.lowering import store
from compile_paged.options import Options
from compile_paged.passes import aliasing, flex, module, nodes, pipeline, subclasses, trace
from compile_paged.passes.decline import Decline
from compile_paged.passes.pipeline import Refusal
from compile_paged.passes.rewrite import emit, prune
from compile_paged.passes.rewrite.calls import OpCall
from compile_paged.report import findings, misses
from compile_paged.report.outcome import Outcome
from compile_paged.report.records import Report

_ANY_MEMORY = 1 << 50  # bytes; more than a machine has, and far from overflowing


@dataclass
class Compilation(Outcome):
    flat: subclasses.Flat | None = None  # if there are subclasses, `original` is its graph

    @functools.cached_property
    def report(self) -> Report:
        """Made on demand, so that a compilation nobody looks at pays nothing for it."""
        return findings.report(self)

    @functools.cached_property
    def warnings(self) -> list[str]:
        return findings.warnings_of(self)

    @property
    def needs_grad(self) -> bool:
        return bool(self.rewritten and self.rewritten.meta["needs_grad"])

    def changed(self) -> list[int]:
        """The positions of the inputs that `original` changes."""
        if self.plan is None:
            return []
        inputs = enumerate(self.plan.scene.graph.find_nodes(op="placeholder"))
        return [i for i, x in inputs if nodes.is_tensor(x) and self.plan.scene.memory.writes(x)]

    def written_inputs(self) -> list[int]:
        """The same among the arguments that Dynamo passes."""
        return self.flat.owners(self.changed()) if self.flat else self.changed()

    def refuse(self, why: Decline) -> Compilation:
        """Leave the whole graph alone."""
        graph = self.original.graph
        first = next((n for n in graph.nodes if n.op.startswith("call")), graph.output_node())
        self.refusals.append(Refusal("graph", first, why))
        return self


def _assign(call: OpCall, device: torch.device, options: Options) -> dict[str, str]:
    """Give each step a target. The result says why any declined."""
    lowering.resolve(options.target, device)
    chosen = [lowering.choose(step, options.target, device) for step in call.program.steps]
    targets = tuple(name for name, _ in chosen)
    workspace = min(options.workspace_mib << 20, _ANY_MEMORY)
    call.program = dataclasses.replace(
        call.program, targets=targets, workspace=workspace, strict=options.strict
    )
    return chosen[findings.principal(call.program.steps)][1]


def rewrite(gm: GraphModule, inputs: Sequence[Any], options: Options) -> Compilation:
    if flat := subclasses.flat(gm, inputs):
        gm, inputs = flat.graph, flat.inputs
    result = _rewrite(gm, aliasing.apart(gm, inputs), options, expand_flex=True)
    result.flat = flat
    if result.plan:
        result.refusals = misses.account(result)
    return result


def _rewrite(
    gm: GraphModule, inputs: Sequence[Any], options: Options, expand_flex: bool
) -> Compilation:
    result = Compilation(gm, target=options.target)
    try:
        result.traced = trace.trace(gm, inputs, expand_flex)
    except Decline as why:
        return result.refuse(why)
    plan = result.plan = pipeline.plan(result.traced.graph)
    result.refusals += plan.refusals
    if not plan.fusions:
        return result
    for fusion in plan.fusions:
        for call in result.calls(fusion):  # the last is the op itself
            result.declined[fusion] = _assign(call, findings.device_of(fusion), options)
    graph = emit.emit(plan.scene, plan.order, plan.calls)
    prune.prune(graph)
    if flex.is_left(graph):
        return _rewrite(gm, inputs, options, expand_flex=False)
    plan.scene.sizes.install_guards()
    result.rewritten = module.of(gm, result.traced, graph, store.source_hash())
    result.fusions += dict.fromkeys(n.meta["fusion"] for n in graph.nodes if "fusion" in n.meta)
    result.kept = {id(nodes.value(n)) for n in graph.nodes if nodes.name(n) != "empty_strided"}
    return result
