/* Stock kernels: bounds that follow from one op alone, so that programs can be made in advance. */
#ifndef TT_TRACE_STOCK_H
#define TT_TRACE_STOCK_H

#include "trace/batch.h"

/* For a surveyed batch. Gives NULL if it is not of a kind that has a stock kernel. */
TtStatus stock_bounds(const Batch *batch, Bounds **out_bounds);

#endif
