"""A fusion in the field's words, read off its addresses. Only reports depend on these guesses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import ONE, TRUE, ZERO, Expr, depends, find, formula, slot, walk
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import without_overflow
from compile_paged.ir.spec import Attention, Expand, Indexer, Scatter, Step, Store, Tiled
from compile_paged.passes import nodes
from compile_paged.passes.fusion import Scene, Scratch
from compile_paged.passes.memory import Ref
from compile_paged.report.names import Names, extents, is_view
from compile_paged.report.records import plural
from compile_paged.torch_compat import hint

_MOST_NAMES, _MOST_TERMS = 4, 8
_LINEAR = {"cast", "add", "sub", "mul", "neg", "abs", "where"}
_NO_LIMIT = 2**30


class Words:
    def __init__(self, scene: Scene, names: Names) -> None:
        self.scene, self.sizes, self.names = scene, scene.sizes, names

    def describe(self, steps: list[Step], batched: bool) -> str:
        """`steps` are the writes of one launch, or a single step of another kind."""
        step = steps[0]
        if isinstance(step, Scatter):
            return self._scatter(steps)
        if isinstance(step, Expand):
            return self._expand(step)
        assert isinstance(step, Attention | Indexer)  # a `Matmul` never stands for an op
        facts = self._attention(step) if isinstance(step, Attention) else self._indexer(step)
        reads = "a loop's requests share one launch" if batched else self._reads(step)
        return f"{', '.join(facts)}; {reads}"

    def unbounded(self, step: Step) -> str:
        if not isinstance(step, Tiled) or _is_index_list(step) or _is_block_list(step):
            return ""
        if _is_scanned(step):
            return "the mask is scanned on each call for its first and last live key"
        if step.hi is not step.key.extent or step.lo is not ZERO:
            return ""
        if step.key in step.live.free:
            return "the mask is tested across the whole width of the table or cache"
        score = step.score if isinstance(step, Attention) else getattr(step, "logit", ZERO)
        choices = (e for e in _floats(score) if e.op == Op.WHERE)
        if any(step.key in e.args[0].free and any(map(_is_fill, e.args[1:])) for e in choices):
            return "no key can be skipped, since the fill is not known to be -1e4 or less"
        return ""

    def _number(self, e: Expr) -> str:
        return f"{self.sizes.traced(e):.0f}".replace("nan", "?")

    def _count(self, axes: Iterable[Expr]) -> int:
        count = math.prod(self.sizes.traced(v.extent) for v in axes)
        return 0 if math.isnan(count) else int(count)

    def _attention(self, step: Attention) -> Iterator[str]:
        kv_heads, group = self._heads(step)
        widths, rows = [self._number(d.axis.extent) for d in step.dots], self._count(step.rows)
        heads = kv_heads * self._count(group or ())
        shared = f"{plural(kv_heads, 'KV head')} for {kv_heads * rows} rows of heads and queries"
        if step.value is not None and step.value is step.dots[0].k:
            who = shared if group is None else plural(heads, "head")
            yield f"MLA {who}, latent {'+'.join(widths)}"
        else:
            style = "MHA" if heads == kv_heads else "MQA" if kv_heads == 1 else "GQA"
            data = _data(step.dots[0].k, step.dots[0].axis)
            is_merged = heads == 1 and data and len(_shape(data)) < 4  # with requests
            yield shared if group is None else style if is_merged else f"{style} {heads}/{kv_heads}"
            value = [self._number(step.feature.extent)] if step.feature else widths
            yield f"head {'+'.join(widths)}" + (f" (values {value[0]})" if value != widths else "")
        yield from self._keys(step, step.score)
        if step.runs:
            yield "packed batch"
        elif group is not None and (queries := self._count({*step.rows} - {*group})) > 1:
            yield f"{queries} queries a request"
        if self._is_causal(step, step.hi):
            yield "causal"
        yield from _modifiers(step)

    def _indexer(self, step: Indexer) -> Iterator[str]:
        if step.rank is None and find(Op.EXP, step.term):
            yield f"each key's probabilities, pooled over {plural(self._count([step.head]), 'row')}"
            return
        pooling = " pooled by their maximum" * (step.pool == "max")
        yield plural(self._count([step.head]), "head") + pooling
        yield f"head {'+'.join(self._number(d.axis.extent) for d in step.dots)}"
        yield from self._keys(step, step.term, step.logit)
        yield f"top-{self._number(step.rank.extent)}" if step.rank else "logits only"

    def _dimensions(self, load: Expr, axis: Expr) -> list[int]:
        """The dimensions of the loaded tensor along which `axis` moves, the outermost first."""
        ref, stride = load.args[0].attr, algebra.coefficient(load.args[1], axis)[0]
        if not isinstance(ref, Ref) or stride is ZERO or not stride.static:
            return []
        example = nodes.value(ref.base)
        step = self.sizes.traced(stride) * load.dtype.itemsize / example.element_size()
        reach = step * self.sizes.traced(axis.extent)
        layout = enumerate(zip(_shape(load), map(hint, example.stride()), strict=True))
        return [i for i, (n, s) in layout if n and n > 1 and s and step < n * s and s < reach]

    def _heads(self, step: Attention) -> tuple[int, list[Expr] | None]:
        """How many KV heads there are, and which rows are their query heads, if that can be told.

        A spec has only rows, so this asks the mask and the layout of the queries.
        """
        dot = step.dots[0]
        q, k = (_data(x, dot.axis) for x in (dot.q, dot.k))
        masked = step.lo.free | step.hi.free | step.live.free
        tables = (x for e in find(Op.INDEX, dot.k) for x in find(Op.LOAD, e))
        per_request = masked.union(*(x.free for x in tables))
        unlisted = [v for v in step.batch if v not in per_request]
        kv_heads, own = self._kv_heads(step, k, unlisted)
        rows = [v for v in step.rows if not (step.runs and v is step.runs.token)]
        unmasked = [v for v in rows if v not in masked]
        if not q:
            return kv_heads, unmasked
        places = {v: self._dimensions(q, v) for v in (*own, *rows, dot.axis)}
        if any(places[v][1:] for v in rows):  # heads and queries have become one axis
            return kv_heads, None
        beside = {d for v in (*own, dot.axis) for d in places[v][-1:]}
        group = [v for v in rows if beside.intersection(places[v])]
        has_own_axis = _shape(q)[4:] or kv_heads == 1 or len(unmasked) < len(step.rows)
        if group or not has_own_axis:
            return kv_heads, group
        are_queries = kv_heads > 1 or not rows or self._is_causal(step, step.hi)
        return kv_heads, unmasked if len(unmasked) == 1 or (not unmasked and are_queries) else None

    def _kv_heads(
        self, step: Tiled, k: Expr | None, unlisted: list[Expr]
    ) -> tuple[int, list[Expr]]:
        """Requests and heads may have become one axis, so ask the cache's shape.

        Of its dimensions that the batch moves along, heads are the innermost. The first of all is
        the requests', unless a table picks those.
        """
        moves = {v: self._dimensions(k, v) for v in step.batch} if k else {}
        if not k or not (spanned := [d for dimensions in moves.values() for d in dimensions]):
            return self._count(unlisted), unlisted
        inner = max(spanned)
        own = [v for v in step.batch if inner in moves[v]]
        is_listed = any(find(Op.LOAD, e) for e in find(Op.INDEX, k))
        if not inner and not (is_listed and (own != list(step.batch) or own == unlisted)):
            return 1, []
        return min(self._count(own), _shape(k)[inner] or 1), own

    def _unclamped(self, e: Expr, step: Tiled) -> Expr:
        """Without what merely keeps it, or a part of it, between zero and the number of keys."""
        keys, e = self.sizes.traced(step.key.extent), without_overflow(e)

        def is_loose(x: Expr, is_part: bool) -> bool:
            if x.op not in (Op.MIN, Op.MAX) or x.args[0].static == x.args[1].static:
                return False
            limit = self.sizes.traced(x.args[x.args[1].static])
            if is_part:
                return abs(limit) >= _NO_LIMIT
            return not limit < keys if x.op == Op.MIN else limit <= 0

        while parts := [x for x in walk(e) if is_loose(x, x is not e)]:
            e = scalar.substitute(e, {parts[0]: parts[0].args[parts[0].args[0].static]})
        return e

    def _is_causal(self, step: Tiled, hi: Expr) -> bool:
        """Whether the last key that a query sees is itself, taken as the last of its request."""
        if (hi := self._unclamped(hi, step)).op == Op.MIN:
            return any(self._is_causal(step, x) for x in hi.args)
        if hi.op == Op.WHERE:  # one arm may be for padding
            return all(self._is_causal(step, x) for x in hi.args[1:] if x is not ZERO)
        moving = [v for v in step.rows if v in _without_loads(hi).free]
        loads = dict.fromkeys(find(Op.LOAD, hi), ZERO)
        rest = scalar.substitute(hi, loads | dict.fromkeys(moving, ZERO))
        if not rest.static or not depends(hi, step.rows):
            return False
        if not moving:  # each query's position is loaded
            return self.sizes.traced(rest) == 1 and hi.op not in (Op.MAX, Op.LOAD)
        if len(moving) > 1 or algebra.coefficient(_without_loads(hi), moving[0])[0] is not ONE:
            return False
        end = 0 if loads else self.sizes.traced(step.key.extent)
        ends = 1, end - self.sizes.traced(moving[0].extent) + 1
        return self.sizes.traced(rest) in ends or math.isnan(self.sizes.traced(rest))

    def _keys(self, step: Tiled, *scores: Expr) -> Iterator[str]:
        dot = step.dots[0]
        lookups = [e for e in find(Op.INDEX, dot.k) if step.key in e.free and find(Op.LOAD, e)]
        pages = [e.args[1] for e in find(Op.DIV, *lookups) if step.key in e.free]
        if _is_index_list(step):
            yield f"sparse over {self._number(step.key.extent)} listed keys"
        if pages:
            yield f"page {self._number(pages[0])}"
        elif _is_block_list(step):
            yield f"flat block list, page {self._number(step.key.extent)}"
        elif lookups and not _is_index_list(step):
            yield "token table"
        elif not lookups:
            picks = find(Op.INDEX, dot.k)
            if not any(step.key in e.free for e in picks) and not find(Op.DIV, dot.k):
                yield "one page or cache row a request" if picks else "dense cache"
        window = algebra.sub(self._unclamped(step.hi, step), self._unclamped(step.lo, step))
        if step.lo is not ZERO and window.static and not _is_scanned(step):
            is_last = not depends(step.hi, step.rows) or self._is_causal(step, step.hi)
            yield f"{'window' if is_last else 'band of'} {self._number(window)}"
        words = (x for x in find(Op.LOAD, dot.k) if x.is_int and {step.key, dot.axis} <= x.free)
        if packed := next((x for x in words if _is_unpacked(x, dot.k)), None):
            yield f"packed in {_format(packed.dtype)}"
        elif (data := _data(dot.k, dot.axis)) and data.dtype.itemsize == 1:
            products = [e for e in _floats(dot.k, *scores) if e.op in (Op.MUL, Op.TRUEDIV)]
            factors = [x for e in products if not depends(e, _rows(step)) for x in e.args]
            scales = [x for x in find(Op.LOAD, *factors) if x is not data and _is_scale(x)]
            yield _format(data.dtype) + _granularity(scales, step, dot.axis)

    def _reads(self, step: Tiled) -> str:
        if _is_scanned(step):
            return "reads keys from the mask's first live one to its last"
        if step.lo is ZERO and step.hi is step.key.extent:
            return "reads all keys" if step.live is TRUE else "reads the keys that the mask keeps"
        keys = "keys" if step.live is TRUE else "the keys that the mask keeps,"
        lo, hi = (self._unclamped(e, step) for e in (step.lo, step.hi))
        if _is_short_sum(lo) and _is_short_sum(hi):
            return f"reads {keys} [{self._bound(lo, step)}, {self._bound(hi, step)})"
        is_causal = self._is_causal(step, step.hi)
        end = "each query's own position" if is_causal else self._bound(hi, step)
        if end == self._bound(lo, step):
            return f"reads {keys} {end.replace('a bound', 'between bounds')}"
        start = "" if lo is ZERO else f"from {self._bound(lo, step)} "
        return f"reads {keys} {start}up to {end}"

    def _bound(self, e: Expr, step: Tiled) -> str:
        """Loads by name alone, and rows as the query's position `i`."""

        def name(x: Expr) -> str | None:
            if x.op == Op.LOAD:
                return self.names(x.args[0].attr)
            if x.op == Op.VAR:
                return "i" if x in step.rows else "b"
            if x.op != Op.SIZE:
                return None
            symbol = x.attr[0]
            is_read = self.sizes.hint(symbol) is None and symbol in self.sizes.definition
            return self.names(self.sizes.definition[symbol]) if is_read else self._number(x)

        if _is_short_sum(e):
            return formula(e, name)
        sources = list(dict.fromkeys(filter(None, map(name, find(Op.LOAD, e)))))
        sources += ["the query's position"] * depends(_without_loads(e), step.rows)
        return f"a bound set by {' and '.join(sources) or 'the sizes'}"

    def _scatter(self, steps: list[Step]) -> str:
        nests = [nest for step in steps if isinstance(step, Scatter) for nest in step.nests]
        stores = [store for nest in nests for store in nest.stores]
        targets = list(dict.fromkeys(self.names(store.buffer.attr) for store in stores))
        more = len(targets) - _MOST_NAMES
        facts = [f"into {', '.join(targets[:_MOST_NAMES])}" + (f" and {more} more" * (more > 0))]
        values = [store.value for store in stores]
        if narrow := [e.dtype for e in find(Op.CAST, *values) if _quantises(e)]:
            scale = " with scales of its own" if find(Op.REDUCE, *values) else ""
            facts.append(f"quantises to {_format(narrow[0])}{scale}")
        elif any(_dequantises(store) for store in stores):
            facts.append("dequantises")
        if any(nest.valid is not TRUE for nest in nests):
            facts.append("skips masked rows")
        if any(nest.reads_first for nest in nests):
            facts.append("reads before it writes")
        count = len(steps)
        return ", ".join(facts) + (f"; {count} writes share one launch" if count > 1 else "")

    def _expand(self, step: Expand) -> str:
        shapes = (
            "x".join(self._number(c.extent) for c in product.store.columns)
            for product in step.products
        )
        facts = [f"latent {self._number(step.axis.extent)} to {' and '.join(shapes)}"]
        if (data := _data(step.row, step.axis)) and data.dtype.itemsize == 1:
            facts.append(f"{_format(data.dtype)} rows")
        return ", ".join(facts + ["copies the unprojected part"] * bool(step.copies))


