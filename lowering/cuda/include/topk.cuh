// The best k of each row of logits, by a radix select. A program takes a row.
//
// Logits lie in the workspace as grades, which are unsigned and least for the best. Up to three
// histograms, each of the next bits, narrow down the grade at which the winners end. Their ranks
// come from a prefix sum and not from a race, so timing changes no result.
#pragma once
#include "plan.cuh"

constexpr int BINS = 4096, OWN_BINS = 8;  // so a program has at least 512 threads
constexpr int DEPTH = 32;                 // grades in a thread's registers
constexpr u32 NO_GRADE = ~0u;

// NaN is the best of all.
INLINE u32 flipped(u32 bits) { return i32(bits) < 0 ? bits : bits ^ 0x7fffffff; }
INLINE u32 grade_of(float logit) { return logit != logit ? 0 : flipped(to_bits(logit)); }

// Columns [lo, hi) of a row, a tile at a time. Each pass begins with the tile that the last one held.
struct Grades {
  u32* row;
  i32 lo, hi, first, stride;
  u32 held[DEPTH];

  INLINE i32 column(i32 i) const { return first + (i / 4 * blockDim.x + threadIdx.x) * 4 + i % 4; }

  INLINE void begin() {
    const i32 edge = (threadIdx.x < 4 ? lo : hi - 1) / 4 * 4 + threadIdx.x % 4;
    if (threadIdx.x < 8 && (edge < lo || edge >= hi)) row[edge] = NO_GRADE;  // loads take four
    __syncthreads();
    first = lo / 4 * 4, stride = DEPTH * blockDim.x, load();
  }

  INLINE void load() {
    UNROLL for (int i = 0; i < DEPTH; i += 4) {
      uint4 x = {NO_GRADE, NO_GRADE, NO_GRADE, NO_GRADE};
      if (column(i) < hi) x = *(const uint4*)(row + column(i));
      held[i] = x.x, held[i + 1] = x.y, held[i + 2] = x.z, held[i + 3] = x.w;
    }
  }

  INLINE void pass(auto visit) {
    while (visit(), first + stride >= lo / 4 * 4 && first + stride < hi) first += stride, load();
    stride = -stride;
  }

  // A bit for each of the grades that the thread holds.
  INLINE u32 within(u32 start, u32 span) const {
    u32 marks = 0;
    UNROLL for (int i = 0; i < DEPTH; i++)
      if (held[i] - start < span) marks |= 1u << i;
    return marks;
  }
};

// All the grades below the result win, and as many equal to it as there is room for.
INLINE u32 find_cut(Grades& grades, u32* bins, u32 wanted) {
  __shared__ uint4 crossing;  // the bin in which the winners end, how many lie before it, and in it
  u32 cut = 0;
  _Pragma("unroll 1") for (int shift = 20;; shift = most(shift - 12, 0)) {
    grades.pass([&] {
      UNROLL for (int i = 0; i < DEPTH; i += 4) {
        if (grades.column(i) >= grades.hi) break;
        // The rest go to a spare bin, which is quicker than a branch.
        UNROLL for (int j = i; j < i + 4; j++) atomicAdd(bins + least((grades.held[j] - cut) >> shift, u32(BINS)), 1);
      }
    });
    __syncthreads();
    const u32 first = threadIdx.x * OWN_BINS;
    u32 counts[OWN_BINS] = {}, sum = 0, total = 0;
    if (first < BINS)
      UNROLL for (int i = 0; i < OWN_BINS; i++) sum += counts[i] = bins[first + i], bins[first + i] = 0;
    u32 before = exclusive_sum(sum, total);
    if (before < wanted && wanted <= before + sum)
      UNROLL for (int i = 0; i < OWN_BINS; before += counts[i++])
        if (before < wanted) crossing = {first + i, before, counts[i]};
    __syncthreads();
    cut += crossing.x << shift, wanted -= crossing.y;
    if (crossing.z == wanted) return cut + (1u << shift);
    if (!shift) return cut;
  }
}

// How many of the k are live. The `dead` columns all score `fill`.
INLINE i32 live_winners(Grades& grades, i32 k, i32 dead) {
  if (Spec::fill() == -INF) return least(k, grades.hi - grades.lo);
  i32 own = 0, better = 0;
  grades.pass([&] { own += __popc(grades.within(0, grade_of(Spec::fill()))); });
  exclusive_sum(own, better);
  return least(k, most(better, k - dead));
}

extern "C" __global__ __launch_bounds__(1024) void paged_topk(const __grid_constant__ Call call) {
  __shared__ __align__(16) u32 bins[BINS + 1];  // and later the columns of winners
  start_next();
  for (i32 i = threadIdx.x; i < BINS; i += blockDim.x) bins[i] = 0;
  const Range range = Ranking::range(call);
  const i32 k = Ranking::ranks(call), width = Ranking::width(call), live = most(range.hi - range.lo, 0);
  Grades grades = {Ranking::row(call), range.lo, range.hi};
  await_previous();

  i32 wanted = 0, taken = 0;
  if (live) grades.begin(), wanted = live_winners(grades, k, width - live);
  const u32 cut = 0 < wanted && wanted < live ? find_cut(grades, bins, wanted) : NO_GRADE;
  for (u32 start = 0, span = cut; taken < wanted; start = cut, span = 1) {
    grades.pass([&] {
      u32 marks = grades.within(start, span);
      i32 end = taken, rank = taken + exclusive_sum(__popc(marks), end);
      for (end = least(end, wanted); taken < end;) {
        const i32 count = least(end - taken, BINS);
        for (; marks && rank < taken + count; marks &= marks - 1) bins[rank++ - taken] = grades.column(__ffs(marks) - 1);
        __syncthreads();
        _Pragma("unroll 2") for (i32 i = threadIdx.x; i < count; i += blockDim.x)
          Ranking::store(call, taken + i, bins[i], from_bits(flipped(grades.row[bins[i]])));
        if ((taken += count) < end) __syncthreads();
      }
    });
  }
  // Dead columns follow the live ones, and wrap round.
  _Pragma("unroll 1") for (i32 rank = wanted + threadIdx.x; rank < k; rank += blockDim.x) {
    const i32 column = range.lo + live + rank - wanted;
    Ranking::store(call, rank, column < width ? column : column - width, Spec::fill());
  }
  if (Ranking::CHECKS) __syncthreads();
  raise_faults(call, Ranking::CHECKS);
}
