/* All that decides a program's machine code, other than its text and options. */
#ifndef TT_RUNTIME_CACHE_IDENTITY_H
#define TT_RUNTIME_CACHE_IDENTITY_H

#include "base/sha256.h"
#include "torchtpu.h"

/* Hashes the plugin's build, its flags, and the chip or the processor. Call it as the plugin
 * starts, which is when that reads its flags. `xla_flags` may be NULL. False if something cannot be
 * read. */
bool identify_compiler(const char *plugin_path, const TtDeviceInfo *info, const char *xla_flags,
                       Digest *out_identity);

#endif
