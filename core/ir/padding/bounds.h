/* Which of some graphs' numbers vary from one occasion to the next, and within what bounds.
 *
 * Nothing is symbolic. Numbers that were equal on every occasion are one variable, whose value is
 * read from the graphs at hand, and an occasion that breaks an equality does not fit. */
#ifndef TT_IR_PADDING_BOUNDS_H
#define TT_IR_PADDING_BOUNDS_H

#include "ir/padding/outline.h"

enum {
  MAX_FACTORS = 8,
  /* Sizes this close, as a cache's length before and after a token, share a bound. They then
   * outgrow it together, and one step's output is the next one's input as it is. */
  NEIGHBOURHOOD = 4,
};

/* A fixed size if positive, and otherwise the variable of that number, negated. */
typedef int64_t Extent;

typedef struct Variable {
  int position;        /* of one number that it stands for */
  int64_t bound;       /* of a size; zero for any other number */
  int64_t given_bound; /* set by hand, before bounds_settle; zero for none */
  int table_start;     /* of a table, among those of its kind */

  /* A size that a reshape merges or splits is kept as its factors, each padded by itself, so that
   * the reshape still moves nothing. Its bound is the product of theirs. */
  int factor_count;
  Extent factors[MAX_FACTORS];
} Variable;

typedef struct Bounds {
  int count;
  Number *numbers;                /* those of the occasion that it was made for */
  int *variable_at;               /* for each number; zero if it is fixed */
  VECTOR(Variable) variables;     /* the first is unused */
  int table_words, table_doubles; /* the padded lengths of the tables that vary, added up */
} Bounds;

/* The least general bounds that cover both the numbers and, if given, the earlier bounds. Before
 * use, pass each graph to bounds_find_factors and then call bounds_settle. */
TtStatus bounds_create(const Number *numbers, int count, const Bounds *earlier,
                       Bounds **out_bounds);
void bounds_release(Bounds *bounds);

/* `position` is that of the graph's first number. */
TtStatus bounds_find_factors(Bounds *bounds, const Graph *graph, int position);

/* Chooses the bounds: for the numbers at hand, and no lower than `at_least` needs, if given. False
 * if a size is empty, or too large to count in 32 bits. */
bool bounds_settle(Bounds *bounds, const Number *at_least);

/* Raises settled bounds to those of earlier ones of the same structure. False as bounds_settle. */
bool bounds_raise(Bounds *bounds, const Bounds *earlier);

/* How many of the numbers break what is fixed, or equal. */
int bounds_count_misfits(const Bounds *bounds, const Number *numbers);

/* For numbers with no misfit: whether every size is in range and is the product of its factors. */
bool bounds_admit(const Bounds *bounds, const Number *numbers);

/* For settled bounds of one structure: whether they give the same program. */
bool bounds_are_alike(const Bounds *first, const Bounds *second);

/* Whether these numbers by themselves would get a lower bound. */
bool bounds_are_loose(const Bounds *bounds, const Number *numbers);

Extent bounds_extent(const Bounds *bounds, int position);
int64_t bounds_padded_size(const Bounds *bounds, Extent extent);
Dims bounds_padded_shape(const Bounds *bounds, int position, int rank);

#endif
