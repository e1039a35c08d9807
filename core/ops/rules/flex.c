/* Our own ops, with which FlexAttention offers the splash kernel in the first branch of a choice in
 * its trace. Tensors are [N, heads, length, depth], and the bias broadcasts to [N, 1, L, S]. */
#include "ops/lib/splash.h"

#include "ops/lib/layers.h"
#include "ops/lib/tiles.h"

static Value load_grouped(Op *op, const char *name) {
  Dims shape = arg(op, name)->shape;
  int64_t heads = arg(op, "key")->shape.at[1];
  return ir_reshape(op->b, load(op, arg(op, name)),
                    dims_insert(dims_replace(shape, 1, shape.at[1] / heads), 1, heads));
}

static void read_splash(Op *op, Splash *out_splash) {
  Arg *query = arg(op, "query"), *key = arg(op, "key"), *value = arg(op, "value");
  Arg *bias = arg(op, "bias");
  *out_splash = (Splash){op->b};
  REQUIRE(op,
          query->shape.count == 4 && key->shape.count == 4 && value->shape.count == 4 &&
              bias->shape.count == 4 && key->shape.at[1] > 0,
          "%s: expected inputs of shape {B, H, T, K}", op->name);
  out_splash->queries = load_grouped(op, "query");
  out_splash->keys = load(op, key);
  out_splash->values = load(op, value);
  out_splash->bias = ir_unsqueeze(op->b, load(op, bias), GROUP_AXIS);
  out_splash->scale = fixed_arg(op, "scale", 1);
}

static void lower_suits(Op *op) {
  Splash splash;
  read_splash(op, &splash);
  result_int(op, !builder_failed(op->b) && splash_suits(&splash));
}

static void lower_admits(Op *op) {
  Splash splash;
  read_splash(op, &splash);
  if (builder_failed(op->b)) return;
  result(op, splash_admits(&splash, is_given(arg(op, "grad")) ? load_grouped(op, "grad") : 0));
}

static void lower_forward(Op *op) {
  Splash splash;
  read_splash(op, &splash);
  if (builder_failed(op->b)) return;
  Value results[FORWARD_RESULTS];
  splash_forward(&splash, results);
  Dims rows = dims_slice(arg(op, "query")->shape, 0, 3);
  result(op,
         ir_reshape(op->b, results[OUTPUT], dims_append(rows, size_of(op->b, splash.values, -1))));
  result(op, ir_reshape(op->b, results[LOGSUMEXP], rows));
}

static void lower_backward(Op *op) {
  Splash splash;
  read_splash(op, &splash);
  if (builder_failed(op->b)) return;
  Value outputs = load_grouped(op, "out"), logsumexp = load_grouped(op, "logsumexp");
  Value grads[BIAS_GRAD];
  splash_backward(&splash, outputs, logsumexp, load_grouped(op, "grad"), grads);
  result(op, ir_reshape(op->b, grads[QUERY_GRAD], arg(op, "query")->shape));
  result(op, grads[KEY_GRAD]);
  result(op, grads[VALUE_GRAD]);
}

const Rule flex_rules[] = {
    {"torchtpu::splash_suits", lower_suits},
    {"torchtpu::splash_admits", lower_admits},
    {"torchtpu::splash", lower_forward},
    {"torchtpu::splash_backward", lower_backward},
    {0},
};
