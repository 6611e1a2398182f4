// Units of work. Rows are numbered flat, with a packed batch's token first.
#pragma once
#include "hopper.cuh"

constexpr i32 NEVER = 0x7fffffff;

// The keys that a row may see.
struct Range {
  bool valid;
  i32 lo, hi;
};

// Up to ROWS rows at one point of the batch.
struct __align__(16) Unit {
  i32 batch, first, count;
  i32 gaps;                // whether a key of [lo, hi) may lie in no row's range
  i32 lo, hi;              // the hull of the rows' ranges
  i32 inner_lo, inner_hi;  // what they all have
  i32 index, begin;        // among the units, and the cost of those before it
  i64 request;

  // With no key at all there is still one tile, which is masked.
  INLINE i32 tiles() const { return lo < hi ? u32(hi - 1) / KEYS - u32(lo) / KEYS + 1 : 1; }
  INLINE i32 cost() const { return OVERHEAD + tiles(); }
  INLINE bool is_light() const { return count * 4 <= ROWS; }
  INLINE bool is_edge(i32 key) const { return key < inner_lo || key + KEYS > inner_hi; }
};

// The tiles of a unit that begin at keys `top`, `top - KEYS`, ... `bottom`. No rows: no more jobs.
struct Job : Unit {
  i32 top, bottom;
  i32 slot;    // of its partial result, or -1 if it has the whole unit
  i32 pieces;  // of the unit, in the record of the first
};

// What the first kernel leaves for the others.
struct Plan {
  i32 fault, units;
  i32 heavy, light_programs, tickets[2];  // for a queue
  i32 quota, total;                       // for equal shares; a quota of 0 means a queue
  struct {
    Unit first;  // of a share
    Job split;   // the unit that a program began, if others finish it
  } program[512];
};

// Bypasses the first-level cache, which may hold a line from before the plan was written.
template <class T>
INLINE T fresh(const T& from) {
  T x;
  UNROLL for (int i = 0; i < sizeof(T) / 16; i++) ((int4*)&x)[i] = __ldcg((const int4*)&from + i);
  return x;
}

extern "C" __device__ void __assertfail(const char*, const char*, u32, const char*, size_t);

INLINE void raise_faults(const Call& call) {
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0 && __ldcg(call.fault()))
    __assertfail("index out of bounds", "compile_paged", 0, "a fused op", 1);
}

extern "C" __global__ void paged_check(const __grid_constant__ Call call) {
  start_next(), await_previous(), raise_faults(call);
}
