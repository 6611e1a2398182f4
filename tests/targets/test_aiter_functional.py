"""With default options, `functional` reaches the ops that vLLM calls, with few launches of ours."""

import itertools
from unittest import mock

import aiter_on_cpu
import harness
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from compile_paged import lowering
from compile_paged.cli import selfcheck

pytestmark = aiter_on_cpu.MARKS

# Each op of AITER's, between the numbers of our own launches. docs/targets.md has this table.
EXPECTED = {
    "write": [1, "reshape_and_cache_flash"],
    "swap": [1, "swap_blocks", "swap_blocks"],
    "decode": [1, "unified_attention", 2],
    "prefill": [1, "unified_attention", 2],
    "mixed_batch": [2, "unified_attention", 2],
    "mla_write": [1, "concat_and_cache_mla"],
    "mla": [1, "mla_decode_fwd", 2],
    "sparse_mla": [1, "unified_attention_sparse_mla", 2],
    "expand": [1, "gather_kv_b_proj"],
    "indexer": [
        *(1, "indexer_k_quant_and_cache", 3, "deepgemm_fp8_paged_mqa_logits"),
        *(1, "top_k_per_row_decode", 2),
    ],
    "indexer_prefill": [
        *(1, "indexer_k_quant_and_cache", 4),
        *("fp8_mqa_logits", 2, "top_k_per_row_prefill", 5) * 2,  # a request at a time
        *("fp8_mqa_logits", 2, "top_k_per_row_prefill", 2),
    ],
}
IN_THE_RELEASE = ("write", "swap", "decode", "mla_write", "sparse_mla")


@pytest.fixture
def calls(request):
    is_old = request.node.callspec.params["op"] in IN_THE_RELEASE
    yield from aiter_on_cpu.install(
        "release" if is_old and not aiter_on_cpu.checkout() else "checkout"
    )


class Launches(TorchDispatchMode):
    """Notes each kernel of ours and each ATen operation that computes, around AITER's calls."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.name():
            self.seen.append(None)
        return func(*args, **kwargs or {})

    def note(self, name, function, *args, **kwargs):
        self.seen.append(name)
        with _disable_current_modes():
            return function(*args, **kwargs)

    def watch(self, kernel, *args):
        with self:
            kernel(*args)

    def summary(self):
        runs = itertools.groupby(self.seen, key=bool)
        return [x for is_call, run in runs for x in (run if is_call else [len(list(run))])]


def around_kernels(target, wrapper):
    module = lowering.target(target)
    build = module.build

    def wrapped(*step):
        kernel = build(*step)
        return lambda *args: wrapper(kernel, *args)

    return mock.patch.object(module, "build", wrapped)


@pytest.mark.parametrize("op", EXPECTED)
def test_reaches_aiter(calls, op):
    function, args = getattr(selfcheck.Cases(torch.float16, torch.float8_e4m3fn), op)()
    compiled, report = harness.fused(function, target="aiter", fullgraph=True)
    launches = Launches()
    with (
        aiter_on_cpu.calling(lambda op, *a, **k: launches.note(op.__name__, op, *a, **k)),
        around_kernels("aiter", launches.watch),
        around_kernels("triton", lambda *args: launches.note(None, *args)),
    ):
        assert selfcheck.compare(function, args, compiled) < selfcheck.TOLERANCE
    assert {match.target for match in report.matches} == {"aiter"} and not report.misses
    assert launches.summary() == EXPECTED[op]
