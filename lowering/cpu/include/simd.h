// The register-blocked loops that hold nearly all the time.
#pragma once
#include "amx.h"
#include "lookahead.h"

#if LANES == 16
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#elif LANES == 8
#define EACH_QUAD(f) f(0), f(4)
#else
#define EACH_QUAD(f) f(0)
#endif

// A register block is TALL rows of BROAD pairs of vectors: 12 sums in 16 registers, or 24 in 32.
constexpr i64 TALL = 6;
#if LANES == 16 || defined(__aarch64__)
constexpr int BROAD = 2;
#else
constexpr int BROAD = 1;
#endif

// Rows of floats are padded to whole register blocks, and kept off a power of two so that a
// column of them spreads over the cache's sets.
constexpr i64 pitch_for(i64 width) { return (width ? (width + WIDE - 1) / WIDE : 1) * WIDE + 16; }

typedef float Quad __attribute__((vector_size(16)));
typedef u32 QuadBits __attribute__((vector_size(16)));

INLINE Quad quad(Vec v, int i) { return load<Quad>((const float*)&v + 4 * i); }

template <class T>
INLINE T larger(T a, T b) { return b > a ? b : a; }  // a NaN in `b` is ignored

INLINE Quad add_quads(Vec v) {
  Quad q = quad(v, 0);
  UNROLL for (int i = 1; i < LANES / 4; i++) q += quad(v, i);
  return q;
}

INLINE float add_lanes(Vec v) {
  const Quad q = add_quads(v);
  return (q[0] + q[1]) + (q[2] + q[3]);
}

INLINE bool any_exceeds(Vec v, float limit) {
#if LANES == 16
  u16 found;
  asm("vcmpltps %2, %1, %0" : "=k"(found) : "v"(splat(limit)), "v"(v));
  return found;
#elif LANES == 8
  return __builtin_ia32_movmskps256((Vec)(v > limit));
#else
  const Ints found = v > limit;
  return found[0] | found[1] | found[2] | found[3];
#endif
}

INLINE float largest_lane(Vec v) {
  Quad q = quad(v, 0);
  UNROLL for (int i = 1; i < LANES / 4; i++) q = larger(q, quad(v, i));
  return larger(larger(q[0], q[1]), larger(q[2], q[3]));
}

// In each quad: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
INLINE Vec add_pairs(Vec a, Vec b) {
#define EVEN(i) i, i + 2, LANES + i, LANES + i + 2
#define ODD(i) EVEN(i + 1)
  return SHUFFLE(Bits, a, b, EACH_QUAD(EVEN)) + SHUFFLE(Bits, a, b, EACH_QUAD(ODD));
}

// exp(x) for x <= 0 or NaN. What would be subnormal is zero.
INLINE Vec exp_of_negative(Vec x) {
  const Vec shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : exp_near_zero(x - n * LN2_HIGH - n * LN2_LOW) * power;
}

// to[j][i] = from[i][j], in blocks of four by four.
static void transpose(const float* from, i64 from_pitch, i64 rows, i64 columns, float* to,
                      i64 to_pitch) {
  for (i64 i = 0; i < rows; i += 4)
    for (i64 j = 0; j < columns; j += 4) {
      Quad r[4], t[4];
      UNROLL for (int k = 0; k < 4; k++) r[k] = load<Quad>(from + (i + k) * from_pitch + j);
      UNROLL for (int k = 0; k < 2; k++) {
        t[k] = SHUFFLE(QuadBits, r[2 * k], r[2 * k + 1], 0, 4, 1, 5);
        t[k + 2] = SHUFFLE(QuadBits, r[2 * k], r[2 * k + 1], 2, 6, 3, 7);
      }
      UNROLL for (int k = 0; k < 4; k += 2) {
        store(to + (j + k) * to_pitch + i, SHUFFLE(QuadBits, t[k], t[k + 1], 0, 1, 4, 5));
        store(to + (j + k + 1) * to_pitch + i, SHUFFLE(QuadBits, t[k], t[k + 1], 2, 3, 6, 7));
      }
    }
}

// Left alone, GCC reloads an operand for each product, and x86 runs out of load ports.
INLINE Pair in_registers(Pair pair) {
#if defined(__x86_64__)
  asm("" : "+v"(pair.a), "+v"(pair.b));
#endif
  return pair;
}

// WIDE elements of a row. BFLOAT16 comes out dealt, evens in `a` and odds in `b`, which takes one
// operation for each.
template <Storage S>
INLINE Pair load_pair(const void* row, i64 at) {
  if (S == FLOAT32) return {load((const float*)row + at), load((const float*)row + at + LANES)};
  const Bits both = load<Bits>((const u16*)row + at);
  return {(Vec)(both << 16), (Vec)(both & 0xffff0000)};
}

// Puts floats into the order in which load_pair<BFLOAT16> gives them, or takes them out of it.
static void deal(float* row, i64 width, bool undo) {
  for (float* part = row; part < row + width; part += WIDE) {
    float was[WIDE];
    __builtin_memcpy(was, part, sizeof was);
    if (undo)
      for (int i = 0; i < LANES; i++) part[2 * i] = was[i], part[2 * i + 1] = was[LANES + i];
    else
      for (int i = 0; i < LANES; i++) part[i] = was[2 * i], part[LANES + i] = was[2 * i + 1];
  }
}

