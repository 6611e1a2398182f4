// The skeleton of attention: an online softmax over key tiles, split when tiles are few.
#pragma once
#include "tiles.h"

// A task holds up to this many rows: one tile, or low tiles of several siblings. Siblings are
// usually the heads of one cache row, so taking them together reads memory in order.
constexpr i64 TASK_ROWS = 128;
constexpr i64 TASK_BYTES = 320 << 10;  // of the keys and values in hand: what stays in L2
constexpr i64 SHORTEST_SPLIT = 256;
constexpr i64 BAND = 128;

struct Task {
  Span span;
  i64 group;
  i64 splits;   // how many tasks from this one on share its rows; 0 for the later ones
  i64 partial;  // where its state waits to be merged, in rows; -1 if it is not split
};

// The state of a row is its mixed values, its peak and its sums, and then each sum lane by lane.
struct Attender {
  const Attention& spec;
  Scorer scorer;
  Panel values;
  i64 padded, pitch;
  float *states, *weights;

  static i64 pitch_of(const Attention& spec) {
    return round_up(spec.value.width, WIDE) + round_up(1 + spec.sum_count, 16) +
           spec.sum_count * LANES;
  }

  Attender(Arena& arena, Call& call, const Attention& spec, i64 height, i64 group)
      : spec(spec),
        scorer(arena, call, spec.tiled, height, group, spec.planes),
        padded(round_up(spec.value.width, WIDE)), pitch(pitch_of(spec)) {
    values.lay_out(arena, spec.value);
    states = arena.take<float>(height * group * pitch);
    weights = arena.take<float>((height * group + spec.value.few) * KEYS);
  }

  // Moves a state to a peak that is no lower than its own.
  __attribute__((always_inline)) void raise_peak(float* state, float peak) const {
    if (state[padded] == peak) return;
    const Vec factor = exp_of_negative(splat(state[padded] - peak));
    for (i64 e = 0, end = pitch; e < end; e += LANES) store(state + e, load(state + e) * factor);
    state[padded] = peak;
  }

  float* lanes_of_sum(float* state, i64 s) const { return state + pitch - (s + 1) * LANES; }

  // Turns the scores into weighted probabilities, and adds up the sums. Each pass is short, so that
  // the processor overlaps its rows.
  void soften(i64 rows, float* state, float* out) {
    const float* scores = scorer.results;
    for (i64 r = 0; r < rows; r++) {
      Vec top = splat(state[r * pitch + padded]);
      UNROLL for (i64 j = 0; j < KEYS; j += LANES) top = larger(top, load(scores + r * KEYS + j));
      if (any_exceeds(top, state[r * pitch + padded])) raise_peak(state + r * pitch, largest_lane(top));
    }
    const float* peak = state + padded;
    Fetcher fetcher = scorer.ahead.claim(rows * KEYS / LANES * BROAD);
    for (i64 r = 0, step = pitch; r < rows; r++, peak += step) {
      const float shift = *peak == -INF ? 0 : *peak;
      UNROLL for (i64 j = 0; j < KEYS; j += LANES) {
        UNROLL for (int i = 0; i < BROAD; i++) fetcher.tick();
        store(out + r * KEYS + j, exp_of_negative(load(scores + r * KEYS + j) - shift));
      }
    }
    const auto weighted = [=, plane = scorer.plane](i64 at, i64 factor) {
      return factor ? load(out + at) * load(scores + factor * plane + at) : load(out + at);
    };
    for (i64 s = 0; s < spec.sum_count; s++) {
      float* sum = lanes_of_sum(state, s);
      for (i64 r = 0, step = pitch, factor = spec.sum_planes[s]; r < rows; r++, sum += step) {
        Vec total = load(sum);
        UNROLL for (i64 j = 0; j < KEYS; j += LANES) total += weighted(r * KEYS + j, factor);
        store(sum, total);
      }
    }
    if (const i64 factor = spec.weight_plane)
      for (i64 at = 0; at < rows * KEYS; at += LANES) store(out + at, weighted(at, factor));
  }

