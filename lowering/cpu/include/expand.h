// The skeleton of an expansion: a block of weight columns stays packed while rows stream past it.
#pragma once
#include "tiles.h"

constexpr i64 PACKED_FLOATS = 96 << 10;  // of the weight, for each thread: what stays in L2

struct Projector {
  Call& call;
  const Sources& sources;
  const Product& product;
  Multiplier multiplier;
  i64 packed = -1;  // the first column of the block that the multiplier holds
  float* values;    // [KEYS][pitch]
  i64 pitch;
  i64* shifts;  // two sets: for the rows in hand and for the next
  const char** origins;
  Lookahead ahead;

  Projector(Arena& arena, Call& call, const Sources& sources, const Product& product, i64 block)
      : call(call), sources(sources), product(product), pitch(pitch_for(block)),
        ahead{arena.take<u64>(Lookahead::room_for(sources, 1) + KEYS * block / STRIP),
              arena.take<Lookahead::Stretch>(sources.count)} {
    multiplier.lay_out(arena, product.dot, block, 1);
    values = arena.take<float>(KEYS * pitch);
    shifts = arena.take<i64>(2 * sources.shift_count * KEYS);
    origins = arena.take<const char*>(sources.count);
  }

  // While some rows are multiplied, their results' places are fetched, and then the next rows.
  void project(const Tile& columns, i64 begin, i64 end) {
    const i64 lines = round_up(columns.rows, WIDE), last = columns.first + columns.rows;
    if (packed != columns.first) multiplier.read_queries(call, columns, lines, 0);
    packed = columns.first;
    sources.origins(call, columns, origins);
    ahead.aim(sources, origins, 1);
    Keys both[2];
    const auto take = [&](i64 turn, i64 first) -> Keys& {
      Keys& rows = both[turn];
      rows.count = least(KEYS, most(end - first, 0));
      rows.shifts = shifts + turn * sources.shift_count * KEYS;
      for (i64 j = 0; j < rows.count; j++) rows.key[j] = first + j;
      if (rows.count) sources.locate(call, columns, rows);
      return rows;
    };
    take(0, begin);
    for (i64 turn = 0; begin < end; begin += KEYS, turn ^= 1) {
      const Keys &rows = both[turn], &next = take(turn ^ 1, begin + KEYS);
      if (failed(call) || !multiplier.read_keys(call, columns, origins, rows, lines)) return;
      ahead.restart();
      for (i64 i = 0; i < columns.rows; i += STRIP) {
        u64 places[KEYS] = {};
        for (i64 j = 0; j < rows.count; j++) product.place(call, begin + j, columns.first + i, places[j]);
        for (i64 j = 0; j < rows.count && !i; j++) prefetch(places[j]);
        ahead.add(places, rows.count);
      }
      ahead.add(next, false);
      for (i64 i = 0; i < lines; i += STRIP)
        multiplier.strip(0, i, lines, rows.count, values + i, pitch, ahead);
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
    const i64 step = round_up(most(share, 256), KEYS), parts = ceil_div(spec.rows, step);
    const auto run = [&](Projector& projector, i64 task) {
      const i64 first = task / parts * block, begin = task % parts * step;
      const Tile columns{0, 0, first, least(block, product.columns - first)};
      projector.project(columns, begin, least(begin + step, spec.rows));
    };
    for_each_task<Projector>(call, threads, blocks * parts, run, call, spec.sources, product, block);
  }
}
