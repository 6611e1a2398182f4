"""Runs a program compiled, eagerly and in float64, and gives a verdict."""

import linecache
import types
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import harness
import torch
from torch.utils._pytree import tree_leaves

from compile_paged import Report, backend
from compile_paged.options import parse

FLOOR = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ARTEFACT = 0.05


@dataclass(frozen=True)
class Setting:
    target: str = "reference"
    device: str = "cpu"
    inductor: bool = False


class Verdict(NamedTuple):
    """`label` is ok, UNFUSED, WRONG or CRASH; or, with no fault of ours, `invalid` if eager refuses
    the program, and `torch` if `aot_eager` fails on it too."""

    label: str
    cause: str = ""
    fused: bool = False


class Mismatch(Exception):
    """Its first argument is the kind of difference."""


def load(source):
    case, name = types.ModuleType("fuzzed"), "<fuzzed>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), vars(case))
    return case


def arguments(case, size, device, exact=False):
    torch.manual_seed(size)
    args = case.inputs(size, device, case.DTYPE)
    if exact:
        return [x.double() if getattr(x, "dtype", None) in FLOOR else x for x in args]
    return args


def exactly(case, function, size, device):
    case.WIDE = torch.float64
    try:
        return function(*arguments(case, size, device, exact=True))
    finally:
        case.WIDE = torch.float32


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def check_layout(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise Mismatch("dtype or shape", f"{got.dtype} {got.shape} for {want.dtype} {want.shape}")
    steps = zip(want.shape, got.stride(), want.stride(), strict=True)
    if want.numel() and any(size > 1 and a != b for size, a, b in steps):
        raise Mismatch("strides", f"{got.stride()} for {want.stride()}")


def check_bits(got, want, what):
    got, want = (x.flatten().clone(memory_format=torch.contiguous_format) for x in (got, want))
    if count := (got.view(torch.uint8) != want.view(torch.uint8)).sum().item():
        raise Mismatch(what, f"{count} bytes differ")


def check_values(got, eager, exact, dtype):
    """Our error against float64 is within three times eager's, plus a floor."""
    if eager.dtype not in FLOOR:
        return check_bits(got, eager, "exact output")
    floor = max(FLOOR[dtype], FLOOR[eager.dtype])
    got, eager, exact = got.double(), eager.double(), exact.double()
    # Fills are compared by proportion, so that they do not set the scale for ordinary values.
    plain = eager.abs() < 5e3
    got = got.where(~(got.isinf() & eager.isnan()), eager)  # a skipped slot times infinity
    if not torch.allclose(got[~plain], eager[~plain], rtol=4 * floor, equal_nan=True):
        raise Mismatch("NaN, infinity or fill", "eager has one where we have another value")
    if not plain.any():
        return None
    got, eager, exact = got[plain], eager[plain], exact[plain]
    scale = max(eager.abs().max().item(), 1)
    # Far from float64, eager's value is made by its rounding, as in a row that is masked
    # throughout by an added fill. That value is then the one to give.
    truth = torch.where((eager - exact).abs() < ARTEFACT * scale, exact, eager)
    error, allowed = (got - truth).abs().max(), 3 * (eager - truth).abs().max() + floor * scale
    if not error <= allowed:
        kind = "values" if error.isfinite() else "NaN or infinity of our own"
        raise Mismatch(kind, f"error {error:.3g}, allowed {allowed:.3g}")
    return None


def ranked(result, logits):
    """A top-k result with its exact logit for each column, since ties may fall either way."""
    ordered = "sorted" in result
    columns, *rest = result["sorted" if ordered else "unsorted"]
    ascending = columns.sort(-1).values
    if ((ascending[..., 1:] == ascending[..., :-1]) & (ascending[..., 1:] >= 0)).any():
        raise Mismatch("top-k", "a column is listed twice")
    if ((columns < -1) | (columns >= logits.shape[-1])).any():
        raise Mismatch("top-k", "a column is out of range")
    chosen = logits.gather(-1, columns.long().clamp(min=0)).float()
    chosen = chosen.masked_fill(columns < 0, torch.inf)
    if not ordered:
        chosen = chosen.sort(-1).values
        rest = [values.sort(-1).values for values in rest]
    return chosen, rest, result.get("logits")


def check(case, compiled, size, device):
    args, eager_args = arguments(case, size, device), arguments(case, size, device)
    results = compiled(*args), case.fn(*eager_args), exactly(case, case.fn, size, device)
    for got, want in zip(tensors(args), tensors(eager_args), strict=True):
        check_bits(got, want, "an argument's contents")
    for got, want in zip(tensors(results[0]), tensors(results[1]), strict=True):
        check_layout(got, want)
    if hasattr(case, "score"):
        logits = exactly(case, case.score, size, device)
        results = [ranked(result, logits) for result in results]
    for triple in zip(*map(tensors, results), strict=True):
        check_values(*triple, case.DTYPE)


def sizes(case):
    return (0, 1) if case.DYNAMIC else (0,)


def failure(case, compiled, device):
    torch.compiler.reset()
    try:
        for size in sizes(case):
            check(case, compiled, size, device)
    except Mismatch as error:
        return Verdict("WRONG", ": ".join(error.args))
    except Exception as error:
        return Verdict("CRASH", summary(error))
    return None


def summary(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def with_inductor(fn, *, target, **shapes):
    """As `harness.fused`, through the whole backend. Its warning of a bug becomes a crash."""
    report, options = Report(), parse(None, {"target": target})

    def record(gm, inputs):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "backend 'paged'")
            run, done = backend.build(gm, inputs, options)
        report.matches += done.report.matches
        report.misses += done.report.misses
        return run

    return torch.compile(fn, backend=record, **shapes), report


@torch.no_grad()
def judge(source, setting):
    case = load(source)
    try:
        for size in sizes(case):
            case.fn(*arguments(case, size, setting.device))
            exactly(case, case.fn, size, setting.device)
    except (RuntimeError, IndexError) as error:
        return Verdict("invalid", summary(error))
    shapes = {"dynamic": case.DYNAMIC, "fullgraph": True}
    compiler = with_inductor if setting.inductor else harness.fused
    compiled, report = compiler(case.fn, target=setting.target, **shapes)
    if verdict := failure(case, compiled, setting.device):
        stock = failure(case, torch.compile(case.fn, backend="aot_eager", **shapes), setting.device)
        return Verdict("torch", stock.cause) if stock == verdict else verdict
    if short := Counter(case.EXPECT) - Counter(match.kind for match in report.matches):
        reasons = "; ".join(sorted({miss.reason for miss in report.misses})) or "no reason given"
        return Verdict("UNFUSED", f"{', '.join(short)}: {reasons}")
    return Verdict("ok", fused=bool(report.matches))
