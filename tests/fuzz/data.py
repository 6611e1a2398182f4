"""The arguments of one call: ordinary values, made hostile, and laid out in memory."""

import contextlib
import copy
import functools
import inspect
import random
import types
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

WIDENED = (torch.float32, torch.float16, torch.bfloat16)
HUGE = ("huge", "stale")
VALUES = (*HUGE, "non-finite", "extreme", "zero")
INDICES = ("table", "slots", "request", "chosen", "pairs", "order")  # eager refuses extremes here
LENGTHS = ("lens", "starts")  # at most one may be extreme
VIEWS = ("own", "offset", "padded", "pooled", "layered", "aliased")


class Call(NamedTuple):
    size: int = 0
    values: str = "plain"
    views: str = "own"
    seed: int = 0  # of the hostile values
    placement: int = 0  # the seed of the views


def _patch(x, dice):
    """A part of `x`: one index, or all from there on, along each of a few axes."""
    for axis in dice.sample(range(x.ndim), min(x.ndim, dice.choice((1, 2, 2, 3)))):
        start = dice.randrange(x.shape[axis])
        x = x.narrow(axis, start, dice.choice((1, x.shape[axis] - start)))
    return x


def _spoil(x, name, values, dice):
    if values == "huge":
        limit = torch.finfo(x.dtype).max
        x.copy_((x.double() * dice.choice((1e2, 1e4, -1e4, 1e12))).clamp(-limit, limit))
    elif values == "non-finite":
        # A scale may move across a sum, which an infinite one would show.
        infinite = (torch.inf, -torch.inf) * ("scale" not in name)
        x.copy_(torch.tensor(dice.choice((torch.nan, *infinite))))
    elif values == "extreme":
        least, most = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        extremes = (most, most, least, most // 2 + 1, min(most, 2**32 + 3))
        x.fill_(dice.choice((max(least, -1), *extremes * (name not in (*INDICES, "filled")))))
    else:
        x.zero_()


def _is_wide(x):
    return getattr(x, "dtype", None) in WIDENED


def _suits(x, values):
    if not isinstance(x, torch.Tensor) or not x.numel():
        return False
    if values in ("huge", "non-finite"):
        return x.is_floating_point()
    return not x.is_floating_point() and (values == "zero" or x.dtype != torch.bool)


@functools.lru_cache(maxsize=4)
def _ordinary(code, size, dtype):
    """By its code, so that the edits of one program share the result."""
    torch.default_generator.manual_seed(size)
    return types.FunctionType(code, globals())(size, "cpu", dtype)


def names(case):
    return list(inspect.signature(getattr(case, "score", case.fn)).parameters)


@torch.enable_grad()
def _stale(case, args, dice):
    """Huge wherever the result has no gradient, as in the slots past a request's length."""
    leaves = {i: x.clone().requires_grad_() for i, x in enumerate(args) if _is_wide(x)}
    inputs = [leaves[i].clone() if i in leaves else copy.deepcopy(x) for i, x in enumerate(args)]
    with contextlib.suppress(RuntimeError, TypeError):  # not every program has a gradient
        results = filter(_is_wide, tree_leaves(case.fn(*inputs)))
        torch.as_tensor(sum(x.float().nan_to_num().sin().sum() for x in results)).backward()
    for i, leaf in leaves.items():
        if leaf.grad is not None:
            args[i], huge = copy.deepcopy(args[i]), args[i].clone()
            _spoil(huge, "", "huge", dice)
            args[i].copy_(huge.where(leaf.grad == 0, args[i]))
    return args


def draw(case, call):
    """The call's values, on the CPU, to be read only. Zeroed lengths and masks make empty rows."""
    args = list(_ordinary(case.inputs.__code__, call.size, case.DTYPE))
    if call.values == "stale":
        return _stale(case, args, random.Random(call.seed))
    suited, dice = (
        [i for i, x in enumerate(args) if _suits(x, call.values)],
        random.Random(call.seed),
    )
    if call.values == "extreme":
        spared = dice.choice(LENGTHS) if {*LENGTHS} <= {*names(case)} else None
        suited = [i for i in suited if names(case)[i] != spared]
    if suited and call.values != "plain":
        for i in dice.choices(suited, k=dice.choice((1, 1, 2, 3))):
            args[i] = copy.deepcopy(args[i])  # `clone` may change the strides
            _spoil(_patch(args[i], dice), names(case)[i], call.values, dice)
    return args


def _span(shape, strides):
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _places(tensors, views, dice):
    """(for each tensor its storage's name, strides and offset; the least length of a storage)."""
    alike, ends, places = defaultdict(list), defaultdict(int), {}
    for i, x in tensors.items():
        alike[x.dtype, x.shape].append(i)
        places[i] = i, x.stride(), x.storage_offset()
    for i in dice.sample(list(tensors), len(tensors)):
        x = tensors[i]
        if views == "offset":
            places[i] = i, x.stride(), dice.choice((1, 3, 8, 64))
        elif views == "padded" and x.ndim:
            least = dice.choice(x.stride())
            places[i] = i, [stride * (1 + (stride >= least)) for stride in x.stride()], 0
        elif views == "pooled":
            start = ends[x.dtype] + dice.choice((0, 0, 1, 16))
            places[i] = x.dtype, x.stride(), start
            ends[x.dtype] = start + _span(x.shape, x.stride())
    for key, members in alike.items():
        shape = key[1]
        if views == "layered" and len(members) > 1:
            axis = min(len(shape), 1)
            pool = torch.empty(3, *shape[:axis], len(members), *shape[axis:], device="meta")
            parts = pool[dice.randrange(3)].unbind(axis)
            ends[key] = pool.numel()
            for i, part in zip(dice.sample(members, len(members)), parts, strict=True):
                places[i] = key, part.stride(), part.storage_offset()
        elif views == "aliased" and shape:
            strides = tensors[members[0]].stride()
            for i in members:
                places[i] = (
                    key,
                    strides,
                    strides[0] * dice.choice((0, 0, 1, dice.randrange(shape[0]))),
                )
    return places, ends


def place(values, call, device, exact=False):
    """(fresh arguments, the storages that they lie in). With `exact`, floats are float64."""
    tensors = {i: x for i, x in enumerate(values) if isinstance(x, torch.Tensor)}
    places, lengths = _places(tensors, call.views, random.Random(call.placement))
    pools, args = {}, list(values)
    for i, (name, strides, offset) in places.items():
        lengths[name] = max(lengths[name], offset + _span(tensors[i].shape, strides))
    for i, (name, strides, offset) in places.items():
        x = tensors[i]
        if name not in pools:
            dtype = torch.float64 if exact and x.dtype in WIDENED else x.dtype
            pools[name] = torch.full((lengths[name],), 1, dtype=dtype, device=device)
        view = pools[name].as_strided(x.shape, strides, offset).copy_(x)
        args[i] = view.detach() if call.views == "own" else view
    return args, list(pools.values())
