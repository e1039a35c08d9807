/* A PJRT plugin for tests. It computes with XLA's CPU plugin, but it behaves as a separate device
 * does:
 *
 * - It gives no raw pointers, copies every upload, and wants a host layout for every read.
 * - Work completes late. An event is not ready the first time that it is asked, unless later work
 *   has been waited for. A read's destination holds garbage until its event is seen to be ready.
 * - Transfers are slow. An upload that may read the host's memory later does so only when its
 *   buffer is used, or its event is waited for or asked many times.
 * - A donated buffer dies. Using it, or donating a buffer that the same launch also takes, fails.
 * - Its memory is limited. An upload or a launch that would exceed it fails at once with
 *   RESOURCE_EXHAUSTED, and consumes nothing.
 * - One call fails on request.
 *
 * Its platform is "cpu" unless it poses as a chip. It then has that chip's platform, kind, memory
 * and devices, and refuses the options of other platforms. As a TPU it reads libtpu's variables,
 * takes SIGTERM, and runs collectives with the other processes of its slice, or of all the
 * slices that MEGASCALE_* tells of.
 *
 * It reads these when it is initialized, or creates its client:
 *   STRICT_PLUGIN_INNER                 the path of the CPU plugin; required
 *   STRICT_PLUGIN_MEMORY_BYTES          the limit; by default the chip's, or 16 GiB
 *   STRICT_PLUGIN_FAIL                  "N" or "KIND:N", as for strict_plugin_fail_call. Opening
 *                                       the device makes calls too, and one upload.
 *   STRICT_PLUGIN_LOADS_ELSEWHERE       1 to report another device for every program
 *   STRICT_PLUGIN_CHIP                  v4, v5e, v5p, v6e, tpu7x or h100, to pose as that
 * and these while it poses:
 *   STRICT_PLUGIN_PROGRAMS              a folder that gets each program's text and options
 *   STRICT_PLUGIN_LINKS                 an empty folder that the processes of a slice share
 *   STRICT_PLUGIN_PEER_MILLISECONDS     a launch whose peer takes longer to come never finishes
 *   STRICT_PLUGIN_OPEN_MILLISECONDS     how long creating the client takes
 *   STRICT_PLUGIN_DEVICE_ID             the id to report for this process's device
 *   STRICT_PLUGIN_IGNORES_LOAD_OPTIONS  1 to load a program only on the device it was made for
 * and this whenever it is loaded:
 *   STRICT_PLUGIN_API_VERSION           "MAJOR.MINOR" to report, in place of the true version
 *
 * ctypes.CDLL or dlopen on the same path reaches the controls below. All are thread-safe. */
#ifndef TT_TESTS_STRICT_PLUGIN_H
#define TT_TESTS_STRICT_PLUGIN_H

#include <stdint.h>

#define STRICT_API __attribute__((visibility("default")))

/* Makes the Nth call from now fail, once, with a message that holds "injected failure". N counts
 * from 1, and 0 disarms. The kind says which calls count:
 *   NULL, "any"  all of the following but the last two
 *   "open"       creating the client, and questions about it and its device
 *   "compile", "upload", "read"
 *   "save", "load" serializing an executable, and deserializing one
 *   "execute"    the launch is refused, and its donations survive
 *   "wait"       waiting for an event
 *   "completion" the launch is accepted and fails later, as does all that uses its outputs
 *   "arrival"    the same for an upload
 * Destroying and polling never fail. Returns 0, and does nothing, for an unknown kind. */
STRICT_API int strict_plugin_fail_call(int n, const char *kind);

/* Whether the failure that was last asked for has happened. */
STRICT_API int strict_plugin_failure_fired(void);

/* From ctypes, pass a c_int64, and set the restype of strict_plugin_bytes_in_use to it. */
STRICT_API void strict_plugin_set_memory_limit(int64_t bytes);
STRICT_API int64_t strict_plugin_bytes_in_use(void);

/* Reported as in use besides the buffers, as a chip's padding and code are. */
STRICT_API void strict_plugin_set_extra_bytes(int64_t bytes);

/* From now on a program's temporaries take no memory. The CPU's compiler ignores what saves memory
 * in a TPU's program, so only then can one run that just fits by the cost model. */
STRICT_API void strict_plugin_ignore_temporaries(void);

/* Counts since the plugin was loaded. A blocking upload copies the host's memory during its call. A
 * wait is for an event that was not ready. */
STRICT_API int strict_plugin_uploads(void);
STRICT_API int strict_plugin_blocking_uploads(void);
STRICT_API int strict_plugin_reads(void);
STRICT_API int strict_plugin_waits(void);

/* Those of the latest client of a chip, as "name=number " for each. */
STRICT_API const char *strict_plugin_client_options(void);

/* Handles that have not been destroyed, donated buffers included. */
STRICT_API int strict_plugin_live_buffers(void);
STRICT_API int strict_plugin_live_events(void);
STRICT_API int strict_plugin_live_executables(void);

#endif
