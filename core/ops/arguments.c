/* A rule's view of the arguments that are part of the signature: ints, lists, strings and types. */
#include <string.h>

#include "ops/geometry.h"
#include "ops/lowering.h"

static Arg *find(const Op *op, const char *name, size_t length) {
  for (int i = 0; i < op->arg_count; i++) {
    const char *candidate = op->args[i].name;
    if (strncmp(candidate, name, length) == 0 && !candidate[length]) return &op->args[i];
  }
  return NULL;
}

Arg *arg(Op *op, const char *name) {
  Arg *argument = find(op, name, strlen(name));
  if (!argument) return &op->lowering->absent;
  argument->was_asked_for = true;
  return argument;
}

bool has_parameter(const Op *op, const char *name) { return find(op, name, strlen(name)) != NULL; }

void ignore_args(Op *op, const char *names) {
  while (*names) {
    size_t length = strcspn(names, " ");
    Arg *argument = find(op, names, length);
    if (argument) argument->was_asked_for = true;
    names += length + (names[length] == ' ');
  }
}

/* The argument if it is given. Another overload may give the name to another kind of thing. */
static const TtArg *given_as(Op *op, const char *name, TtArgKind kind) {
  const Arg *argument = arg(op, name);
  if (argument->kind == kind) return argument->source;
  if (is_given(argument))
    builder_fail(op->b, TT_DECLINED, "the rule for %s does not cover this kind of '%s'",
                 op->rule->name, name);
  return NULL;
}

int64_t int_arg(Op *op, const char *name, int64_t otherwise) {
  const TtArg *source = given_as(op, name, TT_ARG_INT);
  return source ? source->integer : otherwise;
}

bool bool_arg(Op *op, const char *name, bool otherwise) {
  return int_arg(op, name, otherwise) != 0;
}

const char *string_arg(Op *op, const char *name, const char *otherwise) {
  const TtArg *source = given_as(op, name, TT_ARG_STRING);
  if (!source) return otherwise;
  char *terminated = SCRATCH(op, char, source->count + 1);
  return terminated ? memcpy(terminated, source->string, (size_t)source->count) : "";
}

bool string_arg_is(Op *op, const char *name, const char *expected) {
  const char *string = string_arg(op, name, NULL);
  return string && strcmp(string, expected) == 0;
}

Arg *destination(Op *op, int index) {
  Lowering *lowering = op->lowering;
  index += lowering->first_result;
  return index < lowering->destination_count ? lowering->destinations[index] : &lowering->absent;
}

DType dtype_arg(Op *op, DType otherwise) {
  const Arg *out = destination(op, 0);
  return (DType)int_arg(op, "dtype", out->is_out ? out->dtype : otherwise);
}

const int64_t *long_ints_arg(Op *op, const char *name) {
  const TtArg *source = given_as(op, name, TT_ARG_INTS);
  return source ? source->ints : NULL;
}

Dims ints_arg(Op *op, const char *name) {
  const Arg *argument = arg(op, name);
  if (argument->kind == TT_ARG_INT) return DIMS(argument->source->integer);
  const int64_t *ints = long_ints_arg(op, name);
  if (argument->count >= TT_MAX_RANK)
    builder_fail(op->b, TT_DECLINED, "'%s' has %d items, above %d", name, argument->count,
                 TT_MAX_RANK - 1);
  return ints ? dims_from(ints, argument->count) : NO_DIMS;
}

Dims expanded_ints_arg(Op *op, const char *name, int count, Dims otherwise) {
  Dims ints = ints_arg(op, name);
  if (!ints.count) return otherwise;
  if (ints.count == count) return ints;
  if (ints.count != 1)
    builder_fail(op->b, TT_RUNTIME_ERROR,
                 "expected %s to be a single integer value or a list of %d values, but got %s=%s",
                 name, count, name, dims_text(ints).text);
  return dims_filled(count, ints.at[0]);
}

