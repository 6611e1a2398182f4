"""An op's buffers as flat tensors, which is how a spec addresses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compile_paged.ir import scalar
from compile_paged.ir.spec import Array


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between a tensor's first and its last, inclusive."""
    if any(statically_known_true(n == 0) for n in shape):
        return 0
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions from outermost to innermost, if they leave no gap and no overlap."""
    left, order, reached = list(range(len(shape))), list[int](), 1
    while left:
        fits = (
            d
            for d in reversed(left)
            if statically_known_true(shape[d] == 1) or statically_known_true(strides[d] == reached)
        )
        if (dimension := next(fits, None)) is None:
            return None
        left.remove(dimension)
        order.insert(0, dimension)
        reached *= shape[dimension]
    return order


def flat(tensor: Tensor) -> Tensor:
    """A view of all that the tensor spans."""
    order = memory_order(tensor.shape, tensor.stride())
    if order is None:
        return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
    return (tensor if tensor.is_contiguous() else tensor.permute(order)).view(-1)


def copied(tensor: Tensor) -> Tensor:
    """A copy with the same strides. torch-mlir can allocate only what is contiguous."""
    if (order := memory_order(tensor.shape, tensor.stride())) is None:
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    copy = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(d) for d in range(len(order))])


def _layout(array: Array, arguments: Sequence[int]) -> tuple[list[int], list[int]]:
    shape = [scalar.evaluate(n, arguments) for n in array.shape]
    return shape, [scalar.evaluate(n, arguments) for n in array.strides]


def allocate(array: Array, arguments: Sequence[int], device: torch.device) -> Tensor:
    return torch.zeros(span(*_layout(array, arguments)), dtype=array.dtype, device=device)


def shaped(contents: Tensor, array: Array, arguments: Sequence[int]) -> Tensor:
    """What `allocate` returned, with the array's shape and strides."""
    shape, strides = _layout(array, arguments)
    if (order := memory_order(shape, strides)) is None:
        return contents.as_strided(shape, strides)
    result = contents.view([shape[d] for d in order])
    if order != sorted(order):
        result = result.permute([order.index(d) for d in range(len(order))])
    is_fixed = all(isinstance(n, int) for n in (*shape, *strides))
    if is_fixed and list(result.stride()) != strides:  # they differ on dimensions of one element
        return contents.as_strided(shape, strides)
    return result


def retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes. A tail too short for one element is dropped."""
    if tensor.dtype == dtype:
        return tensor
    ratio = max(dtype.itemsize // tensor.itemsize, 1)
    if ratio > 1 and not statically_known_true(tensor.shape[-1] % ratio == 0):
        tensor = tensor[..., : tensor.shape[-1] // ratio * ratio]
    return tensor.view(dtype)


def movable(dtype: torch.dtype) -> torch.dtype:
    """A type of the same width that `index_copy_` and `where` accept."""
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


class Memory:
    """Buffers by slot. With `checks`, a bad index that is used makes an `index_select` fail."""

    def __init__(
        self,
        buffers: Sequence[Tensor] | Mapping[int, Tensor],
        device: torch.device,
        checks: bool = True,
    ) -> None:
        self._buffers, self.device, self.checks = buffers, device, checks
        self.sound: Tensor | None = None  # whether every index used so far was in range

    def __getitem__(self, slot: int) -> Tensor:
        return flat(self._buffers[slot]).to(self.device)
