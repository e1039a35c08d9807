/* A graph taken apart into its structure and its numbers: sizes, offsets and scalar constants. Two
 * graphs of one structure differ in nothing but those numbers, place for place. */
#ifndef TT_IR_OUTLINE_H
#define TT_IR_OUTLINE_H

#include "base/memory.h"
#include "ir/graph.h"

typedef enum NumberKind {
  NUMBER_SIZE,
  NUMBER_BITS,   /* an offset, or a constant's bits */
  NUMBER_DOUBLE, /* the bits of a float64, which a TPU cannot make from an integer */
} NumberKind;

typedef struct Number {
  int64_t value;
  NumberKind kind;
} Number;

/* The numbers go node by node: its sizes, then a slice's starts, a pad's low edges or a constant.
 */
typedef struct Outline {
  uint64_t structure;
  const Number *numbers;
  int count;
  double work;
} Outline;

TtStatus graph_outline(const Graph *graph, Arena *arena, Outline *out_outline);

/* A rough cost, in units of one elementwise operation on one element. */
double graph_work(const Graph *graph);

#endif
