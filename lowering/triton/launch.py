"""A step as a `Kernel`. Scratch is allocated for each call, so streams share nothing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from compile_paged import torch_compat
from compile_paged.lowering import Kernel
from compile_paged.lowering.triton.plans import Call, Variants

_Launch = tuple[Callable[..., None], list[int], tuple[int, ...]]
_EVEN: frozenset[int] = frozenset()


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"  # type: ignore[no-any-return]


def kernel(variants: Variants, workspace: int, float32: bool) -> Kernel:
    """`float32` says whether its products follow torch's TF32 setting."""
    if variants.device is None:
        return functools.partial(_interpret, variants, workspace)
    device = variants.device

    @functools.lru_cache(maxsize=512)
    def prepared(
        sizes: tuple[int, ...], odd: frozenset[int], tf32: bool
    ) -> tuple[int, list[_Launch]]:
        plan = variants.plan(Call(sizes, workspace, odd, tf32))
        return plan.scratch, [
            (binary.launcher(programs), [slot for slot, _ in binary.source.pointers], values)
            for binary, programs, values in plan.launches
        ]

    def run(buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        if torch_compat.cuda_current_device() != device.index:
            with torch.cuda.device(device):
                return run(buffers, sizes)
        pointers, odd = [b.data_ptr() for b in buffers], _EVEN
        if functools.reduce(operator.or_, pointers) % 16:
            odd = frozenset(slot for slot, pointer in enumerate(pointers) if pointer % 16)
        scratch, launches = prepared(tuple(sizes), odd, float32 and tf32_allowed())
        if scratch:
            work = torch_compat.empty_strided_cuda((scratch,), (1,), torch.uint8)
            pointers.append(work.data_ptr())
        stream = torch_compat.cuda_current_stream(device.index)
        for launch, slots, values in launches:
            launch(stream, [pointers[slot] for slot in slots], values)

    return run


def _interpret(
    variants: Variants, workspace: int, buffers: Sequence[torch.Tensor], sizes: tuple[int, ...]
) -> None:
    plan = variants.plan(Call(sizes, workspace))
    # Poisoned, so that a read of scratch that nothing wrote shows in tests.
    tensors = [*buffers, torch.full((plan.scratch,), 255, dtype=torch.uint8, device="cpu")]
    for binary, programs, values in plan.launches:
        binary.interpret(programs, [tensors[slot] for slot, _ in binary.source.pointers], *values)