// row[i] = row[order[i]], or the reverse.
static void reorder(float* row, const u16* order, i64 width, bool undo) {
  float was[width];
  __builtin_memcpy(was, row, sizeof was);
  for (i64 i = 0; i < width; i++) undo ? row[order[i]] = was[i] : row[i] = was[order[i]];
}

// Where a lane holds two bfloat16s, one instruction adds both their products to a float.
#if defined(__AVX512BF16__)
constexpr bool HAS_TWINS = true;
INLINE Vec add_twin_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
constexpr Bits EACH = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
// Neighbours become twins, rounded to nearest. It is quicker if they are known to be EXACT.
template <bool EXACT = false>
INLINE Vec as_twins(Pair x) {
  if (EXACT) asm("vpermt2w %2, %1, %0" : "+v"(x.a) : "v"(EACH * 0x40004 + 0x30001), "v"(x.b));
  else asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(x.a) : "v"(x.b));
  return x.a;
}
// Each lane's first twin is from `a`, and its second from `b` or, if `alone`, zero.
template <bool EXACT = false>
INLINE Vec woven(Pair x, bool alone = false) {
  const u32 kept = alone ? 0x55555555 : ~0;
  Vec v = EXACT ? x.a : as_twins(x);
  if (EXACT)
    asm("vpermt2w %3, %1, %0%{%2%}%{z%}" : "+v"(v) : "v"(EACH * 0x20002 + 0x210001), "Yk"(kept), "v"(x.b));
  else asm("vpermw %0, %1, %0%{%2%}%{z%}" : "+v"(v) : "v"(EACH * 0x10001 + 0x100000), "Yk"(kept));
  return v;
}
#else
constexpr bool HAS_TWINS = false;
INLINE Vec add_twin_products(Vec, Vec, Vec) { __builtin_trap(); }
template <bool = false>
INLINE Vec as_twins(Pair) { __builtin_trap(); }
template <bool = false>
INLINE Vec woven(Pair, bool = false) { __builtin_trap(); }
#endif

// Intel's vector units multiply twins more slowly than floats, so only its matrix unit gets them.
constexpr bool QUICK_TWINS = HAS_TWINS && !HAS_AMX;

// In half the room. `width` is a multiple of WIDE; `to` may be `from`.
INLINE void pack_twins(const float* from, i64 width, float* to) {
  for (i64 d = 0; d < width; d += WIDE) store(to + d / 2, as_twins(load_pair<FLOAT32>(from, d)));
}

INLINE Vec join_twins(Bits low, Bits high) { return (Vec)((low & 0xffff) | (high & 0xffff0000)); }

// Two rows' elements as twins, in the order of load_pair<S>. Rows of floats were woven before.
template <Storage S>
INLINE Pair load_twins(const void* first, const void* second, i64 at) {
  if (S == FLOAT32) return load_pair<S>(first, at);
  const Bits x = load<Bits>((const u16*)first + at), y = load<Bits>((const u16*)second + at);
  return {join_twins(x, y << 16), join_twins(x >> 16, y)};
}

template <bool TWINS>
INLINE Vec add_product(Vec sum, Vec a, Vec b) {
  return TWINS ? add_twin_products(sum, a, b) : sum + a * b;
}

