"""Every private name of torch that we use, and what the compiler sees of its versions.

It imports nothing of ours. Names that are slow to import, or that only some builds of torch have,
are listed in `_ON_DEMAND` and found when first asked for.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import convert_frame as convert_frame
from torch._dynamo import eval_frame as eval_frame
from torch._dynamo import lookup_backend as lookup_backend
from torch._dynamo import maybe_mark_dynamic as maybe_mark_dynamic
from torch._dynamo import pgo as pgo
from torch._dynamo import register_backend as register_backend
from torch._dynamo.eval_frame import OptimizedModule as OptimizedModule
from torch._dynamo.eval_frame import innermost_fn as innermost_fn
from torch._dynamo.exc import BackendCompilerFailed as BackendCompilerFailed
from torch._dynamo.exc import RestartAnalysis as RestartAnalysis
from torch._dynamo.source import AttrSource
from torch._dynamo.source import ConstantSource as ConstantSource
from torch._dynamo.symbolic_convert import graph_break_log, tls
from torch._dynamo.variables import TensorVariable
from torch._guards import TracingContext as TracingContext
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._guards import tracing as tracing
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options as list_mode_options
from torch._inductor import list_options as list_options
from torch._logging import trace_structured as trace_structured
from torch._logging._internal import trace_log as trace_log
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as ELEMENTWISE_TYPE_PROMOTION_KIND
from torch._prims_common import elementwise_dtypes as elementwise_dtypes
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize as dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._sympy.functions import FloorDiv as FloorDiv
from torch.utils._sympy.interp import sympy_interp as sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis as PythonReferenceAnalysis

tree_leaves = pytree.tree_leaves
tree_map_only = pytree.tree_map_only
LazyGraphModule = _LazyGraphModule
DispatchKey = torch._C.DispatchKey
check = torch._check
set_grad_enabled = torch._C._set_grad_enabled
is_wrapper_subclass = is_traceable_wrapper_subclass
disable_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
cached_code = eval_frame._debug_get_cache_entry_list
make_fx_on_fakes = functools.partial(make_fx, tracing_mode="fake", _allow_non_fake_inputs=True)
EXTENSION_FILE = torch._C.__file__  # the library that links torch's own OpenMP

_ON_DEMAND = {
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "FallbackKernel": "torch._inductor.ir:FallbackKernel",
    "GraphLowering": "torch._inductor.graph:GraphLowering",
    "InductorError": "torch._inductor.exc:InductorError",
    "InvalidCxxCompiler": "torch._inductor.exc:InvalidCxxCompiler",
    "LoweringException": "torch._inductor.exc:LoweringException",
    "V": "torch._inductor.virtualized:V",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "core_decompositions": "torch._decomp:_core_aten_decompositions_post_autograd",
    "cuda_current_device": "torch._C:_cuda_getDevice",
    "cuda_current_stream": "torch._C:_cuda_getCurrentRawStream",
    "decomposition_table": "torch._decomp:decomposition_table",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "fallback_handler": "torch._inductor.lowering:fallback_handler",
    "flex_attention": "torch._higher_order_ops.flex_attention:flex_attention",
    "flex_scores": "torch._higher_order_ops.flex_attention:_math_attention_inner",
    "get_cpp_compiler": "torch._inductor.cpp_builder:get_cpp_compiler",
    "get_node_storage": "torch._inductor.fx_utils:get_node_storage",
    "register_lowering": "torch._inductor.lowering:register_lowering",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = pkgutil.resolve_name(_ON_DEMAND[name])
    return globals()[name]


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute for real, in the middle of a trace."""
    with fake_tensor.unset_fake_temporarily(), _disable_current_modes():
        yield


