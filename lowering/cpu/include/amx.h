// Intel's matrix unit, which multiplies twins in the layouts that simd.h gives them.
#pragma once
#include "vectors.h"

// Its tiles are SIDE rows of SIDE floats, or of as many twins.
constexpr i64 SIDE = 16;

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
constexpr bool HAS_AMX = true;
#define AMX(...) asm volatile(__VA_ARGS__)
#else
constexpr bool HAS_AMX = false;
#define AMX(...) __builtin_trap()
#endif

// Linux gives a process the tiles only if it asks, with arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA).
static bool uses_amx() {
  if (!HAS_AMX) return false;
  static const bool granted = [] {
    i64 result = 158;
    AMX("syscall" : "+a"(result) : "D"(i64(0x1023)), "S"(i64(18)) : "rcx", "r11", "memory");
    return result == 0;
  }();
  return granted;
}

// Shapes this thread's tiles for as long as it lasts, and then leaves them as they were.
class TileShapes {
  struct alignas(64) Shapes { u8 palette, reserved[15]; u16 bytes[16]; u8 rows[16]; } before;

 public:
  TileShapes() {
    if (!uses_amx()) return;
    Shapes own{1};
    for (int i = 0; i < 8; i++) own.bytes[i] = 4 * SIDE, own.rows[i] = SIDE;
    AMX("sttilecfg %0\n\tldtilecfg %1" : "=m"(before) : "m"(own) : "memory");
  }
  ~TileShapes() {
    if (uses_amx()) AMX("ldtilecfg %0" : : "m"(before) : "memory");
  }
};

template <int T>
INLINE void load_tile(const float* from, i64 pitch) {
  AMX("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(T) : "memory");
}
template <int T>
INLINE void store_tile(float* to, i64 pitch) {
  AMX("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(T) : "memory");
}
template <int T>
INLINE void clear_tile() {
  AMX("tilezero %%tmm%c0" : : "i"(T));
}
template <int C, int A, int B>
INLINE void add_tile_product() {
  AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
}

// c = a * b, or with `add`, c += a * b. `c` has 2 * SIDE columns, and SIDE rows or, if DOUBLE, twice
// as many. `depth` counts twins, and is a multiple of SIDE.
template <bool DOUBLE>
static void multiply_tiles(const float* a, i64 a_pitch, const float* b, i64 b_pitch, i64 depth,
                           float* c, i64 c_pitch, bool add) {
  float* const lower = c + SIDE * c_pitch;
  if (!add) clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
  if (add) load_tile<0>(c, c_pitch), load_tile<1>(c + SIDE, c_pitch);
  if (add && DOUBLE) load_tile<2>(lower, c_pitch), load_tile<3>(lower + SIDE, c_pitch);
  for (i64 k = 0; k < depth; k += SIDE) {
    load_tile<4>(a + k, a_pitch);
    load_tile<6>(b + k * b_pitch, b_pitch), add_tile_product<0, 4, 6>();
    load_tile<7>(b + k * b_pitch + SIDE, b_pitch), add_tile_product<1, 4, 7>();
    if (!DOUBLE) continue;
    load_tile<5>(a + SIDE * a_pitch + k, a_pitch);
    add_tile_product<2, 5, 6>(), add_tile_product<3, 5, 7>();
  }
  store_tile<0>(c, c_pitch), store_tile<1>(c + SIDE, c_pitch);
  if (DOUBLE) store_tile<2>(lower, c_pitch), store_tile<3>(lower + SIDE, c_pitch);
}
