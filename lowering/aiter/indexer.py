"""The indexer's logits, ragged or paged, and its top-k."""

from __future__ import annotations

import dataclasses
import math

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, const, find, load, var
from compile_paged.lowering import forms
from compile_paged.lowering.aiter import library
from compile_paged.lowering.aiter.layouts import Paging
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    Staged,
    View,
    constant,
    is_power_of_two,
    is_set,
    nest,
    require,
    strides_of,
)

MAX_PAGED_TOKENS = 16  # each query token gets its own row of the table


class _Logits:
    """Stages `sums[row, key]`: the sum over heads of `weight * relu(scale * dot)`.

    AITER's ReLU turns NaN into 0. `suspect` is set where that, or a negative scale, would matter.
    """

    def __init__(self, plan: Plan, step: spec.Indexer) -> None:
        self.plan, self.step, self.dot, (self.row,) = plan, step, step.dots[0], step.batch
        product = spec.dot_slot(0)
        relus = [e for e in find("max", step.term) if product in e.free and e.args[1] is scalar.F0]
        require(len(relus) == 1, "its logits are a weighted sum of ReLUs")
        weight, scale = forms.factor(step.term, relus[0]), forms.factor(relus[0].args[0], product)
        require(weight and step.key not in weight.free, "its weights are the same for all keys")
        require(scale and step.head not in scale.free, "its scales are the same for all heads")
        assert weight is not None and scale is not None
        self.scale, self.logit = scale, step.logit
        self.suspect = plan.array(torch.int32, 1, fill=0)
        self.sums = plan.array(FLOAT, self.row.extent, step.key.extent)
        at, axis = (self.row, step.head), self.dot.axis
        self.q = plan.array(step.operands, *(v.extent for v in (*at, axis)))
        self.weights = plan.array(FLOAT, *(v.extent for v in at))
        self.bounds = plan.array(torch.int32, 2, self.row.extent)
        lo = algebra.minimum(step.lo, step.hi)
        plan.scatter(
            nest(at, self.q.store([*at, axis], self.dot.q, axis), self.weights.store(at, weight)),
            nest(
                [self.row],
                self.bounds.store([ZERO, self.row], lo),
                self.bounds.store([ONE, self.row], step.hi),
            ),
        )
        self._suspect((*at, axis), scalar.compare("ne", self.dot.q, self.dot.q))

    def _suspect(self, rows: tuple[Expr, ...], condition: Expr) -> None:
        self.plan.scatter(nest(rows, self.suspect.store([ZERO], ONE), valid=condition))

    def _suspect_keys(self, rows: tuple[Expr, ...], k: Expr, scale: Expr, used: Expr) -> None:
        is_fair = scalar.all_of(
            scalar.compare("eq", k, k),
            scalar.compare("ge", scale, scalar.F0),
            scalar.compare("lt", scale, const(math.inf)),
        )
        self._suspect((*rows, self.dot.axis), scalar.all_of(used, scalar.negate(is_fair)))

    def ragged(self) -> None:
        logits, plan, key, k = library.op("fp8_mqa_logits"), self.plan, self.step.key, self.dot.k
        strides, offset = strides_of(k.args[1], (key, self.dot.axis), "the keys")
        require(offset.static and strides[1] is ONE, "the keys are neither paged nor one matrix")
        require(self.row not in self.scale.free, "its scales are the same for all rows")
        keys = View(k.args[0], k.dtype, offset, (key.extent, self.dot.axis.extent), tuple(strides))
        scales = plan.array(FLOAT, key.extent)
        plan.scatter(nest([key], scales.store([key], self.scale)))
        self._suspect_keys((key,), k, scales[key], TRUE)

        @plan.call("fp8_mqa_logits")
        def _(frame: Frame) -> None:
            starts, ends = frame[self.bounds]
            tensors = (self.q, keys, scales, self.weights)
            frame[self.sums].copy_(logits(*(frame[x] for x in tensors), starts, ends))

    def paged(self) -> None:
        logits = library.op("deepgemm_fp8_paged_mqa_logits_stage1")
        plan, step, row, axis = self.plan, self.step, self.row, self.dot.axis
        paging, width = Paging.of(step), axis.extent.attr
        keys, page = paging.cache(self.dot.k, [], axis)
        if self.scale is scalar.F1:  # a scale that is not negative may move inside the ReLU
            self.scale = forms.factor(step.logit, spec.HEAD_SUM) or scalar.F1
            self.logit = spec.HEAD_SUM
        page_bytes, start = paging.size * (width + 4), algebra.quotient(keys.offset, const(4))

        def scale_in(page: Expr) -> Expr:
            first = algebra.add(start or ZERO, paging.size * width // 4)
            address = algebra.add(first, algebra.mul(page, page_bytes // 4), paging.offset)
            return load(keys.buffer, address, FLOAT)

        require(
            start
            and keys.strides[:2] == (const(page_bytes), axis.extent)
            and paging.split(self.scale) is scale_in(page),
            "its paged keys are packed: a page's FP8 values, then their float32 scales",
        )
        table = plan.array(torch.int32, row.extent, paging.block.extent, fill=0)
        entry = table.store([row, paging.block], page)
        plan.scatter(nest([row, paging.block], entry, valid=paging.overlaps(step.lo, step.hi)))
        staged = table[row, paging.block]
        self._suspect_keys(
            (row, paging.block, paging.offset),
            scalar.substitute(paging.split(self.dot.k), {page: staged}),
            scale_in(staged),
            scalar.compare("lt", paging.split(step.key), step.hi),
        )
        shape = (None, const(paging.size), ONE, const(width + 4))
        strides = (const(page_bytes), const(width + 4), const(width + 4), ONE)
        cache = View(keys.buffer, torch.uint8, keys.offset, shape, strides)
        chunk = 256  # the kernel stores whole chunks
        padded = algebra.mul(algebra.div(algebra.add(step.key.extent, chunk - 1), chunk), chunk)
        terms = plan.array(FLOAT, step.head.extent, row.extent, padded)

        @plan.call("deepgemm_fp8_paged_mqa_logits_stage1")
        def _(frame: Frame) -> bool:
            if not len(frame[cache]):
                return False
            logits(
                frame[self.q][:, None],
                frame[cache],
                frame[self.weights],
                frame[terms],
                frame[self.bounds][1],
                frame[table],
                frame.size(padded),
                ChunkQ=min(step.head.extent.attr, 64),
                ChunkK=chunk,
            )
            torch.sum(frame[terms][..., : frame.size(step.key.extent)], 0, out=frame[self.sums])
            return True


def plan(step: spec.Indexer) -> Plan:
    require(len(step.dots) == 1 and step.operands.itemsize == 1, "its logits take FP8 operands")
    require(step.pool == "sum", "its logits are a sum over heads")
    require(step.live is TRUE and step.valid is TRUE, "the mask is not a range of keys")
    dot, is_paged = step.dots[0], bool(forms.page_size(step))
    require(dot.k.op == "load" and dot.k.args[0].op == "buffer", "the keys need converting first")
    library.require_native(dot.k.dtype)
    heads, width = (
        constant(step.head.extent, "the head count"),
        constant(dot.axis.extent, "the width"),
    )
    require(
        is_power_of_two(heads) and is_power_of_two(width, 32),
        "it takes powers of two: from 16 heads, of 32 features or more",
    )
    require(
        not is_paged or algebra.at_most(scalar.count(step.rows), MAX_PAGED_TOKENS),
        f"its paged logits are for decoding, with up to {MAX_PAGED_TOKENS} tokens to a request",
    )
    result, step = Plan(step), forms.without_runs(step)
    variables = (*step.batch, *step.rows)
    result.needs = (*variables, step.key)
    row_bytes = algebra.mul(algebra.add(step.key.extent, 256), 4 * (2 + heads * is_paged))
    first, count = result.in_chunks(scalar.count(variables), row_bytes)
    row = var("row", count)
    digits = algebra.unflatten(algebra.add(first, row), [v.extent for v in variables])
    step = spec.map_expressions(
        dataclasses.replace(step, batch=(row,), rows=()),
        scalar.transform(dict(zip(variables, digits, strict=True)).get),
    )
    logits = _Logits(result, step)
    (logits.paged if is_paged else logits.ragged)()
    _finish(result, step, logits.sums, logits.logit)
    result.phases.append(dataclasses.replace(step, valid=is_set(logits.suspect[ZERO])))
    return result


def _finish(plan: Plan, step: spec.Indexer, sums: Staged, logit: Expr) -> None:
    (row,), key = step.batch, step.key
    live = scalar.all_of(scalar.compare("le", step.lo, key), scalar.compare("lt", key, step.hi))
    logit = scalar.substitute(logit, {spec.HEAD_SUM: sums[row, key]})
    logits = plan.array(FLOAT, *sums.shape, fill=step.fill.attr)
    # A top-k on the bits would rank a NaN by its sign.
    logit = scalar.where(scalar.compare("ne", logit, logit), const(math.nan), logit)
    plan.scatter(nest([row, key], logits.store([row, key], logit), valid=live))
    slots = {spec.LOGIT: logits[row, key]}
    if step.rank is not None:
        select, k = library.op("top_k_per_row_prefill"), step.rank.extent
        columns = plan.array(torch.int32, row.extent, k)

        # Over whole rows its absolute columns are ours, and a short row is padded as eager's is.
        @plan.call("top_k_per_row_prefill")
        def _(frame: Frame) -> None:
            scores, best = frame[logits], frame[columns]
            rows, width = scores.shape
            starts, ends = best.new_zeros(rows), best.new_full([rows], width)
            select(scores, starts, ends, best, None, rows, width, 1, k=frame.size(k))

        column = algebra.index(columns[row, step.rank], key.extent, wraps=False)
        slots = {spec.LOGIT: logits[row, column], spec.COLUMN: column}
    plan.scatter(nest([row], *spec.map_expressions(step.outputs, scalar.transform(slots.get))))
