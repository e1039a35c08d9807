/* Text that grows. Zero is empty. Running out of memory is sticky, and shows in text_finish. */
#ifndef TT_BASE_TEXT_H
#define TT_BASE_TEXT_H

#include "base/memory.h"
#include "base/status.h"

typedef struct Text {
  VECTOR(char) characters;
  bool failed;
} Text;

void text_append(Text *text, const char *string);
void text_append_bytes(Text *text, const void *bytes, size_t size);
void text_append_int(Text *text, int64_t number);
void text_format(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);

/* Hands over the NUL-terminated string, for memory_free, and leaves the text empty. */
TtStatus text_finish(Text *text, char **out_string);
void text_deinitialize(Text *text);

#endif
