// The end of a job, and the kernel that adds up partial results.
#pragma once
#include "softmax.cuh"

// A row of a partial result: its mixed values, and then its totals. Each four values are two pairs
// of features, eight apart, as a thread holds them.
constexpr int PARTIAL = Spec::FEATURES + (sizeof(Totals) + 31) / 32 * 8;
INLINE float* partial(const Call& call, i32 row) { return call.partials + i64(row) * PARTIAL; }
INLINE i32 feature_at(u32 place) { return place / 16 * 16 + place % 16 / 2; }

// One of a thread's two rows, as `Spec::store` takes it.
template <int N>
struct HeldRow {
  const float (&mixed)[N];
  i32 side, start;

  INLINE void each(auto store, int first = 0) const {
    UNROLL for (int i = first + 2 * side; i < N; i += 4)
      if (i / 4 * 8 < Spec::FEATURES) store(start + column_of(i), mixed[i], mixed[i + 1]);
  }

  // The four lanes of a row trade pairs, so that each stores 16 bytes. The whole warp must come
  // here: a shuffle under a branch that diverges would cost the main loop its uniform registers.
  INLINE void packed(u16* to, bool on, auto pack) const {
    constexpr int WHOLE = (2 * N < Spec::FEATURES ? 2 * N : Spec::FEATURES) / 32 * 16;
    UNROLL for (int i = 2 * side; i < WHOLE; i += 16) {
      u32 words[4];
      UNROLL for (int j = 0; j < 4; j++) words[j] = pack(start + column_of(i + 4 * j), mixed[i + 4 * j], mixed[i + 4 * j + 1]);
      UNROLL for (int step = 1; step <= 2; step++) UNROLL for (int j = 0; j < 4; j++) if (!(j & step)) {
        const bool upper = lane() & step;
        const u32 got = __shfl_xor_sync(WARP, upper ? words[j] : words[j + step], step);
        words[j] = upper ? got : words[j], words[j + step] = upper ? words[j + step] : got;
      }
      store_if(on, to + start + i / 16 * 32 + lane() % 4 * 8, {words[0], words[1], words[2], words[3]});
    }
    if (on) each([&](i32 feature, float a, float b) { *(u32*)(to + feature) = pack(feature, a, b); }, WHOLE);
  }
};

// Stores a group's result, which is the features from `feature` on of the rows from `base` on.
template <int N>
INLINE void deliver(const Call& call, const Job& job, i32 base, i32 feature, const Totals (&totals)[2], const float (&mixed)[N]) {
  const bool leads = feature == 0 && lane() % 4 == 0;
  UNROLL for (int side = 0; side < 2; side++) {
    const i32 row = base + own_row(side);
    if (!__any_sync(WARP, row < job.count)) continue;
    if (__all_sync(WARP, job.partial < 0)) {
      Spec::store(call, job, job.first + row, row < job.count, totals[side].peak * Spec::SCALE, totals[side].sums, leads, HeldRow<N>{mixed, side, feature});
    } else if (row < job.count) {
      float* to = partial(call, job.partial + row);
      UNROLL for (int i = 2 * side; i < N; i += 8)
        if (i / 8 * 16 < Spec::FEATURES) *(float4*)(to + feature + i / 8 * 16 + lane() % 4 * 4) = {mixed[i], mixed[i + 1], mixed[i + 4], mixed[i + 5]};
      if (leads) *(Totals*)(to + Spec::FEATURES) = totals[side];
    }
  }
}

INLINE void unpack(float* to, float4 x) { to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w; }

// A lane's features of a row: VECTORS fours, which lie `width` fours apart.
// Pieces are added in a fixed order, so no result depends on timing.
struct Sum {
  static constexpr int VECTORS = (Spec::FEATURES + 127) / 128, AT_ONCE = VECTORS > 2 ? 2 : 4;
  static constexpr bool WHOLE = Spec::FEATURES % 128 == 0;
  Totals totals{-INF};
  float mixed[4 * VECTORS] = {};

  INLINE void add(const Sum& other) {
    const float peak = fmaxf(totals.peak, other.totals.peak), shift = fmaxf(peak, LOWEST);
    const float own = quick_exp2((totals.peak - shift) * SLOPE), its = quick_exp2((other.totals.peak - shift) * SLOPE);
    totals.peak = peak;
    UNROLL for (int j = 0; j < Spec::SUMS; j++) totals.sums[j] = fmaf(totals.sums[j], own, other.totals.sums[j] * its);
    UNROLL for (int j = 0; j < 4 * VECTORS; j++) mixed[j] = fmaf(mixed[j], own, other.mixed[j] * its);
  }