def _shape(load: Expr) -> list[int | None]:
    ref = load.args[0].attr
    return extents(ref.base) if isinstance(ref, Ref) else []


def _floats(*roots: Expr) -> list[Expr]:
    """The arithmetic on values, as opposed to that on addresses."""
    return [e for e in walk(*roots) if e.is_float]


def _data(operand: Expr, axis: Expr) -> Expr | None:
    """The load that gives an operand its elements, as opposed to its scales."""
    loads = [x for x in find(Op.LOAD, operand) if x.is_float or x.dtype.itemsize == 1]
    along = [x for x in loads if algebra.coefficient(x.args[1], axis)[0] is not ZERO]
    return next(iter(along or loads), None)


def _rows(step: Tiled) -> list[Expr]:
    return [*step.rows, *([step.head] if isinstance(step, Indexer) else [])]


def _is_fill(e: Expr) -> bool:
    return e.attr < 0 if e.op == Op.CONST else not e.free


def _is_scale(load: Expr) -> bool:
    return load.is_float or load.dtype == torch.uint8


def _format(dtype: torch.dtype) -> str:
    return "FP8" if dtype.is_floating_point else str(dtype).removeprefix("torch.")


def _granularity(scales: list[Expr], step: Tiled, axis: Expr) -> str:
    if per_key := [x for x in scales if step.key in x.free]:
        if depends(per_key[0], [axis]):
            return " per group"
        own = algebra.terms(algebra.partition(per_key[0].args[1], [step.key])[0])
        by_page = all(f.op == Op.INDEX and find(Op.DIV, f) for m in own for f in m if not f.static)
        return " per page" if by_page else " per token"
    return "" if not scales else " per head" if scales[0].free else " per tensor"


