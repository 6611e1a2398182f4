"""The `torch.ops.paged` operators. Each takes base tensors, sizes, and its program as text."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compile_paged import lowering, torch_compat
from compile_paged.ir import codec, scalar
from compile_paged.ir.spec import KINDS, Array, Program, Step
from compile_paged.lowering.fallible import Fallible

Ints = tuple[int, ...]
Layout = tuple[Ints, Ints, torch.dtype]
Plan = tuple[Ints, list[Layout], int, list[tuple[int, Ints]]]

_library = torch.library.Library("paged", "DEF")
_CPU = torch.device("cpu")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


def _layout(array: Array, arguments: Sequence[int]) -> Layout:
    shape, strides = (
        tuple(scalar.evaluate(n, arguments) for n in x) for x in (array.shape, array.strides)
    )
    return shape, strides, array.dtype


@functools.cache
def _kernel(
    step: Step, target: str, device: torch.device, workspace: int, strict: bool
) -> Fallible:
    return Fallible(step, target, device, workspace, strict)


def unquoted(text: str) -> str:
    """An equal program for Inductor's C++ wrapper, which does not escape strings."""
    return text.replace('"', "`")


@functools.lru_cache(maxsize=4096)
def _program(text: str) -> Program:
    return codec.decode(text.replace("`", '"'))


def count_results(text: str) -> int:
    return len(_program(text).outputs)


@functools.lru_cache(maxsize=4096)
def _kernels(text: str, device: torch.device) -> list[lowering.Kernel]:
    program = _program(text)
    pairs = zip(program.steps, program.targets, strict=True)
    return [_kernel(*pair, device, program.workspace, program.strict).launch for pair in pairs]


@functools.lru_cache(maxsize=4096)
def _plans(text: str) -> Callable[[Ints], Plan]:
    """Only recent sizes are kept: a cache that grows sets off Python's collector while serving."""
    return functools.lru_cache(maxsize=16)(functools.partial(_plan, _program(text)))


def _plan(program: Program, arguments: Ints) -> Plan:
    sizes = tuple(scalar.evaluate(e, arguments) for e in program.sizes)
    layouts = [_layout(array, arguments) for array in program.outputs + program.scratch]
    strides = [(i, tuple(scalar.evaluate(n, arguments) for n in x)) for i, x in program.computed]
    return sizes, layouts, len(program.outputs), strides


def device_of(values: Sequence[Any]) -> torch.device:
    """Index tensors and scalars may sit on the CPU beside a cache that does not."""
    return next((x.device for x in values if isinstance(x, Tensor) and not x.is_cpu), _CPU)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """All that the tensor spans, since addresses follow its strides."""
    if tensor.numel() == 1:  # by value: a copy would wait for the device, and cannot be captured
        return torch.full((1,), tensor.item(), dtype=tensor.dtype, device=device)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).to(device)


def _empty(device: torch.device, shape: Ints, strides: Ints, dtype: torch.dtype) -> Tensor:
    if device.type == "cuda" and device.index == torch_compat.cuda_current_device():
        return torch_compat.empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _restrided(tensor: Tensor, strides: Ints) -> Tensor:
    """An update in place that is made functional, or a decomposition, may change the strides."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(a == b or n == 1 for n, a, b in axes):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _run(
    tensors: list[Tensor], arguments: Sequence[int], text: str, device: torch.device
) -> list[Tensor]:
    """Leaves in `tensors` the copies that it had to make."""
    sizes, layouts, count, computed = _plans(text)(tuple(arguments))
    for slot, strides in computed:
        if tensors[slot].stride() != strides:
            tensors[slot] = _restrided(tensors[slot], strides)
    arrays = [_empty(device, *layout) for layout in layouts]
    buffers = [t if t.device == device else _moved(t, device) for t in tensors] + arrays
    for kernel in _kernels(text, device):
        kernel(buffers, sizes)
    return arrays[:count]


def _pure(inputs: list[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    return _run([*inputs], sizes, program, device_of(inputs))


def _pure_fake(inputs: list[Tensor], sizes: Sequence[int], program: str) -> list[Tensor]:
    layouts = (_layout(array, sizes) for array in _program(program).outputs)
    device = device_of(inputs)
    return [torch.empty_strided(*layout, dtype=t, device=device) for *layout, t in layouts]


def _store(targets: list[Tensor], inputs: list[Tensor], sizes: Sequence[int], program: str) -> None:
    _run(tensors := [*targets, *inputs], sizes, program, targets[0].device)
    for target, written in zip(targets, tensors, strict=False):
        if written is not target:
            target.copy_(written)


def _define(name: str, schema: str, real: Any, fake: Any) -> torch_compat.OpOverload:
    _library.define(name + schema, tags=_TAGS)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"paged::{name}", fake, lib=_library)
    op = operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.paged)

    def direct(*args: Any) -> Any:
        """For compiled code. The dispatcher is a third of a call's time, so only tools get it."""
        return op(*args) if torch_compat.is_watched() else real(*args)

    op.direct = direct
    return op  # type: ignore[no-any-return]


_ARGUMENTS = "Tensor[] inputs, SymInt[] sizes, str program"
PURE = {
    kind: _define(kind, f"({_ARGUMENTS}) -> Tensor[]", _pure, _pure_fake)
    for kind in (*KINDS, "mask_bounds")
    if kind not in ("cache_write", "block_copy")
}
SINGLE = {
    op: _define(
        f"{kind}.single",
        f"({_ARGUMENTS}) -> Tensor",
        lambda *args: _pure(*args)[0],
        lambda *args: _pure_fake(*args)[0],
    )
    for kind, op in PURE.items()
}
"""For Inductor's C++ wrapper, which takes a list of one result for that result."""
STORE = _define("store", f"(Tensor(a!)[] targets, {_ARGUMENTS}) -> ()", _store, lambda *args: None)

_sdpa = torch.nn.functional.scaled_dot_product_attention
SDPA = _define(
    "sdpa",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " bool is_causal=False, *, Scalar? scale=None, bool enable_gqa=False) -> Tensor",
    _sdpa,
    _sdpa,
)
"""Stands for SDPA while the passes run. None is left in a graph that runs."""
