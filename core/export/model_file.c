#include "export/model_file.h"

#include <inttypes.h>
#include <string.h>

#include "base/dims.h"
#include "base/dtype.h"

enum { NEWEST_VERSION = 1, WEIGHT_ALIGNMENT = 64 };
enum { MAGIC_BYTES = 8, VERSION_AT = 8, CHECKSUM_AT = 12, SIZE_AT = 16 };

static uint64_t little_endian(const uint8_t *bytes, int count) {
  uint64_t number = 0;
  while (count--) number = number << 8 | bytes[count];
  return number;
}

/* Takes eight bytes at a time, since weights run to gigabytes. */
uint32_t model_file_checksum(const uint8_t *bytes, size_t size) {
  uint32_t tables[8][256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t remainder = byte;
    for (int table = 0; table < 8; table++) {
      for (int bit = 0; bit < 8; bit++)
        remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320U : 0);
      tables[table][byte] = remainder;
    }
  }
  uint32_t sum = UINT32_MAX;
  for (; size >= 8; size -= 8, bytes += 8) {
    uint64_t word = little_endian(bytes, 8) ^ sum;
    sum = 0;
    for (int i = 0; i < 8; i++) sum ^= tables[7 - i][word >> 8 * i & 0xff];
  }
  for (; size; size--, bytes++) sum = sum >> 8 ^ tables[0][(sum ^ *bytes) & 0xff];
  return ~sum;
}

TtStatus model_file_check_header(const uint8_t *bytes, size_t file_size) {
  if (file_size < MAGIC_BYTES || memcmp(bytes, "TORCHTPU", MAGIC_BYTES) != 0)
    return status_create(TT_VALUE_ERROR, "it is not a model that torchtpu exported");
  if (file_size < MODEL_HEADER_BYTES)
    return status_create(TT_VALUE_ERROR, "it is truncated inside its header");
  uint64_t version = little_endian(bytes + VERSION_AT, 4);
  uint64_t size = little_endian(bytes + SIZE_AT, 8);
  if (!version) return status_create(TT_VALUE_ERROR, "it is damaged: its version is 0");
  if (version > NEWEST_VERSION)
    return status_create(TT_VALUE_ERROR,
                         "it has format version %" PRIu64
                         ", and this torchtpu reads up to version %d. Upgrade torchtpu.",
                         version, NEWEST_VERSION);
  if (size == file_size) return NULL;
  return status_create(TT_VALUE_ERROR, "it is %s: it has %zu bytes, and should have %" PRIu64,
                       size > file_size ? "truncated" : "damaged", file_size, size);
}

/* The first failure sticks. From then on numbers read as zero, and strings as empty. */
typedef struct Reader {
  const uint8_t *bytes;
  size_t size, position;
  Arena *arena;
  TtStatus failure;
} Reader;

static bool expect(Reader *reader, bool condition, const char *fault) {
  if (!condition && !reader->failure)
    reader->failure =
        status_create(TT_VALUE_ERROR, "it is malformed: %s (at byte %zu)", fault, reader->position);
  return !reader->failure;
}

static void *allocated(Reader *reader, void *memory) {
  if (!memory) reader->failure = status_first(reader->failure, status_no_memory());
  return memory;
}

static const uint8_t *take(Reader *reader, uint64_t count) {
  if (!expect(reader, count <= reader->size - reader->position, "a part runs past the end"))
    return NULL;
  reader->position += count;
  return reader->bytes + reader->position - count;
}

static uint64_t read_number(Reader *reader, uint64_t highest) {
  const uint8_t *bytes = take(reader, 8);
  uint64_t number = bytes ? little_endian(bytes, 8) : 0;
  return expect(reader, number <= highest, "a number is too large") ? number : 0;
}

static const char *read_string(Reader *reader) {
  uint64_t length = read_number(reader, reader->size);
  const uint8_t *bytes = take(reader, length + 1);
  bool is_ended = bytes && memchr(bytes, 0, length + 1) == bytes + length;
  return expect(reader, is_ended, "a string does not end where it should") ? (const char *)bytes
                                                                           : "";
}

