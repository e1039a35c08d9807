/* Sampling an image at points that a grid gives. With P points to an image and T neighbours along
 * each of its axes, the neighbours are [N, T..., P], and one gather fetches all their channels.
 * The points go in chunks. */
#include "ops/lib/chunks.h"
#include "ops/lib/layers.h"
#include "ops/lib/pixels.h"

enum { BILINEAR, NEAREST, BICUBIC };
enum { PAD_ZEROS, PAD_BORDER, PAD_REFLECTION };

/* A function of one grid coordinate, and its derivative by that coordinate. */
typedef struct Dual {
  Value value, slope;
} Dual;

typedef struct Sampler {
  Arg *input, *grid;
  int count; /* of spatial axes */
  int64_t interpolation, padding;
  bool aligns_corners;
  Dims output_shape;
  Value rows;   /* the image, as [N, pixels, C] */
  Value points; /* the grid, as [N, P, spatial axes] */

  /* Of one chunk of points. */
  Dual weights[3];
  Value places, is_inside; /* in the flattened image */
} Sampler;

static Dual to_pixels(Builder *b, const Sampler *sampler, Value x, double size) {
  double scale = (sampler->aligns_corners ? size - 1 : size) / 2;
  Value pixels = times(b, plus(b, x, 1), scale);
  return (Dual){sampler->aligns_corners ? pixels : plus(b, pixels, -0.5), ir_like(b, x, scale)};
}

static Dual reflect(Builder *b, Dual x, double low, double span) {
  Value offset = plus(b, x.value, -low), period = ir_like(b, offset, 2 * span);
  Value phase = ir_rem(b, ir_abs(b, offset), period);
  Value is_returning = is_at_least(b, phase, span);
  Value is_flipped = ir_xor(b, is_returning, is_below(b, offset, 0));
  return (Dual){plus(b, ir_select(b, is_returning, ir_sub(b, period, phase), phase), low),
                ir_select(b, is_flipped, ir_neg(b, x.slope), x.slope)};
}

static Dual apply_padding(Builder *b, const Sampler *sampler, Dual x, double size) {
  if (sampler->padding == PAD_ZEROS) return x;
  if (sampler->padding == PAD_REFLECTION && size > 1)
    x = sampler->aligns_corners ? reflect(b, x, 0, size - 1) : reflect(b, x, -0.5, size);
  Value is_positive = is_above(b, x.value, 0);
  return (Dual){at_most(b, keep_where(b, is_positive, x.value), size - 1),
                keep_where(b, ir_and(b, is_positive, is_below(b, x.value, size - 1)), x.slope)};
}

/* Keys's cubic kernel with a = -0.75, at a distance of up to two. */
static Dual cubic_weights(Builder *b, Value distance) {
  Value is_near = is_at_most(b, distance, 1);
  return (Dual){ir_select(b, is_near, polynomial(b, distance, (double[]){1, 0, -2.25, 1.25}, 4),
                          polynomial(b, distance, (double[]){3, -6, 3.75, -0.75}, 4)),
                ir_select(b, is_near, polynomial(b, distance, (double[]){0, -4.5, 3.75}, 3),
                          polynomial(b, distance, (double[]){-6, 7.5, -2.25}, 3))};
}

/* The neighbours' coordinates along spatial axis i; also sets their weights. */
static Value find_neighbours(Builder *b, Sampler *sampler, Value coordinate, int i) {
  double size = (double)sampler->input->shape.at[2 + i];
  bool is_cubic = sampler->interpolation == BICUBIC;
  Dual x = to_pixels(b, sampler, coordinate, size);
  if (!is_cubic) x = apply_padding(b, sampler, x, size);
  if (sampler->interpolation == NEAREST) {
    sampler->weights[i] = (Dual){ir_like(b, coordinate, 1), ir_like(b, coordinate, 0)};
    return ir_round(b, x.value);
  }
  Value steps = ir_convert(b, positions_along(b, is_cubic ? 4 : 2, 1 + i, sampler->count + 2),
                           dtype_of(b, coordinate));
  if (is_cubic) steps = plus(b, steps, -1);
  Value before = ir_floor(b, x.value);
  Value distance = ir_abs(b, ir_sub(b, ir_sub(b, x.value, before), steps));
  Dual weights = is_cubic ? cubic_weights(b, distance)
                          : (Dual){one_minus(b, distance), ir_like(b, distance, -1)};
  weights.slope =
      ir_mul(b, weights.slope, ir_select(b, is_above(b, steps, 0), ir_neg(b, x.slope), x.slope));
  sampler->weights[i] = weights;
  Dual neighbours = {ir_add(b, before, steps), x.slope};
  return is_cubic ? apply_padding(b, sampler, neighbours, size).value : neighbours.value;
}

