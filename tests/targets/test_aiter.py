"""The `aiter` target, on the `amd-aiter` release and on a checkout named by AITER_CHECKOUT."""

import functools
import sys
import types
from unittest import mock

import aiter_on_cpu
import harness
import pytest
import torch
import torch.nn.functional as F
import vendor_cases as cases
from aiter_on_cpu import ROOTS, install
from vendor_cases import PAGE

from compile_paged import functional as P
from compile_paged import lowering
from compile_paged.lowering.aiter import library

HALF, FP8 = torch.float16, torch.float8_e4m3fn
pytestmark = aiter_on_cpu.MARKS


@pytest.fixture(params=ROOTS)
def calls(request):
    yield from install(request.param)


@pytest.fixture
def recent():
    yield from install("checkout")


@pytest.fixture
def old():
    yield from install("release")


@pytest.fixture
def gfx942():
    yield from install("checkout" if ROOTS["checkout"] else "release", "gfx942")


@pytest.fixture
def recent_gfx942():
    yield from install("checkout", "gfx942")


def check(fn, *args, tolerance=8e-3, **settings):
    report = harness.check(fn, *args, target="aiter", tolerance=tolerance, **settings)
    assert {match.target for match in report.matches} == {"aiter"}, report.matches[0].declined


def check_case(name, **settings):
    module, args = cases.case(name, 0, HALF)
    fullgraph = getattr(module, "FULLGRAPH", False)
    compiled, report = harness.fused(module.fn, target="aiter", fullgraph=fullgraph, **settings)
    cases.assert_like_eager(module, compiled, args, 8e-3)
    return report


def reason(fn, *args):
    """Why AITER is not used; the results must be right all the same."""
    (match,) = harness.check(fn, *args, target="aiter", tolerance=3e-2).matches
    assert match.target == "triton"
    return match.declined["aiter"]


def shifted_rows(fn, *args):
    """Which results come from AITER: those that move when it is made to add 1 to its own."""

    def shifting(op, *args, **kwargs):
        op(*args, **kwargs)
        (kwargs["out"] if "out" in kwargs else args[2]).add_(1)

    with aiter_on_cpu.calling(shifting):
        shift = harness.fused(fn, target="aiter")[0](*args) - fn(*args)
    return (shift - 1).abs() < 0.05


@pytest.mark.parametrize(
    "name",
    [
        "attention/alibi",
        "attention/chunked_prefill_sdpa",
        "attention/fp8_per_tensor_scale",
        "attention/sliding_window_all_layers",
        "attention/soft_cap_kv_in_block",
        "hazards/empty_sequence_sdpa_zeros",
        "hazards/negative_block_ids",
    ],
)
def test_attention(calls, name):
    check_case(name)
    assert calls == {"unified_attention": 1}


@pytest.mark.parametrize(
    "name",
    [
        "attention/alibi",
        "attention/packed_varlen",
        "attention/sliding_window_all_layers",
        "mla/sparse_topk_indices",
    ],
)
def test_aiter_computes_every_standard_row(calls, name):
    module, args = cases.case(name, 0, HALF)
    assert shifted_rows(module.fn, *args).all()


def test_sizes_may_change(calls):
    compiled, report = harness.fused(cases.step, target="aiter")
    for lengths, width in (([5, 30], 2), ([40, 3, 17], 3), ([520, 9, 1], 4), ([600], 40)):
        args = cases.step_inputs(lengths, width, HALF)
        cases.assert_like_eager(types.SimpleNamespace(fn=cases.step), compiled, args, 8e-3)
    assert {match.target for match in report.matches} == {"aiter"}
    assert calls == {"unified_attention": 4, "reshape_and_cache_flash": 4}


def test_rows_that_are_not_causal_are_redone(calls):
    *inputs, ends = cases.attention_inputs([40, 2, 60], tokens=3, dtype=HALF)
    ends[2] = torch.tensor([30, 31, 7])
    check(cases.attend, *inputs, ends)
    by_aiter = shifted_rows(cases.attend, *inputs, ends).flatten(2).all(-1)
    assert by_aiter.tolist() == [[True] * 3, [False] * 3, [False] * 3]


