"""A differential fuzzer: see README.md."""

import functools
import random
from dataclasses import dataclass, replace

from . import attention, data, edits, grammars, joint, loops, oracle, others
from .writer import Writer

FAMILIES = {
    f.__name__: f
    for f in (
        *(attention.attention, attention.mla, attention.packed, joint.joint),
        *(others.indexer, others.sparse, others.expand, others.write, others.block_copy),
        *(grammars.predicate, grammars.sequence, grammars.rearranged, loops.loop),
    )
}
FAMILY_MIX = (
    *["attention"] * 6,
    *["joint", "write"] * 4,
    *["predicate", "sequence"] * 3,
    *["mla", "indexer", "packed", "rearranged"] * 2,
    *("sparse", "expand", "block_copy"),
)
SIBLINGS = 4  # consecutive seeds edit one original, which is then written and probed once


@dataclass(frozen=True)
class Mix:
    """The shares of each sort of program. The rest are left as they are, and must fuse."""

    families: tuple = FAMILY_MIX
    near_misses: float = 0.15
    edited: float = 0.7
    dynamo: float = 0.01
    inductor: float = 0.0
    large: bool = False  # 16-bit, with the head sizes and lengths of real models


def _calls(dice, route, dynamic):
    """Plain values first. Only Dynamo's guards let later calls have other sizes and views."""
    likelier = ("own", "own") if route == "recorded" else ("pooled", "aliased", *["layered"] * 3)
    views = dice.choice(data.VIEWS + likelier)
    first = data.Call(views=views, placement=dice.randrange(99))
    hostile = dice.sample(data.VALUES, 3 if route == "recorded" else len(data.VALUES))
    calls = [first, *(first._replace(values=x, seed=dice.randrange(999)) for x in hostile)]
    if route != "recorded":
        calls += [first._replace(placement=dice.randrange(99)) for _ in range(3)]
        other = dice.choice((views, views, *data.VIEWS))
        calls.append(data.Call(int(dynamic), views=other, placement=dice.randrange(99)))
    return calls


def _written(dice, mix, route, near_miss):
    w = Writer(dice.choice, {"route": route, "large": mix.large})
    family = FAMILIES[w.choose("family", *mix.families)]
    w.choose("dtype", *["float32"] * 3 * (not mix.large), "bfloat16", "float16")
    w.choose("dynamic", False, False, False, route != "recorded")
    family(w)
    if near_miss:
        # The kind comes first, or the kinds with the most sites would crowd out the others.
        kind = dice.choice(sorted({kind for kind, _ in w.sites}))
        site = dice.choice([site for site in w.sites if site[0] == kind])
        w = Writer(dice.choice, w.choices, site)
        family(w)
    return w.program()


@functools.lru_cache(maxsize=2)
def _original(number, mix, route):
    return _written(random.Random(f"original {number}"), mix, route, near_miss=False)


def compose(seed, mix):
    """Program number `seed`. Eager runs it."""
    dice = random.Random(seed)
    weights = (max(0, 1 - mix.dynamo - mix.inductor), mix.dynamo, mix.inductor)
    (route,) = dice.choices(("recorded", "dynamo", "inductor"), weights)
    sort = dice.random()
    if sort < mix.edited:
        original = _original(seed // SIBLINGS, mix, route)
        program = edits.edit(original, dice.choice((1, 1, 2, 2, 3)), dice)
    else:
        near_miss = sort < mix.edited + mix.near_misses
        program = _written(dice, mix, route, near_miss)
        while near_miss and not oracle.runs(oracle.load(program.source), data.Call()):
            program = _written(dice, mix, route, near_miss)
    calls = _calls(dice, route, program.choices["dynamic"])
    if calls[0].views != "own" and not oracle.runs(oracle.load(program.source), calls[0]):
        calls = [call._replace(views="own") for call in calls]
    return replace(program, calls=tuple(calls))