  // Adds the values of the keys in hand to one sibling's state.
  void mix(const Tile& tile, i64 member, const Keys& keys, float* state) {
    const i64 rows = tile.rows, first = member * rows;
    if (spec.value.mix && rows <= spec.value.few)
      return spec.value.mix(scorer.call, tile, keys, weights + first * KEYS, state + first * pitch,
                            pitch, scorer.ahead);
    if (spec.shared >= 0 || values.read(scorer.call, tile, scorer.origins_of(member), keys))
      mix_panel(value_panel(), first, rows, keys.count, state);
  }

  Panel& value_panel() {
    return spec.shared < 0 ? values : scorer.multipliers[spec.shared].keys;
  }

  // Takes the rows that fill the matrix unit's tiles, and says how many they are.
  i64 mix_tiles(const Panel& panel, i64 first, i64 rows, i64 count, float* state) {
    const i64 depth = round_up(count, 2 * SIDE) / 2, whole = rows / SIDE * SIDE;
    for (i64 j = round_up(count, 2); j < 2 * depth; j += 2)
      __builtin_memset(panel.floats + j * panel.pitch, 0, 4 * padded);
    Fetcher fetcher = scorer.ahead.claim(ceil_div(whole, WIDE) * padded / WIDE * depth);
    for (i64 r = first; r < first + whole; r += WIDE)
      for (i64 e = 0; e < padded; e += WIDE) {
        fetcher.skip(depth);
        (r + WIDE <= first + whole ? multiply_tiles<true> : multiply_tiles<false>)(
            weights + r * KEYS, KEYS, panel.floats + e, 2 * panel.pitch, depth,
            state + r * pitch + e, pitch, true);
      }
    return whole;
  }

  void mix_panel(Panel& panel, i64 first, i64 rows, i64 count, float* state) {
#define MIXERS(S, T) {BY_HEIGHT(mix_rows, S, T), mix_rows<TALL, FLOAT32, T>}
    static constexpr decltype(&mix_rows<1, FLOAT32, false>) kernels[2][2][5] = {
        {MIXERS(FLOAT32, false), MIXERS(BFLOAT16, false)},
        {MIXERS(FLOAT32, HAS_TWINS), MIXERS(BFLOAT16, QUICK_TWINS)}};
    const Storage storage = panel.storage(rows);
    const bool paired = HAS_TWINS && spec.narrow && (rows >= MANY_LINES || (QUICK_TWINS && storage == BFLOAT16));
    if (rows >= MANY_LINES) paired ? panel.weave(count) : panel.widen(count);
    for (i64 r = first; r < first + rows && paired; r++)
      pack_twins(weights + r * KEYS, KEYS, weights + r * KEYS);
    const i64 done = paired && uses_amx() ? mix_tiles(panel, first, rows, count, state) : 0;
    // All the rows take one band of the values while it is in L1.
    for (i64 begin = 0; begin < spec.value.width; begin += BAND)
      for (i64 r = done, height; r < rows; r += height) {
        const bool tall = storage == FLOAT32 && rows - r >= TALL && rows - r != 8;
        height = tall ? TALL : least(rows - r, 4);
        kernels[paired][storage - FLOAT32][tall ? 4 : height - 1](
            weights + (first + r) * KEYS, panel.row, count, begin,
            least(begin + BAND, spec.value.width), state + (first + r) * pitch, pitch, scorer.ahead);
      }
  }

  void attend(const Task& task, float* state) {
    const i64 rows = task.span.tile.rows, lines = rows * task.group;
    __builtin_memset(state, 0, 4 * lines * pitch);
    for (i64 r = 0; r < lines; r++) state[r * pitch + padded] = -INF;
    const auto use = [&](const Keys& keys, i64, i64) {
      if (!keys.count) return;
      Tile tile = task.span.tile;
      for (i64 member = 0; member < task.group; member++, tile.point++) {
        if (!scorer.score(tile, member, keys)) return;
        soften(rows, state + member * rows * pitch, weights + member * rows * KEYS);
        if (spec.shared >= 0) mix(tile, member, keys, state);
      }
      if (spec.shared >= 0 || !spec.value.width) return;
      tile = task.span.tile;
      for (i64 member = 0; member < task.group; member++, tile.point++) mix(tile, member, keys, state);
    };
    scorer.sweep(task.span.tile, task.group, task.span.lo, task.span.hi, use);
    for (float* own = state; own < state + lines * pitch; own += pitch) {
      value_panel().adapt(own, rows, true);
      for (i64 s = 0; s < spec.sum_count; s++)
        own[padded + 1 + s] = add_lanes(load(lanes_of_sum(own, s)));
    }
  }

