// Units of work. Rows are numbered flat, with a packed batch's token first.
#pragma once
#include "hopper.cuh"

constexpr i32 NEVER = 0x7fffffff;

// The keys that a row may see.
struct Range {
  bool valid;
  i32 lo, hi;
};

// Requests that begin with the same keys are members of a joint unit, which has all their rows and
// reads those keys once. A member is left with the rest of its keys. See prefixes.cuh.
enum Role : i32 { ALONE, MEMBER, JOINT };

// Up to ROWS rows at one point of the batch.
struct __align__(16) Unit {
  i32 batch, first, count;
  i32 gaps;                // whether a key of [lo, hi) may lie in no row's range
  i32 lo, hi;              // the hull of the rows' ranges
  i32 inner_lo, inner_hi;  // what they all have
  i32 index, begin;        // among the units, and the cost of those before it
  i64 request;
  Role role;
  i32 seat, joint;  // a member's place in `Call::sorted`, or a joint's first; and its joint's index
  i32 spare;

  // With no key at all there is still one tile, which is masked.
  INLINE i32 tiles() const { return lo < hi ? u32(hi - 1) / KEYS - u32(lo) / KEYS + 1 : 1; }
  INLINE i32 cost() const { return OVERHEAD + tiles(); }
  INLINE bool is_light() const { return count * 4 <= ROWS; }
};

// The tiles of a unit that begin at keys `top`, `top - KEYS`, ... `bottom`. No rows: no more jobs.
struct Job : Unit {
  i32 top, bottom;
  i32 partial;  // the first row of its partial result, or -1 if its result is final
};

// What the first kernel leaves for the others.
struct Plan {
  i32 fault, units;
  i32 heavy, light_programs, tickets[2];  // for a queue
  i32 quota, total;                       // for equal shares; a quota of 0 means a queue
  i32 members;
  Unit first[512];  // of each share
};

// Bypasses the first-level cache, which may hold a line from before the plan was written.
template <class T>
INLINE T fresh(const T& from) {
  T x;
  UNROLL for (int i = 0; i < sizeof(T) / 16; i++) ((int4*)&x)[i] = __ldcg((const int4*)&from + i);
  return x;
}

INLINE void record(Unit& to, Unit from) {
  UNROLL for (int i = 0; i < sizeof from / 16; i++) __stcg((int4*)&to + i, ((int4*)&from)[i]);
}

// Whose row a unit's row is, and where the keys that it sees in this unit end.
struct Owner {
  i32 batch, row, limit;
  i64 request;
};

INLINE Owner owner_of(const Call& call, const Unit& unit, u32 row, u32 group) {
  if (unit.role != JOINT) return {unit.batch, i32(row), NEVER, unit.request};
  const Unit member = fresh(call.sorted[unit.seat + least(row, u32(unit.count - 1)) / group]);
  return {i32(member.batch + u32(unit.batch) % u32(call.alike)), i32(member.first + row % group), member.lo, member.request};
}

extern "C" __device__ void __assertfail(const char*, const char*, u32, const char*, size_t);

INLINE void raise_faults(const Call& call, bool in_every_program = false) {
  if ((in_every_program || (blockIdx.x == 0 && blockIdx.y == 0)) && threadIdx.x == 0 && __ldcg(call.fault()))
    __assertfail("compile_paged: index out of bounds", "compile_paged", 0, "a fused op", 1);
}

extern "C" __global__ void paged_check(const __grid_constant__ Call call) {
  start_next(), await_previous(), raise_faults(call);
}
