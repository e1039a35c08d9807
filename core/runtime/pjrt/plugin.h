/* Loading a PJRT plugin, and calling it. */
#ifndef TT_RUNTIME_PJRT_PLUGIN_H
#define TT_RUNTIME_PJRT_PLUGIN_H

#include <pjrt_c_api.h>

#include "base/status.h"

/* Declares `name`, the arguments of PJRT_function. Fields that are not given are zero. */
#define PJRT_ARGS(function, name, ...) \
  PJRT_##function##_Args name = {.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__}

/* Calls PJRT_function and gives a TtStatus. */
#define PJRT_CALL(api, function, args)                                         \
  ((api)->PJRT_##function ? plugin_status((api), (api)->PJRT_##function(args)) \
                          : plugin_lacks("PJRT_" #function))

/* Destroys a PJRT_Type. If that fails, there is nothing more to be done for the object. */
#define PJRT_DESTROY(api, Type, field, object)                    \
  do {                                                            \
    PJRT_ARGS(Type##_Destroy, destroyed, .field = (object));      \
    tt_status_free(PJRT_CALL((api), Type##_Destroy, &destroyed)); \
  } while (0)

/* Batch-size finders know the error by its last words. */
#define DEVICE_IS_FULL "The device is out of memory."

/* Consumes the error. NULL stays NULL. */
TtStatus plugin_status(const PJRT_Api *api, PJRT_Error *error);
TtStatus plugin_lacks(const char *function);

/* Checks that the file is a whole shared library, and tells whether it is libtpu. Runs none of its
 * code, since libtpu needs its environment first. */
TtStatus plugin_inspect(const char *path, bool *out_is_libtpu);

/* The first loads a plugin, checks its version and initializes it, once in a process. It is never
 * unloaded. Both keep the process's handler of SIGTERM, which may save a checkpoint when the
 * machine is preempted: libtpu would replace it with one that prints a stack trace. */
TtStatus plugin_load(const char *path, const PJRT_Api **out_api);
TtStatus plugin_create_client(const PJRT_Api *api, const PJRT_NamedValue *options, size_t count,
                              PJRT_Client **out_client);

/* Options for a client or a topology. They point at their arguments. */
PJRT_NamedValue named_string(const char *name, const char *value);
PJRT_NamedValue named_bool(const char *name, bool value);
PJRT_NamedValue named_int(const char *name, int64_t value);
PJRT_NamedValue named_float(const char *name, float value);
PJRT_NamedValue named_ints(const char *name, const int64_t *values, size_t count);

/* StableHLO text as PJRT takes it. Points at the text. */
PJRT_Program program_from_text(const char *text, size_t size);

/* All that a launch holds at once: arguments, results, temporaries and code. */
int64_t plugin_peak_bytes(const PJRT_Executable_GetCompiledMemoryStats_Args *stats);

#endif
