"""A corpus case's inputs at a server's batch and context.

What a case looks up by `[size]` is what varies in service, so that grows. Its other numbers are
heads, widths and capacities, and trials find the fewest that must grow for it to run again.
"""

from __future__ import annotations

import ast
import copy
import math
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# The new tokens of a step, which attention would square if they grew with its context.
QUERIES = {"chunk", "draft", "queries", "new", "extents", "starts", "parents", "recent", "last"}
NO_CAPACITIES = {0, 1, 2, 4, 8, 16, 32}  # the usual heads and pages
MOST_CAPACITIES = 3
UNROLLED = 4  # the factor for a context that Python loops over, as a compiler builds every turn
MOST_ELEMENTS = 1 << 23  # in a tensor, for each unit of the factor for context


class Scale(NamedTuple):
    requests: int
    context: int


Capacities = dict[float, bool]  # the numbers that grow, and whether all requests share each


def _times(size: Any, factor: int) -> Any:
    return size * factor if isinstance(size, int) else type(size)(_times(n, factor) for n in size)


def _grown(row: Any, names: list[str], scale: Scale, attends: bool) -> Any:
    sizes = dict(zip(names, row if len(names) > 1 else [row], strict=True))
    for name, size in sizes.items():
        if name == "batch":
            sizes[name] = size * scale.requests
        elif not (attends and (name in QUERIES or size == 1)):
            sizes[name] = _times(size, scale.context)
        by_request = isinstance(size, list) and "starts" not in sizes  # offsets do not repeat
        if by_request or (len(sizes) == 1 and not attends):
            sizes[name] *= scale.requests
    return tuple(sizes.values()) if len(names) > 1 else sizes[names[0]]


def _is_table(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "size"


def _numbers(node: ast.AST) -> Iterator[Any]:
    """Those that make the inputs, outside the table of sizes."""
    computes = isinstance(node, ast.FunctionDef) and node.name not in ("inputs", "__init__")
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield node
    elif not computes and not _is_table(node):
        for child in ast.iter_child_nodes(node):
            yield from _numbers(child)


class Trial(TorchFunctionMode):
    """Counts torch's calls, and the elements of the largest result."""

    def __init__(self, limit: int) -> None:
        self.limit, self.calls, self.largest = limit, 0, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randn and math.prod(tree_leaves(args)) > self.limit:
            raise MemoryError
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.calls, self.largest = self.calls + 1, max([self.largest, *sizes])
        if self.largest > self.limit:
            raise MemoryError
        return result


class Case:
    def __init__(self, path: Path, attends: bool) -> None:
        self.path, self.attends, self.tree = path, attends, ast.parse(path.read_text())

    def load(self, scale: Scale, capacities: Capacities) -> dict[str, Any]:
        tree = copy.deepcopy(self.tree)
        for number in _numbers(tree):
            if (shared := capacities.get(number.value)) is not None:
                number.value *= scale.context * (scale.requests if shared else 1)
        for line in (node for node in ast.walk(tree) if isinstance(node, ast.Assign)):
            names = [n.id for n in ast.walk(line.targets[0]) if isinstance(n, ast.Name)]
            for table in filter(_is_table, ast.walk(line.value)):
                columns = names if table is line.value else names[:1]
                rows = eval(ast.unparse(table.value))
                rows = [_grown(row, columns, scale, self.attends) for row in rows]
                table.value = ast.parse(repr(rows), mode="eval").body
        namespace: dict[str, Any] = {"__name__": f"case_{self.path.stem}"}
        exec(compile(ast.unparse(tree), self.path, "exec"), namespace)
        return namespace

    def _try(self, requests: int, context: int, capacities: Capacities) -> Trial | None:
        """On the CPU, where a bad index ends nothing."""
        module = self.load(Scale(requests, context), capacities)
        torch.manual_seed(0)
        try:
            with Trial(MOST_ELEMENTS * context) as trial:
                module["fn"](*module["inputs"](2, torch.device("cpu"), torch.float32))
        except (RuntimeError, IndexError, ValueError, AssertionError, MemoryError):
            return None
        return trial

    def _guesses(self) -> Iterator[Capacities]:
        whole = {n.value for n in _numbers(self.tree) if n.value % 1 == 0} - NO_CAPACITIES
        numbers = sorted(whole, key=lambda n: (n % 64 == 0, -n))  # 64 is more often a width
        for count in range(MOST_CAPACITIES + 1):
            for chosen in combinations(numbers, count):
                for shared in product((False, True), repeat=count):
                    yield dict(zip(chosen, shared, strict=True))

    def fit(self, wanted: Scale) -> tuple[Scale, Capacities] | None:
        """As near to `wanted` as the case allows. Small trials come first, as they fail sooner."""
        if not (given := self._try(1, 1, {})):
            return None
        for requests, guess in product((wanted.requests, 1), self._guesses()):
            longer = self._try(1, 3, guess)
            if not longer or longer.largest < 1.5 * given.largest:
                continue
            if (more := self._try(requests, 3, guess)) and self._try(requests, 12, guess):
                context = UNROLLED if longer.calls > given.calls else wanted.context
                return Scale(1 if more.calls > longer.calls else requests, context), guess
        return None
