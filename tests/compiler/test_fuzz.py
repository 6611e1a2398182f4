"""A seeded slice of the fuzzer, and proof that its oracle notices faults."""

import os
import random

import pytest
import torch
from fuzz import compose, oracle, programs
from hypothesis import HealthCheck, Phase, assume, given, seed, settings


def sliced(count):
    """Shrinking compiles at every step, so it is asked for by FUZZ_SHRINK=1."""
    phases = [Phase.generate, *[Phase.shrink] * ("FUZZ_SHRINK" in os.environ)]
    quiet = list(HealthCheck)
    return settings(
        max_examples=count, deadline=None, database=None, phases=phases, suppress_health_check=quiet
    )


def judged(program):
    verdict = oracle.judge(program.source, oracle.Setting())
    assume(verdict.label not in ("invalid", "torch"))
    return verdict


@seed(0)
@sliced(16)
@given(programs(mutant=False))
def test_programs_fuse_and_match_eager(program):
    verdict = judged(program)
    if program.choices.get("index heads") == 1:  # torch leaves no sum over one head to be found
        assert verdict.label in ("ok", "UNFUSED"), verdict.cause
    else:
        assert verdict == oracle.Verdict("ok", fused=True)


@seed(0)
@sliced(16)
@given(programs(mutant=True))
def test_near_misses_match_eager(program):
    verdict = judged(program)
    assert verdict.label == "ok", verdict.cause


def test_every_program_runs_and_passes_against_itself():
    for number in range(200):
        case = oracle.load(compose(random.Random(number).choice, mutant=False).source)
        oracle.check(case, case.fn, number % 2, "cpu")


def test_the_oracle_tells_most_near_misses_from_their_originals():
    """Some mutations change nothing, such as flipping an axis of one element."""
    noticed = compared = 0
    for number in range(200):
        original, mutant = (
            oracle.load(compose(random.Random(number).choice, mutant).source)
            for mutant in (False, True)
        )
        try:
            oracle.check(original, mutant.fn, 0, "cpu")
        except oracle.Mismatch:
            noticed += 1
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue  # the mutant does not run, or has other arguments or outputs
        compared += 1
    assert noticed > 0.6 * compared > 90


@pytest.mark.parametrize("fault", [1e-3, torch.nan, torch.inf])
def test_the_oracle_notices_one_wrong_element(fault):
    exact = torch.linspace(-2, 2, 99, dtype=torch.float64)
    got = exact.float().index_add(0, torch.tensor([7]), torch.tensor([fault]))
    with pytest.raises(oracle.Mismatch):
        oracle.check_values(got, exact.float(), exact, torch.float32)
