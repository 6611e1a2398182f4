// The skeleton of the indexer: logits for as many rows as the workspace holds, then their top k.
#pragma once
#include "tiles.h"

constexpr i64 TILE_LINES = 512;        // their queries stay in L2
constexpr i64 LOGITS_HELD = 4 << 20;   // bytes for each thread; holding more only misses the cache
constexpr i64 STORED_AT_ONCE = 256;

// The logits of a tile and its siblings, [group][row][hi - lo], from `offset` on. Keys outside the
// span are dead.
struct Sheet {
  Span span;
  i64 group, offset;
  i64 rows() const { return group * span.tile.rows; }
};

struct Part { i64 sheet, begin, end; };  // of a sheet's keys, or of its rows

INLINE i32 rank_of(float logit) { return to_order(logit, __INT32_MAX__); }

// Gathers a row's results and stores them a batch at a time.
struct Results {
  Call& call;
  const Indexer& spec;
  const Tile& tile;
  i64 row, stored = 0, count = 0;
  float logits[STORED_AT_ONCE];
  i64 columns[STORED_AT_ONCE];

  Results(Call& call, const Indexer& spec, const Tile& tile, i64 row)
      : call(call), spec(spec), tile(tile), row(row) {}

  void add(float logit, i64 column, bool kept = true) {
    logits[count] = logit, columns[count] = column;
    if ((count += kept) == STORED_AT_ONCE) flush();
  }

  void flush() {
    if (count) spec.store(call, tile, row, stored, count, logits, columns);
    stored += count, count = 0;
  }
};

static i64 count_from(const i32* ranks, i64 count, i32 lowest) {
  Ints found[4] = {};
  i64 j = 0, total = 0;
  for (; j + 4 * LANES <= count; j += 4 * LANES)
    UNROLL for (int i = 0; i < 4; i++)
      found[i] = load<Ints>(ranks + j + i * LANES) >= lowest ? found[i] + 1 : found[i];
  for (; j + LANES <= count; j += LANES) found[0] -= load<Ints>(ranks + j) >= lowest;
  for (; j < count; j++) total += ranks[j] >= lowest;
  const Ints all = (found[0] + found[1]) + (found[2] + found[3]);
  for (int i = 0; i < LANES; i++) total += all[i];
  return total;
}

// The best `k` of a row, by bisecting for the last one's rank. Every column outside [lo, hi) scores
// `fill`, so those are counted without being visited. The logits are overwritten.
static void select_best(Results& results, float* logits, i64 lo, i64 hi, i64 k) {
  const i64 count = hi - lo, dead = results.spec.tiled.keys - count;
  const float fill = results.spec.fill;
  i32* ranks = (i32*)logits;
#pragma omp simd
  for (i64 j = 0; j < count; j++) ranks[j] = rank_of(logits[j]);
  i64 cut = -__INT32_MAX__ - 1, reached = count + dead, above = 0;
  for (i64 step = i64(1) << 31; step && reached > k; step /= 2) {
    const i64 n = count_from(ranks, count, cut + step) + (rank_of(fill) >= cut + step) * dead;
    if (n >= k) cut += step, reached = n;
    else above = n;
  }
  i64 ties = reached > k ? k - above : k;  // how many of those at the cut may be kept
  const auto keeps = [&](i32 rank) { return rank == cut ? ties-- > 0 : rank > cut; };
  for (i64 j = 0; j < count; j++) results.add(from_order(ranks[j]), lo + j, keeps(ranks[j]));
  for (i64 j = 0; j < dead && keeps(rank_of(fill)); j++) results.add(fill, j < lo ? j : j + count);
}

static void store_row(Call& call, const Indexer& spec, const Span& span, i64 r, float* logits) {
  Results results(call, spec, span.tile, span.tile.first + r);
  if (spec.rank >= 0) select_best(results, logits, span.lo, span.hi, spec.rank);
  else
    for (i64 key = 0; key < spec.tiled.keys; key++)
      results.add(span.lo <= key && key < span.hi ? logits[key - span.lo] : spec.fill, key);
  results.flush();
}

