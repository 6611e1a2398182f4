"""transformers' continuous batching, with its cache and its mask where Dynamo can see them.

Left alone, it hides each cache update from Dynamo, and builds a dense mask on the host. Here the
update is plain tensor code, and the mask is two numbers for each query, found on the device.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
        key, value = _older_layer(cache, module.layer_idx, given).update(key, value, given)
    kind, pending = given["paged_update"]
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    attend = _attend if torch.compiler.is_compiling() else _attend_alone()
    rest = given["paged_spans"][kind], scale, given.get("softcap"), given.get("s_aux")
    result = attend(*map(_tokens_first, (query, key, value)), *rest)
    for store, slots, rows in pending:
        store[slots] = rows
    return result[None], None


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


class _Layer(NamedTuple):
    """Where a layer's keys and values lie: slot `i` is row `i + shift` of a store."""

    kind: str
    stores: Sequence[Tensor]
    shifts: Sequence[int]
    reads: Tensor
    writes: Tensor
    new_row: int | None  # what stands for a row of this step among a ring's `reads`

    def update(self, key: Tensor, value: Tensor, given: dict[str, Any]) -> list[Tensor]:
        """The layer's context. In a ring, new rows replace ones still needed, so they wait."""
        rows = [_tokens_first(key), _tokens_first(value)]
        slots = [self.writes + shift for shift in self.shifts]
        pending = list(zip(self.stores, slots, rows, strict=True))
        if self.kind == _FULL:
            for store, where, new in pending:
                store[where] = new
            pending = []
        given["paged_update"] = self.kind, pending
        if not len(self.reads):
            return [key, value]
        pairs = zip(self.stores, self.shifts, strict=True)
        context = [store[self.reads + shift] for store, shift in pairs]
        if self.kind == _SLIDING:
            is_new = self.reads == self.new_row
            which = (is_new.cumsum(0) - 1).clamp(min=0)
            both = zip(rows, context, strict=True)
            context = [torch.where(is_new[:, None, None], new[which], old) for new, old in both]
        return [x.transpose(0, 1)[None] for x in context]


def _older_layer(cache: Any, layer: int, given: dict[str, Any]) -> _Layer:
    group, i = cache.layer_index_to_group_indices[layer]
    kind = _SLIDING if cache.sliding_windows[layer] > 1 else _FULL
    indices = given["read_index"][group], given["write_index"][group]
    stores = cache.key_cache[i], cache.value_cache[i]
    return _Layer(kind, stores, (0, 0), *indices, cache.sentinel_index)


def _update(cache: Any, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> list[Tensor]:
    """A block has a page of keys and then a page of values for each layer, or a page of latents."""
    allocator = cache.layer_to_allocator[layer]
    reads, writes = (kwargs[name][allocator.index] for name in ("read_index", "write_index"))
    page = allocator.layer_indices.index(layer) * allocator.rows_per_token
    if allocator.rows_per_token == 1:
        stores = allocator.cache_tensor[:, None].split([key.shape[-1], value.shape[-1]], -1)
        pages = page, page
    else:
        stores, pages = [allocator.cache_tensor.flatten(0, 1)] * 2, (page, page + 1)
    shifts = [page * allocator.tokens_per_page for page in pages]
    new_row = getattr(allocator, "sentinel_index", None)
    place = _Layer(allocator.layer_type, stores, shifts, reads, writes, new_row)
    return place.update(key, value, kwargs)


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
