/* Each round rotates row i of the upper half against row i of the lower half, for all i at once,
 * and then moves the rows on as in a round-robin tournament. After a sweep of n - 1 rounds every
 * two rows have met, and all are back in their places. An odd size is padded with a row of zeros,
 * which no rotation touches. */
#include "ops/lib/jacobi.h"

#include "ops/lib/ordering.h"
#include "ops/lib/reflectors.h"

/* Convergence is quadratic, and takes about ten. */
enum { MAX_SWEEPS = 60 };

/* Whether the matrix itself is to become diagonal, or its product with its adjoint. */
typedef enum Sides { TWO_SIDED, ONE_SIDED } Sides;

/* For each pair of rows, the Hermitian 2 x 2 matrix that a rotation is to make diagonal. */
typedef struct Pairs {
  Value first, second, coupling;
} Pairs;

/* With 1 - cosine in the cosine's place, small rotations do not round to ones that stretch. */
typedef struct Rotations {
  Value sine, versine;
} Rotations;

static Value half_of(Builder *b, Value x, int axis, int which) {
  int64_t half = size_of(b, x, axis) / 2;
  return ir_narrow(b, x, axis, which * half, half);
}

static Pairs pairs_of(Builder *b, Value x, Sides sides) {
  Value upper = half_of(b, x, ROW_AXIS, 0), lower = half_of(b, x, ROW_AXIS, 1);
  if (sides == ONE_SIDED)
    return (Pairs){row_sums(b, squared_modulus(b, upper)), row_sums(b, squared_modulus(b, lower)),
                   row_sums(b, ir_mul(b, upper, conjugate_of(b, lower)))};
  return (Pairs){diagonal_of(b, ir_real(b, upper)),
                 diagonal_of(b, ir_real(b, half_of(b, lower, COLUMN_AXIS, 1))),
                 diagonal_of(b, half_of(b, upper, COLUMN_AXIS, 1))};
}

/* Whether the coupling is more than this many roundings of the diagonal. */
static Value is_coupled(Builder *b, Pairs pairs, double roundings) {
  DType dtype = dtype_of(b, pairs.first);
  Value mean = ir_mul(b, ir_sqrt(b, ir_abs(b, pairs.first)), ir_sqrt(b, ir_abs(b, pairs.second)));
  Value bound = at_least(b, times(b, mean, roundings * dtype_epsilon(dtype)),
                         dtype_tiny(dtype) / dtype_epsilon(dtype));
  return ir_gt(b, ir_abs(b, pairs.coupling), bound);
}

/* The smaller of the two angles that will do. */
static Rotations rotations_for(Builder *b, Pairs pairs) {
  Value gap = ir_sub(b, pairs.second, pairs.first), twice = times(b, ir_abs(b, pairs.coupling), 2);
  Value radius = ir_abs(b, ir_complex(b, gap, twice));
  Value tangent = ir_div(b, twice, ir_add(b, gap, copy_sign(b, radius, gap)));
  tangent = keep_where(b, is_coupled(b, pairs, 0.5), tangent);
  Value secant = ir_sqrt(b, plus(b, square_of(b, tangent), 1)), sine = ir_div(b, tangent, secant);
  return (Rotations){scaled_by(b, phase_of(b, pairs.coupling), sine),
                     ir_div(b, ir_mul(b, sine, tangent), plus(b, secant, 1))};
}

/* The first row stays, and the others go round. */
static Value next_round(Builder *b, Value upper, Value lower) {
  int64_t half = row_count(b, upper);
  if (half < 2) return ir_concat(b, (Value[]){upper, lower}, 2, ROW_AXIS);
  Value parts[] = {ir_narrow(b, upper, ROW_AXIS, 0, 1), ir_narrow(b, lower, ROW_AXIS, 0, 1),
                   ir_narrow(b, upper, ROW_AXIS, 1, half - 2),
                   ir_narrow(b, lower, ROW_AXIS, 1, half - 1),
                   ir_narrow(b, upper, ROW_AXIS, half - 1, 1)};
  return ir_concat(b, parts, COUNT_OF(parts), ROW_AXIS);
}

