"""The installed AITER: whether it imports, its version and architecture, and where its ops are."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from compile_paged.lowering.aiter.staging import Unfit, require

FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
RECENT = "0.1.21.dev46"  # the earliest version in which all of the ops below were run

# Each Triton op's module, and why releases before RECENT will not do. Other ops are HIP.
_TRITON: dict[str, tuple[str, str | None]] = {
    "unified_attention": ("attention.unified_attention", None),
    "unified_attention_sparse_mla": ("attention.unified_attention_sparse_mla", None),
    "mla_decode_fwd": ("attention.mla", "may lack it"),
    "mla_prefill_fwd": ("attention.mla", "may lack it"),
    "fp8_mqa_logits": ("attention.fp8_mqa_logits", "may write out of bounds"),
    "deepgemm_fp8_paged_mqa_logits": ("attention.pa_mqa_logits", "may mask keys wrongly"),
    "gather_kv_b_proj": ("gather_kv_b_proj", "may lack it"),
}
_HOW = "build it against ROCm from https://github.com/ROCm/aiter (PyPI's `aiter` is unrelated)"


@functools.cache
def absent() -> str | None:
    try:
        found, _ = architecture(), version()
    except Exception as error:  # without ROCm it raises RuntimeError, among others
        return f"AMD's AITER does not import ({error!r}); {_HOW}"
    return None if found in FP8 else f"it is written for {' and '.join(FP8)}, not {found}"


def architecture() -> str:
    return str(importlib.import_module("aiter.ops.triton.utils._triton.arch_info").get_arch())


def version() -> TorchVersion:
    return TorchVersion(importlib.import_module("aiter._version").__version__)


def require_native(dtype: torch.dtype) -> None:
    """AITER reinterprets FP8 bytes as its architecture's flavour, which changes their values."""
    native = FP8[architecture()]
    require(dtype == native, f"on {architecture()} its 8-bit type is {native}, not {dtype}")


def op(name: str) -> Callable[..., Any]:
    home, too_old = _TRITON.get(name, ("", None))
    if too_old and version() < RECENT:
        raise Unfit(f"`{name}` needs AITER {RECENT}, and {version()} {too_old}")
    places = [f"aiter.ops.triton.{m}" for m in (home, home.removeprefix("attention.")) if home]
    why = "it is not exported"
    for place in places or ["aiter"]:
        try:
            return getattr(importlib.import_module(place), name)  # type: ignore[no-any-return]
        except (ImportError, AttributeError) as error:
            why = str(error)
    raise Unfit(f"this AITER has no `{name}`: {why}")
