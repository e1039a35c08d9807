/* Each step must read all of the matrix, to multiply it by the new vector. But it need not write
 * it: a panel's changes are kept as a product of two thin matrices, and made at its end. */
#include "ops/lib/bands.h"

#include "ops/lib/panels.h"

/* Stands for matrix - transpose(left) * right. A step adds two rows to each of these. */
typedef struct Deferred {
  Value matrix, left, right;
} Deferred;

static Value current_row(Builder *b, Deferred x, Value j) {
  return ir_sub(b, row_at(b, x.matrix, j),
                ir_matmul_exact(b, transpose_of(b, column_at(b, x.left, j)), x.right));
}

/* This and the next give a column as a row. */
static Value current_column(Builder *b, Deferred x, Value j) {
  return ir_sub(b, transpose_of(b, column_at(b, x.matrix, j)),
                ir_matmul_exact(b, transpose_of(b, column_at(b, x.right, j)), x.left));
}

static Value current_times_column(Builder *b, Deferred x, Value column) {
  return ir_sub(b, transpose_of(b, ir_matmul_exact(b, x.matrix, column)),
                ir_matmul_exact(b, transpose_of(b, ir_matmul_exact(b, x.right, column)), x.left));
}

static Value row_times_current(Builder *b, Value row, Deferred x) {
  return ir_sub(b, ir_matmul_exact(b, row, x.matrix),
                ir_matmul_exact(
                    b, transpose_of(b, ir_matmul_exact(b, x.left, transpose_of(b, row))), x.right));
}

static void defer(Builder *b, Deferred *x, Value slot, Value left, Value right) {
  x->left = with_rows(b, x->left, slot, left);
  x->right = with_rows(b, x->right, slot, right);
}

static Value beyond(Builder *b, Value row, Value j) {
  return keep_where(b, ir_gt(b, column_numbers(b, row), j), row);
}

/* The numbers that a step leaves, as a row. */
enum { DIAGONAL, BESIDE, RIGHT_SCALE, LEFT_SCALE, NUMBER_COUNT };

/* Reduces row and column j. It leaves the left reflector's vector in x->left at `slot`, and the
 * conjugate of the right one's in x->right after that. */
typedef void Step(Builder *b, Deferred *x, Value j, Value slot, Value *out_numbers);

static void tridiagonal_step(Builder *b, Deferred *x, Value j, Value slot, Value *out_numbers) {
  Value row = current_row(b, *x, j);
  Reflector by =
      reflector_for(b, adjoint_of(b, beyond(b, row, j)), plus(b, j, 1), &out_numbers[BESIDE]);
  out_numbers[DIAGONAL] = column_at(b, row, j);
  out_numbers[LEFT_SCALE] = out_numbers[RIGHT_SCALE] = by.scale;
  Value vector = transpose_of(b, by.vector);
  Value image = beyond(b, ir_mul(b, by.scale, current_times_column(b, *x, by.vector)), j);
  /* Each side takes half of what both reflections would remove. */
  Value shared = ir_mul(b, by.scale, row_sums(b, ir_mul(b, conjugate_of(b, image), vector)));
  image = ir_sub(b, image, scaled_by(b, vector, times(b, ir_real(b, shared), 0.5)));
  defer(b, x, slot, ir_concat(b, (Value[]){vector, image}, 2, ROW_AXIS),
        conjugate_of(b, ir_concat(b, (Value[]){image, vector}, 2, ROW_AXIS)));
}

static void bidiagonal_step(Builder *b, Deferred *x, Value j, Value slot, Value *out_numbers) {
  Reflector left =
      reflector_for(b, transpose_of(b, current_column(b, *x, j)), j, &out_numbers[DIAGONAL]);
  Value shares =
      ir_mul(b, conjugate_of(b, left.scale), row_times_current(b, adjoint_of(b, left.vector), *x));
  defer(b, x, slot, transpose_of(b, left.vector), beyond(b, shares, j));
  Reflector right = reflector_for(b, adjoint_of(b, beyond(b, current_row(b, *x, j), j)),
                                  plus(b, j, 1), &out_numbers[BESIDE]);
  shares = ir_mul(b, right.scale, current_times_column(b, *x, right.vector));
  defer(b, x, plus(b, slot, 1), beyond(b, shares, j), adjoint_of(b, right.vector));
  out_numbers[LEFT_SCALE] = left.scale;
  out_numbers[RIGHT_SCALE] = right.scale;
}

static Value every_other_row(Builder *b, Value x, int first) {
  return ir_slice(b, x, DIMS(0, first, 0), shape_of(b, x), DIMS(1, 2, 1));
}

