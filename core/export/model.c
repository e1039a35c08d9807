/* Loading an exported model and running it on host memory. It goes straight to the runtime. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/api/engine.h"
#include "export/model_file.h"

/* Immutable once it is loaded, so threads may run it at once. */
struct TtModel {
  Device *device;
  Arena arena;
  ModelFile file; /* but for what pointed into the file's bytes */
  Executable *executable;
  VECTOR(Buffer *) weights;
};

static TtStatus system_error(void) {
  return status_create(TT_RUNTIME_ERROR, "%s", strerror(errno));
}

static TtStatus read_exactly(FILE *stream, uint8_t *out_bytes, size_t size) {
  if (fseek(stream, 0, SEEK_SET) != 0) return system_error();
  if (fread(out_bytes, 1, size, stream) == size) return NULL;
  return ferror(stream) ? system_error() : status_create(TT_VALUE_ERROR, "it is truncated");
}

/* The header comes first, so that a large file of another kind is not read at all. */
static TtStatus read_stream(FILE *stream, uint8_t **out_bytes, size_t *out_size) {
  struct stat facts;
  if (fstat(fileno(stream), &facts) != 0) return system_error();
  if (!S_ISREG(facts.st_mode)) return status_create(TT_VALUE_ERROR, "it is not a regular file");
  size_t size = *out_size = (size_t)facts.st_size;
  uint8_t header[MODEL_HEADER_BYTES];
  TRY(read_exactly(stream, header, size < sizeof header ? size : sizeof header));
  TRY(model_file_check_header(header, size));
  *out_bytes = memory_allocate(size);
  return *out_bytes ? read_exactly(stream, *out_bytes, size) : status_no_memory();
}

static TtStatus read_file(const char *path, uint8_t **out_bytes, size_t *out_size) {
  FILE *stream = fopen(path, "rbe");
  if (!stream) return system_error();
  TtStatus status = read_stream(stream, out_bytes, out_size);
  (void)fclose(stream);
  return status;
}

/* Empty tensors are neither parameters nor results of the program. */
static int count_with_data(const TtModelTensor *tensors, int count) {
  int with_data = 0;
  for (int i = 0; i < count; i++) with_data += tensors[i].bytes != 0;
  return with_data;
}

static TtStatus upload(Device *device, const TtModelTensor *tensors, const void *const *data,
                       int count, Buffer **out_buffers) {
  for (int i = 0; i < count; i++) {
    const TtModelTensor *tensor = &tensors[i];
    if (!tensor->bytes) continue;
    if (!data[i]) return status_create(TT_VALUE_ERROR, "the input '%s' is NULL", tensor->name);
    TRY(buffer_create(device, tensor->dtype, tensor->rank, tensor->sizes, data[i], out_buffers++));
  }
  return NULL;
}

static void release_buffers(Device *device, Buffer *const *buffers, int count) {
  for (int i = 0; i < count; i++) buffer_release(device, buffers[i]);
}

static TtStatus compile(TtModel *model) {
  const ModelFile *file = &model->file;
  bool is_tpu = strcmp(device_info(model->device)->platform, "tpu") == 0;
  Origin origin;
  TRY(executable_obtain(model->device, plain_module(is_tpu ? file->tpu_text : file->cpu_text),
                        &model->executable, &origin));
  int64_t results = 0;
  TRY(executable_count_outputs(model->executable, &results));
  if (results == count_with_data(file->info.outputs, file->info.output_count) + 1) return NULL;
  return status_create(TT_VALUE_ERROR, "it is malformed: its program has other outputs");
}

static TtStatus upload_weights(TtModel *model) {
  const ModelFile *file = &model->file;
  for (int i = count_with_data(file->weights, file->weight_count); i > 0; i--)
    if (!VECTOR_PUSH(&model->weights, NULL)) return status_no_memory();
  return upload(model->device, file->weights, file->weight_data, file->weight_count,
                model->weights.items);
}

static TtStatus require_device(Device **out_device) {
  Engine *engine;
  TRY(engine_enter(&engine));
  *out_device = engine->heap.device;
  return engine_leave(engine, NULL);
}

TtStatus tt_model_load(const char *path, TtModel **out_model) {
  Device *device = NULL;
  TRY(require_device(&device));
  TtModel *model = memory_zeroed(sizeof *model);
  if (!model) return status_no_memory();
  model->device = device;
  uint8_t *bytes = NULL;
  size_t size = 0;
  TtStatus status = read_file(path, &bytes, &size);
  if (!status) status = model_file_parse(bytes, size, &model->arena, &model->file);
  if (!status) status = compile(model);
  if (!status) status = upload_weights(model);
  memory_free(bytes);
  if (status)
    tt_model_release(model);
  else
    *out_model = model;
  return status_prefix(status, "cannot load %s", path);
}

void tt_model_release(TtModel *model) {
  if (!model || tt_is_forked()) return;
  release_buffers(model->device, model->weights.items, model->weights.count);
  VECTOR_FREE(&model->weights);
  executable_release(model->executable);
  arena_deinitialize(&model->arena);
  memory_free(model);
}

const TtModelInfo *tt_model_info(const TtModel *model) { return &model->file.info; }

static TtStatus download(const TtModel *model, Buffer *const *results, void *const *outputs) {
  const TtModelInfo *info = &model->file.info;
  int32_t fault = 0;
  Buffer *last = results[count_with_data(info->outputs, info->output_count)];
  TRY(buffer_read(model->device, last, &fault, sizeof fault));
  if (fault) return model_file_fault(&model->file, fault);
  for (int i = 0; i < info->output_count; i++) {
    const TtModelTensor *tensor = &info->outputs[i];
    if (!tensor->bytes) continue;
    if (!outputs[i]) return status_create(TT_VALUE_ERROR, "the output '%s' is NULL", tensor->name);
    TRY(buffer_read(model->device, *results++, outputs[i], (size_t)tensor->bytes));
  }
  return NULL;
}

TtStatus tt_model_run(const TtModel *model, const void *const *inputs, void *const *outputs) {
  Device *device = NULL;
  TRY(require_device(&device));
  const TtModelInfo *info = &model->file.info;
  int uploads = count_with_data(info->inputs, info->input_count);
  int argument_count = uploads + model->weights.count;
  int result_count = count_with_data(info->outputs, info->output_count) + 1;
  Buffer **arguments =
      (Buffer **)memory_zeroed(((size_t)argument_count + result_count) * sizeof *arguments);
  if (!arguments) return status_no_memory();
  Buffer **results = arguments + argument_count;
  for (int i = 0; i < model->weights.count; i++) arguments[uploads + i] = model->weights.items[i];
  TtStatus status = upload(model->device, info->inputs, inputs, info->input_count, arguments);
  if (!status)
    status = executable_launch(model->executable, arguments, argument_count, results, NULL);
  if (!status) {
    status = download(model, results, outputs);
    release_buffers(model->device, results, result_count);
  }
  release_buffers(model->device, arguments, uploads);
  memory_free((void *)arguments);
  return status;
}
