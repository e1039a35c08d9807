/* The life of an op call: find its fragment, record it, hand out its results, and perhaps cut. */
#ifndef TT_ENGINE_API_CALLS_H
#define TT_ENGINE_API_CALLS_H

#include "engine/api/engine.h"

/* As tt_call, with the lock held. */
TtStatus call_op(Engine *engine, const TtCall *call, TtResults *out_results);

#endif
