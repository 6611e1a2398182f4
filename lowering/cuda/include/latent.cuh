// MLA, whose values are the start of its keys and too wide for one group's registers.
// Two groups share 64 rows. The first scores them; each mixes half of the features.
#pragma once
#include "merge.cuh"

constexpr int WIDTH = Spec::FEATURES / 2;

// Each thread of the first group leaves these for the same thread of the second.
struct Relay {
  union {
    uint4 weights[KEYS / 16][128];
    Totals totals[128][2];
  };
  float decay[128][2];
  Barriers<1> barriers;
};

struct Shared : Stages {
  Relay relay;
};
static_assert(sizeof(Shared) <= SHARED);

INLINE void lead(const Call& call, Shared& shared) {
  Ring query_ring(shared.query_barriers), relay(shared.relay.barriers);
  Ring keys(shared.key_barriers);
  const u32 thread = threadIdx.x % 128;
  shared.jobs.each<false>(call, [&](const Job& job) {
    Softmax softmax(call, job, 0);
    float s[KEYS / 2], mixed[WIDTH / 2] = {};
    u32 weights[KEYS / 4];
    auto pass_on = [&](bool moved) {
      *(float2*)shared.relay.decay[thread] = {moved ? softmax.decay[0] : 1, moved ? softmax.decay[1] : 1};
      relay.fill_as_warp(), relay.advance();
    };
    take<Spec::Queries>(query_ring);
    const i32 bottom = __shfl_sync(WARP, job.bottom, 0);
    for (i32 first = __shfl_sync(WARP, job.top, 0); first >= bottom; first -= KEYS) {
      take<Spec::Keys>(keys);
      against<Spec::STEPS, KEYS, ROWS>(s, shared_address(shared.queries), shared.keys(keys.stage));
      relay.claim(), softmax.expect(shared.notes[keys.stage]), finish<0>(s);
      if (first == bottom) query_ring.release();
      const bool moved = softmax.weigh(call, first, shared.notes[keys.stage], s);
      narrow(weights, s);
      UNROLL for (int i = 0; i < KEYS / 16; i++) store16(shared_address(&shared.relay.weights[i][thread]), weights + 4 * i);
      pass_on(moved);
      if (moved) rescale(mixed, softmax.decay);
      mix<KEYS, WIDTH>(mixed, weights, shared.keys(keys.stage)), finish<0>(mixed), keys.release();
    }
    Totals totals[2];
    softmax.close(totals), relay.claim();
    shared.relay.totals[thread][0] = totals[0], shared.relay.totals[thread][1] = totals[1];
    pass_on(true), rescale(mixed, softmax.decay);
    deliver(call, job, 0, 0, totals, mixed);
  });
}

INLINE void follow(const Call& call, Shared& shared) {
  Ring relay(shared.relay.barriers);
  Ring keys(shared.key_barriers);
  const u32 thread = threadIdx.x % 128;
  shared.jobs.each<false>(call, [&](const Job& job) {
    float mixed[WIDTH / 2] = {};
    auto catch_up = [&] {
      const float decay[2] = {shared.relay.decay[thread][0], shared.relay.decay[thread][1]};
      relay.release();
      if (__any_sync(WARP, decay[0] != 1 || decay[1] != 1)) rescale(mixed, decay);
    };
    const i32 bottom = __shfl_sync(WARP, job.bottom, 0);
    for (i32 first = __shfl_sync(WARP, job.top, 0); first >= bottom; first -= KEYS) {
      u32 weights[KEYS / 4];
      relay.take();  // and so the keys are there
      UNROLL for (int i = 0; i < KEYS / 16; i++) {
        const uint4 x = shared.relay.weights[i][thread];
        weights[4 * i] = x.x, weights[4 * i + 1] = x.y, weights[4 * i + 2] = x.z, weights[4 * i + 3] = x.w;
      }
      catch_up();
      mix<KEYS, WIDTH>(mixed, weights, shared.keys(keys.stage) + WIDTH / 64 * KEYS * 128), finish<0>(mixed), keys.release();
    }
    relay.take();
    const Totals totals[2] = {shared.relay.totals[thread][0], shared.relay.totals[thread][1]};
    catch_up();
    deliver(call, job, 0, WIDTH, totals, mixed);
  });
}

extern "C" __global__ __launch_bounds__(384, 1) void paged_latent(const __grid_constant__ Call call) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) shared.init(4, 8), shared.relay.barriers.init(4, 4);
  __syncthreads();
  const i32 group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  if (group == 2) shed_registers<LOADING_REGISTERS>(), produce(call, shared);
  else if (group == 1) claim_registers<504 - REGISTERS - LOADING_REGISTERS>(), follow(call, shared);
  else claim_registers<REGISTERS>(), lead(call, shared);
}
