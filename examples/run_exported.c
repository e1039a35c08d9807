/* Runs a model that torch_tpu.export saved, with no Python and no PyTorch. See docs/export.md.
 *
 *   run_exported PLUGIN MODEL                        lists the inputs and outputs
 *   run_exported PLUGIN MODEL INPUT... OUTPUT...     runs it on files of raw row-major data
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "torchtpu.h"

#define DTYPE_NAME(name, bytes, kind, mlir_name, torch_name) [TT_##name] = (mlir_name),
static const char *const dtype_names[] = {TT_DTYPES(DTYPE_NAME)};

static bool succeeds(TtStatus status) {
  if (!status) return true;
  (void)fprintf(stderr, "%s\n", tt_status_message(status));
  tt_status_free(status);
  return false;
}

static void list(const char *role, const TtModelTensor *tensors, int count) {
  for (const TtModelTensor *tensor = tensors; tensor < tensors + count; tensor++) {
    printf("%s %s: %s[", role, tensor->name, dtype_names[tensor->dtype]);
    for (int axis = 0; axis < tensor->rank; axis++)
      printf("%s%lld", axis ? ", " : "", (long long)tensor->sizes[axis]);
    printf("]\n");
  }
}

static bool read_input(const char *path, const TtModelTensor *tensor, void *data) {
  size_t bytes = (size_t)tensor->bytes;
  FILE *file = fopen(path, "rb");
  bool fits = file && fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
  if (file) (void)fclose(file);
  if (!fits)
    (void)fprintf(stderr, "%s should be a file of %zu bytes, for %s\n", path, bytes, tensor->name);
  return fits;
}

static bool write_output(const char *path, const TtModelTensor *tensor, const void *data) {
  size_t bytes = (size_t)tensor->bytes;
  FILE *file = fopen(path, "wb");
  bool is_written = file && fwrite(data, 1, bytes, file) == bytes;
  if (file && fclose(file) != 0) is_written = false;
  if (!is_written) perror(path);
  return is_written;
}

/* `paths` names the inputs' files, and then the outputs'. */
static bool run(const TtModel *model, char **paths) {
  const TtModelInfo *info = tt_model_info(model);
  int inputs = info->input_count, count = inputs + info->output_count;
  void **data = (void **)calloc((size_t)count, sizeof *data);
  bool ok = data != NULL;
  for (int i = 0; ok && i < count; i++) {
    const TtModelTensor *tensor = i < inputs ? &info->inputs[i] : &info->outputs[i - inputs];
    data[i] = malloc((size_t)tensor->bytes + 1);
    ok = data[i] != NULL;
  }
  if (!ok) perror("run_exported");

  for (int i = 0; ok && i < inputs; i++) ok = read_input(paths[i], &info->inputs[i], data[i]);
  ok = ok && succeeds(tt_model_run(model, (const void *const *)data, data + inputs));
  for (int i = inputs; ok && i < count; i++)
    ok = write_output(paths[i], &info->outputs[i - inputs], data[i]);

  for (int i = 0; data && i < count; i++) free(data[i]);
  free((void *)data);
  return ok;
}

int main(int argc, char **argv) {
  if (argc < 3) {
    (void)fprintf(stderr, "usage: run_exported PLUGIN MODEL [INPUT... OUTPUT...]\n");
    return EXIT_FAILURE;
  }
  const char *slash = strrchr(argv[1], '/');
  bool is_libtpu = strncmp(slash ? slash + 1 : argv[1], "libtpu", strlen("libtpu")) == 0;
  TtOptions options = {.plugin_path = argv[1], .is_libtpu = is_libtpu};
  TtModel *model = NULL;
  if (!succeeds(tt_open(&options)) || !succeeds(tt_model_load(argv[2], &model)))
    return EXIT_FAILURE;

  const TtModelInfo *info = tt_model_info(model);
  int files = argc - 3;
  bool ok = !files || files == info->input_count + info->output_count;
  if (!ok) (void)fprintf(stderr, "Give one file for each of the model's inputs and outputs.\n");
  if (ok && files) {
    ok = run(model, argv + 3);
  } else {
    list("input", info->inputs, info->input_count);
    list("output", info->outputs, info->output_count);
  }
  tt_model_release(model);
  return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
