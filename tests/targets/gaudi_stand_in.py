"""A stand-in for Intel's bridge. It shows what we hand over, not that Gaudi's compiler takes it."""

import contextlib
import importlib.machinery
import sys
import types
from unittest import mock

import torch
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten


def runs_eagerly(node):
    """Whether bridge 1.19 would take the node out of its graph."""
    if node.op != "call_function" or not isinstance(node.target, torch._ops.OpOverload):
        return False
    name, value = node.target.__name__.split(".")[0], node.meta.get("val")
    return (
        node.target.namespace not in ("aten", "hpu")
        or name in ("index", "nonzero", "_unique2", "bincount", "addcmul", "_local_scalar_dense")
        or (name == "index_put" and None in node.args[1])
        or (name == "permute" and value.dtype == torch.int64)
        or (name in ("full", "mul") and isinstance(node.args[1], bool))
        or any(isinstance(x, float) and x != x for x in node.args)
    )


def _source(node):
    """The node whose memory this one views."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _is_read_after(old, write):
    views, later = [old], set()
    for view in views:
        views += [user for user in view.users if getattr(user.target, "is_view", False)]
        later |= {user for user in view.users if user > write and user not in views}
    return any(user.target is not aten.copy_.default for user in later)


def copied_whole(gm):
    """The caches, among the inputs that get new rows, that the bridge would overwrite whole.

    Its compiler puts an `index_copy` in place on an input, or on anything else that is no view of
    one, provided that nothing reads the old value later. Its lazy mode inserts a view that was
    written into a new copy of the base.
    """
    found = []
    for node in gm.graph.nodes:
        if node.target is aten.index_copy_.default and node.args[0].op != "placeholder":
            found.append(_source(node.args[0]))
        if node.target is aten.copy_.default and node.args[0].op == "placeholder":
            cache, write = node.args[0], _source(node.args[1])
            if write.target is not aten.index_copy.default:
                is_part = any(x in str(write.target) for x in ("scatter", "index_put"))
                is_table = cache.meta["val"].ndim == 2 and cache.meta["val"].dtype == torch.int32
                found += [cache] * (is_part and not is_table)
                continue
            while write.target is aten.index_copy.default and write.args[0] is not cache:
                if _is_read_after(_source(write.args[0]), write):
                    break
                write = _source(write.args[0])
            if write is cache or write.args[0] is not cache or _is_read_after(cache, write):
                found.append(cache)
    return [node for node in found if node.op == "placeholder"]


class HabanaParameterWrapper(torch.nn.Parameter):
    """In lazy mode a module's weights take this class when they are first looked up."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def _sharing_weights(look_up):
    def wrapping(module, name):
        found = look_up(module, name)
        if type(found) is torch.nn.Parameter:
            found.__class__ = HabanaParameterWrapper
        return found

    return wrapping


@contextlib.contextmanager
def bridge(lazy=False, name="GAUDI3"):
    """Yields a record of the graphs that were compiled or captured, and of the steps."""
    seen = types.SimpleNamespace(graphs=[], options=[], events=[])

    def record(gm, inputs):
        seen.graphs.append(gm)
        return gm.forward

    def hpu_backend(gm, inputs, **kwargs):
        seen.options.append(kwargs["options"])
        return aot_autograd(fw_compiler=record, keep_inference_input_mutations=True)(gm, inputs)

    def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False):
        """As the real one does, it returns the same result tensors from every replay."""
        forward, kept = module.forward, []
        seen.graphs.append(module)
        seen.options.append({"disable_tensor_cache": disable_tensor_cache})

        def replay(*args):
            seen.events.append("replay")
            results = forward(*args)
            kept[:] = [a.copy_(b) for a, b in zip(kept, results, strict=True)] if kept else results
            return kept

        module.forward = replay
        return module

    contents = {
        "": {},
        ".torch": {},
        ".torch.core": {"mark_step": lambda: seen.events.append("mark_step")},
        ".torch.hpu": {
            "wrap_in_hpu_graph": wrap_in_hpu_graph,
            "get_device_name": lambda: name,
            "synchronize": lambda: seen.events.append("synchronize"),
        },
        ".torch.utils": {},
        ".torch.utils.internal": {"is_lazy": lambda: lazy},
    }
    for suffix, names in contents.items():
        module = sys.modules[path] = types.ModuleType(path := f"habana_frameworks{suffix}")
        vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(path, None))
    look_up = torch.nn.Module.__getattr__
    try:
        with (
            mock.patch.object(
                torch.nn.Module, "__getattr__", _sharing_weights(look_up) if lazy else look_up
            ),
            mock.patch.dict(registry._COMPILER_FNS, hpu_backend=hpu_backend),
            mock.patch.dict(registry._BACKENDS, hpu_backend=None),
        ):
            yield seen
    finally:
        for suffix in contents:
            del sys.modules[f"habana_frameworks{suffix}"]


def _sdpa(q, k, v, mask, p, scale, is_causal, requires_backward, softmax_mode, lengths, padding):
    out = (q @ k.mT * scale + mask).softmax(-1) @ v
    return out, *(q.new_empty(0) for _ in range(3))


def _adjustment(block_max, block_sums, block_groups, batch_size, out_shape):
    groups = torch.where(block_groups < 0, batch_size, block_groups)
    index = groups.view(-1, 1, 1, 1).expand_as(block_max)
    blank = block_max.new_zeros(batch_size + 1, *block_max.shape[1:])
    top = blank.scatter_reduce(0, index, block_max, "amax", include_self=False)
    share = (block_max - top.index_select(0, groups)).exp()
    total = blank.index_add(0, groups, share * block_sums).index_select(0, groups)
    return (share / torch.maximum(total, share * block_sums)).view(out_shape)


@contextlib.contextmanager
def fused_ops():
    schemas = {
        "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p,"
        " float scale, bool is_causal, bool requires_backward, str softmax_mode,"
        " Tensor? valid_seq_len, str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)": _sdpa,
        "block_softmax_adjustment(Tensor block_max, Tensor block_sums, Tensor block_groups,"
        " int batch_size, int[] out_shape) -> Tensor": _adjustment,
    }
    with torch.library._scoped_library("hpu", "FRAGMENT") as library:
        for schema, body in schemas.items():
            name = library.define(schema)
            library.impl(name, body, "CPU")
            library.impl(name, body, "Meta")
        yield
