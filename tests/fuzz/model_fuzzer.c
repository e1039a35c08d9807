/* Exported models. The size and the checksum are put right, or no change would get past them. */
#include "export/model_file.h"
#include "fuzzer.h"
#include "runtime/compile/options.h"

static void use(const ModelFile *file, const uint8_t *end) {
  for (int i = 0; i < file->weight_count; i++)
    require(file->weights[i].bytes >= 0 &&
            file->weights[i].bytes <= end - (const uint8_t *)file->weight_data[i]);
  for (int32_t number = -1; number < 4; number++) tt_status_free(model_file_fault(file, number));
  CompileOptions options;
  if (succeeds_or_is(TT_VALUE_ERROR, options_encode(COMPILER_V6E, NULL, 0,
                                                    &(Module){(char *)file->tpu_text}, &options)))
    memory_free(options.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  enum { CHECKSUM_AT = 12, SIZE_AT = 16 };
  uint8_t *bytes = (uint8_t *)copy_of(data, size, 0);
  if (size >= MODEL_HEADER_BYTES) {
    uint32_t checksum = model_file_checksum(bytes + MODEL_HEADER_BYTES, size - MODEL_HEADER_BYTES);
    memcpy(bytes + CHECKSUM_AT, &checksum, sizeof checksum);
    memcpy(bytes + SIZE_AT, &(uint64_t){size}, sizeof(uint64_t));
  }
  Arena arena = {0};
  ModelFile file;
  if (succeeds_or_is(TT_VALUE_ERROR, model_file_parse(bytes, size, &arena, &file)))
    use(&file, bytes + size);
  arena_deinitialize(&arena);
  memory_free(bytes);
  return 0;
}
