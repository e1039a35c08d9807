/* The optimization barrier, which keeps the compiler from merging a recomputation with its
 * original. */
#include "ops/rule.h"

static void lower_barrier(Op *op) {
  Arg *tensors = arg(op, "tensors");
  Value *values = SCRATCH(op, Value, 2 * tensors->count);
  if (!values) return;
  Value *fenced = values + tensors->count;
  for (int i = 0; i < tensors->count; i++) values[i] = load(op, &tensors->items[i]);
  ir_barrier(op->b, values, tensors->count, fenced);
  for (int i = 0; i < tensors->count; i++) result_like(op, fenced[i], &tensors->items[i]);
}

const Rule barrier_rules[] = {
    {"torchtpu::barrier", lower_barrier},
    {0},
};
