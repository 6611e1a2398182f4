// Hopper's barriers, copies and matrix products.
//
// A tile in shared memory is a row of panels. A panel has 128 bytes of each line, under the
// 128-byte swizzle. Products are asynchronous, and belong to a group of four warps.
#pragma once
#include "prelude.cuh"

// The next kernel may start now, and calls `await_previous` before it reads what this one writes.
INLINE void start_next() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int N> INLINE void shed_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

INLINE u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }
INLINE u32 swizzled(u32 line, u32 sixteen) { return line * 128 + (sixteen ^ line % 8) * 16; }

// Orders ordinary writes to shared memory before the tensor cores' reads.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Zeros, unless `on`. Less than a word comes in its place in the word that holds it.
template <int BYTES>
INLINE void copy(u32 to, const char* from, bool on) {
  const u32 before = BYTES < 4 ? u64(from) % 4 : 0, size = on ? before + BYTES : 0;
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from - before), "r"(size), "n"(BYTES < 4 ? 4 : BYTES) : "memory");
}
INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void finish_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

template <int BYTES>
INLINE void load_shared(u32* x, u32 from) {
  if constexpr (BYTES == 16) asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(from));
  else if constexpr (BYTES == 8) asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "r"(from));
  else if constexpr (BYTES == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(x[0]) : "r"(from));
  else if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(x[0]) : "r"(from));
  else asm volatile("ld.shared.u8 %0, [%1];" : "=r"(x[0]) : "r"(from));
}
INLINE void store16(u32 to, const u32* x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}
// Into the second-level cache. Any address is safe.
INLINE void prefetch(const char* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// Two barriers for each of STAGES buffers.
template <int STAGES>
struct Barriers {
  u64 pairs[STAGES][2];

  INLINE void init(u32 fillers, u32 reading_warps) {
    for (int i = 0; i < 2 * STAGES; i++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(pairs) + i * 8), "r"(i % 2 ? reading_warps : fillers));
  }
};

// A thread's place in those buffers. Writers `claim`, `fill` and `advance`; readers `take` and `release`.
template <int STAGES>
struct Ring {
  u32 barriers, stage = 0, phase = 0;

  INLINE Ring(Barriers<STAGES>& b) : barriers(shared_address(&b)) {}
  INLINE u32 filled() const { return barriers + stage * 16; }
  INLINE void advance() { if (++stage == STAGES) stage = 0, phase ^= 1; }
  INLINE void claim() const { wait(filled() + 8, phase ^ 1); }
  INLINE void fill() const { arrive(filled()); }
  INLINE void fill_as_warp() const {
    __syncwarp();
    if (lane() == 0) fill();
  }
  INLINE void fill_when_copied() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled()) : "memory");
  }
  INLINE void take() const { wait(filled(), phase); }
  INLINE void release() {
    __syncwarp();
    if (lane() == 0) arrive(filled() + 8);
    advance();
  }

  static INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
  static INLINE void wait(u32 barrier, u32 parity) {
    asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L;}"
                 ::"r"(barrier), "r"(parity) : "memory");
  }
};

// Of a 64-row result, a thread holds two rows. These give element i's side and column.
INLINE i32 own_row(int side) { return threadIdx.x % 128 / 32 * 16 + lane() / 4 + side * 8; }
INLINE constexpr int side_of(int i) { return i / 2 % 2; }
INLINE i32 column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

template <class Combine>
INLINE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(WARP, x, 1));
  return combine(x, __shfl_xor_sync(WARP, x, 2));
}

#define F4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define F16(d, i) F4(d, i), F4(d, i + 4), F4(d, i + 8), F4(d, i + 12)
#define F32(d, i) F16(d, i), F16(d, i + 16)
#define LOW "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HIGH "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N, ADD, OPERANDS) \
  "{.reg .pred p; setp.ne.b32 p, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N PRODUCT " " OPERANDS ";}"

