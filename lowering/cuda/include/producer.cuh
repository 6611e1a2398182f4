// The group of warps that feeds attention: it finds which keys count, and loads them.
#pragma once
#include "loader.cuh"
#include "schedule.cuh"

// What the softmax needs to know of a tile's keys, beside their products.
struct Notes {
  // Rows that differ only in what the mask ignores share their bits.
  static constexpr int MASKS = Spec::ROW_MASK ? (Spec::STEP == 1 ? ROWS : (ROWS - 1) / Spec::STEP + 2) : 1;
  static constexpr bool ANY = Spec::MASKED || Spec::NOTED, STORED = Spec::MASKED || (Spec::NOTED && !Spec::NOTES_COPIED);
  __align__(16) u32 live[Spec::MASKED ? MASKS : 1][KEYS / 32];
  __align__(16) Spec::Note keys;
};

// A warp's share of one tile of keys.
struct Found {
  u32 wanted;                          // keys that are live for some row
  u32 live[(Notes::MASKS + 31) / 32];  // lane i of word j has those of mask 32 j + i
  Spec::Keys keys;
  Spec::Values values;
  Lookups lookups;

  static INLINE i32 key(i32 first) { return first + own_line<KEYS>(); }
  static INLINE bool inside(const Job& job, i32 first) {
    return (key(first) >= most(job.lo, job.bottom)) & (key(first) < job.hi);
  }

  // The first loads on the way to a key, such as its page. They are made a tile ahead of their use.
  static INLINE Lookups look_up(const Call& call, const Job& job, i32 first) {
    return Spec::look_up(call, job, key(first), inside(job, first));
  }

  INLINE void find(const Call& call, const Job& job, i32 first, const Lookups& looked_up) {
    bool on = inside(job, first);
    lookups = looked_up;
    if constexpr (Spec::ROW_MASK || Spec::GAPS) {
      const bool sure = !on || (Spec::surely_live(call, job, key(first), lookups, on, !job.gaps) && !job.gaps);
      if (__all_sync(WARP, sure)) for (u32& bits : live) bits = ~0u;
      else on = ask_rows(call, job, key(first), on);
    } else {
      on = Spec::surely_live(call, job, key(first), lookups, on, true);
    }
    wanted = __ballot_sync(WARP, on);
    keys.locate(call, job, key(first), lookups, on), values.locate(call, job, key(first), lookups, on);
  }

  static INLINE void warm(const Call& call, const Job& job, i32 first, const Lookups& lookups) {
    Spec::warm_note(call, job, key(first), lookups, Spec::surely_live(call, job, key(first), lookups, inside(job, first), false));
  }

  INLINE bool ask_rows(const Call& call, const Job& job, i32 key, bool on) {
    const i32 base = job.first / Spec::STEP, masks = (job.first + job.count - 1) / Spec::STEP - base + 1;
    bool any = false;
    for (i32 at = 0; at < masks; at += BATCH) {
      bool sees[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++)
        sees[i] = Spec::sees(call, job, (base + at + i) * Spec::STEP, key, lookups, on && at + i < masks);
      UNROLL for (int i = 0; i < BATCH; i++) {
        const u32 bits = __ballot_sync(WARP, sees[i]);
        UNROLL for (int j = 0; j < sizeof live / 4; j++) live[j] = at + i == 32 * j + lane() ? bits : live[j];
        any |= sees[i];
      }
    }
    return any;
  }

  INLINE void note(const Call& call, const Job& job, i32 first, Notes& notes) const {
    auto keep = [&](i32 mask, u32 bits) {
      if (KEYS == 128) notes.live[mask][threadIdx.x % 128 / 32] = bits;
      else ((u16*)notes.live[mask])[threadIdx.x % 128 / 32] = bits;
    };
    if (Spec::ROW_MASK) {
      UNROLL for (int j = 0; j < sizeof live / 4; j++)
        if (32 * j + lane() < Notes::MASKS) keep(32 * j + lane(), live[j]);
    } else if (Spec::MASKED && lane() == 0) {
      keep(0, wanted);
    }
    if (Spec::NOTED && lane() < KEYS / 4) Spec::note(notes.keys, own_line<KEYS>(), call, job, key(first), lookups, wanted >> lane() & 1);
  }

  static constexpr int BATCH = Spec::ROW_MASK ? 8 : 1;  // rows whose loads are in flight together
};

constexpr bool CONVERTS = Spec::Keys::CONVERTS || Spec::Values::CONVERTS;

// A program's shared memory. An indexer has no `Values`, and nor has MLA: they are in its keys.
struct Stages {
  char queries[Spec::Queries::BYTES];
  char tiles[STAGES][Spec::Keys::BYTES + Spec::Values::BYTES];
  Notes notes[STAGES];
  Jobs jobs;
  Barriers<1> query_barriers;
  Barriers<STAGES> key_barriers, value_barriers;

