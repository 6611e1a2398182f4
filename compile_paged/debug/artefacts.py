"""A compilation as text: its stages, its specs as formulas, and its kernels."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Graph

from compile_paged import lowering
from compile_paged.compiler import Compilation
from compile_paged.ir.formula import describe
from compile_paged.ir.spec import Step
from compile_paged.passes import nodes
from compile_paged.passes.decline import source_of
from compile_paged.passes.fusion import Fusion
from compile_paged.passes.rewrite import emit
from compile_paged.passes.rewrite.calls import OpCall
from compile_paged.report import findings
from compile_paged.report.names import Names

_SUFFIXES = {"cpu": "cpp", "cuda": "cu", "triton": "py"}
_ASSIGNMENT = re.compile(r"\s+(\w+)(:| =)")
_PREAMBLE = "import torch\nfrom torch import device, inf, nan\n"


@dataclass
class Kernel:
    """A distinct step. Equal layers share one."""

    name: str
    step: Step
    target: str
    device: torch.device
    buffers: list[str]  # their names in the first call
    source: str
    calls: int = 0

    def formula(self) -> str:
        legend = ", ".join(f"{i} {name}" for i, name in enumerate(self.buffers))
        return f"{describe(self.step, self.buffers)}\n\n# buffers: {legend}\n"

    def code(self) -> str:
        return lowering.target(self.target).source(self.step, self.device)


class Artefacts:
    """Nothing is printed until it is asked for."""

    def __init__(self, done: Compilation) -> None:
        self.done = done
        self.kernels: dict[tuple[Step, str], Kernel] = {}
        self.kernels_of: dict[OpCall, list[Kernel]] = {}
        for fusion in done.fusions:
            *scans, call = done.calls(fusion)
            for scan in scans:
                if scan not in self.kernels_of:
                    self._add(scan, "mask_bounds", fusion)
            self._add(call, fusion.kind, fusion)

    @functools.cached_property
    def names(self) -> Names:
        assert self.done.traced is not None
        return Names(self.done.original, self.done.traced)

    def _add(self, call: OpCall, kind: str, fusion: Fusion) -> None:
        keys = list(zip(call.program.steps, call.program.targets, strict=True))
        for key in keys:
            if key not in self.kernels:
                words = list(map(self.names, (*call.inputs, *call.results, *call.scratch)))
                buffers = [w if words.count(w) == 1 else f"{w}_{i}" for i, w in enumerate(words)]
                name, device = f"{len(self.kernels)}_{kind}", findings.device_of(fusion)
                self.kernels[key] = Kernel(name, *key, device, buffers, source_of(fusion.anchor))
            self.kernels[key].calls += 1
        self.kernels_of[call] = [self.kernels[key] for key in keys]

    def files(self) -> dict[str, Callable[[], str]]:
        """Each file's path, and a function that gives its text."""
        done = self.done
        files = {
            "report.txt": lambda: f"{done.report}\n",
            "report.json": lambda: done.report.to_json(),
        }
        files["0_dynamo.py"] = lambda: _python(done.original.graph, "as Dynamo captured it")
        if traced := done.traced:
            files["1_trace.py"] = lambda: _python(traced.graph, "retraced into ATen")
            files["2_recognise.py"] = lambda: self._recognised(traced.graph)
        if (plan := done.plan) and (rewritten := done.rewritten):
            files["3_emit.py"] = lambda: self._fused(
                emit.emit(plan.scene, plan.order, plan.calls), "with the fused ops put in order"
            )
            files["4_prune.py"] = lambda: self._fused(rewritten.graph, "as it runs")
        for kernel in self.kernels.values():
            files[f"specs/{kernel.name}.txt"] = kernel.formula
            files[f"kernels/{kernel.name}.{_SUFFIXES.get(kernel.target, 'txt')}"] = kernel.code
        return files

    def _recognised(self, graph: Graph) -> str:
        notes = {n.name: f"fused: {f.kind}" for n, f in findings.absorbed(self.done).items()}
        for refusal in self.done.refusals:
            reason = " ".join(refusal.why.reason.split())
            notes[(refusal.why.node or refusal.root).name] = f"MISS: {refusal.kind}: {reason}"

        def noted(line: str) -> str:
            assigned = _ASSIGNMENT.match(line)
            return f"{line}  # {notes[assigned[1]]}" if assigned and assigned[1] in notes else line

        return "\n".join(map(noted, _python(graph, "with what was recognised").split("\n")))

    def _fused(self, graph: Graph, title: str) -> str:
        """An op carries its whole program as text, in whose place this names the spec files."""
        assert self.done.plan is not None
        calls, shown = self.done.plan.calls, Graph()
        shown.output(shown.graph_copy(graph, {}))
        for node in shown.nodes:
            if "fusion" in node.meta:
                kernels = self.kernels_of.get(calls[node.meta["fusion"]], [])
                is_scan = nodes.name(node) == "mask_bounds"
                names = ["mask_bounds"] if is_scan else [kernel.name for kernel in kernels]
                node.args = (*node.args[:-1], f"<specs: {', '.join(names)}>")
        return _python(shown, title)


def _python(graph: Graph, title: str) -> str:
    code = graph.python_code("self", verbose=True).src.strip()
    return f'"""The graph {title}."""\n\n{_PREAMBLE}\n\n{code}\n'
