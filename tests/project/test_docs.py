"""The manual's code runs and prints what it shows, and its links lead somewhere.

A page's Python blocks run in order, in one namespace. A comment just above a block marks it:
`<!-- not run: why -->` for Python that is only parsed, and `<!-- output -->` for the text that the
last block printed.
"""

import dataclasses
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

import compile_paged
from compile_paged.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>.*) -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M
)
EXTRAS = {"mlir.md": "torch_mlir"}  # pages whose code needs an optional package
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def words(output):
    return re.sub(r"\S+\.(py|md):[\d,-]+", "here", output).split()


@every_page
@torch.enable_grad()  # puts the mode back, should the page set it
def test_code(page, tmp_path, monkeypatch, capsys):
    if page.name in EXTRAS:
        pytest.importorskip(EXTRAS[page.name])
    text, module, printed = page.read_text(), types.ModuleType("manual"), ""
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for block in BLOCK.finditer(text):
        if block["mark"] == "output":
            assert words(printed) == words(block["code"]), printed
        elif block["language"] == "python":
            padding = "\n" * text.count(
                "\n", 0, block.start("code")
            )  # so that lines are the page's
            code = compile(padding + block["code"], page, "exec")
            if not (block["mark"] or "").startswith("not run: "):
                exec(code, vars(module))
                printed = capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@every_page
def test_links_and_paths(page):
    text = page.read_text()
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", text))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for path in re.findall(r"(?<![\w/])(?:examples|benchmarks|tests)/[\w/]+\.py", text):
        assert (ROOT / path).exists()


def test_the_api_page_lists_every_public_name_option_and_field():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    records = Options, *(getattr(compile_paged, name) for name in compile_paged.__all__)
    fields = {f.name for x in records if dataclasses.is_dataclass(x) for f in dataclasses.fields(x)}
    assert {*compile_paged.__all__, *fields} - listed == {"inductor"}


def test_the_debugging_example(capsys):
    runpy.run_path(ROOT / "examples/debug_a_miss.py")["main"]([])
    before, after = capsys.readouterr().out.split("After:")
    assert "fused nothing; 1 miss" in before and "`sort`" in before
    assert "fused 1 attention" in after and "GQA 32/8, head 128, page 16" in after
