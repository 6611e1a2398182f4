// From a cache in any layout and format to a tile in shared memory. Formats end here.
//
// A group of four warps shares a tile's lines: keys, or rows of queries. One lane finds each line's
// addresses. Then all move it, a chunk to a lane, so that loads are wide and side by side.
// An operand, which is printed from the spec, provides:
//
//   CHUNKS, SIXTEENS    chunks in a line, and how many times 16 bytes each takes in the tile
//   POINTERS, locate    the addresses of a line
//   WORDS, blocks       where a chunk's words lie; each is loaded once
//   PARTS               whether a block is less than a word
//   COPIED, convert     whether they are already as the tensor cores want them; or else their values
#pragma once
#include "work.cuh"

// SIZE bytes, which fill a chunk's words from WORD on.
template <int SIZE, int WORD>
struct Block {
  const char* from;
};

template <class Op>
INLINE void load_chunk(u32* words, const Call& call, const char* const* at, i32 chunk, bool on) {
  Op::blocks(call, at, chunk, [&]<int SIZE, int WORD>(Block<SIZE, WORD> b) { load_words<SIZE>(words + WORD, b.from, on); });
}

template <int LINES>
INLINE i32 own_line() { return threadIdx.x % 128 / 32 * (LINES / 4) + lane() % (LINES / 4); }

// Operands that lie one after another in a tile. `fetch` starts asynchronous copies, and `convert`
// does the rest. With STAGES_WORDS, words are copied to the lines where their values will go, so
// that they hold no register on their way; they must have arrived before `convert`.
template <int LINES, bool STAGES_WORDS, class... Operands>
struct Loader {
  static constexpr int BYTES = 0;
  static constexpr bool COPIES = false, CONVERTS = false;
  template <class... Any> INLINE void locate(Any&&...) {}
  template <class... Any> INLINE void fetch(Any&&...) const {}
  template <class... Any> INLINE void convert(Any&&...) const {}
  INLINE void warm() const {}
};

template <int LINES, bool STAGES_WORDS, class Op, class... Others>
struct Loader<LINES, STAGES_WORDS, Op, Others...> {
  using Rest = Loader<LINES, STAGES_WORDS, Others...>;
  static constexpr int ACROSS = 8 / Op::SIXTEENS;  // lanes to a line of a panel
  static constexpr int PANELS = (Op::CHUNKS + ACROSS - 1) / ACROSS, PASSES = LINES / 4 * ACROSS / 32;
  static constexpr int OWN_BYTES = PANELS * LINES * 128, BYTES = OWN_BYTES + Rest::BYTES;
  static constexpr bool FETCHED = Op::COPIED || (STAGES_WORDS && Op::WORDS <= 4 * Op::SIXTEENS);
  static constexpr bool COPIES = FETCHED || Rest::COPIES, CONVERTS = !Op::COPIED || Rest::CONVERTS;
  using Pointers = const char* [Op::POINTERS];

  Pointers own;
  Rest rest;

  template <class... Line>
  INLINE void locate(const Line&... line) { Op::locate(own, line...), rest.locate(line...); }
  INLINE void warm() const { Op::warm(own), rest.warm(); }

  // `wanted` has a bit for each line of this warp. The others become zeros, and are not read.
  INLINE void fetch(const Call& call, u32 wanted, u32 tile) const {
    if constexpr (FETCHED) UNROLL for (int pass = 0; pass < PASSES; pass++) {
      Pointers at;
      share(at, pass);
      chunks([&](int panel, i32 chunk) {
        Op::blocks(call, at, chunk, [&]<int SIZE, int WORD>(Block<SIZE, WORD> b) {
          const u32 to = Op::COPIED ? target(tile, pass, panel, 0) : staged<SIZE, WORD>(tile, pass, panel);
          copy<SIZE>(to, b.from, wanted >> owner(pass) & 1);
        });
      });
    }
    rest.fetch(call, wanted, tile + OWN_BYTES);
  }

  INLINE void convert(const Call& call, const Unit& unit, i32 first, u32 wanted, u32 tile) const {
#pragma unroll(FETCHED ? PASSES : 1)
    for (int pass = 0; pass < PASSES; pass++) if constexpr (!Op::COPIED) {
      const bool on = wanted >> owner(pass) & 1;
      Pointers at;
      if (!FETCHED || Op::PARTS) share(at, pass);
      u32 words[PANELS][Op::WORDS];
      chunks([&](int panel, i32 chunk) {
        if constexpr (FETCHED) {
          Op::blocks(call, at, chunk, [&]<int SIZE, int WORD>(Block<SIZE, WORD> b) {
            load_shared<SIZE>(words[panel] + WORD, staged<SIZE, WORD>(tile, pass, panel));
            if (SIZE < 4) words[panel][WORD] >>= u64(b.from) % 4 * 8;
          });
        } else {
          load_chunk<Op>(words[panel], call, at, chunk, on);
        }
      });
      __syncwarp();  // values overwrite the words of other lanes
      auto store = [&](auto make) {
        chunks([&](int panel, i32 chunk) {
          u32 values[4 * Op::SIXTEENS] = {};
          make(values, panel, chunk);
          UNROLL for (int part = 0; part < Op::SIXTEENS; part++) store16(target(tile, pass, panel, part), values + 4 * part);
        });
      };
      if (on) store([&](auto& values, int panel, i32 chunk) { Op::convert(values, words[panel], call, unit, first + line(pass), chunk); });
      else store([](auto&, int, i32) {});
    }
    rest.convert(call, unit, first, wanted, tile + OWN_BYTES);
  }

 private:
  static INLINE u32 owner(int pass) { return pass * (32 / ACROSS) + lane() / ACROSS; }
  static INLINE u32 line(int pass) { return threadIdx.x % 128 / 32 * (LINES / 4) + owner(pass); }

  static INLINE u32 target(u32 tile, int pass, int panel, int part) {
    const u32 below = pass * (32 / ACROSS);
    return tile + (swizzled(line(0), lane() % ACROSS * Op::SIXTEENS + part) ^ below % 8 * 16) + (panel * LINES + below) * 128;
  }

  // Lanes lie side by side in the lines of their pass: a scattered copy is eight times as slow.
  template <int SIZE, int WORD>
  static INLINE u32 staged(u32 tile, int pass, int panel) {
    return tile + (panel * LINES + threadIdx.x % 128 / 32 * (LINES / 4) + pass * (32 / ACROSS) + WORD) * 128 + lane() * most(SIZE, 4);
  }

  INLINE void share(Pointers& at, int pass) const {
    UNROLL for (int i = 0; i < Op::POINTERS; i++) at[i] = (const char*)__shfl_sync(WARP, u64(own[i]), owner(pass));
  }

  template <class Visit>
  static INLINE void chunks(Visit visit) {
    UNROLL for (int panel = 0; panel < PANELS; panel++)
      if (const i32 chunk = panel * ACROSS + lane() % ACROSS; chunk < Op::CHUNKS) visit(panel, chunk);
  }
};

// A copy is whole when its barrier says so. What was converted is published by its readers, since
// a writer would wait there for all its loads in flight.
template <class Tile, class Ring>
INLINE void take(const Ring& ring) {
  ring.take();
  if (Tile::CONVERTS) publish();
}
