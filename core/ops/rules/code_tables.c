/* Tensors that are stored as places in a table, with a scale for each block of elements. This is
 * how bitsandbytes keeps weights and optimizer state. */
#include "ops/lib/layers.h"

enum { BYTE_BITS = 8 };

/* The first of a byte's codes is in its high bits. */
static Value split_bytes(Builder *b, Value bytes, int64_t bits) {
  if (bits == BYTE_BITS) return bytes;
  Value positions = ir_iota(b, TT_U8, DIMS(BYTE_BITS / bits), 0);
  Value shifts =
      ir_sub(b, ir_int(b, TT_U8, BYTE_BITS - bits), ir_mul(b, positions, ir_int(b, TT_U8, bits)));
  Value codes = ir_shr(b, ir_unsqueeze(b, bytes, 1), shifts);
  return ir_flatten(b, ir_and(b, codes, ir_int(b, TT_U8, (1 << bits) - 1)));
}

static void lower_decode_blocks(Op *op) {
  Builder *b = op->b;
  Arg *codes = arg(op, "codes"), *table = arg(op, "table"), *scales = arg(op, "scales");
  int64_t bits = int_arg(op, "bits", 0), block = int_arg(op, "block", 0);
  Dims shape = ints_arg(op, "shape");
  for (int axis = 0; axis < shape.count; axis++)
    REQUIRE(op, shape.at[axis] >= 0, "%s is no shape", dims_text(shape).text);
  require_dtype(op, codes, TT_U8);
  REQUIRE(op, bits == 4 || bits == BYTE_BITS, "codes have 4 or 8 bits, not %" PRId64, bits);
  REQUIRE(op, block > 0, "the block size must be positive, got %" PRId64, block);
  require_shape(op, table, DIMS(1 << bits));
  int64_t count = dims_product(shape), blocks = (count + block - 1) / block;
  REQUIRE(op,
          dims_product(codes->shape) * (BYTE_BITS / bits) >= count &&
              dims_product(scales->shape) >= blocks,
          "codes of shape %s and scales of shape %s are too few for a tensor of shape %s",
          dims_text(codes->shape).text, dims_text(scales->shape).text, dims_text(shape).text);

  Value places = ir_narrow(b, split_bytes(b, ir_flatten(b, load(op, codes)), bits), 0, 0, count);
  places = ir_pad_axis(b, places, ir_like(b, places, 0), 0, 0, blocks * block - count);
  places = ir_convert(b, ir_reshape(b, places, DIMS(blocks, block)), TT_I32);
  Value factors = ir_narrow(b, ir_flatten(b, load_as(op, scales, TT_F32)), 0, 0, blocks);
  Value values =
      ir_mul(b, ir_take(b, load_as(op, table, TT_F32), 0, places), ir_unsqueeze(b, factors, 1));
  values = ir_convert(b, values, dtype_arg(op, TT_F32));
  result(op, ir_reshape(b, ir_narrow(b, ir_flatten(b, values), 0, 0, count), shape));
}

const Rule code_tables_rules[] = {
    {"torchtpu::decode_blocks", lower_decode_blocks},
    {0},
};
