"""Code that Dynamo leaves to run eagerly: whether it uses a cache, and its batched form.

There is no graph of it, so this reads its source, and its function's arguments.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import math
import re
import textwrap
import tokenize
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compile_paged.report.reads import is_cache_name
from compile_paged.report.records import place

_COMPREHENSIONS = ast.ListComp, ast.GeneratorExp
_WHOLE_ATTENTIONS = {"scaled_dot_product_attention", "flex_attention"}
_PRODUCTS = {"matmul", "mm", "bmm", "baddbmm", "einsum", "mv", "sum"}
_HELPER = re.compile(r"attention|attend|attn|sdpa")
_INDEX_NAME = re.compile(r"table|slot|len|block|page|ind|pos|item|tolist")
_HALF = re.compile(r"\[((?::, )*)[01]\]")
_INDICES = (torch.int32, torch.int64)


class Eager:
    def __init__(self, body: ast.AST, loop: ast.AST | None, variables: Mapping[str, Any]) -> None:
        self.body, self.loop = body, loop
        self.values = dict(self._values(variables))
        self.tensors = {n: x for n, x in self.values.items() if isinstance(x, Tensor)}
        self.data = {n: x for n, x in self.tensors.items() if _holds_rows(x)}
        self.bindings = list(self._bindings())
        self._halves()
        calls = [ast.unparse(call.func).rpartition(".")[2] for call in self._all(ast.Call)]
        products = len(self._all(ast.MatMult)) + sum(call in _PRODUCTS for call in calls)
        is_spelled_out = products > 1 and not {"softmax", "exp", "exp2"}.isdisjoint(calls)
        self.attends = is_spelled_out or not _WHOLE_ATTENTIONS.isdisjoint(calls)
        self.ranks = products > 0 and "topk" in calls
        self.calls_helper = any(map(_HELPER.search, calls))
        self.lookups = list(filter(self._is_lookup, self._all(ast.Subscript)))

    @classmethod
    def around(cls, source: str, is_skipped: bool, variables: Mapping[str, Any]) -> Eager | None:
        """What a break at this line costs. In a loop's body, that is the whole function."""
        function, line = _function_at(*place(source))
        for x in ast.walk(function):
            if isinstance(x, ast.For | ast.While) and x.body[0].lineno <= line <= _end(x):
                return cls(function, x, variables)
            if isinstance(x, _COMPREHENSIONS) and x.elt.lineno <= line <= _end(x.elt):
                return cls(x, x, variables)
        return cls(function, None, variables) if is_skipped else None

    def kind(self) -> str:
        """That of the miss, or "" if it is ordinary code. A helper is compiled on its own."""
        reads = [x for x in self.lookups if isinstance(x.ctx, ast.Load)]
        is_cached = reads or any(map(self._is_named, self._names(self.body)))
        if (self.attends and is_cached) or (self.calls_helper and reads):
            return "attention"
        if reads and self.ranks:
            return "indexer"
        written = {ast.dump(_root(x)) for x in self.lookups if x not in reads}
        if written & {ast.dump(_root(x)) for x in reads}:
            return "block_copy"
        return "cache_write" if written else "cache_gather" * bool(reads)

    def _all(self, kind: Any, inside: ast.AST | None = None) -> list[Any]:
        return [node for node in ast.walk(inside or self.body) if isinstance(node, kind)]

    def _names(self, node: ast.AST) -> list[str]:
        return list(map(ast.unparse, self._all(ast.Name | ast.Attribute, node)))

    def _is_named(self, name: str) -> bool:
        """Whether it is called a cache, and may hold rows for all that is known of it."""
        may_be = name in self.data or isinstance(self.values.get(name, []), list | tuple)
        return may_be and is_cache_name(name.rpartition(".")[2])

    def _is_lookup(self, x: ast.Subscript) -> bool:
        """Whether it indexes a cache by a table, a slot or a length."""
        indices, bases = self._sources(x.slice), self._sources(_root(x), through=False)
        known = [self.tensors[n].dtype in _INDICES for n in indices if n in self.tensors]
        if not (any(known) or any(map(_INDEX_NAME.search, indices))):
            return False
        if any(map(self._is_named, bases)):
            return True
        same = (y for y in self._all(ast.Subscript) if ast.dump(y.slice) == ast.dump(x.slice))
        is_shared = len({ast.dump(_root(y)) for y in same} - {ast.dump(_root(x))}) > 1  # q, k, v
        first = x.slice.elts[0] if isinstance(x.slice, ast.Tuple) else x.slice
        is_listed = not (self.tensors.keys() - self.data).isdisjoint(self._sources(first))
        least = 3 if self.attends or self.ranks else 4 if is_listed else math.inf
        most = max((t.numel() for t in self.data.values()), default=0)
        sizes = (self.data[n] for n in bases if n in self.data)
        return not is_shared and any(t.ndim >= least and t.numel() == most for t in sizes)

    def batched(self) -> str:
        """For a loop over requests, advice in the function's own names."""
        loops = self._all(ast.For | ast.comprehension, self.loop) if self.loop else []
        own = {name for loop in loops for name in self._names(loop.target)}
        own |= set(self._names(self.loop.test)) if isinstance(self.loop, ast.While) else set()
        inside = self._all(ast.Subscript, self.loop) if own else []
        each = [x for x in self.lookups if x in inside and own & {*self._sources(x.slice)}]
        if not each:
            return ""
        kind = self.kind()
        cache = ast.unparse(
            _root(min(each, key=lambda x: isinstance(x.ctx, ast.Load) == (kind == "cache_write")))
        )
        if kind == "block_copy":
            return f"copy all blocks at once, with index tensors: `{cache}[new] = {cache}[old]`"
        if kind == "cache_write":
            return (
                f"write all tokens at once: `{cache}[slots // page, slots % page] = new`, or with "
                "`compile_paged.functional.write_kv_cache`, which skips negative slots"
            )
        tensors, data = self.tensors, self.data
        tables = [n for n, x in tensors.items() if x.dtype in _INDICES and x.ndim == 2]
        lists = {n: x for n, x in tensors.items() if x.dtype in _INDICES and x.ndim == 1}
        table, lens = next(iter(tables), "table"), next(self._lengths(lists), "lens")
        rows = (n for x in self._picks(table) for n in self._sources(x) if n in lists)
        table += "".join(f"[{n}]" for n in list(rows)[:1])
        most = max(map(len, data.values()), default=0)
        pools = [n for n, x in data.items() if len(x) == most]
        pools.sort(key=lambda name: name.rpartition(".")[2].lower().startswith("v"))
        fits = tables and lens in lists and kind != "indexer"
        if fits and (call := self._call(data, pools, table, lens, lists)):
            return (
                "attend for all requests at once, with `from compile_paged import functional as "
                f"paged` and your own scale, window and cap: `paged.{call}`"
            )
        keys = cache + f"[{table}].flatten(1, 2)" * bool(tables or not tensors)
        return (
            f"take all requests at once: score all `n` keys of `{keys}`, "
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

    def _values(self, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The arguments and their attributes, but for those that the function assigns anew."""
        assigned = {x.id for x in self._all(ast.Name) if isinstance(x.ctx, ast.Store)}
        for name, x in variables.items():
            if isinstance(x, Tensor) or name not in assigned:
                yield name, x
        for node in self._all(ast.Attribute):
            owner = variables.get(ast.unparse(node.value))
            if not isinstance(owner, Tensor | None) and hasattr(owner, node.attr):
                yield ast.unparse(node), getattr(owner, node.attr)

    def _sources(self, node: ast.AST, through: bool = True) -> list[str]:
        """The names from which an expression is computed, the nearest first.

        Unless `through`, only those that it is another name for, or a part of.
        """
        found = self._names(node)
        for name in found:
            for value in (value for target, value in self.bindings if target == name):
                parts = [value] if through else map(_root, getattr(value, "elts", [value]))
                plain = (x for x in parts if through or isinstance(x, ast.Name | ast.Attribute))
                found += {n: 0 for x in plain for n in self._names(x) if n not in found}
        return found

    def _bindings(self) -> Iterator[tuple[str, ast.AST]]:
        pending = [(x.targets[0], x.value) for x in self._all(ast.Assign)]
        pending += [(x.target, x.iter) for x in self._all(ast.For | ast.comprehension)]
        for target, value in pending:
            if isinstance(target, ast.Name):
                is_count = isinstance(value, ast.Call) and ast.unparse(value.func) == "range"
                yield from [(target.id, value)] * (not is_count)
            elif isinstance(target, ast.Tuple):
                parts = getattr(value, "elts", [value] * len(target.elts))
                if isinstance(value, ast.Call) and ast.unparse(value.func) in ("zip", "enumerate"):
                    parts = value.args
                pending += zip(reversed(target.elts), reversed(parts), strict=False)

    def _halves(self) -> None:
        """After `keys = cache[0]` and its like, know the halves in the place of the whole."""
        whole = dict(self.data)
        for name, value in sorted(self.bindings, key=lambda pair: ast.unparse(pair[1])):
            parent = ast.unparse(value.value) if isinstance(value, ast.Subscript) else ""
            if parent in whole and (
                cut := _HALF.fullmatch(ast.unparse(value).removeprefix(parent))
            ):
                self.data.pop(parent, None)
                self.data[name] = whole[parent].select(cut[1].count(":"), 0)

    def _lengths(self, lists: Mapping[str, Tensor]) -> Iterator[str]:
        """What ends a slice that starts at zero, or else the only list of integers."""
        for cut in self._all(ast.Slice):
            if cut.upper and not cut.lower:
                yield from (n for n in self._sources(cut.upper) if n in lists)
        yield from lists if len(lists) == 1 else ()

    def _picks(self, table: str) -> Iterator[ast.AST]:
        """The expressions that choose a request's row of the table."""
        for x in self._all(ast.Subscript):
            if ast.unparse(x.value) == table:
                yield x.slice.elts[0] if isinstance(x.slice, ast.Tuple) else x.slice


def _holds_rows(x: Tensor) -> bool:
    is_data = x.is_floating_point() or x.dtype in (torch.int8, torch.uint8)
    return is_data and x.ndim > 2 and not isinstance(x, torch.nn.Parameter)


def _root(x: ast.AST) -> ast.AST:
    """What a chain of subscripts and methods starts from."""
    while isinstance(x, ast.Subscript) or isinstance(getattr(x, "func", None), ast.Attribute):
        x = x.value if isinstance(x, ast.Subscript) else x.func.value  # type: ignore[attr-defined]
    return x


def _end(x: ast.stmt | ast.expr) -> int:
    return x.end_lineno or x.lineno


def function_of(source: str) -> tuple[str, int]:
    """The file, and the line before the function around a line of it."""
    file, line = place(source)
    return file, line - _function_at(file, line)[1]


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
