// What attention and the indexer share: cutting rows into tiles, finding live keys, scoring them.
#pragma once
#include "products.h"

// A growing array of plain structs.
template <class T>
struct List {
  T* items = nullptr;
  i64 count = 0, room = 0;
  List() = default;
  List(const List&) = delete;
  ~List() { __builtin_free(items); }
  T& operator[](i64 i) const { return items[i]; }
  T* begin() const { return items; }
  T* end() const { return items + count; }
  void push(Call& call, const T& item) {
    if (count == room) {
      const i64 wanted = most(64, 2 * room);
      void* grown = __builtin_realloc(items, wanted * sizeof(T));
      if (!grown) return fail(call, NO_MEMORY, wanted * sizeof(T), 0);
      items = (T*)grown, room = wanted;
    }
    items[count++] = item;
  }
};

// A tile of the first of its siblings, and the range that covers the keys of all its rows.
struct Span {
  Tile tile;
  i64 lo, hi;
};

// Tiles of at most `height` rows. A row joins its neighbours only while the tile's range, over all
// its rows, stays under `area` and not much more than what the rows need.
static void cut_tiles(Call& call, const Tiled& spec, i64 height, i64 area, List<Span>& spans) {
  for (i64 point = 0; point < spec.points; point += spec.siblings) {
    Span open{};
    i64 needed = 0;
    for (i64 row = 0; row < spec.rows; row++) {
      Bounds own{};
      spec.bounds(call, point, row, own);
      if (failed(call)) return;
      if (own.lo >= own.hi) own.lo = own.hi = 0;
      const i64 lo = !open.hi ? own.lo : !own.hi ? open.lo : least(open.lo, own.lo);
      const i64 hi = most(open.hi, own.hi), rows = open.tile.rows + 1;
      needed += own.hi - own.lo;
      const bool fits = rows <= height && rows * (hi - lo) <= least(area, 4 * (needed + rows * KEYS));
      if (own.valid && open.tile.rows && own.run == open.tile.run && fits) {
        open.tile.rows = rows, open.lo = lo, open.hi = hi;
        continue;
      }
      if (open.tile.rows) spans.push(call, open);
      open = {{point, own.run, row, own.valid}, own.lo, own.hi};
      needed = own.hi - own.lo;
    }
    if (open.tile.rows) spans.push(call, open);
  }
}

// One thread's means to score tiles of up to `height` rows, `group` siblings at a time.
struct Scorer {
  Call& call;
  const Tiled& spec;
  i64 plane;
  i64 common_lo = 0, common_hi = 0;  // the keys within the bounds of every row
  Multiplier* multipliers;
  Bounds* bounds;
  float *dots, *results;
  i32* masks;            // two: for the keys in hand and for the next
  i64* shifts;           // two sets, likewise
  const char** origins;  // [sibling][source]
  Lookahead ahead;

  Scorer(Arena& arena, Call& call, const Tiled& spec, i64 height, i64 group, i64 planes)
      : call(call), spec(spec), plane(round_up(height * most(spec.heads, 1), WIDE) * KEYS),
        ahead{arena.take<u64>(Lookahead::room_for(spec.sources, group)),
              arena.take<Lookahead::Stretch>(spec.sources.count * group)} {
    shifts = arena.take<i64>(2 * spec.sources.shift_count * KEYS);
    origins = arena.take<const char*>(group * spec.sources.count);
    multipliers = arena.take<Multiplier>(spec.dot_count);
    for (i64 i = 0; i < spec.dot_count; i++) {
      Multiplier unused;
      (arena.base ? multipliers[i] : unused).lay_out(arena, spec.dots[i], height * spec.heads, group);
    }
    bounds = arena.take<Bounds>(height);
    masks = arena.take<i32>(2 * height * KEYS);
    dots = arena.take<float>(spec.dot_count * plane);
    results = arena.take<float>(planes * plane);
  }

  const char** origins_of(i64 member) const { return origins + member * spec.sources.count; }

