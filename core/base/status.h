/* Making the errors that torchtpu.h hands out. */
#ifndef TT_BASE_STATUS_H
#define TT_BASE_STATUS_H

#include <assert.h>
#include <stdarg.h>

#include "torchtpu.h"

#define PRINTF_LIKE(format_index, first_index) \
  __attribute__((format(printf, format_index, first_index)))

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Returns from the caller if the expression fails. */
#define TRY(expression)            \
  do {                             \
    TtStatus tried = (expression); \
    if (tried) return tried;       \
  } while (0)

/* These never return NULL: short of memory, they return an error that says so. */
TtStatus status_create(TtCode code, const char *format, ...) PRINTF_LIKE(2, 3);
TtStatus status_create_v(TtCode code, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
TtStatus status_copy(TtStatus status);

/* Consumes status and returns "context: its message". NULL stays NULL. */
TtStatus status_prefix(TtStatus status, const char *format, ...) PRINTF_LIKE(2, 3);

/* Returns the first failure and frees the other. */
TtStatus status_first(TtStatus first, TtStatus second);

static inline bool is_interruption(TtStatus status) {
  return status && tt_status_code(status) == TT_INTERRUPTED;
}

/* The host is out of memory. Gives the size that was refused, if there is room to say it. */
TtStatus status_no_memory(void) __attribute__((returns_nonnull));
bool status_is_no_memory(TtStatus status); /* whether it is that, with or without a prefix */

#endif
