#include "trace/repad.h"

#include <string.h>

#include "ops/geometry.h"
#include "trace/engine.h"

typedef struct Array {
  char *data;
  Dims strides; /* in bytes */
} Array;

static Array array_create(Dims shape, DType dtype) {
  Dims with_bytes = dims_append(shape, dtype_bytes(dtype));
  return (Array){memory_allocate((size_t)dims_product(with_bytes)),
                 strides_for_format(with_bytes, TT_CONTIGUOUS)};
}

/* Runs are as long as the axes that both arrays have alike allow. */
static void copy_corner(const ValueType *type, int axis, const Array *to, char *target,
                        const Array *from, const char *source) {
  int64_t target_stride = to->strides.at[axis], source_stride = from->strides.at[axis];
  bool is_one_run = true;
  for (int i = axis; i < type->rank; i++) is_one_run &= to->strides.at[i] == from->strides.at[i];
  if (is_one_run) {
    memcpy(target, source, (size_t)(type->sizes[axis] * source_stride));
    return;
  }
  for (int64_t i = 0; i < type->sizes[axis]; i++)
    copy_corner(type, axis + 1, to, target + i * target_stride, from, source + i * source_stride);
}

TtStatus repad_copy(const Cell *cell, Dims shape, Buffer **out_buffer) {
  if (cell->buffer == hollow_buffer) {
    *out_buffer = hollow_buffer;
    return NULL;
  }
  DType dtype = cell->type.dtype;
  Array from = array_create(cell_buffer_shape(cell), dtype), to = array_create(shape, dtype);
  TtStatus status = from.data && to.data ? NULL : status_no_memory();
  if (!status) {
    status = buffer_read(engine.device, cell->buffer, from.data, (size_t)cell_buffer_bytes(cell));
    memset(to.data, dtype == TT_BOOL ? 1 : 0xff,
           (size_t)(dims_product(shape) * dtype_bytes(dtype)));
    if (!status) copy_corner(&cell->type, 0, &to, to.data, &from, from.data);
    if (!status)
      status = buffer_create(engine.device, dtype, shape.count, shape.at, to.data, out_buffer);
  }
  memory_free(from.data);
  memory_free(to.data);
  return status;
}

TtStatus repad_to_exact(Cell *cell) {
  if (!cell->padded) return NULL;
  Buffer *exact = NULL;
  TRY(repad_copy(cell, dims_from(cell->sizes, cell->type.rank), &exact));
  cell_empty(cell);
  cell_fill(cell, exact, NULL);
  return NULL;
}
