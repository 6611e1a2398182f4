// From a cache in any layout and format to a tile in shared memory. Formats end here.
//
// A group of four warps shares a tile's lines: keys, or rows of queries. One lane finds each line's
// addresses. Then all move it, a chunk to a lane, so that loads are wide and side by side.
// An operand, which is printed from the spec, provides:
//
//   CHUNKS, SIXTEENS    chunks in a line, and how many times 16 bytes each takes in the tile
//   POINTERS, locate    the addresses of a line
//   parts               the copies that bring a line to shared memory, if it FITS in its lines there
//   WORDS, blocks       where a chunk's words lie; that depends on their address if one FLOATS
//   COPIED, convert     whether they are already as the tensor cores want them; or else their values
#pragma once
#include "work.cuh"

// SIZE bytes, which fill a chunk's words from WORD on.
template <int SIZE, int WORD>
struct Block {
  const char* from;
  u32 staged;
};

// COUNT copies of SIZE bytes, to a line's bytes from START on.
template <int SIZE, int COUNT, int START>
struct Part {
  const char* line;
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
};

template <int LINES, bool STAGES_WORDS, class Op, class... Others>
struct Loader<LINES, STAGES_WORDS, Op, Others...> {
  using Rest = Loader<LINES, STAGES_WORDS, Others...>;
  static constexpr int ACROSS = 8 / Op::SIXTEENS;  // lanes to a line of a panel
  static constexpr int PANELS = (Op::CHUNKS + ACROSS - 1) / ACROSS, PASSES = LINES / 4 * ACROSS / 32;
  static constexpr int OWN_BYTES = PANELS * LINES * 128, BYTES = OWN_BYTES + Rest::BYTES;
  static constexpr bool FETCHED = Op::COPIED || (STAGES_WORDS && Op::FITS);
  static constexpr bool COPIES = FETCHED || Rest::COPIES, CONVERTS = !Op::COPIED || Rest::CONVERTS;
  using Pointers = const char* [Op::POINTERS];

  Pointers own;
  Rest rest;

  template <class... Line>
  INLINE void locate(const Line&... line) { Op::locate(own, line...), rest.locate(line...); }

  // `wanted` has a bit for each line of this warp. The others become zeros, and are not read.
  INLINE void fetch(const Call& call, u32 wanted, u32 tile) const {
    if constexpr (FETCHED) Op::parts(call, own, [&]<int SIZE, int COUNT, int START>(Part<SIZE, COUNT, START> part, auto offset) {
      constexpr int LANES = COUNT > 4 ? 8 : COUNT > 2 ? 4 : COUNT > 1 || LINES == 64 ? 2 : 1, SLOT = SIZE < 4 ? 4 : SIZE;
      UNROLL for (int below = 0; below < LINES / 4; below += 32 / LANES) {
        const u32 owner = below + lane() / LANES, line = threadIdx.x % 128 / 32 * (LINES / 4) + lane() / LANES;
        const char* const from = (const char*)__shfl_sync(WARP, u64(part.line), owner);
        UNROLL for (int first = 0; first < COUNT; first += LANES)
          if (const i32 piece = first + lane() % LANES; piece < COUNT)
            copy<SIZE>(place<!Op::COPIED>(tile, line, lane() % LANES * SLOT, below, START + first * SLOT), from + offset(piece), wanted >> owner & 1);
      }
    });
    rest.fetch(call, wanted, tile + OWN_BYTES);
  }

  INLINE void convert(const Call& call, const Unit& unit, i32 first, u32 wanted, u32 tile) const {
    if constexpr (!Op::COPIED) {
      __syncwarp();  // other lanes made the copies
      if (FETCHED && __all_sync(WARP, wanted == ~0u)) {
        UNROLL for (int pass = 0; pass < PASSES; pass += AT_ONCE) passes<AT_ONCE>(call, unit, first, ~0u, tile, pass);
      } else {
#pragma unroll 1
        for (int pass = 0; pass < PASSES; pass++) passes<1>(call, unit, first, wanted, tile, pass);
      }
    }
    rest.convert(call, unit, first, wanted, tile + OWN_BYTES);
  }

 private:
  static constexpr int AT_ONCE = PASSES * PANELS * Op::WORDS <= 40 ? PASSES : 1;

  template <int COUNT>
  INLINE void passes(const Call& call, const Unit& unit, i32 first, u32 wanted, u32 tile, int start) const {
    u32 words[COUNT][PANELS][Op::WORDS];
    UNROLL for (int i = 0; i < COUNT; i++) {
      Pointers at;
      if (!FETCHED || Op::FLOATS) share(at, start + i);
      chunks([&](int panel, i32 chunk) {
        if constexpr (FETCHED)
          Op::blocks(call, at, chunk, [&]<int SIZE, int WORD>(Block<SIZE, WORD> b) {
            load_shared<SIZE>(words[i][panel] + WORD, place<true>(tile, line(0), b.staged % 128, (start + i) * (32 / ACROSS), 0) + b.staged / 128 * (LINES * 128));
          });
        else load_chunk<Op>(words[i][panel], call, at, chunk, wanted >> owner(start + i) & 1);
      });
    }
    __syncwarp();  // values overwrite the words of other lanes
    UNROLL for (int i = 0; i < COUNT; i++) chunks([&](int panel, i32 chunk) {
      u32 values[4 * Op::SIXTEENS] = {};
      if (wanted == ~0u || wanted >> owner(start + i) & 1) Op::convert(values, words[i][panel], call, unit, first + line(start + i), chunk);
      UNROLL for (int part = 0; part < Op::SIXTEENS; part++) 
        store16(place<false>(tile, line(0), lane() % ACROSS * Op::SIXTEENS * 16, (start + i) * (32 / ACROSS), panel * 128 + part * 16), values + 4 * part);
    });
  }

  static INLINE u32 owner(int pass) { return pass * (32 / ACROSS) + lane() / ACROSS; }
  static INLINE u32 line(int pass) { return threadIdx.x % 128 / 32 * (LINES / 4) + owner(pass); }

  // Byte `byte + further` of line `line + below`; the terms of each sum have no bit in common.
  // Staged words have a swizzle of their own, under which neighbouring lines share no bank.
  template <bool STAGED>
  static INLINE u32 place(u32 tile, u32 line, u32 byte, u32 below, u32 further) {
    auto swizzle = [](u32 x) { return (STAGED ? x % 2 * 4 | x & 2 | x / 4 % 2 : x % 8) * 16; };
    return tile + ((line * 128 + (byte ^ swizzle(line))) ^ (further % 128 ^ swizzle(below))) + (further / 128 * LINES + below) * 128;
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
