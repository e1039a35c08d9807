/* Changes where a loaded library's calls to another library lead. */
#ifndef TT_BASE_IMPORTS_H
#define TT_BASE_IMPORTS_H

#include <stdint.h>

/* Acts on the library that holds `address`, or on every library if that is NULL. A library that
 * defines the function itself keeps it. */
void imports_redirect(const void *address, const char *name, uintptr_t function);

#endif
