/* Foreach ops: the rule for one tensor, applied along lists. */
#include <string.h>

#include "ops/lib/lists.h"

typedef struct Foreach {
  const char *rule;
  const char *operand; /* that rule's name for what is `other`, `scalar` or `scalars` here */
} Foreach;

/* Every parameter of a foreach op, and its name in the rule for one tensor; NULL is the operand. */
static const struct {
  const char *here, *there;
} parameters[] = {
    {"self", "self"},
    {"other", NULL},
    {"scalar", NULL},
    {"scalars", NULL},
    {"alpha", "alpha"},
    {"value", "value"},
    {"tensor1", "tensor1"},
    {"tensor2", "tensor2"},
    {"tensors1", "end"},
    {"weight", "weight"},
    {"weights", "weight"},
    {"exponent", "exponent"},
    {"src", "src"},
    {"ord", "ord"},
    {"dtype", "dtype"},
    {"mat2", "mat2"},
    {"memory_format", "memory_format"},
};

static void check_argument(Op *op, const Arg *argument, int length) {
  if (argument->kind != TT_ARG_LIST) {
    REQUIRE(op, argument->shape.count == 0,
            "scalar tensor expected to be 0 dim but it has %d dimensions and %" PRId64 " elements.",
            argument->shape.count, dims_product(argument->shape));
    return;
  }
  bool holds_scalars = strcmp(argument->name, "scalars") == 0 || strstr(op->overload, "ScalarList");
  REQUIRE(op, !holds_scalars || argument->count == length,
          "Tensor list must have same number of elements as scalar list.");
  require_list_length(op, argument, length);
}

static void lower_foreach(Op *op) {
  const Foreach *each = op->rule->data;
  Arg *self = arg(op, "self");
  int length = self->kind == TT_ARG_LIST ? self->count : arg(op, "exponent")->count;

  const Arg *given[COUNT_OF(parameters)];
  const char *names[COUNT_OF(parameters)];
  int count = 0;
  for (int i = 0; i < COUNT_OF(parameters); i++) {
    const Arg *argument = arg(op, parameters[i].here);
    if (!is_given(argument)) continue;
    check_argument(op, argument, length);
    given[count] = argument;
    names[count++] = parameters[i].there ? parameters[i].there : each->operand;
  }

  for (int item = 0; item < length && !builder_failed(op->b); item++) {
    Arg arguments[COUNT_OF(parameters)];
    for (int i = 0; i < count; i++) {
      arguments[i] = given[i]->kind == TT_ARG_LIST ? given[i]->items[item] : *given[i];
      arguments[i].name = names[i];
    }
    builder_next_member(op->b);
    apply_rule(op, each->rule, arguments, count);
  }
}

#define FOREACH_AS(name, rule, operand)                                    \
  {                                                                        \
    "_foreach_" name, lower_foreach, 0, &(const Foreach) { rule, operand } \
  }
#define FOREACH(name) FOREACH_AS(name, name, "other")

const Rule foreach_rules[] = {
    FOREACH("add"),
    FOREACH("sub"),
    FOREACH("mul"),
    FOREACH("div"),
    FOREACH("pow"),
    FOREACH("lerp"),
    FOREACH_AS("addcmul", "addcmul", "value"),
    FOREACH_AS("addcdiv", "addcdiv", "value"),
    FOREACH_AS("clamp_min", "clamp_min", "min"),
    FOREACH_AS("clamp_max", "clamp_max", "max"),
    FOREACH_AS("maximum", "clamp_min", "min"),
    FOREACH_AS("minimum", "clamp_max", "max"),
    FOREACH("abs"),
    FOREACH("neg"),
    FOREACH("sign"),
    FOREACH("ceil"),
    FOREACH("floor"),
    FOREACH("trunc"),
    FOREACH("frac"),
    FOREACH("round"),
    FOREACH("reciprocal"),
    FOREACH("sqrt"),
    FOREACH("rsqrt"),
    FOREACH("exp"),
    FOREACH("expm1"),
    FOREACH("log"),
    FOREACH("log2"),
    FOREACH("log10"),
    FOREACH("log1p"),
    FOREACH("sigmoid"),
    FOREACH("sin"),
    FOREACH("cos"),
    FOREACH("tan"),
    FOREACH("asin"),
    FOREACH("acos"),
    FOREACH("atan"),
    FOREACH("sinh"),
    FOREACH("cosh"),
    FOREACH("tanh"),
    FOREACH("erf"),
    FOREACH("erfc"),
    FOREACH("lgamma"),
    FOREACH("zero"),
    FOREACH("copy"),
    FOREACH("clone"),
    FOREACH("max"),
    FOREACH("mm"),
    FOREACH_AS("norm", "linalg_vector_norm", NULL),
    FOREACH_AS("powsum", "linalg__powsum", NULL),
    {0},
};
