/* What elementwise rules share: promotion, broadcasting, and computing half types in float32. */
#ifndef TT_OPS_LIB_ELEMENTWISE_H
#define TT_OPS_LIB_ELEMENTWISE_H

#include "ops/lib/maths.h"
#include "ops/rule.h"

/* An op's traits are the kinds that its promoted dtype may have, together with any of these. */
typedef enum Trait {
  TRAIT_TO_FLOAT = 1 << 8,   /* booleans and integers become the default dtype */
  TRAIT_NARROW = 1 << 9,     /* rounds at most once, so half types need no widening */
  TRAIT_SAME_OUT = 1 << 10,  /* a destination must have just the result's dtype */
  TRAIT_WIDE_LAST = 1 << 11, /* a last operand with no dims is not rounded to a half type */
  TRAIT_FITS = 1 << 12,      /* a number that the dtype cannot hold is an error */
  REAL_FUNCTION = KIND_FLOAT | TRAIT_TO_FLOAT,
  ANALYTIC_FUNCTION = KIND_INEXACT | TRAIT_TO_FLOAT,
} Trait;

enum { MAX_OPERANDS = 3 };

typedef struct Operands {
  DType dtype;   /* promoted */
  DType compute; /* of the values */
  Dims shape;    /* broadcast; the values keep their own shapes */
  unsigned traits;
  Value at[MAX_OPERANDS]; /* zero for an absent one */
} Operands;

/* Promotes, checks and loads these arguments. */
Operands load_operands(Op *op, unsigned traits, Arg *const *arguments, int count);
#define LOAD_OPERANDS(op, traits, ...) \
  load_operands(op, traits, (Arg *[]){__VA_ARGS__}, COUNT_OF(((Arg *[]){__VA_ARGS__})))

/* Broadcasts the value, rounds it if it has the dtype of the computation, and makes it a result. */
void result_of_operands(Op *op, const Operands *operands, Value value);

/* A scalar argument as a run-time value of the dtype of `like`. */
Value scalar_like(Op *op, const char *name, Value like);

/* Whether the argument is a Python number rather than any kind of tensor. */
static inline bool is_python_number(const Arg *argument) {
  return argument->kind == TT_ARG_SCALAR && argument->is_number;
}

/* An op that is one formula of its operands. One of the functions is set. */
typedef struct Formula {
  const char *operands[MAX_OPERANDS];
  Value (*unary)(Builder *b, Value x);
  Value (*binary)(Builder *b, Value x, Value y);
  Value (*general)(Op *op, const Value *operands); /* may look at other arguments */
} Formula;

/* The rule's variant is its traits, and its data a Formula. */
void lower_formula(Op *op);

#define FORMULA_RULE(name, traits, ...)                           \
  {                                                               \
    name, lower_formula, traits, &(const Formula) { __VA_ARGS__ } \
  }
#define UNARY_RULE(name, traits, function) FORMULA_RULE(name, traits, {"self"}, .unary = (function))
#define BINARY_RULE(name, traits, function) \
  FORMULA_RULE(name, traits, {"self", "other"}, .binary = (function))
#define GENERAL_RULE(name, traits, function, ...) \
  FORMULA_RULE(name, traits, {__VA_ARGS__}, .general = (function))

#endif
