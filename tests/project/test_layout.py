"""What import-linter cannot hold: the home of torch's private names, `debug/` on demand, and FX."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TREES = {
    str(file.relative_to(ROOT)): ast.parse(file.read_text())
    for folder in ("compile_paged", "passes", "lowering")
    for file in sorted((ROOT / folder).rglob("*.py"))
}
NOT_TORCHS = "replace|asdict|fields|value_|attn_implementation"  # tuples', enums', transformers'
PRIVATE = re.compile(rf"\._(?!_|({NOT_TORCHS})$)")


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return (
        [f"{node.module}.{x.name}" for x in node.names] if isinstance(node, ast.ImportFrom) else []
    )


def private_names(tree):
    """Those that are imported from torch, or taken from an object that the file does not define."""
    nodes = list(ast.walk(tree))
    own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    own |= {
        n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"
    }
    for node in nodes:
        yield from (x for x in imported(node) if x.startswith("torch.") and PRIVATE.search(x))
        if isinstance(node, ast.Attribute) and PRIVATE.match(f".{node.attr}"):
            is_operator = ast.unparse(node.value).endswith(("aten", "prims"))
            if node.attr not in own and not is_operator:
                yield ast.unparse(node)


def test_private_names_are_found():
    code = "from torch._a import b\nimport torch.c._d\ntorch._e.f\nx._g\nself._h\naten._i\ntorch.j"
    assert set(private_names(ast.parse(code))) == {"torch._a.b", "torch.c._d", "torch._e", "x._g"}


def test_torchs_private_names_have_one_home():
    found = {file: names for file, tree in TREES.items() if (names := set(private_names(tree)))}
    assert found.pop("compile_paged/torch_compat.py")
    assert found == {"lowering/triton/disk.py": {"build._load_module_from_path"}}  # Triton's own


def test_debug_is_loaded_only_when_asked_for():
    importers = {
        file
        for file, tree in TREES.items()
        if any(x.startswith("compile_paged.debug") for node in tree.body for x in imported(node))
    }
    assert not [f for f in importers if "/debug/" not in f and "/cli/" not in f]


def test_kernels_know_no_graph():
    inner = (
        tree for file, tree in TREES.items() if file.startswith(("lowering", "compile_paged/ir"))
    )
    names = {x for tree in inner for node in ast.walk(tree) for x in imported(node)}
    assert "torch" in names and not [
        x for x in names if re.match(r"torch\.fx(?!\.experimental)", x)
    ]
