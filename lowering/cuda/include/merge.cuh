// The end of a job, and the kernel that adds up partial results.
#pragma once
#include "softmax.cuh"

// A row of a partial result: its mixed values, and then its totals.
constexpr int PARTIAL = Spec::FEATURES + (sizeof(Totals) + 31) / 32 * 8;
INLINE float* partial(const Call& call, i32 row) { return call.partials + i64(row) * PARTIAL; }

// Stores a group's result, which is the features from `feature` on of the rows from `base` on.
template <int N>
INLINE void deliver(const Call& call, const Job& job, i32 base, i32 feature, const Totals (&totals)[2], const float (&mixed)[N]) {
  const bool leads = feature == 0 && lane() % 4 == 0;
  UNROLL for (int side = 0; side < 2; side++) {
    const i32 row = base + own_row(side);
    auto pairs = [&](auto store) {
      UNROLL for (int i = 2 * side; i < N; i += 4)
        if (i / 4 * 8 < Spec::FEATURES) store(feature + column_of(i), mixed[i], mixed[i + 1]);
    };
    if (row >= job.count) continue;
    if (job.partial < 0) {
      Spec::store(call, job, job.first + row, totals[side].peak * Spec::SCALE, totals[side].sums, leads, pairs);
    } else {
      float* to = partial(call, job.partial + row);
      pairs([&](i32 at, float a, float b) { *(float2*)(to + at) = {a, b}; });
      if (leads) *(Totals*)(to + Spec::FEATURES) = totals[side];
    }
  }
}

// Four features of a row. Pieces are added in a fixed order, so no result depends on timing.
struct Sum {
  Totals totals{-INF};
  float4 mixed{};

  INLINE void add(const Sum& other) {
    const float peak = fmaxf(totals.peak, other.totals.peak), shift = fmaxf(peak, LOWEST);
    const float own = quick_exp2((totals.peak - shift) * SLOPE), its = quick_exp2((other.totals.peak - shift) * SLOPE);
    totals.peak = peak;
    UNROLL for (int j = 0; j < Spec::SUMS; j++) totals.sums[j] = fmaf(totals.sums[j], own, other.totals.sums[j] * its);
    UNROLL for (int j = 0; j < 4; j++) (&mixed.x)[j] = fmaf((&mixed.x)[j], own, (&other.mixed.x)[j] * its);
  }

  // Every `ways`-th piece, from piece `way` on.
  INLINE void gather(const Call& call, const Pieces& pieces, i32 row, i32 feature, u32 way, u32 ways) {
    const float* const first = partial(call, pieces.partial(call, 0) + row);
    const float* const second = partial(call, pieces.partial(call, 1) + row);
    for (u32 at = way; at < pieces.count; at += AT_ONCE * ways) {
      Sum parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const u32 piece = at + i * ways;
        if (piece >= pieces.count) continue;
        const float* from = piece ? second + (piece - 1) * 2 * u32(call.lanes) * u32(call.lines) * PARTIAL : first;
        parts[i].mixed = __ldcg((const float4*)(from + feature));
        UNROLL for (int j = 0; j <= Spec::SUMS; j++) ((float*)&parts[i].totals)[j] = __ldcg(from + Spec::FEATURES + j);
      }
      UNROLL for (const Sum& part : parts) add(part);
    }
  }

  // Stores the sum over the lanes that are `width` apart.
  INLINE void store(const Call& call, const Unit& unit, i32 row, i32 feature, u32 width) {
    for (u32 step = width; step < 32; step *= 2) {
      Sum other;
      UNROLL for (int j = 0; j <= Spec::SUMS; j++) ((float*)&other.totals)[j] = __shfl_down_sync(WARP, ((float*)&totals)[j], step);
      UNROLL for (int j = 0; j < 4; j++) (&other.mixed.x)[j] = __shfl_down_sync(WARP, (&mixed.x)[j], step);
      add(other);
    }
    if (lane() < width && feature < Spec::FEATURES)
      Spec::store(call, unit, unit.first + row, totals.peak * Spec::SCALE, totals.sums, feature == 0, [&](auto store) {
        store(feature, mixed.x, mixed.y), store(feature + 2, mixed.z, mixed.w);
      });
  }

  static constexpr int AT_ONCE = 4;
};

// A unit that was cut is merged by the blocks of the shares that begin inside it. The more pieces
// there are, the fewer features a warp takes, and the more pieces side by side.
INLINE void merge_cut(const Call& call, u32 quota, u32 total, u32 warp, u32 warps) {
  const u32 share = blockIdx.x / u32(call.lanes);
  Unit unit = fresh(call.plan->first[share]);
  if (!quota || share * quota >= total || unit.role) return;
  const Pieces pieces(call, unit, alike_at(call, unit, share * quota), quota);
  if (share <= pieces.share) return;
  choose(call, unit, pieces.alike);
  const u32 ways = least(1u << 32 - __clz((pieces.count - 1) / Sum::AT_ONCE), 16u), width = 32 / ways;
  const u32 blocks = (Spec::FEATURES / 4 + width - 1) / width;
  await_previous();
  for (u32 task = warp * (pieces.count - 1) + share - pieces.share - 1; task < unit.count * blocks; task += warps * (pieces.count - 1)) {
    const i32 row = task / blocks, feature = (task % blocks * width + lane() % width) * 4;
    Sum sum;
    sum.gather(call, pieces, row, least(feature, Spec::FEATURES - 4), lane() / width, ways);
    sum.store(call, unit, row, feature, width);
  }
}

INLINE void merge_members(const Call& call, u32 quota, u32 members, u32 warp, u32 warps) {
  constexpr u32 BLOCKS = (Spec::FEATURES + 127) / 128;
  const u32 group = Spec::group(call), alike = call.alike;
  for (u32 task = warp; task < members * alike * group * BLOCKS; task += warps) {
    const u32 row = task / BLOCKS % group, point = task / BLOCKS / group, feature = task % BLOCKS * 128 + lane() * 4;
    Unit unit = fresh(call.sorted[point / alike]);
    const Unit joint = fresh(call.units[unit.joint]);
    const Pieces own(call, unit, point % alike, quota), shared(call, joint, point % alike, quota);
    choose(call, unit, own.alike), await_previous();
    Sum sum;
    sum.gather(call, own, row, least(feature, Spec::FEATURES - 4u), 0, 1);
    sum.gather(call, shared, (unit.seat - joint.seat) * group + row, least(feature, Spec::FEATURES - 4u), 0, 1);
    sum.store(call, unit, row, feature, 32);
  }
}

extern "C" __global__ __launch_bounds__(256, 4) void paged_merge(const __grid_constant__ Call call) {
  const u32 quota = __ldcg(&call.plan->quota), total = __ldcg(&call.plan->total), members = __ldcg(&call.plan->members);
  const u32 warp = blockIdx.y * 8 + threadIdx.x / 32, warps = gridDim.y * 8;
  merge_cut(call, quota, total, warp, warps);
  if (Spec::SHARES) merge_members(call, quota, members, warp * gridDim.x + blockIdx.x, warps * gridDim.x);
  if (blockIdx.x == 0) await_previous(), raise_faults(call);
}
