// What a generated kernel hands to its skeleton: extents, and its expressions as functions.
// A function that meets a bad index records it in the Call and returns at once.
#pragma once
#include "prelude.h"

// Keys are visited this many at a time. On Zen 4 tall tiles gain a tenth from 64.
constexpr i64 KEYS = LANES == 16 ? 64 : 32;

// Neighbouring valid rows that share their keys. `point` and `first` are flat indices.
struct Tile { i64 point, run, first, rows; };
struct Bounds { i64 valid, run, lo, hi; };

// The keys that are live for some row of a tile.
struct Keys {
  i64 count, key[KEYS];
  const i32* live;  // [row][pitch]; zero past `count`
  i64 pitch;        // zero when every row has the same keys
  i64* shifts;      // [shift][KEYS]
};

// A stretch of memory that is read for each key. It begins at an origin, which the tile decides,
// plus a shift in bytes, which the key decides and siblings share.
struct Source {
  i64 shift;  // which of them
  i64 bytes;  // zero if it is not worth fetching ahead
  i64 late;   // whether only the values need it
};

struct Sources {
  i64 count, shift_count;
  const Source* each;
  void (*origins)(Call&, const Tile&, const char** out);
  void (*locate)(Call&, const Tile&, const Keys&);  // fills in the shifts
};

// A row of whole register blocks of float32 or bfloat16 is read where it lies. The skeleton does not
// know the other formats, which are for generated code alone.
enum Storage { COMPUTED, FLOAT32, BFLOAT16, FLOAT16, E4M3, E5M2 };

class Lookahead;

struct Operand {
  i64 width;
  Storage storage;
  i64 source, shift;  // unless COMPUTED, which has the rest
  void (*compute)(Call&, const Tile&, const Keys&, float* out, i64 pitch);  // [key][pitch]
  const u16* order;  // the element that is put in each place; null if they are in order
  float gain;        // what is computed is too small by this factor, a power of two
  // Up to `few` lines are multiplied as they are computed, by the functions of unpacking.h.
  i64 few;
  void (*dot)(Call&, const Tile&, const Keys&, const float* q, float* out, Lookahead&);
  void (*mix)(Call&, const Tile&, const Keys&, const float* p, float* mixed, i64 pitch, Lookahead&);
};

struct Dot {
  void (*query)(Call&, const Tile&, float* out, i64 pitch);  // [row][head][pitch]
  Operand key;
  i64 narrow;  // whether both sides may be converted to bfloat16
};

struct Tiled {
  i64 points, siblings;  // the batch; each `siblings` points in a row have the same live keys
  i64 rows, alike;       // each `alike` rows have the same live keys too
  i64 heads, keys, dot_count;
  const Dot* dots;
  Sources sources;
  void (*bounds)(Call&, i64 point, i64 row, Bounds&);
  // Clears out[key - start] for the dead keys of [lo, hi). Null when the bounds are the whole mask.
  void (*live)(Call&, const Tile&, i64 row, i64 start, i64 lo, i64 hi, i32* out);
  // From planes of dots, [row][head][KEYS], to planes of results, [row][KEYS].
  void (*score)(Call&, const Tile&, const Keys&, const float* dots, float* out, i64 plane);
};

// Result plane 0 is the score. A factor's plane is given by number, or as 0 if the factor is 1.
struct Attention {
  Tiled tiled;
  Operand value;
  i64 shared;  // the dot whose key is also the value, or -1
  i64 narrow;  // whether the values and their weights may be converted to bfloat16
  i64 planes, weight_plane, sum_count;
  const i64* sum_planes;
  void (*store)(Call&, const Tile&, i64 row, const float* mixed, const float* peak_and_sums);
};

struct Indexer {
  Tiled tiled;
  float fill;
  i64 rank;  // -1 if every logit is stored
  void (*store)(Call&, const Tile&, i64 row, i64 first, i64 count, const float* logits,
                const i64* columns);
};

// One product of an expansion. Its Dot has the weight's columns as rows, and the rows as keys.
struct Product {
  Dot dot;
  i64 columns, inner;  // a call of `store` stays within one stretch of `inner` columns
  void (*store)(Call&, i64 row, i64 first, i64 count, const float* values);
  void (*place)(Call&, i64 row, i64 column, u64& address);  // where that result is stored
};

struct Expand {
  i64 rows, product_count;
  const Product* products;
  Sources sources;
};