// A matrix in shared memory. `panel` is the bytes between panels, if its lines are summed over.
INLINE u64 matrix(u32 address, u32 panel = 16) {
  return 1ull << 62 | u64(1024 >> 4) << 32 | u64(panel >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// d (64 x N) = a times 32 bytes of b, plus d if `add`. With ACROSS, it is b's lines that are summed.
template <int N, bool ACROSS>
INLINE void multiply(float* d, const u32* a, u64 b, bool add) {
  if constexpr (N == 64)
    asm volatile(WGMMA(64, "%37", "{" LOW "}, {%32,%33,%34,%35}, %36, p, 1, 1" TRANSPOSED("%38"))
                 : F32(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(i32(add)), "n"(int(ACROSS)));
  else
    asm volatile(WGMMA(128, "%69", "{" LOW "," HIGH "}, {%64,%65,%66,%67}, %68, p, 1, 1" TRANSPOSED("%70"))
                 : F32(d, 0), F32(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(i32(add)), "n"(int(ACROSS)));
}

template <int N>
INLINE void multiply(float* d, u64 a, u64 b, bool add) {
  if constexpr (N == 64)
    asm volatile(WGMMA(64, "%34", "{" LOW "}, %32, %33, p, 1, 1" TRANSPOSED("0, 0"))
                 : F32(d, 0) : "l"(a), "l"(b), "r"(i32(add)));
  else
    asm volatile(WGMMA(128, "%66", "{" LOW "," HIGH "}, %64, %65, p, 1, 1" TRANSPOSED("0, 0"))
                 : F32(d, 0), F32(d, 32) : "l"(a), "l"(b), "r"(i32(add)));
}

// Keeps the compiler from moving uses of these registers across the instruction before or after.
template <int N> INLINE void pin(float (&d)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])); }
template <int N> INLINE void pin(u32 (&d)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i])); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING batches of products.
template <int PENDING, int N>
INLINE void finish(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(d);
}

// The offset of the k-th 32 bytes of each line, in a matrix's units.
template <int LINES> INLINE constexpr u32 along(int k) { return (k / 4 * LINES * 128 + k % 4 * 32) >> 4; }

// A group's 64 lines of a tile, as a product's left operand.
template <int LINES, int N>
INLINE void load_left(u32 (&a)[N], u32 tile) {
  const u32 line = threadIdx.x % 128 / 32 * 16 + lane() % 16;
  UNROLL for (int k = 0; k < N / 4; k++)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[4 * k]), "=r"(a[4 * k + 1]), "=r"(a[4 * k + 2]), "=r"(a[4 * k + 3])
                 : "r"(tile + k / 4 * LINES * 128 + swizzled(line, k % 4 * 2 + lane() / 16)) : "memory");
}

// d = a times the transpose of b, over STEPS times 32 bytes. b has N lines.
template <int STEPS, int N>
INLINE void against(float (&d)[N / 2], const u32 (&a)[4 * STEPS], u32 b) {
  begin_products();
  UNROLL for (int k = 0; k < STEPS; k++) multiply<N, false>(d, a + 4 * k, matrix(b) + along<N>(k), k);
  end_products();
}

// The same, where `a` is 64 of a tile's LINES.
template <int STEPS, int N, int LINES>
INLINE void against(float (&d)[N / 2], u32 a, u32 b) {
  begin_products();
  UNROLL for (int k = 0; k < STEPS; k++) multiply<N>(d, matrix(a) + along<LINES>(k), matrix(b) + along<N>(k), k);
  end_products();
}

// d += a times b, which has LINES lines and WIDTH 16-bit columns.
template <int LINES, int WIDTH>
INLINE void mix(float (&d)[WIDTH / 2], u32 (&a)[LINES / 4], u32 b) {
  pin(d), pin(a);
  begin_products();
  const u64 start = matrix(b, LINES * 128);
  UNROLL for (int k = 0; k < LINES / 16; k++) {
    UNROLL for (int c = 0; c < WIDTH; c += 128) {
      const u64 at = start + ((c / 64 * LINES * 128 + k * 2048) >> 4);
      if (c + 128 <= WIDTH) multiply<128, true>(d + c / 2, a + 4 * k, at, true);
      else multiply<64, true>(d + c / 2, a + 4 * k, at, true);
    }
  }
  end_products();
}
