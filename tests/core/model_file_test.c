/* The parser of exported models, and running one. The file holds table[index] * 2 + x. */
#include "export/model_file.h"

#include "check.h"
#include "scratch.h"

enum { MAX_BYTES = 1 << 14, VERSION_AT = 8, CHECKSUM_AT = 12, SIZE_AT = 16 };

typedef struct Bytes {
  uint8_t at[MAX_BYTES];
  size_t size;
} Bytes;

static Bytes original;

/* Makes the header agree with the rest, as a faulty writer would. */
static void seal(Bytes *bytes) {
  uint64_t size = bytes->size;
  uint32_t checksum =
      model_file_checksum(bytes->at + MODEL_HEADER_BYTES, size - MODEL_HEADER_BYTES);
  memcpy(bytes->at + CHECKSUM_AT, &checksum, sizeof checksum);
  memcpy(bytes->at + SIZE_AT, &size, sizeof size);
}

/* Parses a copy of just the right size, so that the sanitizers see any read past it. */
static TtStatus parse(const Bytes *bytes) {
  uint8_t *copy = memory_allocate(bytes->size);
  if (!copy) abort();
  memcpy(copy, bytes->at, bytes->size);
  Arena arena = {0};
  ModelFile file;
  TtStatus status = model_file_parse(copy, bytes->size, &arena, &file);
  for (int i = 0; !status && i < file.weight_count; i++)
    CHECK((const uint8_t *)file.weight_data[i] + file.weights[i].bytes <= copy + bytes->size);
  arena_deinitialize(&arena);
  memory_free(copy);
  return status;
}

static void test_checksum(void) {
  CHECK(model_file_checksum((const uint8_t *)"123456789", 9) == 0xcbf43926);
}

static void test_every_truncation_fails(void) {
  for (size_t size = 0; size < original.size; size++) {
    Bytes cut = original;
    cut.size = size;
    CHECK_FAILS(parse(&cut), TT_VALUE_ERROR, size < VERSION_AT ? "not a model" : "truncated");
    if (size < MODEL_HEADER_BYTES) continue;
    seal(&cut);
    CHECK_FAILS(parse(&cut), TT_VALUE_ERROR, "malformed");
  }
}

static void test_every_changed_byte_fails(void) {
  for (size_t position = 0; position < original.size; position++) {
    Bytes changed = original;
    changed.at[position] ^= 0xff;
    CHECK_FAILS(parse(&changed), TT_VALUE_ERROR, position < MODEL_HEADER_BYTES ? "" : "checksum");
    seal(&changed);
    TtStatus status = parse(&changed);
    CHECK(!status || tt_status_code(status) == TT_VALUE_ERROR);
    tt_status_free(status);
  }
}

static void test_newer_and_longer_files_fail(void) {
  Bytes changed = original;
  changed.at[VERSION_AT] = 2;
  CHECK_FAILS(parse(&changed), TT_VALUE_ERROR, "format version 2");
  changed = original;
  changed.size++;
  CHECK_FAILS(parse(&changed), TT_VALUE_ERROR, "damaged");
  seal(&changed);
  CHECK_FAILS(parse(&changed), TT_VALUE_ERROR, "after the last weight");
}

static void test_faults(void) {
  ModelFile file = {.checks = "4 first\n2 second\n9 no such code\n"};
  CHECK_FAILS(model_file_fault(&file, 1), TT_INDEX_ERROR, "first");
  CHECK_FAILS(model_file_fault(&file, 2), TT_VALUE_ERROR, "second");
  static const int32_t unknown[] = {-1, 3, 4, INT32_MAX};
  for (int i = 0; i < COUNT_OF(unknown); i++)
    CHECK_FAILS(model_file_fault(&file, unknown[i]), TT_RUNTIME_ERROR, "a bad value");
}

static void test_running(void) {
  TtModel *model = NULL;
  if (!CHECK_OK(tt_model_load(MODEL_PATH, &model))) return;
  const TtModelInfo *info = tt_model_info(model);
  CHECK(info->input_count == 2 && info->output_count == 1);
  CHECK(strcmp(info->inputs[1].name, "index") == 0 && info->inputs[1].dtype == TT_I64);
  CHECK(info->outputs[0].rank == 1 && info->outputs[0].sizes[0] == 2);

  float x[] = {0.5F, 0.25F}, y[2] = {0};
  int64_t index[] = {3, 0};
  const void *inputs[] = {x, index};
  void *outputs[] = {y};
  CHECK_FAILS(tt_model_run(model, inputs, outputs), TT_INDEX_ERROR, "out of");
  index[0] = 2;
  CHECK_OK(tt_model_run(model, inputs, outputs));
  CHECK(y[0] == 6.5F && y[1] == 2.25F);
  inputs[1] = NULL;
  CHECK_FAILS(tt_model_run(model, inputs, outputs), TT_VALUE_ERROR, "'index' is NULL");
  tt_model_release(model);
}

/* An empty output is no result of the program, which would then give one too many. */
static void test_a_description_must_fit_its_program(const char *folder, Scratch *scratch) {
  static const char name[] = "output_0";
  enum { NAME_TO_SIZE = sizeof name + 8 + sizeof "f32" + 8 };
  Bytes changed = original;
  for (size_t i = 0; i + NAME_TO_SIZE < changed.size; i++)
    if (memcmp(changed.at + i, name, sizeof name) == 0) changed.at[i + NAME_TO_SIZE] = 0;
  seal(&changed);
  TtModel *model = NULL;
  const char *path = scratch_file(scratch, folder, "model", changed.at, changed.size);
  CHECK_FAILS(tt_model_load(path, &model), TT_VALUE_ERROR, "other outputs");
}

int main(void) {
  FILE *file = fopen(MODEL_PATH, "rb");
  if (!file) abort();
  original.size = fread(original.at, 1, sizeof original.at, file);
  (void)fclose(file);
  CHECK_OK(parse(&original));
  test_checksum();
  test_every_truncation_fails();
  test_every_changed_byte_fails();
  test_newer_and_longer_files_fail();
  test_faults();

  TtModel *model = NULL;
  CHECK_FAILS(tt_model_load(MODEL_PATH, &model), TT_RUNTIME_ERROR, "not open");
  if (!CHECK_OK(tt_open(&(TtOptions){.plugin_path = CPU_PLUGIN_PATH}))) return check_summary();
  test_running();
  Scratch scratch;
  const char *folder = scratch_create(&scratch);
  CHECK_FAILS(tt_model_load(folder, &model), TT_VALUE_ERROR, "not a regular file");
  test_a_description_must_fit_its_program(folder, &scratch);
  scratch_remove(&scratch);
  return check_summary();
}
