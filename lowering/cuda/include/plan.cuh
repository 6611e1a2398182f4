// Which program takes which tiles. Lengths are data, so a small kernel plans each call.
//
// Where there are many units, programs draw whole ones from a queue, longest first. Light units,
// which wait on memory, have their own queue, so that they run beside those that wait on products.
// Otherwise the units' costs are laid end to end and cut into equal shares, and the pieces of a
// unit are merged afterwards. `lanes` programs go through each share side by side.
// No result depends on which program drew a unit.
#pragma once
#include "prefixes.cuh"

// Widens a unit's bounds by those of more rows.
INLINE void absorb(Unit& unit, i32 lo, i32 hi, i32 inner_lo, i32 inner_hi) {
  unit.inner_lo = most(unit.inner_lo, inner_lo), unit.inner_hi = least(unit.inner_hi, inner_hi);
  if (lo >= hi) return;
  if (Spec::GAPS) unit.gaps |= unit.hi && (lo > unit.hi || hi < unit.lo);
  unit.lo = unit.hi ? least(unit.lo, lo) : lo, unit.hi = most(unit.hi, hi);
}

// A tile of the rows of one token. It has no rows if none is valid.
INLINE Unit survey(const Call& call, u32 item) {
  const u32 group = Spec::group(call), tokens = Spec::tokens(call);
  const u32 tiles = Spec::BY_ROW ? (group + ROWS - 1) / ROWS : 1;
  const u32 tile = item % tiles, token = item / tiles % tokens;
  Unit unit{i32(item / tiles / tokens * (u32(call.alike) / u32(call.row_tiles))), i32(token * group + tile * ROWS)};
  unit.request = Spec::request(call, token), unit.inner_hi = NEVER;
  if (Spec::SHARES) Spec::warm_lookups(call, unit, LEAST_PREFIX - 1);
  const i32 count = least(group - tile * ROWS, u32(ROWS)), last = unit.first + (Spec::BY_ROW ? count - 1 : 0);
#pragma unroll 8
  for (i32 row = unit.first / Spec::STEP * Spec::STEP; row <= last; row += Spec::STEP)
    if (const Range r = Spec::range(call, unit, row, true); r.valid) unit.count = count, absorb(unit, r.lo, r.hi, r.lo, r.hi);
  return unit;
}

// In a packed batch, a token takes in those of its request that follow it in an aligned block.
INLINE void pack(const Call& call, Unit& unit, bool exists) {
  __shared__ int4 bounds[1024];
  __shared__ i64 requests[1024];
  __shared__ struct { bool follows, valid, gaps; } flags[1025];
  const u32 thread = threadIdx.x, group = Spec::group(call), block = most(ROWS / group, 1u);
  __syncthreads();
  bounds[thread] = {unit.lo, unit.hi, unit.inner_lo, unit.inner_hi}, requests[thread] = unit.request;
  __syncthreads();
  const bool follows = exists && thread % block && unit.first && requests[thread - 1] == unit.request;
  flags[thread] = {follows, unit.count > 0, unit.gaps > 0};
  if (thread == 0) flags[blockDim.x].follows = false;
  __syncthreads();
  if (follows) unit.count = 0;
  else for (u32 t = thread + 1; flags[t].follows; t++) {
    if (flags[t].valid) unit.count = (t + 1 - thread) * group;
    unit.gaps |= flags[t].gaps, absorb(unit, bounds[t].x, bounds[t].y, bounds[t].z, bounds[t].w);
  }
}

// Over the threads before this one, the sum of `x` and how many are not 0. `totals` gains the same
// over all threads.
INLINE uint2 exclusive_sums(u32 x, uint2& totals) {
  __shared__ uint2 warps[32];
  const u32 warp = threadIdx.x / 32, present = __ballot_sync(WARP, x);
  u32 running = x;
  UNROLL for (int step = 1; step < 32; step *= 2)
    if (const u32 below = __shfl_up_sync(WARP, running, step); lane() >= step) running += below;
  __syncthreads();
  if (lane() == 31) warps[warp] = {running, u32(__popc(present))};
  __syncthreads();
  const uint2 whole = warps[lane()];
  auto sum = [](u32 y, u32 count) { return __reduce_add_sync(WARP, lane() < count ? y : 0); };
  const uint2 before{totals.x + sum(whole.x, warp) + running - x, totals.y + sum(whole.y, warp) + __popc(present << 1 << 31 - lane())};
  totals.x += sum(whole.x, blockDim.x / 32), totals.y += sum(whole.y, blockDim.x / 32);
  return before;
}

INLINE u32 exclusive_sum(u32 x, auto& total) {
  uint2 totals{};
  const u32 before = exclusive_sums(x, totals).x;
  return total += totals.x, before;
}