  // In the order of the keys, whichever thread finished first.
  void merge(const Task& task, float* state) const {
    const i64 lines = task.span.tile.rows * task.group;
    for (i64 split = 1; split < task.splits; split++)
      for (i64 r = 0; r < lines; r++) {
        float *into = state + r * pitch, *from = into + split * lines * pitch;
        const float peak = larger(into[padded], from[padded]);
        raise_peak(into, peak), raise_peak(from, peak);
        for (i64 e = 0; e < pitch; e += LANES) store(into + e, load(into + e) + load(from + e));
        into[padded] = peak;
      }
  }

  void finish(const Task& task, const float* state) const {
    Tile tile = task.span.tile;
    for (i64 member = 0; member < task.group && !failed(scorer.call); member++, tile.point++)
      for (i64 r = 0; r < tile.rows; r++, state += pitch)
        spec.store(scorer.call, tile, tile.first + r, state, state + padded);
  }
};

EXPORT void skeleton(Call& call, const Attention& spec) {
  const Tiled& tiled = spec.tiled;
  List<Span> spans;
  cut_tiles(call, tiled, TASK_ROWS, __INT64_MAX__, spans);
  i64 height = 0, pairs = 0;
  for (const Span& span : spans) {
    height = most(height, span.tile.rows);
    pairs += span.tile.rows * (span.hi - span.lo + 1) * tiled.siblings;
  }
  if (!height || failed(call)) return;

  const i64 threads = threads_for(call, pairs * (dot_widths(tiled) + spec.value.width + 16));
  const i64 share = threads > 1 ? ceil_div(pairs, 8 * threads) : pairs;
  i64 fetched = 1;
  for (i64 i = 0; i < tiled.sources.count; i++) fetched += KEYS * tiled.sources.each[i].bytes;
  List<Task> tasks;
  i64 group = 1, waiting = 0, left = pairs;
  for (const Span& span : spans) {
    const i64 rows = span.tile.rows, length = span.hi - span.lo;
    i64 together = least(least(tiled.siblings, TASK_ROWS / height), TASK_BYTES / fetched);
    together = most(1, least(together, share / (rows * least(length + 1, SHORTEST_SPLIT))));
    group = most(group, together);
    // A task may be long while enough comes after it to even out the threads.
    left -= rows * (length + 1) * tiled.siblings;
    const i64 stretch = most(SHORTEST_SPLIT, most(share, left / (2 * threads)) / (rows * together));
    const i64 step = round_up(ceil_div(length + 1, ceil_div(length + 1, stretch)), KEYS);
    const i64 splits = most(1, ceil_div(length, step));
    for (i64 member = 0; member < tiled.siblings; member += together)
      for (i64 split = 0; split < splits; split++) {
        Task task{span, least(together, tiled.siblings - member), split ? 0 : splits, -1};
        task.span.tile.point += member;
        task.span.lo += split * step, task.span.hi = least(task.span.lo + step, span.hi);
        if (splits > 1) task.partial = waiting, waiting += rows * task.group;
        tasks.push(call, task);
      }
  }

  const i64 pitch = Attender::pitch_of(spec);
  const Memory partials(call, 4 * waiting * pitch);
  List<i64> done;  // for the first task of a split, how many of its parts have finished
  for (i64 i = 0; i < tasks.count; i++) done.push(call, 0);
  const auto run = [&](Attender& attender, i64 i) {
    const auto state = [&] { return partials.as<float>() + tasks[i].partial * pitch; };
    if (tasks[i].partial < 0) {
      attender.attend(tasks[i], attender.states);
      return attender.finish(tasks[i], attender.states);
    }
    attender.attend(tasks[i], state());
    while (!tasks[i].splits) i--;
    if (__atomic_add_fetch(&done[i], 1, __ATOMIC_ACQ_REL) < tasks[i].splits) return;
    attender.merge(tasks[i], state());
    attender.finish(tasks[i], state());
  };
  for_each_task<Attender>(call, threads, tasks.count, run, call, spec, height, group);
}
