/* What the files of the strict plugin share. */
#ifndef TT_TESTS_STRICT_PARTS_H
#define TT_TESTS_STRICT_PARTS_H

#include "base/protobuf.h"
#include "runtime/pjrt/plugin.h"

/* ---- strict_plugin.c ---- */

extern const PJRT_Api *inner;

void *allocate(size_t bytes); /* zeroed, with a byte to spare */
int64_t number_setting(const char *variable, int64_t otherwise);

PRINTF_LIKE(2, 3) PJRT_Error *refuse(PJRT_Error_Code code, const char *format, ...);
PJRT_Error *adopt(PJRT_Error *theirs);
void discard(PJRT_Error *error);

#define INNER(function, args) adopt(inner->PJRT_##function(args))

#define RETURN_IF(expression)           \
  do {                                  \
    PJRT_Error *failure = (expression); \
    if (failure) return failure;        \
  } while (0)

/* ---- strict_chip.c: each stands for the PJRT call of that name while the plugin poses ---- */

PJRT_Error *chip_choose(int64_t *out_memory_bytes); /* leaves that alone unless it poses */
bool chip_is_posing(void);

PJRT_Error *chip_Client_Create(PJRT_Client_Create_Args *args);
PJRT_Error *chip_Client_PlatformName(PJRT_Client_PlatformName_Args *args);
PJRT_Error *chip_Client_PlatformVersion(PJRT_Client_PlatformVersion_Args *args);
PJRT_Error *chip_Client_Devices(PJRT_Client_Devices_Args *args);
PJRT_Error *chip_Client_AddressableDevices(PJRT_Client_AddressableDevices_Args *args);
PJRT_Error *chip_Device_GetDescription(PJRT_Device_GetDescription_Args *args);
PJRT_Error *chip_DeviceDescription_Id(PJRT_DeviceDescription_Id_Args *args);
PJRT_Error *chip_DeviceDescription_Kind(PJRT_DeviceDescription_Kind_Args *args);
PJRT_Error *chip_DeviceDescription_Attributes(PJRT_DeviceDescription_Attributes_Args *args);

enum { MAX_DEVICES = 64 };

/* Which devices run a program, and which of its replicas need each other. */
typedef struct Assignment {
  int replica_count;
  int device_ids[MAX_DEVICES];
  int circles[MAX_DEVICES]; /* equal for replicas that a chain of collectives joins */
} Assignment;

/* The first leaves the inner plugin's executable in the arguments. */
PJRT_Error *chip_compile(PJRT_Client_Compile_Args *args, Assignment *out_assignment);
void chip_reassign(Bytes compile_options, Assignment *assignment);

PJRT_Device *const *chip_device_of(const Assignment *assignment); /* NULL if it has none here */
int chip_own_id(void);
int chip_place_of(int id); /* among all the devices */
PJRT_Client *chip_inner_client(void);
PJRT_Device *chip_inner_device(int replica); /* that of replica 0 holds this process's buffers */

/* ---- strict_slice.c ---- */

/* Runs a program of several replicas, with the inner plugin's handles. It waits for the other
 * processes, and tells if one of them never came. */
PJRT_Error *slice_execute(PJRT_LoadedExecutable_Execute_Args *args, const Assignment *assignment,
                          size_t output_count, bool *out_is_stuck);
void slice_read_settings(void);

#endif
