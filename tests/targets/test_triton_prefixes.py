"""Requests that begin with the same pages, in the Triton kernels."""

import dataclasses
import math
from unittest import mock

import cuda_cases
import harness
import pytest
import torch
import triton.language as tl
from test_triton import BF16, DEVICE, attention, check, interpreted, run

from compile_paged.lowering import triton as target
from compile_paged.lowering.triton import hardware, plans, tuning
from compile_paged.lowering.triton.device import prefixes


@pytest.fixture
def any_prefix_pays(monkeypatch):
    """In the interpreter it also fails a test that makes no bundles."""
    monkeypatch.setattr(tuning, "worth_searching", lambda *args: True)
    monkeypatch.setattr(prefixes, "_SETBACK", tl.constexpr(-1e6))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(prefixes, "_seat", mock.Mock(wraps=prefixes._seat))
    yield
    assert DEVICE.type != "cpu" or prefixes._seat.called


def sharing(lens, borrowed, **options):
    """`borrowed` has, for some requests, the one whose pages it takes, and how many."""
    call, step, table = attention(lens, dtype=BF16, dim=16, **options)
    for request, (lender, pages) in borrowed.items():
        table[request, :pages] = table[lender, :pages]
    return call, dataclasses.replace(step, operands=BF16, probabilities=BF16), table


def bundles(call, step):
    """The requests of each bundle that the search makes, and the keys that they share."""
    variants = plans.Variants(target.planner(step), hardware.INTERPRETER, None)
    plan = variants.plan(plans.Call(call.sizes, 1 << 28))
    binary, programs, values = plan.launches[0]
    names = [*binary.source.sizes, *binary.source.numbers]
    idle = dict(zip(names, values, strict=True)) | {"units": 0}
    tensors = [*call.tensors, work := torch.zeros(plan.scratch // 4, dtype=torch.int32)]
    binary.interpret(programs, [tensors[s] for s, _ in binary.source.pointers], *idle.values())
    records = work[: plan.count(step.batch[0]) * prefixes.PITCH.value]
    fields = (record.split(16) for record in records.view(-1, prefixes.PITCH.value))
    return {tuple(who[:n].tolist()): int(same[:n].min()) for who, _, same, (n, *_) in fields if n}


@interpreted
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"group": 4}, {(0, 3, 5, 6, 8): 8960, (1, 4, 7): 48, (2,): 40}),
        ({"group": 8, "new": 2}, {(0, 3, 5, 6): 8976, (8,): 8999, (1, 4, 7): 48, (2,): 39}),
    ],
)
def test_requests_that_begin_alike_are_bundled(options, want, any_prefix_pays):
    borrowed = {3: (0, 561), 4: (1, 500), 5: (0, 562), 6: (0, 562), 7: (1, 500), 8: (0, 560)}
    call, step, table = sharing([9000, 8100, 40, 9010, 8200] + [9000] * 4, borrowed, **options)
    table[7, 3] = table[7, 500]
    assert bundles(call, step) == want


@interpreted
@pytest.mark.parametrize("pages", [0, 80, 250])
def test_only_a_long_prefix_pays(pages, monkeypatch):
    monkeypatch.setattr(tuning, "SEARCHED_BYTES", 0)
    call, step, _ = sharing([4100] * 8, {i: (0, pages) for i in range(1, 8)})
    assert bundles(call, step) == ({tuple(range(8)): 4000} if pages == 250 else {})


def test_bundles_agree_with_the_reference_and_keep_a_nan_in_its_request(any_prefix_pays):
    call, step, table = sharing([450, 40, 275, 330], {2: (0, 17), 3: (0, 20)}, group=3, new=2)
    call.tensors[step.value.args[0].attr][table[0, 20], :, 0] = math.nan
    check(call, step, 3e-2)


@interpreted
def test_a_bad_page_in_a_bundle_raises(any_prefix_pays):
    call, step, table = sharing([260, 260], {1: (0, 16)})
    table[:, 2] = 1 << 20
    with pytest.raises(IndexError, match="out of bounds"):
        run(call, step)


FORMS = [cuda_cases.packed, cuda_cases.by_token, cuda_cases.fp8, cuda_cases.plain]


@pytest.mark.parametrize("form", FORMS if DEVICE.type == "cuda" else FORMS[:1])
def test_any_format_and_score_shares(form, any_prefix_pays):
    """A GPU has time for several groups, each of several bundles."""
    sizes = {"requests": 2, "longest": 320, "shape": (1, 4, 32), "prefixes": (272,)}
    if DEVICE.type == "cuda":
        sizes = {"requests": 150, "longest": 3000, "prefixes": (2000, 0, 700)}
    with torch.device(DEVICE):
        fn, args = cuda_cases.attention(form=form, alibi=True, **sizes)
    args[4].clamp_(min=290)
    compiled, report = harness.fused(fn, target="triton")
    torch.testing.assert_close(got := compiled(*args), fn(*args), atol=0.05, rtol=0.05)
    assert DEVICE.type == "cpu" or torch.equal(got, compiled(*args))
    assert harness.kinds(report) == ["attention"]
