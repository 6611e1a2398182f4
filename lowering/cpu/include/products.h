// Dot products of a tile's query lines with up to KEYS keys. A line is one head of one row.
#pragma once
#include "simd.h"

// From this many lines on, widening the keys once and multiplying matrices is the quicker way.
constexpr i64 MANY_LINES = WIDE * 3 / 4;
constexpr i64 STRIP = BROAD * WIDE;

// Rows of floats are padded to whole register blocks, and kept off a power of two so that a
// column of them spreads over the cache's sets.
INLINE i64 pitch_for(i64 width) { return round_up(most(width, 1), WIDE) + 16; }

// Hands out parts of one allocation. With no memory it only adds up their sizes.
struct Arena {
  char* base = nullptr;
  i64 used = 0;
  template <class T>
  T* take(i64 count) {
    const i64 at = used;
    used += round_up(count * sizeof(T), 64);
    return (T*)((u64)base + at);
  }
};

// Runs `body(scratch, task)` for every task, with one Scratch(arena, arguments...) for each thread.
template <class Scratch, class Body, class... Arguments>
static void for_each_task(Call& call, i64 threads, i64 tasks, Body body, Arguments&&... arguments) {
  i64 next = 0;
  auto worker = [&] {
    Arena sizes;
    Scratch{sizes, arguments...};
    const Memory memory(call, sizes.used);
    Arena arena{memory.as<char>()};
    Scratch scratch{arena, arguments...};
    for (i64 task; !failed(call) && (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;)
      body(scratch, task);
  };
  if (tasks)
    run_on(call, least(threads, tasks), [](void* f) { (*(decltype(worker)*)f)(); }, &worker);
}

// The rows of one operand for the keys in hand: where they lie, or widened into a panel.
struct Panel {
  const Operand* operand;
  i64 pitch;
  float* floats;  // [KEYS + 1][pitch]; the padding and the last row stay zero
  const void* row[KEYS];

  void lay_out(Arena& arena, const Operand& source) {
    operand = &source, pitch = pitch_for(source.width), floats = arena.take<float>((KEYS + 1) * pitch);
  }

  bool widened(i64 lines) const { return lines >= MANY_LINES || operand->storage == COMPUTED; }

  // What `row` points to, and what that is to be multiplied by.
  Storage storage(i64 lines) const {
    return widened(lines) ? FLOAT32 : Storage(least(operand->storage, FLOAT16));
  }
  float gain(i64 lines) const { return widened(lines) ? 1 : gain_of(operand->storage); }

  // Puts a line into the order and the scale that suit `row`, or takes a sum of rows out of them.
  void adapt(float* line, i64 lines, bool undo) const {
    const i64 width = operand->width;
    if (operand->order) reorder(line, operand->order, width, undo);
    if (storage(lines) == BFLOAT16) deal(line, width, undo);
    if (const float by = gain(lines); by != 1)
      for (i64 d = 0; d < width; d += LANES) store(line + d, load(line + d) * by);
  }

  bool read(Call& call, const Tile& tile, const char* const* origins, const Keys& keys, i64 lines) {
    const Storage stored = operand->storage;
    if (stored == COMPUTED) {
      operand->compute(call, tile, keys, floats, pitch);
      for (i64 j = 0; j < KEYS; j++) row[j] = floats + j * pitch;
    } else {
      const char* origin = origins[operand->source];
      const i64* shifts = keys.shifts + operand->shift * KEYS;
#pragma omp simd
      for (i64 j = 0; j < KEYS; j++) row[j] = origin + shifts[j];
      static constexpr decltype(&Panel::copy<E4M3, true>) copiers[][2] = {
          {nullptr, &Panel::copy<FLOAT32, true>},
          {nullptr, &Panel::copy<BFLOAT16, true>},
          {nullptr, &Panel::copy<FLOAT16, true>},
          {&Panel::copy<E4M3, false>, &Panel::copy<E4M3, true>},
          {&Panel::copy<E5M2, false>, &Panel::copy<E5M2, true>}};
      if (const auto copier = copiers[stored - FLOAT32][widened(lines)]) (this->*copier)(keys.count);
    }
    for (i64 j = keys.count; j % 4; j++) row[j] = floats + KEYS * pitch;
    return !failed(call);
  }

  // Moves the rows into the panel, as floats or else as float16.
  template <Storage S, bool FLOATS>
  void copy(i64 count) {
    const i64 width = operand->width, step = FLOATS ? pitch : width / 2;
    float* to = floats;
    for (i64 j = 0; j < count; row[j++] = to, to += step) {
      const char* from = (const char*)row[j];
      for (i64 d = 0; d < width; d += WIDE, from += WIDE * (S == FLOAT32 ? 4 : S < E4M3 ? 2 : 1))
        if constexpr (FLOATS) {
          const Pair pair = widen_pair<S>(from);
          store(to + d, pair.a), store(to + d + LANES, pair.b);
        } else {
          store(to + d / 2, load_as_halves<S>(from));
        }
    }
  }
};

// One dot of a spec, for up to `group` tiles of equal height at a time.
struct Multiplier {
  const Dot* dot;
  Panel keys;
  i64 stride;      // between the tiles of a group
  float* queries;  // few lines: [line][pitch]; many: [line / WIDE][pitch][WIDE]
  float* staging;
  float* twins;  // the keys, for many lines; null unless the products are taken two at a time

  void lay_out(Arena& arena, const Dot& source, i64 lines, i64 group) {
    dot = &source;
    keys.lay_out(arena, source.key);
    stride = (lines < MANY_LINES ? lines : round_up(lines, WIDE)) * keys.pitch;
    queries = arena.take<float>(group * stride);
    staging = arena.take<float>(stride);
    const bool pairs_up = HAS_TWINS && source.narrow && source.key.width % WIDE == 0;
    twins = pairs_up ? arena.take<float>(KEYS * keys.pitch) : nullptr;
  }

  bool uses_twins(i64 lines) const {
    return HAS_TWINS && twins && (lines >= MANY_LINES || keys.storage(lines) == BFLOAT16);
  }

  bool read_keys(Call& call, const Tile& tile, const char* const* origins, const Keys& wanted,
                 i64 lines) {
    if (!keys.read(call, tile, origins, wanted, lines)) return false;
    for (i64 j = 0; j < wanted.count && lines >= MANY_LINES && uses_twins(lines); j++)
      pack_twins(keys.floats + j * keys.pitch, dot->key.width, twins + j * keys.pitch);
    return true;
  }

  void read_queries(Call& call, const Tile& tile, i64 lines, i64 member) {
    const i64 pitch = keys.pitch, width = dot->key.width;
    float* own = queries + member * stride;
    dot->query(call, tile, staging, pitch);
    const bool paired = uses_twins(lines);
    for (float* line = staging; line < staging + lines * pitch; line += pitch) {
      if (!paired || keys.widened(lines)) keys.adapt(line, lines, false);
      if (paired) pack_twins(line, width, line);
    }
    if (lines >= MANY_LINES) {
      for (i64 i = 0; i < lines; i += WIDE)
        transpose(staging + i * pitch, pitch, WIDE, width >> paired, own + i * pitch, WIDE);
      return;
    }
    __builtin_memcpy(own, staging, 4 * lines * pitch);
  }

  // out[key][line], when there are many lines: for BROAD blocks of them from `line` on, or the rest.
  void strip(i64 member, i64 line, i64 lines, i64 count, float* out, i64 out_pitch,
             Lookahead& ahead) const {
    static constexpr decltype(&Multiplier::strip_of<1, false>) kernels[2][2] = {
        {&Multiplier::strip_of<1, false>, &Multiplier::strip_of<BROAD, false>},
        {&Multiplier::strip_of<1, HAS_TWINS>, &Multiplier::strip_of<BROAD, HAS_TWINS>}};
    const float* own = queries + member * stride + line * keys.pitch;
    (this->*kernels[uses_twins(lines)][lines - line > WIDE])(own, count, out, out_pitch, ahead);
  }

  template <int PAIRS, bool TWINS>
  void strip_of(const float* own, i64 count, float* out, i64 out_pitch, Lookahead& ahead) const {
    const i64 pitch = keys.pitch, width = dot->key.width, depth = width >> TWINS;
    const float* rows = TWINS ? twins : keys.floats;
    const auto query = [=](i64 d, int pair) {
      return load_pair<FLOAT32>(own + pair * WIDE * pitch, d * WIDE);
    };
    // Blocks of six and of four cover the keys rounded up to four, and no more.
    const i64 tall = round_up(count, 4) / (2 * TALL) * 2 * TALL;
    const i64 blocks = tall / TALL + ceil_div(count - tall, 4);
    Fetcher fetcher = ahead.claim(blocks * PAIRS * ceil_div(width, 2));
    i64 j = 0;
    for (; j < tall; j += TALL)
      multiply_block<TALL, PAIRS, false, TWINS>(rows + j * pitch, pitch, query, depth,
                                                out + j * out_pitch, out_pitch, fetcher);
    for (; j < count; j += 4)
      multiply_block<4, PAIRS, false, TWINS>(rows + j * pitch, pitch, query, depth,
                                             out + j * out_pitch, out_pitch, fetcher);
  }

  // out[line][KEYS], with room for the lines rounded up to WIDE.
  void multiply(i64 member, i64 lines, i64 count, float* out, Lookahead& ahead) const {
    if (lines >= MANY_LINES) {
      alignas(64) float by_key[KEYS * STRIP];
      for (i64 i = 0; i < lines; i += STRIP) {
        strip(member, i, lines, count, by_key, STRIP, ahead);
        transpose(by_key, STRIP, count, least(STRIP, lines - i), out + i * KEYS, KEYS);
      }
      return;
    }
#define BY_HEIGHT(f, S, T) f<1, S, T>, f<2, S, T>, f<3, S, T>, f<4, S, T>
    static constexpr decltype(&dot_rows<1, FLOAT32, false>) kernels[][4] = {
        {BY_HEIGHT(dot_rows, BFLOAT16, HAS_TWINS)},
        {BY_HEIGHT(dot_rows, FLOAT32, false)},
        {BY_HEIGHT(dot_rows, BFLOAT16, false)},
        {BY_HEIGHT(dot_rows, FLOAT16, false)}};
    for (i64 i = 0; i < lines; i += 4)
      kernels[uses_twins(lines) ? 0 : keys.storage(lines)][least(lines - i, 4) - 1](
          queries + member * stride + i * keys.pitch, keys.pitch, keys.row, count, dot->key.width,
          out + i * KEYS, ahead);
  }
};
