// What every kernel includes. No standard header is read: they would take longer than the kernel.
#pragma once

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define INLINE static inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))
#define INF __builtin_inff()

constexpr i64 LINE = 64;  // of the cache, in bytes

// Into L2, so as not to hold up the few misses that L1 can wait for. Zen 5, which alone has both
// these features, can wait for many, and is a tenth quicker that way.
INLINE void prefetch(u64 address) {
#if defined(__AVX512VP2INTERSECT__) && defined(__AVX512BF16__)
  __builtin_prefetch((const void*)address, 0, 3);
#else
  __builtin_prefetch((const void*)address, 0, 2);
#endif
}

enum Fault : i64 { NO_FAULT, BAD_INDEX, NO_MEMORY };

// One launch, filled in by launch.py. Every field is 64 bits wide.
struct Call {
  i64 fault, value, size;
  void (*fork)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  void (*skeleton)(Call&, const void* spec);
  i64 threads, workspace;
  i64 arg[];  // data pointers and sizes
};

INLINE bool failed(const Call& call) { return __atomic_load_n(&call.fault, __ATOMIC_RELAXED); }

// The first fault wins. Its details are read only after the threads have joined.
__attribute__((cold, noinline)) static void fail(Call& call, Fault fault, i64 value, i64 size) {
  i64 none = NO_FAULT;
  if (__atomic_compare_exchange_n(&call.fault, &none, fault, false, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED))
    call.value = value, call.size = size;
}

// Memory that starts on a cache line and lasts as long as its scope.
struct Memory {
  void* block;
  Memory(Call& call, i64 bytes) : block(__builtin_malloc(bytes + 64)) {
    if (!block) fail(call, NO_MEMORY, bytes, 0);
  }
  Memory(const Memory&) = delete;
  ~Memory() { __builtin_free(block); }
  template <class T>
  T* as() const { return (T*)(((u64)block + 63) & -64); }
};

// Integers

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 d) { return (a + d - 1) / d; }
INLINE i64 round_up(i64 a, i64 d) { return ceil_div(a, d) * d; }
INLINE i64 floor_div(i64 a, i64 d) { return a / d - (a % d < 0); }
INLINE i64 floor_mod(i64 a, i64 d) { return a % d + (a % d < 0 ? d : 0); }
INLINE i64 shift_left(i64 a, i64 by) { return (u64)by < 64 ? (u64)a << by : 0; }
INLINE i64 shift_right(i64 a, i64 by) { return a >> ((u64)by < 64 ? by : 63); }

// Threads

// A thread is woken only for about this many multiply-adds, or a sixteenth as many stores.
constexpr i64 WORK_PER_THREAD = 1 << 18;

INLINE i64 threads_for(const Call& call, i64 work) {
  return most(1, least(call.threads, work / WORK_PER_THREAD));
}

INLINE void run_on(Call& call, i64 threads, void (*body)(void*), void* data) {
  threads > 1 ? call.fork(body, data, threads, 0) : body(data);
}

// Floats. All of these are free of branches, so that loops over them vectorise.

INLINE u32 to_bits(float x) { u32 b; __builtin_memcpy(&b, &x, 4); return b; }
INLINE float from_bits(u32 b) { float x; __builtin_memcpy(&x, &b, 4); return x; }
INLINE float nan_min(float a, float b) { return (a <= b) | (a != a) ? a : b; }
INLINE float nan_max(float a, float b) { return (a >= b) | (a != a) ? a : b; }

// Integers that sort as the floats do; `nan` says where NaN goes. Compilers vectorise an integer
// maximum, but not a float one.
INLINE i32 to_order(float x, i32 nan) {
  const i32 b = to_bits(x);
  return x != x ? nan : b ^ (b >> 31 & 0x7fffffff);
}
INLINE float from_order(i32 b) { return from_bits(b ^ (b >> 31 & 0x7fffffff)); }

// exp(r) for |r| <= ln(2) / 2, to within a rounding, for a float or a vector of them.
template <class T>
INLINE T exp_near_zero(T r) {
  const T high = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
  return (((high * r + 1.f / 6) * r + .5f) * r + 1.f) * r + 1.f;
}

// Adding ROUNDER leaves the nearest integer in a float's low bits. LN2_HIGH has so few bits that
// its product with that integer is exact.
constexpr float ROUNDER = 0x1.8p23f, LOG2_E = 1.44269504f;
constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 1.42860682e-6f;

// x * 2**n, where `shifted` is n + ROUNDER. Two steps reach subnormals and infinity.
INLINE float times_power(float x, float shifted) {
  const i32 whole = to_bits(shifted) - to_bits(ROUNDER), half = whole >> 1;
  return x * from_bits(u32(half + 127) << 23) * from_bits(u32(whole - half + 127) << 23);
}

INLINE float simd_exp(float x) {
  x = x < -104.f ? -104.f : x > 89.f ? 89.f : x;
  const float shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
  return times_power(exp_near_zero(x - n * LN2_HIGH - n * LN2_LOW), shifted);
}

// Exact for a whole number.
INLINE float simd_exp2(float x) {
  x = x < -151.f ? -151.f : x > 129.f ? 129.f : x;
  const float shifted = x + ROUNDER;
  return times_power(exp_near_zero((x - (shifted - ROUNDER)) * .693147181f), shifted);
}

