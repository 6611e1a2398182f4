"""Builds a program's source from named choices, and marks where it can be made a near miss."""

import contextlib
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field

CASE = '''"""{title}"""

import torch
import torch.nn.functional as F

EXPECT = {expect}
DTYPE, DYNAMIC, FULLGRAPH = torch.{dtype}, {dynamic}, True
WIDE = torch.float32  # float64 when the exact result is wanted


{functions}


def inputs(size, device, dtype):
    with torch.device(device):
{setup}
    return ({names},)
'''


@dataclass(frozen=True)
class Program:
    """`source` is a corpus case. A mutant names its `mutation`, and expects no fusion."""

    source: str
    choices: dict = field(default_factory=dict)
    mutation: str | None = None

    def __repr__(self):
        return f"\n{self.source}"


class Writer:
    """A family of programs is a function of a writer. Run once, it makes its choices and lists its
    `sites`; run again with those choices and one of the sites, it writes that near miss."""

    def __init__(self, pick, choices=(), mutation=None):
        self.pick, self.choices, self.mutation = pick, dict(choices), mutation
        self.sites, self.expect = [], Counter()
        self.arguments, self.preparation, self.body, self.depth = [], [], [], 1
        self.ending = ""  # if set, the body is `score`, and this is the rest of `fn`

    def choose(self, name, *options):
        """Failures shrink towards the first option. Repeating an option makes it likelier."""
        if name not in self.choices:
            self.choices[name] = self.pick(options)
        return self.choices[name]

    def spell(self, name, **spellings):
        return spellings[self.choose(name, *spellings)]

    def vary(self, kind, right, *wrong):
        """`right`, except in the mutant that changes this site."""
        sites = [(kind, len(self.sites) + i) for i in range(len(wrong))]
        self.sites += sites
        return wrong[sites.index(self.mutation)] if self.mutation in sites else right

    def line(self, *lines):
        self.body += [textwrap.indent(text, "    " * self.depth) for text in lines if text]

    def intrude(self, kind, *lines):
        """Mutants that have one more statement here."""
        self.line(self.vary(kind, "", *lines))

    def leak(self, *values):
        """Mutants that also return an intermediate."""
        self.intrude("used twice", *(f"extra.append({value})" for value in values))

    @contextlib.contextmanager
    def block(self, header):
        self.line(header)
        self.depth += 1
        yield
        self.depth -= 1

    def prepare(self, *lines):
        self.preparation += lines

    def argument(self, name, value=None):
        if name not in self.arguments:
            self.arguments.append(name)
            self.prepare(*([f"{name} = {value}"] if value else []))
        return name

    def program(self):
        names, body = ", ".join(self.arguments), "\n".join(self.body)
        if "extra.append" in body:
            body = "    extra = []\n" + re.sub(r"^(    return .*)", r"\1, extra", body, flags=re.M)
        functions = f"def {'score' if self.ending else 'fn'}({names}):\n{body}"
        if self.ending:
            functions += f"\n\n\ndef fn(*args):\n{textwrap.indent(self.ending, '    ')}"
        mutation = self.mutation and self.mutation[0]
        title = f"Near miss: {mutation}." if mutation else "Must fuse."
        summary = ", ".join(f"{name}={value}" for name, value in self.choices.items())
        source = CASE.format(
            title=textwrap.fill(f"{title} {summary}", 96),
            expect={} if mutation else dict(self.expect),
            dtype=self.choices["dtype"],
            dynamic=self.choices["dynamic"],
            functions=functions,
            setup=textwrap.indent("\n".join(self.preparation), " " * 8),
            names=names,
        )
        return Program(source, self.choices, mutation)
