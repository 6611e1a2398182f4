"""Account for every cache: what the final graph still does to one, unfused, is a miss."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from compile_paged.passes import memory, nodes
from compile_paged.passes.decline import Decline, source_of
from compile_paged.passes.pipeline import Refusal
from compile_paged.report import breaks
from compile_paged.report.flow import Flow, Sweep
from compile_paged.report.names import elements, extents, is_view, maker
from compile_paged.report.outcome import Outcome
from compile_paged.report.reads import Inputs, Read, Sign, joins_pages
from compile_paged.report.records import Miss
from compile_paged.report.sites import PLAIN_FORM, Sites

_ACCUMULATING = {"index_add", "index_reduce", "scatter_add", "scatter_reduce"}
_WRITES = {*nodes.INDEXED, *_ACCUMULATING, "masked_scatter", "put"}
_WRITES |= {"select_scatter", "slice_scatter"}
_LAYERS = {*nodes.PRODUCTS, "convolution"}  # what experts' weights and samples are gathered for
_KEEP_A_TABLE = "leave the rows where they are, and attend through a table of those that count"
_WHOLE = 8  # a read of one part in so many counts as one of the whole context
_MOVES = {"_to_copy", "clone", "cat", "mul", "where", "masked_fill", *nodes.GATHERS}


class AtBreak(Decline):
    """A miss whose line is in no graph."""

    def __init__(self, miss: Miss) -> None:
        super().__init__(miss.reason, advice=miss.advice)
        self.source = miss.source


def account(done: Outcome) -> list[Refusal]:
    """All the misses of a graph that was traced, those in `done.refusals` included."""
    return _Audit(done).refusals


def worded(refusals: list[Refusal]) -> list[Miss]:
    def source(r: Refusal) -> str:
        return r.why.source if isinstance(r.why, AtBreak) else source_of(r.why.node or r.root)

    return [Miss(r.kind, r.why.reason, source(r), r.why.advice) for r in refusals]


class _Audit(Sites):
    """Each step adds what no earlier one has accounted for."""

    def __init__(self, done: Outcome) -> None:
        super().__init__(done)
        self.refusals += self._break()
        self.refusals += self._scores()
        self.refusals += self._pages()
        self.refusals += self._writes()
        self.refusals += _nested(self.inputs, self.covered)
        self.refusals += self._rest()

    def _break(self) -> Iterator[Refusal]:
        """Pages or scores that leave the graph at a break are built in full."""
        if not (stop := breaks.ending(self.done.original)):
            return
        output = self.plan.scene.graph.output_node()
        crossing = {x: what for x in nodes.operands(output) if (what := self._unfinished(x))}
        for x in crossing:
            flow = self.sweep[x]
            self.covered |= {x, *(read.node for read in self.sweep.origins(flow))}
            self.covered |= flow.products
        self.refusals[:] = filter(self._is_borne_out, self.refusals)
        if crossing and not stop.hides:
            yield Refusal("attention", output, AtBreak(stop.cut(max(crossing.values()))))

    def _unfinished(self, x: Node) -> str | None:
        flow = self.sweep[x]
        if self.memory.is_input(x) or flow.is_statistic:
            return None
        if self._loose(flow):
            return "scores"
        reads = (r for r in flow.reads if r.node not in self.covered and r.node is not r.source)
        whole = any(self.inputs.is_context(r) and elements(x) >= elements(r.node) for r in reads)
        return "pages" if whole and not flow.products else None

    def _loose(self, flow: Flow) -> list[Node]:
        """The unfused products with a cache that a tensor is made of, and that no site has."""
        products = [p for p in flow.products if p not in self.covered and self.done.runs(p)]
        keys, least = self.sweep.keys(products), 3 if flow.is_soft else 4
        shapes = (extents(p)[-2:] for p in products if nodes.name(p) in nodes.PRODUCTS)
        is_square = any(len(s) == 2 and s[0] and s[1] and s[0] % s[1] == 0 for s in shapes)

        def is_cached(read: Read) -> bool:
            """A dense cache has more tokens than anything that it is multiplied by."""
            others = (r.node for r in keys if r.node is not read.node)
            outnumbers = not is_square and all(elements(x) < elements(read.node) for x in others)
            return self.inputs.is_context(read) or (
                outnumbers and self.inputs.rank(read.source) >= least
            )

        return products if any(map(is_cached, keys)) else []

    def _scores(self) -> Iterator[Refusal]:
        """Probabilities over a cache's keys that weigh no values."""
        reported = self._reported() | self.sweep.weighed
        for node, flow in self.sweep.flows.items():
            is_softmax = "softmax" in nodes.name(node) or nodes.name(node) in ("exp", "exp2")
            if not is_softmax or not reported.isdisjoint([node, *flow.products]):
                continue
            has_heads = (self.inputs.rank(r.source) > 3 or r.sign for r in self.sweep.origins(flow))
            if any(has_heads) and (products := self._loose(flow)):
                self.covered |= {node, *products, *(r.node for r in self.sweep.keys(products))}
                reason = "the probabilities are built in full, and weigh no values"
                advice = "finish the attention in this function: multiply them by the values"
                yield Refusal("attention", node, Decline(reason, advice=advice))

    def _pages(self) -> Iterator[Refusal]:
        """Pages that are gathered for neither an attention nor an indexer."""
        flows, output = self.sweep.flows, self.plan.scene.graph.output_node()
        reads = {r for flow in flows.values() for r in flow.reads if r.sign is Sign.PAGED}
        reads |= {r for x in nodes.operands(output) for r in self._copied_out(x)}
        reported = self._reported()
        reads = set(filter(self.inputs.is_context, reads))
        left = (r for r in reads if self.done.runs(r.node) and r.node not in reported)
        for read in sorted(left, key=lambda r: self.memory.when(r.node)):
            after = [n for n, flow in flows.items() if read in self.sweep.origins(flow)]
            if reported.isdisjoint(after):
                reported.update(after)
                users = (u for n in after for u in nodes.readers(n) if _computes(u))
                use = next((u for u in users if nodes.name(u) not in _MOVES), output)
                is_sure = read.source in self.inputs.named or nodes.name(read.node) == "cat"
                if is_sure or nodes.name(use) not in _LAYERS or joins_pages(read.node):
                    yield Refusal("cache_gather", read.node, _gathered_for(read.node, use))

    def _copied_out(self, x: Node) -> Iterator[Read]:
        """Rows that a table of tokens, or of pages and offsets, lists and that are returned."""
        for read in filter(self.inputs.is_context, self.sweep[x].reads):
            indices = [i for i in nodes.operands(read.node)[1:] if i in self.inputs.given]
            picks_tokens = self.inputs.rank(read.source) == nodes.value(read.node).ndim == 3
            if sum(nodes.value(i).ndim for i in indices) > 1 and not picks_tokens:
                path = [*self.sweep.path(x, read, frozenset()), maker(x)]
                yield from [read] * all(nodes.name(n) in _MOVES for n in path)

    def _writes(self) -> Iterator[Refusal]:
        caches = {r.source for s in self.sweep.sites for r in (s.keys, s.values) if r and r.sign}
        reported = {r.root for r in self.refusals}
        for node in self.sweep.flows:
            name = nodes.name(node)
            if name not in _WRITES or not self.done.runs(node):
                continue
            target = self.memory.storage[nodes.operands(node)[0]]
            is_copied = not (memory.changes_data(node) and self.memory.is_input(target))
            if reported & {node, target}:
                continue
            if nodes.name(target) == "clone":
                target = self.memory.storage[nodes.operands(target)[0]]
            given = nodes.arguments(node)
            adds = name in _ACCUMULATING or given.get("accumulate") or given.get("reduce")
            is_usual = name in nodes.INDEXED and not (adds or is_copied)
            is_likely = is_usual and self.memory.may_be_cache(target)
            least = 3 if is_likely or target in self.inputs.named or _puts_heads(node) else 4
            if name == "index_fill" and target not in self.inputs.named | caches:
                continue
            is_cache = self.memory.is_input(target) and self.inputs.read(target)
            if not is_cache or (target not in caches and self.inputs.rank(target) < least):
                continue
            if is_copied:
                reason = "the whole cache is copied here"
                advice = "write in place, as in `cache[block, offset] = new`"
            elif adds:
                reason = f"{nodes.label(node)} adds to what the cache holds"
                advice = "if no slot is named twice, assign: `cache[slots] = cache[slots] + new`"
            else:
                passed = (r for r in self.plan.unrelated if r.root is node)
                unknown = f"{nodes.label(node)} of {nodes.value(node).dtype} is not fused"
                reason = next((r.why.reason for r in passed), unknown)
                advice = "assign rows to a plain view of the cache: `cache[block, offset] = new`"
            self.covered.add(node)
            yield Refusal("cache_write", node, Decline(reason, advice=advice))

    def _rest(self) -> Iterator[Refusal]:
        """A cache that is still read whole, though no attention or miss has accounted for it."""
        reported = self._reported() & self.memory.position.keys()
        seen = {r.source for n in reported & self.sweep.flows.keys() for r in self.sweep[n].reads}
        seen |= {self.memory.storage[x] for n in reported for x in nodes.operands(n)}
        attended = {s.values.source for s in self.sweep.sites if s.values}
        attended = {x for x in attended if self.inputs.rank(x) > 3}
        for cache in self.plan.scene.graph.find_nodes(op="placeholder"):
            if not nodes.is_tensor(cache) or cache in seen:
                continue
            if not self.inputs.is_cache(cache) and cache not in attended:
                continue
            if use := next(self._whole_reads(cache), None):
                yield self._read_whole(cache, use)

    def _whole_reads(self, cache: Node) -> Iterator[Node]:
        """A `cat` that makes it longer is the price of such a cache, so look past that."""
        for view in self.memory.aliases.get(cache, ()):
            for use in filter(_computes, nodes.readers(view)):
                if not self.done.runs(use) or use.op == "output" or view in nodes.written(use):
                    continue
                if nodes.name(use) == "cat":
                    yield from self._whole_reads(use)
                    continue
                read = (
                    elements(use) if nodes.name(use) in nodes.GATHERS else _WHOLE * elements(view)
                )
                yield from [use] * (read >= elements(cache))

    def _read_whole(self, cache: Node, use: Node) -> Refusal:
        reason = f"{nodes.label(use)} reads the whole cache"
        results = [*self.memory.writes(cache), *nodes.operands(use.graph.output_node())]
        if any(
            extents(x) == extents(cache) for x in results if self.done.runs(x) and x is not cache
        ):
            advice = "write only the rows that change, in place: `cache[block, offset] = new`"
            if nodes.name(use) in nodes.GATHERS:
                advice = _KEEP_A_TABLE
            return Refusal(
                "cache_write", use, Decline(f"{reason}, to make a new one", advice=advice)
            )
        advice = f"apply it to each row before the cache write; if it is attention, {PLAIN_FORM}"
        return Refusal("attention", use, Decline(reason, advice=advice))

    def _reported(self) -> set[Node]:
        return {x for r in self.refusals for x in (r.root, r.why.node) if x} | self.covered


