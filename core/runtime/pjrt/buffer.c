/* Buffers and fences. */
#include <sched.h>
#include <string.h>
#include <sys/mman.h>

#include "base/dims.h"
#include "base/timeline.h"
#include "runtime/cpu/host.h"
#include "runtime/pjrt/device.h"

static const PJRT_Buffer_Type element_types[TT_DTYPE_COUNT] = {
    [TT_BOOL] = PJRT_Buffer_Type_PRED,
    [TT_U8] = PJRT_Buffer_Type_U8,
    [TT_U16] = PJRT_Buffer_Type_U16,
    [TT_U32] = PJRT_Buffer_Type_U32,
    [TT_U64] = PJRT_Buffer_Type_U64,
    [TT_I8] = PJRT_Buffer_Type_S8,
    [TT_I16] = PJRT_Buffer_Type_S16,
    [TT_I32] = PJRT_Buffer_Type_S32,
    [TT_I64] = PJRT_Buffer_Type_S64,
    [TT_F16] = PJRT_Buffer_Type_F16,
    [TT_BF16] = PJRT_Buffer_Type_BF16,
    [TT_F32] = PJRT_Buffer_Type_F32,
    [TT_F64] = PJRT_Buffer_Type_F64,
    [TT_C64] = PJRT_Buffer_Type_C64,
    [TT_C128] = PJRT_Buffer_Type_C128,
    [TT_F8E5M2] = PJRT_Buffer_Type_F8E5M2,
    [TT_F8E4M3FN] = PJRT_Buffer_Type_F8E4M3FN,
    [TT_F8E5M2FNUZ] = PJRT_Buffer_Type_F8E5M2FNUZ,
    [TT_F8E4M3FNUZ] = PJRT_Buffer_Type_F8E4M3FNUZ,
    [TT_F8E8M0FNU] = PJRT_Buffer_Type_F8E8M0FNU,
};

static const char dropped_place;
Buffer *const dropped_buffer = (Buffer *)&dropped_place;

void device_drop_data(Device *device) { device->drops_data = true; }

bool keeps_data(DType dtype, int64_t elements) {
  return elements <= (dtype_is(dtype, KIND_EXACT) ? 1 << 20 : 1);
}

bool fence_is_ready(Device *device, Fence *fence) {
  PJRT_ARGS(Event_IsReady, args, .event = fence);
  TtStatus status = PJRT_CALL(device->api, Event_IsReady, &args);
  /* A fence that cannot be asked counts as ready, so that the caller waits and sees the error. */
  bool is_ready = status || args.is_ready;
  tt_status_free(status);
  return is_ready;
}

/* Going to sleep and being woken takes as long as a small program does. */
static void poll_briefly(Device *device, Fence *fence) {
  enum { MAX_NANOSECONDS = 150000 };
  int64_t deadline = host_nanoseconds() + MAX_NANOSECONDS;
  while (!fence_is_ready(device, fence) && host_nanoseconds() < deadline) sched_yield();
}

TtStatus fence_wait(Device *device, Fence *fence) {
  poll_briefly(device, fence);
  PJRT_ARGS(Event_Await, args, .event = fence);
  int64_t start = span_begin();
  TtStatus status = PJRT_CALL(device->api, Event_Await, &args);
  span_end(TT_SPAN_WAIT, start, 0);
  return status;
}

TtStatus fence_failure(Device *device, Fence *fence) {
  PJRT_ARGS(Event_Error, args, .event = fence);
  return PJRT_CALL(device->api, Event_Error, &args);
}

void fence_release(Device *device, Fence *fence) {
  if (fence) PJRT_DESTROY(device->api, Event, event, fence);
}

static TtStatus wait_and_release(Device *device, Fence *fence) {
  TtStatus status = fence_wait(device, fence);
  fence_release(device, fence);
  return status;
}

/* XLA aborts on a size that overflows, and the kernel kills a process that fills more host memory
 * than there is. */
