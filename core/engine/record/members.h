/* A large call stands for many small ones, its members: an optimizer for the update of each tensor,
 * and a compiled graph for its ops. Recording it as one is quick, but it could then share no part
 * of its program. So a batch that runs as blocks has such records replaced by their members. */
#ifndef TT_ENGINE_RECORD_MEMBERS_H
#define TT_ENGINE_RECORD_MEMBERS_H

#include "engine/record/recording.h"

/* Gives the fragment its members, with their outlines, if it has any. Members that are
 * equal are one fragment, with an id after `last_id`. */
TtStatus members_find(Fragment *fragment, uint32_t *last_id);

/* Among the first `count` records. A failure changes nothing. */
TtStatus members_replace_records(Recording *recording, int count);

#endif
