/* Deciding when batches that differ only in their numbers share a bounded program.
 *
 * Padding wastes work and a compile costs time, so waste is tolerated until it has added up to
 * about the price of the compile that would end it. Both are reckoned from the graphs, never timed.
 */
#ifndef TT_TRACE_KIN_H
#define TT_TRACE_KIN_H

#include "trace/batch.h"

/* Costs are in compiles of one record, which take the CPU plugin about 6 ms. */
#define LAUNCH_PRICE 0x1p-5
#define REPAD_PRICE 0x1p-21 /* of one element */
static inline double compile_price(const Batch *batch) { return batch->end.record + 4; }

double work_price(double work); /* in the units of graph_work */

/* Bounds that some batch of a family gave rise to. */
typedef struct Member Member;

/* For a batch that no exact plan serves. Gives NULL if it should have one. The member is borrowed
 * until the next call. */
TtStatus kin_choose(Batch *batch, Member **out_member);

const Bounds *member_bounds(const Member *member);
uint32_t member_id(const Member *member); /* never reused */

/* Its program cannot be built or does not fit, so the batches that it admits get exact ones. */
void member_give_up(Member *member);

void kin_clear(void);

#endif
