/* What an ATen rule is written with.
 *
 * A rule checks one op's arguments and composes its results from primitives. It runs once for each
 * new signature. It is listed under the op's plain name ("add"), and serves every overload and the
 * in-place and out= forms: it asks for arguments by their names in the schema, and its results go
 * wherever the form wants them. An argument that was given, and that the rule never asked for,
 * makes the call decline, so an unforeseen overload is never computed wrongly.
 *
 * Each file rules/NAME.c defines `const Rule NAME_rules[]`, ending in {0}; the build finds it.
 *
 * Errors are the builder's sticky one. Rules free nothing. */
#ifndef TT_OPS_RULE_H
#define TT_OPS_RULE_H

#include <inttypes.h>

#include "ir/builder.h"

typedef struct Op Op;

typedef struct Rule {
  const char *name;
  void (*lower)(Op *op);
  int variant; /* these two tell a shared function which op it serves */
  const void *data;
} Rule;

/* An argument. A scalar has the empty shape. An absent one has kind TT_ARG_NONE. */
typedef struct Arg {
  const char *name;
  TtArgKind kind;
  DType dtype;
  Dims shape, strides;
  bool is_number;    /* a Python number, the weakest in type promotion */
  int count;         /* of a list's items, or of ints */
  struct Arg *items; /* of a list */

  /* The engine's. */
  const TtArg *source;
  int index;
  bool is_written, is_out, was_asked_for;
} Arg;

struct Op {
  Builder *b;
  const Rule *rule;
  const char *name;     /* as called: "add_" */
  const char *overload; /* "Tensor" */
  DType default_dtype;
  bool is_in_place;

  /* The engine's. */
  struct Lowering *lowering;
  Arg *args;
  int arg_count;
};

/* ---- Errors. Each macro returns from a void function, also when an earlier error stands. ---- */

#define REQUIRE_AS(op, code, condition, ...)    \
  do {                                          \
    if (builder_failed((op)->b)) return;        \
    if (!(condition)) {                         \
      builder_fail((op)->b, code, __VA_ARGS__); \
      return;                                   \
    }                                           \
  } while (0)

/* A RuntimeError, worded as PyTorch words it. */
#define REQUIRE(op, condition, ...) REQUIRE_AS(op, TT_RUNTIME_ERROR, condition, __VA_ARGS__)

/* Leaves legal arguments that this rule does not cover to a decomposition or the fallback. */
#define DECLINE_UNLESS(op, condition, ...) REQUIRE_AS(op, TT_DECLINED, condition, __VA_ARGS__)

/* PyTorch's NotImplementedError for a dtype outside these kinds. */
#define REQUIRE_KIND(op, dtype, kinds)                                                          \
  REQUIRE_AS(op, TT_NOT_IMPLEMENTED, dtype_is(dtype, kinds), "\"%s\" not implemented for '%s'", \
             (op)->rule->name, dtype_name(dtype))

/* Fails later, on the device, unless all of `is_valid` is true: at this call in Debug, otherwise at
 * the next read. A TT_LINALG_ERROR is always waited for. The op's name is added to the message. Not
 * for use inside a block. */
