"""AITER without an AMD GPU.

Its Triton ops are its own code, in Triton's interpreter. Its HIP ops cannot run, so each is a
stand-in that binds its arguments to the real signature and then follows the documented contract.
"""

import ast
import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import os
import sys
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from compile_paged import ops
from compile_paged.lowering.aiter import library


def release():
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return Path(importlib.metadata.distribution("amd-aiter").locate_file("aiter"))


def checkout():
    return Path(folder, "aiter") if (folder := os.environ.get("AITER_CHECKOUT")) else None


def reshape_and_cache_flash(
    key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
):
    assert kv_cache_dtype == "auto" and slot_mapping.dtype == torch.int64
    assert len(key) == len(slot_mapping) and key_cache.stride(0) == value_cache.stride(0)
    kept, size = slot_mapping >= 0, key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert new[0].is_contiguous() and cache[0].is_contiguous()
        cache[slot_mapping[kept] // size, slot_mapping[kept] % size] = new[kept]


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
    assert kv_cache_dtype == "auto" and slot_mapping.dtype == torch.int64
    kept, size = slot_mapping >= 0, kv_cache.shape[1]
    rows = torch.cat([kv_c, k_pe], 1)[kept]
    kv_cache[slot_mapping[kept] // size, slot_mapping[kept] % size] = rows


def copy_blocks(key_caches, value_caches, block_mapping):
    """One of the orders in which the real pairs may race."""
    assert len(key_caches) == len(value_caches) and block_mapping.dtype == torch.int64
    for cache in key_caches + value_caches:
        assert cache.is_contiguous() and cache[0].nbytes == key_caches[0][0].nbytes
        for source, target in block_mapping.tolist():
            cache[target] = cache[source]


def swap_blocks(src, dst, block_mapping):
    assert src.is_contiguous() and dst.is_contiguous() and block_mapping.dtype == torch.int64
    for source, target in block_mapping.tolist():
        dst[target] = src[source]


def _unpacked(cache):
    pages, size, row = cache.shape
    raw = cache.view(torch.uint8).view(pages, -1)
    values, scales = raw.split([size * (row - 4), size * 4], 1)
    return values.view(pages, size, -1), scales.view(torch.float32), size


def indexer_k_quant_and_cache(k, kv_cache, slot_mapping, quant_block_size, scale_fmt):
    assert k.is_contiguous() and quant_block_size == k.shape[1] and scale_fmt == "ue8m0"
    values, scales, size = _unpacked(kv_cache)
    fp8 = library.FP8[library.architecture()]
    k, slots = k[slot_mapping >= 0].float(), slot_mapping[slot_mapping >= 0]
    largest = k.nan_to_num(0.0).abs().amax(1).clamp(min=1e-4)
    scale = (largest / torch.finfo(fp8).max).log2().ceil().exp2()
    values[slots // size, slots % size] = (k * (1 / scale)[:, None]).to(fp8).view(torch.uint8)
    scales[slots // size, slots % size] = scale


def cp_gather_indexer_k_quant_cache(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens):
    assert block_table.dtype == cu_seq_lens.dtype == torch.int32 and cu_seq_lens[-1] == len(dst_k)
    values, scales, size = _unpacked(kv_cache)
    rows = torch.arange(len(dst_k), dtype=torch.int32)
    request = torch.searchsorted(cu_seq_lens, rows, right=True) - 1
    position = rows - cu_seq_lens[request]
    entry = request * block_table.shape[1] + position // size
    pages = block_table.as_strided([int(entry.max()) + 1], [1])[entry]
    dst_k[:], dst_scale[:, 0] = values[pages, position % size], scales[pages, position % size]


def top_k_per_row_prefill(
    logits, rowStarts, rowEnds, indices, values, numRows, stride0, stride1, k
):
    assert (numRows, stride0, stride1) == (len(logits), *logits.stride()) and values is None
    indices.fill_(-1)
    for row, (start, end) in enumerate(zip(rowStarts.tolist(), rowEnds.tolist(), strict=True)):
        best = logits[row, start:end].topk(min(k, end - start)).indices + start
        indices[row, : len(best)] = best.sort().values


HIP_OPS = {
    "cache": [
        reshape_and_cache_flash,
        concat_and_cache_mla,
        copy_blocks,
        swap_blocks,
        indexer_k_quant_and_cache,
        cp_gather_indexer_k_quant_cache,
    ],
    "topk": [top_k_per_row_prefill],
}


def _bound_to(definition, stand_in):
    names, optional = [a.arg for a in definition.args.args], len(definition.args.defaults)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    defaults = [empty] * (len(names) - optional) + [None] * optional
    pairs = zip(names, defaults, strict=True)
    signature = inspect.Signature([inspect.Parameter(n, kind, default=d) for n, d in pairs])
    return functools.wraps(stand_in)(lambda *a, **k: stand_in(**signature.bind(*a, **k).arguments))


def _module(name, path=None, **contents):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents, __path__=[str(path)] if path else [])
    return module


def _widening_bfloat16(dot):
    """The interpreter multiplies bfloat16's bits as if they were integers."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    return lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


@contextlib.contextmanager
def calling(wrapper):
    """Send every call of an AITER op through `wrapper(op, ...)`."""
    find = library.op

    def forget_kernels():  # they hold the ops that they were built with
        ops._kernel.cache_clear()
        ops._kernels.cache_clear()

    forget_kernels()
    with mock.patch.object(library, "op", lambda name: functools.partial(wrapper, find(name))):
        yield
    forget_kernels()


@contextlib.contextmanager
def installed(root, arch="gfx950"):
    """Make the package at `root` importable. Yields a count of the calls to its ops."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.interpreter import InterpreterBuilder

    calls = Counter()

    def counted(op, *args, **kwargs):
        calls[op.__name__] += 1
        return op(*args, **kwargs)

    dtypes = _module("aiter.dtypes", fp8=library.FP8[arch])
    aiter = _module("aiter", root, dtypes=dtypes)  # its initialiser needs ROCm
    for name in ("jit", "jit.utils", "ops.triton._triton_kernels.flash_attn_triton_amd"):
        _module(f"aiter.{name}", root.joinpath(*name.split(".")))
    _module("aiter.jit.utils.chip_info", get_gfx=lambda: "unknown")
    _module("aiter.ops.triton.utils.device_info", get_num_sms=lambda: 2, get_num_xcds=lambda: 1)
    _module("aiter.ops.triton._gluon_kernels")  # the interpreter cannot run Gluon
    if not (root / "_version.py").exists():  # a build writes it
        _module("aiter._version", __version__=library.RECENT)
    for file, stand_ins in HIP_OPS.items():
        tree = ast.parse((root / "ops" / f"{file}.py").read_text())
        definitions = {d.name: d for d in tree.body if isinstance(d, ast.FunctionDef)}
        for stand_in in stand_ins:
            if stand_in.__name__ in definitions:
                setattr(
                    aiter, stand_in.__name__, _bound_to(definitions[stand_in.__name__], stand_in)
                )
    gpu = types.SimpleNamespace(get_current_target=lambda: GPUTarget("hip", arch, 64))
    dot = _widening_bfloat16(InterpreterBuilder.create_dot)
    library.absent.cache_clear()
    try:
        with (
            mock.patch.object(driver, "_active", gpu),
            mock.patch.object(InterpreterBuilder, "create_dot", dot),
            calling(counted),
        ):
            yield calls
    finally:
        library.absent.cache_clear()
        for name in [n for n in sys.modules if n.partition(".")[0] == "aiter"]:
            del sys.modules[name]
