"""transformers' continuous batching, with its cache and its mask where Dynamo can see them.

Left alone, it hides each cache update from Dynamo, and builds a dense mask on the host. Here the
update is plain tensor code, and the mask is two numbers for each query, found on the device.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_paged.backend import backend
from compile_paged.torch_compat import maybe_mark_dynamic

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


class _Layer(NamedTuple):
    """Where a layer's keys and values lie: slot `i` is row `i + shift` of a store."""

    kind: str
    stores: Sequence[Tensor]
    shifts: Any  # two numbers
    reads: Tensor
    writes: Tensor
    new_row: int  # what stands for a row of this step among a ring's `reads`

    def write(self, rows: Sequence[Tensor]) -> None:
        for i in range(2):
            self.stores[i][self.writes + self.shifts[i]] = rows[i]

    def context(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """The keys and values to attend to. A ring is written afterwards, as it would lose some."""
        if self.kind == _FULL:
            self.write(rows)
        stored = [self.stores[i][self.reads + self.shifts[i]] for i in range(2)]
        if self.kind == _FULL:
            return stored
        is_new = self.reads == self.new_row
        which = (is_new.cumsum(0) - 1).clamp(min=0)
        return [torch.where(is_new[:, None, None], rows[i][which], stored[i]) for i in range(2)]


def _layer(kind: str, stores: Any, shifts: Any, group: int, owner: Any, given: Any) -> _Layer:
    reads, writes = given["read_index"][group], given["write_index"][group]
    new_row = owner.sentinel_index if kind == _SLIDING else 0
    if not len(reads):  # nothing is cached yet
        reads = writes if kind == _FULL else torch.full_like(writes, new_row)
    return _Layer(kind, stores, shifts, reads, writes, new_row)


def _step(
    layer: _Layer, query: Tensor, rows: list[Tensor], context: list[Tensor] | None, *rest: Any
) -> Tensor:
    key, value = context or layer.context(rows)
    result = _attend(query, key, value, *rest)
    if layer.kind == _SLIDING:
        layer.write(rows)
    return result


@functools.cache
def _compiled_step(*variant: object) -> Callable[..., Tensor]:
    """Dynamo limits the recompiles of a code object, so each variant has a copy."""
    return torch.compile(types.FunctionType(_step.__code__.replace(), globals()), backend=backend)


def _any_length(x: Tensor, dim: int = 0) -> Tensor:
    maybe_mark_dynamic(alias := x.detach(), dim)
    return alias


def _step_alone(
    layer: _Layer, query: Tensor, rows: list[Tensor], context: Any, spans: Tensor, *rest: Any
) -> Tensor:
    """For a model that is not compiled. Only the numbers of tokens vary from step to step."""
    step = _compiled_step(layer.kind, context is None, query.shape[1:], query.dtype, query.device)
    layer = layer._replace(reads=_any_length(layer.reads), writes=_any_length(layer.writes))
    rows, context = list(map(_any_length, rows)), context and list(map(_any_length, context))
    return step(layer, _any_length(query), rows, context, _any_length(spans, 1), *rest)


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    return [x[0].transpose(0, 1) for x in tensors]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """As transformers calls an attention, on [1, heads, tokens, size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if "paged_spans" not in given:
        return sdpa_attention_forward(module, query, key, value, mask, **given)
    if cache := given.get("cache"):  # older versions leave the update to the attention
        group, i = cache.layer_index_to_group_indices[module.layer_idx]
        kind = _SLIDING if cache.sliding_windows[module.layer_idx] > 1 else _FULL
        stores = cache.key_cache[i], cache.value_cache[i]
        layer = _layer(kind, stores, (0, 0), group, cache, given)
        rows, context = _tokens_first(key, value), None
    else:
        layer, rows, context = given["paged_update"](key, value)
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    rest = given["paged_spans"][layer.kind], scale, given.get("softcap"), given.get("s_aux")
    step: Any = _step if torch.compiler.is_compiling() else _step_alone
    return step(layer, *_tokens_first(query), rows, context, *rest)[None], None


def _update(cache: Any, key: Tensor, value: Tensor, index: int, kwargs: Any) -> list[Tensor]:
    """A block has a page of keys and then a page of values for each layer, or a page of latents.

    Once a layer is seen to hand the result straight to its attention, an eager call gathers no
    more: the update waits, to be fused with the attention.
    """
    allocator, rows = cache.layer_to_allocator[index], _tokens_first(key, value)
    pool, pages, size = allocator.cache_tensor, allocator.rows_per_token, allocator.tokens_per_page
    first = allocator.layer_indices.index(index) * pages * size
    shifts = torch.arange(first, first + pages * size, size, device=pool.device).expand(2)
    widths = [key.shape[-1], value.shape[-1]]
    stores = pool[:, None].split(widths, -1) if pages == 1 else [pool.flatten(0, 1)] * 2
    layer = _layer(allocator.layer_type, stores, shifts, allocator.index, allocator, kwargs)
    is_eager = not torch.compiler.is_compiling()
    waits = is_eager and index in cache.direct_layers
    result = [key, value] if waits else [x.transpose(0, 1)[None] for x in layer.context(rows)]

    def finish(key: Tensor, value: Tensor) -> tuple[_Layer, list[Tensor], list[Tensor] | None]:
        if is_eager and key is result[0] and value is result[1]:
            cache.direct_layers.add(index)
        elif waits:
            raise RuntimeError(f"layer {index} changes its cached keys in some steps only")
        return layer, rows, None if waits else _tokens_first(key, value)

    kwargs["paged_update"] = finish
    return result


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
    opened, direct_layers = _open_class(PagedAttentionCache), set[int]()
    window = getattr(config, "sliding_window", None)

    def prepare(_: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if not isinstance(given.get("cache"), PagedAttentionCache):
            return None
        cache = given["cache"]
        starts, queries = given["cu_seq_lens_k"], given["input_ids"].shape[1]
        if not isinstance(starts, dict):  # older versions, when all layers are of one kind
            starts = {_SLIDING if cache.sliding_windows[0] > 1 else _FULL: starts}
        spans = {
            kind: _spans(given["cu_seq_lens_q"], x, queries, window if kind == _SLIDING else None)
            for kind, x in starts.items()
        }
        cache = cache if is_older else opened(cache, direct_layers)
        return args, given | {"paged_spans": spans, "cache": cache}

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

        def __init__(self, cache: Any, direct_layers: set[int]) -> None:
            self.layer_to_allocator, self.direct_layers = cache.layer_to_allocator, direct_layers

        update = _update

    return OpenCache
