/* A temporary folder for a test's files. */
#ifndef TT_TESTS_SCRATCH_H
#define TT_TESTS_SCRATCH_H

#include <stdlib.h>
#include <sys/stat.h>

#include "check.h"

typedef struct Path {
  char text[256];
} Path;

/* Remembers what it made, so that it can remove it. */
typedef struct Scratch {
  Path made[64];
  int count;
} Scratch;

static inline const char *scratch_create(Scratch *scratch) {
  *scratch = (Scratch){.made = {{"/tmp/torchtpu-test-XXXXXX"}}, .count = 1};
  if (!mkdtemp(scratch->made[0].text)) abort();
  return scratch->made[0].text;
}

static inline const char *scratch_path(Scratch *scratch, const char *folder, const char *name) {
  Path path;
  if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
    abort();
  scratch->made[scratch->count] = path;
  return scratch->made[scratch->count++].text;
}

static inline const char *scratch_folder(Scratch *scratch, const char *folder, const char *name) {
  const char *path = scratch_path(scratch, folder, name);
  if (mkdir(path, 0700) != 0) abort();
  return path;
}

static inline const char *scratch_file(Scratch *scratch, const char *folder, const char *name,
                                       const void *bytes, size_t size) {
  const char *path = scratch_path(scratch, folder, name);
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(bytes, 1, size, file) != size || fclose(file) != 0) abort();
  return path;
}

static inline void scratch_remove(Scratch *scratch) {
  while (scratch->count) CHECK(remove(scratch->made[--scratch->count].text) == 0);
}

#endif
