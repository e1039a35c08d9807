/* Calls a function that another tool wrote as StableHLO text, such as a JAX or Pallas kernel.
 * The caller vouches that the function takes the inputs' types and gives those of `like`. */
#include "ops/rule.h"

static void lower_splice(Op *op) {
  Arg *inputs = arg(op, "inputs"), *like = arg(op, "like");
  Value *arguments = SCRATCH(op, Value, inputs->count), *results = SCRATCH(op, Value, like->count);
  Callee callee = {string_arg(op, "symbol", ""), string_arg(op, "definitions", ""), results,
                   like->count};
  REQUIRE(op, like->count, "a kernel must have a result");
  for (int i = 0; i < inputs->count; i++) arguments[i] = load(op, &inputs->items[i]);
  for (int i = 0; i < like->count; i++)
    results[i] = ir_full(op->b, like->items[i].dtype, like->items[i].shape, 0);
  ir_call(op->b, &callee, arguments, inputs->count, results);
  for (int i = 0; i < like->count; i++) result(op, results[i]);
}

const Rule splice_rules[] = {
    {"torchtpu::splice", lower_splice},
    {0},
};
