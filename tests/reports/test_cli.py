"""The command line, and PyTorch's logging conventions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from compile_paged import cli, lowering, ops
from compile_paged.cli import selfcheck

TESTS = Path(__file__).parents[1]
SCRIPT = """
import sys, torch, samples
from neighbour import GREETING
print(GREETING, __name__, sys.argv[1:])
options = {"target": "reference", "verify": True}
torch.compile(samples.attend, backend="paged", options=options)(*samples.batch())
torch.compile(lambda x: x.item(), backend="eager")(torch.ones(1))
sys.exit(3)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour.py").write_text("GREETING = 'hello'")
    (tmp_path / "serve.py").write_text(SCRIPT)
    return tmp_path / "serve.py"


def python(*args, **variables):
    path = os.pathsep.join(map(str, (TESTS.parent, TESTS)))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_explain_runs_a_script_as_python_would(script, tmp_path):
    flags = ["--json", tmp_path / "report.json", "--dump-dir", tmp_path / "dumps"]
    done = python("-m", "compile_paged", "explain", *flags, script, "--json", "-h", "a b")
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("hello __main__ ['--json', '-h', 'a b']")
    assert "MHA 4/4, head 32, page 16" in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["graphs"], report["graph_breaks"]) == (1, [])  # the other backend's is not ours
    assert (tmp_path / "dumps/000_attend/index.html").is_file()


def test_a_script_that_fails_or_compiles_nothing_still_gets_a_report(script, capsys):
    script.write_text("raise KeyError('oops')")
    with pytest.raises(KeyError, match="oops"):
        cli.main(["explain", str(script)])
    assert 'nothing that was compiled with backend="paged"' in capsys.readouterr().out


@pytest.mark.parametrize(
    "args, words",
    [
        ("{folder}/absent.py", "no such file"),
        ("--dump-dir {script}/dumps {script}", "cannot write to"),
        ("--json {folder}/absent/report.json {script}", "absent/report.json"),
    ],
)
def test_bad_paths_are_refused_before_the_script_runs(script, capsys, args, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(
            ["explain", *(a.format(folder=script.parent, script=script) for a in args.split())]
        )
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


def test_doctor_lists_versions_and_every_target(capsys, monkeypatch):
    monkeypatch.setattr(lowering.target("cpu"), "unavailable", lambda device: "no compiler")
    assert cli.main(["doctor"]) == 0
    printed = capsys.readouterr().out
    answers = [line.split(maxsplit=1) for line in printed.splitlines() if line.startswith("  ")]
    on_cpu = dict(answers[: len(lowering.NAMES)])
    assert tuple(on_cpu) == lowering.NAMES and torch.__version__.partition("+")[0] in printed
    assert (on_cpu["cpu"], on_cpu["reference"]) == ("no: no compiler", "yes")
    assert "auto is reference" in printed


def checked(capsys, target):
    status = cli.main(["doctor", "--check", target])
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    return status, [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_self_check_runs_every_op(capsys):
    status, rows = checked(capsys, "reference")
    assert [row[:3] for row in rows] == [
        [op.replace("_", " "), "reference", "ok"] for op in selfcheck.OPS
    ]
    assert status == 0


def test_the_self_check_reports_each_failure_and_goes_on(capsys, monkeypatch):
    def build(step, device, workspace):
        def kernel(buffers, sizes):
            if len(built) == 3:
                raise RuntimeError("no such kernel")
            buffers[-1].fill_(float("nan") if len(built) == 2 else 1)

        built.append(step)
        return kernel

    built = []
    monkeypatch.setattr(selfcheck, "OPS", ("decode", "prefill", "mla", "copy"))
    monkeypatch.setattr(lowering.target("reference"), "build", build)
    monkeypatch.setattr(ops, "_kernel", ops._kernel.__wrapped__)
    monkeypatch.setattr(ops, "_kernels", ops._kernels.__wrapped__)
    status, rows = checked(capsys, "reference")
    assert status == 1 and [row[2] for row in rows] == ["FAILED"] * 4
    assert float(rows[0][3]) > 0.5 and rows[1][3] == "nan"
    assert "no such kernel" in rows[2][5] and "differ from eager's" in rows[3][5]


def test_the_self_check_refuses_a_target_that_cannot_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--check", "aiter"])
    assert "AITER does not import" in capsys.readouterr().err


@pytest.mark.parametrize("imports", ["torch, compile_paged", "compile_paged, torch"])
def test_torch_logs_and_torch_trace(script, tmp_path, imports):
    script.write_text(f"import {imports}\n{SCRIPT}")
    done = python(script, TORCH_LOGS="+compile_paged", TORCH_TRACE=str(tmp_path / "trace"))
    assert done.returncode == 3, done.stderr
    assert done.stderr.count("MHA 4/4") == 1 and "m = max(s for n)" in done.stderr
    (trace,) = (tmp_path / "trace").iterdir()
    for name in ("report", "1_trace", "4_prune", "specs_0_attention", "kernels_0_attention"):
        assert f'{{"artifact": {{"name": "compile_paged_{name}"' in trace.read_text()
