// Vectors of the machine's width, and the ways to fill one from memory.
#pragma once
#include "specs.h"

// toolchain.py chooses LANES, since generated code depends on it too.
constexpr i64 WIDE = 2 * LANES;

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef u32 Bits __attribute__((vector_size(4 * LANES)));
typedef i32 Ints __attribute__((vector_size(4 * LANES)));
typedef u16 Shorts __attribute__((vector_size(4 * LANES)));
typedef u16 Halves __attribute__((vector_size(2 * LANES)));
typedef i8 Bytes __attribute__((vector_size(2 * LANES)));

struct Pair { Vec a, b; };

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

template <class T, class F>
INLINE T each_lane(F f) {
  decltype(f(0)) lanes[LANES];
#pragma omp simd
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = f(lane);
  return load<T>(lanes);
}

// To nearest, ties to even.
INLINE Vec round_to_bfloat16(Vec x) {
  const Bits b = (Bits)x;
  return (Vec)((x != x ? b | 0x400000 : b + 0x7fff + (b >> 16 & 1)) & 0xffff0000);
}

// GCC splits or scalarises the portable spellings of what follows, so x86 gets its instructions.
#define X86 (LANES > 4)
template <int N>
struct Block { char bytes[N]; };

// N bytes, a power of two, in the first lanes.
template <int N>
INLINE Bits load_bytes(const char* from) {
  typedef u64 Longs __attribute__((vector_size(4 * LANES)));
  if constexpr (N <= 8) {
    u64 word = 0;
    __builtin_memcpy(&word, from, N);
    return N == 8 ? (Bits)(word + Longs{}) : u32(word) + Bits{};
  }
#if X86
  Bits v;
  if constexpr (N == 16) asm("vmovups %1, %x0" : "=v"(v) : "m"(*(const Block<N>*)from));
  if constexpr (N == 32) asm("vmovups %1, %t0" : "=v"(v) : "m"(*(const Block<N>*)from));
  if constexpr (N < 4 * LANES) return v;
#endif
  return load<Bits>(from);
}

// LANES elements.
template <Storage S>
INLINE Vec load_floats(const void* from) {
  Vec v;
  if constexpr (S == FLOAT32) v = load(from);
#if X86
  const auto& halves = *(const Block<2 * LANES>*)from;
  if constexpr (S == FLOAT16) asm("vcvtph2ps %1, %0" : "=v"(v) : "m"(halves));
  if constexpr (S == BFLOAT16) asm("vpmovzxwd %1, %0" : "=v"(v) : "m"(halves));
#else
  if constexpr (S == BFLOAT16) v = (Vec)__builtin_convertvector(load<Halves>(from), Bits);
#if defined(__aarch64__)
  if constexpr (S == FLOAT16) asm("fcvtl %0.4s, %1.4h" : "=w"(v) : "w"(load<Halves>(from)));
#else
  using Half = Format<0x8000, 10, 15, 0x7bff, 0x7e00, 0x7c00, 0x7c00>;
  for (int i = 0; S == FLOAT16 && i < LANES; i++) v[i] = Half::decode(((const u16*)from)[i]);
#endif
#endif
  return S == BFLOAT16 ? (Vec)((Bits)v << 16) : v;
}

// WIDE elements, by way of float16, which the hardware widens, subnormals and all. E4M3 comes out
// divided by 256.
template <Storage S>
INLINE Pair load_fp8(const void* from) {
  Shorts v;
#if X86
  asm("vpmovsxbw %1, %0" : "=v"(v) : "m"(*(const Block<WIDE>*)from));
#else
  v = __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
  v <<= S == E5M2 ? 8 : 7;
  // The exponent's top bit holds a copy of the sign. A NaN, all ones, carries into it.
  if (S == E4M3) v ^= (v + 0x80) & 0x4000;
#if LANES == 16
  Pair x;
  asm("vcvtph2ps %t1, %0" : "=v"(x.a) : "v"(v));
  asm("vextracti64x4 $1, %1, %t0\n\tvcvtph2ps %t0, %0" : "=v"(x.b) : "v"(v));
  return x;
#endif
  return {load_floats<FLOAT16>(&v), load_floats<FLOAT16>((const u16*)&v + LANES)};
}

// table[code % N] in each lane. N is a power of two, and at least LANES.
template <int N>
INLINE Vec look_up(const float* table, Bits code) {
  Vec v;
#if X86
  if constexpr (N == LANES) asm("vpermps %2, %1, %0" : "=v"(v) : "v"(code), "v"(load(table)));
  else v = (Ints)(code * (0x80000000 / (N / 2))) < 0 ? look_up<N / 2>(table + N / 2, code) : look_up<N / 2>(table, code);
#else
  UNROLL for (int i = 0; i < LANES; i++) v[i] = table[code[i] % N];
#endif
  return v;
}
