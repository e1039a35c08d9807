/* torchvision's non-maximum suppression. The boxes go in tiles, best first. A tile's survivors are
 * settled among themselves, and then suppress all later boxes at once. */
#include "ops/lib/indices.h"
#include "ops/lib/layers.h"
#include "ops/lib/ordering.h"

enum { TILE = 128 };

/* The ends of the boxes along x and along y. */
typedef struct Boxes {
  Value low[2], high[2];
} Boxes;

/* As a column if `axis` is 0, and as a row if it is 1. */
static Boxes boxes_along(Builder *b, Value corners, int axis) {
  if (axis) corners = ir_swap_axes(b, corners, 0, 1);
  Boxes boxes;
  for (int i = 0; i < 2; i++) {
    boxes.low[i] = ir_narrow(b, corners, 1 - axis, i, 1);
    boxes.high[i] = ir_narrow(b, corners, 1 - axis, 2 + i, 1);
  }
  return boxes;
}

static Value area_of(Builder *b, Boxes x) {
  return ir_mul(b, ir_sub(b, x.high[0], x.low[0]), ir_sub(b, x.high[1], x.low[1]));
}

/* Whether each of the first boxes would suppress each of the second, if it survived. */
static Value find_threats(Builder *b, const Value corners[2], const Value ranks[2], Value limit) {
  Boxes first = boxes_along(b, corners[0], 0), second = boxes_along(b, corners[1], 1);
  Value sides[2];
  for (int i = 0; i < 2; i++) {
    Value low = ir_max(b, first.low[i], second.low[i]);
    sides[i] = at_least(b, ir_sub(b, ir_min(b, first.high[i], second.high[i]), low), 0);
  }
  Value shared = ir_mul(b, sides[0], sides[1]);
  Value joint = ir_sub(b, ir_add(b, area_of(b, first), area_of(b, second)), shared);
  return ir_and(b, ir_gt(b, ir_div(b, shared, joint), limit),
                ir_lt(b, ir_unsqueeze(b, ranks[0], 1), ranks[1]));
}

static Value without_suppressed(Builder *b, Value is_alive, Value threats, Value survives) {
  Value hits = ir_and(b, threats, ir_unsqueeze(b, survives, 1));
  return ir_and(b, is_alive, ir_not(b, ir_reduce(b, PRIM_OR, hits, DIMS(0))));
}

/* Each pass settles at least one more box, and mostly a few passes settle all. */
static Value settle_tile(Builder *b, Value is_alive, Value threats) {
  enum { HAS_CHANGED, SURVIVES };
  Value carried[] = {ir_int(b, TT_BOOL, 1), is_alive};
  Loop loop = ir_for_while(b, TILE, carried, COUNT_OF(carried));
  Value survives = without_suppressed(b, is_alive, threats, carried[SURVIVES]);
  carried[HAS_CHANGED] = ir_reduce(b, PRIM_OR, ir_ne(b, survives, carried[SURVIVES]), DIMS(0));
  carried[SURVIVES] = survives;
  ir_end_for(b, &loop);
  return carried[SURVIVES];
}

/* The last tile repeats the last box, with ranks that come after every box. */
static Value find_survivors(Builder *b, Value corners, Value limit) {
  int64_t count = size_of(b, corners, 0);
  Value is_alive = ir_full(b, TT_BOOL, DIMS(count), 1);
  Loop loop = ir_for(b, (count + TILE - 1) / TILE, &is_alive, 1);
  Value ranks = ir_add(b, ir_iota(b, TT_I32, DIMS(TILE), 0), times(b, loop.step, TILE));
  Value tile = ir_take(b, corners, 0, ranks), all_ranks = ir_iota(b, TT_I32, DIMS(count), 0);
  Value within = find_threats(b, (Value[]){tile, tile}, (Value[]){ranks, ranks}, limit);
  Value survives = settle_tile(b, ir_take(b, is_alive, 0, ranks), within);
  Value threats = find_threats(b, (Value[]){tile, corners}, (Value[]){ranks, all_ranks}, limit);
  is_alive = without_suppressed(b, is_alive, threats, survives);
  ir_end_for(b, &loop);
  return is_alive;
}

/* The CPU compares a float32 overlap with the threshold in double precision. */
static double round_down_to_float(double threshold) {
  float nearest = (float)threshold;
  return nearest > threshold ? nextafterf(nearest, -INFINITY) : nearest;
}

static void lower_nms(Op *op) {
  Builder *b = op->b;
  Arg *boxes = arg(op, "dets"), *scores = arg(op, "scores"), *threshold = arg(op, "iou_threshold");
  REQUIRE(op, boxes->shape.count == 2, "boxes should be a 2d tensor, got %dD", boxes->shape.count);
  REQUIRE(op, boxes->shape.at[1] == 4, "boxes should have 4 elements in dimension 1, got %" PRId64,
          boxes->shape.at[1]);
  REQUIRE(op, scores->shape.count == 1, "scores should be a 1d tensor, got %dD",
          scores->shape.count);
  REQUIRE(op, boxes->shape.at[0] == scores->shape.at[0],
          "boxes and scores should have same number of elements in dimension 0, got %" PRId64
          " and %" PRId64,
          boxes->shape.at[0], scores->shape.at[0]);
  if (!boxes->shape.at[0]) {
    result(op, ir_full(b, TT_I64, DIMS(0), 0));
    return;
  }
  REQUIRE_KIND(op, boxes->dtype, KIND_FLOAT);
  REQUIRE_KIND(op, scores->dtype, KIND_REAL);
  Value limit = boxes->dtype == TT_F64 ? load_as(op, threshold, TT_F64)
                                       : load_mapped(op, threshold, round_down_to_float, TT_F32);
  Value order = sort_located(b, load(op, scores), 0, true).positions;
  Value survives = find_survivors(b, ir_take(b, load_wide(op, boxes), 0, order), limit);
  Value ranks = true_positions(b, survives, read_true_count(op, survives));
  result(op, ir_convert(b, ir_take(b, order, 0, ranks), TT_I64));
}

const Rule suppression_rules[] = {
    {"torchvision::nms", lower_nms},
    {0},
};