int wrap_axis(Op *op, int64_t dim, int rank) {
  if (!rank) rank = 1;
  if (-rank <= dim && dim < rank) return (int)(dim < 0 ? dim + rank : dim);
  builder_fail(op->b, TT_INDEX_ERROR,
               "Dimension out of range (expected to be in range of [%d, %d], but got %" PRId64 ")",
               -rank, rank - 1, dim);
  return 0;
}

int axis_arg(Op *op, const char *name, int rank) {
  return wrap_axis(op, int_arg(op, name, 0), rank);
}

Dims axes_arg(Op *op, const char *name, int rank) {
  Dims listed = ints_arg(op, name), axes = NO_DIMS;
  if (!listed.count) return dims_range(0, rank);
  for (int i = 0; i < listed.count; i++) {
    int axis = wrap_axis(op, listed.at[i], rank);
    if (dims_contain(axes, axis))
      builder_fail(op->b, TT_RUNTIME_ERROR, "dim %d appears multiple times in the list of dims",
                   axis);
    axes = dims_append(axes, axis);
  }
  return dims_complement(dims_complement(axes, rank), rank);
}

static DType promote(Op *op, DType first, DType second) {
  DType promoted = dtype_promote(first, second);
  if (promoted || (!first && !second)) return promoted;
  builder_fail(op->b, TT_RUNTIME_ERROR, "Promotion is not supported between %s and %s",
               dtype_name(first), dtype_name(second));
  return first;
}

/* A weaker class of argument counts only if it is of a higher category. */
static DType combine_classes(Op *op, DType strong, DType weak) {
  if (!strong || !weak) return strong ? strong : weak;
  if (dtype_is(strong, KIND_COMPLEX)) return strong;
  if (strong == TT_F16 && dtype_is(weak, KIND_COMPLEX))
    builder_fail(op->b, TT_DECLINED, "the result is complex32, which the device lacks");
  if (dtype_is(weak, KIND_COMPLEX))
    return dtype_is(strong, KIND_FLOAT) ? dtype_complex(strong) : weak;
  if (dtype_is(strong, KIND_FLOAT)) return strong;
  return strong == TT_BOOL || dtype_is(weak, KIND_FLOAT) ? promote(op, strong, weak) : strong;
}

DType result_type(Op *op, Arg *const *arguments, int count) {
  DType tensors = TT_NO_DTYPE, zero_dims = TT_NO_DTYPE, numbers = TT_NO_DTYPE;
  for (int i = 0; i < count; i++) {
    DType dtype = arguments[i]->dtype;
    if (!arguments[i]->is_number) {
      DType *strength = arguments[i]->shape.count ? &tensors : &zero_dims;
      *strength = promote(op, *strength, dtype);
      continue;
    }
    if (dtype_is(dtype, KIND_FLOAT)) dtype = op->default_dtype;
    if (dtype_is(dtype, KIND_COMPLEX)) dtype = dtype_complex(op->default_dtype);
    numbers = promote(op, numbers, dtype);
  }
  DType dtype = combine_classes(op, tensors, combine_classes(op, zero_dims, numbers));
  return dtype ? dtype : op->default_dtype;
}

static void report_mismatch(Op *op, Dims first, Dims second) {
  int rank = first.count > second.count ? first.count : second.count;
  for (int back = 1; back <= first.count && back <= second.count; back++) {
    int64_t one = first.at[first.count - back], other = second.at[second.count - back];
    REQUIRE(op, one == other || one == 1 || other == 1,
            "The size of tensor a (%" PRId64 ") must match the size of tensor b (%" PRId64
            ") at non-singleton dimension %d",
            one, other, rank - back);
  }
}

Dims broadcast_shape(Op *op, Arg *const *arguments, int count) {
  Dims shape = NO_DIMS;
  for (int i = 0; i < count; i++) {
    Dims before = shape;
    if (!dims_broadcast(before, arguments[i]->shape, &shape))
      report_mismatch(op, before, arguments[i]->shape);
  }
  return shape;
}

TtMemoryFormat suggested_format(const Arg *tensor) {
  return geometry_suggested_format(&(Geometry){tensor->shape, tensor->strides});
}
