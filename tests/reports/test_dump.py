"""`dump_dir`: its files, and its page as a real browser builds it."""

import ast
import importlib.util
import json
import os
import pkgutil
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from samples import Layers, attend, batch, sorted_scores, step
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import compile_paged

STAGES = ["0_dynamo.py", "1_trace.py", "2_recognise.py", "3_emit.py", "4_prune.py"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = """</pre></title></svg><script>document.title='owned'</script><img src=x> {{ 7 * 7 }}"""


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def dump(fn, args, root, target="reference"):
    compile_paged.explain(fn, options={"dump_dir": root, "target": target})(*args)
    return max(root.iterdir())


class Page(HTMLParser):
    """The elements of a page, each as (tag, attributes, text)."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes), []))
        self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        while self.open and self.open.pop()[0] != tag:
            pass

    def handle_data(self, data):
        for _, _, text in self.open:
            text.append(data)

    def texts(self, tag, *classes):
        return [
            "".join(text)
            for name, attributes, text in self.elements
            if name == tag and set(classes) <= set(attributes.get("class", "").split())
        ]


@pytest.fixture
def browse(tmp_path):
    """The DOM that Chromium builds from a page that has been moved away from its folder."""
    if not BROWSER:
        pytest.skip("needs Chromium")

    def load(folder):
        alone = shutil.copyfile(folder / "index.html", tmp_path / "alone.html")
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
        flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (
            not os.geteuid()
        )
        command = [BROWSER, *(f"--{flag}" for flag in flags.split()), alone.as_uri()]
        command.append(f"--user-data-dir={tmp_path / 'profile'}")
        return Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)

    return load


def test_stages_specs_and_kernels(tmp_path):
    folder = dump(step, batch(), tmp_path, target="cpu")
    texts = {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    assert folder.name == "000_step"
    for stage in STAGES:
        ast.parse(texts[stage])
    assert "# fused: attention" in texts["2_recognise.py"]
    assert "aten.bmm" in texts["3_emit.py"] and "aten.bmm" not in texts["4_prune.py"]
    assert "paged.attention" in texts["4_prune.py"] and "1_attention" in texts["4_prune.py"]
    assert "k = k_cache[" in texts["specs/1_attention.txt"]
    assert "#include" in texts["kernels/0_cache_write.cpp"]
    assert len(json.loads(texts["report.json"])["matches"]) == 2


def test_a_folder_is_named_for_the_function_behind_its_decorators(tmp_path):
    def setting():
        return None

    def wrapper(*args):
        return setting() or attend(*args)

    assert dump(wrapper, batch(), tmp_path).name == "000_attend"


@pytest.mark.parametrize(
    "target, builder, text_of",
    [("cpu", "toolchain.library", str), ("triton", "binaries._define", lambda source: source.text)],
)
def test_a_dumped_kernel_is_the_one_that_ran(tmp_path, monkeypatch, target, builder, text_of):
    name, built = f"compile_paged.lowering.{target}.{builder}", []
    build = pkgutil.resolve_name(name)
    monkeypatch.setattr(name, lambda x, **how: built.append(text_of(x)) or build(x, **how))
    device = "cuda" if torch.cuda.is_available() and target == "triton" else "cpu"
    args = [x.to(device) for x in batch(dim=19)]  # a size of its own, so that it is built here
    (file,) = dump(attend, args, tmp_path, target=target).glob("kernels/*")
    kernels = [text for text in built if '#include "attention.h"' not in text]
    assert kernels and all(text in file.read_text() for text in kernels)
    assert target == "cpu" or "tl.dot" in ast.unparse(ast.parse(file.read_text()))


def test_mlir_is_dumped_where_it_is_installed(tmp_path):
    pytest.importorskip("torch_mlir")
    options = {"dump_dir": tmp_path, "target": "reference"}
    torch.compile(step, backend="paged", options=options)(*batch())
    assert "torch.paged.attention" in (tmp_path / "000_step/5_mlir.mlir").read_text()


def test_a_warm_cache_and_a_recompile_each_get_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGED_DUMP_DIR", str(tmp_path))
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(attend, backend="paged", options={"target": "reference"})
        compiled(*batch())
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    compiled(*batch(torch.bfloat16))
    assert [page.parent.name for page in sorted(tmp_path.glob("*/index.html"))] == [
        f"00{i}_attend" for i in range(3)
    ]
    assert len(list(tmp_path.glob("*/kernels/*"))) == 3


def test_ranks_and_earlier_runs_are_never_overwritten(tmp_path, monkeypatch):
    (tmp_path / "rank3_001_attend").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        patch.setattr(torch.distributed, "get_rank", lambda *group: 3)
        assert dump(attend, batch(), tmp_path).name == "rank3_002_attend"
    assert not list((tmp_path / "rank3_001_attend").iterdir())


def test_a_strict_miss_is_dumped_before_it_raises(tmp_path):
    options = {"dump_dir": tmp_path, "strict": True}
    with pytest.raises(BackendCompilerFailed, match="NotFusedError"):
        torch.compile(sorted_scores, backend="paged", options=options)(*batch())
    assert "# MISS: attention" in (tmp_path / "000_sorted_scores/2_recognise.py").read_text()


def test_an_unwritable_folder_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BackendCompilerFailed, match=r"cannot write to .*file/dumps.*'dump_dir'"):
        dump(attend, batch(), tmp_path / "file" / "dumps")


def test_the_page_for_thirty_layers_is_the_size_of_that_for_two(tmp_path, browse):
    few, many = (browse(dump(Layers(n), Layers.inputs(), tmp_path / "d")) for n in (2, 30))
    assert len(many.elements) == len(few.elements)
    assert many.texts("td")[::6] == ["30", "30"]
    assert any("scores.softmax(-1) @" in line for line in many.texts("div", "line", "fused"))
    before, after = many.texts("svg")
    assert "softmax" in before and "paged.attention" not in before
    assert len(many.texts("g", "op")) == 2 and not any(
        "bmm" in box for box in many.texts("g", "op")
    )
    assert "paged.attention" in after and "bmm" not in after
    assert len(many.texts("pre", "formula")) == 2
    ids = {attributes.get("id") for _, attributes, _ in many.elements}
    links = [attributes["href"] for _, attributes, _ in many.elements if "href" in attributes]
    assert all(link[1:] in ids for link in links if link.startswith("#"))
    assert not any("src" in attributes or tag == "link" for tag, attributes, _ in many.elements)


def test_markup_in_code_and_names_stays_text(tmp_path, browse):
    file = tmp_path / "<b>bold&amp;<i>é.py"
    file.write_text(
        "from samples import masked, pages\n"
        "def fn(q, k_cache, v_cache, table, lens):\n"
        f"    scores = masked(q @ pages(k_cache, table).mT, lens).sort(-1).values  # {MARKUP}\n"
        "    return scores.softmax(-1) @ pages(v_cache, table)\n",
        encoding="utf-8",
    )
    spec = importlib.util.spec_from_file_location("marked_up", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    name = f"../../{MARKUP}"
    module.fn.__code__ = module.fn.__code__.replace(co_qualname=name)
    folder = dump(module.fn, batch(), tmp_path / "dumps")
    assert folder.parent == tmp_path / "dumps" and folder.name.replace("_", "").isalnum()
    page = browse(folder)
    assert not {"script", "img", "b", "i"} & {tag for tag, _, _ in page.elements}
    assert page.texts("h1") == [name] and page.texts("title")[0].startswith(name)
    assert (
        MARKUP in page.texts("div", "line", "missed")[0]
        and MARKUP in page.texts("pre", "remark")[0]
    )
    assert any(text.endswith(file.name) for text in page.texts("h3"))
    assert "sort" in page.texts("g", "missed")[0]
