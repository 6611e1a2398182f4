"""Hand a graph to Inductor in such a way that caches stay in place and reads stay in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compile_paged import ops
from compile_paged.reinplacing import Corrections
from compile_paged.torch_compat import (
    FallbackKernel,
    OpOverload,
    V,
    as_retraced,
    compile_fx,
    fallback_handler,
    inductor_config,
    is_any_autocast_enabled,
    register_lowering,
    tree_leaves,
)

Runner = Callable[..., Any]


def _call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """As any custom op, but the generated code calls its implementation."""
    before = len(V.graph.operations)
    result = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    for node in V.graph.operations[before:]:
        if isinstance(node, FallbackKernel) and node.op_overload is op:
            node.python_kernel_name = f"torch.ops.{op}.direct"
    return result


for _op in ops.PURE.values():
    register_lowering(_op, type_promotion_kind=None)(functools.partial(_call, _op))


@register_lowering(ops.STORE, type_promotion_kind=None)
def _store(targets: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Inductor would otherwise sink an earlier read of the cache below the write."""
    for target in targets:
        target.realize()
        V.graph.mark_buffer_mutated(target.get_name())
    return _call(ops.STORE, targets, *args, **kwargs)


def without_autocast(run: Runner) -> Runner:
    """A retraced graph holds its casts already, and has no gradients."""
    if not is_any_autocast_enabled() and not torch.is_grad_enabled():
        return run

    @functools.wraps(run, updated=())
    def call(*args: Any) -> Any:
        with as_retraced():
            return run(*args)

    return call


def compile_original(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    hook = "post_grad_custom_post_pass"
    given = patches.get(hook, getattr(inductor_config, hook))
    patches = patches | {hook: Corrections(list(filter(None, tree_leaves(given))))}
    return compile_fx(gm, list(inputs), config_patches=patches)  # type: ignore[return-value]


def compile_rewritten(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    # Reordering would move a read below a write, and pay for it with a copy of the cache.
    with as_retraced():
        compiled = compile_original(gm, inputs, patches | {"reorder_for_locality": False})
    return without_autocast(compiled)
