/* Products with weights of four bits.
 *
 * The packing is CUDA's, since checkpoints hold weights that are packed already. A word holds eight
 * codes of one row. Rows come in tiles of 8 and columns in runs of 32, each of which four lanes
 * share: column 8 * turn + 2 * lane + parity of a run is code 4 * parity + turn of its lane's word.
 */
#include "ops/lib/layers.h"

enum { TILE_ROWS = 8, RUN = 32, LANES = 4, TURNS = 4, CODE_BITS = 4, MIDDLE_CODE = 8 };

/* The axes of the codes, in the order that they have in the matrix. */
enum { TILE, ROW, BLOCK, RUN_IN_BLOCK, TURN, LANE, PARITY };

static Dims packed_order(void) { return DIMS(TILE, BLOCK, ROW, LANE, RUN_IN_BLOCK, PARITY, TURN); }

static Dims code_shape(Dims packed) {
  return DIMS(packed.at[0], TILE_ROWS, packed.at[1], packed.at[3], TURNS, LANES, 2);
}

static Value code_shifts(Builder *b) {
  Value positions = ir_iota(b, TT_U32, DIMS(2 * (int64_t)TURNS), 0);
  return ir_reshape(b, times(b, positions, CODE_BITS), DIMS(2, TURNS));
}

static Value low_code(Builder *b, Value bits) { return ir_and(b, bits, ir_like(b, bits, 0xF)); }

/* Each byte of the input has two columns, the first in its high half. */
static void lower_pack(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t tiles = int_arg(op, "innerKTiles", 0);
  REQUIRE(op, self->shape.count == 2, "%s: expect weight to be 2D tensor.", op->name);
  require_dtype(op, self, TT_U8);
  REQUIRE(op, tiles == 2 || tiles == 4 || tiles == 8,
          "%s: innerKTiles need to be 2, 4, or 8, got %" PRId64, op->name, tiles);
  int64_t rows = self->shape.at[0], columns = 2 * self->shape.at[1], block = tiles / 2 * RUN;
  REQUIRE(op, rows % TILE_ROWS == 0 && columns % block == 0,
          "%s: expect N to be divisible by 8 and K by %" PRId64 ", got %" PRId64 " and %" PRId64,
          op->name, block, rows, columns);
  Dims packed = DIMS(rows / TILE_ROWS, columns / block, (int64_t)TILE_ROWS * LANES, tiles / 2);
  Value bytes = ir_unsqueeze(b, load_as(op, self, TT_U32), 2);
  Value halves[] = {ir_shr(b, bytes, ir_like(b, bytes, CODE_BITS)), low_code(b, bytes)};
  Value codes = ir_reshape(b, ir_concat(b, halves, 2, 2), code_shape(packed));
  Value shifted = ir_shl(b, ir_transpose(b, codes, packed_order()), code_shifts(b));
  Value words = ir_reduce(b, PRIM_OR, shifted, DIMS(5, 6));
  result(op, ir_bitcast(b, ir_reshape(b, words, packed), TT_I32));
}

static Value unpack(Builder *b, Value words) {
  Dims shape = dims_pick(code_shape(shape_of(b, words)), packed_order());
  words =
      ir_reshape(b, ir_bitcast(b, words, TT_U32), dims_concat(dims_slice(shape, 0, 5), DIMS(1, 1)));
  return ir_transpose(b, low_code(b, ir_shr(b, words, code_shifts(b))),
                      dims_inverse(packed_order()));
}

static void lower_product(Op *op) {
  Builder *b = op->b;
  Arg *input = arg(op, "self"), *weight = arg(op, "mat2"), *grids = arg(op, "qScaleAndZeros");
  int64_t group = int_arg(op, "qGroupSize", 0);
  REQUIRE(op, input->shape.count == 2, "%s: expect A to be 2D tensor.", op->name);
  REQUIRE(op, dtype_is(input->dtype, KIND_FLOAT) && dtype_opmath(input->dtype) == TT_F32,
          "%s: expect A to be either 32-bit or 16-bit float tensor.", op->name);
  REQUIRE(op,
          weight->dtype == TT_I32 && weight->shape.count == 4 &&
              weight->shape.at[2] == (int64_t)TILE_ROWS * LANES,
          "%s: expect B to be a result of _convert_weight_to_int4pack", op->name);
  int64_t rows = weight->shape.at[0] * TILE_ROWS;
  int64_t columns = weight->shape.at[1] * weight->shape.at[3] * RUN;
  REQUIRE(op, input->shape.at[1] == columns, "%s: A has %" PRId64 " columns, but B has %" PRId64,
          op->name, input->shape.at[1], columns);
  REQUIRE(op, group > 0 && columns % group == 0,
          "%s: expect qGroupSize to divide K = %" PRId64 ", got %" PRId64, op->name, columns,
          group);
  require_shape(op, grids, DIMS(columns / group, rows, 2));
  require_dtype(op, grids, input->dtype);
  if (builder_failed(b)) return;

  Value codes = ir_reshape(b, unpack(b, load(op, weight)), DIMS(rows, columns / group, group));
  Value grid = ir_swap_axes(b, load_wide(op, grids), 0, 1);
  Value steps = plus(b, ir_convert(b, codes, TT_F32), -MIDDLE_CODE);
  Value weights =
      ir_add(b, ir_mul(b, steps, ir_narrow(b, grid, 2, 0, 1)), ir_narrow(b, grid, 2, 1, 1));
  weights = ir_reshape(b, ir_convert(b, weights, input->dtype), DIMS(rows, columns));
  DotAxes axes = {.left_contracted = DIMS(1), .right_contracted = DIMS(1)};
  result(op, ir_convert(b, ir_dot(b, load(op, input), weights, &axes, TT_F32), input->dtype));
}

const Rule packed_weights_rules[] = {
    {"_convert_weight_to_int4pack", lower_pack},
    {"_weight_int4pack_mm", lower_product},
    {0},
};
