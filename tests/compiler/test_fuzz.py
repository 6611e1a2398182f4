"""A seeded slice of the fuzzer, and proof that its oracle notices faults."""

import os
from dataclasses import replace

import pytest
import torch
from fuzz import FAMILIES, Mix, campaign, compose, data, oracle
from fuzz.__main__ import main
from fuzz.writer import Writer

UNCHANGED = Mix(edited=0, near_misses=0, dynamo=0)
COUNTS = {
    "attention": 24,
    "mla": 16,
    "joint": 16,
    "predicate": 40,
    "sequence": 40,
    "rearranged": 80,
}


def assert_right(count, mix):
    programs = [compose(seed, mix) for seed in range(count)]
    verdicts = [oracle.judge(program.source, oracle.Setting()) for program in programs]
    for seed, (program, verdict) in enumerate(zip(programs, verdicts, strict=True)):
        assert verdict.label == "ok", f"{seed}: {verdict}\n{program.source}"
    assert sum(verdict.fused for verdict in verdicts) > 0.6 * count


@pytest.mark.parametrize("family", FAMILIES)
def test_unchanged_programs_fuse_and_match_eager(family):
    assert_right(COUNTS.get(family, 8), replace(UNCHANGED, families=(family,)))


@pytest.mark.parametrize("family", ["attention", "indexer", "sparse", "write", "block_copy"])
def test_each_near_miss_of_the_plainest_program_matches_eager(family):
    def written(site=None):
        fixed = {"family": family, "route": "recorded", "dtype": "float32"}
        w = Writer(lambda options: options[0], fixed | {"large": False, "dynamic": False}, site)
        FAMILIES[family](w)
        return w

    sources = [written(site).program().source for site in written().sites]
    verdicts = {source: oracle.judge(source, oracle.Setting()) for source in sources}
    for source, verdict in verdicts.items():
        assert verdict.label in ("ok", "invalid"), f"{verdict}\n{source}"
    assert sum(verdict.label == "ok" for verdict in verdicts.values()) > 0.7 * len(verdicts)


def test_edited_programs_match_eager():
    assert_right(100, Mix(edited=1, dynamo=0))


def test_later_calls_through_dynamo_match_eager():
    assert_right(4, Mix(("sequence", "write"), edited=0, near_misses=0, dynamo=1))


def test_a_campaign_resumes_and_outlives_a_dead_process(tmp_path, monkeypatch, capsys):
    fatal = compose(1, UNCHANGED).source
    monkeypatch.setattr(
        campaign, "judge", lambda x, _: os._exit(7) if x == fatal else oracle.Verdict("ok")
    )
    command = f"--edited 0 --near-misses 0 --dynamo 0 --jobs 2 --save {tmp_path} --count".split()
    assert main([*command, "3"]) == 1
    assert (tmp_path / "1.py").read_text() == fatal
    monkeypatch.setattr(campaign, "judge", lambda *_: oracle.Verdict("invalid"))
    assert main([*command, "7"]) == 1
    assert "1 CRASH, 4 invalid, 2 ok" in capsys.readouterr().out


@pytest.mark.parametrize("views", data.VIEWS)
def test_views_hold_the_values_that_were_drawn(views):
    values = [torch.randn(4, 3, 2).mT, torch.arange(5), 7, torch.randn(()), torch.randn(6, 2)[:, 1]]
    placed, _ = data.place(values, data.Call(views=views), "cpu")
    torch.testing.assert_close(placed, values, rtol=0, atol=0)


def test_the_oracle_tells_most_edited_programs_from_their_originals():
    """With every liberty granted. Some edits change nothing, such as a cast that loses no bits."""
    noticed = 0
    for seed in range(40):
        program = compose(seed, Mix(edited=1, dynamo=0))
        edited = oracle.load(program.source)
        original = oracle.load(replace(program, function=program.original).source)
        try:
            oracle.check(edited, original.fn, data.Call(), "cpu")
        except oracle.Mismatch:
            noticed += 1
        except ValueError:  # the edit returns one more value
            noticed += 1
    assert noticed > 24


@pytest.mark.parametrize(
    ("ours", "eager"), [(1e-3, 0), (torch.nan, 0), (torch.inf, 0), (torch.inf, torch.nan)]
)
def test_the_oracle_notices_one_wrong_element(ours, eager):
    exact = torch.linspace(-2, 2, 99, dtype=torch.float64)
    exact[7] += eager
    got = torch.linspace(-2, 2, 99).index_add(0, torch.tensor([7]), torch.tensor([ours]))
    wrong = oracle.wrong_elements(got, exact.float(), exact, torch.float32)
    assert wrong.nonzero().tolist() == [[7]]
