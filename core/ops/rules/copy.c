/* Copies on the device. Transfers to and from the host are no ops: they read or write a storage. */
#include "ops/rule.h"

static void lower_copy(Op *op) {
  Arg *self = arg(op, "self"), *source = arg(op, "src");
  Dims shape = BROADCAST_SHAPE(op, self, source);
  REQUIRE(op, dims_equal(shape, self->shape),
          "output with shape %s doesn't match the broadcast shape %s", dims_text(self->shape).text,
          dims_text(shape).text);
  require_no_partial_overlap(op, destination(op, 0), source);
  result_like(op, ir_expand(op->b, load_as(op, source, self->dtype), shape), self);
}

static void lower_clone(Op *op) {
  Arg *self = arg(op, "self");
  result_like(op, load_as(op, self, dtype_arg(op, self->dtype)), self);
}

const Rule copy_rules[] = {
    {"copy", lower_copy},
    {"clone", lower_clone},
    {"_to_copy", lower_clone},
    {0},
};
