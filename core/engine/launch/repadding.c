#include "engine/launch/repadding.h"

#include <string.h>

#include "ops/geometry.h"

typedef struct Array {
  char *data;
  Dims strides; /* in bytes */
} Array;

static Dims strides_in_bytes(Dims shape, DType dtype) {
  return strides_for_format(dims_append(shape, dtype_bytes(dtype)), TT_CONTIGUOUS);
}

static Array array_create(Dims shape, DType dtype) {
  return (Array){memory_allocate((size_t)(dims_product(shape) * dtype_bytes(dtype))),
                 strides_in_bytes(shape, dtype)};
}

/* Runs are as long as the axes that both arrays have alike allow. */
static void copy_corner(const ValueType *type, int axis, const Array *to, char *target,
                        const Array *from, const char *source) {
  int64_t target_stride = to->strides.at[axis], source_stride = from->strides.at[axis];
  bool is_one_run = true;
  for (int i = axis; i < type->rank; i++) is_one_run &= to->strides.at[i] == from->strides.at[i];
  if (is_one_run) {
    memmove(target, source, (size_t)(type->sizes[axis] * source_stride));
    return;
  }
  for (int64_t i = 0; i < type->sizes[axis]; i++)
    copy_corner(type, axis + 1, to, target + i * target_stride, from, source + i * source_stride);
}

void repad_strip(const Cell *cell, Dims shape, void *data) {
  if (dims_equal(shape, cell_shape(cell))) return;
  Array from = {data, strides_in_bytes(shape, cell->type.dtype)};
  Array to = {data, strides_in_bytes(cell_shape(cell), cell->type.dtype)};
  copy_corner(&cell->type, 0, &to, data, &from, data);
}

/* Takes over the data, unless it fails. */
static TtStatus upload_owned(InFlight *work, DType dtype, Dims shape, void *data,
                             Buffer **out_buffer) {
  Fence *copied = NULL;
  TRY(buffer_create_later(work->heap->device, dtype, shape.count, shape.at, data, out_buffer,
                          &copied));
  in_flight_add_upload(work, *out_buffer, copied, (TtLoan){memory_free, data});
  return NULL;
}

static TtStatus upload_corner(InFlight *work, const Cell *cell, const Array *from, Dims shape,
                              Buffer **out_buffer) {
  DType dtype = cell->type.dtype;
  Array to = array_create(shape, dtype);
  if (!to.data) return status_no_memory();
  memset(to.data, dtype == TT_BOOL ? 1 : 0xff, (size_t)(dims_product(shape) * dtype_bytes(dtype)));
  copy_corner(&cell->type, 0, &to, to.data, from, from->data);
  TtStatus status = upload_owned(work, dtype, shape, to.data, out_buffer);
  if (status) memory_free(to.data);
  return status;
}

TtStatus repad_copy(InFlight *work, const Cell *cell, Dims shape, Buffer **out_buffer) {
  if (cell->buffer == dropped_buffer) {
    *out_buffer = dropped_buffer;
    return NULL;
  }
  DType dtype = cell->type.dtype;
  if (cell->host_copy)
    return upload_corner(work, cell,
                         &(Array){cell->host_copy, strides_in_bytes(cell_shape(cell), dtype)},
                         shape, out_buffer);
  Array from = array_create(cell_buffer_shape(cell), dtype);
  if (!from.data) return status_no_memory();
  TtStatus status = in_flight_await_peers(work, cell->buffer, NULL);
  if (!status)
    status =
        buffer_read(work->heap->device, cell->buffer, from.data, (size_t)cell_buffer_bytes(cell));
  if (!status) status = upload_corner(work, cell, &from, shape, out_buffer);
  memory_free(from.data);
  return status;
}

TtStatus repad_upload(InFlight *work, Cell *cell, Dims shape) {
  if (cell->buffer || !cell->host_copy) return NULL;
  Buffer *buffer = NULL;
  if (dims_equal(shape, cell_shape(cell))) {
    TRY(upload_owned(work, cell->type.dtype, shape, cell->host_copy, &buffer));
    cell_take_host_copy(cell);
    cell_fill(cell, buffer, NULL);
    return NULL;
  }
  Dims *padded = memory_allocate(sizeof shape);
  TtStatus status = padded ? repad_copy(work, cell, shape, &buffer) : status_no_memory();
  if (status) {
    memory_free(padded);
    return status;
  }
  *padded = shape;
  cell_fill(cell, buffer, padded);
  return NULL;
}

TtStatus repad_to_exact(InFlight *work, Cell *cell) {
  if (!cell->padded) return cell->host_copy ? repad_upload(work, cell, cell_shape(cell)) : NULL;
  Buffer *exact = NULL;
  TRY(repad_copy(work, cell, cell_shape(cell), &exact));
  cell_empty(cell);
  cell_fill(cell, exact, NULL);
  return NULL;
}