static void check_sampler(Op *op, const Sampler *sampler) {
  Dims input = sampler->input->shape, grid = sampler->grid->shape;
  int rank = sampler->count + 2;
  REQUIRE(op, !input.count || !grid.count || input.at[0] == grid.at[0],
          "grid_sampler(): expected grid and input to have same batch size, but got input with "
          "sizes %s and grid with sizes %s",
          dims_text(input).text, dims_text(grid).text);
  REQUIRE(op, input.count == rank && grid.count == rank && grid.at[rank - 1] == sampler->count,
          "grid_sampler(): expected %dD input and grid, and grid to have size %d in last "
          "dimension, but got input with sizes %s and grid with sizes %s",
          rank, sampler->count, dims_text(input).text, dims_text(grid).text);
  int64_t pixels = dims_product(dims_slice(input, 2, rank));
  REQUIRE(
      op, pixels > 0,
      "grid_sampler(): expected input to have non-empty spatial dimensions, but input has sizes %s",
      dims_text(input).text);
  REQUIRE(
      op,
      sampler->interpolation >= BILINEAR &&
          sampler->interpolation <= (sampler->count == 2 ? BICUBIC : NEAREST),
      "grid_sampler(): unknown interpolation mode; bicubic interpolation only supports 4D input");
  require_dtype(op, sampler->grid, sampler->input->dtype);
  REQUIRE_KIND(op, sampler->input->dtype, KIND_FLOAT);
  DECLINE_UNLESS(op, pixels < INT32_MAX, "an image is too large");
}

/* From [N, C, ...] to [N, the rest flattened, C], and back. */
static Value to_rows(Builder *b, Value x) {
  Dims shape = shape_of(b, x);
  Dims rows = DIMS(shape.at[0], dims_product(dims_slice(shape, 2, shape.count)), shape.at[1]);
  return ir_reshape(b, ir_move_axis(b, x, 1, shape.count - 1), rows);
}

static Value from_rows(Builder *b, Value rows, Dims shape) {
  Value moved = ir_reshape(b, rows, dims_append(dims_remove(shape, 1), shape.at[1]));
  return ir_move_axis(b, moved, shape.count - 1, 1);
}

static void read_sampler(Op *op, Sampler *sampler) {
  Builder *b = op->b;
  int count = op->rule->variant;
  *sampler = (Sampler){arg(op, "input"),
                       arg(op, "grid"),
                       count,
                       int_arg(op, "interpolation_mode", BILINEAR),
                       int_arg(op, "padding_mode", PAD_ZEROS),
                       bool_arg(op, "align_corners", false)};
  check_sampler(op, sampler);
  Dims shape = sampler->input->shape, points = dims_slice(sampler->grid->shape, 1, count + 1);
  sampler->output_shape = dims_concat(dims_slice(shape, 0, 2), points);
  if (builder_failed(b)) return;
  sampler->rows = to_rows(b, load(op, sampler->input));
  sampler->points =
      ir_reshape(b, load_wide(op, sampler->grid), DIMS(shape.at[0], dims_product(points), count));
}

/* Begins the loop over chunks of points, and finds each chunk's neighbours. */
static Chunks begin_points(Builder *b, Sampler *sampler, Value *totals, int total_count) {
  int count = sampler->count;
  Dims shape = sampler->input->shape;
  int64_t reach = sampler->interpolation == BICUBIC ? 4 : sampler->interpolation == NEAREST ? 1 : 2;
  int64_t width = dims_product(dims_concat(dims_slice(shape, 0, 2), dims_filled(count, reach)));
  Chunks chunks = chunks_begin(b, size_of(b, sampler->points, 1), width, totals, total_count);
  Value points = chunk_take(&chunks, sampler->points, 1);
  Dims spread = dims_append(dims_insert(dims_filled(count, 1), 0, shape.at[0]), chunks.size);
  for (int i = 0; i < count; i++) {
    Value coordinate = ir_reshape(b, ir_narrow(b, points, 2, count - 1 - i, 1), spread);
    Value neighbours = find_neighbours(b, sampler, coordinate, i);
    Value is_inside = is_between(b, neighbours, 0, shape.at[2 + i]);
    Value places = ir_convert(b, keep_where(b, is_inside, neighbours), TT_I32);
    sampler->is_inside = i ? ir_and(b, sampler->is_inside, is_inside) : is_inside;
    sampler->places =
        i ? ir_add(b, times(b, sampler->places, (double)shape.at[2 + i]), places) : places;
  }
  return chunks;
}

/* The product of the axes' weights, differentiated along `derived` unless that is -1. */
static Value joint_weights(Builder *b, const Sampler *sampler, int derived) {
  Value product = 0;
  for (int i = 0; i < sampler->count; i++) {
    Value factor = i == derived ? sampler->weights[i].slope : sampler->weights[i].value;
    product = i ? ir_mul(b, product, factor) : factor;
  }
  /* A NaN in the grid reaches the result in two dimensions only, as on the CPU. */
  if (sampler->count == 3) product = keep_where(b, sampler->is_inside, product);
  return ir_expand(b, product, shape_of(b, sampler->places));
}

static Indexing row_indexing(const Sampler *sampler) {
  return (Indexing){.window_axes = DIMS(sampler->count + 2),
                    .collapsed_axes = DIMS(1),
                    .operand_batch_axes = DIMS(0),
                    .index_batch_axes = DIMS(0),
                    .indexed_axes = DIMS(1),
                    .index_vector_axis = sampler->count + 2};
}