static void score_part(Scorer& scorer, float fill, const Sheet& sheet, const Part& part,
                       float* logits) {
  const Span& span = sheet.span;
  const auto use = [&](const Keys& keys, i64 begin, i64 end) {
    Tile tile = span.tile;
    float* row = logits + begin - span.lo;
    for (i64 member = 0; member < sheet.group; member++, tile.point++) {
      if (keys.count && !scorer.score(tile, member, keys)) return;
      for (i64 r = 0; r < tile.rows; r++, row += span.hi - span.lo) {
        const float* results = scorer.results + r * KEYS;
        if (keys.count == KEYS) {
          __builtin_memcpy(row, results, 4 * KEYS);
          continue;
        }
        for (i64 j = 0; j < end - begin; j++) row[j] = fill;
        for (i64 j = 0; j < keys.count; j++) row[keys.key[j] - begin] = results[j];
      }
    }
  };
  scorer.sweep(span.tile, sheet.group, part.begin, part.end, use);
}

struct NoScratch { NoScratch(Arena&) {} };

static void run_sheets(Call& call, const Indexer& spec, const List<Sheet>& sheets, i64 held) {
  const Tiled& tiled = spec.tiled;
  const i64 threads = threads_for(call, held * (tiled.heads * dot_widths(tiled) + 64));
  List<Part> by_keys, by_rows;
  i64 height = 0, group = 0;
  for (i64 i = 0; i < sheets.count; i++) {
    const Span& span = sheets[i].span;
    const i64 step = round_up(most(8 * KEYS, held / (16 * threads * sheets[i].rows())), KEYS);
    for (i64 key = span.lo; key < span.hi; key += step)
      by_keys.push(call, {i, key, least(key + step, span.hi)});
    for (i64 r = 0; r < sheets[i].rows(); r++) by_rows.push(call, {i, r, r + 1});
    height = most(height, span.tile.rows), group = most(group, sheets[i].group);
  }
  const Memory memory(call, 4 * held);
  const auto score = [&](Scorer& scorer, i64 i) {
    const Sheet& sheet = sheets[by_keys[i].sheet];
    score_part(scorer, spec.fill, sheet, by_keys[i], memory.as<float>() + sheet.offset);
  };
  const auto store = [&](NoScratch&, i64 i) {
    const Sheet& sheet = sheets[by_rows[i].sheet];
    Span span = sheet.span;
    const i64 r = by_rows[i].begin;
    float* logits = memory.as<float>() + sheet.offset + r * (span.hi - span.lo);
    span.tile.point += r / span.tile.rows;
    store_row(call, spec, span, r % span.tile.rows, logits);
  };
  for_each_task<Scorer>(call, threads, by_keys.count, score, call, tiled, height, group, 1);
  for_each_task<NoScratch>(call, threads, by_rows.count, store);
}

// One row's logits are held even if the workspace is smaller than that.
EXPORT void skeleton(Call& call, const Indexer& spec) {
  const Tiled& tiled = spec.tiled;
  if (spec.rank > tiled.keys) return fail(call, BAD_INDEX, spec.rank - 1, tiled.keys);
  if (!spec.rank || !tiled.keys) return;
  const i64 room = least(call.workspace, LOGITS_HELD * call.threads) / 4;
  List<Span> spans;
  const i64 most_rows = most(1, TILE_LINES / most(tiled.heads, 4));
  cut_tiles(call, tiled, most_rows, room, spans);
  i64 height = 1, held = 0;
  for (const Span& span : spans) height = most(height, span.tile.rows);
  List<Sheet> sheets;
  for (Span span : spans) {
    const i64 area = span.tile.rows * (span.hi - span.lo);
    const i64 together = most(1, least(most_rows / height, room / most(area, 1)));
    for (i64 left = tiled.siblings; left > 0 && !failed(call); left -= together) {
      const i64 group = least(together, left);
      if (held && held + group * area > room)
        run_sheets(call, spec, sheets, held), sheets.count = held = 0;
      sheets.push(call, {span, group, held});
      held += group * area, span.tile.point += group;
    }
  }
  run_sheets(call, spec, sheets, held);
}
