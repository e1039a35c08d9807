#include "ops/lib/tiles.h"

#include "base/arithmetic.h"
#include "ops/lib/layers.h"

/* From the TPU compiler's figures: see docs/performance.md. */
enum { LONGEST_PLAIN = 1024, EDGE = 512, TILE_SCORES = 1 << 23, LANES = 128 };

/* However short the sequences, the plain form holds the scores of all heads several times over. */
enum { MAX_PLAIN_SCORES = 1 << 24 };

/* Equal parts in whole lanes, none much above `most`. */
static int64_t even_part(int64_t size, int64_t most) {
  if (size <= most) return size;
  return divide_up(divide_up(size, divide_up(size, most)), LANES) * LANES;
}

static int64_t largest_divisor(int64_t size, int64_t most) {
  int64_t divisor = most < 1 ? 1 : most < size ? most : size;
  while (size % divisor) divisor--;
  return divisor;
}

Tiles tiles_choose(Builder *b, Dims scores, bool is_causal) {
  Tiles tiles = {b, scores, scores, is_causal};
  int64_t queries = scores.at[QUERY_AXIS], keys = scores.at[KEY_AXIS];
  bool is_short = queries * keys <= (int64_t)LONGEST_PLAIN * LONGEST_PLAIN;
  if (!dims_product(scores) || (is_short && dims_product(scores) <= MAX_PLAIN_SCORES)) return tiles;
  int64_t *tile = tiles.tile.at, heads = dims_product(dims_slice(scores, 0, QUERY_AXIS));
  int64_t edge = 4 * heads * EDGE * EDGE <= TILE_SCORES && queries > (int64_t)4 * LONGEST_PLAIN
                     ? 2 * EDGE
                     : EDGE;
  tile[QUERY_AXIS] = even_part(queries, edge);
  tile[KEY_AXIS] = even_part(keys, edge);
  int64_t room = TILE_SCORES / (tile[GROUP_AXIS] * tile[QUERY_AXIS] * tile[KEY_AXIS]);
  tile[HEAD_AXIS] = largest_divisor(scores.at[HEAD_AXIS], room);
  tile[BATCH_AXIS] = largest_divisor(scores.at[BATCH_AXIS], room / tile[HEAD_AXIS]);
  return tiles;
}

bool tiles_are_many(const Tiles *tiles) { return !dims_equal(tiles->whole, tiles->tile); }

static int64_t count_along(const Tiles *tiles, int axis) {
  return divide_up(tiles->whole.at[axis], tiles->tile.at[axis]);
}

static int64_t count_tiles(const Tiles *tiles) {
  int64_t count = 0, columns = count_along(tiles, KEY_AXIS);
  for (int64_t row = 1; row <= count_along(tiles, QUERY_AXIS); row++) {
    int64_t seen = divide_up(row * tiles->tile.at[QUERY_AXIS], tiles->tile.at[KEY_AXIS]);
    count += tiles->is_causal && seen < columns ? seen : columns;
  }
  return count * count_along(tiles, BATCH_AXIS) * count_along(tiles, HEAD_AXIS);
}

static Value int32(Builder *b, int64_t number) { return ir_int(b, TT_I32, number); }

/* The first position that is this tile's own. */
static Value own_start(const Tiles *tiles, int axis) {
  return ir_mul(tiles->b, tiles->carried[axis], int32(tiles->b, tiles->tile.at[axis]));
}

static bool is_ragged(const Tiles *tiles, int axis) {
  return tiles_are_many(tiles) && tiles->whole.at[axis] % tiles->tile.at[axis];
}

