"""What became of one graph: the facts from which every report is made."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from compile_paged.passes import nodes
from compile_paged.passes.fusion import Fusion, Scratch
from compile_paged.passes.pipeline import Plan, Refusal
from compile_paged.passes.rewrite.calls import OpCall


@dataclass
class Outcome:
    original: GraphModule
    traced: GraphModule | None = None
    plan: Plan | None = None
    rewritten: GraphModule | None = None  # None when the original graph is the one to run
    refusals: list[Refusal] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)  # those whose ops are in `rewritten`
    declined: dict[Fusion, dict[str, str]] = field(default_factory=dict)
    kept: set[int] = field(default_factory=set)  # the ids of the example values still computed
    target: str = "auto"  # as it was asked for

    def calls(self, fusion: Fusion) -> list[OpCall]:
        """The scans of an op's mask, and then the op."""
        assert self.plan is not None
        scans = (x for x in self.plan.calls[fusion].inputs if isinstance(x, Scratch))
        return [*(self.plan.calls[x] for x in scans), self.plan.calls[fusion]]

    def runs(self, node: Node) -> bool:
        """Whether a traced node is computed as it was written."""
        if self.plan is None or self.rewritten is None:
            return True
        return id(nodes.value(node)) in self.kept and node not in self.plan.scene.replaced
