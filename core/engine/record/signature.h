/* Signatures, and the cache of fragments that they are the keys of.
 *
 * A signature holds all of a call but its scalars' values and its tensors' offsets. Those are
 * run-time inputs unless the lowering looked at them, and then its guards say so. */
#ifndef TT_ENGINE_RECORD_SIGNATURE_H
#define TT_ENGINE_RECORD_SIGNATURE_H

#include "base/map.h"
#include "engine/values/storage.h"

/* Zero is empty, and one may be used for call after call. */
typedef struct Signature {
  VECTOR(int64_t) words;
  Operands operands;
} Signature;

TtStatus signature_describe(Signature *signature, Heap *heap, const TtCall *call, bool check_nans);
void signature_deinitialize(Signature *signature);

enum { MAX_FRAGMENTS = 1 << 15 };

/* Zero is empty. */
typedef struct Fragments {
  Map lists; /* from a signature to its fragments, newest first */
  int64_t count, node_count;
  uint32_t last_id;

  /* Room for more signatures is earned by those that come back after being dropped, and by those
   * that a plan is keyed on. So shapes that never recur do not fill the memory. */
  size_t earned_room;
  uint32_t past_hashes[2 * MAX_FRAGMENTS];

  /* Views whose offsets have been a loop's counter. They will be in a storage of another size too.
   */
  uint64_t moving_views[256];
} Fragments;

/* Finds the fragment that fits, lowering one if there is none. It is borrowed from the cache. */
TtStatus fragments_obtain(Fragments *fragments, Signature *signature, uint64_t step,
                          Fragment **out_fragment);

/* Takes over the reference, even on failure. The fragment then goes before those that are there. */
TtStatus fragments_add(Fragments *fragments, const Signature *signature, uint64_t step,
                       Fragment *fragment);

#endif
