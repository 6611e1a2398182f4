"""Writes and block moves, eagerly, against token-by-token references."""

import math
import struct

import gaudi_stand_in
import pytest
import torch
from torch.testing import assert_close

from compile_paged import functional as P

FP8 = torch.float8_e4m3fn
SLOTS = {
    "real": [5, 0, 23, 9],
    "padded": [-1, 7, -1, 22],
    "padded_with_slot_zero": [-1, 3, 0, -5],
    "all_padding": [-1, -1, -1, -1],
    "none": [],
}
every_padding = pytest.mark.parametrize("slots", SLOTS.values(), ids=SLOTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def scrambled(cache):
    """Random bytes, NaNs among them, so that any stray write shows."""
    for tensor in cache:
        if tensor is not None:
            tensor.view(torch.uint8).random_(256)
    return cache


def snapshot(cache):
    return P.KVCache(*(None if x is None else x.clone() for x in cache))


def assert_same_bytes(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a is None and b is None) or torch.equal(as_bytes(a), as_bytes(b))


@every_padding
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, FP8, torch.int8])
def test_write_changes_real_slots_and_nothing_else(dtype, slots):
    cache = scrambled(P.allocate_kv_cache(6, 4, 2, 8, dtype=dtype, value_size=12))
    want = snapshot(cache)
    key, value = torch.randn(len(slots), 2, 8), torch.randn(len(slots), 2, 12)
    for new, data, scales in ((key, want[0], want[2]), (value, want[1], want[3])):
        for row, slot in zip(new, slots, strict=True):
            if slot < 0:
                continue
            if scales is not None:
                scale = row.abs().max(-1).values / (448 if dtype == FP8 else 127)
                scales[divmod(slot, 4)], row = scale, row / scale[:, None]
            data[divmod(slot, 4)] = (row.round() if dtype == torch.int8 else row).to(dtype)
    P.write_kv_cache(cache, key, value, torch.tensor(slots, dtype=torch.int32))
    assert_same_bytes(cache, want)


def test_zero_vectors_quantise_to_zero():
    cache = P.allocate_kv_cache(1, 4, 1, 8, dtype=FP8)
    P.write_kv_cache(cache, torch.zeros(1, 1, 8), torch.zeros(1, 1, 8), torch.tensor([2]))
    assert not (cache.key.float() * cache.key_scale[..., None]).any()