def test_garbage_beyond_a_length_does_not_spread(calls):
    q, k, v, table, ends = cases.attention_inputs([20, 33], dtype=HALF)
    dirty = (cases.with_garbage(x, table, [20, 33]) for x in (k, v))
    got = harness.fused(cases.attend, target="aiter")[0](q, *dirty, table, ends)
    torch.testing.assert_close(got, cases.attend(q, k, v, table, ends), atol=8e-3, rtol=0)


def test_a_bad_page_never_reaches_aiter(calls):
    q, k, v, table, ends = cases.attention_inputs([20, 33], dtype=HALF)
    table[1, 2] = len(k)
    with pytest.raises(Exception, match=r"(?i)index|bounds"):
        harness.fused(cases.attend, target="aiter")[0](q, k, v, table, ends)
    assert not calls


def test_packed_tokens_out_of_order(calls):
    def fn(q, k, v, table, request, starts):
        ends = torch.arange(len(q)) - starts[request] + 9
        return cases.attend(q[:, None], k, v, table[request], ends[:, None])

    _, k, v, table, _ = cases.attention_inputs([1, 1, 1], dtype=HALF)
    request, starts = torch.tensor([0, 0, 2, 2, 1, 1, 1]), torch.tensor([0, 4, 2])
    check(fn, torch.randn(7, 4, 32, dtype=HALF), k, v, table, request, starts)
    assert calls == {"unified_attention": 1}


def test_sparse_mla(calls):
    check_case("mla/sparse_topk_indices", dynamic=True)
    assert calls == {"unified_attention_sparse_mla": 1}


def mla(q, cache, table, ends, latent=64):
    rows = cache[table].flatten(1, 2)
    scores = torch.einsum("bthd,bnd->bthn", q, rows) * 0.1
    is_dead = torch.arange(rows.shape[1]) >= ends[:, :, None, None]
    weights = scores.masked_fill(is_dead, -torch.inf).softmax(-1)
    return torch.einsum("bthn,bnd->bthd", weights, rows[..., :latent])


def mla_inputs(tokens):
    *_, table, ends = cases.attention_inputs([45, 20], tokens=tokens)
    return torch.randn(2, tokens, 6, 80).half(), torch.randn(60, PAGE, 80).half(), table, ends


@pytest.mark.parametrize("tokens, op", [(1, "decode"), (3, "decode"), (11, "prefill")])
def test_mla(recent, tokens, op):
    check(mla, *mla_inputs(tokens))
    assert recent == {f"mla_{op}_fwd": 1}
    assert shifted_rows(mla, *mla_inputs(tokens)).all()


def test_packed_mla(recent):
    def attend(q, cache, table, lens, starts):
        return P.mla_attention(
            q, cache, table, lens, scale=0.1, latent_size=64, query_starts=starts
        )

    q, cache, table, ends = mla_inputs(3)
    args = q.flatten(0, 1), cache, table, ends[:, -1], torch.tensor([0, 4, 5])
    check(attend, *args)
    assert recent == {"mla_prefill_fwd": 1}
    by_aiter = shifted_rows(attend, *args).flatten(1).all(1)
    assert by_aiter.tolist() == [True] * 4 + [False] * 2  # padding joins the last request


def large_pages(latent, heads):
    cache, table = torch.randn(5, 128, latent + 64).half(), torch.tensor([[3, 1], [4, 0]])
    q = torch.randn(2, 1, heads, latent + 64).half() / 2
    return functools.partial(mla, latent=latent), q, cache, table, torch.tensor([[200], [70]])


def test_mla_pages_that_exceed_lds_are_taken_in_parts(recent_gfx942):
    check(*large_pages(512, 4))
    assert recent_gfx942 == {"mla_decode_fwd": 1}
    assert shifted_rows(*large_pages(512, 4)).all()


def test_mla_queries_that_exceed_lds_are_declined(recent_gfx942):
    _, q, cache, table, ends = large_pages(1024, 40)
    attend = functools.partial(P.mla_attention, scale=0.05, latent_size=1024)
    assert "LDS" in reason(attend, q, cache, table, ends[:, 0])


def ragged_logits(q, k, scales, weights, starts, ends):
    products = torch.einsum("mhd,nd->mhn", q.float(), k.float()) * scales
    logits = (products.relu() * weights[..., None]).sum(1)
    keys = torch.arange(len(k))
    return logits.masked_fill((keys < starts[:, None]) | (keys >= ends[:, None]), -torch.inf)


