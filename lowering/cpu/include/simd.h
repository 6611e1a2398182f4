// Vectors of the machine's width, and the register-blocked loops that hold nearly all the time.
#pragma once
#include "lookahead.h"

#if defined(__AVX512F__)
constexpr i64 LANES = 16;
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#elif defined(__AVX__)
constexpr i64 LANES = 8;
#define EACH_QUAD(f) f(0), f(4)
#else
constexpr i64 LANES = 4;
#define EACH_QUAD(f) f(0)
#endif

// A register block is TALL rows of two vectors: 12 sums, which fits 16 registers.
constexpr i64 WIDE = 2 * LANES, TALL = 6;

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef u32 Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));
typedef u32 QuadBits __attribute__((vector_size(16)));

#if defined(__clang__)
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif
#define UNROLL _Pragma("GCC unroll 16")

template <class T = Vec>
INLINE T load(const void* from) { T v; __builtin_memcpy(&v, from, sizeof v); return v; }
template <class T>
INLINE void store(void* to, T v) { __builtin_memcpy(to, &v, sizeof v); }

INLINE Vec splat(float x) { return x - Vec{}; }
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

// WIDE elements of a stored row, as floats.
struct Pair { Vec a, b; };

// Left alone, GCC reloads an operand for each product, and x86 runs out of load ports.
INLINE Pair in_registers(Pair pair) {
#if defined(__x86_64__)
  asm("" : "+v"(pair.a), "+v"(pair.b));
#endif
  return pair;
}

// BFLOAT16 comes out dealt, evens in `a` and odds in `b`, which takes one operation for each.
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

// Where a lane holds two bfloat16s, one instruction adds both their products to a float.
#if defined(__AVX512BF16__)
constexpr bool HAS_TWINS = true;
INLINE Vec add_twin_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
INLINE Vec as_twins(Pair floats) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(floats.a) : "v"(floats.b));
  return floats.a;
}
#else
constexpr bool HAS_TWINS = false;
INLINE Vec add_twin_products(Vec, Vec, Vec) { __builtin_trap(); }
INLINE Vec as_twins(Pair) { __builtin_trap(); }
#endif

// Neighbours become twins, in half the room. `width` is a multiple of WIDE; `to` may be `from`.
INLINE void pack_twins(const float* from, i64 width, float* to) {
  for (i64 d = 0; d < width; d += WIDE) store(to + d / 2, as_twins(load_pair<FLOAT32>(from, d)));
}

INLINE Vec join_twins(Bits low, Bits high) { return (Vec)((low & 0xffff) | (high & 0xffff0000)); }

// Each element of `first` becomes the twin of itself and the same element of `second`.
INLINE void weave(float* first, const float* second, i64 width) {
  for (i64 e = 0; e < width; e += LANES)
    store(first + e, join_twins(load<Bits>(first + e) >> 16, load<Bits>(second + e)));
}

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

// c[i][:WIDE] = sum over k of a[i][k] * b(k), for ROWS rows; with ADD, on top of what is there.
// Ticks once for every two of `depth`, or twice if that counts TWINS.
template <int ROWS, bool ADD, bool TWINS, class B>
INLINE void multiply_block(const float* a, i64 a_pitch, B b, i64 depth, float* c, i64 c_pitch,
                           Fetcher& fetcher) {
  Vec left[ROWS], right[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) left[i] = right[i] = Vec{};
  // An odd depth runs one past its end, where `a` is zero and b(k) is too.
  for (i64 k = 0; k < depth; k += 2) {
    UNROLL for (int i = 0; i <= TWINS; i++) fetcher.tick();
    UNROLL for (int half = 0; half < 2; half++) {
      const Pair row = in_registers(b(k + half));
      UNROLL for (int i = 0; i < ROWS; i++) {
        const Vec x = (Vec)(load<u32>(a + i * a_pitch + k + half) + Bits{});
        left[i] = add_product<TWINS>(left[i], x, row.a);
        right[i] = add_product<TWINS>(right[i], x, row.b);
      }
    }
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    float* out = c + i * c_pitch;
    store(out, ADD ? load(out) + left[i] : left[i]);
    store(out + LANES, ADD ? load(out + LANES) + right[i] : right[i]);
  }
}

// out[i][j] = q[i] . keys[j], for ROWS rows and `count` keys, rounded up to four.
template <int ROWS, Storage S, bool TWINS>
static void dot_rows(const float* q, i64 pitch, const void* const* keys, i64 count, i64 width,
                     float* out, Lookahead& ahead) {
  constexpr int TICKS = S == FLOAT32 ? 2 : 1;
  Fetcher fetcher = ahead.claim(round_up(count, 4) / 2 * ceil_div(width, WIDE) * TICKS);
  for (i64 j = 0; j < count; j += 4) {
    Vec halves[2][ROWS];
    UNROLL for (int h = 0; h < 2; h++) {
      Vec first[ROWS], second[ROWS];
      UNROLL for (int i = 0; i < ROWS; i++) first[i] = second[i] = Vec{};
      for (i64 d = 0; d < width; d += WIDE) {
        UNROLL for (int i = 0; i < TICKS; i++) fetcher.tick();
        if (TWINS) {
          const Vec x = load((const u16*)keys[j + 2 * h] + d);
          const Vec y = load((const u16*)keys[j + 2 * h + 1] + d);
          UNROLL for (int i = 0; i < ROWS; i++) {
            const Vec own = load(q + i * pitch + d / 2);
            first[i] = add_twin_products(first[i], own, x);
            second[i] = add_twin_products(second[i], own, y);
          }
          continue;
        }
        const Pair x = load_pair<S>(keys[j + 2 * h], d), y = load_pair<S>(keys[j + 2 * h + 1], d);
        UNROLL for (int i = 0; i < ROWS; i++) {
          const Pair own = in_registers(load_pair<FLOAT32>(q + i * pitch, d));
          first[i] += own.a * x.a, second[i] += own.a * y.a;
          first[i] += own.b * x.b, second[i] += own.b * y.b;
        }
      }
      UNROLL for (int i = 0; i < ROWS; i++) halves[h][i] = add_pairs(first[i], second[i]);
    }
    UNROLL for (int i = 0; i < ROWS; i++)
      store(out + i * KEYS + j, add_quads(add_pairs(halves[0][i], halves[1][i])));
  }
}

// mixed[i][:] += sum over j of p[i][j] * values[j][:], for ROWS rows. With TWINS, `p` holds those.
template <int ROWS, Storage S, bool TWINS>
static void mix_rows(const float* p, const void* const* values, i64 count, i64 width, float* mixed,
                     i64 pitch, Lookahead& ahead) {
  constexpr i64 STEP = 1 + TWINS;
  Fetcher fetcher = ahead.claim(ceil_div(width, WIDE) * ceil_div(count, 2 * STEP) * STEP);
  // Rows that are read in place often lie a power of two apart, and L1 holds few of those.
  constexpr i64 DEPTH = ROWS < TALL ? 16 : KEYS;
  for (i64 first = 0; first < count; first += DEPTH)
    for (i64 e = 0; e < width; e += WIDE) {
      const auto value = [=](i64 j) {
        const void* const* row = values + first + STEP * j;
        return TWINS ? load_twins<S>(row[0], row[1], e) : load_pair<S>(row[0], e);
      };
      const i64 depth = ceil_div(least(DEPTH, count - first), STEP);
      multiply_block<ROWS, true, TWINS>(p + first / STEP, KEYS, value, depth, mixed + e, pitch,
                                        fetcher);
    }
}
