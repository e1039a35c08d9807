/* Studying a program for a TPU that is not here. The conventions are those of torchtpu.h. */
#ifndef TORCHTPU_CHECK_H
#define TORCHTPU_CHECK_H

#include "torchtpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The log's topic TT_LOG_WORK has these messages:
 *
 *   op NUMBER DESCRIPTION    a recorded call; programs that are made meanwhile give its StableHLO
 *                            the location NUMBER. Inside a trace the number is 0
 *   upload TYPE              such as "upload Float[8, 128]"
 *   read                     of a value, by the host */

/* For the rest of the process, the device keeps shapes and drops data. It computes only single
 * numbers, and integer or boolean tensors of up to 2^20 elements, and those only from their like.
 * Every other value reads as zero. Programs are still made, for captures. */
TT_API TtStatus tt_drop_data(void);

/* What the device held at that launch besides the program's arguments. */
TT_API int64_t tt_capture_other_bytes(const TtCapture *capture, int index);

/* Its text for a TPU, had it been recorded under another matmul precision. */
TT_API TtStatus tt_program_text_at(const TtProgram *program, const char *target,
                                   TtPrecision precision, char **out_text);

typedef struct TtTarget {
  char name[16];
  const char *chip;
  int device_count;
  int64_t memory_bytes; /* of one device */
} TtTarget;

TT_API TtStatus tt_describe_target(const char *name, TtTarget *out_target);

/* The name of each target in turn, by chip and then by size. False past the last. */
TT_API bool tt_list_target(int index, TtTarget *out_target);

/* As tt_compile_for. The text has a line for each kernel: its seconds, a space and its location. */
TT_API TtStatus tt_itemize_for(const char *text, const char *target, const char *libtpu_path,
                               TtEstimate *out_estimate, char **out_costs);

#ifdef __cplusplus
}
#endif

#endif
