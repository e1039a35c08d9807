/* A batch taken apart into its structure and its numbers, as outline.h does for one graph. */
#ifndef TT_TRACE_SURVEY_H
#define TT_TRACE_SURVEY_H

#include "trace/recording.h"

/* Zero is empty, and one may be used for batch after batch. */
typedef struct Survey {
  VECTOR(uint64_t) key;
  VECTOR(Number) numbers;

  /* Where the numbers of each begin: a cell's sizes, and a record's outline. */
  VECTOR(int) inputs, records, outputs;
  double work;
} Survey;

struct Batch;

/* Fills in batch->survey. */
TtStatus survey_take(struct Batch *batch);

#endif
