"""`explain`, `assert_fuses` and `strict`."""

import copy
import json
import threading

import pytest
import torch
from harness import kinds
from samples import DIM, Layers, attend, batch, marked_line, masked, pages, sorted_scores, step
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.testing import CompileCounter

import compile_paged
from compile_paged import assert_fuses, compiler, lowering
from compile_paged.report.records import byte_size

REFERENCE = {"target": "reference"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def explain(fn, **settings):
    return compile_paged.explain(fn, options=REFERENCE, **settings)


def test_a_match_has_its_lines_words_and_savings():
    (match,) = explain(attend)(*batch()).matches
    assert (match.kind, match.target, match.source) == (
        "attention",
        "reference",
        marked_line(attend),
    )
    assert match.description == "MHA 4/4, head 32, page 16; reads keys [0, lens)"
    assert match.source in match.lines and len(match.lines) >= 4
    gathered = 2 * 3 * 80 * 4 * DIM * 4
    assert gathered < match.bytes_avoided < 2.1 * gathered  # each gather is copied once more
    assert not match.declined and not match.unbounded


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_layers_fold_in_the_table_but_not_in_json(dynamic):
    report = explain(Layers(3), dynamic=dynamic)(*Layers.inputs())
    rows = [line.split()[:2] for line in str(report).splitlines() if "samples.py" in line]
    assert rows == [["3", "cache_write"], ["3", "attention"]]
    data = json.loads(report.to_json())
    assert [m["kind"] for m in data["matches"]] == ["cache_write", "attention"] * 3
    assert data["matches"][1]["source"] == marked_line(attend)
    assert (data["misses"], data["graph_breaks"], data["graphs"]) == ([], [], 1)


def test_equal_misses_fold_and_show_the_code():
    def twice(q, *rest):
        return sorted_scores(sorted_scores(q, *rest), *rest)

    text = str(explain(twice)(*batch()))
    assert text.count("scores.sort(-1).values") == 1 and "(2 times)" in text
    assert "why: " in text and "try: " in text and "2 misses" in text


def test_a_target_that_declines_is_listed(monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "declines", lambda *_: "it is too wide")
    report = compile_paged.explain(attend)(*batch())
    (match,) = report.matches
    assert (match.target, match.declined) == ("reference", {"cpu": "it is too wide"})
    assert "cpu declined" in str(report) and "it is too wide" in str(report)


def test_a_target_that_cannot_run_is_listed(monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "unavailable", lambda _: "no compiler")
    with pytest.warns(UserWarning, match="no compiler"):
        (match,) = compile_paged.explain(attend)(*batch()).matches
    assert (match.target, match.declined) == ("reference", {"cpu": "no compiler"})


def test_a_kernel_that_fails_is_reported_on_the_target_that_ran(monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "build", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="turns to target 'reference'"):
        report = compile_paged.explain(attend)(*batch(dim=13))  # no other test's size
    (match,) = report.matches
    assert match.target == "reference" and "ZeroDivisionError" in match.declined["cpu"]


@pytest.mark.parametrize("width, words", [(5, "whole width"), (20, "scanned")])
def test_a_mask_with_no_bound_is_listed(width, words):
    def opaque(q, k_cache, v_cache, table, dead):
        scores = (q @ pages(k_cache, table).mT).masked_fill(dead, -torch.inf)
        return scores.softmax(-1) @ pages(v_cache, table)

    dead = torch.rand(3, 1, 1, 16 * width) < 0.5
    report = explain(opaque)(*batch()[:3], torch.randint(20, (3, width)), dead)
    assert words in report.matches[0].unbounded and "gave no bound" in str(report)


def by_item(q, k_cache, v_cache, table, lens):
    results = []
    for i in range(len(q)):
        n = lens[i].item()  # here
        k, v = (pages(c, table[i : i + 1])[:, :, :n] for c in (k_cache, v_cache))
        results.append((q[i : i + 1] @ k.mT).softmax(-1) @ v)
    return torch.cat(results)


def by_tolist(q, k_cache, v_cache, table, lens):
    results = []
    for i, n in enumerate(lens.tolist()):  # here
        k, v = (pages(c, table[i : i + 1])[:, :, :n] for c in (k_cache, v_cache))
        results.append((q[i : i + 1] @ k.mT).softmax(-1) @ v)
    return torch.cat(results)


@pytest.mark.parametrize("loop", [by_item, by_tolist])
def test_a_hidden_loop_gets_its_line_and_remedies_that_work(loop):
    def model(q, *rest):
        return loop(q * 2, *rest) + 1

    torch.compile(model, backend="eager")(*batch())  # leaves Dynamo's verdicts on the code
    for _ in range(2):
        (stop,) = explain(model)(*batch()).graph_breaks
        assert stop.source == marked_line(loop) and ".item()" in stop.reason
        assert stop.skips_function == (loop is by_item)
    assert "fullgraph=True" in stop.advice and "capture_scalar_outputs" in stop.advice
    whole = explain(model, fullgraph=True)(*batch())
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        flagged = explain(model)(*batch())
    for report in (whole, flagged):
        assert kinds(report) == ["attention"] * 3 and not report.graph_breaks


def test_other_graph_breaks_are_listed_with_the_graphs_around_them():
    def branching(q, k_cache, v_cache, table, lens):
        if lens.max() > 0:  # here
            q = q * 2
        return attend(q, k_cache, v_cache, table, lens)

    report = explain(branching)(*batch())
    (stop,) = report.graph_breaks
    assert stop.source == marked_line(branching) and "torch.where" in stop.advice
    assert kinds(report) == ["attention"] and report.graphs == 2


def test_gradients_are_named():
    with torch.enable_grad():
        q, *rest = batch()
        report = explain(attend)(q.requires_grad_() * 2, *rest)
    assert not report.matches and "needs gradients" in str(report) and "no_grad" in str(report)


def test_arguments_modules_and_closures_are_left_as_they_were():
    args, model = batch(), Layers(1)
    before = copy.deepcopy((args, model.state_dict()))
    assert "cache_write" in kinds(explain(step)(*args))
    assert "cache_write" in kinds(explain(lambda: step(*args))())
    for form in (model, model.forward, torch.compile(model, backend="eager")):
        assert "cache_write" in kinds(explain(form)(*Layers.inputs()))
    torch.testing.assert_close((args, model.state_dict()), before, rtol=0, atol=0)


def test_the_callers_compiled_code_is_left_as_it_was():
    def inner(x):
        torch._dynamo.graph_break()
        return x.sin()

    def outer(x):
        return inner(x + 1) * 2

    counter = CompileCounter()
    compiled = torch.compile(outer, backend=counter)
    compiled(torch.ones(4))
    graphs = counter.frame_count
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in (5, 6, 7):
            assert explain(compiled)(torch.ones(size)).graphs == graphs
        compiled(torch.ones(4))
        assert counter.frame_count == graphs
        compiled(torch.ones(4, 2))
        assert counter.frame_count == 2 * graphs


def test_sizes_seen_by_explain_do_not_make_the_caller_dynamic():
    def double(x):
        return x * 2

    counter = CompileCounter()
    explain(double)(torch.ones(3))
    for size in (4, 5):
        torch.compile(double, backend=counter)(torch.ones(size))
    assert counter.frame_count == 2


def test_what_cannot_be_explained_is_a_clear_error():
    with pytest.raises(TypeError, match="function or a module, not int"):
        explain(3)
    with pytest.raises(TypeError, match="closes over what cannot be copied"):
        explain(lambda x, lock: x)(torch.ones(1), threading.Lock())


@pytest.mark.parametrize(
    "options, words",
    [
        ({"strcit": True}, "the nearest is 'strict'"),
        ({"max_autotun": True}, "the nearest is 'max_autotune'"),
        ({"target": "tpu"}, "unknown target 'tpu'; choose from auto, "),
        ({"verify": "yes"}, "'verify' must be True or False"),
        ({"dump_dir": True}, "'dump_dir' must be a path"),
        ({"workspace_mib": 0}, "'workspace_mib' must be a positive integer"),
        (["strict"], "options must be a dict"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        compile_paged.explain(attend, options=options)


def test_assert_fuses():
    def half_hidden(*args):
        return attend(*args), by_item(*args)

    report = assert_fuses(step, options=REFERENCE, attention=1, cache_write=1, indexer=0)(*batch())
    assert len(report.matches) == 2
    for fn, counts, fault in [
        (step, {"attention": 2}, "expected 2 attention, found 1"),
        (sorted_scores, {}, r"(?s)missed.*`sort`"),
        (lambda q, *_: q + 1, {}, "nothing was fused"),
        (half_hidden, {}, "runs eagerly"),
    ]:
        with pytest.raises(AssertionError, match=fault):
            assert_fuses(fn, options=REFERENCE, **counts)(*batch())
    with pytest.raises(ValueError, match="unknown kind 'atention'"):
        assert_fuses(step, atention=1)


def test_strict_raises_before_anything_is_written():
    def writes_then_misses(q, k_cache, *rest):
        k_cache[rest[1][:, 0], 0] = q[:, :, 0]
        return sorted_scores(q, k_cache, *rest)

    args = batch()
    before = args[1].clone()
    with pytest.raises(BackendCompilerFailed) as caught:
        torch.compile(writes_then_misses, backend="paged", options={"strict": True})(*args)
    error = caught.value.inner_exception
    assert isinstance(error, compile_paged.NotFusedError) and "`sort`" in str(error)
    assert marked_line(sorted_scores).rpartition("/")[2] in str(error)
    assert torch.equal(args[1], before)


def test_strict_passes_fused_and_ordinary_code():
    def with_a_classifier(*args):
        return attend(*args).softmax(-1).topk(2)

    options = REFERENCE | {"strict": True}
    assert kinds(compile_paged.explain(with_a_classifier, options=options)(*batch())) == [
        "attention"
    ]


def test_a_bug_of_ours_is_a_warning_and_a_miss_unless_strict(monkeypatch):
    monkeypatch.setattr(compiler.pipeline, "plan", lambda graph: 1 / 0)
    with pytest.warns(UserWarning, match="leaves this graph unfused"):
        (miss,) = explain(attend)(*batch()).misses
    assert miss.kind == "graph" and "ZeroDivisionError" in miss.reason
    with pytest.raises(BackendCompilerFailed, match="ZeroDivisionError"):
        compile_paged.explain(attend, options={"strict": True})(*batch())


def test_a_scale_that_changes_is_reported_once():
    def scaled(q, k_cache, v_cache, table, lens, scale):
        scores = masked(q @ pages(k_cache, table).mT * scale, lens)
        return scores.softmax(-1) @ pages(v_cache, table)

    compiled = torch.compile(scaled, backend="paged", dynamic=True, options=REFERENCE)
    with compile_paged.explaining.collecting() as report:
        compiled(*batch(), 0.3)
    assert kinds(report) == ["attention"] and report.graphs == 1


def test_byte_sizes():
    sizes = [None, 0, 999, 1000, 1536, 5 << 20, 1023 << 20, 3 << 40]
    texts = ["?", "0 B", "999 B", "0.977 KiB", "1.5 KiB", "5 MiB", "0.999 GiB", "3072 GiB"]
    assert list(map(byte_size, sizes)) == texts
