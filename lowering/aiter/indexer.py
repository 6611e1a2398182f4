"""The indexer's logits, ragged or paged, and its top-k."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, const, find, load, var
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aiter import library
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    Staged,
    View,
    constant,
    is_power_of_two,
    is_set,
    nest,
    position,
    require,
    strides_of,
)

MAX_PAGED_TOKENS = 16  # each query token gets its own row of the table
PAGED_QUERY_BYTES = 4096  # its paged kernel has 256 threads, and each loads 16 bytes of queries
RECORD_TAIL = 16  # a staged key's scale, and what keeps the next key aligned


class _Keys(NamedTuple):
    matrix: View | Staged
    element: Expr
    used: Expr  # the other rows of the matrix hold anything


class _Logits:
    """Stages `sums[row, key]`: the sum over heads of `weight * relu(scale * dot)`.

    AITER's ReLU turns NaN into 0. `suspect` is set where that, or a negative scale, would matter.
    """

    def __init__(self, plan: Plan, step: spec.Indexer, least_heads: int) -> None:
        self.plan, self.step, self.dot = plan, step, step.dots[0]
        product = spec.dot_slot(0)
        relus = [e for e in find(Op.MAX, step.term) if product in e.free and e.args[1] is scalar.F0]
        require(len(relus) == 1, "its logits are a weighted sum of ReLUs")
        weight, scale = forms.factor(step.term, relus[0]), forms.factor(relus[0].args[0], product)
        require(weight and step.key not in weight.free, "its weights are the same for all keys")
        require(scale and scale.free <= self.dot.k.free, "its scales depend on the key alone")
        assert weight is not None and scale is not None
        self.scale, self.rows = scale, (*step.batch, *step.rows)
        self.row, count = position(self.rows), scalar.count(self.rows)
        self.live = scalar.all_of(
            scalar.compare(Op.LE, step.lo, step.key), scalar.compare(Op.LT, step.key, step.hi)
        )
        self.suspect = plan.array(torch.int32, 1)
        self.sums = plan.array(FLOAT, count, step.key.extent)
        self.starts, self.ends = (plan.array(torch.int32, count) for _ in range(2))
        start = self.starts.store([self.row], algebra.minimum(step.lo, step.hi))
        plan.scatter(
            nest((), self.suspect.store([ZERO], ZERO)),
            nest(self.rows, start, self.ends.store([self.row], step.hi)),
        )
        self._stage_queries(weight, least_heads)

    def _stage_queries(self, weight: Expr, least: int) -> None:
        """Its heads are a power of two. Those that we add are zeros."""
        plan, head, axis = self.plan, self.step.head, self.dot.axis
        heads = constant(head.extent, "the head count")
        padded = max(least, 1 << (heads - 1).bit_length())
        self.q = plan.array(self.step.operands, scalar.count(self.rows), padded, axis.extent)
        self.weights = plan.array(FLOAT, *self.q.shape[:2])

        def stage(along: Expr, first: int, q: Expr, weight: Expr) -> None:
            at = (self.row, algebra.add(along, first))
            stores = self.q.store([*at, axis], q, axis), self.weights.store(at, weight)
            plan.scatter(nest((*self.rows, along), *stores))

        stage(head, 0, self.dot.q, weight)
        if padded > heads:
            stage(var("spare", const(padded - heads)), heads, scalar.F0, scalar.F0)

    def _check(self, keys: tuple[Expr, ...], used: Expr, k: Expr, scale: Expr) -> None:
        q, axis = self.dot.q, self.dot.axis
        is_fair = scalar.all_of(
            scalar.compare(Op.GE, scale, scalar.F0),
            scalar.compare(Op.LT, scale, const(math.inf)),
            _has_no_nan(k, axis),
        )
        flag, queries = self.suspect.store([ZERO], ONE), (*self.rows, self.step.head)
        self.plan.scatter(
            nest(queries, flag, valid=scalar.negate(_has_no_nan(q, axis))),
            nest(keys, flag, valid=scalar.all_of(used, scalar.negate(is_fair))),
        )

    def in_place(self) -> _Keys:
        key, k = self.step.key, self.dot.k
        strides, offset = strides_of(k.args[1], (key, self.dot.axis), "the keys")
        require(offset.static and strides[1] is ONE, "the keys are neither paged nor one matrix")
        shape = (key.extent, self.dot.axis.extent)
        return _Keys(View(k.args[0], k.dtype, offset, shape, tuple(strides)), k, TRUE)

    def gathered(self) -> _Keys:
        """One request's keys, as far as any of these rows sees."""
        plan, key, axis, (row,) = self.plan, self.step.key, self.dot.axis, self.rows
        end = plan.array(torch.int32, 1)
        keys = plan.array(self.dot.k.dtype, key.extent, axis.extent)
        plan.scatter(nest((), end.store([ZERO], scalar.reduce("max", row, self.step.hi))))
        used = scalar.compare(Op.LT, key, end[ZERO])
        plan.scatter(nest([key], keys.store([key, axis], self.dot.k, axis), valid=used))
        return _Keys(keys, keys[key, axis], used)

    def ragged(self, keys: _Keys) -> None:
        logits, plan, key = library.op("fp8_mqa_logits"), self.plan, self.step.key
        scales = plan.array(FLOAT, key.extent)
        plan.scatter(nest([key], scales.store([key], self.scale), valid=keys.used))
        self._check((key,), keys.used, keys.element, scales[key])

        @plan.call("fp8_mqa_logits")
        def _(frame: Frame) -> None:
            tensors = (self.q, keys.matrix, scales, self.weights, self.starts, self.ends)
            frame[self.sums].copy_(logits(*(frame[x] for x in tensors)))

    def paged(self) -> None:
        """On gfx942 and gfx950 it misreads pages of several keys, unless they are tiled its way.

        So each request's live keys are copied out as pages of one: the values, then the scale.
        """
        logits, plan, step = library.op("deepgemm_fp8_paged_mqa_logits"), self.plan, self.step
        key, axis, width = step.key, self.dot.axis, self.dot.axis.extent.attr
        keys = (*step.batch, key)
        records = plan.array(torch.uint8, scalar.count(keys), width + RECORD_TAIL)
        table = plan.array(torch.int32, *self.sums.shape)
        record, used = position(keys), _any(self.live, step.rows)
        values = scalar.bitcast(self.dot.k, self.dot.k.dtype, torch.uint8)
        scale_at = algebra.add(algebra.mul(record, (width + RECORD_TAIL) // 4), width // 4)
        stores = (
            records.store([record, axis], values, axis),
            spec.Store(records.buffer, FLOAT, scale_at, self.scale),
        )
        is_read = scalar.compare(Op.LT, key, step.hi)
        plan.scatter(
            nest(keys, *stores, valid=used),
            nest((*self.rows, key), table.store([self.row, key], record), valid=is_read),
        )
        staged = scalar.bitcast(records[record, axis], torch.uint8, self.dot.k.dtype)
        self._check(keys, used, staged, load(records.buffer, scale_at, FLOAT))

        @plan.call("deepgemm_fp8_paged_mqa_logits")
        def _(frame: Frame) -> None:
            q, pages = frame[self.q][:, None], frame[records][:, None, None, : width + 4]
            tensors = (self.weights, self.sums, self.ends, table)
            logits(q, pages, *(frame[x] for x in tensors), frame.size(key.extent), KVBlockSize=1)


def _any(condition: Expr, variables: tuple[Expr, ...]) -> Expr:
    points = itertools.product(*(range(constant(v.extent, "the token count")) for v in variables))
    each = (dict(zip(variables, map(const, point), strict=True)) for point in points)
    return scalar.any_of(*(scalar.substitute(condition, point) for point in each))


def _has_no_nan(x: Expr, axis: Expr) -> Expr:
    largest = scalar.reduce("max", axis, x)
    return scalar.compare(Op.EQ, largest, largest)


def plan(step: spec.Indexer) -> Plan:
    require(len(step.dots) == 1 and step.operands.itemsize == 1, "its logits take FP8 operands")
    require(step.pool == "sum", "its logits are a sum over heads")
    require(step.live is TRUE and step.valid is TRUE, "the mask is not a range of keys")
    k, width = step.dots[0].k, constant(step.dots[0].axis.extent, "the width")
    require(k.op == Op.LOAD and k.args[0].op == Op.BUFFER, "the keys need converting first")
    library.require_native(k.dtype)
    require(is_power_of_two(width, 32) and width <= 256, "its keys are 32, 64, 128 or 256 wide")
    is_paged = any(step.key in x.free for x in find(Op.LOAD, k.args[1]))
    is_decode = is_paged and algebra.at_most(scalar.count(step.rows), MAX_PAGED_TOKENS)
    if is_paged and not is_decode:
        require(not step.runs, "it needs to know on the host where each packed request begins")
        require(step.lo is ZERO, "it gathers each request's keys from the first")
    result, step = Plan(step), forms.without_runs(step)
    result.needs = (*step.batch, *step.rows, step.key)
    if is_decode:
        step = _in_chunks(result, step, (), step.batch, width + RECORD_TAIL)
    elif is_paged:
        step = _in_chunks(result, step, step.batch, step.rows)
    else:
        step = _in_chunks(result, step, (), (*step.batch, *step.rows))
    logits = _Logits(result, step, PAGED_QUERY_BYTES // width if is_decode else 16)
    if is_decode:
        logits.paged()
    else:
        logits.ragged(logits.gathered() if is_paged else logits.in_place())
    _finish(result, step, logits, is_decode)
    result.phases.append(dataclasses.replace(step, valid=is_set(logits.suspect[ZERO])))
    return result


def _in_chunks(
    plan: Plan,
    step: spec.Indexer,
    groups: tuple[Expr, ...],
    outer: tuple[Expr, ...],
    record_bytes: int = 0,
) -> spec.Indexer:
    """The step for one round: one point of `groups`, and some points of `outer`."""
    inner = tuple(v for v in step.rows if v not in outer)
    key_bytes = algebra.add(algebra.mul(scalar.count(inner), 12), record_bytes)
    each, total = algebra.mul(algebra.add(step.key.extent, 256), key_bytes), scalar.count(outer)
    first, count = plan.in_chunks(scalar.count(groups), total, each)
    request, points = var("request", count), dict[Expr, Expr]()
    within = algebra.add(algebra.mod(first, total) if groups else first, request)
    for axes, number in ((groups, algebra.div(first, total)), (outer, within)):
        points.update(zip(axes, algebra.unflatten(number, [v.extent for v in axes]), strict=True))
    return spec.substituted(dataclasses.replace(step, batch=(request,), rows=inner), points)


def _finish(plan: Plan, step: spec.Indexer, staged: _Logits, is_decode: bool) -> None:
    rows, row, key = staged.rows, staged.row, step.key
    logit = scalar.substitute(step.logit, {spec.HEAD_SUM: staged.sums[row, key]})
    # A top-k on the bits would rank a NaN by its sign.
    logit = scalar.where(scalar.compare(Op.NE, logit, logit), const(math.nan), logit)
    logits = plan.array(FLOAT, *staged.sums.shape)
    plan.scatter(*logits.either((*rows, key), [row, key], staged.live, logit, step.fill))
    slots = {spec.LOGIT: logits[row, key]}
    if step.rank is not None:
        name, k = "top_k_per_row_" + ("decode" if is_decode else "prefill"), step.rank.extent
        select, columns = library.op(name), plan.array(torch.int32, scalar.count(rows), k)
        # It pads a short row with -1, and eager with dead keys: so it is given k of those to rank.
        starts, ends = (plan.array(torch.int32, scalar.count(rows)) for _ in range(2))
        end = algebra.minimum(algebra.add(step.hi, k), key.extent)
        plan.scatter(nest(rows, starts.store([row], ZERO), ends.store([row], end)))

        @plan.call(name)
        def _(frame: Frame) -> None:
            scores, best = frame[logits], frame[columns]
            limits = (
                (1, frame[ends], best) if is_decode else (frame[starts], frame[ends], best, None)
            )
            # `stable` also keeps prefill off its multi-block kernel, whose barrier can deadlock.
            select(scores, *limits, *scores.shape, 1, k=frame.size(k), stable=True)

        column = algebra.index(columns[row, step.rank], key.extent, wraps=False)
        slots = {spec.LOGIT: logits[row, column], spec.COLUMN: column}
    plan.scatter(nest(rows, *spec.substituted(step.outputs, slots)))
