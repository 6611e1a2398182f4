"""Prefill through Gaudi's fused SDPA, which never holds the scores."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from compile_paged.ir import scalar, spec
from compile_paged.ir.expr import Expr
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aten.grid import Grid
from compile_paged.lowering.hpu import blocks, bridge
from compile_paged.lowering.reference import attention


def _scale(step: spec.Attention) -> float | None:
    """The softmax scale, if the step is nothing more than masked SDPA."""
    scale = forms.factor(step.score, spec.dot_slot(0))
    if scale is None or scale.op != Op.CONST or len(step.dots) > 1 or step.feature is None:
        return None
    is_plain = step.weight is scalar.F1 and step.feature.extent is step.dots[0].axis.extent
    fits = step.operands == step.probabilities and step.operands in (torch.bfloat16, torch.float32)
    return scale.attr if is_plain and fits and forms.is_normalised(step) else None


def attend(step: spec.Attention, grid: Grid) -> None:
    sdpa, scale = bridge.fused_op("sdpa_recomp_fwd", grid.device), _scale(step)
    if sdpa is None or scale is None:
        return attention.dense(step, grid)
    assert step.feature is not None and step.value is not None
    rows = grid.over(*step.batch, *step.rows).only(step.valid)
    keys, dot = attention.live_keys(step, rows, step.key), step.dots[0]
    batch = math.prod(grid.shape(step.batch))

    def matrices(inner: Grid, x: Tensor, *axes: Expr) -> Tensor:
        x = inner.spread(x.to(step.operands), *step.batch, *axes)
        return x.reshape(batch, 1, -1, grid.size(axes[-1].extent))

    queries = rows.over(dot.axis)
    q = matrices(queries, queries(dot.q), *step.rows, dot.axis)
    k, v = (
        matrices(inner, attention.blanked(step, inner, e), step.key, inner.axes[-1])
        for inner, e in ((keys.over(dot.axis), dot.k), (keys.over(step.feature), step.value))
    )
    any_live = keys.used.any(-1)
    # A row with no key is left unmasked, since what the op makes of such a row is not documented.
    bias = torch.where(keys.used | ~any_live[..., None], 0.0, -torch.inf)
    bias = matrices(keys, bias, *step.rows, step.key)
    mixed = sdpa(q, k, v, bias, 0.0, scale, False, False, "none", None, "left")[0]
    mixed = mixed.float().view(grid.shape((*rows.axes, step.feature)))
    mixed = torch.where(any_live[..., None], mixed, 0.0)
    attention.finish(step, rows, blocks.normalised(mixed, any_live))