void require_on_device(Op *op, Value is_valid, TtCode code, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* A UserWarning at each such call, worded as PyTorch words it. Only an op's last one is given. */
void warn_user(Op *op, const char *format, ...) PRINTF_LIKE(2, 3);

/* An array that lives as long as the lowering. NULL, with the op failed, when memory is short. */
#define SCRATCH(op, Item, count) ((Item *)builder_scratch((op)->b, sizeof(Item) * (size_t)(count)))

/* ---- Arguments ---- */

/* Never NULL. */
Arg *arg(Op *op, const char *name);
static inline bool is_given(const Arg *argument) { return argument->kind != TT_ARG_NONE; }

/* Whether this overload has the parameter, be it None or not. Does not count as asking for it. */
bool has_parameter(const Op *op, const char *name);

/* Accepts arguments that change nothing, as in ignore_args(op, "sparse_grad unsafe"). Those named
 * layout, device, pin_memory, non_blocking and generator need no mention. */
void ignore_args(Op *op, const char *names);

/* The last parameter is the answer where the argument is absent or None. */
int64_t int_arg(Op *op, const char *name, int64_t otherwise);
bool bool_arg(Op *op, const char *name, bool otherwise);
const char *string_arg(Op *op, const char *name, const char *otherwise);
bool string_arg_is(Op *op, const char *name, const char *expected);

/* The `dtype` argument, else the dtype of the first out= tensor, else `otherwise`. */
DType dtype_arg(Op *op, DType otherwise);

/* An int[] (or one int) as Dims, and NO_DIMS for None. A longer list declines: use long_ints_arg,
 * whose length is arg(op, name)->count. */
Dims ints_arg(Op *op, const char *name);
const int64_t *long_ints_arg(Op *op, const char *name);

/* An int[] such as `stride`, with one item repeated to `count`. None or [] gives `otherwise`. */
Dims expanded_ints_arg(Op *op, const char *name, int count, Dims otherwise);

/* Wraps a negative dim, or fails with PyTorch's IndexError and gives 0. Rank 0 counts as 1. */
int wrap_axis(Op *op, int64_t dim, int rank);
int axis_arg(Op *op, const char *name, int rank);

/* The dims of a reduction: wrapped, checked for repeats and sorted. None or [] gives all axes, and
 * a tensor of rank 0 has none. */
Dims axes_arg(Op *op, const char *name, int rank);

/* The tensor that the index-th result goes to, in an in-place or out= form; otherwise absent. */
Arg *destination(Op *op, int index);

/* ---- Values ---- */

/* A tensor's logical value, whatever view it is. A scalar becomes a run-time input, so that a new
 * value compiles nothing; load_as converts it on the host, with one rounding. */
Value load(Op *op, Arg *argument);
Value load_as(Op *op, Arg *argument, DType dtype);

/* load_as, but a scalar that does not fit the dtype is PyTorch's overflow error. */
Value load_checked(Op *op, Arg *argument, DType dtype);

/* A run-time input that holds map(scalar), computed in double on the host: 1 - beta, say. */
Value load_mapped(Op *op, Arg *scalar, double (*map)(double), DType dtype);

/* Each of these looks at a scalar now. The lowering is reused only for calls that would get the
 * same answer, so fixed_* compile again for every new value: keep them for what seldom changes or
 * shapes the program, such as an exponent or an epsilon. A tensor equals nothing and is within
 * nothing; so is NaN. The range includes its ends. */
double fixed_real(Op *op, Arg *scalar);
int64_t fixed_int(Op *op, Arg *scalar);
double fixed_arg(Op *op, const char *name, double otherwise);
int64_t fixed_difference(Op *op, Arg *first, Arg *second); /* of two integers; fixes neither */
bool scalar_equals(Op *op, Arg *scalar, double number);
bool scalar_within(Op *op, Arg *scalar, double low, double high);

/* torch.result_type over those that are given. Fails where PyTorch refuses to promote. */
DType result_type(Op *op, Arg *const *arguments, int count);
#define RESULT_TYPE(op, ...) \
  result_type(op, (Arg *[]){__VA_ARGS__}, COUNT_OF(((Arg *[]){__VA_ARGS__})))

/* The broadcast shape of those that are given, or PyTorch's error. */
Dims broadcast_shape(Op *op, Arg *const *arguments, int count);
#define BROADCAST_SHAPE(op, ...) \
  broadcast_shape(op, (Arg *[]){__VA_ARGS__}, COUNT_OF(((Arg *[]){__VA_ARGS__})))

/* The value of an integer or boolean scalar on the device, for shapes that depend on data. It costs
 * a cut. The first time through it stops the lowering by failing the builder, and gives 0; the rule
 * then runs again from its start, and this gives the value. Not for use inside a block. */
int64_t read_back(Op *op, Value scalar);

/* What one draw of random numbers starts from, as uint32 scalars, low word first. Each call gives a
 * new offset, and advances the generator by 4. */
typedef struct RandomKey {
  Value seed[2], offset[2];
} RandomKey;
RandomKey random_key(Op *op);

/* ---- Results: one call for each return, in order, or for each item of a returned list ----
 *
 * The functions differ in the strides of a new tensor. A destination must have the result's dtype,
 * and its shape too unless it is an out= tensor, which is resized. An in-place form may leave out
 * its result and use store instead. */

void result(Op *op, Value value);                       /* contiguous */
void result_strided(Op *op, Value value, Dims strides); /* of a dense layout */
void result_formatted(Op *op, Value value, TtMemoryFormat format);

/* As empty_like(like, memory_format=the op's argument of that name, preserving by default). */
void result_like(Op *op, Value value, const Arg *like);

/* As TensorIterator: strides follow those of the op's tensor arguments, a destination may have any
 * dtype that the result can be cast to, and partial overlap with an input is an error. */
void result_elementwise(Op *op, Value value);

void result_none(Op *op);
void result_int(Op *op, int64_t number); /* an int or a bool */

/* Writes to a tensor argument, converting and broadcasting the value. Later loads see it. Declines
 * unless the schema marks the argument as written. */
void store(Op *op, Arg *tensor, Value value);

/* For batch norm's statistics, which the schema does not mark. */
void store_unmarked(Op *op, Arg *tensor, Value value);

/* Lets this op write through an expanded tensor, as fill_ may. The second also warns if `self` is
 * one, for the ops of which PyTorch has deprecated that. */
void allow_self_overlap(Op *op);
void deprecate_self_overlap(Op *op, const char *name);

/* PyTorch's assert_no_overlap, against every other tensor argument or against one, and its
 * assert_no_partial_overlap. */
void forbid_overlap(Op *op);
void require_no_overlap(Op *op, const Arg *target, const Arg *input);
void require_no_partial_overlap(Op *op, const Arg *target, const Arg *input);

/* Tensor.suggest_memory_format. */
TtMemoryFormat suggested_format(const Arg *tensor);

/* ---- One rule in terms of another ---- */

/* Runs the named rule on copies of these arguments, under the names that the caller gave the
 * copies. Its results become this op's next results. That is all a foreach op needs. */
void apply_rule(Op *op, const char *name, Arg *arguments, int count);

#endif
