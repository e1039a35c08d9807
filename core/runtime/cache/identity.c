#define _GNU_SOURCE
#include "runtime/cache/identity.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"

static void add_string(Sha256 *hash, const char *string) {
  sha256_add_field(hash, string, strlen(string));
}

static void add_number(Sha256 *hash, int64_t number) { sha256_add(hash, &number, sizeof number); }

/* A plugin has hundreds of megabytes, may have no build id or version, and has another date on each
 * host. So we take its size and evenly spaced blocks, from the first to the last. A small file is
 * taken whole. */
static bool add_file(Sha256 *hash, const char *path) {
  enum { BLOCKS = 128, BLOCK_BYTES = 4096 };
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  struct stat facts = {0};
  bool is_read = fstat(file, &facts) == 0;
  add_number(hash, facts.st_size);
  off_t last = facts.st_size > BLOCK_BYTES ? facts.st_size - BLOCK_BYTES : 0;
  for (int i = 0; is_read && i < BLOCKS; i++) {
    char block[BLOCK_BYTES];
    ssize_t size = pread(file, block, sizeof block, last * i / (BLOCKS - 1));
    is_read = size >= 0;
    if (is_read) sha256_add_field(hash, block, (size_t)size);
  }
  close(file);
  return is_read;
}

static void add_flags(Sha256 *hash, const char *flags) {
  add_string(hash, flags ? flags : "");
  if (flags) add_file(hash, flags); /* XLA also takes the name of a file of flags */
}

static bool describes_instructions(const char *line) {
  static const char *const fields[] = {"vendor_id", "cpu family",      "model\t", "flags",
                                       "Features",  "CPU implementer", "CPU part"};
  for (int i = 0; i < COUNT_OF(fields); i++)
    if (strncmp(line, fields[i], strlen(fields[i])) == 0) return true;
  return false;
}

static bool add_processor(Sha256 *hash) {
  FILE *file = fopen("/proc/cpuinfo", "re");
  if (!file) return false;
  bool is_known = false;
  char line[8192];
  while (fgets(line, sizeof line, file) && line[0] != '\n') {
    if (!describes_instructions(line)) continue;
    add_string(hash, line);
    is_known = true;
  }
  (void)fclose(file);
  /* XLA splits loops among as many threads as it may run. */
  cpu_set_t cores;
  add_number(hash, sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 0);
  return is_known;
}

bool identify_compiler(const char *plugin_path, const TtDeviceInfo *info, const char *xla_flags,
                       Digest *out_identity) {
  Sha256 hash = sha256_begin();
  add_string(&hash, info->platform);
  add_string(&hash, info->kind);
  /* Without a client, libtpu may word its version otherwise. Its file tells the build. */
  add_string(&hash, strcmp(info->platform, "tpu") == 0 ? "" : info->version);
  add_number(&hash, info->api_major);
  add_number(&hash, info->api_minor);
  add_flags(&hash, xla_flags);
  add_flags(&hash, getenv("LIBTPU_INIT_ARGS"));
  if (!add_file(&hash, plugin_path)) return false;
  if (strcmp(info->platform, "cpu") == 0 && !add_processor(&hash)) return false;
  *out_identity = sha256_end(&hash);
  return true;
}
