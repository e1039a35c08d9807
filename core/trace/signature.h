/* Signatures, and the cache of fragments that they are the keys of.
 *
 * A signature holds all of a call but its scalars' values and its tensors' offsets. Those are
 * run-time inputs unless the lowering looked at them, and then its guards say so. */
#ifndef TT_TRACE_SIGNATURE_H
#define TT_TRACE_SIGNATURE_H

#include "ops/fragment.h"

/* Zero is empty, and one may be used for call after call. */
typedef struct Signature {
  VECTOR(int64_t) words;
  Operands operands;
} Signature;

TtStatus signature_describe(Signature *signature, const TtCall *call);
void signature_deinitialize(Signature *signature);

/* Finds the fragment that fits, lowering one if there is none. It is borrowed from the cache. */
TtStatus fragments_obtain(Signature *signature, Fragment **out_fragment);

/* Takes over the reference, even on failure. The fragment then goes before those that are there. */
TtStatus fragments_add(const Signature *signature, Fragment *fragment);

#endif
