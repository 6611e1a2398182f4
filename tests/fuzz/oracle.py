"""Runs a program compiled, eagerly and in float64, and gives a verdict."""

import contextlib
import linecache
import math
import re
import traceback
import types
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from . import data, liberties
from .routes import ROUTES

FLOOR = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ARTEFACT, FILL = 0.05, 5e3
REFUSALS = (
    RuntimeError,
    IndexError,
    TypeError,
    ValueError,
    NameError,
    ArithmeticError,
    AttributeError,
)


@dataclass(frozen=True)
class Setting:
    target: str = "reference"
    device: str = "cpu"
    route: str | None = None  # instead of the program's own


class Verdict(NamedTuple):
    """`label` is ok, UNFUSED, WRONG or CRASH; or, with no fault of ours, `invalid` if eager refuses
    the program, and `torch` if it fails in the same way without our passes. The `cause` of an ok
    names the liberties that it needed."""

    label: str
    cause: str = ""
    fused: bool = False
    ran: tuple = ()  # the kind and target of each step


class Mismatch(Exception):
    """Its first argument is the kind of difference."""


def load(source):
    case, name = types.ModuleType("fuzzed"), "<fuzzed>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), vars(case))
    return case


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Trial:
    """One call of one program, which can be run any number of times on fresh arguments."""

    def __init__(self, case, call, device):
        self.case, self.call, self.device = case, call, device
        self.values = data.draw(case, call)

    def run(self, function, values=None, exact=False):
        """(its result, the storages of its arguments afterwards)."""
        args, pools = data.place(values or self.values, self.call, self.device, exact)
        return function(*args), pools

    def eager(self, values=None):
        return self.run(self.case.fn, values)

    def exact(self, function, values=None):
        case, usual = self.case, (self.case.WIDE, self.case.HALF)
        case.WIDE = case.HALF = torch.float64
        try:
            return self.run(function, values, exact=True)[0]
        finally:
            case.WIDE, case.HALF = usual

    def comparable(self, got, values=None, eager=None):
        """For each output: ours, eager's and the exact one."""
        results = got, (eager or self.eager(values))[0], self.exact(self.case.fn, values)
        if hasattr(self.case, "score"):
            own = self.run(self.case.score, values)[0]  # which may overflow into a tie
            logits = self.exact(self.case.score, values).where(own.isfinite(), own)
            results = [ranked(result, logits) for result in results]
        return list(zip(*map(tensors, results), strict=True))


@torch.no_grad()
def runs(case, call):
    """Whether eager takes the call. This is on the CPU, where a bad index does no lasting harm."""
    try:
        Trial(case, call, "cpu").eager()
    except REFUSALS:
        return False
    return True


def is_specified(case, call):
    """Whether eager's result is defined, and float64 gives one to compare with."""
    trial = Trial(case, call, "cpu")
    with liberties.Repeats() as repeats, liberties.Unconvertible() as unconvertible:
        result = trial.eager()[0]
    if unconvertible.found and call.values != "plain":
        return False
    try:
        pairs = zip(tensors(result), tensors(trial.exact(case.fn)), strict=True)
        return not repeats.found and all(a.shape == b.shape for a, b in pairs)
    except REFUSALS:
        return False


def check_layout(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise Mismatch("dtype or shape", f"{got.dtype} {got.shape} for {want.dtype} {want.shape}")
    steps = zip(want.shape, got.stride(), want.stride(), strict=True)
    if want.numel() and any(size > 1 and a != b for size, a, b in steps):
        raise Mismatch("strides", f"{got.stride()} for {want.stride()}")


def sharing(result, pools):
    """For each output, the first of the arguments' storages or of the outputs that it lies in."""
    places = [x.untyped_storage().data_ptr() for x in (*pools, *tensors(result)) if x.numel()]
    return [places.index(place) for place in places]


def differing_bits(got, want, any_nan=False):
    """Eager's own kernels disagree on which NaN a conversion gives, hence `any_nan`."""
    raw = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.itemsize]
    differing = got.view(raw) != want.view(raw)
    return differing & ~(got.isnan() & want.isnan()) if any_nan and differing.any() else differing


