/* Finds the work on a projection to a wide vocabulary that could go a few rows at a time.
 *
 * The projection has a row for each token and a column for each word. Its logits are followed
 * through elementwise ops, reshapes and one slice of the rows, as for a shift, to the sums and
 * products that take them back to a small size. Those ends are all that the rest of the graph
 * needs.
 */
#ifndef TT_IR_MEMORY_LOGITS_H
#define TT_IR_MEMORY_LOGITS_H

#include "ir/node.h"

typedef enum Part {
  PART_NONE,
  PART_WIDE,        /* a number for each row and word */
  PART_ROW,         /* a number for each row, which follows from the next kind */
  PART_ROW_END,     /* a reduction over the words, or a choice of one */
  PART_ROW_PRODUCT, /* a dot over the words, as for the gradient of the projection's input */
  PART_COLUMN_END,  /* a sum or a dot over the rows, as for the gradients of its weight and bias */
} Part;

/* How a value's elements stand for rows and words. Its other axes list the rows in order. */
typedef struct Layout {
  int word_axis;
  bool is_sliced; /* it has only the rows of the slice */
} Layout;

/* A loss whose gradient depends on the loss itself needs two passes over the rows. */
enum { MAX_PASSES = 2 };

typedef struct LogitsUse {
  Part part;
  Layout layout;  /* of an end, that of its wide operand */
  bool is_stored; /* it is wide, and something needs all of it */
  int pass;       /* the first that can compute its rows, counting from 1 */
  int after;      /* the last pass whose ends it needs */
} LogitsUse;

typedef struct Logits {
  Value projection;
  int64_t rows, words, depth;
  Dims whole, starts, sizes; /* of the slice, if there is one, without the axis of the words */
  LogitsUse *uses;           /* one for each node */
  int pass_count;
  Value last_ends[MAX_PASSES]; /* a pass can run once the graph has come this far */
} Logits;

/* Whether a projection of these sizes is large enough to gain. */
bool logits_are_worth_chunks(int64_t rows, int64_t words, int64_t depth);

bool graph_has_wide_projection(const Graph *graph);

/* `uses` has room for all the nodes. False if there are no such logits. */
bool logits_find(const Graph *graph, LogitsUse *uses, Logits *out_logits);

/* Where the words' axis goes in a reshape or a transposition. Negative if the rows' order is lost.
 */
int axis_after_reshape(Dims from, int axis, Dims to);
int axis_after_transpose(Dims permutation, int axis);

/* Whether it reduces one operand with a plain combiner. */
bool is_plain_reduction(const Node *nodes, const Node *node);

/* Whether a gather or a scatter has one place along the axis for each row, in the rows' order. */
bool indexes_each_row_once(const Node *nodes, const Node *node, int axis);

static inline bool is_end(Part part) { return part >= PART_ROW_END; }

static inline bool maps_each_element(const Node *node) {
  return prim_facts[node->prim].kinds || node->prim == PRIM_SELECT || node->prim == PRIM_CONVERT;
}

#endif
