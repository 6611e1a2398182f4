// From a cache in any layout and format to a tile in shared memory. Formats end here.
//
// A group of four warps shares a tile's lines: keys, or rows of queries. One lane finds each line's
// addresses. Then all move it, a chunk to a lane, so that loads are wide and side by side.
// An operand, which is printed from the spec, provides:
//
//   CHUNKS, SIXTEENS    chunks in a line, and how many times 16 bytes each takes in the tile
//   POINTERS, locate    the addresses of a line
//   COPIED, source      where a chunk lies, if it is already as the tensor cores want it; or else
//   WORDS, load         its words, each loaded once,
//   convert             and their values
//   warm                brings a line into the second-level cache
#pragma once
#include "work.cuh"

template <int LINES>
INLINE i32 own_line() { return threadIdx.x % 128 / 32 * (LINES / 4) + lane() % (LINES / 4); }

// Operands that lie one after another in a tile. With EARLY, `fetch` loads what `put` converts.
template <int LINES, bool EARLY, class... Operands>
struct Loader {
  static constexpr int BYTES = 0;
  static constexpr bool COPIES = false, CONVERTS = false;
  struct Place {};
  template <class... Any> static INLINE void locate(Any&&...) {}
  template <class... Any> static INLINE void warm(Any&&...) {}
  template <class... Any> INLINE void fetch(Any&&...) {}
  template <class... Any> INLINE void put(Any&&...) {}
};

template <int LINES, bool EARLY, class Op, class... Others>
struct Loader<LINES, EARLY, Op, Others...> {
  using Rest = Loader<LINES, EARLY, Others...>;
  static constexpr int ACROSS = 8 / Op::SIXTEENS;  // lanes to a line of a panel
  static constexpr int PANELS = (Op::CHUNKS + ACROSS - 1) / ACROSS, PASSES = LINES / 4 * ACROSS / 32;
  static constexpr int BYTES = PANELS * LINES * 128 + Rest::BYTES;
  static constexpr bool COPIES = Op::COPIED || Rest::COPIES, CONVERTS = !Op::COPIED || Rest::CONVERTS;
  using Pointers = const char* [Op::POINTERS];

  struct Place {
    Pointers at;
    typename Rest::Place rest;
  };
  u32 words[PASSES][PANELS][Op::WORDS];
  Rest rest;

  template <class... Line>
  static INLINE void locate(Place& place, const Line&... line) {
    Op::locate(place.at, line...), Rest::locate(place.rest, line...);
  }

  static INLINE void warm(const Place& place) { Op::warm(place.at), Rest::warm(place.rest); }

  // `wanted` has a bit for each line of this warp. The others become zeros, and are not read.
  INLINE void fetch(const Call& call, const Place& place, u32 wanted) {
    if constexpr (EARLY && !Op::COPIED) UNROLL for (int pass = 0; pass < PASSES; pass++) load(call, pass, place, wanted);
    rest.fetch(call, place.rest, wanted);
  }

  INLINE void put(const Call& call, const Unit& unit, i32 first, const Place& place, u32 wanted, u32 tile) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const u32 line = threadIdx.x % 128 / 32 * (LINES / 4) + owner(0), below = pass * (32 / ACROSS);
      const bool on = wanted >> owner(pass) & 1;
      auto target = [&](int panel, int part) {
        const u32 sixteen = lane() % ACROSS * Op::SIXTEENS + part;
        return tile + (swizzled(line, sixteen) ^ below % 8 * 16) + (panel * LINES + below) * 128;
      };
      if constexpr (Op::COPIED) {
        Pointers at;
        share(at, place, pass);
        chunks([&](int panel, i32 chunk) { copy16(target(panel, 0), Op::source(call, at, chunk), on); });
      } else {
        if constexpr (!EARLY) load(call, pass, place, wanted);
        auto store = [&](auto make) {
          chunks([&](int panel, i32 chunk) {
            u32 values[4 * Op::SIXTEENS] = {};
            make(values, panel, chunk);
            UNROLL for (int part = 0; part < Op::SIXTEENS; part++) store16(target(panel, part), values + 4 * part);
          });
        };
        if (on) store([&](auto& values, int panel, i32 chunk) { Op::convert(values, words[pass][panel], call, unit, first + line + below, chunk); });
        else store([](auto&, int, i32) {});
      }
    }
    rest.put(call, unit, first, place.rest, wanted, tile + PANELS * LINES * 128);
  }

 private:
  static INLINE u32 owner(int pass) { return pass * (32 / ACROSS) + lane() / ACROSS; }

  static INLINE void share(Pointers& at, const Place& place, int pass) {
    UNROLL for (int i = 0; i < Op::POINTERS; i++) at[i] = (const char*)__shfl_sync(WARP, u64(place.at[i]), owner(pass));
  }

  template <class Visit>
  static INLINE void chunks(Visit visit) {
    UNROLL for (int panel = 0; panel < PANELS; panel++)
      if (const i32 chunk = panel * ACROSS + lane() % ACROSS; chunk < Op::CHUNKS) visit(panel, chunk);
  }

  INLINE void load(const Call& call, int pass, const Place& place, u32 wanted) {
    Pointers at;
    share(at, place, pass);
    if (wanted >> owner(pass) & 1) chunks([&](int panel, i32 chunk) { Op::load(words[pass][panel], call, at, chunk); });
  }
};

// How many arrivals fill a stage. NOTED says that something is stored beside the tile.
template <class Tile, bool NOTED = false>
constexpr int FILLERS = 128 * (Tile::COPIES + (Tile::CONVERTS || NOTED));

template <class Tile, bool NOTED = false, class Ring>
INLINE void hand_over(Ring& ring) {
  if (Tile::COPIES) ring.fill_when_copied();
  if (Tile::CONVERTS) publish();
  if (Tile::CONVERTS || NOTED) ring.fill();
  ring.advance();
}

template <class Tile, class Ring>
INLINE void take(const Ring& ring) {
  ring.take();
  if (Tile::COPIES) publish();
}
