// Attention with values up to 256 wide. Each group of four warps takes 64 rows; one more loads.
#pragma once
#include "merge.cuh"

constexpr int GROUPS = ROWS / 64, WIDTH = (Spec::FEATURES + 63) / 64 * 64;

INLINE void consume(const Call& call, Stages& shared, i32 base) {
  Ring query_ring(shared.query_barriers);
  Ring keys(shared.key_barriers), values(shared.value_barriers);
  const u32 query_tile = shared_address(shared.queries) + base * 128;
  shared.jobs.each<false>(call, [&](const Job& job) {
    i32 first = __shfl_sync(WARP, job.top, 0);
    const i32 bottom = __shfl_sync(WARP, job.bottom, 0);
    if (GROUPS > 1 && __shfl_sync(WARP, job.count, 0) <= base) {  // a decode has no rows for this group
      query_ring.take(), query_ring.release();
      for (; first >= bottom; first -= KEYS) keys.take(), keys.release(), values.take(), values.release();
      return;
    }
    Softmax softmax(call, job, base);
    float s[KEYS / 2], mixed[WIDTH / 2] = {};
    u32 weights[KEYS / 4];
    take<Spec::Queries>(query_ring);

    auto begin_scores = [&] {
      take<Spec::Keys>(keys);
      against<Spec::STEPS, KEYS, ROWS>(s, query_tile, shared.keys(keys.stage));
      softmax.expect(shared.notes[keys.stage]);
    };
    auto begin_mixing = [&] { take<Spec::Values>(values), mix<KEYS, WIDTH>(mixed, weights, shared.values(values.stage)); };
    auto weigh = [&] {
      const Notes& notes = shared.notes[keys.stage];
      if (first == bottom) query_ring.release();
      if (!Notes::ANY) keys.release();
      const bool moved = softmax.weigh(call, first, notes, s);
      if (Notes::ANY) keys.release();
      return moved;
    };
    begin_scores(), finish<0>(s), weigh(), narrow(weights, s);
    while ((first -= KEYS) >= bottom) {  // this tile's softmax runs under the last tile's values
      begin_scores(), begin_mixing(), finish<1>(s);
      const bool moved = weigh();
      finish<0>(mixed), values.release(), narrow(weights, s);
      if (moved) rescale(mixed, softmax.decay);
    }
    Totals totals[2];
    begin_mixing(), softmax.close(totals), finish<0>(mixed), values.release();
    rescale(mixed, softmax.decay);
    deliver(call, job, base, 0, totals, mixed);
  });
}

extern "C" __global__ __launch_bounds__(128 * (GROUPS + 1), RESIDENT) void paged_attention(const __grid_constant__ Call call) {
  take_roles<GROUPS>(call, [&](Stages& shared, i32 group) { consume(call, shared, group * 64); });
}
