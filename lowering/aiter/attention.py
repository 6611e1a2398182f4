"""Paged decode and prefill, MLA and sparse MLA."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from compile_paged.ir import algebra, scalar, spec
from compile_paged.ir.expr import FLOAT, ONE, TRUE, ZERO, Expr, const, depends, find, var
from compile_paged.ir.operations import Op
from compile_paged.ir.saturate import without_overflow
from compile_paged.lowering import forms
from compile_paged.lowering.aiter import layouts, library
from compile_paged.lowering.aiter.layouts import Paging, Requests
from compile_paged.lowering.aiter.staging import (
    Frame,
    Plan,
    Staged,
    View,
    constant,
    count_of,
    is_power_of_two,
    is_set,
    nest,
    position,
    require,
    static_part,
    strides_of,
)

MAX_GROUP = 128  # query heads to a KV head: one tile holds them all
SPARSE_TILE = 16
# Its MLA holds a page of latents in LDS, and before that the queries of up to 64 heads.
LDS_BYTES, MLA_TILE_HEADS = 64 << 10, 64  # all that gfx942 has


def plan(step: spec.Attention) -> Plan:
    require(
        step.operands in (torch.float16, torch.bfloat16) and step.probabilities == step.operands,
        "its attention is for float16 and bfloat16, and rounds probabilities to them",
    )
    require(forms.is_normalised(step), "it returns no log-sum-exp or other softmax statistics")
    require(step.valid is TRUE, "it cannot skip rows")
    require(step.weight is scalar.F1, "it takes no scale for each token")
    result = Plan(step)
    result.needs = (*step.batch, *step.rows, step.key)
    if len(step.dots) == 1:
        _unified(result, step)
    elif forms.page_size(step):
        _mla(result, step)
    else:
        _sparse_mla(result, step)
    return result


def _axes(step: spec.Attention, page: Expr) -> tuple[Expr, list[Expr], list[Expr]]:
    """The query token, the KV heads, and the query heads that share one."""
    bounds = step.lo.free | step.hi.free
    tokens = [v for v in step.rows if v in bounds or (step.runs and v is step.runs.token)]
    kv_heads = [v for v in step.batch if v not in bounds | page.free]
    group = [v for v in step.rows if v not in tokens]
    require(step.live is TRUE, "the mask is not a range of keys")
    require(len(tokens) <= 1, "the mask differs between heads")
    require(
        algebra.at_most(scalar.count(group), MAX_GROUP),
        f"it takes causal tokens, and a fixed number of heads: up to {MAX_GROUP} to a KV head",
    )
    return tokens[0] if tokens else var("token", ONE), kv_heads, group


def _stage_queries(plan: Plan, step: spec.Attention, q: Staged, at: Sequence[Expr]) -> None:
    stores, start = [], ZERO
    for dot in step.dots:
        stores.append(q.store([*at, algebra.add(start, dot.axis)], dot.q, dot.axis))
        start = algebra.add(start, dot.axis.extent)
    plan.scatter(nest((*step.batch, *step.rows), *stores))


def _finish(
    plan: Plan, step: spec.Attention, out: Staged, at: Sequence[Expr], is_standard: Expr
) -> None:
    """Store the results, then redo each row that is empty, unusually masked, or not finite.

    AITER lets garbage beyond a request's length into its result, where it shows as NaN.
    """
    assert step.feature is not None
    rows, mixed = (*step.batch, *step.rows), out[(*at, step.feature)]
    slots = {spec.PEAK: scalar.F0, spec.sum_slot(0): scalar.F1, spec.MIXED: mixed}
    outputs = spec.substituted(step.outputs, slots)
    each = var("each", step.feature.extent)
    largest = scalar.reduce("max", each, scalar.floating(Op.ABS, out[(*at, each)]))
    is_right = scalar.all_of(is_standard, scalar.compare(Op.LT, largest, const(math.inf)))
    redo = plan.array(torch.int32, scalar.count(rows))
    plan.scatter(nest(rows, *outputs, redo.store([position(rows)], scalar.negate(is_right))))
    plan.phases.append(dataclasses.replace(step, valid=is_set(redo[position(rows)])))


@dataclasses.dataclass(frozen=True)
class _Score:
    """`cap * tanh(scale * descale * dot / cap) + slope * key`; a cap of 0 is none."""

    scale: float
    descale: Expr
    cap: float
    slope: Expr | None


def _score(step: spec.Attention, heads: Sequence[Expr]) -> _Score:
    score, dot, slope, cap = step.score, spec.dot_slot(0), None, 0.0
    if score.op == Op.ADD:
        score, bias = sorted(score.args, key=lambda e: dot not in e.free)
        # A softmax ignores what is the same for all keys, so any distance from the key will do.
        casts = (e for e in find(Op.CAST, bias) if e.args[0].is_int and e.dtype == FLOAT)
        for distance in casts:
            exact = without_overflow(distance.args[0])
            rate, rest = algebra.coefficient(exact, step.key)
            is_plain = rate.op == Op.CONST and (abs(rate.attr) == 1 or exact is distance.args[0])
            if is_plain and step.key not in rest.free:
                found = forms.factor(bias, distance)
                slope = found and scalar.floating(Op.MUL, found, const(float(rate.attr)))
        require(slope and slope.free <= {*heads}, "the only bias that it adds is ALiBi")
    if capped := find(Op.TANH, score):
        outer = forms.factor(score, capped[-1])
        require(outer and outer.op == Op.CONST and outer.attr > 0, "its soft cap is a constant")
        assert outer is not None
        score, cap = scalar.floating(Op.MUL, capped[-1].args[0], outer), outer.attr
    factor = forms.factor(score, dot)
    require(factor and not factor.free, "its scores are a product times one scale")
    assert factor is not None
    scale = scalar.substitute(factor, dict.fromkeys(find(Op.LOAD, factor), scalar.F1))
    require(scale.op == Op.CONST and 0 < scale.attr < math.inf, "its scale is a positive constant")
    descale = scalar.F1 if scale is factor else scalar.floating(Op.TRUEDIV, factor, scale)
    return _Score(scale.attr, descale, cap, slope)


def _unified(plan: Plan, step: spec.Attention) -> None:
    assert step.feature is not None and step.value is not None
    attend, paging, dot = library.op("unified_attention"), Paging.of(step), step.dots[0]
    lookups = [e for e in find(Op.LOAD, dot.k)[:-1] if step.key in e.free]
    token, kv_heads, group = _axes(step, lookups[-1] if lookups else ZERO)
    require(len(kv_heads) <= 1, "its caches have one axis of heads")
    (keys, page), (values, value_page) = (
        paging.cache(e, kv_heads, axis)
        for e, axis in ((dot.k, dot.axis), (step.value, step.feature))
    )
    require(page is value_page, "keys and values have different tables")
    require(not depends(page, kv_heads), "heads have different tables")
    require(keys.shape == values.shape, "keys and values have different head sizes")
    require(keys.dtype == values.dtype, "keys and values have different types")
    require(16 <= constant(dot.axis.extent, "the head size") <= 256, "head sizes are 16 to 256")
    heads, width = [*kv_heads, *group], layouts.window(step)
    score, is_fp8 = _score(step, heads), keys.dtype != step.operands
    if is_fp8:
        library.require_native(keys.dtype)
    require(is_fp8 or score.descale is scalar.F1, "only an FP8 cache can have a tensor scale")

    requests = layouts.stage_requests(plan, step, paging, page, token, width)
    shape = requests.tokens, scalar.count(heads), dot.axis.extent
    at = requests.row, position(heads)
    q, out = plan.array(step.operands, *shape), plan.array(FLOAT, *shape)
    _stage_queries(plan, step, q, at)
    descales, slopes = plan.array(FLOAT, 2), plan.array(FLOAT, scalar.count(heads))
    if is_fp8:  # the outputs apply the values' scale
        plan.scatter(
            nest((), descales.store([ZERO], score.descale), descales.store([ONE], scalar.F1))
        )
    if score.slope:
        plan.scatter(nest(heads, slopes.store([position(heads)], score.slope)))

    @plan.call("unified_attention")
    def _(frame: Frame) -> bool:
        if not len(frame[keys]) or not len(frame[values]):
            return False
        attend(
            q=frame[q],
            k=frame[keys],
            v=frame[values],
            out=frame[out],
            cu_seqlens_q=frame[requests.starts],
            max_seqlen_q=frame.size(requests.longest),
            seqused_k=frame[requests.lengths],
            max_seqlen_k=_most_keys(frame, step, requests),
            softmax_scale=score.scale,
            causal=True,
            window_size=(width - 1, 0) if width else (-1, -1),
            block_table=frame[requests.table],
            softcap=score.cap,
            q_descale=None,
            k_descale=frame[descales][:1] if is_fp8 else None,
            v_descale=frame[descales][1:] if is_fp8 else None,
            alibi_slopes=frame[slopes] if score.slope else None,
        )
        return True

    _finish(plan, step, out, at, requests.is_standard)


def _most_keys(frame: Frame, step: spec.Attention, requests: Requests) -> int:
    return frame.size(step.key.extent) + frame.size(requests.longest) - 1


def _latent(step: spec.Attention) -> tuple[spec.Attention, int, int, float]:
    """The step with its latent dot first, the latent and RoPE widths, and the softmax scale."""
    latent = [dot for dot in step.dots if dot.k is step.value]
    require(len(step.dots) == 2 and len(latent) == 1, "the keys are in parts, but it is not MLA")
    dots = (latent[0], *(dot for dot in step.dots if dot is not latent[0]))
    rank, rope = (constant(dot.axis.extent, "the latent's width") for dot in dots)
    require(is_power_of_two(rank) and is_power_of_two(rope), "its widths are powers of two from 16")
    require(
        all(dot.k.op == Op.LOAD and dot.k.dtype == step.operands for dot in dots),
        "with a quantised latent it would round probabilities to 8 bits",
    )
    first, second = (scalar.substitute(dot.k, {dot.axis: ZERO}) for dot in dots)
    require(
        first.args[0] is second.args[0] and algebra.add(first.args[1], rank) is second.args[1],
        "the latent and its RoPE part are not side by side in one cache",
    )
    require(
        all(strides_of(d.k.args[1], [d.axis], "the cache")[0] == [ONE] for d in dots),
        "a token's features are not adjacent in the cache",
    )
    pair = (spec.dot_slot(0), spec.dot_slot(1))
    scales = (forms.factor(step.score, scalar.floating(Op.ADD, *x)) for x in (pair, pair[::-1]))
    scale = next((x.attr for x in scales if x and x.op == Op.CONST), None)
    require(scale and scale > 0, "its MLA scores are a product times a positive constant")
    return dataclasses.replace(step, dots=dots), rank, rope, float(scale or 0)


def _mla(plan: Plan, step: spec.Attention) -> None:
    decode, prefill = library.op("mla_decode_fwd"), library.op("mla_prefill_fwd")
    joined, rank, rope, scale = _latent(step)
    tile = LDS_BYTES // (rank * step.operands.itemsize)
    paging = Paging.of(step, most=tile)
    cache, page = paging.cache(joined.dots[0].k, [], joined.dots[0].axis)
    cache = dataclasses.replace(cache, shape=(*cache.shape[:3], const(rank + rope)))
    token, kv_heads, group = _axes(step, page)
    require(step.lo is ZERO, "its MLA has no window")
    require(not kv_heads, "its MLA has one KV head")
    require(
        algebra.at_most(algebra.minimum(scalar.count(group), MLA_TILE_HEADS), tile),
        f"its tile of queries would need more than {LDS_BYTES >> 10} KiB of LDS",
    )
    requests = layouts.stage_requests(plan, step, paging, page, token, None)
    shape, at = (requests.tokens, scalar.count(group)), (requests.row, position(group))
    q, out = plan.array(step.operands, *shape, rank + rope), plan.array(FLOAT, *shape, rank)
    _stage_queries(plan, joined, q, at)

    @plan.call("mla_decode_fwd")
    def _(frame: Frame) -> bool:
        if not len(frame[cache]):
            return False
        is_even = step.runs is None  # its decode takes as many tokens from every request
        attend = decode if is_even and frame.size(requests.longest) <= 8 else prefill
        tensors = (q, cache, out, requests.starts, requests.lengths)
        attend(
            *(frame[x] for x in tensors),
            _most_keys(frame, step, requests),
            frame[requests.table],
            softmax_scale=scale,
            kv_lora_rank=rank,
            qk_rope_head_dim=rope,
            causal=True,
            q_descale=None,
            kv_descale=None,
        )
        return True

    _finish(plan, step, out, at, requests.is_standard)


def _sparse_mla(plan: Plan, step: spec.Attention) -> None:
    attend = library.op("unified_attention_sparse_mla")
    joined, rank, rope, scale = _latent(forms.without_runs(step))
    latent, width = joined.dots[0].k, const(rank + rope)
    offset, moving = static_part(strides_of(latent.args[1], [joined.dots[0].axis], "the cache")[1])
    slot = count_of(moving, width, "the cache has gaps between its tokens")
    require(latent.args[0].op == Op.BUFFER, "it takes one cache to a call")
    bounds = (
        scalar.compare(Op.LE, joined.lo, step.key),
        scalar.compare(Op.LT, step.key, joined.hi),
    )
    live = scalar.all_of(*bounds, joined.live)
    heads = [v for v in joined.rows if v not in live.free]
    tokens = [v for v in (*joined.batch, *joined.rows) if v not in heads]
    count, at = scalar.count(tokens), (position(tokens), position(heads))
    padded = algebra.mul(algebra.div(algebra.add(scalar.count(heads), 15), 16), 16)
    q = plan.array(step.operands, count, padded, width)  # heads that are padding meet no other
    out = plan.array(FLOAT, count, padded, rank)
    slots = plan.array(torch.int32, count, step.key.extent)
    starts = plan.array(torch.int32, algebra.add(count, 1))
    edge = var("edge", starts.shape[0])
    plan.scatter(
        *slots.either([*tokens, step.key], [at[0], step.key], live, slot, const(-1)),
        nest([edge], starts.store([edge], edge)),
    )
    _stage_queries(plan, joined, q, at)
    # The kernel takes its tile from the page size, and a slot's address from the strides alone.
    shape = (None, const(SPARSE_TILE), ONE, width)
    strides = (algebra.mul(width, SPARSE_TILE), width, width, ONE)
    cache = View(latent.args[0], latent.dtype, offset, shape, strides)

    @plan.call("unified_attention_sparse_mla")
    def _(frame: Frame) -> bool:
        if not len(frame[cache]):
            return False
        attend(
            q=frame[q],
            kv=frame[cache],
            out=frame[out],
            cu_seqlens_q=frame[starts],
            max_seqlen_q=1,
            seqused_k=frame[starts][1:],  # only its length is read
            max_seqlen_k=frame.size(step.key.extent),
            softmax_scale=scale,
            topk_indices=frame[slots],
            block_table=frame[slots],  # not read
            kv_lora_rank=rank,
        )
        return True

    _finish(plan, step, out, at, TRUE)
