// What printed expressions call. No toolkit header is read, so NVRTC alone builds a kernel.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)
#define __builtin_nanf(payload) __int_as_float(0x7fc00000)

constexpr u32 WARP = ~0u;
constexpr float LOG2_E = 1.44269504f;

INLINE i32 lane() { return threadIdx.x % 32; }

// Integers

template <class A, class B> INLINE auto least(A a, B b) { return a < b ? a : b; }
template <class A, class B> INLINE auto most(A a, B b) { return a > b ? a : b; }
template <class A, class B> INLINE auto floor_div(A a, B d) { return a / d - (a % d < 0); }
template <class A, class B> INLINE auto floor_mod(A a, B d) { return a % d + (a % d < 0 ? d : 0); }
INLINE i64 shift_left(i64 a, i64 by) { return u64(by) < 64 ? u64(a) << by : 0; }
INLINE i64 shift_right(i64 a, i64 by) { return a >> (u64(by) < 64 ? by : 63); }

// An index that is out of range becomes 0. If it counts, it sets `*fault` for a later kernel to
// raise: a call of `assert` would make the compiler serialise every matrix product.
template <class V, class S>
INLINE V checked(V value, S size, bool wraps, bool counts, i32* fault) {
  const V index = wraps && value < 0 ? value + size : value;
  const bool inside = index >= 0 && index < size;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.global.u32 [%0], 1;}"
               ::"l"(fault), "r"(u32(counts && !inside)));
  return inside ? index : 0;
}

// Floats. Narrow ones are held as their bits.

INLINE u32 to_bits(float x) { return __float_as_uint(x); }
INLINE float from_bits(u32 b) { return __uint_as_float(b); }
INLINE float nan_min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float nan_max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float coarse_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float quick_tanh(float x) { return 1 - __fdividef(2, quick_exp2(x * (2 * LOG2_E)) + 1); }

// Two values in one register, the first in its low half.
#define PAIR(NAME, TYPE)                                                                          \
  struct NAME {                                                                                   \
    static INLINE u32 pack(float a, float b) {                                                    \
      u32 r;                                                                                      \
      asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(r) : "f"(b), "f"(a));                        \
      return r;                                                                                   \
    }                                                                                             \
    static INLINE u32 add(u32 a, u32 b) { asm("add.rn." TYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; } \
    static INLINE u32 mul(u32 a, u32 b) { asm("mul.rn." TYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; } \
  };
PAIR(Bfloat16, "bf16")
PAIR(Float16, "f16")

INLINE float from_bfloat16(u32 b) { return from_bits(b << 16); }
INLINE u16 to_bfloat16(float x) { return Bfloat16::pack(x, 0); }
INLINE float from_e8m0(u32 b) { return from_bits(b << 23 | (b == 0 || b == 255 ? 1 << 22 : 0)); }
INLINE float from_float16(u16 b) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(b)); return x; }
INLINE u32 widen_e4m3(u16 two) { u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(two)); return r; }
INLINE u32 widen_e5m2(u16 two) { return __byte_perm(two, 0, 0x1404); }

// Unlike a shift, this costs no instruction.
INLINE u16 half_of(u32 word, int side) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[side];
}

// Exact below 2^22, and several times quicker than a conversion.
INLINE float small_float(i32 x) { return from_bits(0x4b400000 + x) - 12582912.f; }
INLINE u32 mask_and_flip(u32 x, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(flip));
  return x;
}

// float16, e4m3 and e5m2, told apart by their mantissas. Only the first is ever encoded.
template <u32 SIGN, int MANTISSA, u32... REST>
struct Format {
  static INLINE float decode(u16 b) {
    return from_float16(MANTISSA == 10 ? b : MANTISSA == 3 ? widen_e4m3(b) : widen_e5m2(b));
  }
  static INLINE u16 encode(float x) { return Float16::pack(x, 0); }
};

// Memory. A load that is not `on` gives 0. It is no branch, so that its neighbours overlap it.

#define LOAD(WHAT, ON) "{.reg .pred p; setp.ne.u32 p, " ON ", 0; @p ld.global.nc." WHAT ";}"
#define LOAD_IF(SUFFIX, REGISTER, r) asm(LOAD(SUFFIX " %0, [%1]", "%2") : REGISTER(r) : "l"(from), "r"(u32(on)))

template <class T>
INLINE T load_if(bool on, const T* from) {
  if constexpr (sizeof(T) == 8) {
    u64 r = 0;
    LOAD_IF("u64", "+l", r);
    return r;
  } else {
    u32 r = 0;
    if constexpr (sizeof(T) == 1) LOAD_IF("u8", "+r", r);
    if constexpr (sizeof(T) == 2) LOAD_IF("u16", "+r", r);
    if constexpr (sizeof(T) == 4) LOAD_IF("u32", "+r", r);
    return r;
  }
}
INLINE float load_if(bool on, const float* from) { return from_bits(load_if(on, (const u32*)from)); }

// BYTES from a multiple of BYTES, into as many words as hold them. They are undefined unless `on`.
template <int BYTES>
INLINE void load_words(u32* to, const char* from, bool on) {
  if constexpr (BYTES == 16)
    asm volatile(LOAD("v4.u32 {%0, %1, %2, %3}, [%4]", "%5") : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from), "r"(u32(on)));
  if constexpr (BYTES == 8) asm volatile(LOAD("v2.u32 {%0, %1}, [%2]", "%3") : "=r"(to[0]), "=r"(to[1]) : "l"(from), "r"(u32(on)));
  if constexpr (BYTES == 4) asm volatile(LOAD("u32 %0, [%1]", "%2") : "=r"(to[0]) : "l"(from), "r"(u32(on)));
  if constexpr (BYTES == 2) asm volatile(LOAD("u16 %0, [%1]", "%2") : "=r"(to[0]) : "l"(from), "r"(u32(on)));
  if constexpr (BYTES == 1) asm volatile(LOAD("u8 %0, [%1]", "%2") : "=r"(to[0]) : "l"(from), "r"(u32(on)));
}

INLINE void store_if(bool on, void* to, uint4 x) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}"
               ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(u32(on)));
}

// One launch, filled in by launch.py. Every field is 64 bits wide.
struct Call {
  struct Plan* plan;
  struct Unit *units, *sorted;
  float* partials;
  i64 items;       // candidates for a unit of work
  i64 alike;       // how many units each stands for: heads, say, that have the same bounds
  i64 row_tiles;   // the factor of `alike` that steps through tiles of rows
  i64 lanes, copies, shares;  // `alike` is lanes times copies, and `programs` lanes times shares
  i64 block;       // how many units in a row tend to share their keys
  i64 programs;
  i64 lines;       // the rows of a partial result
  i64 seats;       // how many units can be members
  i64 arg[ARGUMENTS];  // data pointers and sizes

  INLINE i32* fault() const { return (i32*)plan; }
};
