"""Exported modules, executed by IREE and compared with eager."""

import copy
import importlib.util
import re
import sys
from pathlib import Path

import iree_run
import pytest
import torch
import vendor_cases as cases
from torch.utils._pytree import tree_leaves

from compile_paged import explain, export_mlir

needs_torch_mlir = pytest.mark.skipif(
    not importlib.util.find_spec("torch_mlir"), reason="needs torch-mlir"
)
needs_iree = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch_mlir", "iree"))),
    reason="needs torch-mlir, iree-base-compiler and iree-base-runtime",
)
BATCH = {0: "batch"}
ATTENTION = {0: BATCH, 3: BATCH | {1: "width"}, 4: BATCH}
STEP = ATTENTION | {5: BATCH, 6: BATCH, 7: BATCH}


def execute(module, output_type, *calls):
    input_type = "tm_tensor" if output_type == "linalg-on-tensors" else "torch"
    results = iree_run.execute(module, input_type, [[x.numpy() for x in args] for args in calls])
    return [list(map(torch.from_numpy, arrays)) for arrays in results]


def assert_like_eager(fn, module, output_type, *calls):
    updated = list(module.operation.attributes["paged.updates"])
    for args, got in zip(calls, execute(module, output_type, *calls), strict=True):
        want = [*tree_leaves(fn(*args)), *(args[i] for i in updated)]
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, equal_nan=True)


@needs_iree
@pytest.mark.parametrize("output_type", ["torch-expanded", "linalg-on-tensors"])
def test_write_then_attend_at_other_sizes(output_type):
    example = cases.step_inputs([5, 30, 17])
    before = copy.deepcopy(example)
    module = export_mlir(cases.step, *example, output_type=output_type, dynamic=STEP)
    torch.testing.assert_close(example, before)
    assert "torch.paged" not in str(module)
    assert list(module.operation.attributes["paged.updates"]) == [1, 2]
    wider, single = cases.step_inputs([90, 1, 7, 16, 33], 7), cases.step_inputs([9], 1)
    wider[-1][1] = -1
    assert_like_eager(cases.step, module, output_type, wider, single)


@needs_iree
def test_an_update_in_place_that_changes_the_strides_when_made_functional():
    fn, args = cases.restrided_queries()
    module = export_mlir(fn, *args, output_type="linalg-on-tensors")
    assert_like_eager(fn, module, "linalg-on-tensors", args)


@needs_iree
def test_attention_with_a_dynamic_number_of_tokens():
    dynamic = ATTENTION | {i: BATCH | {1: "tokens"} for i in (0, 4)}
    example = cases.attention_inputs([25, 30], tokens=3)
    module = export_mlir(cases.attend, *example, output_type="linalg-on-tensors", dynamic=dynamic)
    other = cases.attention_inputs([70, 2, 19], width=5, tokens=6)
    assert_like_eager(cases.attend, module, "linalg-on-tensors", other)


def indexer(q, cache, weights, table, lengths):
    k = cache[table].flatten(1, 2)
    logits = (torch.einsum("bhd,bnd->bhn", q, k).relu() * weights[..., None]).sum(1)
    is_dead = torch.arange(k.shape[1]) >= lengths[:, None]
    best, columns = logits.masked_fill(is_dead, -torch.inf).topk(8)
    return best, torch.where(best > -torch.inf, columns, -1)


def indexer_inputs(lengths, width):
    table, batch = cases.attention_inputs(lengths, width)[3], len(lengths)
    q, weights = torch.randn(batch, 16, 32), torch.randn(batch, 16)
    return q, torch.randn(60, 16, 32), weights, table, torch.tensor(lengths)


@needs_iree
def test_indexer():
    example, dynamic = indexer_inputs([20, 30], 3), ATTENTION | {2: BATCH}
    assert "torch.paged.indexer" in str(export_mlir(indexer, *example, dynamic=dynamic))
    module = export_mlir(indexer, *example, output_type="torch-expanded", dynamic=dynamic)
    assert_like_eager(indexer, module, "torch-expanded", indexer_inputs([70, 3, 41], 5))


