"""The `cuda` target's top-k, on logits that are given bit for bit."""

import math

import pytest
import torch
from test_cpu import BF16, Call, fixed, times
from test_cuda import only_cuda_kernels, pytestmark  # noqa: F401

from compile_paged.ir import spec
from compile_paged.ir.expr import const
from compile_paged.lowering import cuda

SPECIAL = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -3e38]
DRAWS = [
    torch.randn,
    lambda n: (torch.randperm(n).int() + 0x3F800000).view(torch.float32),
    lambda n: -(torch.randperm(n).int() // 3 + 0x3F800000).view(torch.float32),
    lambda n: torch.randint(-3, 4, (n,)).float(),
    lambda n: torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (n,))],
    lambda n: torch.full((n,), -math.inf),
    lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
]


def ranking(scales, starts, ends, k, fill):
    """Every product is 1, so a key's logit is its scale."""
    call, rows = Call(), len(starts)
    t, n, r = call.var("t", rows), call.var("n", len(scales)), call.var("r", k)
    h, d = fixed("h", 16), fixed("d", 16)
    q, keys = torch.full((16, 16), 2.0**-8, dtype=BF16), torch.ones(16, dtype=BF16)
    outputs = (
        call.store(torch.zeros(rows, k, dtype=dtype), (t, r), value, r)
        for dtype, value in ((torch.float32, spec.LOGIT), (torch.int64, spec.COLUMN))
    )
    return call, spec.Indexer(
        batch=(), rows=(t,), key=n, operands=BF16, outputs=tuple(outputs), head=h, rank=r,
        dots=(spec.Dot(d, call.load(q, h, d), call.load(keys.repeat(len(scales), 1), n, d)),),
        lo=call.load(starts, t), hi=call.load(ends, t), term=spec.dot_slot(0),
        logit=times(spec.HEAD_SUM, call.load(scales, n)), fill=const(fill),
    )  # fmt: skip


@pytest.mark.parametrize("fill", [-math.inf, 1.0])
@pytest.mark.parametrize(
    ("rows", "width", "k"), [(9, 70, 70), (200, 16000, 2048), (20, 70001, 9000), (7, 33000, 1)]
)
def test_lists_distinct_best_columns(rows, width, k, fill):
    starts, ends = torch.randint(width // 3, (rows,)), torch.randint(width + 1, (rows,))
    starts[:3], ends[:3] = torch.tensor([0, 5, 0]), torch.tensor([width, 6, k])
    dead = (torch.arange(width) < starts[:, None]) | (torch.arange(width) >= ends[:, None])
    for draw in DRAWS:
        scales = draw(width)
        call, step = ranking(scales, starts, ends, k, fill)
        tensors = [t.cuda() for t in call.tensors]
        cuda.build(step, torch.device("cuda", 0), 1 << 28)(tensors, tuple(call.sizes))
        best, columns = (tensors[store.buffer.attr] for store in step.outputs)
        logits = scales.cuda().masked_fill(dead.cuda(), fill) + 0.0  # with one kind of NaN
        assert (columns.sort().values.diff() > 0).all()
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(best, logits.gather(1, columns), **exactly)
        torch.testing.assert_close(best.sort(descending=True)[0], logits.topk(k)[0], **exactly)
