/* Checks for the core's tests. A test's main ends with `return check_summary();`.
 * Each check gives whether it held, and may be made from any thread. */
#ifndef TT_TESTS_CHECK_H
#define TT_TESTS_CHECK_H

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "torchtpu.h"

#define CHECK(condition) check_record((condition), __FILE__, __LINE__, #condition, "")

/* Both consume the status. CHECK_FAILS wants this code, and a message that holds this text. */
#define CHECK_OK(status) check_status((status), TT_OK, "", __FILE__, __LINE__, #status)
#define CHECK_FAILS(status, code, text) \
  check_status((status), (code), (text), __FILE__, __LINE__, #status)

static atomic_int checks_passed, checks_failed;

static inline bool check_record(bool held, const char *file, int line, const char *expression,
                                const char *detail) {
  atomic_fetch_add(held ? &checks_passed : &checks_failed, 1);
  if (!held) (void)fprintf(stderr, "%s:%d: failed: %s %s\n", file, line, expression, detail);
  return held;
}

static inline bool check_status(TtStatus status, TtCode code, const char *text, const char *file,
                                int line, const char *expression) {
  const char *message = tt_status_message(status);
  bool held = tt_status_code(status) == code && strstr(message, text) != NULL;
  check_record(held, file, line, expression, status ? message : "succeeded");
  tt_status_free(status);
  return held;
}

static inline int check_summary(void) {
  printf("%d passed, %d failed\n", atomic_load(&checks_passed), atomic_load(&checks_failed));
  return atomic_load(&checks_failed) != 0;
}

#endif