def _quantises(cast: Expr) -> bool:
    return cast.dtype.itemsize == 1 and cast.args[0].is_float and cast.dtype != torch.bool


def _dequantises(store: Store) -> bool:
    loads = find(Op.LOAD, store.value)
    return store.dtype.itemsize > 1 and any(x.dtype.itemsize == 1 and x.is_float for x in loads)


def _is_unpacked(load: Expr, operand: Expr) -> bool:
    """Whether bits are cut out of it."""
    cuts = (e for e in walk(operand) if e.op in (Op.SHR, Op.DIV, Op.MOD, Op.BITAND))
    return any(load in walk(_without_loads(e, but=load)) for e in cuts)


def _is_short_sum(e: Expr) -> bool:
    """Whether it reads better as a formula than in words."""
    plain = _without_loads(e)
    is_sum = not any(find(op, plain) for op in ("where", "min", "max", "div", "mod"))
    return is_sum and len(list(walk(plain))) <= _MOST_TERMS and len(find(Op.SLOT, plain)) < 2


def _is_scanned(step: Tiled) -> bool:
    return any(isinstance(e.attr, Scratch) for e in find(Op.BUFFER, step.hi))


def _is_index_list(step: Tiled) -> bool:
    """The keys' positions are loaded, and the mask is a test of those."""
    addresses = set(find(Op.LOAD, *(d.k for d in step.dots)))
    tested = (x for x in find(Op.LOAD, step.live) if step.key in x.free)
    return any(x in addresses and not find(Op.DIV, x) for x in tested)


