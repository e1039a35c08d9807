/* What the libFuzzer targets share. `make fuzz` runs them. */
#ifndef TT_TESTS_FUZZER_H
#define TT_TESTS_FUZZER_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/status.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void require(bool holds) {
  if (!holds) abort();
}

/* Consumes the status, and tells whether it was a success. */
static inline bool succeeds_or_is(TtCode code, TtStatus status) {
  require(!status || (tt_status_code(status) == code && *tt_status_message(status)));
  tt_status_free(status);
  return !status;
}

/* With `extra` zero bytes after it, and no more, so that a read past them is seen. */
static inline char *copy_of(const uint8_t *data, size_t size, size_t extra) {
  char *copy = memory_zeroed(size + extra);
  require(copy != NULL);
  return memcpy(copy, data, size);
}

#endif
