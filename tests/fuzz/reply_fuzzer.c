/* The compiler's protobuf description of a program, and the estimate that is made of it. */
#include "fuzzer.h"
#include "runtime/offline/estimate.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  TtEstimate estimate = {.flops = -1, .bytes_accessed = -1};
  Bytes reply = {(const char *)data, size};
  if (succeeds_or_is(TT_RUNTIME_ERROR, estimate_work(reply, chip_of(TPU_V6E), &estimate)))
    require(estimate.overlapped_collectives <= estimate.collectives);
  return 0;
}
