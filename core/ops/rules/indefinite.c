/* Symmetric and Hermitian systems that need not be definite: Bunch and Kaufman's LDL, stored as
 * LAPACK stores it. D has blocks of one or two rows, and both rows of a double block have a
 * negative pivot. A swap does not reach the columns of L that were finished before it. */
#include "ops/lib/elimination.h"
#include "ops/lib/matrix_args.h"
#include "ops/lib/reducing.h"

/* (1 + sqrt(17)) / 8, which bounds the growth of the elements best. */
static const double PIVOT_THRESHOLD = 0.6403882032022076;

/* An element's mirror image across the diagonal. */
static Value mirrored(Op *op, Value x) {
  return bool_arg(op, "hermitian", false) ? conjugate_of(op->b, x) : x;
}

static Value mirror_of(Op *op, Value x) { return mirrored(op, transpose_of(op->b, x)); }

static Value whole_from_lower(Op *op, Value x) {
  Builder *b = op->b;
  if (bool_arg(op, "hermitian", false)) return hermitian_from_lower(b, x);
  return ir_select(b, ir_ge(b, row_numbers(b, x), column_numbers(b, x)), x, transpose_of(b, x));
}

/* The first unknown of a 2 x 2 system with the rows (own, across) and (back, other), and this right
 * side. Dividing by the elements off the diagonal, which are the large ones, avoids overflow. */
typedef struct Block {
  Value own, across, back, other;
} Block;

static Value solve_block(Builder *b, Block block, Value own_side, Value other_side) {
  Value own = ir_div(b, block.own, block.across), other = ir_div(b, block.other, block.back);
  Value numerator = ir_sub(b, ir_mul(b, other, ir_div(b, own_side, block.across)),
                           ir_div(b, other_side, block.back));
  return ir_div(b, numerator, plus(b, ir_mul(b, own, other), -1));
}

/* ---- Factoring ---- */

typedef struct Pivot {
  Value row, is_double;
} Pivot;

static Pivot choose_pivot(Builder *b, Value x, Value j) {
  Value rows = row_numbers(b, x), sizes = pivot_size(b, column_at(b, x, j));
  Value own = row_at(b, sizes, j);
  Located rival = reduce_extreme(b, PRIM_MAX, keep_where(b, ir_gt(b, rows, j), sizes), ROW_AXIS);
  Value row = ir_unsqueeze(b, rival.positions, ROW_AXIS);
  Value largest = ir_unsqueeze(b, rival.values, ROW_AXIS);
  Value rival_sizes = pivot_size(b, column_picked(b, x, row));
  Value is_other = ir_and(b, ir_ge(b, rows, j), ir_ne(b, rows, row));
  Value rival_largest =
      ir_reduce_keepdim(b, PRIM_MAX, keep_where(b, is_other, rival_sizes), DIMS(ROW_AXIS));
  Value bound = times(b, largest, PIVOT_THRESHOLD);
  Value moves = ir_and(b, ir_lt(b, own, bound),
                       ir_lt(b, own, ir_mul(b, bound, ir_div(b, largest, rival_largest))));
  Value is_rival_small =
      ir_lt(b, row_picked(b, rival_sizes, row), times(b, rival_largest, PIVOT_THRESHOLD));
  return (Pivot){ir_select(b, moves, row, j), ir_and(b, moves, is_rival_small)};
}

/* Eliminates below the block at j. Only the lower triangle of the result has a meaning. */
static Value eliminate_block(Op *op, Value x, Value j, Value is_double) {
  Builder *b = op->b;
  Value next = plus(b, j, 1), last = ir_select(b, is_double, next, j);
  Value columns = column_numbers(b, x), left = column_at(b, x, j), right = column_at(b, x, next);
  Block block = {row_at(b, left, j), row_at(b, left, next), row_at(b, right, j),
                 row_at(b, right, next)};
  Block reversed = {block.other, block.back, block.across, block.own};
  Value single = ir_div(b, left, nonzero_or_one(b, block.own));
  Value first = ir_select(b, is_double, solve_block(b, block, left, right), single);
  Value second = keep_where(b, is_double, solve_block(b, reversed, right, left));
  Value update =
      ir_add(b, ir_mul(b, first, mirror_of(op, left)), ir_mul(b, second, mirror_of(op, right)));
  Value below = ir_select(b, ir_gt(b, columns, last), ir_sub(b, x, update),
                          ir_select(b, ir_eq(b, columns, j), first, second));
  return ir_select(b, ir_gt(b, row_numbers(b, x), last), below, x);
}

enum { FACTORS, PIVOTS, STATE_COUNT };

/* A matrix rests in the step for the second row of a double block, which has its pivot already. */
static void factor_step(Op *op, Value *state, Value j) {
  Builder *b = op->b;
  Value x = whole_from_lower(op, state[FACTORS]), rows = row_numbers(b, x);
  Value is_due = is_equal_to(b, row_at(b, state[PIVOTS], j), 0);
  Pivot pivot = choose_pivot(b, x, j);
  Value last = ir_select(b, pivot.is_double, plus(b, j, 1), j);
  x = swap_rows(b, transpose_of(b, swap_rows(b, transpose_of(b, x), last, pivot.row)), last,
                pivot.row);
  Value is_open = ir_and(b, is_due, ir_ge(b, column_numbers(b, x), j));
  state[FACTORS] =
      ir_select(b, is_open, eliminate_block(op, x, j, pivot.is_double), state[FACTORS]);
  Value number = plus(b, pivot.row, 1);
  Value is_in_block = ir_and(b, is_due, ir_and(b, ir_ge(b, rows, j), ir_le(b, rows, last)));
  state[PIVOTS] = ir_select(
      b, is_in_block, ir_select(b, pivot.is_double, ir_neg(b, number), number), state[PIVOTS]);
}

