// Loops over rows that generated code unpacks. `Rows::each` calls `loop(row)`, and `row(j, use)`
// calls `use(i, vector)` for each vector of the jth key, where i is a constant once inlined. So
// with few lines, a key goes from memory to its products without leaving the registers.
#pragma once
#include "simd.h"

#define INLINED __attribute__((always_inline))

// Generated code is built without contraction, so these ask for it.
INLINE void add_to(Vec& sum, Vec a, Vec b) {
#if X86
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
  sum += a * b;
#endif
}

INLINE void add_to(Vec& sum, Vec a, const float* b) {
#if X86
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "m"(*(const Block<4 * LANES>*)b));
#else
  add_to(sum, a, load(b));
#endif
}

// Rows::PLACES says where each vector goes, and where the last one ends.
template <class Rows>
static void unpack_rows(Call& call, const Tile& tile, const Keys& keys, float* out, i64 pitch) {
  Rows::each(call, tile, keys, [&](auto row) INLINED {
    for (i64 j = 0, count = keys.count; j < count; j++, out += pitch)
      row(j, [out](int i, Vec x) INLINED {
        __builtin_memcpy(out + Rows::PLACES[i], &x, 4 * (Rows::PLACES[i + 1] - Rows::PLACES[i]));
      });
  });
}

// out[i][j] = q[i] . key j, for LINES lines. Lines past the tile's are read, and give nonsense.
// With TWINS, so are `q` and the key.
template <class Rows, int LINES, bool TWINS>
static void unpack_and_dot(Call& call, const Tile& tile, const Keys& keys, const float* q,
                           float* out, Lookahead& ahead) {
  constexpr i64 PITCH = pitch_for(Rows::VECTORS * LANES), TICKS = (Rows::BYTES + FETCH - 1) / FETCH;
  const i64 count = keys.count;
  Fetcher fetcher = ahead.claim(round_up(count, 4) * TICKS);
  Vec pairs[KEYS / 2][LINES];
  Rows::each(call, tile, keys, [&](auto row) INLINED {
    for (i64 j = 0; j < round_up(count, 4); j += 2) {
      Vec sums[2][LINES];
      UNROLL for (int k = 0; k < 2; k++) {
        UNROLL for (int r = 0; r < LINES; r++) sums[k][r] = Vec{};
        Vec last;
        row(least(j + k, count - 1), [&](int i, Vec x) INLINED {
          if (i * TICKS % Rows::VECTORS < TICKS) fetcher.tick();
          if (TWINS && i % 2) x = as_twins({last, x});
          UNROLL for (int r = 0; r < LINES; r++)
            if (!TWINS) add_to(sums[k][r], x, q + r * PITCH + i * LANES);
            else if (i % 2) sums[k][r] = add_twin_products(sums[k][r], x, load(q + r * PITCH + i / 2 * LANES));
          last = x;
        });
      }
      UNROLL for (int r = 0; r < LINES; r++) pairs[u64(j) / 2][r] = add_pairs(sums[0][r], sums[1][r]);
    }
  });
  for (i64 j = 0; 2 * j < count; j += 2)
    UNROLL for (int r = 0; r < LINES; r++)
      store(out + r * KEYS + 2 * j, add_quads(add_pairs(pairs[j][r], pairs[j + 1][r])));
}

// mixed[i][:] += sum over j of p[i][j] * value j, for as many vectors at a time as leave room for
// their sums in the registers. The compiler drops the unpacking of the others.
template <class Rows, int LINES, bool TWINS, int FIRST = 0>
static void unpack_and_mix(Call& call, const Tile& tile, const Keys& keys, const float* p,
                           float* mixed, i64 pitch, Lookahead& ahead) {
  constexpr int BAND = LINES > 8 * BROAD ? 1 : 8 * BROAD / LINES;
  constexpr int END = FIRST + BAND < Rows::VECTORS ? FIRST + BAND : Rows::VECTORS;
  constexpr i64 ALL = (Rows::BYTES + FETCH - 1) / FETCH;
  constexpr i64 TICKS = ALL * END / Rows::VECTORS - ALL * FIRST / Rows::VECTORS;
  const i64 count = keys.count;
  Fetcher fetcher = TICKS ? ahead.claim(round_up(count, 1 + TWINS) * TICKS) : Fetcher{};
  alignas(64) float twins[LINES * KEYS / 2];
  if (TWINS && !FIRST) pack_twins(p, LINES * KEYS, twins), p = twins;
  Vec sums[LINES][BAND];
  UNROLL for (int r = 0; r < LINES; r++)
    UNROLL for (int i = 0; i < BAND; i++) sums[r][i] = Vec{};
  Rows::each(call, tile, keys, [&](auto row) INLINED {
    for (i64 j = 0; j < count; j += 1 + TWINS) {
      UNROLL for (int i = 0; i < TICKS; i++) fetcher.tick();
      Vec first[BAND];
      row(j, [&](int i, Vec x) INLINED {
        if (i < FIRST || i >= END) return;
        first[i - FIRST] = x;
        UNROLL for (int r = 0; r < LINES * !TWINS; r++) add_to(sums[r][i - FIRST], x, splat(p[r * KEYS + j]));
      });
      if constexpr (TWINS) {
        UNROLL for (int i = 0; i < TICKS; i++) fetcher.tick();
        row(least(j + 1, count - 1), [&](int i, Vec x) INLINED {
          if (i < FIRST || i >= END) return;
          x = woven({first[i - FIRST], x}, j + 1 == count);
          UNROLL for (int r = 0; r < LINES; r++) {
            const Vec weights = (Vec)(load<u32>((const u16*)p + r * KEYS + j) + Bits{});
            sums[r][i - FIRST] = add_twin_products(sums[r][i - FIRST], x, weights);
          }
        });
      }
    }
  });
  UNROLL for (int r = 0; r < LINES; r++)
    UNROLL for (int i = FIRST; i < END; i++)
      if (float* out = mixed + r * pitch + i * LANES; r < tile.rows)
        store(out, load(out) + sums[r][i - FIRST]);
  if constexpr (END < Rows::VECTORS)
    unpack_and_mix<Rows, LINES, TWINS, END>(call, tile, keys, p, mixed, pitch, ahead);
}
