/* In each matrix here, a row belongs to a root and a column to a pole. */
#include "ops/lib/secular.h"

#include "ops/lib/bisection.h"

/* A column of numbers, each pole + rank * spacing + offset. The parts are never added up, so the
 * distance from a root to any pole has all of its digits, which keeps the vectors orthogonal. */
typedef struct Points {
  Value pole, rank, offset;
} Points;

typedef struct Equation {
  Points poles;
  Value squares;     /* of the weights, as a row */
  Value is_together; /* whether a root and a pole are of one problem */
  double spacing;
  bool is_squared; /* as for singular values */
} Equation;

static Value rounded(Builder *b, const Equation *equation, Points x) {
  return ir_add(b, ir_add(b, x.pole, times(b, x.rank, equation->spacing)), x.offset);
}

static Value difference(Builder *b, const Equation *equation, Points x, Points y) {
  Value moved = times(b, ir_sub(b, x.rank, y.rank), equation->spacing);
  return ir_sub(b, ir_add(b, ir_sub(b, x.pole, y.pole), moved), y.offset);
}

/* Each pole less each point, or the same of their squares. */
static Value distances(Builder *b, const Equation *equation, Points points) {
  Points poles = {transpose_of(b, equation->poles.pole), transpose_of(b, equation->poles.rank),
                  equation->poles.offset};
  Value plain = difference(b, equation, poles, points);
  if (!equation->is_squared) return plain;
  return ir_mul(b, plain, ir_add(b, rounded(b, equation, poles), rounded(b, equation, points)));
}

/* Between two poles, 1 + sum(weight^2 / distance) rises from -inf to inf. */
static Value is_past_root(Builder *b, const Equation *equation, Points points) {
  Value terms = ir_div(b, equation->squares, distances(b, equation, points));
  return is_above(b, row_sums(b, keep_where(b, equation->is_together, terms)), -1);
}

/* Each root is measured from the nearer of the poles around it. The last is within `reach`. */
static Points find_roots(Builder *b, const Equation *equation, Points next, Value is_last,
                         Value reach) {
  Points middle = equation->poles;
  middle.offset =
      ir_select(b, is_last, reach, times(b, difference(b, equation, next, middle), 0.5));
  Value is_low = ir_or(b, is_last, is_past_root(b, equation, middle));
  Points roots = {ir_select(b, is_low, middle.pole, next.pole),
                  ir_select(b, is_low, middle.rank, next.rank)};
  Bisection search;
  begin_bisection(b, &search, middle.offset);
  roots.offset = ir_select(b, is_low, search.trial, ir_neg(b, search.trial));
  end_bisection(b, &search, ir_eq(b, is_past_root(b, equation, roots), is_low));
  roots.offset = ir_select(b, is_low, search.bounds[1], ir_neg(b, search.bounds[1]));
  return roots;
}

/* The sizes of the weights for which the roots that were found are exact, as a row (Gu and
 * Eisenstat). Each root is paired with the pole beyond it, so that no factor but one exceeds 1. */
static Value implied_weights(Builder *b, const Equation *equation, Points roots, Points next,
                             Value is_last) {
  Points own = equation->poles;
  Value is_lower = ir_lt(b, own.rank, transpose_of(b, own.rank));
  Value divisors = ir_select(b, is_lower, distances(b, equation, own),
                             replace_where(b, is_last, 1, distances(b, equation, next)));
  Value factors = ir_abs(b, ir_div(b, distances(b, equation, roots), divisors));
  factors = replace_where(b, ir_not(b, equation->is_together), 1, factors);
  return ir_sqrt(b, ir_reduce_keepdim(b, PRIM_MUL, factors, DIMS(ROW_AXIS)));
}

static Value row_lengths(Builder *b, Value x) {
  Value largest = ir_reduce_keepdim(b, PRIM_MAX, ir_abs(b, x), DIMS(COLUMN_AXIS));
  return ir_mul(b, ir_sqrt(b, row_sums(b, square_of(b, ir_div(b, x, largest)))), largest);
}

/* Each pole's place in its problem's ascending order, as a float. */
static Value ranks_of(Builder *b, Secular secular, Value is_together) {
  Value own =
      secular.is_first ? replace_where(b, secular.is_first, -1, secular.poles) : secular.poles;
  Value other = transpose_of(b, own);
  Value is_earlier = ir_lt(b, column_numbers(b, other), row_numbers(b, own));
  Value is_before = ir_or(b, ir_lt(b, other, own), ir_and(b, ir_eq(b, other, own), is_earlier));
  return row_sums(b, ir_convert(b, ir_and(b, is_together, is_before), dtype_of(b, own)));
}

SecularSolution solve_secular(Builder *b, Secular secular) {
  double size = (double)row_count(b, secular.poles),
         epsilon = dtype_epsilon(dtype_of(b, secular.poles));
  bool is_squared = secular.is_first != 0;
  /* In z z', a change to z is multiplied by z's length, which is about 3 / sqrt(epsilon). */
  Value sizes =
      at_least(b, ir_abs(b, secular.weights), sqrt((is_squared ? 1 : epsilon / 8) / size));
  sizes = transpose_of(b, sizes);
  Value is_together = ir_eq(b, secular.problems, transpose_of(b, secular.problems));
  Value ranks = ranks_of(b, secular, is_together), zero = ir_like(b, ranks, 0);
  Equation equation = {
      {secular.poles, ranks, zero}, square_of(b, sizes), is_together, 1 / size, is_squared};

  Value is_next = ir_and(b, is_together, ir_eq(b, transpose_of(b, ranks), plus(b, ranks, 1)));
  Points next = {row_sums(b, keep_where(b, is_next, transpose_of(b, secular.poles))),
                 plus(b, ranks, 1), zero};
  Value members = row_sums(b, ir_convert(b, is_together, dtype_of(b, ranks)));
  Value is_last = ir_eq(b, next.rank, members);
  Value total = row_sums(b, keep_where(b, is_together, equation.squares)),
        length = ir_sqrt(b, total);
  Points roots = find_roots(b, &equation, next, is_last, times(b, is_squared ? length : total, 2));

  Value implied = implied_weights(b, &equation, roots, next, is_last);
  Value error = transpose_of(b, ir_abs(b, ir_sub(b, implied, sizes)));
  Value weights = copy_sign(b, implied, transpose_of(b, secular.weights));
  Value right = keep_where(b, is_together, ir_div(b, weights, distances(b, &equation, roots)));
  Value lengths = row_lengths(b, right);
  SecularSolution solution = {
      .values = ir_add(b, roots.pole, roots.offset),
      .right = ir_div(b, right, lengths),
      .is_solved = ir_and(b, ir_le(b, error, times(b, length, 16 * size * epsilon)),
                          ir_is_finite(b, lengths))};
  if (!is_squared) return solution;
  /* By the equation, z' times the right vector was -1 before that was normalized. */
  Value left = ir_mul(b, solution.right, transpose_of(b, rounded(b, &equation, equation.poles)));
  Value is_first = ir_and(b, is_together, transpose_of(b, secular.is_first));
  left = ir_select(b, is_first, ir_neg(b, reciprocal_of(b, lengths)), left);
  solution.left = ir_div(b, left, row_lengths(b, left));
  solution.values = at_least(b, solution.values, 0);
  return solution;
}
