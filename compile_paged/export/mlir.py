"""Export to MLIR, through torch-mlir."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import sympy
from torch import Tensor

from compile_paged.export import importer
from compile_paged.torch_compat import pytree

if TYPE_CHECKING:
    from compile_paged.export.capture import Captured

Dynamic = Mapping[int, Mapping[int, str]]
OUTPUT_TYPES = ("torch", "torch-expanded", "linalg-on-tensors")


def _check_dynamic(dynamic: Dynamic, tensors: Sequence[Tensor]) -> None:
    if not isinstance(dynamic, Mapping) or not all(
        isinstance(x, Mapping) for x in dynamic.values()
    ):
        example = "{0: {0: 'batch'}, 3: {0: 'batch', 1: 'width'}}"
        raise TypeError(f"`dynamic` must be like {example}, not {dynamic!r}")
    sizes: dict[str, int] = {}
    for number, names in dynamic.items():
        if number not in range(len(tensors)):
            raise ValueError(f"`dynamic` names tensor {number!r}, but {len(tensors)} were passed")
        shape = tuple(tensors[number].shape)
        for d, name in names.items():
            if d not in range(len(shape)) or shape[d] < 2:
                raise ValueError(
                    f"dimension {d!r} of tensor {number}, of shape {shape}, cannot be dynamic: "
                    "it must exist and be at least 2 in the example"
                )
            if sizes.setdefault(name, shape[d]) != shape[d]:
                raise ValueError(f"{name!r} is both {sizes[name]} and {shape[d]} in the example")


def _check_guards(captured: Captured, dynamic: Dynamic) -> None:
    """A module has no guards, so one that fixes a size is an error and any other a warning."""
    from compile_paged.export.sizes import formula

    inputs = captured.graph.graph.find_nodes(op="placeholder")
    names = {s: sympy.Symbol(str(dynamic[i][d])) for s, (i, d) in captured.places.items()}
    now = {s: formula(inputs[i].meta["val"].shape[d]) for s, (i, d) in captured.places.items()}
    if fixed := [f"{names[s]} to {size}" for s, size in now.items() if size.is_number]:
        raise ValueError(
            f"the function fixes {', '.join(fixed)}; leave it out of `dynamic`, or name every "
            "dimension that must equal it"
        )
    if limits := dict.fromkeys(str(guard.xreplace(names)) for guard in captured.guards):
        warnings.warn(f"the module is valid only where {' and '.join(limits)}", stacklevel=3)


def export_mlir(
    fn: Callable[..., Any],
    *args: Any,
    output_type: str = "torch",
    dynamic: Dynamic | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`fn(*args)` as a torch-mlir `Module`; `str` gives its text. `args` are left unchanged.

    Its `main` takes the tensors in `args`, then any other tensor that `fn` changes. It returns the
    tensors that `fn` returns, then the new value of each argument listed in `paged.updates`.
    `dynamic` names dimensions, by tensor and position: `{0: {0: "batch"}}`.
    """
    from compile_paged.export import capture  # slow to import
    from compile_paged.lowering.aten.memory import memory_order

    if output_type not in OUTPUT_TYPES:
        raise ValueError(f"unknown output_type {output_type!r}; choose from {OUTPUT_TYPES}")
    settings = capture.settings(options, "reference", "export_mlir")
    leaves, structure = pytree.tree_flatten((args, {}))
    tensors = [x.new_empty(x.shape) for x in leaves if isinstance(x, Tensor)]  # values: no strides
    dynamic = {} if dynamic is None else dynamic
    _check_dynamic(dynamic, tensors)
    if reason := importer.absent():
        raise ImportError(f"export_mlir cannot run here: {reason}")
    captured = capture.capture(
        capture.of_tensors(fn, leaves, structure), tensors, dynamic, settings
    )
    if any(memory_order(x.shape, x.stride()) is None for x in captured.state):
        raise ValueError("the function holds a tensor with gaps in it; pass that as an argument")
    count = len(tensors)
    kept = [*range(count), *(i for i in captured.written if i >= count)]

    def fill(given: Sequence[Tensor]) -> list[Any]:
        inputs = captured.inputs(given[:count])
        for i, x in zip(kept, given, strict=True):
            inputs[i] = x
        return inputs

    module = importer.module(captured.graph, kept, fill, output_type)
    _check_guards(captured, dynamic)
    _note_updates(module, [kept.index(i) for i in captured.written])
    return module


def _note_updates(module: Any, numbers: list[int]) -> None:
    from torch_mlir import ir

    with module.context:
        module.operation.attributes["paged.updates"] = ir.DenseI64ArrayAttr.get(numbers)