static TtStatus check_size(const Device *device, DType dtype, int rank, const int64_t *sizes) {
  double bytes = dtype_bytes(dtype);
  for (int axis = 0; axis < rank; axis++) bytes *= (double)sizes[axis];
  double limit = device->has_raw_pointers ? (double)device->info.memory_bytes : 0x1p62;
  return bytes <= limit ? NULL : device_out_of_memory(bytes, device->info.memory_bytes);
}

static TtStatus upload(Device *device, DType dtype, int rank, const int64_t *sizes,
                       const void *data, PJRT_HostBufferSemantics semantics, Buffer **out_buffer,
                       Fence **out_copied) {
  *out_copied = NULL;
  if (device->drops_data && !keeps_data(dtype, dims_product(dims_from(sizes, rank)))) {
    *out_buffer = dropped_buffer;
    return NULL;
  }
  TRY(check_size(device, dtype, rank, sizes));
  PJRT_ARGS(Client_BufferFromHostBuffer, args, .client = device->client, .data = data ? data : "",
            .type = element_types[dtype], .dims = sizes, .num_dims = (size_t)rank,
            .host_buffer_semantics = semantics, .device = device->handle);
  int64_t start = span_begin();
  TRY(PJRT_CALL(device->api, Client_BufferFromHostBuffer, &args));
  if (start)
    span_end(TT_SPAN_UPLOAD, start, dims_product(dims_from(sizes, rank)) * dtype_bytes(dtype));
  *out_copied = args.done_with_host_buffer;
  *out_buffer = args.buffer;
  return NULL;
}

TtStatus buffer_create(Device *device, DType dtype, int rank, const int64_t *sizes,
                       const void *data, Buffer **out_buffer) {
  Fence *copied = NULL;
  TRY(upload(device, dtype, rank, sizes, data, PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
             out_buffer, &copied));
  fence_release(device, copied);
  return NULL;
}

bool device_uploads_at_once(const Device *device) { return device->has_raw_pointers; }

TtStatus buffer_create_later(Device *device, DType dtype, int rank, const int64_t *sizes,
                             const void *data, Buffer **out_buffer, Fence **out_copied) {
  *out_copied = NULL;
  if (device_uploads_at_once(device))
    return buffer_create(device, dtype, rank, sizes, data, out_buffer);
  return upload(device, dtype, rank, sizes, data,
                PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes, out_buffer, out_copied);
}

Fence *buffer_fence(Device *device, Buffer *buffer) {
  if (buffer == dropped_buffer) return NULL;
  PJRT_ARGS(Buffer_ReadyEvent, args, .buffer = buffer);
  TtStatus status = PJRT_CALL(device->api, Buffer_ReadyEvent, &args);
  Fence *fence = status ? NULL : args.event;
  tt_status_free(status); /* any use of the buffer fails in the same way */
  return fence;
}

static TtStatus wait_for_buffer(Device *device, Buffer *buffer) {
  PJRT_ARGS(Buffer_ReadyEvent, args, .buffer = buffer);
  TRY(PJRT_CALL(device->api, Buffer_ReadyEvent, &args));
  return wait_and_release(device, args.event);
}

static TtStatus raw_pointer(const Device *device, Buffer *buffer, const void **out_pointer) {
  PJRT_ARGS(Buffer_OpaqueDeviceMemoryDataPointer, args, .buffer = buffer);
  TRY(PJRT_CALL(device->api, Buffer_OpaqueDeviceMemoryDataPointer, &args));
  *out_pointer = args.device_memory_ptr;
  return NULL;
}

/* A transfer would hop to another thread and back, which costs more than a small launch. */
static TtStatus read_in_place(Device *device, Buffer *buffer, void *out_data, size_t bytes) {
  TRY(wait_for_buffer(device, buffer));
  PJRT_ARGS(Buffer_OnDeviceSizeInBytes, size, .buffer = buffer);
  TRY(PJRT_CALL(device->api, Buffer_OnDeviceSizeInBytes, &size));
  if (size.on_device_size_in_bytes != bytes)
    return status_create(TT_INTERNAL, "a read of %zu bytes from a buffer of %zu", bytes,
                         size.on_device_size_in_bytes);
  const void *source;
  TRY(raw_pointer(device, buffer, &source));
  memcpy(out_data, source, bytes);
  return NULL;
}

