"""What was fused, and what was not and why."""

from __future__ import annotations

import json
import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from compile_paged.ir.spec import Program, Step

T = TypeVar("T")


class NotFusedError(RuntimeError):
    """Raised under `strict` for a miss."""


class VerifyError(RuntimeError):
    """Raised under `verify` when a fused op and the code that it replaced disagree."""


@dataclass(frozen=True)
class Match:
    """Code that runs as a fused op. Sizes are those of the call that was traced."""

    kind: str
    target: str
    source: str  # "file:line" of the product or write that the match ends in
    lines: tuple[str, ...]  # every line that it absorbs
    description: str
    bytes_avoided: int | None  # None where a size depends on a tensor's contents
    declined: dict[str, str]  # why each preferred target did not take it
    unbounded: str  # why its cost does not simply follow the live keys, if so
    spec: Step = field(repr=False)
    program: Program = field(repr=False)
    cautions: tuple[str, ...] = ()  # the slow paths that its kernels take, and what would help


@dataclass(frozen=True)
class Miss:
    """Code that looks as if it should fuse, and runs unfused."""

    kind: str
    reason: str
    source: str
    advice: str = ""

    def __str__(self) -> str:
        return _entry(self.source, f"{self.kind} not fused", self.reason, self.advice)


@dataclass(frozen=True)
class GraphBreak:
    """A line at which Dynamo ended a graph. Nothing fuses across one."""

    reason: str
    source: str
    advice: str
    skips_function: bool = False  # Dynamo cannot resume there, so no backend sees the function

    def __str__(self) -> str:
        title = "graph break" + ", so the whole function runs eagerly" * self.skips_function
        return _entry(self.source, title, self.reason, self.advice)


@dataclass
class Report:
    matches: list[Match] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: int = 0

    def summary(self) -> str:
        """One line."""
        counts = Counter(f"{m.kind} ({m.target})" for m in self.matches)
        parts = ["fused " + (", ".join(f"{n} {what}" for what, n in counts.items()) or "nothing")]
        parts += [plural(len(self.misses), "miss", "es")] if self.misses else []
        slow = sum(bool(match.cautions) for match in self.matches)
        parts += [f"{slow} on a slow path"] if slow else []
        parts += [plural(len(self.graph_breaks), "graph break")] if self.graph_breaks else []
        return "; ".join(parts)

    def to_json(self) -> str:
        """Every field but the specs, with no folding."""

        def shown(x: Any) -> dict[str, Any]:
            return {f.name: getattr(x, f.name) for f in fields(x) if f.repr}

        return json.dumps(self, default=shown, indent=2)

    def __str__(self) -> str:
        blocks = [f"{plural(self.graphs, 'graph')}: {self.summary()}"]
        if self.matches:
            blocks.append(_table([("count", "kind", "target", "avoids", "lines"), *rows(self)]))
        blocks += [f"{text}{_times(n)}" for text, n in Counter(remarks(self)).items()]
        return "\n\n".join(blocks)


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending if count != 1 else ''}"


def byte_size(count: float | None) -> str:
    if count is None:
        return "?"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.3g} {unit}" if count < 999 else f"{count:.0f} {unit}"


def place(source: str) -> tuple[str, int]:
    file, _, line = source.rpartition(":")
    return file, int(line)


def code_at(source: str) -> str:
    return linecache.getline(*place(source)).strip()


def short(source: str) -> str:
    """Relative to the working directory if it is inside, or else to `site-packages`."""
    return source.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def folded(matches: Iterable[Match]) -> list[list[Match]]:
    """Equal layers together."""
    return grouped(matches, lambda m: (m.kind, m.target, m.source, m.description, m.cautions))


def rows(report: Report) -> list[tuple[str, ...]]:
    """Count, kind, target, bytes avoided, lines and description of each set of equal matches."""
    result: list[tuple[str, ...]] = []
    for group in folded(report.matches):
        first, sizes = group[0], [m.bytes_avoided for m in group]
        avoided = byte_size(None if None in sizes else sum(filter(None, sizes)))
        lines = _spans(first.source, [line for m in group for line in m.lines])
        target = first.target + " (slow path)" * bool(first.cautions)
        result.append((str(len(group)), first.kind, target, avoided, lines, first.description))
    return result


def remarks(report: Report) -> list[str]:
    """Everything that an author may want to act on, the gravest first."""
    said = {(miss.source, miss.advice) for miss in report.misses}
    others = [stop for stop in report.graph_breaks if (stop.source, stop.advice) not in said]
    found = [*map(str, report.misses), *map(str, others)]
    for match in report.matches:
        for target, why in match.declined.items():
            title = f"{match.kind} runs on {match.target}, since {target} declined"
            found.append(_entry(match.source, title, why))
        title = f"{match.kind} is fused, but takes a slow path on {match.target}"
        found += [_entry(match.source, title, caution) for caution in match.cautions]
        if match.unbounded:
            advice = "mask by comparing positions with lengths, and fill with -inf"
            title = f"{match.kind} is fused, but its mask gave no bound"
            found.append(_entry(match.source, title, match.unbounded, advice))
    return found


def _entry(source: str, title: str, why: str, advice: str = "") -> str:
    lines = [code_at(source), f"why: {why}", advice and f"try: {advice}"]
    return "\n    ".join([f"{short(source)}: {title}", *filter(None, lines)])


def _times(count: int) -> str:
    return f"\n    ({count} times)" if count > 1 else ""


def _spans(source: str, lines: Iterable[str]) -> str:
    """Those of `lines` that share a file with `source`, as in "model.py:7,20-24"."""
    file = place(source)[0]
    spans: list[list[int]] = []
    for n in sorted({n for f, n in map(place, [source, *lines]) if f == file}):
        if spans and n - spans[-1][-1] <= 2:
            spans[-1][1:] = [n]
        else:
            spans.append([n])
    return f"{short(file)}:" + ",".join("-".join(map(str, span)) for span in spans)


def _table(table: Sequence[tuple[str, ...]]) -> str:
    """Cells beyond the heading's go on a line of their own."""
    widths = [max(map(len, column)) for column in zip(*table, strict=False)]
    lines = []
    for count, *cells in table:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths[1:], strict=False)]
        lines.append("  ".join([count.rjust(widths[0]), *padded]).rstrip())
        lines += [" " * (widths[0] + 4) + cell for cell in cells[len(padded) :]]
    return "\n".join(lines)
