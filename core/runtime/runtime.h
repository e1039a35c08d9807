/* A PJRT device: buffers, compiled programs and launches.
 *
 * Every function may be called from any thread, but no two may use one buffer or fence at once
 * unless both only read it. Launches run in the order in which they were made. */
#ifndef TT_RUNTIME_RUNTIME_H
#define TT_RUNTIME_RUNTIME_H

#include "base/dtype.h"
#include "base/status.h"
#include "runtime/compile/module.h"
#include "torchtpu_distributed.h"

typedef struct Device Device;
typedef struct PJRT_Buffer Buffer;
typedef struct PJRT_Event Fence;
typedef struct Executable Executable;

/* A launch beyond this many unfinished ones may block inside the plugin. */
enum { MAX_LAUNCHES_IN_FLIGHT = 32 };

TtStatus device_create(const TtOptions *options, Device **out_device);
void device_release(Device *device);
const TtDeviceInfo *device_info(const Device *device);
bool device_has_disk_cache(const Device *device);
TtStatus device_place(const Device *device, TtPlace *out_place);

/* Another client of the model's plugin and disk cache, with the devices 0 to count - 1. */
TtStatus device_create_replicas(const Device *model, int count, Device **out_device);

/* See tt_device_bytes_in_use. */
int64_t device_bytes_in_use(Device *device);
void device_empty_cache(Device *device);
int64_t device_pooled_bytes(const Device *device); /* kept idle for later launches */

/* Each is INT64_MAX if it is unknown. */
int64_t device_memory_limit(const Device *device);
int64_t device_free_bytes(const Device *device, int64_t held_bytes);

/* Whether that many more bytes can be had, beside the buffers that are held. True if unknown. */
bool device_has_room(const Device *device, int64_t held_bytes, int64_t bytes);
TtStatus device_out_of_memory(double wanted_bytes, int64_t total_bytes);

/* The data is row-major, and is not needed after the call. */
TtStatus buffer_create(Device *device, DType dtype, int rank, const int64_t *sizes,
                       const void *data, Buffer **out_buffer);

/* The same, but the data is needed until `out_copied` is ready. That is NULL if it is not. */
TtStatus buffer_create_later(Device *device, DType dtype, int rank, const int64_t *sizes,
                             const void *data, Buffer **out_buffer, Fence **out_copied);

/* A fence for the upload or the launch that fills the buffer. NULL if none can be had. */
Fence *buffer_fence(Device *device, Buffer *buffer);

/* Whether an upload has reached the device by the time that buffer_create returns. */
bool device_uploads_at_once(const Device *device);

/* From then on buffer_create gives `dropped_buffer`, which reads as zeros and cannot be launched
 * on, for all but what keeps_data. */
void device_drop_data(Device *device);
bool keeps_data(DType dtype, int64_t elements);
extern Buffer *const dropped_buffer;

/* Waits for the buffer, then copies all of it, row-major. Reports the failure of its launch. */
TtStatus buffer_read(Device *device, Buffer *buffer, void *out_data, size_t bytes);

/* The same, but the data is there only once `out_copied` is ready. That is NULL if it already is.
 */
TtStatus buffer_read_later(Device *device, Buffer *buffer, void *out_data, size_t bytes,
                           Fence **out_copied);

/* Also right for a buffer that was donated, or that a launch or a read still uses. */
void buffer_release(Device *device, Buffer *buffer);

typedef enum Origin { ORIGIN_MEMORY, ORIGIN_DISK, ORIGIN_COMPILER } Origin;

/* Gives a reference to the executable for this module. If it is new to the cache in memory,
 * which is bounded and drops what was used longest ago, another thread now loads or compiles it. */
TtStatus executable_request(Device *device, const Module *module, Executable **out_executable,
                            bool *out_is_new);

/* An executable may be used only once this has succeeded. See wait_for_task for `activity`. */
TtStatus executable_await(Executable *executable, const char *activity);
bool executable_has_failed(Executable *executable); /* does not wait */
Origin executable_origin(const Executable *executable, double *out_seconds);

/* Requests and awaits. */
TtStatus executable_obtain(Device *device, Module module, Executable **out_executable,
                           Origin *out_origin);

/* Waits for every compile of the process, as it must before it ends. */
void executables_await_all(void);
int64_t executable_working_bytes(
    const Executable *executable); /* beside its inputs; zero if unknown */
Executable *executable_retain(Executable *executable);
void executable_release(Executable *executable);
TtStatus executable_count_outputs(const Executable *executable, int64_t *out_count);
void device_clear_executables(Device *device);

/* Queues a launch. The program's text says which inputs it takes as donations; the caller still
 * releases those. After a failure there are no outputs, and buffer_is_alive tells which donations
 * survived. */
TtStatus executable_launch(Executable *executable, Buffer *const *inputs, int input_count,
                           Buffer **out_outputs, Fence **out_done);

/* The same for a program that other devices run too. Each gives the same id, which is not zero, so
 * that the plugin can tell when they launch in different orders. */
TtStatus executable_launch_with_peers(Executable *executable, int id, Buffer *const *inputs,
                                      int input_count, Buffer **out_outputs, Fence **out_done);
bool buffer_is_alive(Device *device, Buffer *buffer);

bool fence_is_ready(Device *device, Fence *fence);
TtStatus fence_wait(Device *device, Fence *fence);    /* reports the failure of its launch */
TtStatus fence_failure(Device *device, Fence *fence); /* the same, for one that is ready */
void fence_release(Device *device, Fence *fence);

#endif
