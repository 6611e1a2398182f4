// Fetches the next keys' rows into the cache while the present ones are multiplied. Pages are
// scattered and a head's rows are short, so the hardware cannot see them coming. The order and the
// pace both matter: on Zen 3, bursts of 16 lines reach half the rate of one line at a time.
#pragma once
#include "specs.h"

// A loop ticks once for every four vectors of floats that it reads, and fetches as much bfloat16.
constexpr i64 FETCH = LANES == 16 ? 2 * LINE : LINE;

constexpr i64 PAGE = 4096;

INLINE void fetch(u64 address) {
  for (i64 i = 0; i < FETCH; i += LINE) prefetch(address + i);
}

// A stretch of the list of addresses, for one inner loop. Places in the list are in 65536ths.
struct Fetcher {
  const u64* lines;
  u64 at, stride;
  __attribute__((always_inline)) void tick() { fetch(lines[at >> 16]), at += stride; }

  // As many ticks at once, where there is so much arithmetic that few of them fetch anything new.
  __attribute__((always_inline)) void skip(i64 ticks) {
    const u64 first = at >> 16;
    at += ticks * stride;
    for (u64 i = first; i < at >> 16; i++) fetch(lines[i]);
  }
};

class Lookahead {
 public:
  // Sources, joined where they touch.
  struct Stretch { i64 shift, late, begin, end; };

  // The entries that the list of lines may need.
  static i64 room_for(const Sources& sources, i64 group) {
    i64 lines = 0;
    for (i64 i = 0; i < sources.count; i++) lines += sources.each[i].bytes / FETCH + 4;
    return group * KEYS * lines + 8;
  }

  Lookahead(u64* lines, Stretch* stretches) : lines(lines), stretches(stretches) {}

  // Takes up `group` siblings. Neighbours are joined, so that they are fetched in address order.
  void aim(const Sources& sources, const char* const* origins, i64 group) {
    stretch_count = 0;
    for (i64 i = 0; i < sources.count; i++)
      for (i64 member = 0; member < group && sources.each[i].bytes; member++) {
        const Source& source = sources.each[i];
        const i64 begin = (i64)origins[member * sources.count + i];
        join({source.shift, source.late, begin, begin + source.bytes});
      }
  }

  // Forgets what is listed. The ticks since the last restart set the pace for the next list.
  void restart() {
    pace = ticks, ticks = count = at = stride = 0;
    lines[0] = (u64)this;
  }

  void add(const Keys& keys, bool late) {
    u64* out = lines + count;
    for (const Stretch* s = stretches; s < stretches + stretch_count; s++) {
      if (s->late != late || !keys.count) continue;
      // Keys that follow each other in memory make one range.
      const i64 *shifts = keys.shifts + s->shift * KEYS, length = s->end - s->begin;
      i64 first[KEYS], last[KEYS], n = 0;
      first[0] = shifts[0];
      for (i64 j = 1; j < keys.count; j++)
        if (u64(shifts[j] - shifts[j - 1]) >= u64(length + LINE)) last[n] = shifts[j - 1], first[++n] = shifts[j];
      last[n++] = shifts[keys.count - 1];
      // A fetch waits for its page to be looked up. In a burst, several are looked up side by side.
      for (i64 i = 0; i < n; i++)
        for (i64 at = s->begin + first[i], end = s->end + last[i]; at < end; at = (at | (PAGE - 1)) + 1)
          prefetch(at);
      for (i64 i = 0; i < n; i++) {
        const i64 start = (s->begin + first[i]) & -LINE;
        const i64 size = (s->end + last[i] - start + FETCH - 1) / u64(FETCH);
        Four four = Four{0, FETCH, 2 * FETCH, 3 * FETCH} + start;
        for (i64 k = 0; k < size; k += 4, four += 4 * FETCH) __builtin_memcpy(out + k, &four, sizeof four);
        out += size;
      }
    }
    end_at(out);
  }

  // Adds `n` addresses, for which there must be room.
  void add(const u64* addresses, i64 n) {
    end_at((u64*)__builtin_memcpy(lines + count, addresses, 8 * n) + n);
  }

  // For a loop that will tick `n` times.
  __attribute__((always_inline)) Fetcher claim(i64 n) {
    const i64 from = at;
    ticks += n, at += n * stride;
    if (at <= count << 16) return {lines, u64(from), u64(stride)};
    at = count << 16;
    return {lines, u64(from), from == at ? 0 : u64((at - from) / n)};
  }

  void fetch_all() {
    for (i64 i = 0; i < count; i++) fetch(lines[i]);
  }

 private:
  typedef u64 Four __attribute__((vector_size(32)));
  u64* lines;
  Stretch* stretches;
  i64 stretch_count = 0, count = 0, at = 0, stride = 0, ticks = 0, pace = 0;

  void end_at(u64* end) {
    count = end - lines, *end = (u64)this;
    stride = least(1 << 16, ceil_div(count << 16, most(pace, 1)));
  }

  void join(const Stretch& next) {
    for (i64 i = stretch_count - 1; i >= 0; i--) {
      Stretch& s = stretches[i];
      if (s.shift != next.shift || s.begin >= next.end + LINE || next.begin >= s.end + LINE) continue;
      s = {s.shift, s.late && next.late, least(s.begin, next.begin), most(s.end, next.end)};
      return;
    }
    stretches[stretch_count++] = next;
  }
};