def wrong_elements(got, eager, exact, dtype):
    """Where our error against float64 is not within three times eager's, plus a floor."""
    if eager.dtype not in FLOOR:
        return differing_bits(got, eager, any_nan=True)
    floor = max(FLOOR[dtype], FLOOR[eager.dtype])
    got, eager, exact = got.double(), eager.double(), exact.double()
    # Fills are compared by proportion, so that they do not set the scale for ordinary values.
    plain = eager.abs() < FILL
    unlike = ~torch.isclose(got, eager, rtol=4 * floor, equal_nan=True)
    if not plain.any():
        return unlike
    scale = max(eager[plain].abs().max().item(), 1)
    # Far from float64, eager's value is made by its rounding, as in a row that is masked
    # throughout by an added fill. That value is then the one to give.
    truth = torch.where((eager - exact).abs() < ARTEFACT * scale, exact, eager)
    allowed = 3 * (eager - truth)[plain].abs().max() + floor * scale
    return torch.where(plain, ~((got - truth).abs() <= allowed), unlike)


def _wrong_among_huge(got, eager, exact, dtype):
    """The same measure for the elements that `wrong_elements` takes for fills."""
    if eager.dtype not in FLOOR:
        return differing_bits(got, eager)
    huge = (eager.abs() >= FILL) & eager.isfinite()
    scale = eager.abs().where(huge, 1).max().double() if huge.any() else 1
    got, eager, exact = (x.where(huge, 0) / scale for x in (got, eager, exact))
    return ~huge | wrong_elements(got, eager, exact, dtype)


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


def _beyond_noise(triples, moved, which):
    """Where we are over three times further from a result than small errors move it."""
    pairs = [
        (a[0].double(), a[which].double(), b[which].double())
        for a, b in zip(triples, moved, strict=True)
    ]
    return [~((x - want).abs() <= 3 * (other - want).abs()) for x, want, other in pairs]


def _roundings(trial, triples):
    """The elements that are wrong by each measure of a rounding error."""
    dtype = trial.case.DTYPE
    yield [wrong_elements(*triple, dtype) for triple in triples]
    yield [wrong_elements(x, exact.to(x.dtype), exact, dtype) for x, _, exact in triples]
    if trial.call.values in data.HUGE:
        yield [_wrong_among_huge(*triple, dtype) for triple in triples]


def _readings(trial, got, triples):
    """Each liberty, with the elements of each output that it does not account for."""
    yield from (("rounding", wrong) for wrong in _roundings(trial, triples))
    for pointwise in (False, True):
        with sdpa_kernel(SDPBackend.MATH), liberties.Skipping(pointwise):
            skipped = trial.comparable(got)
        yield from (("skipping", wrong) for wrong in _roundings(trial, skipped))
    floats = [x for x in tensors(trial.values) if x.is_floating_point()]
    has_infinity = any(x.float().isinf().any() for x in floats)
    if has_infinity or trial.call.values != "non-finite":
        yield "infinity", [~(x.float().isinf() & eager.float().isnan()) for x, eager, _ in triples]
    overflows = [e.float().isinf() & (z.double().isfinite() | has_infinity) for _, e, z in triples]
    pairs = zip(triples, overflows, strict=True)
    yield "infinity", [~(x.float().isnan() & overflow) for (x, _, _), overflow in pairs]
    with liberties.InfiniteScores() as scores:
        trial.eager()
    if scores.found:
        yield "infinity", [~x.float().isnan() for x, _, _ in triples]
    for seed in range(8):
        moved = trial.comparable(got, liberties.nudged(trial.values, seed))
        yield "conditioning", _beyond_noise(triples, moved, 1)
        if trial.call.values in data.HUGE:
            with liberties.Jitter(trial.case.DTYPE, seed) as jitter:
                moved = trial.comparable(got)
            yield "conditioning", _beyond_noise(triples, moved, 2)
    if trial.call.values in data.HUGE:  # a score summed in two orders, by two ops, is exponentiated
        slack = math.expm1(min(2 * torch.finfo(torch.float32).eps * jitter.largest, 88))
        pairs = [(x.double(), eager.double()) for x, eager, _ in triples]
        yield "order", [~torch.isclose(x, eager, slack, 0) for x, eager in pairs]