def _nested(inputs: Inputs, covered: set[Node]) -> Iterator[Refusal]:
    """Nothing is fused in the graphs that `torch.cond` and its like call."""
    for call in inputs.memory.position:
        held = (x for x in call.all_input_nodes if x.op == "get_attr")
        for body in (getattr(call.graph.owning_module, x.target) for x in held):  # type: ignore[arg-type]
            if not isinstance(body, GraphModule):
                continue
            inner = inputs.inside(call, body)
            found = [(site.kind, site.node) for site in Sweep(inner, set()).sites]
            found += [(r.kind, r.why.node or r.root) for r in _nested(inner, set())]
            reason = f"it lies inside {nodes.label(call)}, whose graphs are not fused"
            advice = "call it outside, and choose between results with `torch.where`"
            if nodes.name(call) != "cond":
                advice = "call it directly, or from a Python loop"
            covered.update([call] * bool(found))
            for kind, node in found:
                at = node if node.meta.get("stack_trace") else call
                yield Refusal(kind, call, Decline(reason, at, advice))


def _computes(node: Node) -> bool:
    return not (nodes.declares_view(node) or is_view(node))


def _puts_heads(write: Node) -> bool:
    """Whether it fills rows of the first axis alone, which in a tensor of three have heads."""
    given = nodes.arguments(write)
    return nodes.name(write).startswith("index") and len(
        given.get("indices", [0])
    ) == 1 > given.get("dim", 0)


def _gathered_for(gather: Node, use: Node) -> Decline:
    if use.op == "output":
        advice = "attend to the rows in the compiled function that gathers them"
        advice = _KEEP_A_TABLE if nodes.name(gather) == "gather" else advice
        return Decline(f"{nodes.label(gather)} copies the rows in full", advice=advice)
    advice = "apply it to each row before the cache write, and cache its result"
    if nodes.name(use) in nodes.PRODUCTS:
        advice = "finish the attention in this function, with a softmax and the values"
    elif "." in nodes.name(use):
        advice = f"in place of this custom op, {PLAIN_FORM}"
    return Decline(f"the rows are gathered in full for {nodes.label(use)}", use, advice)
