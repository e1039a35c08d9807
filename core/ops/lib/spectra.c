/* A large matrix is reflected to a band. Bisection finds the band's values, and merging its
 * vectors, which are then reflected back. */
#include "ops/lib/spectra.h"

#include "ops/lib/bands.h"
#include "ops/lib/bisection.h"
#include "ops/lib/merging.h"

/* Up to this size rotations are about as fast, and compile in a third of the time. */
enum { LARGEST_FOR_JACOBI = 32 };

static bool suits_jacobi(const Builder *b, Value x) {
  return !numel_of(b, x) || column_count(b, x) <= LARGEST_FOR_JACOBI;
}

static Value reflected_back(Builder *b, Qr qr, Value vectors) {
  return multiply_by_q(b, qr, ir_convert(b, vectors, dtype_of(b, qr.packed)), false);
}

/* As on the CPU, a matrix that holds an infinity has NaN for its values, and that is no failure. */
static Value has_failed_on(Builder *b, Value x, Value values, BandVectors vectors) {
  Value is_wrong = is_nan(b, values);
  if (vectors.has_failed) is_wrong = ir_or(b, is_wrong, vectors.has_failed);
  Value is_finite = ir_reduce_keepdim(b, PRIM_AND, ir_is_finite(b, pivot_size(b, x)),
                                      DIMS(ROW_AXIS, COLUMN_AXIS));
  return any_of(b, ir_and(b, is_finite, is_wrong));
}

static Eigen eigen_by_band(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  Reduced reduced = reduce_to_tridiagonal(b, x);
  Value values = tridiagonal_values(b, reduced.band);
  BandVectors vectors = wants_vectors ? tridiagonal_vectors(b, reduced.band) : (BandVectors){0};
  *out_has_failed = has_failed_on(b, x, values, vectors);
  return (Eigen){values, wants_vectors ? reflected_back(b, reduced.right, vectors.right) : 0};
}

Eigen hermitian_eigen(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  Value scale = binary_scale(b, x, DIMS(ROW_AXIS, COLUMN_AXIS));
  Eigen eigen = (suits_jacobi(b, x) ? jacobi_eigen : eigen_by_band)(b, divided_by(b, x, scale),
                                                                    wants_vectors, out_has_failed);
  return (Eigen){ir_mul(b, eigen.values, scale), eigen.vectors};
}

static Value one_batch(Builder *b, Value first, Value second) {
  return ir_concat(b, (Value[]){first, second}, 2, BATCH_AXIS);
}

static Svd svd_by_band(Builder *b, Value x, bool wants_vectors, Value *out_has_failed) {
  Reduced reduced = reduce_to_bidiagonal(b, x);
  Svd svd = {.values = bidiagonal_values(b, reduced.band)};
  BandVectors vectors = wants_vectors ? bidiagonal_vectors(b, reduced.band) : (BandVectors){0};
  *out_has_failed = has_failed_on(b, x, svd.values, vectors);
  if (!wants_vectors) return svd;
  /* As one batch, the two sides are compiled once. */
  Qr sides = {one_batch(b, reduced.left.packed, reduced.right.packed),
              one_batch(b, reduced.left.scales, reduced.right.scales)};
  Value both = reflected_back(b, sides, one_batch(b, vectors.left, vectors.right));
  int64_t batch = size_of(b, x, BATCH_AXIS);
  svd.left = ir_narrow(b, both, BATCH_AXIS, 0, batch);
  svd.right = ir_narrow(b, both, BATCH_AXIS, batch, batch);
  return svd;
}

/* With x = QR, only the square R is left to do. Jacobi's sweeps also converge sooner on it. */
static Svd factor_tall(Builder *b, Value x, SvdVectors vectors, Value *out_has_failed) {
  int64_t rows = row_count(b, x), size = column_count(b, x);
  bool is_small = suits_jacobi(b, x), wants_vectors = vectors != SVD_NO_VECTORS;
  if (rows == size && !is_small) return svd_by_band(b, x, wants_vectors, out_has_failed);
  Qr qr = factor_qr(b, x);
  Svd svd =
      (is_small ? jacobi_svd : svd_by_band)(b, r_of(b, qr, size), wants_vectors, out_has_failed);
  if (!wants_vectors) return svd;
  int64_t columns = vectors == SVD_FULL ? rows : size;
  Value left = resized(b, svd.left, rows, columns);
  left = ir_select(b, is_below(b, column_numbers(b, left), (double)size), left,
                   identity_stack(b, x, rows, columns));
  svd.left = multiply_by_q(b, qr, left, false);
  return svd;
}

Svd factor_svd(Builder *b, Value x, SvdVectors vectors, Value *out_has_failed) {
  bool is_wide = row_count(b, x) < column_count(b, x);
  if (is_wide) x = adjoint_of(b, x);
  Value scale = binary_scale(b, x, DIMS(ROW_AXIS, COLUMN_AXIS));
  Svd svd = factor_tall(b, divided_by(b, x, scale), vectors, out_has_failed);
  svd.values = ir_mul(b, svd.values, scale);
  return is_wide ? (Svd){svd.right, svd.values, svd.left} : svd;
}
