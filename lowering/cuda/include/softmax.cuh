// Online softmax over a thread's two rows.
#pragma once
#include "producer.cuh"

// The scores that are kept are the spec's, divided by Spec::SCALE.
constexpr float SLOPE = Spec::SCALE * LOG2_E, LOWEST = -3.40282347e38f;

// A row's statistics. Its sums and mixed values are relative to `peak`.
struct Totals {
  float peak, sums[Spec::SUMS];
};

struct Softmax {
  Spec::Row rows[2];
  float top[2] = {-INF, -INF};        // the greatest score that this thread has seen
  float shift[2] = {LOWEST, LOWEST};  // follows it only when it is passed by SLACK, in base 2
  float sums[Spec::SUMS][2] = {}, decay[2];
  i32 inner_lo, inner_hi, masks[2];
  u32 live[2][KEYS / 32];

  INLINE Softmax(const Call& call, const Job& job, i32 base)
      : inner_lo(__shfl_sync(WARP, job.inner_lo, 0)), inner_hi(__shfl_sync(WARP, job.inner_hi, 0)) {
    UNROLL for (int side = 0; side < 2; side++) {
      rows[side] = Spec::row(call, job, job.first + base + own_row(side), base + own_row(side) < job.count);
      const i32 row = job.first + least(base + own_row(side), job.count - 1);
      masks[side] = Spec::ROW_MASK ? row / Spec::STEP - job.first / Spec::STEP : 0;
    }
  }

  // Reads a tile's mask, while its products are made.
  INLINE void expect(const Notes& notes) {
    UNROLL for (int side = 0; side < 2; side++)
      UNROLL for (int w = 0; w < KEYS / 32; w++) live[side][w] = Spec::MASKED ? notes.live[masks[side]][w] : ~0u;
  }

  // Products become weights, as the next product's operand wants them. Whether `decay` is due.
  INLINE bool weigh(const Call& call, i32 first, const Notes& notes, float (&s)[KEYS / 2]) {
    score(call, first, notes, s);
    UNROLL for (int i = 0; i < KEYS / 2; i++) top[side_of(i)] = fmaxf(top[side_of(i)], s[i]);
    // Beyond this the rounding of shift * SLOPE would show, so the shift is subtracted first.
    auto is_huge = [&] { return fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024 / SLOPE; };
    const bool passed = top[0] > shift[0] + SLACK / SLOPE || top[1] > shift[1] + SLACK / SLOPE;
    const bool moves = __any_sync(WARP, passed || is_huge());
    float bias[2] = {-shift[0] * SLOPE, -shift[1] * SLOPE};
    if (moves) {
      UNROLL for (int side = 0; side < 2; side++) move(side), bias[side] = -shift[side] * SLOPE;
      if (__any_sync(WARP, is_huge())) {
        UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] -= shift[side_of(i)];
        bias[0] = bias[1] = 0;
      }
    }
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      const float p = quick_exp2(fmaf(s[i], SLOPE, bias[side_of(i)]));
      UNROLL for (int j = 0; j < Spec::SUMS; j++) sums[j][side_of(i)] += p * Spec::weight(notes.keys, column_of(i), j);
      s[i] = p * Spec::weight(notes.keys, column_of(i), Spec::SUMS);
    }
    return moves;
  }

  // Makes `totals` relative to the true maximum. The mixed values are due one more `decay`.
  INLINE void close(Totals (&totals)[2]) {
    UNROLL for (int side = 0; side < 2; side++) {
      move(side);
      totals[side].peak = top[side];
      UNROLL for (int j = 0; j < Spec::SUMS; j++)
        totals[side].sums[j] = across_row(sums[j][side], [](float a, float b) { return a + b; });
    }
  }

 private:
  INLINE void move(int side) {
    top[side] = across_row(top[side], [](float a, float b) { return fmaxf(a, b); });
    const float next = fmaxf(shift[side], top[side]);
    decay[side] = quick_exp2((shift[side] - next) * SLOPE), shift[side] = next;
    UNROLL for (int j = 0; j < Spec::SUMS; j++) sums[j][side] *= decay[side];
  }

  // A mask is applied only to tiles that need one.
  INLINE void score(const Call& call, i32 first, const Notes& notes, float (&s)[KEYS / 2]) {
    auto of = [&](int i, bool on) { return Spec::score(call, rows[side_of(i)], first + column_of(i), notes.keys, column_of(i), s[i], on); };
    u32 all = ~0u;
    UNROLL for (int w = 0; w < KEYS / 32; w++) all &= live[0][w] & live[1][w];
    const bool is_edge = first < inner_lo | first + KEYS > inner_hi;
    if (!Spec::SCORE_LOADS) UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] = of(i, true);
    if (Spec::SCORE_LOADS || is_edge | (Spec::MASKED && (Spec::ROW_MASK ? __any_sync(WARP, ~all) : ~all))) {
      auto below = [](i32 n) { return __funnelshift_lc(~0u, 0, most(n, 0)); };
      UNROLL for (int side = 0; side < 2; side++) {
        UNROLL for (int w = 0; w < KEYS / 32; w++) {
          live[side][w] &= below(rows[side].hi - first - 32 * w) & ~below(rows[side].lo - first - 32 * w);
          live[side][w] >>= column_of(0);
        }
      }
      UNROLL for (int i = 0; i < KEYS / 2; i++) {
        const bool on = live[side_of(i)][i / 16] >> (i / 4 % 4 * 8 + i % 2) & 1;
        const float x = Spec::SCORE_LOADS ? of(i, on) : s[i];
        s[i] = on ? x : -INF;
      }
    }
  }
};

INLINE void narrow(u32 (&weights)[KEYS / 4], const float (&s)[KEYS / 2]) {
  UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i] = Pair::pack(s[2 * i], s[2 * i + 1]);
}

template <int N>
INLINE void rescale(float (&mixed)[N], const float (&decay)[2]) {
  UNROLL for (int i = 0; i < N; i++) mixed[i] *= decay[side_of(i)];
}
