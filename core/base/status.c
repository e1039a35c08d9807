#include "base/status.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"

struct TtError {
  TtCode code;
  const char *message;
};

static struct TtError no_memory = {TT_OUT_OF_MEMORY, "the host is out of memory"};

TtStatus status_no_memory(void) {
  size_t bytes = memory_refused_bytes();
  if (!bytes) return &no_memory;
  return status_create(TT_OUT_OF_MEMORY, "%s: tried to allocate %zu bytes", no_memory.message,
                       bytes);
}

bool status_is_no_memory(TtStatus status) {
  return status && strstr(status->message, no_memory.message);
}

TtStatus status_create_v(TtCode code, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  int length = vsnprintf(NULL, 0, format, again);
  va_end(again);
  TtStatus status = length < 0 ? NULL : memory_allocate(sizeof *status + (size_t)length + 1);
  if (!status) return &no_memory;
  char *message = (char *)(status + 1);
  (void)vsnprintf(message, (size_t)length + 1, format, arguments);
  *status = (struct TtError){code, message};
  return status;
}

TtStatus status_create(TtCode code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  TtStatus status = status_create_v(code, format, arguments);
  va_end(arguments);
  return status;
}

TtStatus status_copy(TtStatus status) { return status_create(status->code, "%s", status->message); }

TtStatus status_prefix(TtStatus status, const char *format, ...) {
  if (!status) return NULL;
  va_list arguments;
  va_start(arguments, format);
  TtStatus context = status_create_v(status->code, format, arguments);
  va_end(arguments);
  if (context == &no_memory) return status;
  TtStatus whole = status_create(status->code, "%s: %s", context->message, status->message);
  tt_status_free(context);
  tt_status_free(status);
  return whole;
}

TtStatus status_first(TtStatus first, TtStatus second) {
  if (!first) return second;
  tt_status_free(second);
  return first;
}

TtCode tt_status_code(TtStatus status) { return status ? status->code : TT_OK; }

const char *tt_status_message(TtStatus status) { return status ? status->message : ""; }

void tt_status_free(TtStatus status) {
  if (status != &no_memory) memory_free(status);
}
