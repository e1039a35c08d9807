#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Room for size more characters and a NUL, or NULL. */
static char *reserve(Text *text, size_t size) {
  size_t wanted = (size_t)text->characters.count + size + 1;
  if (wanted > INT_MAX || !VECTOR_RESERVE(&text->characters, (int)wanted)) text->failed = true;
  return text->failed ? NULL : text->characters.items + text->characters.count;
}

void text_append_bytes(Text *text, const void *bytes, size_t size) {
  char *end = reserve(text, size);
  if (!end || !size) return;
  memcpy(end, bytes, size);
  text->characters.count += (int)size;
}

void text_append(Text *text, const char *string) {
  text_append_bytes(text, string, strlen(string));
}

/* Programs are mostly numbers, and printf would be most of the time spent printing them. */
void text_append_int(Text *text, int64_t number) {
  char digits[20];
  size_t first = sizeof digits;
  uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
  do {
    digits[--first] = (char)('0' + rest % 10);
    rest /= 10;
  } while (rest);
  if (number < 0) digits[--first] = '-';
  text_append_bytes(text, digits + first, sizeof digits - first);
}

void text_format(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(NULL, 0, format, arguments);
  va_end(arguments);
  char *end = length < 0 ? NULL : reserve(text, (size_t)length);
  if (!end) return;
  va_start(arguments, format);
  text->characters.count += vsnprintf(end, (size_t)length + 1, format, arguments);
  va_end(arguments);
}

TtStatus text_finish(Text *text, char **out_string) {
  char *end = reserve(text, 0);
  if (!end) {
    text_deinitialize(text);
    return status_no_memory();
  }
  *end = '\0';
  *out_string = text->characters.items;
  *text = (Text){0};
  return NULL;
}

void text_deinitialize(Text *text) {
  memory_free(text->characters.items);
  *text = (Text){0};
}

void tt_text_free(char *text) { memory_free(text); }
