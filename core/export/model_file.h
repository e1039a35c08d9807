/* The parser of exported models. docs/export.md defines the format. It trusts no byte. */
#ifndef TT_EXPORT_MODEL_FILE_H
#define TT_EXPORT_MODEL_FILE_H

#include "base/memory.h"
#include "base/status.h"

enum { MODEL_HEADER_BYTES = 24 };

typedef struct ModelFile {
  TtModelInfo info;
  const TtModelTensor *weights;
  int weight_count;
  const char *checks;

  /* These point into the bytes that were parsed. */
  const char *cpu_text, *tpu_text;
  const void **weight_data;
} ModelFile;

/* Looks at the first MODEL_HEADER_BYTES, or fewer, of a file that has this size. */
TtStatus model_file_check_header(const uint8_t *bytes, size_t file_size);

/* The descriptions and the checks are copied to the arena. A bad file is a TT_VALUE_ERROR. */
TtStatus model_file_parse(const uint8_t *bytes, size_t size, Arena *arena, ModelFile *out_file);

/* The error for the check with this number, from 1. */
TtStatus model_file_fault(const ModelFile *file, int32_t number);

/* CRC-32, as zlib's. */
uint32_t model_file_checksum(const uint8_t *bytes, size_t size);

#endif
