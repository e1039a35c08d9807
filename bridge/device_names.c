/* Tells Python when PyTorch is about to parse the device's name, so that it is registered only
 * then.
 *
 * PyTorch has no hook for this, and a name that is registered beforehand would make the device the
 * accelerator of every program. This is a library of its own, which needs nothing of PyTorch's. */
#include <string.h>

#include "base/imports.h"
#include "torchtpu.h"

/* c10::Device's constructor from a std::string, which starts with a pointer to its text. */
typedef void (*Parser)(void *device, const char *const *name);

static Parser parse;
static void (*on_name)(void);

static void tell_and_parse(void *device, const char *const *name) {
  if (strncmp(*name, "tpu", 3) == 0 && ((*name)[3] == '\0' || (*name)[3] == ':')) {
    void (*tell)(void) = __atomic_load_n(&on_name, __ATOMIC_ACQUIRE);
    if (tell) tell();
  }
  parse(device, name);
}

TT_API void watch_device_names(const char *symbol, Parser parser, void (*callback)(void)) {
  parse = parser;
  on_name = callback;
  imports_redirect(NULL, symbol, (uintptr_t)tell_and_parse);
}

TT_API void stop_watching_device_names(void) { __atomic_store_n(&on_name, NULL, __ATOMIC_RELEASE); }
