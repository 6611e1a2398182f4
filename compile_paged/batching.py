"""transformers' continuous batching, with its cache and its mask where Dynamo can see them.

Left alone, it hides each cache update from Dynamo, and builds a dense mask on the host. Here the
update is plain tensor code, and the mask is two numbers for each query, found on the device.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compile_paged.backend import backend

# With "flash" in its name, an attention is given lengths and no mask, and may use CUDA graphs.
_NAME = "flash_compile_paged"
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _spans(starts_q: Tensor, starts_k: Tensor, queries: int, window: int | None) -> Tensor:
    """[2, queries]: the first and last key of each query. Padding sees the batch's last key."""
    query = torch.arange(queries, device=starts_q.device).minimum(starts_q[-1] - 1)
    request = (query[:, None] >= starts_q[1:]).sum(1)
    first, last = starts_k[request], starts_k[request + 1] - starts_q[request + 1] + query
    return torch.stack([first.maximum(last - window + 1) if window else first, last])


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """All but `spans` and `sinks` are [tokens, heads, size], as is the result."""
    query = torch.unflatten(query, 1, (key.shape[1], -1))
    scores = torch.einsum("qkgd,nkd->kgqn", query, key).float() * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    position = torch.arange(len(key), device=key.device)
    is_dead = (position < spans[0, :, None]) | (position > spans[1, :, None])
    scores = scores.masked_fill(is_dead, -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = sinks.float().view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return torch.einsum("kgqn,nkd->qkgd", weights.to(value.dtype), value).flatten(1, 2)


@functools.cache
def _attend_alone() -> Callable[..., Tensor]:
    """For steps that are not compiled, which could not afford the scores of a whole batch."""
    return torch.compile(_attend, backend=backend, dynamic=True)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """As transformers calls an attention, on [1, heads, tokens, size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if "paged_spans" not in given:
        return sdpa_attention_forward(module, query, key, value, mask, **given)
    if cache := given.get("cache"):  # older versions leave the update to the attention
        kind = _SLIDING if cache.sliding_windows[module.layer_idx] > 1 else _FULL
        indices = given["read_index"], given["write_index"]
        key, value = cache.update(key, value, module.layer_idx, *indices)
    else:
        kind, key, value = given["paged_kind"], _tokens_first(key), _tokens_first(value)
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    attend = _attend if torch.compiler.is_compiling() else _attend_alone()
    rest = given["paged_spans"][kind], scale, given.get("softcap"), given.get("s_aux")
    return attend(_tokens_first(query), key, value, *rest)[None], None


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _update(cache: Any, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> list[Tensor]:
    """Write a layer's new rows and gather its context, all in the pool's one tensor.

    A block has a page of keys and then a page of values for each layer, or one page of latents.
    """
    allocator = cache.layer_to_allocator[layer]
    reads, writes = (kwargs[name][allocator.index] for name in ("read_index", "write_index"))
    kind = kwargs["paged_kind"] = allocator.layer_type
    page = allocator.layer_indices.index(layer) * allocator.rows_per_token
    if allocator.rows_per_token == 1:
        stores = allocator.cache_tensor[:, None].split([key.shape[-1], value.shape[-1]], -1)
        pages = page, page
    else:
        stores, pages = [allocator.cache_tensor.flatten(0, 1)] * 2, (page, page + 1)
    shifts = [page * allocator.tokens_per_page for page in pages]
    context = rows = [_tokens_first(key), _tokens_first(value)]

    def gathered() -> list[Tensor]:
        return [store[reads + shift] for store, shift in zip(stores, shifts, strict=True)]

    if len(reads) and kind == _SLIDING:  # a ring, in which new rows may replace ones still needed
        is_new = reads == allocator.sentinel_index
        which = (is_new.cumsum(0) - 1).clamp(min=0)
        pairs = zip(rows, gathered(), strict=True)
        context = [torch.where(is_new[:, None, None], new[which], old) for new, old in pairs]
    for store, shift, new in zip(stores, shifts, rows, strict=True):
        store[writes + shift] = new
    if len(reads) and kind != _SLIDING:
        context = gathered()
    return [x.transpose(0, 1)[None] for x in context]


@contextlib.contextmanager
def continuous_batching(model: Any) -> Iterator[None]:
    """Meanwhile, a transformers model's `generate_batch` and batching managers can be fused."""
    import transformers
    from transformers.generation.continuous_batching import PagedAttentionCache

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {_FULL, _SLIDING}:
        raise ValueError(f"only full and sliding attention can be batched, not {min(others)!r}")
    # In older versions the attention updates the cache, and its name must say so.
    is_older = "read_index" in inspect.signature(PagedAttentionCache.update).parameters
    name = f"paged|{_NAME}" if is_older else _NAME
    transformers.AttentionInterface.register(name, _attention)
    masks = transformers.AttentionMaskInterface
    masks.register(name, masks()["sdpa"])
    opened = _open_class(PagedAttentionCache)
    window = getattr(config, "sliding_window", None)

    def prepare(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if not isinstance(cache := given.get("cache"), PagedAttentionCache):
            return None
        starts, queries = given["cu_seq_lens_k"], given["input_ids"].shape[1]
        if not isinstance(starts, dict):  # older versions, when all layers are of one kind
            starts = {_SLIDING if cache.sliding_windows[0] > 1 else _FULL: starts}
        spans = {
            kind: _spans(given["cu_seq_lens_q"], x, queries, window if kind == _SLIDING else None)
            for kind, x in starts.items()
        }
        return args, given | {"paged_spans": spans, "cache": cache if is_older else opened(cache)}

    before, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        with model.register_forward_pre_hook(prepare, with_kwargs=True):
            yield
    finally:
        model.config._attn_implementation = before


@functools.cache
def _open_class(base: type) -> type:
    class OpenCache(base):
        """Stands for a cache during one step."""

        def __init__(self, cache: Any) -> None:
            self.layer_to_allocator = cache.layer_to_allocator

        update = _update

    return OpenCache
