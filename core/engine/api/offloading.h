/* Reads for which the host does not wait: see tt_storage_read_later. */
#ifndef TT_ENGINE_API_OFFLOADING_H
#define TT_ENGINE_API_OFFLOADING_H

#include "engine/api/engine.h"

/* The first takes over the loan, unless it fails. The second follows it, and may cut or wait. */
TtStatus add_late_read(Engine *engine, Download download);
TtStatus pace_late_reads(Engine *engine);

/* Waits for all of them, and cuts first if one needs that. */
TtStatus finish_late_reads(Engine *engine);

/* Makes it safe to upload these bytes. If they are all that one read is still to write, that
 * read's cell is given instead, and otherwise NULL. */
TtStatus settle_late_reads(Engine *engine, const void *data, int64_t bytes, Cell **out_cell);

#endif
