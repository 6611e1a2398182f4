"""AITER without an AMD GPU.

Its Triton ops are its own code, in Triton's interpreter, behind checks of what only a GPU would
refuse. Its HIP ops cannot run, so each is registered with PyTorch under the schema that AITER
gives it, and does what its C++ does.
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
import typing
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from compile_paged import ops
from compile_paged.lowering.aiter import library


def release():
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return Path(importlib.metadata.distribution("amd-aiter").locate_file("aiter"))


def checkout():
    return Path(folder, "aiter") if (folder := os.environ.get("AITER_CHECKOUT")) else None


ROOTS = {"release": release(), "checkout": checkout()}
MARKS = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NaN in Triton's interpreter
    pytest.mark.filterwarnings("error:backend 'paged'"),  # a fall-back would hide a bad call
]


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
    assert kv_cache.shape[2] == kv_c.shape[1] + k_pe.shape[1]
    if kv_c.shape[1] % 8 == k_pe.shape[1] % 8 == 0:  # RoPE has only the latent's threads
        k_pe = k_pe[:, : min(kv_c.shape[1], 1024)]
    rows = torch.cat([kv_c, k_pe], 1)[kept]
    kv_cache[slot_mapping[kept] // size, slot_mapping[kept] % size, : rows.shape[1]] = rows


def copy_blocks(key_caches, value_caches, block_mapping):
    """The schema lets only tensors through, and the binding behind it takes only lists."""
    raise TypeError(f"copy_blocks: key_caches needs to be a list, not {type(key_caches)}")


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
    assert k.is_contiguous() and quant_block_size == k.shape[1] == 128
    assert slot_mapping.dtype == torch.int64
    values, scales, size = _unpacked(kv_cache)
    fp8 = library.FP8[library.architecture()]
    k, slots = k[slot_mapping >= 0].float(), slot_mapping[slot_mapping >= 0]
    largest = k.nan_to_num(0.0).abs().amax(1).clamp(min=1e-4)
    scale = largest / torch.finfo(fp8).max
    scale = scale.log2().ceil().exp2() if scale_fmt == "ue8m0" else scale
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
    logits, rowStarts, rowEnds, indices, values, numRows, stride0, stride1, k=2048, stable=False
):
    assert stable, "it may take the multi-block kernel, which can deadlock, in any order"
    assert rowStarts.dtype == rowEnds.dtype == indices.dtype == torch.int32
    assert indices.shape == (numRows, k) and indices.is_contiguous() and rowEnds.max() <= stride0
    assert (numRows, stride0, stride1) == (len(logits), *logits.stride()) and values is None
    indices.fill_(-1)
    for row, (start, end) in enumerate(zip(rowStarts.tolist(), rowEnds.tolist(), strict=True)):
        best = logits[row, start:end].topk(min(k, end - start)).indices + start
        indices[row, : len(best)] = best.sort().values


def top_k_per_row_decode(
    logits, next_n, seqLens, indices, numRows, stride0, stride1, k=2048, stable=False
):
    rows = torch.arange(numRows, dtype=torch.int32)
    ends = seqLens[rows // next_n] - next_n + rows % next_n + 1
    top_k_per_row_prefill(
        logits, 0 * ends, ends, indices, None, numRows, stride0, stride1, k, stable
    )


HIP_OPS = {
    "cache": [
        reshape_and_cache_flash,
        concat_and_cache_mla,
        copy_blocks,
        swap_blocks,
        indexer_k_quant_and_cache,
        cp_gather_indexer_k_quant_cache,
    ],
    "topk": [top_k_per_row_prefill, top_k_per_row_decode],
}


def _registered(operators, definition, stand_in):
    """AITER infers an op's schema from its Python stub, whatever its C++ takes."""
    definition.decorator_list = []
    scope = {"torch": torch, "Tensor": torch.Tensor, "Optional": typing.Optional}
    exec(ast.unparse(definition), scope)
    schema = torch.library.infer_schema(scope[definition.name], mutates_args="unknown")
    operators.impl(operators.define(definition.name + schema), stand_in, "CPU")
    op = getattr(torch.ops.aiter, definition.name)
    return functools.wraps(stand_in)(lambda *args, **kwargs: op(*args, **kwargs))


