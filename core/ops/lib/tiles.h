/* A walk over the tiles of attention's score matrix, [N, key heads, group, L, S], as one loop whose
 * trip count is known. The last tile of an axis that does not divide evenly steps back to end with
 * the axis, so nothing is padded. */
#ifndef TT_OPS_LIB_TILES_H
#define TT_OPS_LIB_TILES_H

#include "ir/builder.h"

enum { BATCH_AXIS, HEAD_AXIS, GROUP_AXIS, QUERY_AXIS, KEY_AXIS, SCORE_RANK };
enum { MAX_TOTALS = 4 };

typedef struct Tiles {
  Builder *b;
  Dims whole, tile;
  bool is_causal; /* tiles above the diagonal are left out */

  /* The walk's. */
  Loop loop;
  Value carried[SCORE_RANK + MAX_TOTALS]; /* the tile's index on each axis, then the totals */
  Value starts[SCORE_RANK];
} Tiles;

/* One tile for the whole where that is faster, and then there is no loop. */
Tiles tiles_choose(Builder *b, Dims scores, bool is_causal);
bool tiles_are_many(const Tiles *tiles);

/* Between these two, what is emitted runs once for each tile. Begin returns the running totals,
 * which the caller overwrites. After the end they are final. */
Value *tiles_begin(Tiles *tiles, const Value *totals, int count);
void tiles_end(Tiles *tiles);

/* The part of x that the tile touches, and x with that part replaced. `axes` tells which of the
 * scores' axes each of x's leading ones is. An axis of size 1 is broadcast. */
Value tile_take(const Tiles *tiles, Value x, Dims axes);
Value tile_put(const Tiles *tiles, Value x, Dims axes, Value part);
Value tile_add(const Tiles *tiles, Value x, Dims axes, Value part);

/* The tile's scores, with -inf in the future and wherever another tile has already been. */
Value tile_hide(const Tiles *tiles, Value scores);

#endif
