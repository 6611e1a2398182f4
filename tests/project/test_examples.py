"""The examples and the model benchmark run, fuse every layer, and agree with their references."""

import ast
import importlib
import json
import logging
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import compile_paged  # noqa: F401  (registers the backend when it is not installed)

ROOT = Path(__file__).parents[2]
SMALL = ["--random-weights", "--layers=2", "--tokens=6", "--context=128"]


@pytest.fixture
def script(monkeypatch):
    """Import a script from its folder, as running it would."""

    def load(path):
        monkeypatch.syspath_prepend(ROOT / Path(path).parent)
        return importlib.import_module(Path(path).stem)

    logger = logging.getLogger("compile_paged")
    level = logger.level
    torch.compiler.reset()
    yield load
    logger.setLevel(level)


def fused(text):
    """The counts in the backend's summaries, by kind."""
    counts = Counter()
    for count, kind in re.findall(r"(\d+) (\w+) \((?:cpu|cuda|triton)\)", text):
        counts[kind] += int(count)
    return counts


def test_generate_imports_nothing_from_the_package():
    nodes = ast.walk(ast.parse((ROOT / "examples/generate.py").read_text()))
    imports = [ast.unparse(x) for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)]
    assert "import torch" in imports and "compile_paged" not in str(imports)


def test_generate_gives_the_tokens_of_transformers(script, capsys):
    flags = ["--check", "--compile-prefill", "--backends", "eager", "paged"]
    assert script("examples/generate.py").main([*SMALL, *flags]) == 0
    printed = capsys.readouterr().out
    assert "paged: tokens equal" in printed
    assert fused(printed) == {"attention": 4, "cache_write": 4}  # two layers, prefill and decode


def test_generate_refuses_a_context_that_is_too_short(script):
    with pytest.raises(SystemExit, match="--context is 32"):
        script("examples/generate.py").main([*SMALL, "--context=32"])


def test_transformers_generate(script, capsys, no_inductor):
    assert script("examples/transformers_generate.py").main(SMALL) == 0
    assert fused(capsys.readouterr().out)["attention"] == 4  # two layers, prompt and decode


def test_serve(script, capsys, no_inductor):
    flags = ["--random-weights", "--layers=1", "--tokens=3", "--requests=6"]
    assert script("examples/serve.py").main(flags) == 0
    assert fused(capsys.readouterr().out).keys() == {"attention", "cache_write"}


def test_deepseek_sparse(script, caplog):
    flags = ["--prompts", "70", "5", "33", "--tokens=3", "--top-k=24"]
    assert script("examples/deepseek_sparse.py").main(flags) == 0
    counts = fused(caplog.text)
    assert (counts["indexer"], counts["attention"]) == (1, 1) and counts["cache_write"]


def test_model_benchmark(script, tmp_path):
    flags = ["ragged", "--tiny", "--entrants=paged", f"--json={tmp_path / 'model.json'}"]
    assert script("benchmarks/model.py").main(flags) == 0
    result = json.loads((tmp_path / "model.json").read_text())["rows"]["ragged"]["paged"]
    assert [fused(line) for line in result["graphs"]] == [{"attention": 1, "cache_write": 1}]
