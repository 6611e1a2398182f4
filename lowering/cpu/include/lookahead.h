// Fetches the next keys' rows into the cache while the present ones are multiplied. Pages are
// scattered and a head's rows are short, so the hardware cannot see them coming. The order and the
// pace both matter: on Zen 3, bursts of 16 lines reach half the rate of one line at a time.
#pragma once
#include "specs.h"

constexpr i64 LINE = 64;

// A loop ticks once for every four vectors of floats that it reads: one line of bfloat16, or two.
#if defined(__AVX512F__)
constexpr i64 PER_TICK = 2;
#else
constexpr i64 PER_TICK = 1;
#endif

// A stretch of the list of lines, for one inner loop. Places in the list are in 65536ths.
struct Fetcher {
  const u64* lines;
  u64 at, stride;
  __attribute__((always_inline)) void tick() {
    for (i64 i = 0; i < PER_TICK; i++, at += stride)
      __builtin_prefetch((const void*)lines[at >> 16], 0, 2);
  }
};

class Lookahead {
 public:
  // The entries that `add` may need for an operand; the list needs one more.
  static i64 room_for(const Operand& operand, i64 group) {
    return group * KEYS * (operand.bytes / LINE + 2) + 4;
  }

  explicit Lookahead(u64* room) : lines(room) {}

  // Forgets what is listed. The ticks since the last restart set the pace for the next list.
  void restart() {
    pace = ticks, ticks = count = at = stride = 0;
    lines[0] = (u64)this;
  }

  // Lists the rows of `group` siblings, in the order of their addresses where they are neighbours.
  void add(Call& call, const Operand& operand, Tile tile, i64 group, const Keys& keys) {
    if (!operand.locate || !keys.count || failed(call)) return;
    const void *first[KEYS], *last[KEYS];
    operand.locate(call, tile, keys, first);
    if (group > 1)
      operand.locate(call, {tile.point + group - 1, tile.run, tile.first, tile.rows}, keys, last);
    if (failed(call)) return;
    const bool adjacent = group == 1 || (i64)last[0] - (i64)first[0] == (group - 1) * operand.bytes;
    const i64 bytes = (adjacent ? group : 1) * operand.bytes;
    u64* out = lines + count;
    for (i64 member = 0; member < (adjacent ? 1 : group); member++, tile.point++) {
      if (member) operand.locate(call, tile, keys, first);
      for (i64 j = 0; j < keys.count; j++) {
        const u64 start = (u64)first[j] & -LINE, n = ((u64)first[j] + bytes - start + LINE - 1) / LINE;
        Four four = Four{0, LINE, 2 * LINE, 3 * LINE} + start;
        for (u64 i = 0; i < n; i += 4, four += 4 * LINE) __builtin_memcpy(out + i, &four, sizeof four);
        out += n;
      }
    }
    count = out - lines, *out = (u64)this;
    stride = least(1 << 16, ceil_div(count << 16, most(pace, 1)));
  }

  // For a loop that will tick `n` times.
  __attribute__((always_inline)) Fetcher claim(i64 n) {
    const i64 from = at;
    n *= PER_TICK, ticks += n, at += n * stride;
    if (at <= count << 16) return {lines, u64(from), u64(stride)};
    at = count << 16;
    return {lines, u64(from), from == at ? 0 : u64((at - from) / n)};
  }

  void fetch_all() {
    for (i64 i = 0; i < count; i++) __builtin_prefetch((const void*)lines[i], 0, 2);
  }

 private:
  typedef u64 Four __attribute__((vector_size(32)));
  u64* lines;
  i64 count = 0, at = 0, stride = 0, ticks = 0, pace = 0;
};
