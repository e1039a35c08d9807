/* Launches on a device that has dropped its data: see tt_drop_data. */
#ifndef TT_ENGINE_LAUNCH_SHAPES_ONLY_H
#define TT_ENGINE_LAUNCH_SHAPES_ONLY_H

#include "engine/program/program.h"

/* Takes no donation. Scripts branch on masks, counts and indices, so those that need no dropped
 * input are really computed. */
TtStatus shapes_only_launch(Device *device, const TtProgram *program, Buffer *const *inputs,
                            Buffer **out_outputs);

#endif