def ragged_inputs(dtype=FP8):
    q, k = torch.randn(5, 16, 32).to(dtype), torch.randn(150, 32).to(dtype)
    starts, ends = torch.tensor([0, 3, 20, 9, 140]), torch.tensor([150, 8, 149, 4, 150])
    return q, k, torch.rand(150), torch.randn(5, 16), starts, ends


def best_logits(*args):
    logits = ragged_logits(*args)
    best, columns = logits.topk(12)
    return best, columns.masked_fill(best == -torch.inf, -1)


def test_ragged_logits_and_top_k(recent):
    check(best_logits, *ragged_inputs(), tolerance=1e-4)
    assert recent == {"fp8_mqa_logits": 1, "top_k_per_row_prefill": 1}


def test_logits_are_aiters_own(recent):
    args = ragged_inputs()
    with aiter_on_cpu.calling(lambda op, *args: 2 * op(*args)):
        got = harness.fused(ragged_logits, target="aiter")[0](*args)
    torch.testing.assert_close(got, 2 * ragged_logits(*args), atol=1e-3, rtol=1e-4)


def test_logits_keep_to_the_workspace(recent):
    two_rows = 2 * 12 * (150 + 256)
    build = lowering.target("aiter").build
    with mock.patch.object(
        lowering.target("aiter"), "build", lambda s, d, _: build(s, d, two_rows)
    ):
        check(best_logits, *ragged_inputs(), tolerance=1e-4)
    assert recent["fp8_mqa_logits"] == 3


def unpack(cache):
    values, scales = cache.flatten(1).split([PAGE * 128, PAGE * 4], 1)
    return values.unflatten(1, (PAGE, 128)), scales.view(torch.float32)


def paged_logits(q, cache, weights, table, ends):
    values, scales = unpack(cache)
    k = values.view(FP8)[table].flatten(1, 2)
    products = torch.einsum("bthd,bnd->bthn", q.float(), k.float())
    logits = (products.relu() * weights[..., None]).sum(2) * scales[table].flatten(1)[:, None]
    return logits.masked_fill(torch.arange(k.shape[1]) >= ends[..., None], -torch.inf)


def packed_cache():
    values = torch.randn(60, PAGE * 128).to(FP8).view(torch.uint8)
    return torch.cat([values, torch.rand(60, PAGE).view(torch.uint8)], 1).view(60, PAGE, 132)


@pytest.mark.parametrize("oddity", [None, "negative scale", "NaN query"])
def test_paged_logits(recent, oddity):
    *_, table, ends = cases.attention_inputs([50, 17], tokens=2)
    q, cache = torch.randn(2, 2, 16, 128), packed_cache()
    if oddity == "negative scale":
        unpack(cache)[1][table[0, 1], 3] = -1
    if oddity == "NaN query":
        q[1, 0, 3, 5] = torch.nan
    check(paged_logits, q.to(FP8), cache, torch.randn(2, 2, 16), table, ends, tolerance=1e-3)
    assert recent == {"deepgemm_fp8_paged_mqa_logits": 1}


@pytest.mark.parametrize("fill", [-torch.inf, 0.0])
def test_decoding_takes_the_decode_top_k(recent, fill):
    def best(q, cache, weights, table, ends):
        logits = paged_logits(q, cache, weights, table, torch.full_like(ends, 4 * PAGE))
        return logits.masked_fill(torch.arange(4 * PAGE) >= ends[..., None], fill).topk(12).values

    *_, table, ends = cases.attention_inputs([50, 7], tokens=2)
    q, weights = torch.randn(2, 2, 5, 128).to(FP8), torch.randn(2, 2, 5)
    check(best, q, packed_cache(), weights, table, ends, tolerance=1e-3)
    assert recent == {"deepgemm_fp8_paged_mqa_logits": 1, "top_k_per_row_decode": 1}


def test_paged_logits_are_aiters_own(recent):
    def doubling(op, q, cache, weights, *args, **kwargs):
        op(q, cache, 2 * weights, *args, **kwargs)

    *_, table, ends = cases.attention_inputs([50, 17], tokens=2)
    args = torch.randn(2, 2, 16, 128).to(FP8), packed_cache(), torch.randn(2, 2, 16), table, ends
    with aiter_on_cpu.calling(doubling):
        got = harness.fused(paged_logits, target="aiter")[0](*args)
    torch.testing.assert_close(got, 2 * paged_logits(*args), atol=1e-3, rtol=1e-3)