@contextlib.contextmanager
def inductor_with(lowering: type, always_matched: HigherOrderOperator) -> Iterator[None]:
    """Inductor with another `GraphLowering`, and an op that its patterns see on any dtype."""
    name = "torch._inductor.pattern_matcher.fallback_node_due_to_unsupported_type"
    is_skipped = pkgutil.resolve_name(name)

    def skips(node: torch.fx.Node, **how: Any) -> bool:
        return node.target is not always_matched and is_skipped(node, **how)

    with mock.patch(name, skips), mock.patch("torch._inductor.compile_fx.GraphLowering", lowering):
        yield


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Autocast would otherwise keep the fake casts of weights."""
    was = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was)


_from_cache = FakeTensorMode._get_output_tensor_from_cache_entry


def _view_from_cache(mode: FakeTensorMode, *found: Any) -> Any:
    """Torch allocates a cached view and then moves it, and sizes a symbolic storage for each."""
    _, entry, key, _, args = found
    layout, base = entry.metadata, None if entry.view_idx is None else args[entry.view_idx]
    is_plain = base is not None and not (base.is_complex() or base.is_neg() or layout.is_neg)
    if base is None or not is_plain or layout.dtype != base.dtype:
        return _from_cache(mode, *found)
    shape, strides, (offset,) = (
        [n if isinstance(n, int) else n.extract(key, mode.shape_env) for n in sizes]
        for sizes in (layout.shape, layout.stride, [layout.storage_offset])
    )
    with no_python_dispatcher(), fake_tensor.in_kernel_invocation_manager(mode):
        view = torch.ops.aten.as_strided.default(base, shape, strides, offset)
    return FakeTensor(mode, view, layout.device)


@contextlib.contextmanager
def quick_tracing() -> Iterator[None]:
    """Work out each sum, product or comparison of sizes once, and not again in every layer.

    Nor is each tensor's memory format worked out, for `tensor_meta`, which nobody reads, or for a
    cache key, which holds the strides as well.
    """
    known: dict[Any, Any] = {}
    symbols = functools.cache(lambda x: x.free_symbols)
    tracer = functools.partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY)

    def remembering(method: Any) -> Any:
        def call(a: SymNode, b: SymNode) -> Any:
            if a._hint is None or b._hint is None:  # it depends on data, so it may be rebound
                return method(a, b)
            key = method, a._expr, a.pytype, b._expr, b.pytype, id(a.shape_env), tracer()
            if (result := known.get(key)) is None:
                result = known[key] = method(a, b)
            return result

        return call

    def maybe_as_int(a: Any) -> int | None:
        x = a._expr
        if not x.is_Integer and not a.shape_env.replacements.keys().isdisjoint(symbols(x)):
            x = a.expr
        return int(x) if x.is_Integer else None

    def wrap_int(a: SymNode, n: int, wrap: Any = SymNode.wrap_int) -> SymNode:
        if (key := (n, id(a.shape_env))) not in known:
            known[key] = wrap(a, n)
        return known[key]  # type: ignore[no-any-return]

    names = ["add", "sub", "mul", "int_floordiv", "mod", "sym_max", "sym_min", "and_", "or_"]
    names += ["eq", "ne", "lt", "le", "gt", "ge"]
    methods = {f"_{name}": remembering(getattr(SymNode, f"_{name}")) for name in names}
    methods |= {"maybe_as_int": maybe_as_int, "wrap_int": wrap_int}
    describing = "torch.fx.experimental.proxy_tensor._extract_tensor_metadata"
    with (
        mock.patch.multiple(SymNode, **methods),
        mock.patch(describing, lambda x: None),
        mock.patch.object(fake_tensor, "suggest_memory_format", lambda x: torch.contiguous_format),
        mock.patch.object(FakeTensorMode, _from_cache.__name__, _view_from_cache),
    ):
        yield


def global_state() -> tuple[Any, ...]:
    """This build of torch, and its settings that change what a graph means."""
    state = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
    settings = torch.is_inference_mode_enabled(), torch.get_default_device()
    return torch.__version__, torch.version.git_version, state, *settings


def is_cacheable(gm: GraphModule, patches: dict[str, Any]) -> bool:
    """Whether caches are on, and the graph calls only functions that torch vouches for."""
    from torch._functorch._aot_autograd import autograd_cache

    with inductor_config.patch(patches):
        try:
            autograd_cache.check_cacheable(gm)
        except autograd_cache.BypassAOTAutogradCache:
            return False
        return bool(autograd_cache.should_use_local_autograd_cache())


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def hint(n: int | torch.SymInt) -> int:
    """Its value in the traced call, without a guard."""
    return n if isinstance(n, int) else n.node.hint


def real_object(x: Any) -> Any:
    """What a stand-in for a device mesh, say, stands for. Older versions have none."""
    return getattr(x, "real_obj", x)


def is_watched() -> bool:
    """Whether a profiler or a dispatch mode wants to see each op."""
    profiled = torch.autograd.profiler._is_profiler_enabled
    return bool(profiled or torch._C._len_torch_dispatch_stack())


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def view_base(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given."""
    return fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)