Value *tiles_begin(Tiles *tiles, const Value *totals, int count) {
  Builder *b = tiles->b;
  for (int i = 0; i < SCORE_RANK + count; i++)
    tiles->carried[i] = i < SCORE_RANK ? int32(b, 0) : totals[i - SCORE_RANK];
  if (!tiles_are_many(tiles)) return tiles->carried + SCORE_RANK;
  tiles->loop = ir_for(b, count_tiles(tiles), tiles->carried, SCORE_RANK + count);
  for (int axis = 0; axis < SCORE_RANK; axis++) {
    Value start = count_along(tiles, axis) > 1 ? own_start(tiles, axis) : int32(b, 0);
    if (is_ragged(tiles, axis))
      start = ir_min(b, start, int32(b, tiles->whole.at[axis] - tiles->tile.at[axis]));
    tiles->starts[axis] = start;
  }
  return tiles->carried + SCORE_RANK;
}

/* Counts as an odometer does, with the keys fastest. */
void tiles_end(Tiles *tiles) {
  Builder *b = tiles->b;
  if (!tiles_are_many(tiles)) return;
  Value row_end = ir_add(b, own_start(tiles, QUERY_AXIS), int32(b, tiles->tile.at[QUERY_AXIS]));
  Value advances = ir_int(b, TT_BOOL, true);
  for (int axis = KEY_AXIS; axis >= 0; axis--) {
    Value *index = &tiles->carried[axis];
    *index = ir_add(b, *index, ir_convert(b, advances, TT_I32));
    advances = ir_ge(b, *index, int32(b, count_along(tiles, axis)));
    if (axis == KEY_AXIS && tiles->is_causal)
      advances = ir_or(b, advances, ir_ge(b, own_start(tiles, axis), row_end));
    *index = ir_select(b, advances, int32(b, 0), *index);
  }
  ir_end_for(b, &tiles->loop);
}

static Dims find_part(const Tiles *tiles, Value x, Dims axes, Value *out_starts) {
  Dims sizes = shape_of(tiles->b, x);
  for (int i = 0; i < sizes.count; i++) {
    bool is_tiled = i < axes.count && sizes.at[i] > 1;
    out_starts[i] = is_tiled ? tiles->starts[axes.at[i]] : int32(tiles->b, 0);
    if (is_tiled) sizes.at[i] = tiles->tile.at[axes.at[i]];
  }
  return sizes;
}

Value tile_take(const Tiles *tiles, Value x, Dims axes) {
  if (!tiles_are_many(tiles)) return x;
  Value starts[SCORE_RANK];
  Dims sizes = find_part(tiles, x, axes, starts);
  return ir_dynamic_slice(tiles->b, x, starts, sizes);
}

Value tile_put(const Tiles *tiles, Value x, Dims axes, Value part) {
  if (!tiles_are_many(tiles)) return part;
  Value starts[SCORE_RANK];
  find_part(tiles, x, axes, starts);
  return ir_dynamic_update(tiles->b, x, part, starts);
}

Value tile_add(const Tiles *tiles, Value x, Dims axes, Value part) {
  if (!tiles_are_many(tiles)) return part;
  return tile_put(tiles, x, axes, ir_add(tiles->b, tile_take(tiles, x, axes), part));
}

static Value positions(const Tiles *tiles, int axis) {
  Value within = positions_along(tiles->b, tiles->tile.at[axis], axis - QUERY_AXIS, 2);
  return tiles_are_many(tiles) ? ir_add(tiles->b, within, tiles->starts[axis]) : within;
}

Value tile_hide(const Tiles *tiles, Value scores) {
  Builder *b = tiles->b;
  if (tiles->is_causal) {
    Value queries = positions(tiles, QUERY_AXIS);
    scores = replace_where(b, ir_lt(b, queries, positions(tiles, KEY_AXIS)), -INFINITY, scores);
  }
  for (int axis = QUERY_AXIS; axis <= KEY_AXIS; axis++) {
    if (!is_ragged(tiles, axis)) continue;
    Value first = own_start(tiles, axis);
    scores = replace_where(b, ir_lt(b, positions(tiles, axis), first), -INFINITY, scores);
  }
  return scores;
}
