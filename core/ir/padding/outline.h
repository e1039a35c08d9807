/* A graph taken apart into its structure and its numbers: sizes, offsets and constants. Two
 * graphs of one structure differ in nothing but those numbers, place for place. */
#ifndef TT_IR_PADDING_OUTLINE_H
#define TT_IR_PADDING_OUTLINE_H

#include "base/memory.h"
#include "ir/graph.h"

typedef enum NumberKind {
  NUMBER_SIZE,
  NUMBER_BITS,   /* an offset, or a constant's bits */
  NUMBER_DOUBLE, /* the bits of a float64, which a TPU cannot make from an integer */
  NUMBER_TABLE,  /* the hash of a vector of 32-bit constants, whose length is the number before */
  NUMBER_DOUBLE_TABLE,
} NumberKind;

typedef struct Number {
  int64_t value;
  NumberKind kind;
  Value node; /* of a table */
} Number;

static inline bool is_table(NumberKind kind) { return kind >= NUMBER_TABLE; }

/* The numbers go node by node: its sizes, then a slice's starts, a pad's low edges or a constant.
 */
typedef struct Outline {
  uint64_t structure;
  const Number *numbers;
  int count;
  int node_count; /* this and the rest are of the plain form, where a tuned kernel is offered */
  double work;
  double bytes; /* of all that it computes: the most memory that it could need */
} Outline;

TtStatus graph_outline(const Graph *graph, Arena *arena, Outline *out_outline);

/* The elements of one of the graph's tables. */
const void *graph_table(const Graph *graph, Number table);

/* A rough cost, in units of one elementwise operation on one element. */
double graph_work(const Graph *graph);

/* Of the inputs that it gives back with a few rows changed, as a step does its KV cache. */
double graph_untouched_elements(const Graph *graph);

/* The same, for only what the compiler makes machine code for. Libraries do the rest. */
double graph_generated_work(const Graph *graph);

#endif
