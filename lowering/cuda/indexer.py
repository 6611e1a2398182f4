"""An indexer's logits as the `Spec` of indexer.cuh. topk.cuh then ranks them.

Rows go through a workspace some at a time. It is the last buffer, and the last three sizes are its
first row, how many it holds and their spacing.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from compile_paged.ir import algebra, scalar
from compile_paged.ir.expr import FLOAT, TRUE, Expr, buffer, size
from compile_paged.ir.operations import Op
from compile_paged.ir.spec import HEAD_SUM, Indexer
from compile_paged.lowering.cuda import tiled, topk, tuning
from compile_paged.lowering.cuda.operands import Lines, Operand
from compile_paged.lowering.cuda.printer import Code
from compile_paged.lowering.cuda.source import Source, assemble
from compile_paged.lowering.cuda.tiled import PRODUCT
from compile_paged.lowering.cuda.tuning import Unfit
from compile_paged.lowering.cuda.units import UNIT, Units

_LOGITS, _FIRST, _COUNT, _PITCH = buffer(-1, FLOAT), size(-3), size(-2), size(-1)
_OPERANDS = (torch.float8_e4m3fn, torch.bfloat16, torch.float16)


def generate(step: Indexer) -> Source:
    heads = step.head.extent.attr if step.head.extent.op == Op.CONST else 0
    if step.rank is None or step.pool != "sum" or step.valid is not TRUE:
        raise Unfit("it takes only an indexer that sums its heads and ranks every row")
    if heads not in (16, 32, 64, 128) or any(step.head in dot.k.free for dot in step.dots):
        raise Unfit("it takes 16, 32, 64 or 128 heads that share their keys")
    if step.operands not in _OPERANDS:
        raise Unfit(f"it does not multiply {step.operands}")
    code, dots = Code(), tiled.dots(step)
    token = [step.runs.token] if step.runs else []
    axes = [*step.batch, *token, *(v for v in step.rows if v not in token)]
    place = algebra.sub(algebra.flatten(axes, [v.extent for v in axes]), _FIRST)
    inside = scalar.compare(Op.GE, place, algebra.lift(0)), scalar.compare(Op.LT, place, _COUNT)
    units = Units(
        dataclasses.replace(step, valid=scalar.all_of(*inside)), code, [d.k for d in dots]
    )
    queries = [Operand(code, dot.q, dot.axis, step.operands) for dot in dots]
    keys = [Operand(code, dot.k, dot.axis, step.operands) for dot in dots]
    if not all(x.copied for x in keys + queries * (step.operands.itemsize == 1)):
        raise Unfit("it takes only keys that are stored as they are multiplied")
    term = tiled.one_product(step.dots, step.term)
    in_term, of_head, left = units.split(term, inner=(PRODUCT,))
    in_logit, of_row, more = units.split(step.logit, inner=(HEAD_SUM,))
    noted = list(dict.fromkeys([*in_term, *in_logit]))
    if left or more or len(of_head) > 1 or any(step.head in e.free for e in noted):
        raise Unfit("it takes one weight for each head, and scales for each key or row")
    rows = math.inf if step.runs else algebra.interval(units.group)[1]
    depth = sum(k.panels for k in keys)
    config, lines = tuning.indexer(rows, heads, depth, masks=units.row_mask)

    def pairs(group: int) -> Lines:
        def bind(_: bool) -> None:
            units.bind(f"unit.first + least((line + {group * lines}) / {heads}, unit.count - 1)")
            code.unflatten([step.head], f"line % {heads}")

        return Lines("bool on", bind)

    shares = [(q, pairs(group)) for group in range(config.rows * heads // lines) for q in queries]
    with tiled.spec(units, lines, shares, keys, []):
        code.constants("static constexpr", HEADS=heads)
        code.line(f"static INLINE float fill() {{ return {code.value(step.fill)}; }}")
        code.line(f"static INLINE bool has_query({UNIT}, i32 line) {{ return true; }}")
        units.define_records(noted, of_row)
        code.record("Head", of_head)
        with code.function(f"Head head({UNIT}, i32 row, i32 head, bool on)", "on"):
            units.bind("row")
            code.bind(step.head, "head")
            code.give(of_head)
        given = "const Note& note, i32 line, i32 key, float x"
        with code.function(f"float add(const Call& call, float sum, const Head& head, {given})"):
            _receive(code, step, noted, "head", of_head, PRODUCT)
            factors = term.args if term.op == Op.MUL else (term, scalar.F1)
            code.line(f"return fmaf({', '.join(map(code.value, factors))}, sum);")
        with code.function(f"float logit(const Call& call, const Row& row, {given})"):
            _receive(code, step, noted, "row", of_row, HEAD_SUM)
            code.line(f"return {code.value(step.logit)};")
        with code.function(f"u32* logits({UNIT}, i32 row)"):
            units.bind("row")
            offset = f"i64({code.value(place)}) * {code.value(_PITCH)}"
            code.line(f"return (u32*){code.value(_LOGITS)} + {offset};")
    topk.define(code, step, axes, (_LOGITS, _FIRST, _PITCH))
    return assemble(code, config, step.operands, "indexer", tiled.schedule(units), keys)


def _receive(
    code: Code, step: Indexer, noted: list[Expr], record: str, fields: list[Expr], x: Expr
) -> None:
    code.receive("note", noted, "[line]")
    code.receive(record, fields)
    code.unflatten([step.key], "key")
    code.bind(x, "x")