static Value fetch_neighbours(Builder *b, const Sampler *sampler) {
  Indexing indexing = row_indexing(sampler);
  Dims shape = sampler->input->shape;
  Value rows = ir_gather(b, sampler->rows, for_each_channel(b, sampler->places), &indexing,
                         DIMS(shape.at[0] > 0, 1, shape.at[1]));
  return keep_where(b, for_each_channel(b, sampler->is_inside),
                    ir_convert(b, rows, dtype_opmath(sampler->input->dtype)));
}

static void lower_sample(Op *op) {
  Builder *b = op->b;
  Sampler sampler;
  read_sampler(op, &sampler);
  if (builder_failed(b)) return;
  DType dtype = sampler.input->dtype;
  Value rows = to_rows(b, ir_full(b, dtype, sampler.output_shape, 0));
  Chunks chunks = begin_points(b, &sampler, &rows, 1);
  Value neighbours = fetch_neighbours(b, &sampler);
  Value terms = ir_mul(b, neighbours, for_each_channel(b, joint_weights(b, &sampler, -1)));
  Value part = ir_reduce(b, PRIM_ADD, terms, dims_range(1, sampler.count + 1));
  rows = chunk_put(&chunks, rows, 1, ir_convert(b, part, dtype));
  chunks_end(&chunks);
  result(op, from_rows(b, rows, sampler.output_shape));
}

static Value add_input_grad(const Chunks *chunks, const Sampler *sampler, Value total, Value grad) {
  Builder *b = chunks->b;
  Indexing indexing = row_indexing(sampler);
  Value shares = ir_mul(b, grad, for_each_channel(b, joint_weights(b, sampler, -1)));
  Value places = replace_where(b, ir_not(b, sampler->is_inside), -1, sampler->places);
  places = chunk_without_overlap(chunks, places, sampler->count + 1, -1);
  return ir_scatter(b, PRIM_ADD, total, for_each_channel(b, places), shares, &indexing);
}

static Value points_grad(Builder *b, const Sampler *sampler, Value grad) {
  int count = sampler->count;
  Value overlaps =
      ir_reduce(b, PRIM_ADD, ir_mul(b, grad, fetch_neighbours(b, sampler)), DIMS(count + 2));
  Value parts[3];
  for (int i = 0; i < count; i++) {
    Value terms = ir_mul(b, overlaps, joint_weights(b, sampler, count - 1 - i));
    parts[i] = ir_unsqueeze(b, ir_reduce(b, PRIM_ADD, terms, dims_range(1, count + 1)), 2);
  }
  return ir_concat(b, parts, count, 2);
}

static void lower_sample_backward(Op *op) {
  Builder *b = op->b;
  Sampler sampler;
  read_sampler(op, &sampler);
  Arg *grad_output = arg(op, "grad_output");
  require_shape(op, grad_output, sampler.output_shape);
  require_dtype(op, grad_output, sampler.input->dtype);
  if (builder_failed(b)) return;
  bool wants_input = !has_parameter(op, "output_mask") || is_wanted(op, 0);
  Value grad = to_rows(b, load_wide(op, grad_output));
  enum { OF_POINTS, OF_ROWS };
  Value totals[2];
  totals[OF_POINTS] = ir_full(b, dtype_of(b, grad), shape_of(b, sampler.points), 0);
  totals[OF_ROWS] = ir_full(b, dtype_of(b, grad), shape_of(b, sampler.rows), 0);
  Chunks chunks = begin_points(b, &sampler, totals, wants_input ? 2 : 1);
  grad = chunk_take(&chunks, grad, 1);
  for (int i = 0; i < sampler.count; i++) grad = ir_unsqueeze(b, grad, 1);
  if (wants_input) totals[OF_ROWS] = add_input_grad(&chunks, &sampler, totals[OF_ROWS], grad);
  if (sampler.interpolation != NEAREST)
    totals[OF_POINTS] = chunk_put(&chunks, totals[OF_POINTS], 1, points_grad(b, &sampler, grad));
  chunks_end(&chunks);
  if (wants_input)
    result(op, ir_convert(b, from_rows(b, totals[OF_ROWS], sampler.input->shape),
                          sampler.input->dtype));
  else
    result_none(op);
  result(op,
         ir_convert(b, ir_reshape(b, totals[OF_POINTS], sampler.grid->shape), sampler.grid->dtype));
}

const Rule grid_sampler_rules[] = {
    {"grid_sampler_2d", lower_sample, 2},
    {"grid_sampler_3d", lower_sample, 3},
    {"_grid_sampler_2d_cpu_fallback", lower_sample, 2},
    {"grid_sampler_2d_backward", lower_sample_backward, 2},
    {"grid_sampler_3d_backward", lower_sample_backward, 3},
    {"_grid_sampler_2d_cpu_fallback_backward", lower_sample_backward, 2},
    {0},
};
