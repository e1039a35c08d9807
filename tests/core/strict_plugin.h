/* A PJRT plugin for tests. It computes with XLA's CPU plugin, and its platform is still "cpu", but
 * it behaves as a separate device does:
 *
 * - It gives no raw pointers, copies every upload, and wants a host layout for every read.
 * - Work completes late. An event is not ready the first time that it is asked, unless later work
 *   has been waited for. A read's destination holds garbage until its event is seen to be ready.
 * - A donated buffer dies. Using it, or donating a buffer that the same launch also takes, fails.
 * - Its memory is limited. An upload or a launch that would exceed it fails at once with
 *   RESOURCE_EXHAUSTED, and consumes nothing.
 * - One call fails on request.
 *
 * It reads these when it is initialized:
 *   STRICT_PLUGIN_INNER         the path of the CPU plugin; required
 *   STRICT_PLUGIN_MEMORY_BYTES  the limit; 16 GiB by default
 *   STRICT_PLUGIN_FAIL          "N" or "KIND:N", as for strict_plugin_fail_call. Opening the device
 *                               makes calls too, and one upload.
 * and this whenever it is loaded:
 *   STRICT_PLUGIN_API_VERSION   "MAJOR.MINOR" to report, in place of the true version
 *
 * ctypes.CDLL or dlopen on the same path reaches the controls below. All are thread-safe. */
#ifndef TT_TESTS_STRICT_PLUGIN_H
#define TT_TESTS_STRICT_PLUGIN_H

#include <stdint.h>

#define STRICT_API __attribute__((visibility("default")))

/* Makes the Nth call from now fail, once, with a message that holds "injected failure". N counts
 * from 1, and 0 disarms. The kind says which calls count:
 *   NULL, "any"  all of the following but "completion"
 *   "open"       creating the client, and questions about it and its device
 *   "compile", "upload", "read"
 *   "save", "load" serializing an executable, and deserializing one
 *   "execute"    the launch is refused, and its donations survive
 *   "wait"       waiting for an event
 *   "completion" the launch is accepted and fails later, as does all that uses its outputs
 * Destroying and polling never fail. Returns 0, and does nothing, for an unknown kind. */
STRICT_API int strict_plugin_fail_call(int n, const char *kind);

/* Whether the failure that was last asked for has happened. */
STRICT_API int strict_plugin_failure_fired(void);

/* From ctypes, pass a c_int64, and set the restype of strict_plugin_bytes_in_use to it. */
STRICT_API void strict_plugin_set_memory_limit(int64_t bytes);
STRICT_API int64_t strict_plugin_bytes_in_use(void);

/* Handles that have not been destroyed, donated buffers included. */
STRICT_API int strict_plugin_live_buffers(void);
STRICT_API int strict_plugin_live_events(void);
STRICT_API int strict_plugin_live_executables(void);

#endif