INLINE float simd_tanh(float x) {
  // Near zero the closed form cancels, and a few levels of the continued fraction are exact.
  const float a = __builtin_fabsf(x), s = x * x, e = simd_exp(a > 10.f ? 20.f : a + a);
  const float above = a < .75f ? a * ((s + 105.f) * s + 945.f) : e - 1.f;
  const float below = a < .75f ? (15.f * s + 420.f) * s + 945.f : e + 1.f;
  return __builtin_copysignf(above / below, x);
}

INLINE float simd_expm1(float x) {
  const float high = (((x * (1.f / 40320) + 1.f / 5040) * x + 1.f / 720) * x + 1.f / 120) * x + 1.f / 24;
  const float far = simd_exp(x) - 1.f;
  return __builtin_fabsf(x) < .5f ? ((high * x + 1.f / 6) * x + .5f) * x * x + x : far;
}

// The series near zero, and elsewhere Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
INLINE float simd_erf(float x) {
  const float a = __builtin_fabsf(x), s = x * x, t = 1.f / (1.f + .3275911f * a);
  const float series = ((((s * (-1.f / 1320) + 1.f / 216) * s - 1.f / 42) * s + .1f) * s - 1.f / 3) * s + 1.f;
  const float tail = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - .284496736f) * t + .254829592f;
  const float far = __builtin_copysignf(1.f - tail * t * simd_exp(-s), x);
  return a < .5f ? 1.12837917f * x * series : far;
}

// scale * ln(x), worked out in double so that it is rounded once. Exact for log2 of a power of two.
INLINE float scaled_log(double x, double scale, double for_two) {
  u64 b;
  double m;
  __builtin_memcpy(&b, &x, 8);
  const u64 power = (b - 0x3fe6a09e667f3bcd) & 0xfff0000000000000;  // leaves m within a root of 2
  b -= power;
  __builtin_memcpy(&m, &b, 8);
  const double s = (m - 1) / (m + 1), t = s * s;
  const double series = (((((t * (1. / 13) + 1. / 11) * t + 1. / 9) * t + 1. / 7) * t + .2) * t + 1. / 3) * t + 1;
  const float y = (i32(power >> 32) >> 20) * for_two + 2 * scale * s * series, rough = x;
  return rough == 0 ? -INF : rough < 0 ? __builtin_nanf("") : rough < INF ? y : rough;
}
INLINE float simd_log(float x) { return scaled_log(x, 1, .6931471805599453); }
INLINE float simd_log2(float x) { return scaled_log(x, 1.4426950408889634, 1); }
INLINE float simd_log1p(float x) {
  const float y = scaled_log(1. + x, 1, .6931471805599453);
  return __builtin_fabsf(x) < 0x1p-25f ? x : y;
}

// Narrow floats, held as their bits. Rounding is to nearest, ties to even, as in eager.

INLINE float from_bfloat16(u32 b) { return from_bits(b << 16); }
INLINE u16 to_bfloat16(float x) {
  const u32 b = to_bits(x);
  return x != x ? 0x7fc0 : (b + 0x7fff + (b >> 16 & 1)) >> 16;
}

// A sign, an exponent and MANTISSA bits. TOP is the largest finite code; OVER is the code of any
// greater number, and ENDLESS that of infinity. A format whose NAN is SIGN has no negative zero.
template <u32 SIGN, int MANTISSA, int BIAS, i32 TOP, u32 NAN, u32 OVER, u32 ENDLESS>
struct Format {
  static constexpr int DROP = 23 - MANTISSA;
  static constexpr u32 REBIAS = u32(127 - BIAS) << 23;

  INLINE float decode(u32 b) {
    const u32 top = b * (0x80000000 / SIGN), code = (top & 0x7fffffff) / (0x80000000 / SIGN >> DROP);
    // Read as a normal number, a subnormal s comes out as (s + least normal) / 2, which is more.
    const float normal = from_bits(code + REBIAS);
    const float subnormal = normal + normal - from_bits(REBIAS + (1 << 23));
    const bool special = NAN == SIGN ? top == 0x80000000 : normal > from_bits((TOP << DROP) + REBIAS);
    const u32 exponent = special ? NAN == SIGN ? 0x7fc00000 : 0x7f800000 : 0;
    return from_bits(to_bits(subnormal < normal ? subnormal : normal) | exponent | (top & 0x80000000));
  }

  INLINE u32 encode(float x) {
    const i32 a = to_bits(x) & 0x7fffffff, limit = (OVER << DROP) + REBIAS, floor = REBIAS + (1 << 23);
    const i32 capped = a < limit ? a : limit, exponent = capped & 0x7f800000;
    const u32 power = exponent < floor ? floor : exponent;
    // Adding a float whose last bit weighs as much as the code's rounds the rest away. Its mantissa
    // takes off the bias.
    const float grid = from_bits(power + (DROP << 23) + (-(floor >> DROP) & (2 * SIGN - 1)));
    u32 code = to_bits(from_bits(capped) + grid) + (power >> DROP);
    if (OVER != ENDLESS) code = a == 0x7f800000 ? ENDLESS : code;
    if (NAN != ENDLESS || NAN != OVER) code = x != x ? NAN : code;
    const u32 sign = to_bits(x) / (0x80000000 / SIGN) & SIGN;
    return NAN == SIGN && code % (2 * SIGN) == 0 ? 0 : (code | sign) % (2 * SIGN);
  }
};

INLINE float from_e8m0(u32 b) { return from_bits(b << 23 | (b == 0 || b == 255 ? 1 << 22 : 0)); }
INLINE u8 to_e8m0(float x) {
  const u32 a = to_bits(x) & 0x7fffffff;
  return a >= 0x7f800000 ? 255 : a == 1 << 22 ? 0 : (a + (1 << 22)) >> 23;
}
