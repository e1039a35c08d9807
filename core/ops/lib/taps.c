#include "ops/lib/taps.h"

#include "ops/lib/layers.h"

/* The tables are printed into the program. */
enum { MAX_TAPS = 1 << 26 };

Taps taps_create(Op *op, int64_t inputs, int64_t outputs, int64_t width) {
  int64_t total = dims_product(DIMS(outputs, width));
  if (total > MAX_TAPS || inputs > MAX_TAPS)
    builder_fail(op->b, TT_DECLINED, "an axis is too long to resample");
  if (builder_failed(op->b)) return (Taps){0};
  Taps taps = {inputs,
               outputs,
               width,
               SCRATCH(op, int32_t, outputs),
               SCRATCH(op, int32_t, total),
               SCRATCH(op, double, total)};
  return builder_failed(op->b) ? (Taps){0} : taps;
}

void taps_add(Taps *taps, int64_t output, int64_t source, double weight) {
  if (output >= taps->outputs || taps->counts[output] == taps->width) return;
  int64_t slot = output * taps->width + taps->counts[output]++;
  if (source >= taps->inputs) source = taps->inputs - 1;
  taps->sources[slot] = (int32_t)(source < 0 ? 0 : source);
  taps->weights[slot] = weight;
}

static int64_t most_uses(Op *op, const Taps *taps) {
  int64_t *uses = SCRATCH(op, int64_t, taps->inputs), most = 1;
  for (int64_t output = 0; uses && output < taps->outputs; output++)
    for (int i = 0; i < taps->counts[output]; i++)
      if (++uses[taps->sources[output * taps->width + i]] > most) most++;
  return most;
}

Taps taps_transposed(Op *op, const Taps *taps) {
  Taps transposed = taps_create(op, taps->outputs, taps->inputs, most_uses(op, taps));
  for (int64_t output = 0; output < taps->outputs; output++)
    for (int64_t i = 0, slot = output * taps->width; i < taps->counts[output]; i++, slot++)
      taps_add(&transposed, taps->sources[slot], output, taps->weights[slot]);
  return transposed;
}

static bool is_full(const Taps *taps) {
  for (int64_t output = 0; output < taps->outputs; output++)
    if (taps->counts[output] < taps->width) return false;
  return true;
}

static bool is_unweighted(const Taps *taps) {
  for (int64_t output = 0; output < taps->outputs; output++)
    for (int i = 0; i < taps->counts[output]; i++)
      if (taps->weights[output * taps->width + i] != 1) return false;
  return true;
}

/* Whether the sources are all the inputs in order, each the same number of times. */
static bool is_regular(const Taps *taps) {
  int64_t total = taps->outputs * taps->width;
  if (!total || total % taps->inputs || !is_full(taps)) return false;
  for (int64_t slot = 0; slot < total; slot++)
    if (taps->sources[slot] != slot / (total / taps->inputs)) return false;
  return true;
}

/* x with [outputs, width] in place of the axis. */
static Value read_sources(Builder *b, const Taps *taps, Value x, int axis) {
  Dims table = DIMS(taps->outputs, taps->width);
  if (!is_regular(taps)) return ir_take(b, x, axis, ir_literal(b, TT_I32, table, taps->sources));
  Dims shape = dims_insert(dims_replace(shape_of(b, x), axis, taps->width), axis, taps->outputs);
  return ir_reshape(b, repeat_along(b, x, axis, dims_product(table) / taps->inputs), shape);
}

/* A TPU has no float64 of its own, so that a float32 table is rounded here. */
static Value weight_table(Op *op, const Taps *taps, DType dtype, Dims shape) {
  if (dtype != TT_F32)
    return ir_convert(op->b, ir_literal(op->b, TT_F64, shape, taps->weights), dtype);
  int64_t total = dims_product(shape);
  float *rounded = SCRATCH(op, float, total);
  if (!rounded) return 0;
  for (int64_t slot = 0; slot < total; slot++) rounded[slot] = (float)taps->weights[slot];
  return ir_literal(op->b, TT_F32, shape, rounded);
}

Value taps_apply(Op *op, const Taps *taps, Value x, int axis) {
  Builder *b = op->b;
  if (builder_failed(b)) return 0;
  Dims trailing = dims_filled(rank_of(b, x) - axis - 1, 1);
  Dims table = dims_concat(DIMS(taps->outputs, taps->width), trailing);
  Value terms = read_sources(b, taps, x, axis);
  if (!is_unweighted(taps)) terms = ir_mul(b, terms, weight_table(op, taps, dtype_of(b, x), table));
  if (!is_full(taps)) {
    Value counts = ir_literal(b, TT_I32, dims_replace(table, 1, 1), taps->counts);
    terms = keep_where(b, ir_lt(b, ir_iota(b, TT_I32, table, 1), counts), terms);
  }
  if (taps->width == 1) return ir_squeeze(b, terms, axis + 1);
  return ir_reduce(b, PRIM_ADD, terms, DIMS(axis + 1));
}
