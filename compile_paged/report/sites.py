"""Why an attention or an indexer that the graph shows is not fused, or not wholly.

A recogniser that declined knows best why, so its reason is kept. The rest are explained here.
"""

from __future__ import annotations

from torch.fx import Node

from compile_paged.passes import nodes
from compile_paged.passes.decline import Decline
from compile_paged.passes.pipeline import Refusal
from compile_paged.report.flow import Site, Sweep
from compile_paged.report.outcome import Outcome
from compile_paged.report.reads import Inputs, Sign

PLAIN_FORM = "write it as `(q @ k.mT).masked_fill(dead, -torch.inf).softmax(-1) @ v`"
_INDEXER_FORM = "write it as `((q @ k.mT).relu() * weights).sum(heads).topk(k)`"


class Sites:
    def __init__(self, done: Outcome) -> None:
        assert done.plan is not None
        self.done, self.plan, self.memory = done, done.plan, done.plan.scene.memory
        self.inputs = Inputs.of(done.original, self.memory)
        expanded = {x for f in done.fusions if f.kind == "mla_expand" for x in f.replaces}
        self.sweep = Sweep(self.inputs, expanded)
        self.refusals = [r for r in done.refusals if r.root not in self.sweep.cache_free]
        self.covered: set[Node] = set()  # what belongs to a match or a miss already
        attended = {p for s in self.sweep.sites if s.kind == "attention" for p in s.products}
        for site in self.sweep.sites:
            if site.kind == "attention" or attended.isdisjoint(site.products):
                self._site(site)
        self.refusals = list(filter(self._is_borne_out, self.refusals))

    def _is_borne_out(self, refusal: Refusal) -> bool:
        """A recogniser may have tried ordinary code, or a gather that belongs to an attention."""
        if refusal.kind == "cache_gather":
            return refusal.root not in self.covered
        if refusal.kind not in ("attention", "indexer"):
            return True
        reads = (r for x in nodes.operands(refusal.root) for r in self.sweep.origins(self.sweep[x]))
        is_cached = any(r.sign >= Sign.INDEXED or r.source in self.inputs.named for r in reads)
        return is_cached or not self.covered.isdisjoint([refusal.root, refusal.why.node])

    def _site(self, site: Site) -> None:
        ends = list(site.products) if site.kind == "indexer" else [site.node]
        reads = {"keys" if site.products else "scores": site.keys, "values": site.values}
        parts = {
            what: [n for end in ends for n in self.sweep.path(end, read, frozenset())]
            for what, read in reads.items()
            if read
        }
        scores = self.sweep.path(site.node, None, site.products)
        is_fused = not any(map(self.done.runs, ends))
        if is_fused:  # small products, such as those that absorb a weight, may stay
            scores = [n for n in scores if n in parts.get("keys", ()) and site.kind != "indexer"]
        steps = {n: what for what, path in parts.items() for n in path}
        steps |= dict.fromkeys(scores, "scores")
        steps = {n: steps[n] for n in sorted(steps, key=self.memory.when)}
        region = {site.node, *site.products, *steps}
        self.covered |= region
        if any(r.kind != "cache_gather" and {r.root, r.why.node} & region for r in self.refusals):
            return
        why = self._beside(site, steps) if is_fused else self._cause(site, steps, region)
        if why:
            self.refusals.append(Refusal(site.kind, site.node, why))

    def _cause(self, site: Site, steps: dict[Node, str], region: set[Node]) -> Decline:
        """Why a site is unfused, when no recogniser has said."""
        name = nodes.name(site.node)
        if site.kind == "attention" and name != "sdpa" and site.node in site.products:
            reason = f"{nodes.label(site.node)} is not fused as it is called here"
            return Decline(reason, site.node, PLAIN_FORM)
        if not site.is_soft:
            curves = [n for n, what in steps.items() if what == "scores" and nodes.is_pointwise(n)]
            reason = "no softmax lies between the two products"
            return Decline(reason, (site.node, *curves)[-1], "take a softmax along the keys")
        for node, what in steps.items():
            if what != "scores" and nodes.name(node) in nodes.REDUCTIONS:
                return _opaque(node, what)
            if isinstance(why := self.plan.scene.survey.effects.probed(node), Decline):
                advice = why.advice or _opaque(node, what).advice
                return Decline(f"cannot see through the {what}: {why.reason}", node, advice)
        read = site.keys or site.values
        advice = _INDEXER_FORM if site.kind == "indexer" else PLAIN_FORM
        if read and read.sign is Sign.GROWN:
            advice = "allocate the cache once, write keys and values in place, and mask by length"
        node, what = next(iter(steps.items()), (site.node, "scores"))
        for passed in self.plan.unrelated:
            if passed.root in region and passed.kind == site.kind:
                reason = f"{passed.why.reason}; the {what} come from {nodes.label(node)}"
                return Decline(reason, passed.why.node or node, advice)
        if sums := [n for n in steps if not site.products and nodes.name(n) in nodes.REDUCTIONS]:
            reason = f"the terms of {nodes.label(sums[0])} are no products of queries and keys"
            return Decline(reason, sums[0], advice)
        reason = f"the {what}, as {nodes.label(node)} gives them, are in no form that is fused"
        return Decline(reason, node, advice)

    def _beside(self, site: Site, steps: dict[Node, str]) -> Decline | None:
        """A fused op saves little while its pages or its scores are still built."""
        is_dense = all(r.sign <= Sign.GROWN for r in (site.keys, site.values) if r)
        kept = {r.node for r in (site.keys, site.values) if r and nodes.name(r.node) == "cat"}
        kept |= {n for n in steps if is_dense and steps[n] != "scores" and nodes.name(n) == "cat"}
        left = [n for n in steps if self.done.runs(n) and n not in kept]
        left = [n for n in left if not self.memory.is_update(self.memory.base[n])]
        if not left:
            return None
        what = "scores" if any(steps[n] == "scores" for n in left) else "pages"
        for node in left:
            if reader := self._reader(node, steps):
                verb = "built" if what == "scores" else "gathered"
                use = "" if reader.op == "output" else f", for {nodes.label(reader)}"
                return Decline(
                    f"the {what} are still {verb} in full beside the fused op{use}",
                    node if reader.op == "output" else reader,
                    f"drop that use of the {what}, or keep only a maximum or a sum along the keys"
                    if what == "scores"
                    else "drop that use of the pages, or compute it before the cache write",
                )
        return _opaque(left[-1], steps[left[-1]])

    def _reader(self, node: Node, inside: dict[Node, str]) -> Node | None:
        """Something else that reads `node`, or a view of it."""
        readers = (u for x in self.memory.aliases[node] for u in nodes.readers(x))
        others = (u for u in readers if u not in inside and not nodes.declares_view(u))
        return next((u for u in others if u.op == "output" or self.done.runs(u)), None)


def _opaque(node: Node, what: str) -> Decline:
    reason = f"cannot see through the {what}: {nodes.label(node)} is computed in full"
    if what == "scores":
        return Decline(reason, node, "keep the scores pointwise, or move this step out")
    return Decline(reason, node, f"apply it before the {what} are written, and cache its result")