static void lower_ldl_factor(Op *op) {
  Builder *b = op->b;
  Arg *self = arg(op, "self");
  check_square(op, self);
  ignore_args(op, "hermitian");
  Dims batch = batch_of(self);
  Value x = load_stack(op, self, batch);
  Value state[STATE_COUNT] = {x, zero_stack(b, x, TT_I32, row_count(b, x), 1)};
  if (numel_of(b, x)) {
    Loop loop = ir_for(b, row_count(b, x), state, STATE_COUNT);
    factor_step(op, state, loop.step);
    ir_end_for(b, &loop);
  }
  Value is_regular = is_above(b, pivot_size(b, diagonal_of(b, state[FACTORS])), 0);
  Value info = first_marked(b, ir_and(b, is_above(b, state[PIVOTS], 0), ir_not(b, is_regular)));
  check_errors_if_asked(op, info);
  result_column_major(op, triangle_of(b, PRIM_GE, state[FACTORS]), batch);
  result_vectors(op, state[PIVOTS], batch);
  result_numbers(op, info, batch);
}

/* ---- Solving ---- */

/* For each row: whether it opens or closes a double block, and the row it was swapped with. */
typedef struct Blocks {
  Value opens, closes, swaps;
} Blocks;

static Blocks blocks_of(Builder *b, Value pivots) {
  Value is_double = is_below(b, pivots, 0), count = running_count(b, is_double, ROW_AXIS);
  Value opens = ir_and(b, is_double, is_equal_to(b, ir_and(b, count, ir_like(b, count, 1)), 1));
  return (Blocks){opens, ir_xor(b, is_double, opens),
                  ir_select(b, opens, row_numbers(b, pivots), plus(b, ir_abs(b, pivots), -1))};
}

/* L below its diagonal, with every swap applied to all of it. */
static Value multipliers_of(Builder *b, Value factors, Blocks blocks) {
  Value starts = ir_sub(b, row_numbers(b, factors), ir_convert(b, blocks.closes, TT_I32));
  Value is_multiplier = ir_lt(b, column_numbers(b, factors), starts);
  Value lower = keep_where(b, is_multiplier, factors);
  Loop loop = ir_for(b, row_count(b, factors), &lower, 1);
  Value swapped = swap_rows(b, lower, loop.step, row_at(b, blocks.swaps, loop.step));
  lower = ir_select(b, row_at(b, is_multiplier, loop.step), swapped, lower);
  ir_end_for(b, &loop);
  return lower;
}

static Value partners_of(Builder *b, Value x, Blocks blocks) {
  return ir_select(b, blocks.opens, shifted_down(b, x, -1), shifted_down(b, x, 1));
}

static Value solve_block_diagonal(Op *op, Value factors, Blocks blocks, Value x) {
  Builder *b = op->b;
  Value diagonal = diagonal_of(b, factors), below = diagonal_of(b, shifted_down(b, factors, -1));
  Value across = ir_select(b, blocks.opens, mirrored(op, below), shifted_down(b, below, 1));
  Block block = {diagonal, across, mirrored(op, across), partners_of(b, diagonal, blocks)};
  return ir_select(b, ir_or(b, blocks.opens, blocks.closes),
                   solve_block(b, block, x, partners_of(b, x, blocks)), ir_div(b, x, diagonal));
}

static Value solve_ldl(Op *op, Value factors, Value pivots, Value x) {
  Builder *b = op->b;
  int64_t size = row_count(b, factors);
  Value number = ir_abs(b, pivots);
  require_on_device(op, ir_and(b, is_above(b, number, 0), is_at_most(b, number, (double)size)),
                    TT_RUNTIME_ERROR, "the size of each pivot must be between 1 and LD.size(-2)");
  Blocks blocks = blocks_of(b, ir_convert(b, pivots, TT_I32));
  Value lower = multipliers_of(b, factors, blocks);
  x = reorder_rows(b, x, pivoted_order(b, blocks.swaps, size, false));
  x = solve_block_diagonal(op, factors, blocks, solve_unit_triangular(b, lower, x, true));
  x = solve_unit_triangular(b, mirror_of(op, lower), x, false);
  return reorder_rows(b, x, pivoted_order(b, blocks.swaps, size, true));
}

static void lower_ldl_solve(Op *op) {
  Arg *factors = arg(op, "LD"), *pivots = arg(op, "pivots"), *right_side = arg(op, "B");
  check_system(op, factors, right_side, true);
  REQUIRE(op, dtype_is(pivots->dtype, KIND_INTEGER),
          "torch.linalg.ldl_solve: Expected pivots to be integers. Got %s",
          dtype_name(pivots->dtype));
  check_pivots(op, factors, pivots);
  ignore_args(op, "hermitian");
  Dims batch = common_batch(op, factors, right_side);
  Value x = load_stack(op, right_side, batch);
  if (numel_of(op->b, x))
    x = solve_ldl(op, load_stack(op, factors, batch), load_columns(op, pivots, batch), x);
  result_column_major(op, x, batch);
}

const Rule indefinite_rules[] = {
    {"linalg_ldl_factor_ex", lower_ldl_factor, .data = "torch.linalg.ldl_factor"},
    {"linalg_ldl_solve", lower_ldl_solve, .data = "torch.linalg.ldl_solve"},
    {0},
};
