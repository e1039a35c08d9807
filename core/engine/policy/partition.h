/* Where a run of calls is divided into blocks.
 *
 * Each place gets a rank, a hash of the calls around it, and a block begins wherever the rank is
 * the lowest in its neighbourhood. That depends on nothing far away. So whatever repeats is divided
 * alike each time, and its blocks share programs: a model's layers or a loop's passes, nested or
 * alternating, in any batch and in any process. No period has to be found. */
#ifndef TT_ENGINE_POLICY_PARTITION_H
#define TT_ENGINE_POLICY_PARTITION_H

#include "engine/policy/history.h"

typedef struct Block {
  int count, weight; /* the first counts a record's members, where it has them */
  uint64_t kind;     /* a hash of its calls' structures */
  uint64_t sizes;    /* the same with their numbers */
  double bytes;      /* see Outline */
  int last_record;   /* of the batch, that it has some of */
} Block;

typedef VECTOR(Block) Blocks;

/* For a batch with an outline. No block holds two records that are known to change independently.
 * The caller frees the blocks, even after a failure. */
TtStatus partition(const History *history, const Batch *batch, Blocks *out_blocks);

#endif