static Value rotate_rows(Builder *b, Value x, Rotations by) {
  Value upper = half_of(b, x, ROW_AXIS, 0), lower = half_of(b, x, ROW_AXIS, 1);
  Value loss = ir_add(b, ir_mul(b, by.sine, lower), scaled_by(b, upper, by.versine));
  Value gain =
      ir_sub(b, ir_mul(b, conjugate_of(b, by.sine), upper), scaled_by(b, lower, by.versine));
  return next_round(b, ir_sub(b, upper, loss), ir_add(b, lower, gain));
}

/* What the loops carry. The product of the rotations is left out if no one wants it. */
enum { GOES_ON, MATRIX, PRODUCT };

static void sweep(Builder *b, Value *state, int count, Sides sides) {
  int64_t size = row_count(b, state[MATRIX]);
  state[GOES_ON] = ir_int(b, TT_BOOL, false);
  /* No rotation would remove what rounding has added that is not Hermitian. */
  if (sides == TWO_SIDED) state[MATRIX] = hermitian_from_lower(b, state[MATRIX]);
  Loop rounds = ir_for(b, size - 1, state, count);
  Pairs pairs = pairs_of(b, state[MATRIX], sides);
  Rotations rotations = rotations_for(b, pairs);
  Value is_far = any_of(b, is_coupled(b, pairs, 2 + sqrt((double)size)));
  state[GOES_ON] = ir_or(b, state[GOES_ON], is_far);
  for (int i = MATRIX; i < count; i++) state[i] = rotate_rows(b, state[i], rotations);
  if (sides == TWO_SIDED) state[MATRIX] = rotate_rows(b, adjoint_of(b, state[MATRIX]), rotations);
  ir_end_for(b, &rounds);
}

/* Gives Gx, or Gx adjoint(G), for a square x. G is unitary, and `out_product` may be NULL. */
static Value diagonalize(Builder *b, Value x, Sides sides, Value *out_product,
                         Value *out_has_failed) {
  int64_t size = row_count(b, x), even = size + size % 2;
  Value state[] = {ir_int(b, TT_BOOL, true), resized(b, x, even, even),
                   identity_stack(b, x, even, even)};
  int count = out_product ? PRODUCT + 1 : PRODUCT;
  *out_has_failed = ir_int(b, TT_BOOL, false);
  if (size > 1 && numel_of(b, x)) {
    Loop sweeps = ir_for_while(b, MAX_SWEEPS, state, count);
    sweep(b, state, count, sides);
    ir_end_for(b, &sweeps);
    *out_has_failed = state[GOES_ON];
  }
  if (out_product) *out_product = resized(b, state[PRODUCT], size, size);
  return resized(b, state[MATRIX], size, size);
}

Eigen jacobi_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  Value product = 0;
  x = diagonalize(b, x, TWO_SIDED, wants_vectors ? &product : NULL, out_has_failed);
  Located sorted = sort_located(b, diagonal_of(b, ir_real(b, x)), ROW_AXIS, false);
  return (Eigen){sorted.values,
                 wants_vectors ? adjoint_of(b, reorder_rows(b, product, sorted.positions)) : 0};
}

/* Scales orthogonal columns, longest first, to length one. Unlike a division, it also finds
 * directions for those that are zero. */
static Value orthonormalized(Builder *b, Value x) {
  Qr qr = factor_qr(b, x);
  Value phases = transpose_of(b, phase_of(b, diagonal_of(b, qr.packed)));
  return ir_mul(b, q_of(b, qr, column_count(b, x)), phases);
}

/* With a G that makes x's rows orthogonal, x = adjoint(G) * Gx. */
Svd jacobi_svd(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  Value product = 0;
  Value rotated = diagonalize(b, x, ONE_SIDED, wants_vectors ? &product : NULL, out_has_failed);
  Value lengths = transpose_of(b, column_norms(b, transpose_of(b, rotated)));
  Located sorted = sort_located(b, lengths, ROW_AXIS, true);
  if (!wants_vectors) return (Svd){.values = sorted.values};
  return (Svd){adjoint_of(b, reorder_rows(b, product, sorted.positions)), sorted.values,
               orthonormalized(b, adjoint_of(b, reorder_rows(b, rotated, sorted.positions)))};
}