/* Without a host layout we would get the device's, and a TPU often keeps arrays transposed. */
static TtStatus start_transfer(Device *device, Buffer *buffer, void *out_data, size_t bytes,
                               Fence **out_copied) {
  PJRT_ARGS(Buffer_Dimensions, shape, .buffer = buffer);
  TRY(PJRT_CALL(device->api, Buffer_Dimensions, &shape));
  if (shape.num_dims > TT_MAX_RANK)
    return status_create(TT_INTERNAL, "a buffer has %zu dimensions", shape.num_dims);
  int64_t minor_to_major[TT_MAX_RANK];
  for (size_t i = 0; i < shape.num_dims; i++) minor_to_major[i] = (int64_t)(shape.num_dims - 1 - i);
  PJRT_Buffer_MemoryLayout row_major = {
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major,
                .minor_to_major_size = shape.num_dims}};
  PJRT_ARGS(Buffer_ToHostBuffer, args, .src = buffer, .host_layout = &row_major, .dst = out_data,
            .dst_size = bytes);
  TRY(PJRT_CALL(device->api, Buffer_ToHostBuffer, &args));
  *out_copied = args.event;
  return NULL;
}

static TtStatus read_by_transfer(Device *device, Buffer *buffer, void *out_data, size_t bytes) {
  Fence *copied = NULL;
  TRY(start_transfer(device, buffer, out_data, bytes, &copied));
  return wait_and_release(device, copied);
}

/* Large pages of zeros are given back to the system, so that offloaded tensors take no memory. */
static void fill_with_zeros(char *data, size_t bytes) {
  enum { LARGE_PAGE = 2 << 20 };
  size_t head = -(uintptr_t)data % LARGE_PAGE;
  size_t pages = bytes > head ? (bytes - head) / LARGE_PAGE * LARGE_PAGE : 0;
  if (!pages || madvise(data + head, pages, MADV_DONTNEED)) head = pages = 0;
  memset(data, 0, head);
  memset(data + head + pages, 0, bytes - head - pages);
}

TtStatus buffer_read(Device *device, Buffer *buffer, void *out_data, size_t bytes) {
  if (buffer == dropped_buffer) {
    if (bytes) fill_with_zeros(out_data, bytes);
    return NULL;
  }
  if (!bytes) return wait_for_buffer(device, buffer);
  int64_t start = span_begin();
  TRY((device->has_raw_pointers ? read_in_place : read_by_transfer)(device, buffer, out_data,
                                                                    bytes));
  span_end(TT_SPAN_DOWNLOAD, start, (int64_t)bytes);
  return NULL;
}

TtStatus buffer_read_later(Device *device, Buffer *buffer, void *out_data, size_t bytes,
                           Fence **out_copied) {
  *out_copied = NULL;
  if (buffer == dropped_buffer || !bytes) return buffer_read(device, buffer, out_data, bytes);
  int64_t start = span_begin();
  TRY(start_transfer(device, buffer, out_data, bytes, out_copied));
  span_end(TT_SPAN_DOWNLOAD, start, (int64_t)bytes);
  return NULL;
}

bool buffer_is_alive(Device *device, Buffer *buffer) {
  if (buffer == dropped_buffer) return true;
  PJRT_ARGS(Buffer_IsDeleted, args, .buffer = buffer);
  TtStatus status = PJRT_CALL(device->api, Buffer_IsDeleted, &args);
  bool is_alive = !status && !args.is_deleted;
  tt_status_free(status);
  return is_alive;
}

void buffer_release(Device *device, Buffer *buffer) {
  if (buffer && buffer != dropped_buffer) PJRT_DESTROY(device->api, Buffer, buffer, buffer);
}

TtStatus device_probe_raw_pointers(Device *device) {
  if (!device->is_cpu) return NULL;
  Buffer *buffer;
  TRY(buffer_create(device, TT_U8, 0, NULL, "", &buffer));
  const void *pointer;
  TtStatus refusal = raw_pointer(device, buffer, &pointer);
  device->has_raw_pointers = !refusal;
  tt_status_free(refusal);
  buffer_release(device, buffer);
  return NULL;
}
