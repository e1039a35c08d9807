#include "runtime/cpu/tuning.h"

#include <ctype.h>
#include <string.h>

#include "base/text.h"

#define LLVM_OPTIONS "--xla_backend_extra_options"

/* LLVM would write each loop out many times, and then reorder all that code. Without that a full
 * compile takes up to a third less time, and steps are as fast, since memory bounds their loops.
 * Pooling does gain from having its short loops written out. */
static const char ours[] = LLVM_OPTIONS
    "=-force-vector-interleave=1,-enable-epilogue-vectorization=false,-unroll-runtime=false,"
    "-unroll-allow-partial=false,-unroll-full-max-count=4,-enable-misched=false";

TtStatus tuning_add_flags(const char *users_flags, char **out_flags) {
  *out_flags = NULL;
  const char *theirs = users_flags ? users_flags : "";
  while (isspace((unsigned char)*theirs)) theirs++;
  bool names_a_file = *theirs && *theirs != '-';
  if (names_a_file || strstr(theirs, LLVM_OPTIONS)) return NULL;
  Text flags = {0};
  text_format(&flags, "%s %s", ours, theirs);
  return text_finish(&flags, out_flags);
}
