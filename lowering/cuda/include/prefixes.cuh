// Finds requests whose tables begin alike. Part of the planning kernel: a thread has one unit.
//
// Units with the same page at key LEAST_PREFIX - 1 are compared, page by page, with the first of
// them. Each hands as many whole tiles as agree to a joint unit.
#pragma once
#include "work.cuh"

constexpr i32 LEAST_PREFIX = 256;

// How many keys a warp finds to lie at the same places in two units, of the first `limit`.
INLINE i32 common_keys(const Call& call, const Unit& a, const Unit& b, i32 limit) {
  constexpr int AT_ONCE = sizeof(Lookups) > 4 ? 8 : 16;
  const u32 page = Spec::page(call), pages = (limit - 1) / page + 1;
  u32 common = pages;
  for (u32 first = lane(); first - lane() < common; first += AT_ONCE * 32) {
    Lookups found[AT_ONCE][2];
    UNROLL for (int i = 0; i < 2 * AT_ONCE; i++)
      found[i / 2][i % 2] = Spec::look_up(call, i % 2 ? a : b, least(first + i / 2 * 32, pages - 1) * page, true);
    UNROLL for (int i = 0; i < AT_ONCE; i++) common = least(common, found[i][0] == found[i][1] ? pages : first + i * 32);
    common = __reduce_min_sync(WARP, common);
  }
  return least(common * page, u32(limit)) / KEYS * KEYS;
}

struct Prefixes {
  static constexpr u32 SLOTS = 2048;
  union {
    struct { u32 marks[SLOTS]; i32 firsts[SLOTS]; };  // a hash table
    struct { i32 leaders[1024], commons[1024], seated[1024], joints[1024]; };
  };

  INLINE void clear() {
    for (u32 i = threadIdx.x; i < SLOTS; i += blockDim.x) marks[i] = 0, firsts[i] = NEVER;
  }

  // Whether there is any joint. If so, `unit` may have become a member and `joint` have rows.
  INLINE bool join(const Call& call, Unit& unit, Unit& joint, i32 units) {
    const i32 group = Spec::group(call), thread = threadIdx.x;
    const bool able = unit.count == group && 2 * group <= ROWS && unit.inner_lo == 0 && unit.inner_hi >= LEAST_PREFIX;
    const u32 mark = Spec::mark(Spec::look_up(call, unit, LEAST_PREFIX - 1, able)) * 2 + 1;
    u32 slot = mark * 2654435761u >> 21, found = 0;
    while (able && (found = atomicCAS(marks + slot, 0, mark)) && found != mark) slot = (slot + 1) % SLOTS;
    if (able) atomicMin(firsts + slot, unit.index);
    if (!__syncthreads_or(found)) return false;

    const i32 leader = able ? firsts[slot] : -1;
    if (able) for (i64 key = 0; key < unit.inner_hi; key += 16ll * Spec::page(call)) Spec::warm_lookups(call, unit, key);
    __syncthreads();
    if (unit.count) leaders[unit.index] = leader, commons[unit.index] = 0;
    __syncthreads();
    for (i32 i = thread / 32; i < units; i += blockDim.x / 32) {
      if (leaders[i] < 0 || leaders[i] == i) continue;
      const Unit own = fresh(call.units[i]), first = fresh(call.units[leaders[i]]);
      const i32 common = common_keys(call, own, first, least(own.inner_hi, first.inner_hi));
      if (common >= LEAST_PREFIX && lane() == 0) commons[i] = common, atomicMax(commons + leaders[i], common);
    }
    __syncthreads();

    // Members sit by leader, and then in order, so that no result depends on timing.
    i32 members = 0, earlier = 0, rank = 0, size = 0;
    if (able || thread == 0) for (i32 i = 0; i < units; i++) {
      const bool in = commons[i], fellow = in && leaders[i] == leader;
      members += in, earlier += in && leaders[i] < leader, size += fellow, rank += fellow && i < unit.index;
    }
    const bool joins = able && commons[unit.index];
    if (joins) unit.role = MEMBER, unit.seat = earlier + rank, seated[unit.seat] = unit.lo = commons[unit.index];
    __syncthreads();
    const i32 places = ROWS / group;
    if (joins && rank % places == 0) {
      const Unit first = fresh(call.units[leader]);
      joint = {first.batch, 0, least(size - rank, places) * group, 0, 0, 0, 0, NEVER, 0, 0, first.request, JOINT, unit.seat};
      for (i32 i = 0; i * group < joint.count; i++)
        joint.hi = most(joint.hi, seated[unit.seat + i]), joint.inner_hi = least(joint.inner_hi, seated[unit.seat + i]);
    }
    unit.joint = unit.seat - rank % places;  // its first seat, until `seat` knows its index
    if (thread == 0) call.plan->members = members;
    return __syncthreads_or(members);
  }

  INLINE void seat(const Call& call, Unit unit, const Unit& joint) {
    if (joint.count) joints[joint.seat] = joint.index;
    __syncthreads();
    if (unit.role == MEMBER) unit.joint = joints[unit.joint], record(call.sorted[unit.seat], unit);
  }
};
