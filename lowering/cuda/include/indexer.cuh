// An indexer's logits. Keys are the products' rows and (query, head) pairs their columns, so that
// a thread sums over heads in its own registers. Each group of four warps has its own queries.
#pragma once
#include "producer.cuh"
#include "topk.cuh"

constexpr int PAIRS = Spec::QUERY_LINES, OWN = PAIRS / Spec::HEADS, GROUPS = ROWS / OWN;
constexpr int KEPT = (OWN + 1) / 2;  // queries whose logits a thread stores: the even or the odd ones

INLINE void consume(const Call& call, Stages& shared, i32 group) {
  Ring query_ring(shared.query_barriers);
  Ring keys(shared.key_barriers);
  const u32 query_tile = shared_address(shared.queries) + group * (Spec::Queries::BYTES / GROUPS);
  shared.jobs.each<false>(call, [&](const Job& job) {
    const i32 base = group * OWN, side = lane() % 2, parity = lane() / 2 % 2;
    i32 first = __shfl_sync(WARP, job.top, 0);
    const i32 bottom = __shfl_sync(WARP, job.bottom, 0);
    if (GROUPS > 1 && __shfl_sync(WARP, job.count, 0) <= base) {
      query_ring.take(), query_ring.release();
      for (; first >= bottom; first -= KEYS) keys.take(), keys.release();
      return;
    }
    Spec::Head heads[PAIRS / 4];
    UNROLL for (int j = 0; j < PAIRS / 4; j++) {
      const i32 query = base + j * 4 / Spec::HEADS, head = column_of(j / 2 * 4 + j % 2) % Spec::HEADS;
      heads[j] = Spec::head(call, job, job.first + query, head, query < job.count);
    }
    Spec::Row rows[KEPT];
    u32* logits[KEPT];
    UNROLL for (int j = 0; j < KEPT; j++) {
      const i32 own = 2 * j + parity;
      rows[j] = Spec::row(call, job, job.first + base + own, own < OWN && base + own < job.count);
      logits[j] = Spec::logits(call, job, job.first + base + own);
    }

    auto pool = [&](const float (&s)[PAIRS / 2], i32 half) {
      const Notes& notes = shared.notes[keys.stage];
      float sums[2 * KEPT][2] = {};
      UNROLL for (int i = 0; i < PAIRS / 2; i++) {
        const i32 line = half + own_row(side_of(i));
        float& sum = sums[i * 2 / Spec::HEADS][side_of(i)];
        sum = Spec::add(call, sum, heads[i / 4 * 2 + i % 2], notes.keys, line, first + line, s[i]);
      }
      // Four threads hold parts of four sums, and each ends with the whole of one.
      auto swap_add = [](float a, float b, bool upper, int step) {
        return (upper ? b : a) + __shfl_xor_sync(WARP, upper ? a : b, step);
      };
      const i32 line = half + own_row(side), key = first + line;
      UNROLL for (int j = 0; j < KEPT; j++) {
        const float even = swap_add(sums[2 * j][0], sums[2 * j][1], side, 1);
        const float odd = OWN > 1 ? swap_add(sums[2 * j + 1][0], sums[2 * j + 1][1], side, 1) : 0;
        const float logit = Spec::logit(call, rows[j], notes.keys, line, key, swap_add(even, odd, parity, 2));
        const bool live = !Spec::MASKED || notes.live[Spec::ROW_MASK ? base + 2 * j + parity : 0][line / 32] >> line % 32 & 1;
        if (rows[j].lo <= key && key < rows[j].hi) logits[j][key] = grade_of(live ? logit : Spec::fill());
      }
    };
    take<Spec::Queries>(query_ring);
    for (; first >= bottom; first -= KEYS) {
      float upper[PAIRS / 2], lower[PAIRS / 2];
      take<Spec::Keys>(keys);
      against<Spec::STEPS, PAIRS, KEYS>(upper, shared.keys(keys.stage), query_tile);
      against<Spec::STEPS, PAIRS, KEYS>(lower, shared.keys(keys.stage) + 64 * 128, query_tile);
      finish<1>(upper), pool(upper, 0);
      finish<0>(lower), pool(lower, 64);
      keys.release();
    }
    query_ring.release();
  });
}

extern "C" __global__ __launch_bounds__(128 * (GROUPS + 1), RESIDENT) void paged_indexer(const __grid_constant__ Call call) {
  take_roles<GROUPS>(call, [&](Stages& shared, i32 group) { consume(call, shared, group); });
}
