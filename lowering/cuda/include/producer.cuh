// The group of warps that feeds attention: it finds which keys count, and loads them.
#pragma once
#include "loader.cuh"
#include "schedule.cuh"

// What the softmax needs to know of a tile's keys, beside their products.
struct Notes {
  // Rows that differ only in what the mask ignores share their bits.
  static constexpr int MASKS = Spec::ROW_MASK ? (Spec::STEP == 1 ? ROWS : (ROWS - 1) / Spec::STEP + 2) : 1;
  static constexpr bool ANY = Spec::MASKED || Spec::NOTED;
  __align__(16) u32 live[Spec::MASKED ? MASKS : 1][KEYS / 32];
  Spec::Note keys[Spec::NOTED ? KEYS : 1];
};

// A warp's share of one tile of keys.
struct Found {
  u32 wanted;                          // keys that are live for some row
  u32 live[(Notes::MASKS + 31) / 32];  // lane i of word j has those of mask 32 j + i
  Spec::Keys::Place keys;
  Spec::Values::Place values;
  Lookups lookups;

  static INLINE i32 key(i32 first) { return first + own_line<KEYS>(); }
  static INLINE bool inside(const Job& job, i32 first) {
    return first >= job.bottom && key(first) >= job.lo && key(first) < job.hi;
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
    locate(call, job, first, lookups, on, true);
  }

  INLINE void locate(const Call& call, const Job& job, i32 first, const Lookups& lookups, bool on, bool checks) {
    Spec::Keys::locate(keys, call, job, key(first), lookups, on, checks);
    Spec::Values::locate(values, call, job, key(first), lookups, on, checks);
  }

  static INLINE void warm(const Call& call, const Job& job, i32 first, const Lookups& lookups) {
    Found far;
    const bool on = Spec::surely_live(call, job, key(first), lookups, inside(job, first), false);
    far.locate(call, job, first, lookups, on, false);
    if (on && lane() < KEYS / 4) Spec::Keys::warm(far.keys), Spec::Values::warm(far.values);
    Spec::warm_note(call, job, key(first), lookups, on);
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
    if (Spec::NOTED && lane() < KEYS / 4) notes.keys[own_line<KEYS>()] = Spec::note(call, job, key(first), lookups, wanted >> lane() & 1);
  }

  static constexpr int BATCH = Spec::ROW_MASK ? 8 : 1;  // rows whose loads are in flight together
};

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
    query_barriers.init(FILLERS<Spec::Queries>, scoring_warps);
    key_barriers.init(FILLERS<Spec::Keys, Notes::ANY>, warps);
    if (Spec::Values::BYTES) value_barriers.init(FILLERS<Spec::Values>, warps);
  }
};

// Tiles go from the last key down, so that under a causal mask only the first are masked.
INLINE void produce(const Call& call, Stages& shared) {
  Ring query_ring(shared.query_barriers);
  Ring key_ring(shared.key_barriers), value_ring(shared.value_barriers);
  shared.jobs.each<true>(call, [&](const Job& job) {
    auto put_queries = [&] {
      Spec::Queries queries;
      Spec::Queries::Place place;
      const i32 line = own_line<Spec::QUERY_LINES>();
      const bool on = Spec::has_query(call, job, line);
      queries.locate(place, call, job, line, on);
      query_ring.claim();
      queries.put(call, job, 0, place, __ballot_sync(WARP, on), shared_address(shared.queries));
      hand_over<Spec::Queries>(query_ring);
    };
    constexpr bool CONVERTS = Spec::Keys::CONVERTS || Spec::Values::CONVERTS;
    Spec::Keys keys;
    Spec::Values values;
    Lookups near = Found::look_up(call, job, job.top), far;
    if (WARMED) far = Found::look_up(call, job, job.top - (WARMED + 1) * KEYS);
    UNROLL for (int i = 1; i <= WARMED; i++) Found::warm(call, job, job.top - i * KEYS, Found::look_up(call, job, job.top - i * KEYS));
    if (CONVERTS) put_queries();
    Found next;
    auto advance = [&](i32 first) { next.find(call, job, first, near), near = Found::look_up(call, job, first - KEYS); };
    if (CONVERTS) advance(job.top), keys.fetch(call, next.keys, next.wanted), values.fetch(call, next.values, next.wanted);

    for (i32 first = job.top, bottom = job.bottom; first >= bottom; first -= KEYS) {
      if (!CONVERTS) advance(first);
      const Found tile = next;
      if (CONVERTS) advance(first - KEYS);
      if (WARMED) {
        Found::warm(call, job, first - (WARMED + 1) * KEYS, far);
        far = Found::look_up(call, job, first - (WARMED + 2) * KEYS);
      }
      key_ring.claim();
      keys.put(call, job, first, tile.keys, tile.wanted, shared.keys(key_ring.stage));
      tile.note(call, job, first, shared.notes[key_ring.stage]);
      hand_over<Spec::Keys, Notes::ANY>(key_ring);
      keys.fetch(call, next.keys, next.wanted);
      if (!CONVERTS && first == job.top) put_queries();  // their buffer is the last to be free
      if (Spec::Values::BYTES) {
        value_ring.claim();
        values.put(call, job, first, tile.values, tile.wanted, shared.values(value_ring.stage));
        hand_over<Spec::Values>(value_ring);
        values.fetch(call, next.values, next.wanted);
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
