/* From a program's text to a loaded executable: by way of the disk cache, or else the compiler. */
#ifndef TT_RUNTIME_COMPILE_COMPILER_H
#define TT_RUNTIME_COMPILE_COMPILER_H

#include "runtime/compile/options.h"
#include "runtime/pjrt/device.h"

Compiler compiler_of(const Device *device);

/* Takes none of the device's locks, so other threads go on launching and compiling. */
TtStatus compiler_load(Device *device, const Module *module, PJRT_LoadedExecutable **out_loaded,
                       Origin *out_origin);

/* The disk cache's key for a program. */
Digest compiler_key(const Digest *identity, CompileOptions options, const char *text);

TtStatus compiler_save(const PJRT_Api *api, PJRT_Executable *executable, TtCache *cache,
                       const Digest *key);

#endif