@every_padding
@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("size, group", [(64, 128), (256, 128), (128, 32), (256, 256)])
def test_indexer_block_holds_values_then_scales(size, group, ue8m0, slots):
    how = {} if group == 128 else {"quant_block_size": group}
    (cache,) = scrambled([P.allocate_indexer_cache(6, 4, size, **how)])
    want, key, groups = cache.clone().view(6, -1), torch.randn(len(slots), size), -(-size // group)
    key[1:2] = 0
    for row, slot in zip(key, slots, strict=True):
        for g, part in enumerate(row.chunk(groups) if slot >= 0 else []):
            scale = part.abs().max().clamp(min=1e-4) / 448
            scale = torch.tensor(2.0 ** math.ceil(math.log2(scale))) if ue8m0 else scale
            at = slot % 4 * size + g * group
            want[slot // 4, at : at + len(part)] = as_bytes((part / scale).to(FP8))
            at = 4 * size + 4 * (slot % 4 * groups + g)
            want[slot // 4, at : at + 4] = torch.tensor(list(struct.pack("<f", scale)))
    P.write_indexer_cache(cache, key, torch.tensor(slots).long(), ue8m0=ue8m0, **how)
    assert torch.equal(cache.view(6, -1), want)


@every_padding
def test_packed_mla_row_is_fp8_ds_mla(slots):
    (cache,) = scrambled([P.allocate_mla_cache(6, 4, dtype=torch.uint8)])
    want = cache.clone().view(24, 656)
    latent, rope = torch.randn(len(slots), 512).bfloat16(), torch.randn(len(slots), 64).bfloat16()
    for i, slot in enumerate(slots):
        for g, part in enumerate(latent[i].float().split(128) if slot >= 0 else []):
            scale = part.abs().max() / 448
            want[slot, 128 * g : 128 * g + 128] = as_bytes((part / scale).to(FP8))
            want[slot, 512 + 4 * g : 516 + 4 * g] = torch.tensor(list(struct.pack("<f", scale)))
            want[slot, 528:] = as_bytes(rope[i])
    P.write_mla_cache(cache, latent, rope, torch.tensor(slots).long())
    assert torch.equal(cache.view(24, 656), want)


@pytest.mark.parametrize("name, top", [("GAUDI2", 240), ("GAUDI3", 448)])
def test_fp8_reaches_only_what_the_gaudi_can_hold(name, top):
    new, slots = torch.randn(2, 128) * 1e3, torch.tensor([0, 1])
    kv, index = P.allocate_kv_cache(1, 2, 1, 128, dtype=FP8), P.allocate_indexer_cache(1, 2)
    packed, plain = (P.allocate_mla_cache(1, 2, 128, 128, dtype=t) for t in (torch.uint8, FP8))

    def write():
        P.write_kv_cache(kv, new[:, None], new[:, None], slots)
        P.write_indexer_cache(index, new, slots)
        P.write_mla_cache(packed, new, new, slots)
        P.write_mla_cache(plain, new, new, slots, cache_scale=torch.tensor(1.0))

    with gaudi_stand_in.bridge(name=name):
        torch.compile(write, backend="eager", fullgraph=True)()
    for codes in (kv.key, kv.value, index.flatten()[:256], packed[..., :128], plain):
        assert codes.view(FP8).float().abs().max() == top
    assert_close(kv.key[0, :, 0].float() * kv.key_scale[0], new, rtol=1 / 16, atol=1)


@pytest.mark.parametrize("lazy", [False, True])
def test_on_gaudi_a_copy_is_launched_and_a_swap_is_waited_for(lazy):
    pools, pairs, step = (layers(3), layers(3)), torch.tensor([[0, 1]]), ["mark_step"] * lazy
    with gaudi_stand_in.bridge(lazy) as seen:
        P.copy_blocks(pools[0], pairs)
        assert seen.events == step
        P.swap_blocks(*pools, pairs)
        assert seen.events == [*step, *step, "synchronize"]


def test_fp8_mla_row_saturates():
    cache = P.allocate_mla_cache(1, 2, 2, 2, dtype=FP8)
    latent, rope = torch.tensor([[1.0, 1e4]]), torch.tensor([[-1e4, 3.0]])
    P.write_mla_cache(cache, latent, rope, torch.tensor([1]), cache_scale=torch.tensor(0.5))
    assert cache.float().tolist() == [[[0, 0, 0, 0], [2, 448, -448, 6]]]


def test_split_views_a_stacked_cache():
    stacked = torch.zeros(3, 2, 4, 2, 8)
    key, value = torch.randn(2, 1, 2, 8)
    P.write_kv_cache(P.split_kv_cache(stacked.transpose(0, 1)), key, value, torch.tensor([6]))
    assert_close(stacked[1, :, 2], torch.cat([key, value]))


def test_copy_moves_whole_blocks_of_a_flat_cache_with_both_value_scales():
    flat = scrambled([torch.empty(12, 2, 8, dtype=FP8) for _ in range(2)])
    key_scale, per_token, per_block = (
        torch.rand(12, 2, 1),
        torch.rand(12, 2, 1),
        torch.rand(3, 2, 8),
    )
    cache = P.split_kv_cache((*flat, key_scale, (per_token, per_block)), block_size=4)
    P.copy_blocks(cache, torch.tensor([[2, 0]]))
    for tensor in (*flat, key_scale, per_token):
        assert torch.equal(as_bytes(tensor[:4]), as_bytes(tensor[8:]))
    assert torch.equal(per_block[0], per_block[2])


def layers(blocks):
    plain = P.allocate_kv_cache(blocks, 4, 2, 8, dtype=torch.float16)
    scaled = P.allocate_kv_cache(blocks, 4, 2, 8, dtype=FP8, block_scales=True)
    return [scrambled(plain), scrambled(scaled)]


def moved(sources, targets, pairs):
    results = [snapshot(cache) for cache in targets]
    for source, result in zip(sources, results, strict=True):
        for old, new in zip(source, result, strict=True):
            for origin, place in pairs if old is not None else []:
                new[place] = old[origin]
    return results


@pytest.mark.parametrize("pairs", [[], [(0, 1), (1, 2), (3, 4), (4, 3), (0, 5)]])
def test_copy_reads_every_source_first(pairs):
    caches = layers(6)
    want = moved(caches, caches, pairs)
    P.copy_blocks([*caches, caches[0]], torch.tensor(pairs))  # a shared cache moves once
    for got, expected in zip(caches, want, strict=True):
        assert_same_bytes(got, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_swap_between_pools_of_different_sizes(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    sources, targets, pairs = layers(9), layers(3), [(8, 0), (1, 2)]
    want = moved(sources, targets, pairs)
    sources = [P.KVCache(*(x if x is None else x.to(device) for x in c)) for c in sources]
    P.swap_blocks(sources, targets, torch.tensor(pairs))
    for got, expected in zip(targets, want, strict=True):
        assert_same_bytes(got, expected)