def test_paged_prefill_is_gathered_a_request_at_a_time(recent):
    *_, table, ends = cases.attention_inputs([50, 17], tokens=18)
    table[1, 2:] = 99  # beyond the second request's length
    q, cache = torch.randn(2, 18, 16, 128).to(FP8), packed_cache()
    args = q, cache, torch.randn(2, 18, 16), table, ends
    build, ten_rows = lowering.target("aiter").build, 10 * 12 * (4 * PAGE + 256)
    with (
        mock.patch.object(lowering.target("aiter"), "build", lambda s, d, _: build(s, d, ten_rows)),
        aiter_on_cpu.calling(lambda op, *args: 2 * op(*args)),
    ):
        got = harness.fused(paged_logits, target="aiter")[0](*args)
    table.clamp_(max=59)
    torch.testing.assert_close(got, 2 * paged_logits(*args), atol=1e-3, rtol=1e-3)
    assert recent == {"fp8_mqa_logits": 4}


def test_a_code_that_the_reciprocal_rounds_otherwise_is_written_by_us(calls):
    keys, slots = torch.randn(400, 128).bfloat16(), torch.arange(400)
    scales = keys.float().abs().amax(1, keepdim=True) / 448
    codes = [x.to(FP8).float() for x in (keys / scales, keys * (1 / scales))]
    differs = (codes[0] != codes[1]).any(1)
    chosen = torch.cat([slots[differs][:2], slots[~differs][:2]])

    def noting(op, k, cache, slots, *args):
        given.append((slots >= 0).tolist())
        op(k, cache, slots, *args)

    given = []
    with aiter_on_cpu.calling(noting):
        check(P.write_indexer_cache, packed_cache(), keys[chosen], chosen)
    assert given == [[False, False, True, True]]