LDS = {"gfx942": 64 << 10, "gfx950": 160 << 10}


def _check_for_gpu(name, arguments):
    """The limits of the kernels that a GPU would get. The sizes of LDS are Triton's, compiled."""
    from triton.runtime.errors import OutOfResources

    if name.startswith("mla_"):
        heads, page = arguments["q"].shape[1], arguments["kv_buffer"].shape[1]
        tile = max(page, min(heads, 64) if name == "mla_decode_fwd" else 16)
        needed, limit = 2 * tile * arguments["kv_lora_rank"], LDS[library.architecture()]
        if needed > limit:
            raise OutOfResources(needed, limit, "shared memory")
    if name == "deepgemm_fp8_paged_mqa_logits":  # in Gluon there, and in plain Triton here
        assert arguments.get("KVBlockSize", 1) == 1, "it takes each table entry for one key"
        assert arguments["q_fp8"][0, 0].numel() >= 4096, "a thread would have no queries to load"
        assert arguments["kv_indices"].is_contiguous()


def _run(op, *args, **kwargs):
    _check_for_gpu(op.__name__, inspect.signature(op).bind(*args, **kwargs).arguments)
    try:
        return op(*args, **kwargs)
    except AttributeError as error:  # the paged logits end by asking for their binary's hash
        if error.name != "hash":
            raise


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

    def wrapped(name):
        op = find(name)
        return functools.update_wrapper(functools.partial(wrapper, op), op)

    forget_kernels()
    with mock.patch.object(library, "op", wrapped):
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
        return _run(op, *args, **kwargs)

    dtypes = _module("aiter.dtypes", fp8=library.FP8[arch])
    aiter = _module("aiter", root, dtypes=dtypes)  # its initialiser needs ROCm
    for name in ("jit", "jit.utils", "ops.triton._triton_kernels.flash_attn_triton_amd"):
        _module(f"aiter.{name}", root.joinpath(*name.split(".")))
    _module("aiter.jit.utils.chip_info", get_gfx=lambda: "unknown")
    _module("aiter.ops.triton.utils.device_info", get_num_sms=lambda: 2, get_num_xcds=lambda: 1)
    _module("aiter.ops.triton._gluon_kernels")  # the interpreter cannot run Gluon
    if not (root / "_version.py").exists():  # a build writes it
        _module("aiter._version", __version__=library.RECENT)
    gpu = types.SimpleNamespace(get_current_target=lambda: GPUTarget("hip", arch, 64))
    dot = _widening_bfloat16(InterpreterBuilder.create_dot)
    library.absent.cache_clear()
    try:
        with (
            mock.patch.object(driver, "_active", gpu),
            mock.patch.object(InterpreterBuilder, "create_dot", dot),
            torch.library._scoped_library("aiter", "FRAGMENT") as operators,
            calling(counted),
        ):
            for file, stand_ins in HIP_OPS.items():
                tree = ast.parse((root / "ops" / f"{file}.py").read_text())
                stubs = {d.name: d for d in tree.body if isinstance(d, ast.FunctionDef)}
                for op in (op for op in stand_ins if op.__name__ in stubs):
                    setattr(aiter, op.__name__, _registered(operators, stubs[op.__name__], op))
            yield calls
    finally:
        library.absent.cache_clear()
        for name in [n for n in sys.modules if n.partition(".")[0] == "aiter"]:
            del sys.modules[name]


def install(name, arch="gfx950"):
    """The body of a fixture."""
    if ROOTS[name] is None:
        pytest.skip("needs `pip install --no-deps amd-aiter`, or AITER_CHECKOUT")
    triton = pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("runs in Triton's interpreter")
    if TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        pytest.skip("this Triton's interpreter cannot run AITER's loops with this NumPy")
    with installed(ROOTS[name], arch) as calls:
        yield calls
