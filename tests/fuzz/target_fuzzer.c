/* The names of TPU targets, and the line of a program that places it on a slice. */
#include "cost/targets.h"
#include "fuzzer.h"
#include "runtime/compile/options.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *text = copy_of(data, size, 1);
  Target target, again;
  if (succeeds_or_is(TT_VALUE_ERROR, target_parse(text, &target)))
    require(!target_parse(target.name, &again) && !strcmp(again.topology, target.topology));
  CompileOptions options;
  if (succeeds_or_is(TT_VALUE_ERROR,
                     options_encode(COMPILER_V5E, text, 0, &(Module){text}, &options)))
    memory_free(options.bytes);
  memory_free(text);
  return 0;
}