// Eight buckets to an octave of cost. Within one, neighbours stay together and share their keys.
constexpr int BUCKETS = 256;
INLINE i32 bucket(const Unit& unit) {
  const i32 rank = least(i32(to_bits(unit.tiles()) >> 20) - 127 * 8, BUCKETS / 2 - 1);
  return unit.is_light() * (BUCKETS / 2) + BUCKETS / 2 - 1 - rank;
}

extern "C" __global__ __launch_bounds__(1024) void paged_plan(const __grid_constant__ Call call) {
  start_next();
  __shared__ i32 places[BUCKETS], longest, shortest, heavy, light_cost;
  __shared__ Prefixes prefixes;
  Plan& plan = *call.plan;
  const i32 thread = threadIdx.x, programs = call.programs;
  if (thread < BUCKETS) places[thread] = 0;
  if (thread == 0) plan.fault = plan.members = plan.tickets[0] = plan.tickets[1] = longest = heavy = light_cost = 0, shortest = NEVER;
  if (Spec::SHARES) prefixes.clear();
  __syncthreads();

  uint2 totals{};
  u32 &total = totals.x, &units = totals.y;
  auto enrol = [&](Unit& unit) {
    const i32 cost = unit.count ? unit.cost() : 0;
    const uint2 before = exclusive_sums(cost, totals);
    unit.begin = before.x, unit.index = before.y;
    if (cost) record(call.units[unit.index], unit);
    return cost;
  };
  Unit unit;
  const i32 block = Spec::PACKED ? most(ROWS / Spec::group(call), 1) : 1, round = blockDim.x / block * block;
  for (i32 first = 0; first < call.items; first += round) {
    const bool exists = thread < round && first + thread < call.items;
    unit = exists ? survey(call, first + thread) : Unit{};
    if (Spec::PACKED) pack(call, unit, exists);
    const i32 cost = enrol(unit);
    if (!__any_sync(WARP, cost)) continue;
    if (cost) atomicAdd(places + bucket(unit), 1);
    const i32 top = __reduce_max_sync(WARP, cost), bottom = __reduce_min_sync(WARP, cost ? cost : NEVER);
    const i32 light = __reduce_add_sync(WARP, unit.is_light() ? cost : 0), tall = __reduce_add_sync(WARP, i32(!unit.is_light()));
    if (lane() == 0) atomicMax(&longest, top), atomicMin(&shortest, bottom), atomicAdd(&heavy, tall), atomicAdd(&light_cost, light);
  }
  __syncthreads();
  const u32 copies = call.copies, shares = call.shares;
  const bool is_held = units <= blockDim.x, fits = float(longest) * units * copies < 1 << 29;
  if (is_held && call.items > round) unit = thread < units ? fresh(call.units[thread]) : Unit{};

  Unit joint{};
  bool joined = false;
  if constexpr (Spec::SHARES) {
    joined = is_held && fits && prefixes.join(call, unit, joint, units);
    if (joined) units = total = 0, enrol(unit), enrol(joint), prefixes.seat(call, unit, joint);
  }

  // Estimate when each way would end. Shares lose the second-level cache where units share keys.
  const float even = __fdividef(float(total) * copies, shares);
  const float waves = ceilf(__fdividef(float(units) * copies, shares) - 1e-3f);
  const float tail = waves > 1 ? (shortest + __fdividef(total, units)) / 4 : 0;
  const float queued = most(most(float(longest), waves * shortest), even + tail);
  const float shared = most(even, float(LEAST_SHARE)) * (call.block > 1 && heavy ? 1.125f : 1) + MERGE_COST;
  const bool splits = joined || (shared < queued && fits);
  const u32 quota = splits ? most((total * copies + shares - 1) / shares, u32(LEAST_SHARE)) : 0;
  if (thread == 0) {
    plan.units = units, plan.heavy = heavy, plan.quota = quota, plan.total = total * copies;
    plan.light_programs = fits ? programs * __fdividef(light_cost, total + 1) * 0.8f : 0;
  }
  if (!splits) {
    u32 ignored = 0;
    const i32 before = exclusive_sum(thread < BUCKETS ? places[thread] : 0, ignored);
    if (thread < BUCKETS) places[thread] = before;
    __syncthreads();
  }
  auto place = [&](const Unit& u) {
    if (!splits) record(call.sorted[atomicAdd(places + bucket(u), 1)], u);
    else for (u32 s = (u.begin * copies + quota - 1) / quota; s * quota < (u.begin + u.cost()) * copies; s++) record(plan.first[s], u);
  };
  if (!is_held) for (i32 i = thread; i < units; i += blockDim.x) place(fresh(call.units[i]));
  else if (unit.count) place(unit);
  if (joint.count) place(joint);
}
