"""Builds a program's source from named choices, and marks where it can be made a near miss."""

import contextlib
import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from .data import Call

PLAIN_VIEWS = ("own", "offset", "pooled")
CASE = '''"""{title}"""

import torch
import torch.nn.functional as F

EXPECT = {expect}
DTYPE, DYNAMIC, FULLGRAPH = torch.{dtype}, {dynamic}, True
WIDE, HALF = torch.float32, torch.float16  # float64 when the exact result is wanted
ROUTE, EDITED = "{route}", {edited}


def inputs(size, device, dtype):
    with torch.device(device):
{setup}
    return ({names},)


{functions}


# Size, values, views, and the seeds of the last two.
CALLS = [{calls}
]
'''


@dataclass(frozen=True)
class Program:
    """`function` is the text of the one to edit, and `rest` of any that calls it."""

    function: str
    original: str  # `function` before any edit
    rest: str
    setup: str
    names: str
    choices: dict
    expect: dict
    near_miss: str | None = None
    edits: tuple = ()
    calls: tuple = (Call(),)

    @property
    def sort(self):
        return "edited" if self.edits else "near miss" if self.near_miss else "unchanged"

    @property
    def source(self):
        """A corpus case. Only an unchanged program, with its own strides, is expected to fuse."""
        change = ", ".join(self.edits) or self.near_miss
        title = f"{self.sort.capitalize()}: {change}." if change else "Unchanged."
        summary = ", ".join(f"{name}={value}" for name, value in self.choices.items())
        return CASE.format(
            title=f"{title}\n\n{textwrap.fill(summary, 96)}",
            expect={} if change or self.calls[0].views not in PLAIN_VIEWS else self.expect,
            edited=bool(self.edits),
            calls="".join(f"\n    {tuple(call)}," for call in self.calls),
            functions=self.function + self.rest,
            setup=self.setup,
            names=self.names,
            **{name: self.choices[name] for name in ("dtype", "dynamic", "route")},
        )


class Writer:
    """A family of programs is a function of a writer. Run once, it makes its choices and lists its
    `sites`; run again with those choices and one of the sites, it writes that near miss."""

    def __init__(self, pick, choices=(), mutation=None):
        self.pick, self.choices, self.mutation = pick, dict(choices), mutation
        self.sites, self.expect = [], Counter()
        self.arguments, self.preparation, self.body, self.depth = [], [], [], 1
        self.ending = ""  # if set, the body is `score`, and this is the rest of `fn`

    def choose(self, name, *options):
        """Repeating an option makes it likelier."""
        if name not in self.choices:
            self.choices[name] = self.pick(options)
        return self.choices[name]

    def size(self, name, small, large):
        return self.choose(name, *(large if self.choices["large"] else small))

    def traced(self, *options):
        """Options with shapes or numbers that depend on data, which only Dynamo can follow."""
        return options * (self.choices["route"] != "recorded")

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
        ending = f"\n\n\ndef fn(*args):\n{textwrap.indent(self.ending, '    ')}"
        function = f"def {'score' if self.ending else 'fn'}({names}):\n{body}"
        return Program(
            function=function,
            original=function,
            rest=ending if self.ending else "",
            setup=textwrap.indent("\n".join(self.preparation), " " * 8),
            names=names,
            choices=self.choices,
            expect=dict(self.expect),
            near_miss=self.mutation and self.mutation[0],
        )