def _is_block_list(step: Tiled) -> bool:
    """Each row has one page, and its sums are merged with other rows' afterwards."""
    lookups = find(Op.INDEX, step.dots[0].k)
    is_partial = not find(Op.TRUEDIV, *(store.value for store in step.outputs))
    one_page = bool(lookups) and not any(step.key in e.free for e in lookups)
    return isinstance(step, Attention) and is_partial and one_page


def _modifiers(step: Attention) -> Iterator[str]:
    arithmetic = _floats(step.score)
    if cap := next((e for e in arithmetic if e.op == Op.TANH and _is_term(e, arithmetic)), None):
        factors = (x for e in arithmetic if e.op == Op.MUL and cap in e.args for x in e.args)
        yield "soft cap" + "".join(f" {formula(x)}" for x in factors if x.op == Op.CONST)
    distances = (e for e in arithmetic if e.op == Op.CAST and e.args[0].is_int)
    if bias := next((e for e in distances if step.key in _without_loads(e).free), None):
        steps = (e for e in walk(_without_loads(bias)) if e.op in (Op.DIV, Op.MOD))
        is_straight = _is_term(bias, arithmetic) and not any(step.key in e.free for e in steps)
        yield "ALiBi" if is_straight else "scores that depend on position"
    results = [store.value for store in step.outputs]
    extras = [x.args[0].attr for x in find(Op.LOAD, *find(Op.EXP, *results))]
    if any(isinstance(x, Ref) and _is_learned(x.base) for x in extras):
        yield "sinks"
    if find(Op.LOG, *results):
        yield "log-sum-exp"


def _is_term(part: Expr, arithmetic: list[Expr]) -> bool:
    """Whether the score is some multiple of it, plus other things."""
    above = (e for e in arithmetic if e is not part and part in walk(e))
    return all(
        e.op in _LINEAR
        and not (e.op == Op.MUL and all(part in walk(x) or find(Op.SLOT, x) for x in e.args))
        for e in above
    )


def _is_learned(node: Node) -> bool:
    """Whether it is a logit for each head, and no statistic of other keys."""
    while (nodes.is_pointwise(node) or is_view(node)) and nodes.operands(node):
        node = nodes.operands(node)[0]
    return node.op != "call_function" and sum(n != 1 for n in extents(node)) < 2


def _without_loads(e: Expr, but: Expr | None = None) -> Expr:
    return scalar.substitute(
        e, {x: x if x is but else slot(f"x{i}", x.dtype) for i, x in enumerate(find(Op.LOAD, e))}
    )
