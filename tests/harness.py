"""Our passes and kernels without Inductor, which makes a test several times quicker."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from compile_paged import building, compiler
from compile_paged.options import parse
from compile_paged.report.records import Report


def fused(fn, *, target="auto", dynamic=None, fullgraph=False):
    """(the compiled function, a report that grows as it compiles). A bug of ours raises."""
    report, options = Report(), parse(None, {"target": target})

    def backend(gm, inputs):
        done = compiler.rewrite(gm, inputs, options)
        report.matches += done.report.matches
        report.misses += done.report.misses
        return building.runner(gm, inputs, done, options, optimise=False)

    return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph), report


def check(fn, *args, tolerance=2e-4, route=fused, **settings):
    """Assert eager's results, strides and mutations, and return the report."""
    copies = copy.deepcopy(args)
    compiled, report = route(fn, **settings)
    with torch.no_grad():
        want, got = (fn(*copies), copies), (compiled(*args), args)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor):
            assert a.dtype == b.dtype
            a, b = (x.float() if x.is_floating_point() and x.itemsize == 1 else x for x in (a, b))
            close = tolerance if b.is_floating_point() else 0
            torch.testing.assert_close(
                a, b, rtol=close, atol=close, equal_nan=True, check_stride=True
            )
    return report


def kinds(report):
    return sorted(match.kind for match in report.matches)
