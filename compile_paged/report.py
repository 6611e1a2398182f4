"""What was fused, and what was not and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from compile_paged.ir.spec import Program, Step


@dataclass(frozen=True)
class Match:
    kind: str
    target: str
    source: str
    spec: Step = field(repr=False)
    program: Program = field(repr=False)
    declined: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Miss:
    kind: str
    reason: str
    source: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.source}: {self.kind} not fused: {self.reason}. {self.advice}".strip()


@dataclass
class Report:
    matches: list[Match] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)

    def summary(self) -> str:
        counts = Counter(f"{m.kind} ({m.target})" for m in self.matches)
        return "fused " + (", ".join(f"{n} {what}" for what, n in counts.items()) or "nothing")

    def __str__(self) -> str:
        return "\n".join([self.summary(), *map(str, self.misses)])
