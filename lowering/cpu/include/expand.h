// The skeleton of an expansion: a block of weight columns stays packed while rows stream past it.
#pragma once
#include "tiles.h"

constexpr i64 PACKED_FLOATS = 96 << 10;  // of the weight, for each thread: what stays in L2

struct Projector {
  Multiplier multiplier;
  float* values;  // [KEYS][pitch]
  i64 pitch;
  const Sources& sources;
  i64* shifts;
  const char** origins;

  Projector(Arena& arena, const Sources& sources, const Product& product, i64 block)
      : pitch(pitch_for(block)), sources(sources) {
    multiplier.lay_out(arena, product.dot, block, 1);
    values = arena.take<float>(KEYS * pitch);
    shifts = arena.take<i64>(sources.shift_count * KEYS);
    origins = arena.take<const char*>(sources.count);
  }

  void project(Call& call, const Product& product, const Tile& columns, i64 begin, i64 end) {
    const i64 lines = round_up(columns.rows, WIDE), last = columns.first + columns.rows;
    multiplier.read_queries(call, columns, lines, 0);
    sources.origins(call, columns, origins);
    u64 nothing = 0;
    Lookahead idle(&nothing, nullptr);  // each row feeds too many products for its fetch to matter
    for (Keys rows; begin < end; begin += KEYS) {
      rows.count = least(KEYS, end - begin), rows.shifts = shifts;
      for (i64 j = 0; j < rows.count; j++) rows.key[j] = begin + j;
      sources.locate(call, columns, rows);
      if (failed(call) || !multiplier.read_keys(call, columns, origins, rows, lines)) return;
      for (i64 i = 0; i < lines; i += STRIP)
        multiplier.strip(0, i, lines, rows.count, values + i, pitch, idle);
      for (i64 j = 0; j < rows.count; j++)
        for (i64 at = columns.first, count; at < last; at += count) {
          count = least(last - at, product.inner - at % product.inner);
          product.store(call, begin + j, at, count, values + j * pitch + at - columns.first);
        }
    }
  }
};

EXPORT void skeleton(Call& call, const Expand& spec) {
  for (i64 i = 0; i < spec.product_count && spec.rows; i++) {
    const Product& product = spec.products[i];
    if (!product.columns) continue;
    const i64 depth = most(product.dot.key.width, 1);
    const i64 threads = threads_for(call, spec.rows * product.columns * depth);
    const i64 widest = most(WIDE, least((PACKED_FLOATS << (HAS_TWINS && product.dot.narrow)) / depth, 512));
    const i64 block = round_up(ceil_div(product.columns, ceil_div(product.columns, widest)), STRIP);
    const i64 blocks = ceil_div(product.columns, block);
    const i64 share = ceil_div(spec.rows, ceil_div(16 * threads, blocks));
    const i64 step = round_up(most(share, 1024), KEYS);
    const auto run = [&](Projector& projector, i64 task) {
      const i64 first = task % blocks * block, begin = task / blocks * step;
      const Tile columns{0, 0, first, least(block, product.columns - first)};
      projector.project(call, product, columns, begin, least(begin + step, spec.rows));
    };
    const i64 tasks = blocks * ceil_div(spec.rows, step);
    for_each_task<Projector>(call, threads, tasks, run, spec.sources, product, block);
  }
}