static const char *copy_string(Reader *reader) {
  return allocated(reader, arena_copy_string(reader->arena, read_string(reader)));
}

static DType read_dtype(Reader *reader) {
  const char *name = read_string(reader);
  for (DType dtype = TT_NO_DTYPE + 1; dtype < TT_DTYPE_COUNT; dtype++)
    if (strcmp(name, dtype_mlir_name(dtype)) == 0) return dtype;
  expect(reader, false, "an element type is unknown");
  return TT_U8;
}

static void read_tensor(Reader *reader, TtModelTensor *out_tensor) {
  const char *name = copy_string(reader);
  DType dtype = read_dtype(reader);
  Dims shape = {(int)read_number(reader, TT_MAX_RANK - 1)};
  for (int i = 0; i < shape.count; i++) shape.at[i] = (int64_t)read_number(reader, INT64_MAX);
  int64_t bytes = dims_product(dims_append(shape, dtype_bytes(dtype)));
  expect(reader, bytes < INT64_MAX, "a tensor is too large");
  const int64_t *sizes =
      allocated(reader, arena_copy(reader->arena, shape.at, (size_t)shape.count * sizeof *sizes));
  *out_tensor = (TtModelTensor){name, sizes, shape.count, dtype, bytes};
}

static const TtModelTensor *read_tensors(Reader *reader, int *out_count) {
  enum { MIN_BYTES_EACH = 24, MAX_TENSORS = 1 << 24 };
  size_t room = reader->size / MIN_BYTES_EACH;
  int count = (int)read_number(reader, room < MAX_TENSORS ? room : MAX_TENSORS);
  TtModelTensor *tensors =
      allocated(reader, arena_allocate(reader->arena, (size_t)count * sizeof *tensors));
  for (int i = 0; tensors && i < count && !reader->failure; i++) read_tensor(reader, &tensors[i]);
  *out_count = count;
  return tensors;
}

static void read_weights(Reader *reader, ModelFile *file) {
  size_t bytes = (size_t)file->weight_count * sizeof *file->weight_data;
  file->weight_data = (const void **)allocated(reader, arena_allocate(reader->arena, bytes));
  for (int i = 0; i < file->weight_count && !reader->failure; i++) {
    take(reader, -reader->position % WEIGHT_ALIGNMENT);
    file->weight_data[i] = take(reader, (uint64_t)file->weights[i].bytes);
  }
}

TtStatus model_file_parse(const uint8_t *bytes, size_t size, Arena *arena, ModelFile *out_file) {
  TRY(model_file_check_header(bytes, size));
  if (model_file_checksum(bytes + MODEL_HEADER_BYTES, size - MODEL_HEADER_BYTES) !=
      little_endian(bytes + CHECKSUM_AT, 4))
    return status_create(TT_VALUE_ERROR, "it is damaged: its checksum does not match");
  Reader reader = {bytes, size, MODEL_HEADER_BYTES, arena};
  out_file->info.inputs = read_tensors(&reader, &out_file->info.input_count);
  out_file->info.outputs = read_tensors(&reader, &out_file->info.output_count);
  out_file->weights = read_tensors(&reader, &out_file->weight_count);
  out_file->cpu_text = read_string(&reader);
  out_file->tpu_text = read_string(&reader);
  out_file->checks = copy_string(&reader);
  read_weights(&reader, out_file);
  expect(&reader, reader.position == size, "there are bytes after the last weight");
  return reader.failure;
}

TtStatus model_file_fault(const ModelFile *file, int32_t number) {
  const char *line = file->checks;
  for (; number > 1 && strchr(line, '\n'); number--) line = strchr(line, '\n') + 1;
  if (number != 1 || line[0] <= '0' + TT_OK || line[0] > '0' + TT_LINALG_ERROR || line[1] != ' ')
    return status_create(TT_RUNTIME_ERROR, "an op found a bad value on the device");
  return status_create((TtCode)(line[0] - '0'), "%.*s", (int)strcspn(line + 2, "\n"), line + 2);
}
