/* Emitters of contractions, transforms and solves. */
#include "ir/emit/emit.h"

/* A TPU multiplies in bfloat16 unless it is told otherwise, which loses nothing only for operands
 * that are no wider. */
static Dims precision_for(const Builder *b, DType dtype, bool follows_setting) {
  if (follows_setting && dtype_real(dtype) == TT_F32) return DIMS(b->precision, true);
  bool fits_one_pass = dtype == TT_BF16 || dtype_bytes(dtype) == 1;
  return DIMS(fits_one_pass ? TT_PRECISION_MEDIUM : TT_PRECISION_HIGHEST, false);
}

static Value emit_dot(Builder *b, Value left, Value right, const DotAxes *axes, DType dtype,
                      bool follows_setting) {
  return emit(
      b, (NodeSpec){PRIM_DOT, OPERANDS(left, right),
                    LISTS(precision_for(b, dtype_of(b, left), follows_setting), axes->left_batch,
                          axes->right_batch, axes->left_contracted, axes->right_contracted),
                    dtype});
}

void ir_kernel(Builder *b, Tuned name, Dims options, const Value *inputs, int input_count,
               Value *results, int result_count) {
  const Value *operands = join_values(b, inputs, input_count, results, result_count);
  NodeSpec spec = {PRIM_KERNEL, operands, input_count + result_count,
                   LISTS(precision_for(b, dtype_of(b, inputs[0]), true), DIMS(name), options,
                         DIMS(result_count), DIMS(false))};
  emit_results(b, spec, result_count, results);
}

Value ir_dot(Builder *b, Value left, Value right, const DotAxes *axes, DType dtype) {
  return emit_dot(b, left, right, axes, dtype, true);
}

static Value emit_matmul(Builder *b, Value left, Value right, bool follows_setting) {
  int rank = rank_of(b, left);
  DotAxes axes = {dims_range(0, rank - 2), dims_range(0, rank_of(b, right) - 2), DIMS(rank - 1),
                  DIMS(rank - 2)};
  return emit_dot(b, left, right, &axes, dtype_of(b, left), follows_setting);
}

Value ir_matmul(Builder *b, Value left, Value right) { return emit_matmul(b, left, right, true); }

Value ir_matmul_exact(Builder *b, Value left, Value right) {
  return emit_matmul(b, left, right, false);
}

static Dims or_identity(Dims layout, int rank) {
  return layout.count ? layout : dims_range(0, rank);
}

Value ir_convolution(Builder *b, Value input, Value kernel, const Convolution *convolution,
                     DType dtype) {
  int rank = rank_of(b, input), spatial = rank - 2;
  Dims lists[CONVOLUTION_LIST_COUNT] = {
      [PRECISION_LIST] = precision_for(b, dtype_of(b, input), true),
      [WINDOW_STRIDES] = or_filled(convolution->strides, spatial, 1),
      [WINDOW_LOW] = or_filled(convolution->pad_low, spatial, 0),
      [WINDOW_HIGH] = or_filled(convolution->pad_high, spatial, 0),
      [WINDOW_BASE_DILATION] = or_filled(convolution->input_dilation, spatial, 1),
      [WINDOW_DILATION] = or_filled(convolution->kernel_dilation, spatial, 1),
      [CONVOLUTION_FEATURE_GROUPS] =
          DIMS(convolution->feature_groups ? convolution->feature_groups : 1),
      [CONVOLUTION_BATCH_GROUPS] = DIMS(convolution->batch_groups ? convolution->batch_groups : 1),
      [CONVOLUTION_INPUT_LAYOUT] = or_identity(convolution->input_layout, rank),
      [CONVOLUTION_KERNEL_LAYOUT] = or_identity(convolution->kernel_layout, rank),
      [CONVOLUTION_OUTPUT_LAYOUT] = or_identity(convolution->output_layout, rank),
  };
  return emit(b,
              (NodeSpec){PRIM_CONVOLUTION, OPERANDS(input, kernel), lists, COUNT_OF(lists), dtype});
}

Value ir_fft(Builder *b, FftKind kind, Value x, Dims lengths) {
  return emit(b, (NodeSpec){PRIM_FFT, OPERANDS(x), LISTS(DIMS(kind), lengths)});
}

Value ir_triangular_solve(Builder *b, Value matrix, Value right_side, Triangular form) {
  return emit(
      b, (NodeSpec){PRIM_TRIANGULAR_SOLVE, OPERANDS(matrix, right_side),
                    LISTS(DIMS(form.is_left), DIMS(form.is_lower), DIMS(form.has_unit_diagonal))});
}
