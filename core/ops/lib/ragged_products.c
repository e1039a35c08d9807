/* A loop walks along the cut axis in tiles of a fixed size, each group starting a new one. */
#include "ops/lib/ragged_products.h"

#include "ops/lib/indices.h"
#include "ops/lib/layers.h"

enum { STACKED = -1 };

/* An operand in the order in which it is stored, so that no stack is transposed as a whole. */
typedef struct Operand {
  Value value;
  int cut, summed; /* axes of one matrix. `cut` may be STACKED */
} Operand;

typedef struct Ragged {
  Operand left, right;
  int cut; /* of the output, or STACKED */
} Ragged;

typedef struct Tile {
  Value group, start;
  Value first, reach; /* its members, counted from its start */
  int64_t size;
} Tile;

static Operand as_stored(Builder *b, Matrices x, int cut, int summed) {
  int rank = rank_of(b, x.value);
  if (!x.is_column_major) return (Operand){x.value, rank == 3 ? STACKED : cut, summed};
  return (Operand){ir_swap_axes(b, x.value, rank - 2, rank - 1), rank == 3 ? STACKED : !cut,
                   !summed};
}

static Value members_along(Builder *b, const Tile *tile, int axis) {
  Value places = ir_iota(b, TT_I32, DIMS(tile->size), 0);
  return vector_along(b, ir_and(b, ir_ge(b, places, tile->first), ir_lt(b, places, tile->reach)),
                      axis, 2);
}

static void tile_starts(Builder *b, const Tile *tile, int axis, Value *out_starts) {
  for (int i = 0; i < 3; i++) out_starts[i] = ir_int(b, TT_I32, 0);
  out_starts[axis == STACKED ? 0 : axis] = axis == STACKED ? tile->group : tile->start;
}

static Value read_tile(Builder *b, const Tile *tile, Value x, int axis) {
  Value starts[3];
  tile_starts(b, tile, axis, starts);
  if (axis != STACKED)
    return ir_dynamic_slice(b, x, starts, dims_replace(shape_of(b, x), axis, tile->size));
  return ir_squeeze(b, ir_dynamic_slice(b, x, starts, dims_replace(shape_of(b, x), 0, 1)), 0);
}

static Value read_operand(Builder *b, const Tile *tile, Operand x) {
  Value part = read_tile(b, tile, x.value, x.cut);
  return x.cut == x.summed ? keep_where(b, members_along(b, tile, x.cut), part) : part;
}

/* Of the tile's first `size` places. It has the shape of the whole tile's. */
static Value leading_product(Builder *b, Tile tile, const Ragged *ragged, int64_t size) {
  int64_t rest = tile.size - size;
  tile.size = size;
  DotAxes axes = {.left_contracted = DIMS(ragged->left.summed),
                  .right_contracted = DIMS(ragged->right.summed)};
  Value left = read_operand(b, &tile, ragged->left), right = read_operand(b, &tile, ragged->right);
  Value product = ir_dot(b, left, right, &axes, TT_F32);
  if (ragged->cut == STACKED) return product;
  return ir_pad_axis(b, product, ir_like(b, product, 0), ragged->cut, 0, rest);
}

/* Multiplies only as many quarters of the tile as hold members. Operands are always read inside a
 * branch: a compiler that converts them first would lift that out of the loop, for all groups. */
static Value tile_product(Builder *b, const Tile *tile, const Ragged *ragged) {
  enum { PARTS = 4, MIN_PART = 32 };
  int64_t part = tile->size / PARTS;
  Value product = 0;
  if (part < MIN_PART || tile->size % PARTS) {
    Choice choice = ir_if(b, ir_lt(b, tile->first, tile->reach));
    product = leading_product(b, *tile, ragged, tile->size);
    ir_else(b, &choice, &product, 1);
    product = ir_full(b, TT_F32, shape_of(b, product), 0);
    ir_end_if(b, &choice, &product, 1);
    return product;
  }
  Value branches[PARTS], index = ir_div(b, plus(b, tile->reach, -1), ir_int(b, TT_I32, part));
  for (int i = 0; i < PARTS; i++) {
    Value block = ir_block(b, NULL, 0, NULL);
    product = leading_product(b, *tile, ragged, (i + 1) * part);
    branches[i] = ir_block_end(b, block, &product, 1);
  }
  ir_case(b, index, branches, PARTS, &product);
  return product;
}