@needs_torch_mlir
def test_fused_ops_stay_whole_and_the_write_feeds_the_read():
    text = str(export_mlir(cases.step, *cases.step_inputs([5, 30, 17]), dynamic=STEP))
    assert re.findall(r'torch\.operator "torch\.(paged\.\w+)"', text) == [
        "paged.stored",
        "paged.attention",
    ]
    assert "vtensor<[?,?],si32>" in text and "softmax" not in text


@needs_torch_mlir
def test_the_graph_with_whole_ops_gives_eagers_results(monkeypatch):
    """No compiler knows these ops, so the graph that would be imported is run instead."""
    from torch_mlir import fx

    graphs, real = [], fx.stateless_fx_import
    monkeypatch.setattr(
        fx, "stateless_fx_import", lambda g, **k: (graphs.append(g), real(g, **k))[1]
    )
    export_mlir(cases.step, *cases.step_inputs([5, 30, 17]), dynamic=STEP)
    args = cases.step_inputs([70, 2], 5)
    before = copy.deepcopy(args)
    got = graphs[0](*args)
    torch.testing.assert_close(args, before)
    torch.testing.assert_close(got, (cases.step(*args), args[1], args[2]))


@needs_iree
def test_a_modules_own_cache_becomes_an_argument_and_its_weights_constants():
    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(4, 8)
            self.register_buffer("cache", torch.randn(2, 10, 8))

        def forward(self, x, slots):
            self.cache[1, slots] = self.project(x)

    writer, args = Writer(), (torch.randn(3, 4), torch.tensor([7, 0, -2]))
    module = export_mlir(writer, *args, output_type="torch-expanded")
    bad = (args[0], torch.tensor([7, 10, 1]), writer.cache)
    (got,), (untouched,) = execute(module, "torch-expanded", (*args, writer.cache), bad)
    torch.testing.assert_close(untouched, writer.cache, rtol=0, atol=0)
    with torch.no_grad():
        writer(*args)
    torch.testing.assert_close(got, writer.cache)


@needs_torch_mlir
def test_a_size_that_the_function_fixes_or_tests_is_reported():
    x = torch.ones(3, 2)
    with pytest.raises(ValueError, match="fixes batch to 3"):
        export_mlir(torch.add, x, x, dynamic={0: BATCH})
    with pytest.warns(UserWarning, match="valid only where batch <= 8"):
        export_mlir(lambda x: -x if x.shape[0] > 8 else x + 1, x, dynamic={0: BATCH})


@needs_torch_mlir
def test_the_manuals_example(capsys):
    page = (Path(__file__).parents[2] / "docs/mlir.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {})
    assert re.findall(r'"torch\.paged\.(\w+)"', capsys.readouterr().out) == ["stored", "attention"]


@needs_torch_mlir
def test_dumps_include_the_mlir(tmp_path):
    options = {"target": "reference", "dump_dir": tmp_path}
    explain(cases.step, dynamic=True, options=options)(*cases.step_inputs([5, 30, 17]))
    (dumped,) = tmp_path.rglob("*.mlir")
    assert '"torch.paged.attention"' in dumped.read_text()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"output_type": "linalg"}, "choose from"),
        ({"dynamic": True}, "must be like"),
        ({"dynamic": {2: BATCH}}, "names tensor 2"),
        ({"dynamic": {0: {2: "batch"}}}, "at least 2"),
        ({"dynamic": {0: BATCH | {1: "batch"}}}, "both 3 and 2"),
        ({"options": {"verify": True}}, "no option 'verify'"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export_mlir(torch.sin, torch.ones(3, 2, 1), **settings)


def test_without_torch_mlir(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_mlir", None)
    with pytest.raises(ImportError, match="pip install torch-mlir"):
        export_mlir(torch.sin, torch.ones(3))