def unregister_buffers(gm: GraphModule) -> None:
    """Make them plain attributes: AOTAutograd refuses constants that are buffers."""
    for name in list(gm._buffers):
        object.__setattr__(gm, name, gm._buffers.pop(name))


def inherit_source(old: torch.fx.Node, new: torch.fx.Node, path: tuple[str, ...] = ()) -> None:
    """Pass on where an input, or its attribute at `path`, is from, and if its address is static."""
    source = getattr(old, "_dynamo_source", None)
    new._dynamo_source = source and functools.reduce(AttrSource, path, source)  # type: ignore[attr-defined]
    new.meta["tensor_dict"] = old.meta.get("tensor_dict", {})


def inherit_notes(old: GraphModule, new: GraphModule) -> None:
    """Pass on what Dynamo noted about a graph."""
    new.compile_subgraph_reason = getattr(old, "compile_subgraph_reason", None)  # type: ignore[assignment]
    new.meta.update(old.meta)
    new._param_name_to_source = getattr(old, "_param_name_to_source", {})  # type: ignore[assignment]


def source_name(placeholder: Node) -> str:
    """Where Dynamo found an input, as in `L['self']._buffers['k_cache']`, if it says."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source.name if source else ""


def ending_break(gm: GraphModule) -> tuple[str, str] | None:
    """Dynamo's reason for the graph break that ended `gm`, and its "file:line"."""
    why = getattr(gm, "compile_subgraph_reason", None)
    if why is None or not why.graph_break or not why.user_stack:
        return None
    return why.reason, f"{why.user_stack[-1].filename}:{why.user_stack[-1].lineno}"


def current_compiler() -> Any:
    """Dynamo's wrapper of the backend that it traces for. Each `torch.compile` has its own."""
    frame = getattr(tls, "current_tx", None)
    return frame and frame.output.compiler_fn


def disabled_call() -> tuple[Any, dict[str, torch.Tensor]] | None:
    """During a break at a `torch.compiler.disable` function: that function, and its tensors."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    for call in (x for x in reversed(frames) if "args" in x and "kwargs" in x):
        callee = getattr(call.get("func", call.get("self")), "__dict__", {})
        function = callee.get("fn", callee.get("value"))
        if inspect.isfunction(function) and hasattr(function, "_torchdynamo_disable"):
            names = getattr(inspect.unwrap(function), "__code__", function.__code__).co_varnames
            given = dict(zip(names, call["args"], strict=False)) | call["kwargs"]
            tensors = ((n, x.realize()) for n, x in given.items() if isinstance(x, TensorVariable))
            examples = {n: _outline(x.as_proxy().node.meta["example_value"]) for n, x in tensors}
            return inspect.unwrap(function), examples
    return None


def _outline(fake: torch.Tensor) -> torch.Tensor:
    """Its sizes can be compared without a guard. One that depends on data counts as 2."""
    return torch.empty([hint(n) or 2 for n in fake.shape], dtype=fake.dtype, device="meta")


def on_graph_break(backend: str, notify: Callable[[str, str, Any, Any], None]) -> None:
    """From now on, tell of each graph break under a backend, whether or not the log is on.

    A break in a loop leaves no graph, so the backend is never called and the log is the only
    witness. `notify` takes the reason, "file:line", the function's arguments and the options.
    """
    log: Any = graph_break_log.debug

    def debug(text: str, *args: Any, **how: Any) -> None:
        log(text, *args, **{"stacklevel": 2} | how)
        if getattr(compiler := current_compiler(), "__name__", None) != backend:
            return
        pattern = r"in user code at (.*?:\d+)\nGraph Break Reason: (.*)"
        if logged := re.search(pattern, text % args if args else text, re.DOTALL):
            options = getattr(compiler, "kwargs", {}).get("options")
            notify(logged[2], logged[1], tls.current_tx.f_locals, options)

    graph_break_log.debug = debug  # type: ignore[assignment, method-assign]
