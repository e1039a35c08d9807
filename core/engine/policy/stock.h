/* Stock kernels: bounds that follow from one op alone, so that programs can be made in advance. */
#ifndef TT_ENGINE_POLICY_STOCK_H
#define TT_ENGINE_POLICY_STOCK_H

#include "engine/policy/history.h"

/* For a batch with an outline. Gives NULL if it is not of a kind that has a stock kernel. */
TtStatus stock_bounds(const Batch *batch, Bounds **out_bounds);

/* Stock kernels are for one tensor each, so an op over a list is launched member by member. */
bool stock_needs_members(const Situation *situation, const Batch *batch);

#endif
