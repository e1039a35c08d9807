/* A TPU gathers single elements one at a time, while its vector unit compares thousands at once. So
 * many look-ups in a short table, as when quantised weights are unpacked, become comparisons. */
#include "ir/rewrite/rewrite.h"

enum { MAX_SELECTED = 16, MAX_COMPARED = 256, MIN_LOOK_UPS = 1 << 10 };

/* Each bit of the index halves the candidates. It is all elementwise, and so fuses with its user.
 */
static Value by_selects(Builder *b, Value table, Value indices) {
  Value candidates[MAX_SELECTED] = {0};
  int count = (int)numel_of(b, table);
  for (int i = 0; i < count; i++) candidates[i] = ir_element(b, table, i);
  for (int bit = 1; count > 1; bit *= 2, count = (count + 1) / 2) {
    Value is_set = ir_ne(b, ir_and(b, indices, ir_int(b, TT_I32, bit)), ir_int(b, TT_I32, 0));
    for (int i = 0; i < count; i += 2)
      candidates[i / 2] =
          i + 1 < count ? ir_select(b, is_set, candidates[i + 1], candidates[i]) : candidates[i];
  }
  return ir_expand(b, candidates[0], shape_of(b, indices));
}

/* On the entries' bits, so that NaN and the sign of zero come through. */
static Value by_comparing(Builder *b, Value table, Value indices) {
  DType dtype = dtype_of(b, table);
  DType unsigned_dtype = dtype_bytes(dtype) == 4   ? TT_U32
                         : dtype_bytes(dtype) == 2 ? TT_U16
                                                   : TT_U8;
  int rank = rank_of(b, indices);
  Value bits = ir_bitcast(b, table, unsigned_dtype);
  Value is_wanted =
      ir_eq(b, ir_unsqueeze(b, indices, rank), ir_iota(b, TT_I32, shape_of(b, table), 0));
  Value wanted = ir_select(b, is_wanted, bits, ir_like(b, bits, 0));
  return ir_bitcast(b, ir_reduce(b, PRIM_OR, wanted, DIMS(rank)), dtype);
}

/* As a gather clamps them. */
static Value clamped(Builder *b, Value indices, int64_t size) {
  if (dtype_bytes(dtype_of(b, indices)) < 4) indices = ir_convert(b, indices, TT_I32);
  Value above_zero = ir_max(b, indices, ir_like(b, indices, 0));
  return ir_convert(b, ir_min(b, above_zero, ir_like(b, indices, (double)(size - 1))), TT_I32);
}

Value look_up_on_tpu(Builder *b, Node gather) {
  Value table = gather.operands[0], indices = gather.operands[1];
  int64_t size = numel_of(b, table), count = node_numel(&gather);
  bool picks_elements = rank_of(b, table) == 1 && numel_of(b, indices) == count &&
                        node_number(&gather, GATHER_SLICE_SIZES) == 1 &&
                        node_list(&gather, INDEXING_INDEXED).count == 1;
  if (!picks_elements || !size || size > MAX_COMPARED || count < MIN_LOOK_UPS) return 0;
  bool has_plain_bits = gather.dtype != TT_BOOL && !dtype_is(gather.dtype, KIND_COMPLEX) &&
                        dtype_bytes(gather.dtype) <= 4;
  if (size > MAX_SELECTED && (!has_plain_bits || gather.rank == TT_MAX_RANK)) return 0;
  indices = clamped(b, ir_reshape(b, indices, node_shape(&gather)), size);
  return (size > MAX_SELECTED ? by_comparing : by_selects)(b, table, indices);
}
