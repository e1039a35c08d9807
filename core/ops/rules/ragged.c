/* Rows of different lengths, laid end to end and told apart by offsets: jagged nested tensors, and
 * the indices of compressed sparse rows. */
#include "ops/lib/indices.h"
#include "ops/lib/layers.h"

static void check_positions(Op *op, const Arg *positions, int64_t fewest) {
  REQUIRE(op, positions->shape.count == 1 && positions->shape.at[0] >= fewest,
          "%s: expected `%s` to be a vector of at least %" PRId64 " elements, but it has size %s",
          op->name, positions->name, fewest, dims_text(positions->shape).text);
  REQUIRE_KIND(op, positions->dtype, KIND_INTEGER);
}

static Value row_starts(Builder *b, Value offsets) {
  return ir_narrow(b, offsets, 0, 0, numel_of(b, offsets) - 1);
}

static Value row_ends(Builder *b, Value offsets) {
  return ir_narrow(b, offsets, 0, 1, numel_of(b, offsets) - 1);
}

/* ---- Jagged tensors ---- */

static void check_one_level(Op *op, const Arg *offsets) {
  DECLINE_UNLESS(op, offsets->count == 1, "there is more than one jagged dimension");
  check_positions(op, offsets->items, 1);
}

static void lower_jagged_to_padded(Op *op) {
  Builder *b = op->b;
  Arg *values = arg(op, "values"), *levels = arg(op, "offsets");
  Dims longest = ints_arg(op, "max_lengths");
  check_one_level(op, levels);
  REQUIRE(op, longest.count == 1 && longest.at[0] >= 0,
          "%s: expected one length that is not negative, got %s", op->name,
          dims_text(longest).text);
  REQUIRE(op, values->shape.count > 0, "%s: expected values dim > 0", op->name);
  int64_t length = values->shape.at[0], rows = levels->items->shape.at[0] - 1;
  Value offsets = load_as(op, levels->items, position_dtype(length + longest.at[0]));
  require_on_device(op, is_between(b, offsets, 0, length + 1), TT_RUNTIME_ERROR,
                    "an offset is outside the values");
  Value positions = ir_add(b, ir_unsqueeze(b, row_starts(b, offsets), 1),
                           ir_iota(b, dtype_of(b, offsets), DIMS(rows, longest.at[0]), 1));
  Value is_inside = ir_lt(b, positions, ir_unsqueeze(b, row_ends(b, offsets), 1));
  Value padding = load_as(op, arg(op, "padding_value"), values->dtype);
  Value padded = ir_pad_axis(b, load(op, values), padding, 0, 0, 1);
  result(op, ir_take(b, padded, 0,
                     ir_select(b, is_inside, positions, ir_like(b, positions, (double)length))));
}

static void lower_padded_to_jagged(Op *op) {
  Builder *b = op->b;
  Arg *dense = arg(op, "dense"), *levels = arg(op, "offsets");
  check_one_level(op, levels);
  REQUIRE(op, dense->shape.count > 1, "%s: expected dense dim > 1", op->name);
  int64_t rows = dense->shape.at[0], longest = dense->shape.at[1];
  require_shape(op, levels->items, DIMS(rows + 1));
  Value offsets = load_as(op, levels->items, position_dtype(rows * longest));
  Value total = ir_element(b, offsets, rows);
  int64_t length = is_given(arg(op, "total_L")) ? int_arg(op, "total_L", 0) : read_back(op, total);
  REQUIRE(op, length >= 0 && length <= rows * longest,
          "%s: %" PRId64 " values do not fit a dense tensor of size %s", op->name, length,
          dims_text(dense->shape).text);
  Value lengths = ir_sub(b, row_ends(b, offsets), row_starts(b, offsets));
  require_on_device(
      op, ir_and(b, is_between(b, lengths, 0, longest + 1), is_equal_to(b, total, (double)length)),
      TT_RUNTIME_ERROR, "the offsets must rise to total_L, by at most dense.size(1) at a time");
  Value row = ir_convert(b, marks_passed(b, row_ends(b, offsets), length), dtype_of(b, offsets));
  Value column =
      ir_sub(b, ir_iota(b, dtype_of(b, row), DIMS(length), 0), ir_take(b, offsets, 0, row));
  Dims flat = dims_replace(dims_remove(dense->shape, 0), 0, rows * longest);
  result(op, ir_take(b, ir_reshape(b, load(op, dense), flat), 0,
                     ir_add(b, times(b, row, (double)longest), column)));
}

/* ---- Compressed rows ---- */

static DType index_dtype_arg(Op *op) { return bool_arg(op, "out_int32", false) ? TT_I32 : TT_I64; }

static void lower_compress_rows(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  int64_t rows = int_arg(op, "size", 0);
  REQUIRE(op, self->shape.count <= 1,
          "Input is supposed to be a vector, but got %d dimensional tensor.", self->shape.count);
  REQUIRE(op, rows >= 0, "%s: size must not be negative", op->name);
  REQUIRE_KIND(op, self->dtype, KIND_INTEGER);
  Value ends = marks_passed(b, ir_flatten(b, load_as(op, self, position_dtype(rows))), rows);
  Value offsets = ir_pad_axis(b, ends, ir_like(b, ends, 0), 0, 1, 0);
  result(op, ir_convert(b, offsets, index_dtype_arg(op)));
}

static void lower_expand_rows(Op *op) {
  Builder *b = op->b;
  Arg *offsets = arg(op, "crow_indices"), *columns = arg(op, "col_indices");
  DECLINE_UNLESS(op, offsets->shape.count <= 1, "the matrices are batched");
  check_positions(op, offsets, 1);
  check_positions(op, columns, 0);
  int64_t count = columns->shape.at[0];
  DType dtype = index_dtype_arg(op);
  bool transposes = bool_arg(op, "transpose", false);
  Value ends = row_ends(b, load_as(op, offsets, position_dtype(count))), parts[2];
  parts[transposes] = ir_unsqueeze(b, ir_convert(b, marks_passed(b, ends, count), dtype), 0);
  parts[!transposes] = ir_unsqueeze(b, load_as(op, columns, dtype), 0);
  result(op, ir_concat(b, parts, 2, 0));
}

const Rule ragged_rules[] = {
    {"_jagged_to_padded_dense_forward", lower_jagged_to_padded},
    {"_padded_dense_to_jagged_forward", lower_padded_to_jagged},
    {"_convert_indices_from_coo_to_csr", lower_compress_rows},
    {"_convert_indices_from_csr_to_coo", lower_expand_rows},
    {0},
};