// c[i][:PAIRS * WIDE] = sum over k of a(i)[k] * b(k, pair), for ROWS rows; with `add`, on top of what
// is there. Ticks once for each pair and every two of `depth`, or twice if that counts TWINS: as it
// goes if PACED, and else beforehand.
template <int ROWS, int PAIRS, bool TWINS, bool PACED, class A, class B>
INLINE void multiply_block(A a, B b, i64 depth, float* c, i64 c_pitch, bool add, Fetcher& fetcher) {
  const float* rows[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) rows[i] = a(i);
  if (!PACED) fetcher.skip(ceil_div(depth, 2) * PAIRS << TWINS);
  Vec sums[ROWS][2 * PAIRS];
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int v = 0; v < 2 * PAIRS; v++) {
      sums[i][v] = Vec{};
      if (!PACED && v * LANES % 16 == 0) __builtin_prefetch(c + i * c_pitch + v * LANES, 1);
    }
  // An odd depth runs one past its end, where `a` is zero and b(k) is too.
  for (i64 turn = 0; turn < depth; turn += 2) {
    const i64 k = PACED && depth % 8 == 0 ? turn ^ (turn >> 1 & 2) : turn;  // no stride: see dot_rows
    UNROLL for (int i = 0; i < PACED * PAIRS << TWINS; i++) fetcher.tick();
    UNROLL for (int half = 0; half < 2; half++) {
      Pair row[PAIRS];
      UNROLL for (int p = 0; p < PAIRS; p++) row[p] = in_registers(b(k + half, p));
      UNROLL for (int i = 0; i < ROWS; i++) {
        const Vec x = (Vec)(load<u32>(rows[i] + k + half) + Bits{});
        UNROLL for (int p = 0; p < PAIRS; p++) {
          sums[i][2 * p] = add_product<TWINS>(sums[i][2 * p], x, row[p].a);
          sums[i][2 * p + 1] = add_product<TWINS>(sums[i][2 * p + 1], x, row[p].b);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    float* out = c + i * c_pitch;
    if (add) UNROLL for (int v = 0; v < 2 * PAIRS; v++) sums[i][v] += load(out + v * LANES);
    UNROLL for (int v = 0; v < 2 * PAIRS; v++) store(out + v * LANES, sums[i][v]);
  }
}

// out[i][j] = q[i] . keys[j], for ROWS rows and `count` keys, rounded up to four.
template <int ROWS, Storage S, bool TWINS>
static void dot_rows(const float* q, i64 pitch, const void* const* keys, i64 count, i64 width,
                     float* out, Lookahead& ahead) {
  constexpr int AT_ONCE = 2 * BROAD;
  Fetcher fetcher = ahead.claim(round_up(count, 4) / 2 * ceil_div(width, WIDE));
  for (i64 turn = 0; 4 * turn < count; turn++) {
    // At a steady stride the hardware would fetch on past a page's end, and waste a fifth of the
    // bandwidth. Triangular numbers visit every group once, at no stride.
    const i64 j = 4 * (count == KEYS ? turn * (turn + 1) / 2 % (KEYS / 4) : turn);
    Vec halves[2][ROWS];
    UNROLL for (int first = 0; first < 4; first += AT_ONCE) {
      Vec sums[AT_ONCE][ROWS];
      UNROLL for (int k = 0; k < AT_ONCE; k++)
        UNROLL for (int i = 0; i < ROWS; i++) sums[k][i] = Vec{};
      i64 d = 0;
      do {
        UNROLL for (int i = 0; i < BROAD; i++) fetcher.tick();
        Pair x[AT_ONCE];
        UNROLL for (int k = 0; k < AT_ONCE; k++) {
          const void* key = keys[j + first + k];
          x[k] = TWINS ? Pair{load((const u16*)key + d), {}} : in_registers(load_pair<S>(key, d));
        }
        UNROLL for (int i = 0; i < ROWS; i++) {
          const float* row = q + i * pitch;
          const Pair own = TWINS ? Pair{load(row + d / 2), {}} : in_registers(load_pair<FLOAT32>(row, d));
          UNROLL for (int k = 0; k < AT_ONCE; k++) {
            sums[k][i] = add_product<TWINS>(sums[k][i], own.a, x[k].a);
            if (!TWINS) sums[k][i] += own.b * x[k].b;
          }
        }
      } while ((d += WIDE) < width);
      UNROLL for (int k = 0; k < AT_ONCE; k += 2)
        UNROLL for (int i = 0; i < ROWS; i++)
          halves[(first + k) / 2][i] = add_pairs(sums[k][i], sums[k + 1][i]);
    }
    UNROLL for (int i = 0; i < ROWS; i++)
      store(out + i * KEYS + j, add_quads(add_pairs(halves[0][i], halves[1][i])));
  }
}

// mixed[i][e] += sum over j of p[i][j] * values[j][e], for ROWS rows and e in [begin, end). With
// TWINS, `p` holds those.
template <int ROWS, Storage S, bool TWINS>
static void mix_rows(const float* p, const void* const* values, i64 count, i64 begin, i64 end,
                     float* mixed, i64 pitch, Lookahead& ahead) {
  constexpr i64 STEP = 1 + TWINS;
  constexpr bool PACED = ROWS < TALL;
  Fetcher fetcher = ahead.claim(ceil_div(end - begin, WIDE) * ceil_div(count, 2 * STEP) * STEP);
  // Rows that are read in place often lie a power of two apart, and L1 holds few of those.
  // This sets the order of a sum, so both rows must be of one buffer. Woven ones are the even.
  const u64 apart = (u64)values[S == FLOAT32 ? STEP : 1] - (u64)values[0];
  const i64 held = !PACED ? KEYS : apart % 2048 ? 32 : 16;
  for (i64 first = 0; first < count; first += held) {
    const i64 depth = ceil_div(least(held, count - first), STEP);
    i64 e = begin;
    const auto value = [&](i64 j, int pair) {
      const void* const* row = values + first + STEP * j;
      const i64 at = e + pair * WIDE;
      return TWINS ? load_twins<S>(row[0], row[1], at) : load_pair<S>(row[0], at);
    };
    const auto own = [=](int i) { return p + i * KEYS + first / STEP; };
    for (; e + (BROAD - 1) * WIDE < end; e += BROAD * WIDE)
      multiply_block<ROWS, BROAD, TWINS, PACED>(own, value, depth, mixed + e, pitch, true, fetcher);
    if (BROAD > 1 && e < end)
      multiply_block<ROWS, 1, TWINS, PACED>(own, value, depth, mixed + e, pitch, true, fetcher);
  }
}
