"""Every corpus case through our passes and the CPU kernels. `corpus/run.py` adds Inductor."""

import argparse
from collections import Counter
from pathlib import Path

import harness
import pytest
import torch
from corpus import run
from vendor_cases import assert_like_eager

from compile_paged.ir.expr import TRUE, find
from compile_paged.ir.spec import Attention

ROOT = Path(run.__file__).parent
CASES = [f"{path.parent.name}/{path.stem}" for path in sorted(ROOT.glob("*/*.py"))]
# Their masks are tensors, or they have none, so no range of keys follows from a length.
UNBOUNDED = {"attention/static_cache_dense_mask", "mla/sparse_topk_indices"}
CUT = {"public/loop_mla_split_by_offsets_lse"}  # its rows are gathered before a graph break


def compiled(name, dtype, target, dynamic):
    """The report, after results and mutations were compared with eager's."""
    case = run.load(ROOT / f"{name}.py")
    args = run.make_inputs(case, 1, argparse.Namespace(seed=0, device="cpu", dtype=dtype))
    fullgraph = getattr(case, "FULLGRAPH", False)
    fn, report = harness.fused(case.fn, target=target, dynamic=dynamic, fullgraph=fullgraph)
    assert_like_eager(case, fn, args, run.TOLERANCE[getattr(torch, dtype)])
    assert not Counter(case.EXPECT) - Counter(harness.kinds(report)), report.misses
    missed = [m for m in report.misses if name not in CUT or "graph break" not in m.reason]
    assert not (case.EXPECT and missed)
    assert {match.target for match in report.matches} <= {target}
    return report


@pytest.mark.parametrize("name", CASES)
def test_static_shapes_on_the_cpu_target(name):
    report = compiled(name, "float32", "cpu", dynamic=False)
    if name.startswith(("attention/", "mla/")):
        for step in (m.spec for m in report.matches if isinstance(m.spec, Attention)):
            assert name in UNBOUNDED or (step.live is TRUE and find("load", step.hi))
            quotients = [e for d in step.dots for e in find("div", d.k) if step.key not in e.free]
            assert not any(e.free & {*step.batch} for e in quotients), (
                "grouped heads must share a tile"
            )


@pytest.mark.parametrize("name", [name for name in CASES if "/loop_" not in name])
def test_dynamic_shapes_in_bfloat16(name):
    compiled(name, "bfloat16", "reference", dynamic=True)