  // Takes up a tile and the `group - 1` siblings after it.
  bool start(Tile tile, i64 group) {
    common_lo = 0, common_hi = spec.keys;
    for (i64 r = 0; r < tile.rows; r++) {
      spec.bounds(call, tile.point, tile.first + r, bounds[r]);
      common_lo = most(common_lo, bounds[r].lo), common_hi = least(common_hi, bounds[r].hi);
    }
    for (i64 member = 0; member < group; member++, tile.point++) {
      spec.sources.origins(call, tile, origins_of(member));
      for (i64 i = 0; i < spec.dot_count && spec.heads; i++)
        multipliers[i].read_queries(call, tile, tile.rows * spec.heads, member);
    }
    ahead.aim(spec.sources, origins, group);
    return !failed(call);
  }

  // Lists the keys of [begin, end), at most KEYS, that are live for some row.
  void find_keys(const Tile& tile, i64 begin, i64 end, i32* live, Keys& keys) const {
    keys.live = live;
    if (!spec.live && common_lo <= begin && end <= common_hi) {
      keys.count = end - begin, keys.pitch = 0;
#pragma omp simd
      for (i32 j = 0; j < KEYS; j++) keys.key[j] = begin + j, live[j] = j < i32(end - begin);
      return;
    }
    i32 wanted[KEYS] = {};
    for (i64 r = 0, until = 0; r < tile.rows; r++) {
      i32* own = live + r * KEYS;
      if (r < until) {
        __builtin_memcpy(own, own - KEYS, 4 * KEYS);
        continue;
      }
      until = r + spec.alike - (r ? 0 : tile.first % spec.alike);
      const i64 lo = most(begin, bounds[r].lo), hi = least(end, bounds[r].hi);
      const i32 from = least(lo - begin, KEYS), to = most(hi - begin, 0);
#pragma omp simd
      for (i32 j = 0; j < KEYS; j++) own[j] = (from <= j) & (j < to);
      if (spec.live && lo < hi) spec.live(call, tile, tile.first + r, begin, lo, hi, own);
#pragma omp simd
      for (i64 j = 0; j < KEYS; j++) wanted[j] |= own[j];
    }
    keys.count = 0, keys.pitch = KEYS;
    for (i64 j = 0; j < KEYS; j++)
      if (wanted[j]) keys.key[keys.count++] = begin + j;
    if (!keys.count || keys.key[keys.count - 1] == begin + keys.count - 1) return;
    for (i32* own = live; own < live + tile.rows * KEYS; own += KEYS)
      for (i64 j = 0; j < KEYS; j++) own[j] = j < keys.count && own[keys.key[j] - begin];
  }

  // Calls `use(keys, begin, end)` for each stretch of [lo, hi). Meanwhile that stretch's values are
  // fetched, and then the next one's keys.
  template <class Use>
  void sweep(const Tile& tile, i64 group, i64 lo, i64 hi, Use use) {
    if (lo >= hi || !start(tile, group)) return;
    Keys both[2];
    for (i64 begin = lo - KEYS, turn = 0; begin < hi; begin += KEYS, turn ^= 1) {
      Keys& next = both[turn];
      next.count = 0;
      if (begin + KEYS < hi)
        find_keys(tile, begin + KEYS, least(begin + 2 * KEYS, hi), masks + turn * tile.rows * KEYS, next);
      next.shifts = shifts + turn * spec.sources.shift_count * KEYS;
      if (next.count && !failed(call)) spec.sources.locate(call, tile, next);
      if (failed(call)) return;
      ahead.restart();
      if (begin >= lo) ahead.add(both[turn ^ 1], true);
      ahead.add(next, false);
      if (begin < lo) ahead.fetch_all();
      else use(both[turn ^ 1], begin, least(begin + KEYS, hi));
    }
  }

  // Fills `results`. False on a fault.
  bool score(const Tile& tile, i64 member, const Keys& keys) {
    const i64 lines = tile.rows * spec.heads;
    for (i64 i = 0; i < spec.dot_count; i++) {
      Multiplier& own = multipliers[i];
      if (own.fused(lines))
        spec.dots[i].key.dot(call, tile, keys, own.queries + member * own.stride, dots + i * plane, ahead);
      else if (own.read_keys(call, tile, origins_of(member), keys, lines))
        own.multiply(member, lines, keys.count, dots + i * plane, ahead);
      if (failed(call)) return false;
    }
    spec.score(call, tile, keys, dots, results, plane);
    return !failed(call);
  }
};

INLINE i64 dot_widths(const Tiled& spec) {
  i64 total = 0;
  for (i64 i = 0; i < spec.dot_count; i++) total += spec.dots[i].key.width;
  return total;
}
