/* From a program's text to a loaded executable: by way of the disk cache, or else the compiler. */
#ifndef TT_RUNTIME_COMPILER_H
#define TT_RUNTIME_COMPILER_H

#include "runtime/device.h"

/* Takes none of the device's locks, so other threads go on launching and compiling. */
TtStatus compiler_load(Device *device, const char *text, PJRT_LoadedExecutable **out_loaded,
                       Origin *out_origin);

#endif