  INLINE u32 keys(u32 stage) { return shared_address(tiles[stage]); }
  INLINE u32 values(u32 stage) { return keys(stage) + Spec::Keys::BYTES; }

  INLINE void init(u32 scoring_warps, u32 warps) {
    jobs.barriers.init(1, warps + 4);
    query_barriers.init(128 * (1 + Spec::Queries::CONVERTS), scoring_warps);
    key_barriers.init(CONVERTS ? 4 : 128 + 4 * Notes::STORED, warps);
    if (Spec::Values::BYTES) value_barriers.init(CONVERTS ? 4 : 128, warps);
  }
};

// Tiles go from the last key down, so that under a causal mask only the first are masked.
INLINE void produce(const Call& call, Stages& shared) {
  Ring query_ring(shared.query_barriers);
  Ring keys(shared.key_barriers), values(shared.value_barriers);
  auto fetched_keys = keys, fetched_values = values;  // ahead of those, by the tiles not yet converted
  shared.jobs.each<true>(call, [&](const Job job) {
    auto put_queries = [&] {
      Spec::Queries queries;
      const i32 line = own_line<Spec::QUERY_LINES>();
      const bool on = Spec::has_query(call, job, line);
      const u32 wanted = __ballot_sync(WARP, on), tile = shared_address(shared.queries);
      queries.locate(call, job, line, on), query_ring.claim();
      queries.fetch(call, wanted, tile), query_ring.fill_when_copied();
      queries.convert(call, job, 0, wanted, tile);
      if (queries.CONVERTS) query_ring.fill();
      query_ring.advance();
    };
    Lookups near = Found::look_up(call, job, job.top), far;
    if (WARMED) far = Found::look_up(call, job, job.top - (WARMED + 1) * KEYS);
    UNROLL for (int i = 1; i <= WARMED; i++) Found::warm(call, job, job.top - i * KEYS, Found::look_up(call, job, job.top - i * KEYS));
    auto find = [&](i32 first) {
      Found tile;
      tile.find(call, job, first, near), near = Found::look_up(call, job, first - KEYS);
      if (WARMED) Found::warm(call, job, first - (WARMED + 1) * KEYS, far), far = Found::look_up(call, job, first - (WARMED + 2) * KEYS);
      return tile;
    };
    auto fetch_keys = [&](const Found& tile, i32 first) {
      fetched_keys.claim(), tile.keys.fetch(call, tile.wanted, shared.keys(fetched_keys.stage));
      tile.note(call, job, first, shared.notes[fetched_keys.stage]);
      if (!CONVERTS) fetched_keys.fill_when_copied();
      if (!CONVERTS && Notes::STORED) fetched_keys.fill_as_warp();
      fetched_keys.advance();
    };
    auto fetch_values = [&](const Found& tile) {
      fetched_values.claim(), tile.values.fetch(call, tile.wanted, shared.values(fetched_values.stage));
      if (!CONVERTS) fetched_values.fill_when_copied();
      fetched_values.advance();
    };
    constexpr int SIDES = Spec::Values::BYTES ? 2 : 1;
    if constexpr (!CONVERTS) {
      for (i32 first = job.top; first >= job.bottom; first -= KEYS) {
        const Found tile = find(first);
        fetch_keys(tile, first);
        if (first == job.top) put_queries();  // their buffer is the last to be free
        if (SIDES > 1) fetch_values(tile);
      }
    } else {
      Found tile;
      for (i32 ahead = job.top, first = ahead + LAG * KEYS; first >= job.bottom; ahead -= KEYS, first -= KEYS) {
        const Found next = find(ahead);
        if (!LAG) tile = next;
        if (ahead >= job.bottom) fetch_keys(next, ahead);
        end_copies();
        if (ahead == job.top) put_queries();
        if (first <= job.top) {
          finish_copies<LAG * SIDES>(), tile.keys.convert(call, job, first, tile.wanted, shared.keys(keys.stage));
          keys.fill_as_warp(), keys.advance();
        }
        if (SIDES > 1) {
          if (ahead >= job.bottom) fetch_values(next);
          end_copies();
          if (first <= job.top) {
            finish_copies<LAG * SIDES>(), tile.values.convert(call, job, first, tile.wanted, shared.values(values.stage));
            values.fill_as_warp(), values.advance();
          }
        }
        tile = next;
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A program whose last group of four warps loads for the GROUPS before it.
template <int GROUPS>
INLINE void take_roles(const Call& call, auto consume) {
  static_assert(sizeof(Stages) <= SHARED);
  extern __shared__ __align__(1024) char memory[];
  Stages& shared = *(Stages*)memory;
  if (threadIdx.x == 0) shared.init(4 * GROUPS, 4 * GROUPS);
  __syncthreads();
  const i32 group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  if (group == GROUPS) shed_registers<LOADING_REGISTERS>(), produce(call, shared);
  else claim_registers<REGISTERS>(), consume(shared, group);
}