  // Lanes that are `width` apart take different pieces.
  INLINE void gather(const Call& call, const Pieces& pieces, i32 row, i32 feature, u32 width) {
    const float* const first = partial(call, pieces.partial(call, 0) + row);
    const float* const second = partial(call, pieces.partial(call, 1) + row);
    const u32 ways = 32 / width, stride = 2 * u32(call.lanes) * u32(call.lines) * PARTIAL;
    for (u32 at = lane() / width; at < pieces.count; at += AT_ONCE * ways) {
      Sum parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const u32 piece = at + i * ways;
        if (piece >= pieces.count) continue;
        const float* from = piece ? second + (piece - 1) * stride : first;
        UNROLL for (int j = 0; j < VECTORS; j++)
          unpack(parts[i].mixed + 4 * j, __ldcg((const float4*)(from + least(feature + 4 * j * width, WHOLE ? ~0u : Spec::FEATURES - 4u))));
        UNROLL for (int j = 0; j <= Spec::SUMS; j++) ((float*)&parts[i].totals)[j] = __ldcg(from + Spec::FEATURES + j);
      }
      UNROLL for (const Sum& part : parts) add(part);
    }
  }

  struct Row {
    const float* mixed;
    i32 place, stride;
    INLINE void each(auto store) const {
      UNROLL for (int j = 0; j < 4 * VECTORS; j += 2)
        if (const u32 at = place + j / 4 * stride; WHOLE || at < Spec::FEATURES) store(feature_at(at) + j % 4 * 4, mixed[j], mixed[j + 1]);
    }
    INLINE void packed(u16* to, bool on, auto pack) const { if (on) each([&](i32 at, float a, float b) { *(u32*)(to + at) = pack(at, a, b); }); }
  };

  INLINE void store(const Call& call, const Unit& unit, i32 row, i32 feature, u32 width) {
#pragma unroll 1
    for (u32 step = width; step < 32; step *= 2) {
      Sum other;
      UNROLL for (int j = 0; j < sizeof other / 4; j++) ((float*)&other)[j] = __shfl_down_sync(WARP, ((float*)this)[j], step);
      add(other);
    }
    if (lane() >= width) return;
    Spec::store(call, unit, unit.first + row, true, totals.peak * Spec::SCALE, totals.sums, feature == 0, Row{mixed, feature, 4 * i32(width)});
  }
};

// A unit that was cut is merged by the blocks of the shares that begin inside it. The more pieces
// there are, the fewer features a warp takes, and the more pieces side by side.
INLINE void merge_cut(const Call& call, u32 quota, u32 total, u32 warp, u32 warps) {
  const u32 share = blockIdx.x / u32(call.lanes);
  Unit unit = fresh(call.plan->first[share]);
  if (!quota || share * quota >= total || unit.role) return;
  const Pieces pieces(call, unit, copy_at(call, unit, share * quota), blockIdx.x % u32(call.lanes), quota);
  if (share <= pieces.share) return;
  choose(call, unit, pieces.alike);
  const u32 split = least(32 - __clz((pieces.count - 1) / 4), 4), width = 32 >> split, blocks = pieces.count - 1;
  await_previous();
  for (u32 task = warp * blocks + share - pieces.share - 1; task < unit.count << split; task += warps * blocks) {
    const i32 row = task >> split, feature = (task * width % 32 * Sum::VECTORS + (lane() & width - 1)) * 4;
    Sum sum;
    sum.gather(call, pieces, row, feature, width), sum.store(call, unit, row, feature, width);
  }
}

INLINE void merge_members(const Call& call, u32 quota, u32 members, u32 warp, u32 warps) {
  const u32 group = Spec::group(call), alike = call.alike, lanes = call.lanes;
  for (u32 task = warp; task < members * alike * group; task += warps) {
    const u32 row = task % group, which = task / group % alike;
    Unit unit = fresh(call.sorted[task / group / alike]);
    const Unit joint = fresh(call.units[unit.joint]);
    const Pieces own(call, unit, which / lanes, which % lanes, quota), shared(call, joint, which / lanes, which % lanes, quota);
    choose(call, unit, which), await_previous();
    Sum sum;
    sum.gather(call, own, row, lane() * 4, 32), sum.gather(call, shared, (unit.seat - joint.seat) * group + row, lane() * 4, 32);
    sum.store(call, unit, row, lane() * 4, 32);
  }
}

extern "C" __global__ __launch_bounds__(256, Sum::VECTORS > 1 ? 3 : 4) void paged_merge(const __grid_constant__ Call call) {
  const u32 quota = __ldcg(&call.plan->quota), total = __ldcg(&call.plan->total), members = __ldcg(&call.plan->members);
  const u32 warp = blockIdx.y * 8 + threadIdx.x / 32, warps = gridDim.y * 8;
  merge_cut(call, quota, total, warp, warps);
  if (Spec::SHARES) merge_members(call, quota, members, warp * gridDim.x + blockIdx.x, warps * gridDim.x);
  if (blockIdx.x == 0) await_previous(), raise_faults(call);
}
