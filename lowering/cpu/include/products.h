// Dot products of a tile's query lines with up to KEYS keys. A line is one head of one row.
#pragma once
#include "simd.h"

// From this many lines on, widening the keys once and multiplying matrices is the quicker way.
constexpr i64 MANY_LINES = HAS_AMX ? SIDE : WIDE * 3 / 4;
constexpr i64 STRIP = BROAD * WIDE;
constexpr i64 SLAB = 4096 / STRIP;  // this much of a strip's depth fills half of L1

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
    const TileShapes shapes;
    Arena sizes;
    Scratch{sizes, arguments...};
    const Memory memory(call, sizes.used);
    if (failed(call)) return;
    Arena arena{(char*)__builtin_memset(memory.as<char>(), 0, sizes.used)};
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

  Storage storage(i64 lines) const { return widened(lines) ? FLOAT32 : operand->storage; }

  // Puts a line into the order and the scale that suit the rows, or takes a sum of rows out of them.
  void adapt(float* line, i64 lines, bool undo) const {
    const i64 width = operand->width;
    if (operand->order) reorder(line, operand->order, width, undo);
    if (storage(lines) == BFLOAT16) deal(line, width, undo);
    if (const float gain = operand->gain; gain > 1)
      for (i64 d = 0; d < width; d += LANES) store(line + d, load(line + d) * gain);
  }

  bool read(Call& call, const Tile& tile, const char* const* origins, const Keys& keys) {
    if (operand->storage == COMPUTED) {
      operand->compute(call, tile, keys, floats, pitch);
      for (i64 j = 0; j < keys.count; j++) row[j] = floats + j * pitch;
    } else {
      const char* origin = origins[operand->source];
      const i64* shifts = keys.shifts + operand->shift * KEYS;
#pragma omp simd
      for (i64 j = 0; j < KEYS; j++) row[j] = origin + shifts[j];
    }
    for (i64 j = keys.count; j % 4; j++) row[j] = floats + KEYS * pitch;
    return !failed(call);
  }

  // Brings the rows into `floats`, unless they are there.
  void widen(i64 count) {
    for (i64 j = 0, width = operand->width; j < count && row[j] != floats + j * pitch; j++) {
      float* to = floats + j * pitch;
      const void* from = row[j];
      if (operand->storage == FLOAT32) copy(from, width, to);
      else
        for (i64 d = 0; d < width; d += LANES) store(to + d, load_floats<BFLOAT16>((const u16*)from + d));
      row[j] = to;
    }
  }

  // Twins of neighbouring elements, [key][pitch].
  void pair_up(i64 count, float* to) const {
    for (i64 j = 0, width = operand->width; j < count; j++, to += pitch)
      if (operand->storage == BFLOAT16) copy(row[j], width / 2, to);
      else pack_twins((const float*)row[j], width, to);
  }

  // Each even row becomes the twins of itself and the next.
  void weave(i64 count) {
    const bool narrow = operand->storage == BFLOAT16 && row[0] != floats;
    for (i64 j = 0, width = operand->width; j < count; j += 2) {
      float* to = floats + j * pitch;
      const void *first = row[j], *second = row[j + 1];
      const auto widened = [](const void* from, i64 d) {
        return (Bits)load_floats<BFLOAT16>((const u16*)from + d);
      };
      if (narrow)
        for (i64 d = 0; d < width; d += LANES)
          store(to + d, widened(first, d) >> 16 | widened(second, d));
      else
        for (i64 d = 0; d < width; d += LANES)
          store(to + d, woven({load((const float*)first + d), load((const float*)second + d)}));
      row[j] = to;
    }
  }

  INLINE void copy(const void* from, i64 floats, float* to) {
    for (i64 d = 0; d < floats; d += LANES) {
      Vec v = load((const float*)from + d);
      asm("" : "+r"(to));  // or the loop becomes a call
      store(to + d, v);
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
    queries = arena.take<float>(group * stride + source.key.few * keys.pitch);
    staging = arena.take<float>(stride);
    const bool pairs_up = HAS_TWINS && source.narrow && source.key.width % WIDE == 0;
    twins = pairs_up ? arena.take<float>(KEYS * keys.pitch) : nullptr;
  }

  bool fused(i64 lines) const { return dot->key.dot && lines <= dot->key.few; }

  bool uses_twins(i64 lines) const {
    if (!HAS_TWINS || !twins) return false;
    return lines >= MANY_LINES || (QUICK_TWINS && (dot->key.storage == BFLOAT16 || fused(lines)));
  }

  bool read_keys(Call& call, const Tile& tile, const char* const* origins, const Keys& wanted,
                 i64 lines) {
    if (!keys.read(call, tile, origins, wanted)) return false;
    if (lines < MANY_LINES) return true;
    if (!uses_twins(lines)) keys.widen(wanted.count);
    else if (dot->key.storage != BFLOAT16 || uses_amx()) keys.pair_up(wanted.count, twins);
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
    if (uses_amx() && uses_twins(lines)) {
      const i64 blocks = 1 + (lines - line > WIDE), pitch = keys.pitch, depth = dot->key.width / 2;
      Fetcher fetcher = ahead.claim(blocks * ceil_div(count, WIDE) * depth);
      for (i64 i = 0; i < blocks * WIDE; i += WIDE)
        for (i64 j = 0; j < count; j += WIDE) {
          fetcher.skip(depth);
          multiply_tiles<true>(twins + j * pitch, pitch, own + i * pitch, WIDE, depth,
                               out + j * out_pitch + i, out_pitch, false);
        }
      return;
    }
    (this->*kernels[uses_twins(lines)][lines - line > WIDE])(own, count, out, out_pitch, ahead);
  }

  template <int PAIRS, bool TWINS>
  void strip_of(const float* own, i64 count, float* out, i64 out_pitch, Lookahead& ahead) const {
    const i64 pitch = keys.pitch, width = dot->key.width, depth = width >> TWINS;
    // Blocks of six and of four cover the keys rounded up to four, and no more.
    const i64 tall = round_up(count, 4) / (2 * TALL) * 2 * TALL;
    const i64 blocks = tall / TALL + ceil_div(count - tall, 4);
    Fetcher fetcher = ahead.claim(blocks * PAIRS * ceil_div(depth, 2) << TWINS);
    for (i64 first = 0; first < most(depth, 1); first += SLAB) {
      i64 j = 0;
      const auto key = [&](int i) {
        const bool paired = TWINS && dot->key.storage != BFLOAT16;
        return (paired ? twins + (j + i) * pitch : (const float*)keys.row[j + i]) + first;
      };
      const auto query = [=](i64 d, int pair) {
        return load_pair<FLOAT32>(own + pair * WIDE * pitch, (first + d) * WIDE);
      };
      const i64 deep = least(SLAB, depth - first);
      for (; j < tall; j += TALL)
        multiply_block<TALL, PAIRS, TWINS, false>(key, query, deep, out + j * out_pitch, out_pitch, first, fetcher);
      for (; j < count; j += 4)
        multiply_block<4, PAIRS, TWINS, false>(key, query, deep, out + j * out_pitch, out_pitch, first, fetcher);
    }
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
        {BY_HEIGHT(dot_rows, BFLOAT16, QUICK_TWINS)},
        {BY_HEIGHT(dot_rows, FLOAT32, false)},
        {BY_HEIGHT(dot_rows, BFLOAT16, false)}};
    for (i64 i = 0; i < lines; i += 4)
      kernels[uses_twins(lines) ? 0 : keys.storage(lines)][least(lines - i, 4) - 1](
          queries + member * stride + i * keys.pitch, keys.pitch, keys.row, count, dot->key.width,
          out + i * KEYS, ahead);
  }
};