/* What the loop over panels carries. The vectors are in rows. */
enum { MATRIX, NUMBERS, RIGHT_VECTORS, LEFT_VECTORS, CARRIED_COUNT };

static void reduce_panel(Builder *b, Step *step, Value *carried, int count, Value start,
                         int64_t width) {
  Value matrix = carried[MATRIX], numbers[NUMBER_COUNT];
  Value zeros = zero_stack(b, matrix, dtype_of(b, matrix), 2 * width, column_count(b, matrix));
  Value state[] = {zeros, zeros, carried[NUMBERS]};
  Loop loop = ir_for(b, width, state, COUNT_OF(state));
  Deferred x = {matrix, state[0], state[1]};
  Value j = ir_add(b, start, loop.step);
  step(b, &x, j, times(b, loop.step, 2), numbers);
  state[0] = x.left;
  state[1] = x.right;
  state[2] = with_rows(b, state[2], j, ir_concat(b, numbers, NUMBER_COUNT, COLUMN_AXIS));
  ir_end_for(b, &loop);
  carried[MATRIX] = ir_sub(b, matrix, ir_matmul_exact(b, transpose_of(b, state[0]), state[1]));
  carried[NUMBERS] = state[2];
  carried[RIGHT_VECTORS] =
      with_rows(b, carried[RIGHT_VECTORS], start, conjugate_of(b, every_other_row(b, state[1], 1)));
  if (count > LEFT_VECTORS)
    carried[LEFT_VECTORS] =
        with_rows(b, carried[LEFT_VECTORS], start, every_other_row(b, state[0], 0));
}

static Value number_of(Builder *b, Value numbers, int which) {
  return ir_narrow(b, numbers, COLUMN_AXIS, which, 1);
}

static Reduced reduce(Builder *b, Value x, Step *step, bool has_two_sides) {
  int64_t size = row_count(b, x);
  Stages stages = plan_stages(size, numel_of(b, x));
  DType dtype = dtype_of(b, x);
  int count = has_two_sides ? CARRIED_COUNT : LEFT_VECTORS;
  Value whole[CARRIED_COUNT];
  x = padded_for(b, x, stages);
  for (int i = NUMBERS; i < count; i++)
    whole[i] = zero_stack(b, x, dtype, 0, i == NUMBERS ? NUMBER_COUNT : stages.padded);
  for (int stage = 0; stage < stages.count; stage++) {
    int64_t done = stage_start(stages, stage), steps = stage_start(stages, stage + 1) - done;
    Value zeros = zero_stack(b, x, dtype, steps, stages.padded - done);
    Value carried[] = {x, zero_stack(b, x, dtype, steps, NUMBER_COUNT), zeros, zeros};
    Loop loop = ir_for(b, stage_panels(stages, stage), carried, count);
    reduce_panel(b, step, carried, count, times(b, loop.step, (double)stages.width), stages.width);
    ir_end_for(b, &loop);
    x = corner_of(b, carried[MATRIX], steps, steps);
    for (int i = NUMBERS; i < count; i++)
      whole[i] =
          with_corner(b, resized(b, whole[i], done + steps, column_count(b, whole[i])), carried[i]);
  }
  Value numbers = resized(b, whole[NUMBERS], size, NUMBER_COUNT);
  /* A right reflector begins one place beyond the diagonal, so it is stored as the next one. */
  Qr right = {transpose_of(b, shifted_down(b, resized(b, whole[RIGHT_VECTORS], size, size), 1)),
              shifted_down(b, number_of(b, numbers, RIGHT_SCALE), 1)},
     left = right;
  if (has_two_sides)
    left = (Qr){transpose_of(b, resized(b, whole[LEFT_VECTORS], size, size)),
                number_of(b, numbers, LEFT_SCALE)};
  Band band = {ir_real(b, number_of(b, numbers, DIAGONAL)),
               ir_real(b, number_of(b, numbers, BESIDE))};
  return (Reduced){left, band, right};
}

Reduced reduce_to_tridiagonal(Builder *b, Value x) { return reduce(b, x, tridiagonal_step, false); }
Reduced reduce_to_bidiagonal(Builder *b, Value x) { return reduce(b, x, bidiagonal_step, true); }

Band normalized_band(Builder *b, Band band, Value *out_scale) {
  Value larger = ir_max(b, ir_abs(b, band.diagonal), ir_abs(b, band.beside));
  *out_scale = binary_scale(b, larger, DIMS(ROW_AXIS));
  return (Band){ir_div(b, band.diagonal, *out_scale), ir_div(b, band.beside, *out_scale)};
}
