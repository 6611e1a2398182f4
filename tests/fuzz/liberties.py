"""What docs/semantics.md lets differ from eager, each as another way to run the program.

Ordinary values in an unedited program never need these, and are not given them.
"""

import copy

import torch
from torch import inf
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
SKIPPABLE, BEST = -9984, 4992


def _absorbing(a, b):
    """`a @ b`, where zero times anything is zero."""
    a, b = a.double(), b.double()

    def meet(x, y):
        return x.double() @ y.double() > 0

    def infinite(b):
        left = meet(a.isposinf(), b > 0) | meet(a.isneginf(), b < 0)
        return torch.where(left | meet(a > 0, b.isposinf()) | meet(a < 0, b.isneginf()), inf, 0)

    total = a.nan_to_num(0, 0, 0) @ b.nan_to_num(0, 0, 0) + infinite(b) - infinite(-b)
    return total.masked_fill(meet(a.isnan(), b != 0) | meet(a != 0, b.isnan()), torch.nan)


class Skipping(TorchDispatchMode):
    """A masked slot is skipped: its zero weight hides NaN and infinity, and a fill stays.

    With `pointwise`, any factor of zero may be such a weight, and not only a matrix product's.
    """

    def __init__(self, pointwise):
        super().__init__()
        self.pointwise = pointwise

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        a, b = (*args, None, None)[:2]
        a = a.clone() if name in ("add_", "mul_", "div_") else a
        result = op(*args, **kwargs or {})
        if (
            not isinstance(b, torch.Tensor)
            or not getattr(result, "dtype", torch.int).is_floating_point
        ):
            return result
        if name in ("mm", "bmm"):
            result.copy_(torch.where(result.isnan(), _absorbing(a, b), result))
        elif name in ("div", "div_") and self.pointwise and b.shape[-1:] > (1,):  # one for each key
            result.masked_fill_(result.isnan() & (a == 0), 0)
        elif name in ("mul", "mul_") and self.pointwise:
            result.masked_fill_(result.isnan() & ((a == 0) | (b == 0)), 0)
        elif name in ("add", "add_"):
            result.copy_(torch.where((b <= SKIPPABLE) & ~(a < BEST), b, result))
        return result


class Repeats(TorchDispatchMode):
    """Notes whether a write names one slot twice, which leaves its value unspecified."""

    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__.removesuffix("_")
        if name in ("index_put", "index_copy", "scatter") and isinstance(args[-1], torch.Tensor):
            counts = torch.zeros(args[0].shape, device=args[0].device)
            ones = torch.ones(args[-1].shape, device=counts.device)
            if name == "index_put":
                counts = aten.index_put(counts, args[1], ones, True)
            else:
                add = counts.index_add if name == "index_copy" else counts.scatter_add
                counts = add(*args[1:3], ones)
            self.found |= bool((counts > 1).any())
        return op(*args, **kwargs or {})


class Unconvertible(TorchDispatchMode):
    """Notes whether a float that int32 cannot hold becomes an integer, which one is unspecified."""

    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_conversion = op is aten._to_copy.default and args[0].is_floating_point()
        if is_conversion and not result.is_floating_point() and result.dtype != torch.bool:
            self.found |= not (args[0].float().abs() < 2**31).all()
        return result


class InfiniteScores(TorchDispatchMode):
    """Notes whether infinity is exponentiated, after which a sum may be NaN and not infinite."""

    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("exp", "exp2"):
            self.found |= bool((args[0] == inf).any())
        return op(*args, **kwargs or {})


class Jitter(TorchDispatchMode):
    """Gives each product a rounding error at random, and notes the largest that is finite."""

    def __init__(self, dtype, seed):
        super().__init__()
        self.step, self.dice = torch.finfo(dtype).eps, torch.Generator().manual_seed(seed)
        self.largest = 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_product = op.overloadpacket.__name__ in ("mm", "bmm", "sum")
        if not is_product or result.dtype != torch.float64 or not result.numel():
            return result
        self.largest = max(self.largest, result.nan_to_num(0, 0, 0).abs().max().item())
        errors = 2 * torch.rand(result.shape, generator=self.dice).to(result) - 1
        return result.mul_(1 + self.step * errors)


def nudged(values, seed):
    """Floats moved by a rounding error or two. What that changes, no order of summing could fix."""
    dice = torch.Generator().manual_seed(seed)

    def nudge(x):
        step = max(torch.finfo(x.dtype).eps, 4e-7)
        return (x.double() * (1 + step * (2 * torch.rand(x.shape, generator=dice) - 1))).to(x.dtype)

    floats = (torch.float32, torch.float16, torch.bfloat16)
    return [
        copy.deepcopy(x).copy_(nudge(x)) if getattr(x, "dtype", None) in floats else x
        for x in values
    ]
