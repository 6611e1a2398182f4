"""For tables of many small programs: no Dynamo, no Inductor and no kernel to build."""

import harness
import pytest
from fuzz.routes import recorded

from compile_paged.ir import algebra, spec
from compile_paged.ir.expr import depends, find


def assert_well_formed(step):
    """What kernels rely on. `reference` evaluates everything everywhere, so it would not notice."""
    if isinstance(step, spec.Tiled):
        value = getattr(step, "value", None)
        shared = [*(dot.k for dot in step.dots), *filter(None, [value])]
        assert not any(depends(e, step.rows) for e in shared)
        assert not any(step.key in e.free for e in (step.lo, step.hi, *(d.q for d in step.dots)))
        assert all(algebra.at_most(0, e) or e.op == "load" for e in (step.lo, step.hi))
        assert not step.runs or step.runs.value.free == {step.runs.token} <= {*step.rows[:1]}
    if isinstance(step, spec.Attention):
        assert all((spec.MIXED in s.value.free) == bool(s.columns) for s in step.outputs)
        assert step.feature not in step.score.free | step.weight.free
    if isinstance(step, spec.Indexer):
        assert step.fill.op == "const" and not any(step.head in d.k.free for d in step.dots)
        assert not any(step.head in e.free for e in (step.lo, step.hi, step.live, step.logit))
    if isinstance(step, spec.Expand):
        assert step.row.free <= {*step.rows, step.axis}
        assert not any(depends(product.weight, step.rows) for product in step.products)
    for nest in spec.parts(step, spec.Nest):
        assert all(e.free <= {*nest.rows} for e in find("reduce", *spec.expressions(nest)))
        assert nest.valid.free <= {*nest.rows}


def check(fn, *args, **settings):
    report = harness.check(fn, *args, route=recorded, target="reference", **settings)
    for step in {step for match in report.matches for step in match.program.steps}:
        assert_well_formed(step)
    return report


def kinds(fn, *args, **settings):
    return harness.kinds(check(fn, *args, **settings))


def table(argument, cases):
    """Parametrise by a dict's values, under its keys."""
    return pytest.mark.parametrize(argument, cases.values(), ids=list(cases))
