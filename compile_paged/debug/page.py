"""One self-contained HTML page for a compiled graph. It has no script and loads nothing."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import basename

import jinja2
from torch.fx import Node

from compile_paged.debug.artefacts import Artefacts
from compile_paged.debug.picture import Picture, picture
from compile_paged.report import findings, records
from compile_paged.report.names import maker
from compile_paged.report.records import Report, place

_CONTEXT = 3  # lines shown around a marked one


@dataclass
class Line:
    number: int
    text: str
    style: str
    tags: list[str]
    follows_gap: bool


def render(artefacts: Artefacts, function: str, files: list[str]) -> str:
    found = artefacts.done.report
    listings = dict(_listings(found))
    anchors = {
        f"{file}:{line.number}": f"s{i}-{line.number}"
        for i, (file, lines) in enumerate(listings.items())
        for line in lines
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": records.short, "bytes": records.byte_size}
    environment.filters |= {"base": basename, "code": records.code_at, "plural": records.plural}
    return environment.get_template("page.html.jinja").render(
        function=function,
        summary=found.summary(),
        rows=zip(records.rows(found), records.folded(found.matches), strict=True),
        remarks=Counter(records.remarks(found)).items(),
        listings=listings,
        anchors=anchors,
        pictures=_pictures(artefacts),
        kernels=artefacts.kernels.values(),
        files=files,
    )


def _listings(found: Report) -> Iterator[tuple[str, list[Line]]]:
    """The marked lines of each file, with some around them."""
    styles: dict[str, str] = {}
    tags: dict[str, dict[str, None]] = defaultdict(dict)
    for match in found.matches:
        styles.update(dict.fromkeys((match.source, *match.lines), "fused"))
        tags[match.source][match.kind] = None
    for miss in found.misses:
        styles[miss.source] = "missed"
        tags[miss.source][f"{miss.kind} not fused"] = None
    for stop in found.graph_breaks:
        styles[stop.source] = "missed"
        tags[stop.source]["graph break"] = None
    for marked in records.grouped(map(place, styles), lambda at: at[0]):
        file = marked[0][0]
        text = linecache.getlines(file)
        near = {n + i for _, n in marked for i in range(-_CONTEXT, _CONTEXT + 1)}
        numbers = sorted(near.intersection(range(1, len(text) + 1)))
        lines = [
            Line(n, text[n - 1].rstrip(), styles.get(at, ""), list(tags[at]), n - 1 not in near)
            for n in numbers
            for at in [f"{file}:{n}"]
        ]
        yield file, lines


def _pictures(artefacts: Artefacts) -> dict[str, Picture]:
    done = artefacts.done
    if done.traced is None:
        return {}
    absorbed = findings.absorbed(done)
    blamed = {maker(r.why.node or r.root) for r in done.refusals}
    missed = {node.name for node in blamed}
    inputs = {n.name: artefacts.names(n) for n in done.traced.graph.find_nodes(op="placeholder")}

    def before(node: Node) -> str:
        return "missed" if node in blamed else "fused" if node in absorbed else "plain"

    def after(node: Node) -> str:
        return "op" if "fusion" in node.meta else "missed" if node.name in missed else "plain"

    pictures = {"Before": picture(done.traced.graph, before, lambda n: inputs[n.name])}
    if done.rewritten:
        pictures["After"] = picture(done.rewritten.graph, after, lambda n: inputs[n.name])
    return pictures