def check(case, compiled, call, device):
    """Raises a `Mismatch`, or returns the liberties that the result needs."""
    trial, is_hostile = Trial(case, call, device), case.EDITED or call.values != "plain"
    eager, (got, pools) = trial.eager(), trial.run(compiled)
    for ours, theirs in zip(pools, eager[1], strict=True):
        if (wrong := differing_bits(ours, theirs, any_nan=is_hostile)).any():
            raise Mismatch("an argument's contents", _example(wrong, ours, theirs))
    pairs = list(zip(tensors(got), tensors(eager[0]), strict=True))
    for ours, theirs in pairs:
        check_layout(ours, theirs)
    if sharing(got, pools) != sharing(*eager):
        raise Mismatch("aliasing", f"{sharing(got, pools)} for {sharing(*eager)}")
    # What is within the floor of eager is within the whole allowance, so float64 can be spared.
    is_close = not any(wrong_elements(a, b, b, case.DTYPE).any() for a, b in pairs)
    return set() if is_close else _check_values(trial, got, eager, is_hostile)


def _check_values(trial, got, eager, is_hostile):
    case, needed = trial.case, set()
    triples = trial.comparable(got, eager=eager)
    left = [wrong_elements(*triple, case.DTYPE) for triple in triples]
    if any(x.any() for x in left) and is_hostile:
        for name, unexplained in _readings(trial, got, triples):
            needed |= {name for a, b in zip(left, unexplained, strict=True) if (a & ~b).any()}
            left = [a & b for a, b in zip(left, unexplained, strict=True)]
            if not any(x.any() for x in left):
                break
    for wrong, (ours, theirs, _) in zip(left, triples, strict=True):
        if wrong.any():
            finite = [bool(x.double()[wrong].isfinite().all()) for x in (ours, theirs)]
            kind = "values" if all(finite) else f"not finite {'in eager' if finite[0] else 'here'}"
            raise Mismatch(kind, _example(wrong, ours, theirs))
    return needed


def _example(wrong, got, want):
    first = ", for ".join(f"{x.double()[wrong][0].item():.9g}" for x in (got, want))
    return f"{wrong.sum()} of {wrong.numel()} elements, as {first}"


def summary(error):
    error = getattr(error, "inner_exception", error)
    frames = traceback.extract_tb(error.__traceback__)
    last = next((x for x in reversed(frames) if "compile_paged/" in x.filename), frames[-1])
    place = f"{Path(last.filename).name}:{last.lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:300]}"


def attempt(case, compiled, calls, device):
    """Calls that eager refuses, or whose result it leaves open, are passed over."""
    needed, compared = set(), False
    for call in calls:
        if device != "cpu" and not runs(case, call):
            continue
        try:
            needed |= check(case, compiled, call, device)
            compared = True
        except Exception as error:
            if not (runs(case, call) and is_specified(case, call)):
                continue
            if isinstance(error, Mismatch):
                return Verdict("WRONG", f"{error.args[0]} on {call.values} data: {error.args[1]}")
            return Verdict("CRASH", summary(error))
    return Verdict("ok", ", ".join(sorted(needed))) if compared else Verdict("invalid")


@torch.no_grad()
def judge(source, setting):
    # On a GPU, cuDNN's SDPA gives arbitrary values for a row with no live key.
    sdpa = contextlib.nullcontext() if setting.device == "cpu" else sdpa_kernel(SDPBackend.MATH)
    with sdpa, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "backend 'paged'.* failed")  # it survived a bug
        return _judge(load(source), setting)


def _judge(case, setting):
    calls = [data.Call(*call) for call in case.CALLS]
    route = setting.route or case.ROUTE
    shapes = {"dynamic": case.DYNAMIC, "fullgraph": True}
    if route != "recorded":
        torch.compiler.reset()
    compiled, report = ROUTES[route](case.fn, target=setting.target, **shapes)
    verdict = attempt(case, compiled, calls, setting.device)._replace(fused=bool(report.matches))
    if verdict.label != "ok" and route != "recorded":
        torch.compiler.reset()
        stock = "aot_eager" if verdict.label == "CRASH" else "eager"
        theirs = attempt(
            case, torch.compile(case.fn, backend=stock, **shapes), calls, setting.device
        )
        is_same = (
            len({(x.label, re.sub(r" at \S+:", ":", x.cause)) for x in (theirs, verdict)}) == 1
        )
        return Verdict("torch", theirs.cause) if is_same else verdict
    short = Counter(case.EXPECT) - Counter(match.kind for match in report.matches)
    if verdict.label == "ok" and short:
        reasons = "; ".join(sorted({miss.reason for miss in report.misses})) or "no reason given"
        return verdict._replace(label="UNFUSED", cause=f"{', '.join(short)}: {reasons}")
    return verdict
