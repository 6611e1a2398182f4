// Loops over rows that generated code unpacks. `Rows::each` calls `loop(row)`, and `row(j, use)`
// calls `use(i, vector)` for each vector of the jth key, where i is a constant once inlined. So
// with few lines, a key goes from memory to its products without leaving the registers.
#pragma once
#include "simd.h"

#define INLINED __attribute__((always_inline))

// Generated code is built without contraction, so this asks for it.
INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if X86
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif defined(__aarch64__)
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// Two vectors of a row, as twins.
template <bool EXACT>
INLINE Vec side_by_side(Vec a, Vec b) { return as_twins<EXACT>({a, b}); }
template <bool EXACT>
INLINE Vec interleaved(Vec a, Vec b, bool alone) { return woven<EXACT>({a, b}, alone); }

#if defined(__AVX512BF16__) && defined(__AVX512VBMI__)
// A vector that is held as the first or second half of some twins, and widened only on demand.
struct Narrow {
  Vec twins;
  int second;
  INLINED operator Vec() const { return interleaved_with(twins, 0xaaaaaaaa, 0x10000); }
  INLINED Vec interleaved_with(Vec other, u32 kept, u32 step) const {
    Vec v = twins;
    const Bits order = (EACH + LANES * second) * step + (step & 1) * 0x200000;
    asm("vpermt2w %3, %1, %0%{%2%}%{z%}" : "+v"(v) : "v"(order), "Yk"(kept), "v"(other));
    return v;
  }
};
template <bool>
INLINE Vec side_by_side(Narrow a, Narrow) { return a.twins; }
template <bool>
INLINE Vec interleaved(Narrow a, Narrow b, bool alone) {
  return a.interleaved_with(b.twins, alone ? 0x55555555 : ~0u, 0x10001);
}

// For each E4M3 code below 128, the two bytes of its value, divided by 256, as a bfloat16.
constexpr struct E4M3Bytes {
  u8 low[128] = {}, high[128] = {}, order[128] = {};
  constexpr E4M3Bytes() {
    for (int code = 0; code < 128; code++) {
      int exponent = 112 + code / 8, mantissa = code % 8 * 16;
      if (code < 8)
        for (exponent++; mantissa && mantissa < 128; mantissa *= 2) exponent--;
      const int bits = code == 127 ? 0x7fc0 : code ? exponent * 128 + mantissa % 128 : 0;
      low[code] = bits % 256, high[code] = bits / 256, order[code] = code / 2 + code % 2 * 64;
    }
  }
} E4M3_BYTES;

// 4 * LANES elements in five instructions. By way of float16 they take sixteen.
INLINE Pair look_up_e4m3(const char* from) {
  const auto search = [](Bits index, Bits a, Bits b) INLINED {
    asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(a), "v"(b));
    return index;
  };
  const auto half = [](const u8* table, int i) INLINED { return load<Bits>(table + 64 * i); };
  const auto& t = E4M3_BYTES;
  const Bits codes = load<Bits>(from), low = search(codes, half(t.low, 0), half(t.low, 1));
  const Bits high = search(codes, half(t.high, 0), half(t.high, 1)) | (codes & 0x80808080);
  return {(Vec)search(half(t.order, 0), low, high), (Vec)search(half(t.order, 1), low, high)};
}
#endif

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
        typename Rows::Vector last{};
        row(least(j + k, count - 1), [&](int i, auto next) INLINED {
          if (i * TICKS % Rows::VECTORS < TICKS) fetcher.tick();
          const Vec x = TWINS ? side_by_side<Rows::EXACT>(last, next) : Vec(next);
          UNROLL for (int r = 0; r < (!TWINS || i % 2 ? LINES : 0); r++) {
            const Vec own = load(q + r * PITCH + (i >> TWINS) * LANES);
            sums[k][r] = TWINS ? add_twin_products(sums[k][r], x, own) : multiply_add(x, own, sums[k][r]);
          }
          last = next;
        });
      }
      UNROLL for (int r = 0; r < LINES; r++) pairs[u64(j) / 2][r] = add_pairs(sums[0][r], sums[1][r]);
    }
  });
  for (i64 j = 0; 2 * j < count; j += 2)
    UNROLL for (int r = 0; r < LINES; r++)
      store(out + r * KEYS + 2 * j, add_quads(add_pairs(pairs[j][r], pairs[j + 1][r])));
}

// For as many vectors as leave room for their sums in the registers, and then for the rest. The
// compiler drops the unpacking of those that are not used.
template <class Rows, int LINES, bool TWINS, int FIRST, class Row>
INLINE void mix_band(Row row, i64 lines, i64 count, const float* p, float* mixed, i64 pitch,
                     Lookahead& ahead) {
  constexpr int BAND = LINES > 8 * BROAD ? 1 : 8 * BROAD / LINES;
  constexpr int END = FIRST + BAND < Rows::VECTORS ? FIRST + BAND : Rows::VECTORS;
  constexpr i64 ALL = (Rows::BYTES + FETCH - 1) / FETCH * (1 + TWINS);
  constexpr i64 TICKS = ALL * END / Rows::VECTORS - ALL * FIRST / Rows::VECTORS;
  Fetcher fetcher = TICKS ? ahead.claim(ceil_div(count, 1 + TWINS) * TICKS) : Fetcher{};
  Vec sums[LINES][BAND];
  UNROLL for (int r = 0; r < LINES; r++)
    UNROLL for (int i = 0; i < BAND; i++) sums[r][i] = Vec{};
  for (i64 j = 0; j < count; j += 1 + TWINS) {
    UNROLL for (int i = 0; i < TICKS; i++) fetcher.tick();
    typename Rows::Vector first[BAND];
    if constexpr (TWINS)
      row(j, [&](int i, auto x) INLINED {
        if (FIRST <= i && i < END) first[i - FIRST] = x;
      });
    row(TWINS ? least(j + 1, count - 1) : j, [&](int i, auto next) INLINED {
      if (i < FIRST || i >= END) return;
      const Vec x = TWINS ? interleaved<Rows::EXACT>(first[i - FIRST], next, j + 1 == count) : Vec(next);
      UNROLL for (int r = 0; r < LINES; r++) {
        const Vec weight = (Vec)(load<u32>((const char*)p + (r * KEYS + j) * (4 >> TWINS)) + Bits{});
        Vec& sum = sums[r][i - FIRST];
        sum = TWINS ? add_twin_products(sum, x, weight) : multiply_add(x, weight, sum);
      }
    });
  }
  UNROLL for (int r = 0; r < LINES; r++)
    UNROLL for (int i = FIRST; i < END; i++)
      if (float* out = mixed + r * pitch + i * LANES; r < lines)
        store(out, load(out) + sums[r][i - FIRST]);
  if constexpr (END < Rows::VECTORS)
    mix_band<Rows, LINES, TWINS, END>(row, lines, count, p, mixed, pitch, ahead);
}

// mixed[i][:] += sum over j of p[i][j] * value j.
template <class Rows, int LINES, bool TWINS>
static void unpack_and_mix(Call& call, const Tile& tile, const Keys& keys, const float* p,
                           float* mixed, i64 pitch, Lookahead& ahead) {
  alignas(64) float twins[LINES * KEYS / 2];
  if (TWINS) pack_twins(p, LINES * KEYS, twins), p = twins;
  Rows::each(call, tile, keys, [&](auto row) INLINED {
    mix_band<Rows, LINES, TWINS, 0>(row, tile.rows, keys.count, p, mixed, pitch, ahead);
  });
}
