// MLA's context expansion. Two groups keep 64 gathered rows each in registers, and the weights
// stream past them 64 columns at a time. Rows and weights come through one ring of tiles.
#pragma once
#include "loader.cuh"

using RowLoader = Loader<64, true, Rows>;

struct Stages {
  char tiles[STAGES][RowLoader::BYTES];
  Barriers<STAGES> barriers;
};
static_assert(sizeof(Stages) <= SHARED);

// Each program has an equal share of the (tile of rows, block of columns) pairs.
INLINE void each_span(const Call& call, auto visit) {
  const u32 total = (Spec::rows(call) + ROWS - 1) / ROWS * Spec::BLOCKS, quota = (total + gridDim.x - 1) / gridDim.x;
  for (u32 at = blockIdx.x * quota, limit = least(at + quota, total); at < limit;) {
    const i32 begin = at % Spec::BLOCKS, end = least(begin + i32(limit - at), Spec::BLOCKS);
    visit(i32(at / Spec::BLOCKS * ROWS), begin, end);
    at += end - begin;
  }
}

INLINE void with_product(i32 block, auto visit) {
  Spec::each_product([&](auto product) {
    if (u32(block) < product.BLOCKS) visit(product, block);
    block -= product.BLOCKS;
  });
}

// A tile's lines are in an order that leaves each thread eight neighbouring columns, twice.
template <class Weights>
struct Shuffled : Weights {
  static INLINE i32 column(u32 line) { return line / 32 * 32 + line % 8 / 2 * 8 + line / 8 % 4 * 2 + line % 2; }
  static INLINE void locate(const char** at, const Call& call, const Unit& unit, i32 line, bool on) {
    Weights::locate(at, call, unit, column(line), on);
  }
  static INLINE void convert(u32* to, const u32* words, const Call& call, const Unit& unit, i32 line, i32 chunk) {
    if constexpr (!Weights::COPIED) Weights::convert(to, words, call, unit, column(line), chunk);
  }
};

// The parts that are not projected. A block of columns brings its share of them along.
template <class Copy>
INLINE void carry(const Call& call, i32 row, i32 block) {
  using Source = typename Copy::Source;
  constexpr u32 TOTAL = ROWS * Copy::LINES * Source::CHUNKS, TURNS = (TOTAL + 128 * Spec::BLOCKS - 1) / (128 * Spec::BLOCKS);
  for (u32 turn = 0; turn < TURNS; turn++) {
    const u32 task = (block * TURNS + turn) * 128 + threadIdx.x % 128;
    const i32 line = row * Copy::LINES + task / Source::CHUNKS, chunk = task % Source::CHUNKS;
    if (task >= TOTAL || line >= Spec::rows(call) * Copy::LINES) break;
    const char* at[Source::POINTERS];
    u32 words[Source::WORDS], values[4 * Source::SIXTEENS];
    Source::locate(at, call, Unit{}, line, true);
    load_chunk<Source>(Source::COPIED ? values : words, call, at, chunk, true);
    if constexpr (!Source::COPIED) Source::convert(values, words, call, Unit{}, line, chunk);
    uint4* to = (uint4*)Copy::target(call, line, true) + chunk * Source::SIXTEENS;
    UNROLL for (int i = 0; i < Source::SIXTEENS; i++) to[i] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
  }
}

INLINE void produce(const Call& call, Stages& shared) {
  Ring ring(shared.barriers);
  auto fetch = [&](const auto& loader, const auto& at, u32 wanted) {
    at.claim(), loader.fetch(call, wanted, shared_address(shared.tiles[at.stage])), end_copies();
  };
  auto fill = [&](const auto& loader, i32 first, u32 wanted) {
    if (loader.CONVERTS) finish_copies<0>(), loader.convert(call, Unit{}, first, wanted, shared_address(shared.tiles[ring.stage]));
    ring.fill_when_copied(), ring.fill_as_warp(), ring.advance();
  };
  each_span(call, [&](i32 row, i32 begin, i32 end) {
    RowLoader rows[2];
    u32 wanted[2];
    UNROLL for (int i = 0; i < 2; i++) {
      const i32 line = row + 64 * i + own_line<64>();
      rows[i].locate(call, Unit{}, line, line < Spec::rows(call)), wanted[i] = __ballot_sync(WARP, line < Spec::rows(call));
    }
    auto second = ring;
    second.advance(), fetch(rows[0], ring, wanted[0]), fetch(rows[1], second, wanted[1]);
#pragma unroll 1
    for (int i = 0; i < 2; i++) fill(i ? rows[1] : rows[0], row + 64 * i, i ? wanted[1] : wanted[0]);
    for (i32 block = begin; block < end; block++) {
      with_product(block, [&]<class Product>(Product, i32 own) {
        Loader<64, true, Shuffled<typename Product::Weights>> weights;
        weights.locate(call, Unit{}, own * 64 + own_line<64>(), true), fetch(weights, ring, ~0u), fill(weights, own * 64, ~0u);
      });
      Spec::each_copy([&]<class Copy>(Copy) { carry<Copy>(call, row, block); });
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// One group stores while the other multiplies.
INLINE void consume(const Call& call, Stages& shared, i32 group) {
  Ring ring(shared.barriers);
  each_span(call, [&](i32 row, i32 block, i32 end) {
    u32 rows[4 * Spec::STEPS];
    if (group) ring.take(), ring.release();
    ring.take(), load_left<64>(rows, shared_address(shared.tiles[ring.stage])), ring.release();
    if (!group) ring.take(), ring.release();
    for (; block < end; block++) {
      float x[32];
      ring.take();
      with_product(block, []<class Product>(Product, i32) { if (!Product::Weights::COPIED) publish(); });
      against<Spec::STEPS, 64>(x, rows, shared_address(shared.tiles[ring.stage])), finish<0>(x), ring.release();
      with_product(block, [&](auto product, i32 own) {
        UNROLL for (int part = 0; part < 4; part++) {
          const int side = part / 2, half = part % 2;
          float eight[8];
          UNROLL for (int i = 0; i < 8; i++) eight[i] = x[half * 16 + i / 2 * 4 + side * 2 + i % 2];
          const i32 at = row + group * 64 + own_row(side);
          product.store(call, least(at, Spec::rows(call) - 1), own * 8 + half * 4 + lane() % 4, eight, at < Spec::rows(call));
        }
      });
    }
  });
}

extern "C" __global__ void paged_clear(const __grid_constant__ Call call) { start_next(), *call.fault() = 0; }

extern "C" __global__ __launch_bounds__(384, 1) void paged_expand(const __grid_constant__ Call call) {
  extern __shared__ __align__(1024) char memory[];
  Stages& shared = *(Stages*)memory;
  start_next();
  if (threadIdx.x == 0) shared.barriers.init(128 + 4, 8);
  __syncthreads();
  await_previous();
  const i32 group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  if (group == 2) shed_registers<LOADING_REGISTERS>(), produce(call, shared);
  else claim_registers<REGISTERS>(), consume(call, shared, group);
}
