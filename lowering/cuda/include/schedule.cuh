// Which program takes which tiles. Lengths are data, so a small kernel plans each call.
//
// Where there are many units, programs draw whole ones from a queue, longest first. Light units,
// which wait on memory, have their own queue, so that they run beside those that wait on products.
// Otherwise the units' costs are laid end to end and cut into equal shares, and the pieces of a
// unit are merged afterwards. `lanes` programs go through each share side by side.
// No result depends on which program drew a unit.
#pragma once
#include "work.cuh"

// The unit that a candidate stands for; it has no rows if there is none. In a packed batch every
// token is a candidate. It leads a unit if it starts a request, or an aligned block of tokens.
INLINE Unit survey(const Call& call, u32 item) {
  const u32 group = Spec::group(call), tokens = Spec::tokens(call);
  const u32 tiles = Spec::BY_ROW ? (group + ROWS - 1) / ROWS : 1;
  const u32 tile = item % tiles, token = item / tiles % tokens;
  Unit unit{i32(item / tiles / tokens * (u32(call.alike) / u32(call.row_tiles))), i32(token * group + tile * ROWS)};
  u32 end = token + 1;
  if constexpr (Spec::PACKED) {
    const u32 block = most(ROWS / group, 1u), limit = least(token - token % block + block, tokens);
    unit.request = Spec::request(call, token);
    if (token % block && Spec::request(call, token - 1) == unit.request) return unit;
    end = limit;
#pragma unroll 8
    for (u32 t = limit - 1; t > token; t--) end = Spec::request(call, t) == unit.request ? end : t;
  }
  const i32 count = least((end - token) * group - tile * ROWS, u32(ROWS));
  const i32 last = unit.first + (Spec::BY_ROW ? count - 1 : 0);
  unit.lo = unit.inner_hi = NEVER;
#pragma unroll 8
  for (i32 row = unit.first / Spec::STEP * Spec::STEP; row <= last; row += Spec::STEP) {
    const Range r = Spec::range(call, unit, row, true);
    if (r.valid) unit.count = count, unit.inner_lo = most(unit.inner_lo, r.lo), unit.inner_hi = least(unit.inner_hi, r.hi);
    if (r.valid && r.lo < r.hi) {
      if (Spec::GAPS) unit.gaps |= unit.hi && (r.lo > unit.hi || r.hi < unit.lo);
      unit.lo = least(unit.lo, r.lo), unit.hi = most(unit.hi, r.hi);
    }
  }
  if (!unit.hi) unit.lo = 0;
  return unit;
}

// The sum of `x` over the threads before this one. `total` gains the sum over all of them.
template <class T>
INLINE T exclusive_sum(T x, T& total) {
  __shared__ T warps[32];
  auto running = [](T y) {
    UNROLL for (int step = 1; step < 32; step *= 2)
      if (const T below = __shfl_up_sync(WARP, y, step); lane() >= step) y += below;
    return y;
  };
  const T own = running(x);
  __syncthreads();
  if (lane() == 31) warps[threadIdx.x / 32] = own;
  __syncthreads();
  const T whole = lane() < blockDim.x / 32 ? warps[lane()] : 0, sums = running(whole);
  total += __shfl_sync(WARP, sums, 31);
  return own - x + __shfl_sync(WARP, sums - whole, threadIdx.x / 32);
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
  Plan& plan = *call.plan;
  const i32 thread = threadIdx.x, programs = call.programs;
  if (thread < BUCKETS) places[thread] = 0;
  if (thread == 0) plan.fault = plan.tickets[0] = plan.tickets[1] = longest = heavy = light_cost = 0, shortest = NEVER;
  for (i32 p = thread; p < programs; p += blockDim.x) plan.program[p].split.pieces = 0;
  __syncthreads();

  i32 units = 0;
  i64 total = 0;
  Unit unit;
  for (i32 item = thread; item - thread < call.items; item += blockDim.x) {
    unit = item < call.items ? survey(call, item) : Unit{};
    const i32 cost = unit.count ? unit.cost() : 0;
    i64 sum = 0;  // a count of units in its low bits, under their cost
    const i64 before = exclusive_sum(i64(cost) << 11 | (cost > 0), sum);
    unit.index = units + (before & 2047), unit.begin = total + (before >> 11);
    units += sum & 2047, total += sum >> 11;
    if (cost) call.units[unit.index] = unit, atomicAdd(places + bucket(unit), 1);
    const i32 top = __reduce_max_sync(WARP, cost), bottom = __reduce_min_sync(WARP, cost ? cost : NEVER);
    const i32 light = __reduce_add_sync(WARP, unit.is_light() ? cost : 0), tall = __reduce_add_sync(WARP, i32(!unit.is_light()));
    if (lane() == 0) atomicMax(&longest, top), atomicMin(&shortest, bottom), atomicAdd(&heavy, tall), atomicAdd(&light_cost, light);
  }
  __syncthreads();

  // Estimate when each way would end. Shares lose the second-level cache where units share keys.
  const i32 copies = u32(call.alike) / u32(call.lanes), shares = u32(programs) / u32(call.lanes);
  const float even = __fdividef(float(total) * copies, shares);
  const float waves = ceilf(__fdividef(float(units) * copies, shares) - 1e-3f);
  const float tail = waves > 1 ? (shortest + __fdividef(total, units)) / 4 : 0;
  const float queued = most(most(float(longest), waves * shortest), even + tail);
  const float shared = most(even, float(LEAST_SHARE)) * (call.block > 1 && heavy ? 1.125f : 1) + MERGE_COST;
  const bool splits = shared < queued && total * copies < 1 << 30;
  const u32 quota = splits ? most((u32(total * copies) + shares - 1) / shares, u32(LEAST_SHARE)) : 0;
  if (thread == 0) {
    plan.units = units, plan.heavy = heavy, plan.quota = quota, plan.total = total * copies;
    plan.light_programs = programs * __fdividef(light_cost, total + 1) * 0.8f;
  }
  if (!splits) {
    i32 ignored = 0;
    const i32 before = exclusive_sum(thread < BUCKETS ? places[thread] : 0, ignored);
    if (thread < BUCKETS) places[thread] = before;
    __syncthreads();
  }
  auto place = [&](const Unit& u) {
    if (!splits) call.sorted[atomicAdd(places + bucket(u), 1)] = u;
    else for (u32 s = (u.begin * copies + quota - 1) / quota; s * quota < (u.begin + u.cost()) * copies; s++) plan.program[s].first = u;
  };
  if (call.items > blockDim.x) for (i32 i = thread; i < units; i += blockDim.x) place(call.units[i]);
  else if (unit.count) place(unit);
}

