"""AMD's AITER, for specs in one of its standard forms. What it declines goes to `triton`."""

from __future__ import annotations

import torch

from compile_paged import lowering
from compile_paged.ir import spec
from compile_paged.ir.expr import find
from compile_paged.ir.operations import Op
from compile_paged.lowering import forms
from compile_paged.lowering.aiter import attention, copies, expand, indexer, library, packed
from compile_paged.lowering.aiter.staging import Plan, Unfit, require


def unavailable(device: torch.device) -> str | None:
    return library.absent() or lowering.target("triton").unavailable(device)


def declines(step: spec.Step, device: torch.device) -> str | None:
    try:
        _plan(step)
    except Unfit as why:
        return str(why)
    return None


def source(step: spec.Step, device: torch.device) -> str:
    return _plan(step).source()


def build(step: spec.Step, device: torch.device, workspace: int) -> lowering.Kernel:
    return _plan(step).build(device, workspace)


def _plan(step: spec.Step) -> Plan:
    if isinstance(step, spec.Attention):
        return attention.plan(step)
    if isinstance(step, spec.Indexer):
        return indexer.plan(step)
    if isinstance(step, spec.Expand):
        return expand.plan(step)
    if isinstance(step, spec.Matmul):
        raise Unfit("it leaves plain products to Triton")
    plan, parts = Plan(step), [part for nest in step.nests for part in forms.members(nest)]
    plan.needs = tuple(dict.fromkeys(v for part in parts for v in part.rows))
    if copies.moves_blocks(step):
        copies.move_blocks(plan, parts)
        return plan
    for part in parts:
        require(not part.coupled, "its writes take effect in no particular order")
        if find(Op.REDUCE, *spec.expressions(part)):
            packed.quantise(plan, part)
        elif find(Op.LOAD, *(store.address for store in part.stores)):
            copies.write(plan, part)
        else:
            packed.gather(plan, part)
    return plan
