"""Each kind of op on a real device, against eager: `compile-paged doctor --check`."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from compile_paged import building, functional, hpu, lowering
from compile_paged.hpu import graphs
from compile_paged.lowering import fallible
from compile_paged.lowering.hpu import bridge
from compile_paged.options import parse
from compile_paged.report.records import Report
from compile_paged.torch_compat import tree_leaves, tree_map_only

POOL, PAGE, HEADS, KV_HEADS, HEAD, LATENT, ROPE = 160, 16, 8, 2, 64, 512, 64
TOLERANCE = 0.02  # of the largest result: a few roundings of bfloat16

Case = tuple[Callable[..., Any], tuple[Any, ...]]


class Row(NamedTuple):
    op: str
    target: str
    passed: bool
    error: float | None  # as a part of the largest result
    seconds: float
    note: str


class Cases:
    """Small calls of `functional`, with seeded inputs on the host."""

    def __init__(self, dtype: torch.dtype, fp8: torch.dtype) -> None:
        self._dtype, self._fp8, self._random = dtype, fp8, torch.Generator().manual_seed(0)
        self._slots = torch.tensor([37, -1, 200])

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._dtype)

    def _batch(self, lengths: Sequence[int] = (45, 21, 64)) -> tuple[Tensor, Tensor]:
        width = -(-max(lengths) // PAGE)
        pages = torch.randperm(POOL, generator=self._random)[: len(lengths) * width]
        return pages.view(-1, width).int(), torch.tensor(lengths).int()

    def _kv(self, dtype: torch.dtype | None = None) -> functional.KVCache:
        cache = functional.allocate_kv_cache(POOL, PAGE, KV_HEADS, HEAD, dtype=dtype or self._dtype)
        key, value = self._normal(2, POOL * PAGE, KV_HEADS, HEAD)
        functional.write_kv_cache(cache, key, value, torch.arange(POOL * PAGE))
        return cache

    def _latents(self) -> Tensor:
        return self._normal(POOL, PAGE, LATENT + ROPE)

    def write(self, dtype: torch.dtype | None = None) -> Case:
        key, value = (self._normal(3, KV_HEADS, HEAD) for _ in range(2))
        return functional.write_kv_cache, (self._kv(dtype), key, value, self._slots)

    def fp8_write(self) -> Case:
        return self.write(self._fp8)

    def copy(self) -> Case:
        return functional.copy_blocks, (self._kv(), torch.tensor([[1, 2], [2, 9]]))

    def swap(self) -> Case:
        return functional.swap_blocks, (self._kv(), self._kv(), torch.tensor([[1, 2], [2, 9]]))

    def decode(self, dtype: torch.dtype | None = None) -> Case:
        query = self._normal(3, HEADS, HEAD)
        return functional.paged_attention, (query, self._kv(dtype), *self._batch())

    def fp8_decode(self) -> Case:
        return self.decode(self._fp8)

    def long_decode(self) -> Case:
        query = self._normal(2, HEADS, HEAD)
        return functional.paged_attention, (query, self._kv(), *self._batch((1200, 700)))

    def prefill(self) -> Case:
        query = self._normal(3, 20, HEADS, HEAD)
        return functional.paged_attention, (query, self._kv(), *self._batch())

    def mixed_batch(self) -> Case:
        def attend(query: Tensor, *args: Any) -> Any:
            return functional.paged_attention(query, *args[:-1], query_starts=args[-1])

        starts = torch.tensor([0, 20, 21, 24]).int()
        return attend, (self._normal(24, HEADS, HEAD), self._kv(), *self._batch(), starts)

    def mla_write(self) -> Case:
        new = self._normal(3, LATENT), self._normal(3, ROPE)
        return functional.write_mla_cache, (self._latents(), *new, self._slots)

    def mla(self) -> Case:
        attend = partial(functional.mla_attention, scale=0.04)
        return attend, (self._normal(3, 16, LATENT + ROPE), self._latents(), *self._batch())

    def sparse_mla(self) -> Case:
        attend = partial(functional.sparse_mla_attention, scale=0.04)
        chosen = torch.randint(-1, 21, (3, 16), generator=self._random).int()
        query = self._normal(3, 16, LATENT + ROPE)
        return attend, (query, self._latents(), self._batch()[0], chosen)

    def gather(self) -> Case:
        table, lengths = self._batch()
        chunk, workspace = functional.plan_context_chunk(lengths[:, None]), self._latents()
        return functional.gather_context, (self._latents(), table, chunk, workspace)

    def expand(self) -> Case:
        rows, weight = self._latents().flatten(0, 1), self._normal(2 * 256, LATENT) / 16
        expand = partial(functional.expand_context, num_heads=2)
        return expand, (rows.bfloat16(), torch.arange(40, 0, -2).int(), weight.bfloat16())

    def indexer(self, tokens: int = 1) -> Case:
        def step(*args: Tensor) -> None:
            chosen = functional.sparse_indexer(*args, fp8_dtype=fp8)
            chosen.copy_(chosen.sort().values)  # the order is free

        cache, fp8, rows = functional.allocate_indexer_cache(POOL, PAGE), self._fp8, 3 * tokens
        history, slots = self._normal(POOL * PAGE, 128), torch.arange(POOL * PAGE)
        functional.write_indexer_cache(cache, history, slots, fp8_dtype=fp8)
        query, weights = self._normal(3, tokens, 32, 128).to(fp8), self._normal(rows, 32).float()
        new = self._normal(rows, 128), cache, torch.arange(rows) * 37 - 1
        return step, (query, weights, *new, *self._batch(), torch.zeros(rows, 16).int())

    def indexer_prefill(self) -> Case:
        return self.indexer(17)


OPS = tuple(name for name in vars(Cases) if not name.startswith("_"))


def run(device: torch.device, target: str = "auto") -> Iterator[Row]:
    """A row for each op, as soon as it has run: a fault may take the device with it."""
    lowering.resolve(target, device)
    is_rocm = device.type == "cuda" and torch.version.hip
    is_fnuz = is_rocm and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94")
    fp8 = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn
    for op in OPS:
        start, error, report = time.monotonic(), None, Report()
        try:
            function, args = getattr(Cases(torch.bfloat16, fp8), op)()
            args = tree_map_only(Tensor, lambda x: x.to(device), args)
            error = compare(function, args, _compiled(function, device, target, report))
            note = "; ".join(f"{t}: {why}" for m in report.matches for t, why in m.declined.items())
        except Exception as failure:
            note = fallible.brief(failure)
        targets = ", ".join(dict.fromkeys(match.target for match in report.matches))
        passed = error is not None and error <= TOLERANCE
        if passed and not report.matches:
            passed, note = False, "it was not fused"
        yield Row(op.replace("_", " "), targets, passed, error, time.monotonic() - start, note)


def _compiled(
    function: Callable[..., Any], device: torch.device, target: str, report: Report
) -> Callable[..., Any]:
    """`report` grows as it compiles. Inductor is left out, as it would take most of the time."""
    is_gaudi = hpu.is_wanted(device, target)
    if is_gaudi and not bridge.absent() and bridge.is_lazy():
        return graphs.graphed(
            function, {"strict": True}, lambda done: report.matches.extend(done.matches)
        )

    def compile(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        options = parse(None, {"target": target, "strict": True})
        compiled, done = building.build(gm, inputs, options, optimise=is_gaudi)
        report.matches.extend(done.report.matches)
        return compiled

    torch.compiler.reset()
    return torch.compile(function, backend=compile, fullgraph=True, dynamic=False)


@torch.no_grad()
def compare(
    function: Callable[..., Any], args: tuple[Any, ...], compiled: Callable[..., Any]
) -> float:
    """The worst error of a result. Raises unless the arguments end as eager's do, bit for bit."""
    copies = copy.deepcopy(args)
    want, got = function(*copies), compiled(*args)
    for ours, eagers in zip(_tensors(args), _tensors(copies), strict=True):
        if differing := int((ours.view(torch.uint8) != eagers.view(torch.uint8)).sum()):
            raise AssertionError(f"{differing} bytes of {list(ours.shape)} differ from eager's")
    pairs = zip(_tensors(got), _tensors(want), strict=True)
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in pairs]
    return float(torch.tensor([0.0, *errors]).max())  # NaN wins


def _tensors(tree: Any) -> list[Tensor]:
    return [x.cpu().contiguous() for x in tree_leaves(tree) if isinstance(x, Tensor)]