// Hands a program its jobs. It lives in shared memory, and one thread uses it.
struct Dealer {
  Unit unit;
  u32 units, heavy, light_programs, quota, at, limit;

  INLINE void begin(const Call& call) {
    const u32 share = blockIdx.x / u32(call.lanes);
    const int4 head = __ldcg((const int4*)call.plan), rest = __ldcg((const int4*)call.plan + 1);
    unit = fresh(call.plan->program[share].first);
    units = head.y, heavy = head.z, light_programs = head.w, quota = rest.z;
    at = share * quota, limit = least(at + quota, u32(rest.w));
  }

  INLINE void deal(const Call& call, Job& job) { quota ? walk(call, job) : draw(call, job); }

  static INLINE void open(const Call& call, Job& job, const Unit& unit, u32 alike, i32 start, i32 stop) {
    (Unit&)job = unit;
    job.batch += alike / u32(call.row_tiles);
    if (!Spec::BY_ROW) {
      job.first = alike % u32(call.row_tiles) * ROWS;
      job.count = least(Spec::group(call) - job.first, ROWS);
    }
    job.bottom = (u32(unit.lo) / KEYS + start) * KEYS, job.top = job.bottom + (stop - start - 1) * KEYS;
    job.slot = start == 0 && stop == unit.tiles() ? -1 : 2 * i32(blockIdx.x) + (start == 0);
  }

  INLINE void draw(const Call& call, Job& job) {
    bool light = blockIdx.x * light_programs % u32(call.programs) < light_programs;
    for (int turn = 0; turn < 2; turn++, light = !light) {
      const u32 count = light ? units - heavy : heavy, alike = call.alike, block = light ? 1 : call.block;
      const u32 ticket = count ? atomicAdd(call.plan->tickets + light, 1) : 0;
      if (ticket >= count * alike) continue;
      const u32 first = ticket / (block * alike) * block, size = least(block, count - first), rest = ticket - first * alike;
      const Unit drawn = fresh(call.sorted[light * heavy + first + rest % size]);
      return open(call, job, drawn, rest / size, 0, drawn.tiles());
    }
    job.count = 0;
  }

  // A unit's overhead comes first, then its tiles. Each tile goes to the share that holds it.
  INLINE void walk(const Call& call, Job& job) {
    const u32 lanes = call.lanes, copies = u32(call.alike) / lanes;
    while (at < limit) {
      if (at >= (unit.begin + unit.cost()) * copies) unit = fresh(call.units[unit.index + 1]);
      const u32 cost = unit.cost(), copy = (at - unit.begin * copies) / cost;
      const u32 origin = unit.begin * copies + copy * cost + OVERHEAD, end = origin + unit.tiles();
      const i32 start = most(at, origin) - origin, stop = least(limit, end) - origin;
      at = end;
      if (stop <= start) continue;
      open(call, job, unit, copy * lanes + blockIdx.x % lanes, start, stop);
      job.pieces = (end - 1) / quota - origin / quota + 1;
      if (start == 0 && job.slot >= 0) call.plan->program[blockIdx.x].split = job;
      return;
    }
    job.count = 0;
  }
};

// Jobs on their way from the dealer to every warp of a program.
struct Jobs {
  static constexpr int STAGES = 3;
  Job jobs[STAGES];
  Dealer dealer;
  Barriers<STAGES> barriers;

  template <bool DEALS, class Work>
  INLINE void each(const Call& call, Work work) {
    const bool deals = DEALS && threadIdx.x % 128 == 0;
    if (DEALS) await_previous();
    if (deals) dealer.begin(call);
    for (Ring ring(barriers);; ring.release()) {
      if (deals) ring.claim(), dealer.deal(call, jobs[ring.stage]), ring.fill();
      __syncwarp();
      ring.take();
      const Job& job = jobs[ring.stage];
      if (!__shfl_sync(WARP, job.count, 0)) return;
      work(job);
    }
  }
};
