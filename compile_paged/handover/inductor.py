"""Hand a graph to Inductor in such a way that caches stay in place and reads stay in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from compile_paged import ops
from compile_paged.handover import corrections
from compile_paged.passes import module
from compile_paged.torch_compat import (
    FallbackKernel,
    InductorError,
    OpOverload,
    V,
    compile_fx,
    fallback_handler,
    inductor_config,
    register_lowering,
    tree_leaves,
    uncompiled,
)

Runner = Callable[..., Any]


def _call(op: OpOverload, *args: Any) -> Any:
    """As any custom op, but the generated code calls its implementation."""
    call = fallback_handler(op, add_to_fallback_set=False)
    if V.graph.cpp_wrapper:
        args = *args[:-1], ops.unquoted(args[-1])
        if op in ops.SINGLE and ops.count_results(args[-1]) == 1:
            return [fallback_handler(ops.SINGLE[op], add_to_fallback_set=False)(*args)]
        return call(*args)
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


def compile_original(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    hook = "post_grad_custom_post_pass"
    given = patches.get(hook, getattr(inductor_config, hook))
    patches = patches | {hook: corrections.Reinplacing(list(filter(None, tree_leaves(given))))}

    def attempt(is_wary: bool) -> Runner:
        with corrections.applied(is_wary):
            compiled = compile_fx(gm, list(inputs), config_patches=patches)
        # Dynamo turns itself off around our result, so Inductor's wrapper for that only costs time.
        return uncompiled(compiled)  # type: ignore[no-any-return]

    try:
        return attempt(is_wary=False)
    except InductorError:
        corrections.log.info("Inductor failed, so ops on rare types run as in eager", exc_info=True)
        return attempt(is_wary=True)


def compile_rewritten(gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Runner:
    with module.modes(gm.meta["needs_grad"]):
        # Reordering would move a read below a write, and pay for it with a copy of the cache.
        compiled = compile_original(gm, inputs, patches | {"reorder_for_locality": False})
    return module.without_autocast(compiled, gm.meta["needs_grad"])
