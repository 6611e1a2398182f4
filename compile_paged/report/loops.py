"""A loop over requests that Dynamo could not trace, and the batched code that would replace it.

There is no graph of such a loop, so this reads its source, and its function's arguments.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import re
import textwrap
import tokenize
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compile_paged.report.records import place

_ATTENDS = re.compile(r"softmax|^exp2?$|attention|attend|attn|sdpa")
_TORCH_ATTENDS = {"softmax", "exp", "exp2", "scaled_dot_product_attention"}
_CACHED = re.compile(r"cache|pool|page|block|slot|table|past|kv")
_INDICES = (torch.int32, torch.int64)


class Loop:
    def __init__(self, body: ast.For | ast.While) -> None:
        self.body = body
        self.calls = {ast.unparse(call.func).rpartition(".")[2] for call in self._all(ast.Call)}
        self.attends_itself = bool(self.calls & _TORCH_ATTENDS)  # a helper is compiled apart

    @classmethod
    def around(cls, source: str) -> Loop | None:
        """The outermost loop of its function whose body has this line, if it attends to a cache."""
        function, line = _function_at(*place(source))
        loops = (x for x in ast.walk(function) if isinstance(x, ast.For | ast.While))
        found = next(
            (cls(x) for x in loops if x.body[0].lineno <= line <= (x.end_lineno or 0)), None
        )
        return found if found and found._attends_to_a_cache() else None

    def _all(self, kind: Any) -> list[Any]:
        return [node for node in ast.walk(self.body) if isinstance(node, kind)]

    def _attends_to_a_cache(self) -> bool:
        names = " ".join(map(ast.unparse, self._all(ast.Name | ast.Attribute))).lower()
        return any(map(_ATTENDS.search, self.calls)) and bool(_CACHED.search(names))

    def batched(self, variables: Mapping[str, Any]) -> str:
        """Advice in the function's own names. `variables` are its arguments, if they are known."""
        tensors = dict(self._tensors(variables))
        tables = [n for n, x in tensors.items() if x.dtype in _INDICES and x.ndim == 2]
        lists = {n: x for n, x in tensors.items() if x.dtype in _INDICES and x.ndim == 1}
        table, lens = next(iter(tables), "table"), next(self._lengths(lists), "lens")
        rows = (n for x in self._picks(table) for n in self._mentioned(x, lists))
        table += "".join(f"[{n}]" for n in list(rows)[:1])
        data = {n: x for n, x in tensors.items() if x.is_floating_point() and x.ndim > 2}
        most = max(map(len, data.values()), default=0)
        pools = [n for n, x in data.items() if len(x) == most]
        if tables and lens in lists and (call := self._call(data, pools, table, lens, lists)):
            return (
                "attend for all requests at once, with `from compile_paged import functional as "
                f"paged` and your own scale, window and cap: `paged.{call}`"
            )
        keys = next(iter(pools), "cache")
        keys += f"[{table}].flatten(1, 2)" * bool(tables or not pools)
        return (
            f"attend for all requests at once: score all `n` keys of `{keys}`, "
            f"and fill with -inf where `torch.arange(n) >= {lens}[:, None]`"
        )

    def _call(
        self,
        data: dict[str, Tensor],
        pools: list[str],
        table: str,
        lens: str,
        lists: dict[str, Tensor],
    ) -> str | None:
        """The function of `functional` that takes these tensors as they are."""
        pool = data[pools[0]] if pools else None
        queries = (n for n, x in data.items() if n not in pools and x.shape[-1] == pool.shape[-1])  # type: ignore[union-attr]
        if pool is None or not (query := next(queries, None)):
            return None
        q, keywords = data[query], []
        if len(q) != len(lists[lens]):
            if not (starts := next(_starts(lists, len(lists[lens]), len(q), lens), None)):
                return None
            keywords.append(f"query_starts={starts}")
        scales = (k.value for k in self._all(ast.keyword) if k.arg == "scale")
        scale = next((ast.unparse(x) for x in scales if isinstance(x, ast.Constant)), None)
        if len(pools) == 1 and pool.ndim == 3:
            keywords += [f"scale={scale or 'scale'}", "latent_size=latent_size"]
            return f"mla_attention({', '.join([query, pools[0], table, lens, *keywords])})"
        if len(pools) != 2 or pool.ndim > 4 or q.ndim > 4:
            return None
        keywords += [f"scale={scale}"] * bool(scale)
        if q.ndim == 4 and q.shape[2] == 1:
            query += "[:, :, 0]"
        if pool.ndim == 3:  # a table of tokens is one of pages of one token
            pools = [f"{name}[:, None]" for name in pools]
        elif self._has_heads_first(pool, q):
            pools = [f"{name}.transpose(1, 2)" for name in pools]
        cache = f"paged.KVCache({', '.join(pools)})"
        return f"paged_attention({', '.join([query, cache, table, lens, *keywords])})"

    @staticmethod
    def _has_heads_first(pool: Tensor, q: Tensor) -> bool:
        heads = q.shape[1] if q.ndim == 3 or q.shape[2] == 1 else q.shape[2]
        return heads % pool.shape[2] != 0

    def _tensors(self, variables: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        yield from ((n, x) for n, x in variables.items() if isinstance(x, Tensor))
        for node in self._all(ast.Attribute):
            if isinstance(node.value, ast.Name) and node.value.id in variables:
                x = getattr(variables[node.value.id], node.attr, None)
                if isinstance(x, Tensor) and not isinstance(variables[node.value.id], Tensor):
                    yield ast.unparse(node), x

    def _mentioned(self, node: ast.AST, among: Mapping[str, Any], depth: int = 4) -> Iterator[str]:
        """Those of `among` from which the loop computes an expression."""
        for x in ast.walk(node):
            if isinstance(x, ast.Name | ast.Attribute) and ast.unparse(x) in among:
                yield ast.unparse(x)
            elif isinstance(x, ast.Name) and depth:
                for target, value in self._bindings():
                    if target == x.id:
                        yield from self._mentioned(value, among, depth - 1)

    def _bindings(self) -> Iterator[tuple[str, ast.AST]]:
        pending = [(x.targets[0], x.value) for x in self._all(ast.Assign)]
        pending += [(x.target, x.iter) for x in self._all(ast.For)]
        for target, value in pending:
            if isinstance(target, ast.Name):
                is_count = isinstance(value, ast.Call) and ast.unparse(value.func) == "range"
                yield from [(target.id, value)] * (not is_count)
            elif isinstance(target, ast.Tuple):
                parts = value.args if isinstance(value, ast.Call) else getattr(value, "elts", [])
                pending += zip(reversed(target.elts), reversed(parts), strict=False)

    def _lengths(self, lists: Mapping[str, Tensor]) -> Iterator[str]:
        """What ends a slice that starts at zero, or else the only list of integers."""
        for cut in self._all(ast.Slice):
            if cut.upper and not cut.lower:
                yield from self._mentioned(cut.upper, lists)
        yield from lists if len(lists) == 1 else ()

    def _picks(self, table: str) -> Iterator[ast.AST]:
        """The expressions that choose a request's row of the table."""
        for x in self._all(ast.Subscript):
            if ast.unparse(x.value) == table:
                yield x.slice.elts[0] if isinstance(x.slice, ast.Tuple) else x.slice


def _function_at(file: str, line: int) -> tuple[ast.AST, int]:
    """The innermost function around a line, and the line's number in it. The file may be prose."""
    lines = linecache.getlines(file)
    for start in reversed(range(min(line, len(lines)))):
        if lines[start].lstrip().startswith("def "):
            with contextlib.suppress(SyntaxError, tokenize.TokenError):
                if start + len(block := inspect.getblock(lines[start:])) >= line:
                    return ast.parse(textwrap.dedent("".join(block))), line - start
    return ast.parse(""), line


def _starts(lists: Mapping[str, Tensor], requests: int, tokens: int, lens: str) -> Iterator[str]:
    """Where each request's queries begin, from a list of offsets or of counts."""
    for name in sorted(lists, key=lambda name: name == lens):
        values = [] if lists[name].is_meta else lists[name].tolist()
        if len(values) == requests + 1 and values[-1] == tokens:
            yield name
        elif len(values) == requests and sum(values) == tokens:
            yield f"torch.nn.functional.pad({name}.cumsum(0), (1, 0))"
