// Follows the plan: which jobs a program does, and where their partial results lie.
#pragma once
#include "plan.cuh"

// The shares among which one of a unit's `alike` is cut. Its overhead comes first, then its tiles.
// Each tile goes to the share that holds it.
struct Pieces {
  u32 alike, lane, origin, share, count;
  i32 whole;  // where the result goes if it is not cut

  INLINE Pieces(const Call& call, const Unit& unit, u32 copy, u32 lane, u32 quota) : lane(lane) {
    alike = copy * u32(call.lanes) + lane, origin = unit.begin * u32(call.copies) + copy * unit.cost() + OVERHEAD;
    share = origin / quota, count = (origin + unit.tiles() - 1) / quota - share + 1;
    const u32 seat = ((unit.role == JOINT) * u32(call.alike) + alike) * u32(call.seats) + unit.seat;
    whole = Spec::SHARES && unit.role ? 2 * u32(call.programs) * u32(call.lines) + seat * Spec::group(call) : -1;
  }

  INLINE i32 partial(const Call& call, u32 piece) const {
    const u32 program = (share + piece) * u32(call.lanes) + lane;
    return count > 1 ? (2 * program + (piece == 0)) * u32(call.lines) : whole;
  }
};

// Which copy of a unit lies at a point of the shares.
INLINE u32 copy_at(const Call& call, const Unit& unit, u32 at) {
  return (at - unit.begin * u32(call.copies)) / unit.cost();
}

INLINE void choose(const Call& call, Unit& unit, u32 alike) {
  unit.batch += alike / u32(call.row_tiles);
  if (!Spec::BY_ROW && (!Spec::SHARES || unit.role != JOINT)) {
    unit.first = alike % u32(call.row_tiles) * ROWS;
    unit.count = least(Spec::group(call) - unit.first, ROWS);
  }
}

// Hands a program its jobs. It lives in shared memory, and one thread uses it.
struct Dealer {
  Unit unit;
  u32 units, heavy, light_programs, quota, share, lane, at, limit;

  INLINE void begin(const Call& call) {
    const u32 share = this->share = blockIdx.x / u32(call.lanes);
    lane = blockIdx.x % u32(call.lanes);
    await_previous(), start_next();  // the merge may then read the plan
    const int4 head = __ldcg((const int4*)call.plan), rest = __ldcg((const int4*)call.plan + 1);
    unit = fresh(call.plan->first[share]);
    units = head.y, heavy = head.z, light_programs = head.w, quota = rest.z;
    at = share * quota, limit = least(at + quota, u32(rest.w));
  }

  INLINE void deal(const Call& call, Job& job) { quota ? walk(call, job) : draw(call, job); }

  static INLINE void open(const Call& call, Job& job, const Unit& unit, u32 alike, i32 start, i32 stop, i32 partial) {
    (Unit&)job = unit, choose(call, job, alike), job.partial = partial;
    job.bottom = (u32(unit.lo) / KEYS + start) * KEYS, job.top = job.bottom + (stop - start - 1) * KEYS;
  }

  INLINE void draw(const Call& call, Job& job) {
    bool light = blockIdx.x * light_programs % u32(call.programs) < light_programs;
    for (int turn = 0; turn < 2; turn++, light = !light) {
      const u32 count = light ? units - heavy : heavy, alike = call.alike, block = light ? 1 : call.block;
      const u32 ticket = count ? atomicAdd(call.plan->tickets + light, 1) : 0;
      if (ticket >= count * alike) continue;
      const u32 first = ticket / (block * alike) * block, size = least(block, count - first), rest = ticket - first * alike;
      const Unit drawn = fresh(call.sorted[light * heavy + first + rest % size]);
      return open(call, job, drawn, rest / size, 0, drawn.tiles(), -1);
    }
    job.count = 0;
  }

  INLINE void walk(const Call& call, Job& job) {
    const u32 copies = call.copies;
    while (at < limit) {
      if (at >= (unit.begin + unit.cost()) * copies) unit = fresh(call.units[unit.index + 1]);
      const Pieces pieces(call, unit, copy_at(call, unit, at), lane, quota);
      const u32 end = pieces.origin + unit.tiles();
      const i32 start = most(at, pieces.origin) - pieces.origin, stop = least(limit, end) - pieces.origin;
      at = end;
      if (stop > start) return open(call, job, unit, pieces.alike, start, stop, pieces.partial(call, share - pieces.share));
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