def quantise(cache, k, slots):
    scale = (k.float().abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    pages, at = cache.flatten(1), (slots // PAGE, slots % PAGE)
    values = pages[:, : PAGE * 128].unflatten(1, (PAGE, 128))
    values[at] = (k.float() / scale).to(FP8).view(torch.uint8)
    pages[:, PAGE * 128 :].view(torch.float32)[at] = scale[:, 0]


def test_quantised_write(calls):
    check(quantise, packed_cache(), torch.randn(3, 128).half(), torch.tensor([70, -1, 3]))
    assert calls == {"indexer_k_quant_and_cache": 1}


@pytest.mark.parametrize("positions", [[*range(20), *range(35)], [40, 41, 0, 7, *range(1, 16)] * 3])
def test_gather(calls, positions):
    def fn(cache, table, request, position):
        return unpack(cache)[0][table[request, position // PAGE], position % PAGE]

    table, position = cases.attention_inputs([1, 1])[3], torch.tensor(positions)
    check(fn, packed_cache(), table, (torch.arange(len(position)) >= 20).long(), position)
    assert calls == {"cp_gather_indexer_k_quant_cache": 1}


def expand(cache, scale, rows, weight):
    rows = cache[rows] if scale is None else (cache[rows].float() * scale).to(weight.dtype)
    k, v = F.linear(rows[:, :512], weight).view(-1, 2, 48).split([32, 16], -1)
    return torch.cat([k, rows[:, None, 512:].expand(-1, 2, -1)], -1), v.contiguous()


def expand_inputs(dtype, scale):
    weight = (torch.randn(96, 512) / 23).bfloat16()
    return torch.randn(30, 576).to(dtype), scale, torch.randint(-30, 30, [21]), weight


@pytest.mark.parametrize("dtype, scale", [(torch.bfloat16, None), (FP8, torch.tensor([0.5]))])
def test_expansion(recent, dtype, scale):
    check(expand, *expand_inputs(dtype, scale), tolerance=3e-2)
    assert recent == {"gather_kv_b_proj": 1}


def test_a_scaled_bfloat16_cache_is_declined(recent):
    assert "ignores the scale" in reason(
        expand, *expand_inputs(torch.bfloat16, torch.tensor([0.5]))
    )


def test_a_negative_slot_wraps(calls):
    *inputs, slots = cases.step_inputs([5, 30], dtype=HALF)
    slots[0] = -1
    check(cases.step, *inputs, slots)
    assert calls["reshape_and_cache_flash"] == 1


@pytest.mark.parametrize(
    "name, op",
    [
        ("padding_filtered_by_mask", "reshape_and_cache_flash"),
        ("slots_from_block_table", "reshape_and_cache_flash"),
        ("swap_blocks", "swap_blocks"),
    ],
)
def test_writes(calls, name, op):
    check_case(f"writes/{name}")
    assert set(calls) == {op}


def test_mla_write(calls):
    def fn(cache, latent, rope, slots):
        cache.view(-1, 80)[slots] = torch.cat([latent, rope], 1)

    check(
        fn,
        torch.randn(9, PAGE, 80),
        torch.randn(3, 64),
        torch.randn(3, 16),
        torch.tensor([9, -1, 0]),
    )
    assert calls == {"concat_and_cache_mla": 1}


def test_a_rope_part_wider_than_the_latent_is_declined(calls):
    def fn(cache, latent, rope, slots):
        cache.view(-1, 80)[slots] = torch.cat([latent, rope], 1)

    new = torch.randn(3, 16), torch.randn(3, 64), torch.tensor([9, -1, 0])
    assert "wider" in reason(fn, torch.randn(9, PAGE, 80), *new)


def test_copy_blocks_cannot_be_called_so_copies_are_ours(calls):
    def fn(caches, pairs):
        for cache in caches:
            cache[pairs[:, 1]] = cache[pairs[:, 0]]

    caches, pairs = [torch.randn(9, PAGE, 2, 8) for _ in range(2)], torch.tensor([[0, 4], [1, -1]])
    assert "`copy_blocks` cannot be called" in reason(fn, caches, pairs)
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor'"):
        library.op("copy_blocks")(caches[:1], caches[1:], pairs)


def test_backward_addresses_are_declined(calls):
    def flipped_heads(q, k, v, table, ends):
        return cases.attend(q, k.flip(2), v.flip(2), table, ends)

    def counted_from_the_end(k_cache, v_cache, new, slots):
        for cache in (k_cache, v_cache):
            cache[8 - slots.clamp(0, 8)] = new

    write = torch.randn(9, 4), torch.randn(9, 4), torch.randn(2, 4), torch.tensor([1, 5])
    assert "backwards" in reason(counted_from_the_end, *write)
    assert "negative" in reason(flipped_heads, *cases.attention_inputs([5, 30], dtype=HALF))


def test_float32_is_declined(calls):
    assert "float16" in reason(cases.attend, *cases.attention_inputs([5, 30]))


def test_the_other_fp8_flavour_is_declined(gfx942):
    module, args = cases.case("attention/fp8_per_tensor_scale", 0, HALF)
    assert "on gfx942 its 8-bit type is torch.float8_e4m3fnuz" in reason(module.fn, *args)


def test_known_faults_of_the_release_are_avoided(old):
    assert "may write out of bounds" in reason(ragged_logits, *ragged_inputs())
    assert f"needs AITER {library.RECENT}" in reason(mla, *mla_inputs(1))


def test_a_kernel_that_fails_gives_way_to_triton(calls):
    from triton.runtime.errors import OutOfResources

    def failing(op, *args, **kwargs):
        raise OutOfResources(128 << 10, 64 << 10, "shared memory")

    args = cases.attention_inputs([5, 30], dtype=HALF)
    with aiter_on_cpu.calling(failing), pytest.warns(match="'triton'.*'aiter'.*shared memory"):
        harness.check(cases.attend, *args, target="aiter", tolerance=8e-3)


def test_auto_prefers_aiter_on_rocm(calls, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert lowering.resolve("auto", torch.device("cuda")) == "aiter"


@pytest.mark.parametrize("found", [None, types.ModuleType("aiter")], ids=["absent", "unrelated"])
def test_without_aiter(monkeypatch, found):
    monkeypatch.setitem(sys.modules, "aiter", found)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    library.absent.cache_clear()
    assert lowering.resolve("auto", torch.device("cuda")) == "triton"
    compiled = torch.compile(cases.attend, backend="paged", options={"target": "aiter"})
    with pytest.raises(Exception, match="ROCm/aiter"):
        compiled(*cases.attention_inputs([5, 30]))
    library.absent.cache_clear()
