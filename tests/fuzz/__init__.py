"""A differential fuzzer: see README.md."""

from hypothesis import strategies as st

from . import attention, others
from .writer import Writer

FAMILIES = {
    f.__name__: f
    for f in (
        *(attention.attention, attention.mla),
        *(others.indexer, others.sparse, others.write, others.block_copy),
    )
}
MIX = (*["attention"] * 9, *["mla", "indexer"] * 3, "write", "write", "sparse", "block_copy")


def compose(pick, mutant, families=MIX):
    """A program, given a function that picks one of several options."""
    w = Writer(pick)
    family = FAMILIES[w.choose("family", *families)]
    w.choose("dtype", "float32", "float32", "bfloat16", "float16")
    w.choose("dynamic", False, False, False, True)
    family(w)
    if mutant:
        # The kind comes first, or the kinds with the most sites would crowd out the others.
        kind = pick(sorted({kind for kind, _ in w.sites}))
        w = Writer(pick, w.choices, pick([site for site in w.sites if site[0] == kind]))
        family(w)
    return w.program()


@st.composite
def programs(draw, mutant, families=MIX):
    return compose(lambda options: draw(st.sampled_from(options)), mutant, families)
