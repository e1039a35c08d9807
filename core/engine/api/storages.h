/* Storages, and their transfers to and from the host. */
#ifndef TT_ENGINE_API_STORAGES_H
#define TT_ENGINE_API_STORAGES_H

#include "engine/api/engine.h"

/* Copies a value to the host, cut or continued with zeros to `bytes`; a NULL cell is all zeros.
 * Gives up the lock while it waits. */
TtStatus read_cell(Engine *engine, Cell *cell, void *out_data, int64_t bytes);

static inline TtStorage *new_storage(Engine *engine, const TtTrace *trace, int64_t bytes) {
  return storage_create(&engine->heap, bytes, engine->situation.history.step,
                        trace ? trace->id : 0);
}

#endif
