"""Makes a printed function read as if it were written: the printer gives every value a line."""

from __future__ import annotations

import ast
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

_TEMPORARY = re.compile(r"x\d+")
_SCALAR = re.compile(r"tl\.full\(\[\], (-?[\d.e+-]+), tl\.(int32|float32)\)")
_LANES = re.compile(r"tl\.arange\(0, \d+\)(\[[:, None]+\])?")
_LONGEST = 84  # characters of a line into which values are folded
# Some releases of Python cannot parse in two threads at once. Triton's passes and ptxas overlap.
PARSER = threading.Lock()


def tidy(text: str, names: Mapping[str, str]) -> str:
    """`names` are stems for some of the temporaries `x0`, `x1`, ..., each assigned once."""
    with PARSER:
        tree = ast.parse(text)
        _write_out_constants(tree)
    uses = Counter(name.id for name in _reads(tree))
    blocks = [b for node in ast.walk(tree) for b in _blocks(node)]
    for block in reversed(blocks):
        _drop_unused(block, uses)
    for block in blocks:
        _fold(block, uses, names)
    _rename(tree, names)
    return ast.unparse(tree)


def _reads(tree: ast.AST) -> Iterator[ast.Name]:
    return (n for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    found = (getattr(node, field, None) for field in ("body", "orelse"))
    return [block for block in found if isinstance(block, list) and block]


def _temporary(line: ast.AST) -> tuple[str, ast.expr] | None:
    match line:
        case ast.Assign([ast.Name(name)], value) if _TEMPORARY.fullmatch(name):
            return name, value
    return None


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.get(node.id, node) if isinstance(node.ctx, ast.Load) else node


def _write_out_constants(tree: ast.AST) -> None:
    """A literal has no type of its own, so it stands only beside a tensor."""
    lanes: dict[str, ast.expr] = {}
    numbers: dict[str, ast.expr] = {}
    integers = set()
    for name, value in filter(None, map(_temporary, ast.walk(tree))):
        text = ast.unparse(value)
        if _LANES.fullmatch(text):
            lanes[name] = value
        elif scalar := _SCALAR.fullmatch(text):
            numbers[name] = ast.parse(scalar[1], mode="eval").body
            integers |= {name} if scalar[2] == "int32" else set()

    def beside(pair: list[ast.expr], floats: bool = True) -> list[ast.expr]:
        known = [x.id for x in pair if isinstance(x, ast.Name) and x.id in numbers]
        if len(known) != 1 or not all(any(_reads(x)) for x in pair):
            return pair
        if not floats and known[0] not in integers:  # a call would take a tiny one for a double
            return pair
        return [numbers.get(x.id, x) if isinstance(x, ast.Name) else x for x in pair]

    for node in list(ast.walk(tree)):
        match node:
            case ast.BinOp():
                node.left, node.right = beside([node.left, node.right])
            case ast.Compare():
                node.left, *node.comparators = beside([node.left, *node.comparators])
            case ast.Call(ast.Attribute(attr="minimum" | "maximum" | "where")):
                node.args[-2:] = beside(node.args[-2:], floats=False)
    _Substitute(lanes).visit(tree)


def _drop_unused(block: list[ast.stmt], uses: Counter[str]) -> None:
    for line in reversed(list(block)):
        if (found := _temporary(line)) and not uses[found[0]] and len(block) > 1:
            uses.subtract(name.id for name in _reads(found[1]))
            block.remove(line)


def _fold(block: list[ast.stmt], uses: Counter[str], names: Mapping[str, str]) -> None:
    """Moves a nameless value that is used once into its use, past other temporaries only."""
    waiting: dict[str, ast.Assign] = {}
    for line in list(block):
        if not _blocks(line):
            for name in [n.id for n in _reads(line) if n.id in waiting]:
                value = waiting[name].value
                if len(ast.unparse(line)) + len(ast.unparse(value)) <= _LONGEST:
                    _Substitute({name: value}).visit(line)
                    block.remove(waiting.pop(name))
        if not (found := _temporary(line)):
            waiting.clear()
        elif uses[found[0]] == 1 and names.get(found[0], "?").endswith("?"):
            assert isinstance(line, ast.Assign)
            waiting[found[0]] = line


def _rename(tree: ast.AST, names: Mapping[str, str]) -> None:
    found = [n for n in ast.walk(tree) if isinstance(n, ast.Name)]
    taken = {n.id for n in found if not _TEMPORARY.fullmatch(n.id)}
    taken |= {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
    given = {}
    for old in sorted({n.id for n in found} - taken, key=lambda name: int(name[1:])):
        stem = names.get(old, "t").rstrip("?")
        numbered = (f"{stem}_{n}" for n in itertools.count(1))
        options = itertools.chain([stem] * (old in names), numbered)
        given[old] = next(name for name in options if name not in taken)
        taken.add(given[old])
    for node in found:
        node.id = given.get(node.id, node.id)
