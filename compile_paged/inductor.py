"""Hand a graph to Inductor in such a way that caches stay in place and reads stay in order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import corrections, ops
from compile_paged.torch_compat import (
    FallbackKernel,
    OpOverload,
    V,
    compile_fx,
    disable_autocast,
    fallback_handler,
    inductor_config,
    is_any_autocast_enabled,
    register_lowering,
    tree_leaves,
)

Runner = Callable[..., Any]


def _call(op: OpOverload, *args: Any) -> Any:
    """As any custom op, but the generated code calls its implementation."""
    call = fallback_handler(op, add_to_fallback_set=False)
    if V.graph.cpp_wrapper:
        return call(*args[:-1], ops.unquoted(args[-1]))
    before = len(V.graph.operations)
    result = call(*args)
    for node in V.graph.operations[before:]:
        if isinstance(node, FallbackKernel) and node.op_overload is op:
            node.python_kernel_name = f"torch.ops.{op}.direct"
    return result


for _op in ops.PURE.values():
    register_lowering(_op, type_promotion_kind=None)(functools.partial(_call, _op))


@register_lowering(ops.STORE, type_promotion_kind=None)
def _store(targets: list[Any], *args: Any) -> Any:
    """Inductor would otherwise sink an earlier read of the cache below the write."""
    for target in targets:
        target.realize()
        V.graph.mark_buffer_mutated(target.get_name())
    return _call(ops.STORE, targets, *args)


@contextlib.contextmanager
def _modes(needs_grad: bool) -> Iterator[None]:
    with torch.set_grad_enabled(needs_grad), disable_autocast():
        yield


def without_autocast(run: Runner, needs_grad: bool = False) -> Runner:
    """A retraced graph holds its casts already, and has one grad mode throughout."""
    if not is_any_autocast_enabled() and torch.is_grad_enabled() == needs_grad:
        return run

    @functools.wraps(run, updated=())
    def call(*args: Any) -> Any:
        with _modes(needs_grad):
            return run(*args)

    return call


def compile_original(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    hook = "post_grad_custom_post_pass"
    given = patches.get(hook, getattr(inductor_config, hook))
    patches = patches | {hook: corrections.Reinplacing(list(filter(None, tree_leaves(given))))}
    with corrections.applied():
        return compile_fx(gm, list(inputs), config_patches=patches)  # type: ignore[no-any-return]


def compile_rewritten(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    # Reordering would move a read below a write, and pay for it with a copy of the cache.
    with _modes(gm.meta["needs_grad"]):
        compiled = compile_original(gm, inputs, patches | {"reorder_for_locality": False})
    return without_autocast(compiled, gm.meta["needs_grad"])