/* The loop carries 16-bit floats as their bits. XLA's CPU compiler would otherwise copy the whole
 * output for each tile. */
static Value as_carried(Builder *b, Value x) {
  return dtype_bytes(dtype_of(b, x)) == 2 ? ir_bitcast(b, x, TT_U16) : x;
}

static Value with_tile(Builder *b, const Tile *tile, const Ragged *ragged, Value output,
                       DType dtype) {
  Value starts[3], old = read_tile(b, tile, output, ragged->cut);
  Value product = tile_product(b, tile, ragged);
  tile_starts(b, tile, ragged->cut, starts);
  Value update = ragged->cut == STACKED
                     ? ir_unsqueeze(b, ir_add(b, old, product), 0)
                     : ir_select(b, members_along(b, tile, ragged->cut),
                                 as_carried(b, ir_convert(b, product, dtype)), old);
  return ir_dynamic_update(b, output, update, starts);
}

/* The first that ends after this place, or else the last. */
static Value group_at(Builder *b, Value ends, Value place) {
  Value groups = ir_iota(b, TT_I32, shape_of(b, ends), 0);
  Value last = ir_int(b, TT_I32, numel_of(b, ends) - 1);
  return ir_reduce(b, PRIM_MIN, ir_select(b, ir_gt(b, ends, place), groups, last), DIMS(0));
}

static Value walk_tiles(Builder *b, const Ragged *ragged, Value ends, int64_t length, Value zeros) {
  enum { FINISHED, CURSOR, OUTPUT, CARRIED, ALIGNMENT = 128 };
  int64_t groups = numel_of(b, ends);
  if (!length || !groups) return zeros;
  Tile tile = {.size = (length / groups / ALIGNMENT + 1) * ALIGNMENT};
  if (tile.size > length) tile.size = length;
  ends = at_most(b, at_least(b, ends, 0), (double)length);
  Value total = ir_reduce(b, PRIM_MAX, ends, DIMS(0));
  /* Counting the groups that can have members lets the cost model tell the usual trips. */
  Value most = ir_int(b, TT_I32, groups < length ? groups : length), zero = ir_int(b, TT_I32, 0);
  Value initial[CARRIED] = {zero, zero, as_carried(b, zeros)}, state[CARRIED];

  Value condition = ir_block(b, initial, CARRIED, state);
  condition = ir_block_end(b, condition, (Value[]){ir_lt(b, state[FINISHED], most)}, 1);

  Value body = ir_block(b, initial, CARRIED, state), cursor = state[CURSOR];
  tile.group = group_at(b, ends, cursor);
  tile.start = at_most(b, cursor, (double)(length - tile.size));
  Value end = ir_squeeze(b, ir_dynamic_slice(b, ends, &tile.group, DIMS(1)), 0);
  tile.first = ir_sub(b, cursor, tile.start);
  tile.reach = ir_sub(b, end, tile.start);
  state[OUTPUT] = with_tile(b, &tile, ragged, state[OUTPUT], dtype_of(b, zeros));
  state[CURSOR] = ir_min(b, plus(b, tile.start, (double)tile.size), end);
  Value finished = ir_add(b, state[FINISHED], ir_convert(b, ir_eq(b, state[CURSOR], end), TT_I32));
  state[FINISHED] = ir_select(b, ir_lt(b, state[CURSOR], total), finished, most);
  body = ir_block_end(b, body, state, CARRIED);

  ir_while(b, initial, CARRIED, condition, body, state);
  return ir_bitcast(b, state[OUTPUT], dtype_of(b, zeros));
}

Value ragged_product(Builder *b, Matrices left, Matrices right, Value ends, DType dtype) {
  if (builder_failed(b)) return 0;
  Dims shape = DIMS(size_of(b, left.value, -2), size_of(b, right.value, -1));
  if (rank_of(b, left.value) == rank_of(b, right.value)) {
    Ragged ragged = {as_stored(b, left, 1, 1), as_stored(b, right, 0, 0), STACKED};
    Value zeros = ir_full(b, TT_F32, dims_concat(shape_of(b, ends), shape), 0);
    return ir_convert(b, walk_tiles(b, &ragged, ends, size_of(b, left.value, 1), zeros), dtype);
  }
  Ragged ragged = {as_stored(b, left, 0, 1), as_stored(b, right, 1, 0),
                   rank_of(b, left.value) == 3};
  return walk_tiles(b, &ragged, ends, shape.at[ragged.cut], ir_full(b, dtype, shape, 0));
}
